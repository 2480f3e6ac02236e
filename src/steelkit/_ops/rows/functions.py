"""The built-in row functions, written as a user would write them."""

import functools
import math
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.composites import (
    exponentials,
    floating,
    log,
    maximum,
    row_centre,
    row_mean,
    row_peak,
    row_sum,
    where,
)
from steelkit._ir.expr.symbols import apply, cast
from steelkit._ir.expr.trace import Trace, trace


@functools.cache
def traced(function: Any, count: int, *constants: Any) -> Trace:
    """Of `count` values, which come after the constants."""
    return trace(functools.partial(function, *constants), (None,) * count)


def softmax(dtype: DType, x: Any) -> Any:
    """All NaN if the peak is infinite. A half cannot tell the quicker exponential from `exp`."""
    x = floating(x) if not dtype.is_complex else x
    peak = row_peak(x.real)
    weights = exponentials(x, peak, is_quick=dtype.is_half)
    return weights * (1 / row_sum(weights) + (peak - peak))


def log_softmax(x: Any) -> Any:
    peak = row_peak(x := floating(x))
    return (x - peak) - log(row_sum(exponentials(x, peak)))


def cross_entropy(
    index: DType,
    x: Any,
    position: Any,
    target: Any,
    ignored: Any,
    count: Any,
    smoothing: Any = None,
) -> Any:
    """The position is compared in its own type, which is narrower than most targets'."""
    peak = row_peak(x := floating(x))
    gap = peak - row_sum(where(position == cast(target, index), x, 0))
    if smoothing is not None:
        gap = (1 - smoothing) * gap + smoothing * (peak - row_mean(x))
    loss = gap + log(row_sum(exponentials(x, peak)))
    # A bad target spoils the gradients too, so its NaN is a factor.
    return where(target == ignored, 0, loss * where((target >= 0) & (target < count), 1, math.nan))


def linear_cross_entropy(
    index: DType,
    wide: DType,
    has_bias: bool,
    is_smoothed: bool,
    is_capped: bool,
    x: Any,
    *given: Any,
) -> Any:
    if has_bias:
        x = x + cast(given[0], wide)
    if is_capped:
        x = apply("tanh", x * (1 / given[-1])) * given[-1]
    return cross_entropy(index, x, *given[has_bias : has_bias + 4 + is_smoothed])


def norm(centres: bool, has_weight: bool, has_bias: bool, x: Any, eps: Any, *given: Any) -> Any:
    """The variance about a constant has the same derivatives, and they need one stage fewer."""
    if centres:
        mean, centre = row_mean(x), row_centre(x)
        squares = row_mean((x - centre) * (x - centre)) - (mean - centre) * (mean - centre)
        x = x - mean
    else:
        squares = row_mean(x * x)
    x = x * (1 / apply("sqrt", squares + eps))
    if has_weight:
        x = x * given[0]
    return x + given[-1] if has_bias else x


def variance(is_complex: bool, takes_root: bool, x: Any, count: Any, ddof: Any) -> Any:
    """In two passes. The sum of the deviations makes up for the rounding of the mean."""
    deviation = x - row_centre(x)
    parts = [deviation.real, deviation.imag][: 1 + is_complex]
    squares = row_sum(sum((part * part for part in parts[1:]), parts[0] * parts[0]))
    for part in parts:
        squares = squares - row_sum(part) * row_mean(part)
    found = maximum(squares, 0) / maximum(floating(count, squares) - ddof, 0)
    return apply("sqrt", found) if takes_root else found
