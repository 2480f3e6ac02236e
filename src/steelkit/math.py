"""Functions for epilogues, prologues and combines.

Each also works on NumPy arrays, with the same types and edge cases, so a user function can be its
own reference. Halves are widened to float32 first, and so are integers where a float is needed.
"""

from typing import Any as _Any

from steelkit._dtypes import parse_dtype as _parse_dtype
from steelkit._expr import composites as _composites
from steelkit._expr import trace as _trace
from steelkit._expr.elementwise import elementwise as _elementwise

__all__ = [
    "cast",
    "clip",
    "cos",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "gelu",
    "gelu_tanh",
    "isnan",
    "log",
    "log1p",
    "logaddexp",
    "maximum",
    "minimum",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]


def cast(x: _Any, dtype: _Any) -> _Any:
    """`x` converted to `dtype`. A half is rounded, and goes on as a float32.

    A float becomes an integer by truncation; it saturates, and NaN gives 0. Integers wrap.
    """
    return _elementwise(lambda value: _trace.cast(value, _parse_dtype(dtype)))(x)


@_elementwise
def where(condition: _Any, x: _Any, y: _Any) -> _Any:
    """`x` where `condition` is true, else `y`. Both are computed."""
    return _composites.where(condition, x, y)


@_elementwise
def maximum(x: _Any, y: _Any) -> _Any:
    """The larger value, or NaN if either is NaN."""
    return _composites.maximum(x, y)


@_elementwise
def minimum(x: _Any, y: _Any) -> _Any:
    """The smaller value, or NaN if either is NaN."""
    return _composites.minimum(x, y)


@_elementwise
def clip(x: _Any, a_min: _Any, a_max: _Any) -> _Any:
    """`x` limited to the range from `a_min` to `a_max`; None is no limit."""
    return _composites.clip(x, a_min, a_max)


@_elementwise
def exp(x: _Any) -> _Any:
    """e to the power `x`."""
    return _trace.apply("exp", x)


@_elementwise
def exp2(x: _Any) -> _Any:
    """2 to the power `x`."""
    return _trace.apply("exp2", x)


@_elementwise
def expm1(x: _Any) -> _Any:
    """`exp(x) - 1`, accurate near 0."""
    return _trace.apply("expm1", x)


@_elementwise
def log(x: _Any) -> _Any:
    """The natural logarithm."""
    return _trace.apply("log", x)


@_elementwise
def log1p(x: _Any) -> _Any:
    """`log(1 + x)`, accurate near 0."""
    return _trace.apply("log1p", x)


@_elementwise
def logaddexp(x: _Any, y: _Any) -> _Any:
    """`log(exp(x) + exp(y))`, without overflow."""
    return _composites.logaddexp(x, y)


@_elementwise
def sqrt(x: _Any) -> _Any:
    """The square root."""
    return _trace.apply("sqrt", x)


@_elementwise
def rsqrt(x: _Any) -> _Any:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@_elementwise
def tanh(x: _Any) -> _Any:
    """The hyperbolic tangent."""
    return _trace.apply("tanh", x)


@_elementwise
def erf(x: _Any) -> _Any:
    """The error function."""
    return _trace.apply("erf", x)


@_elementwise
def sin(x: _Any) -> _Any:
    """The sine of `x` radians."""
    return _trace.apply("sin", x)


@_elementwise
def cos(x: _Any) -> _Any:
    """The cosine of `x` radians."""
    return _trace.apply("cos", x)


@_elementwise
def floor(x: _Any) -> _Any:
    """The greatest whole number that is at most `x`, in the type of `x`."""
    return _trace.apply("floor", x)


@_elementwise
def isnan(x: _Any) -> _Any:
    """Whether `x` is NaN."""
    return x != x


@_elementwise
def sigmoid(x: _Any) -> _Any:
    """`1 / (1 + exp(-x))`."""
    return _composites.sigmoid(x)


@_elementwise
def relu(x: _Any) -> _Any:
    """`maximum(x, 0)`, which passes NaN on. Its slope at 0 is 0."""
    return _composites.relu(x)


@_elementwise
def silu(x: _Any) -> _Any:
    """`x * sigmoid(x)`."""
    return _composites.silu(x)


@_elementwise
def gelu(x: _Any) -> _Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""
    return _composites.gelu(x)


@_elementwise
def gelu_tanh(x: _Any) -> _Any:
    """GELU's approximation `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""
    return _composites.gelu_tanh(x)


@_elementwise
def softplus(x: _Any) -> _Any:
    """`log(1 + exp(x))`, without overflow."""
    return _composites.softplus(x)
