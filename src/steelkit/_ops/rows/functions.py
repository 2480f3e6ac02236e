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
    index: DType, x: Any, position: Any, target: Any, ignored: Any, count: Any
) -> Any:
    """The position is compared in its own type, which is narrower than most targets'."""
    is_valid = (target >= 0) & (target < count)
    peak = row_peak(x := floating(x))
    picked = row_sum(where(position == cast(target, index), x, 0))
    loss = (peak - picked) + log(row_sum(exponentials(x, peak)))
    return counted(loss, is_valid, target == ignored)


def counted(loss: Any, is_valid: Any, is_ignored: Any) -> Any:
    """A bad target spoils the gradients too, so its NaN is a factor."""
    return where(is_ignored, 0, loss * where(is_valid, 1, math.nan))


def norm(centres: bool, has_weight: bool, has_bias: bool, x: Any, eps: Any, *given: Any) -> Any:
    if centres:
        x = x - row_mean(x)
    x = x * (1 / apply("sqrt", row_mean(x * x) + eps))
    if has_weight:
        x = x * given[0]
    return x + given[-1] if has_bias else x


def variance(is_complex: bool, takes_root: bool, x: Any, count: Any, ddof: Any) -> Any:
    """In two passes. The sum of the deviations makes up for the rounding of the mean."""
    deviation = x - row_mean(x)
    parts = [deviation.real, deviation.imag][: 1 + is_complex]
    squares = row_sum(sum((part * part for part in parts[1:]), parts[0] * parts[0]))
    for part in parts:
        squares = squares - row_sum(part) * row_mean(part)
    found = maximum(squares, 0) / maximum(floating(count, squares) - ddof, 0)
    return apply("sqrt", found) if takes_root else found
