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


def logaddexp(x: Any, y: Any) -> Symbol:
    x, y = floating(x, y), floating(y, x)
    high, low = where(x > y, x, y), where(x > y, y, x)
    return high + apply("log1p", exp(gap_between(low, high)))
