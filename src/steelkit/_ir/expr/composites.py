"""Functions built from primitives, so that no back end has to know them.

Their derivatives are those of the primitives. So a smooth function picks its branches with one
`where`: the slopes that `maximum` and `abs` have at a kink would not cancel in a second derivative.
"""

import math
from typing import Any

from steelkit._ir.expr.symbols import Symbol, apply

_GELU_SLOPE = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
_FAR_LEFT = -1e4  # where x times any gate is 0 already, as -inf times that gate would not be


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


def relu(x: Symbol) -> Symbol:
    return where(x <= 0, 0, x)


def gap_between(low: Symbol, high: Symbol) -> Symbol:
    """`low - high`, but 0 rather than NaN for equal infinities."""
    return where((low == high) & (abs(high) == math.inf), 0, low - high)


def logaddexp(x: Any, y: Any) -> Symbol:
    x, y = floating(x, y), floating(y, x)
    high, low = where(x > y, x, y), where(x > y, y, x)
    return high + apply("log1p", exp(gap_between(low, high)))


def sigmoid(x: Symbol) -> Symbol:
    return 1 / (1 + exp(-floating(x)))


def silu(x: Symbol) -> Symbol:
    return maximum(_FAR_LEFT, x) / (1 + exp(-floating(x)))


def gelu(x: Symbol) -> Symbol:
    # With erfc, since 1 + erf cancels for negative x.
    return 0.5 * maximum(_FAR_LEFT, x) * apply("erfc", x * -math.sqrt(0.5))


def gelu_tanh(x: Symbol) -> Symbol:
    # (1 + tanh(u)) / 2 is sigmoid(2u): one exponential, and no cancellation.
    x = floating(x)
    exponent = x * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * x * x)
    return maximum(_FAR_LEFT, x) / (1 + apply("exp2", exponent))


def softplus(x: Symbol) -> Symbol:
    x = floating(x)
    return relu(x) + apply("log1p", exp(where(x <= 0, x, -x)))
