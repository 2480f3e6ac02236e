"""Scans.

`axis=None` scans the flattened array. `reverse` starts from the last element. Without `inclusive`
a result leaves out its own element, so the first is the operator's identity.
"""

from collections.abc import Callable
from typing import Any

from steelkit._arrays.library import Array
from steelkit._ops import monoids, scans


def cumsum(
    a: Array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """The running sum, with halves added in float32. `dtype` casts the input first.

    >>> sk.cumsum([1, 2, 3], inclusive=False)
    array([0, 1, 3])
    """
    return scans.built_in("cumsum", monoids.add, a, axis, reverse, inclusive, dtype, out)


def cumprod(
    a: Array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """The running product. `dtype` casts the input first.

    >>> sk.cumprod([2, 3, 4], reverse=True)
    array([24, 12,  4])
    """
    return scans.built_in("cumprod", monoids.multiply, a, axis, reverse, inclusive, dtype, out)


def cummin(
    a: Array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    out: Array | None = None,
) -> Array:
    """The running minimum. A NaN persists.

    >>> sk.cummin([2, 3, 1])
    array([2, 2, 1])
    """
    return scans.built_in("cummin", monoids.least, a, axis, reverse, inclusive, None, out)


def cummax(
    a: Array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    out: Array | None = None,
) -> Array:
    """The running maximum. A NaN persists.

    >>> sk.cummax([2, 1, 3])
    array([2, 2, 3])
    """
    return scans.built_in("cummax", monoids.greatest, a, axis, reverse, inclusive, None, out)


def logcumsumexp(
    a: Array,
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    out: Array | None = None,
) -> Array:
    """`log(cumsum(exp(a)))`, without overflow.

    >>> sk.logcumsumexp([-np.inf, 1000.0])
    array([ -inf, 1000.])
    """
    return scans.built_in(
        "logcumsumexp", monoids.log_add_exp, a, axis, reverse, inclusive, None, out
    )


def scan(
    combine: Callable[..., Any],
    xs: Any,
    identity: Any,
    axis: int | None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: Any = None,
    prologue: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
) -> Any:
    """Scan with your own operator. `combine(earlier, later)` must be associative.

    `xs`, `identity`, `prologue`, `epilogue` and `dtype` are as in `reduce`. `initial` is the carry
    to start from, shaped like `xs` without the axis. With `reverse`, a higher index is earlier.

    >>> step = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])  # h[t] = a[t] * h[t-1] + b[t]
    >>> sk.scan(step, (0.5, [1.0, 2.0, 3.0]), (1, 0), axis=0, epilogue=lambda gain, h: h)
    array([1.  , 2.5 , 4.25])
    """
    return scans.scan(
        combine, xs, identity, axis, reverse, inclusive, initial, prologue, epilogue, dtype
    )
