"""Scans.

`axis=None` scans the flattened array. `reverse` starts from the last element. Without `inclusive`
a result leaves out its own element, so the first is the operator's identity.
"""

from typing import Any, TypedDict, Unpack, overload

from steelkit._api.hints import (
    ArrayLike,
    ArrayLikes,
    DTypeLike,
    Function,
    GivesTuple,
    GivesValue,
    Identity,
    Kind,
    Number,
    Out,
)
from steelkit._frameworks.dispatch import call
from steelkit._ops.folds import scans
from steelkit._ops.keywords import NoKeywords, public


@public
def cumsum(
    a: ArrayLike[Kind],
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The running sum, with halves added in float32. `dtype` casts the input first.

    >>> sk.cumsum([1, 2, 3], inclusive=False)
    array([0, 1, 3])
    """
    return call(scans.CumSum, (a, axis, reverse, inclusive, dtype, out), unknown)


@public
def cumprod(
    a: ArrayLike[Kind],
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    dtype: DTypeLike = None,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The running product. `dtype` casts the input first.

    >>> sk.cumprod([2, 3, 4], reverse=True)
    array([24, 12,  4])
    """
    return call(scans.CumProd, (a, axis, reverse, inclusive, dtype, out), unknown)


@public
def cummin(
    a: ArrayLike[Kind],
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The running minimum. A NaN persists.

    >>> sk.cummin([2, 3, 1])
    array([2, 2, 1])
    """
    return call(scans.CumMin, (a, axis, reverse, inclusive, None, out), unknown)


@public
def cummax(
    a: ArrayLike[Kind],
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """The running maximum. A NaN persists.

    >>> sk.cummax([2, 1, 3])
    array([2, 2, 3])
    """
    return call(scans.CumMax, (a, axis, reverse, inclusive, None, out), unknown)


@public
def logcumsumexp(
    a: ArrayLike[Kind],
    /,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    out: Out[Kind] | None = None,
    **unknown: Unpack[NoKeywords],
) -> Kind:
    """`log(cumsum(exp(a)))`, without overflow.

    >>> sk.logcumsumexp([-np.inf, 1000.0])
    array([ -inf, 1000.])
    """
    return call(scans.LogCumSumExp, (a, axis, reverse, inclusive, None, out), unknown)


class _Options(TypedDict, total=False):
    reverse: bool
    inclusive: bool
    initial: ArrayLikes[Any] | None
    prologue: Function | None
    dtype: DTypeLike


# The result has the structure of what `epilogue` gives, or else of `identity`.
@overload
def scan(
    combine: Function, xs: ArrayLikes[Kind], identity: Number, axis: int | None,
    *, epilogue: None = None, **options: Unpack[_Options],
) -> Kind: ...  # fmt: skip
@overload
def scan(
    combine: Function, xs: ArrayLikes[Kind], identity: tuple[Number, ...], axis: int | None,
    *, epilogue: None = None, **options: Unpack[_Options],
) -> tuple[Kind, ...]: ...  # fmt: skip
@overload
def scan(
    combine: Function, xs: ArrayLikes[Kind], identity: Identity, axis: int | None,
    *, epilogue: GivesValue, **options: Unpack[_Options],
) -> Kind: ...  # fmt: skip
@overload
def scan(
    combine: Function, xs: ArrayLikes[Kind], identity: Identity, axis: int | None,
    *, epilogue: GivesTuple, **options: Unpack[_Options],
) -> tuple[Kind, ...]: ...  # fmt: skip
@public
def scan(
    combine: Function,
    xs: ArrayLikes[Kind],
    identity: Identity,
    axis: int | None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: ArrayLikes[Any] | None = None,
    prologue: Function | None = None,
    epilogue: Function | None = None,
    dtype: DTypeLike = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """Scan with your own operator. `combine(earlier, later)` must be associative.

    `xs`, `identity`, `prologue`, `epilogue` and `dtype` are as in `reduce`. `initial` is the carry
    to start from, shaped like `xs` without the axis. With `reverse`, a higher index is earlier.

    >>> step = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])  # h[t] = a[t] * h[t-1] + b[t]
    >>> sk.scan(step, (0.5, [1.0, 2.0, 3.0]), (1, 0), axis=0, epilogue=lambda gain, h: h)
    array([1.  , 2.5 , 4.25])
    """
    given = combine, xs, identity, axis, reverse, inclusive, initial, prologue, epilogue, dtype
    return call(scans.Scan, given, unknown)
