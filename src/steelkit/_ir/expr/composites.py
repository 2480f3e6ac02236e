"""Functions built from primitives, which `sk.math` shares with steelkit's own formulas.

Their derivatives are those of the primitives. So a smooth function picks its branches with one
`where`: the slopes that `maximum` and `abs` have at a kink would not cancel in a second derivative.
"""

import math
from typing import Any

from steelkit._ir.expr.symbols import Symbol, apply


def where(condition: Any, x: Any, y: Any) -> Symbol:
    return apply("where", condition, x, y)


def maximum(x: Any, y: Any) -> Symbol:
    return apply("maximum", x, y)


def minimum(x: Any, y: Any) -> Symbol:
    return apply("minimum", x, y)


def exp(x: Any) -> Symbol:
    return apply("exp", x)


def log(x: Any) -> Symbol:
    return apply("log", x)


def floating(x: Any, *others: Any) -> Symbol:
    """`x` in the type that it and the `others` promote to, or in float32 if that is no float."""
    return apply("floating", x, *others)


def clip(x: Any, lowest: Any, highest: Any) -> Any:
    if lowest is not None:
        x = maximum(x, lowest)
    return x if highest is None else minimum(x, highest)


def gap_between(low: Symbol, high: Symbol) -> Symbol:
    """`low - high`, but 0 rather than NaN for equal infinities."""
    return where((low == high) & (abs(high) == math.inf), 0, low - high)


def row_sum(x: Any) -> Symbol:
    return apply("row_sum", x)


def row_mean(x: Any) -> Symbol:
    return apply("row_mean", x)


def row_centre(x: Any) -> Symbol:
    """The mean, as a constant."""
    return apply("row_centre", x)


def row_peak(x: Any) -> Symbol:
    return apply("row_peak", x)


def exponentials(x: Any, peak: Symbol, is_quick: bool = True) -> Symbol:
    """exp(x - peak), or exp(x) if the peak is infinite. `stages_of` knows a sum of these.

    The gap has been rounded already, so the quicker exp2 costs a sum no accuracy.
    """
    gap = x - where(abs(peak) == math.inf, 0, peak)
    return apply("exp2", gap * math.log2(math.e)) if is_quick else exp(gap)


def row_logsumexp(x: Any) -> Symbol:
    peak = row_peak(x := floating(x))
    return peak + log(row_sum(exponentials(x, peak)))


def add_exponentials(x: Any, y: Any) -> Any:
    """The sum of two numbers that are each held as (peak, total), meaning total * exp(peak)."""
    (x_peak, x_total), (y_peak, y_total) = x, y
    x_leads = x_peak > y_peak
    leading, trailing = where(x_leads, x_total, y_total), where(x_leads, y_total, x_total)
    gap = where(x_peak == y_peak, 0, -abs(x_peak - y_peak))  # not NaN for equal infinities
    return maximum(x_peak, y_peak), leading + trailing * apply("exp2", gap * math.log2(math.e))


def logaddexp(x: Any, y: Any) -> Symbol:
    x, y = floating(x, y), floating(y, x)
    high, low = where(x > y, x, y), where(x > y, y, x)
    return high + apply("log1p", exp(gap_between(low, high)))
