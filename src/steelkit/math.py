"""Functions for maps, row functions, epilogues, prologues and combines.

Each also works on any library's arrays, as a `map`, so a user function can be its own reference.
Halves are widened to float32, and so are integers where a float is needed. The result of halves is
rounded back, except by `cast` and on NumPy's arrays.
"""

import math as _math
from typing import Any as _Any

from steelkit._api.hints import DTypeLike as _DTypeLike
from steelkit._api.hints import Value as _Value
from steelkit._frameworks.elementwise import along_rows as _along_rows
from steelkit._frameworks.elementwise import elementwise as _elementwise
from steelkit._ir.dtypes import parse_dtype as _parse_dtype
from steelkit._ir.expr import composites as _composites
from steelkit._ir.expr import symbols as _symbols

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
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "where",
]

_GELU_SLOPE = -2 * _math.sqrt(2 / _math.pi) * _math.log2(_math.e)
_FAR_LEFT = -1e4  # where x times any gate is 0 already, as -inf times that gate would not be


def cast(x: _Value, dtype: _DTypeLike) -> _Any:
    """`x` converted to `dtype`. A half is rounded, and goes on as a float32.

    A float becomes an integer by truncation; it saturates, and NaN gives 0. Integers wrap.

    >>> sk.math.cast([1.9, -1.9, 300.0], np.int8)
    array([  1,  -1, 127], dtype=int8)
    """
    return _elementwise(lambda value: _symbols.cast(value, _parse_dtype(dtype)), False)(x)


@_elementwise
def where(condition: _Value, x: _Value, y: _Value) -> _Any:
    """`x` where `condition` is true, else `y`. Both are computed.

    >>> sk.math.where([True, False], 1.0, [7.0, 8.0])
    array([1., 8.])
    """
    return _composites.where(condition, x, y)


@_elementwise
def maximum(x: _Value, y: _Value) -> _Any:
    """The larger value, or NaN if either is NaN.

    >>> sk.math.maximum([-1.0, 2.0, np.nan], 0)
    array([ 0.,  2., nan])
    """
    return _composites.maximum(x, y)


@_elementwise
def minimum(x: _Value, y: _Value) -> _Any:
    """The smaller value, or NaN if either is NaN.

    >>> sk.math.minimum([-1.0, 2.0, np.nan], 0)
    array([-1.,  0., nan])
    """
    return _composites.minimum(x, y)


@_elementwise
def clip(x: _Value, a_min: _Value | None, a_max: _Value | None) -> _Any:
    """`x` limited to the range from `a_min` to `a_max`; None is no limit.

    >>> sk.math.clip([-5, 1, 5], -2, 2)
    array([-2,  1,  2])
    """
    return _composites.clip(x, a_min, a_max)


@_elementwise
def exp(x: _Value) -> _Any:
    """e to the power `x`.

    >>> sk.math.exp([0.0, 1.0])
    array([1.        , 2.71828183])
    """
    return _symbols.apply("exp", x)


@_elementwise
def exp2(x: _Value) -> _Any:
    """2 to the power `x`.

    >>> sk.math.exp2([-1.0, 10.0])
    array([5.000e-01, 1.024e+03])
    """
    return _symbols.apply("exp2", x)


@_elementwise
def expm1(x: _Value) -> _Any:
    """`exp(x) - 1`, accurate near 0.

    >>> sk.math.expm1([1e-20])
    array([1.e-20])
    """
    return _symbols.apply("expm1", x)


@_elementwise
def log(x: _Value) -> _Any:
    """The natural logarithm.

    >>> sk.math.log([1.0, 2.0])
    array([0.        , 0.69314718])
    """
    return _symbols.apply("log", x)


@_elementwise
def log1p(x: _Value) -> _Any:
    """`log(1 + x)`, accurate near 0.

    >>> sk.math.log1p([1e-20])
    array([1.e-20])
    """
    return _symbols.apply("log1p", x)


@_elementwise
def logaddexp(x: _Value, y: _Value) -> _Any:
    """`log(exp(x) + exp(y))`, without overflow.

    >>> sk.math.logaddexp([0.0, 1000.0], -np.inf)
    array([   0., 1000.])
    """
    return _composites.logaddexp(x, y)


@_elementwise
def sqrt(x: _Value) -> _Any:
    """The square root.

    >>> sk.math.sqrt([4.0, 9.0])
    array([2., 3.])
    """
    return _symbols.apply("sqrt", x)


@_elementwise
def rsqrt(x: _Value) -> _Any:
    """`1 / sqrt(x)`.

    >>> sk.math.rsqrt([4.0, 16.0])
    array([0.5 , 0.25])
    """
    return 1 / sqrt(x)


@_elementwise
def tanh(x: _Value) -> _Any:
    """The hyperbolic tangent.

    >>> sk.math.tanh([0.0, 1.0, np.inf])
    array([0.        , 0.76159416, 1.        ])
    """
    return _symbols.apply("tanh", x)


@_elementwise
def erf(x: _Value) -> _Any:
    """The error function.

    >>> sk.math.erf([0.0, 1.0, np.inf])
    array([0.        , 0.84270079, 1.        ])
    """
    return _symbols.apply("erf", x)


@_elementwise
def sin(x: _Value) -> _Any:
    """The sine of `x` radians.

    >>> sk.math.sin([0.0, np.pi / 2])
    array([0., 1.])
    """
    return _symbols.apply("sin", x)


@_elementwise
def cos(x: _Value) -> _Any:
    """The cosine of `x` radians.

    >>> sk.math.cos([0.0, np.pi])
    array([ 1., -1.])
    """
    return _symbols.apply("cos", x)


@_elementwise
def floor(x: _Value) -> _Any:
    """The greatest whole number that is at most `x`, in the type of `x`.

    >>> sk.math.floor([-1.5, 1.5])
    array([-2.,  1.])
    """
    return _symbols.apply("floor", x)


@_elementwise
def isnan(x: _Value) -> _Any:
    """Whether `x` is NaN.

    >>> sk.math.isnan([1.0, np.inf, np.nan])
    array([False, False,  True])
    """
    return x != x


@_elementwise
def sigmoid(x: _Value) -> _Any:
    """`1 / (1 + exp(-x))`.

    >>> sk.math.sigmoid([-np.inf, 0.0, np.inf])
    array([0. , 0.5, 1. ])
    """
    return 1 / (1 + exp(-_composites.floating(x)))


@_elementwise
def relu(x: _Value) -> _Any:
    """`maximum(x, 0)`, which passes NaN on. Its slope at 0 is 0.

    >>> sk.math.relu([-1.0, 2.0, np.nan])
    array([ 0.,  2., nan])
    """
    return _composites.where(x <= 0, 0, x)


@_elementwise
def silu(x: _Value) -> _Any:
    """`x * sigmoid(x)`.

    >>> sk.math.silu([-1.0, 1.0])
    array([-0.26894142,  0.73105858])
    """
    return _composites.maximum(_FAR_LEFT, x) / (1 + exp(-_composites.floating(x)))


@_elementwise
def gelu(x: _Value) -> _Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`.

    >>> sk.math.gelu([-1.0, 1.0])
    array([-0.15865525,  0.84134475])
    """
    # With erfc, since 1 + erf cancels for negative x.
    return 0.5 * _composites.maximum(_FAR_LEFT, x) * _symbols.apply("erfc", x * -_math.sqrt(0.5))


@_elementwise
def gelu_tanh(x: _Value) -> _Any:
    """GELU's approximation `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.

    >>> sk.math.gelu_tanh([-1.0, 1.0])
    array([-0.15880801,  0.84119199])
    """
    # (1 + tanh(u)) / 2 is sigmoid(2u): one exponential, and no cancellation.
    x = _composites.floating(x)
    exponent = x * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * x * x)
    return _composites.maximum(_FAR_LEFT, x) / (1 + exp2(exponent))


@_elementwise
def softplus(x: _Value) -> _Any:
    """`log(1 + exp(x))`, without overflow.

    >>> sk.math.softplus([-np.inf, 1000.0])
    array([   0., 1000.])
    """
    x = _composites.floating(x)
    return relu(x) + log1p(exp(_composites.where(x <= 0, x, -x)))


# These reduce along the row, in the function of `sk.rowwise`. On an array they reduce its last
# axis, and keep it.


@_along_rows
def sum(x: _Value) -> _Any:
    """The sum of the row. Integers and bools are added in 64 bits.

    >>> sk.math.sum([[1.0, 3.0]])
    array([[4.]])
    """
    return _composites.row_sum(x)


@_along_rows
def mean(x: _Value) -> _Any:
    """The mean of the row.

    >>> sk.math.mean([[1.0, 3.0]])
    array([[2.]])
    """
    return _composites.row_mean(x)


@_along_rows
def max(x: _Value) -> _Any:
    """The greatest value of the row, or NaN if it has one.

    >>> sk.math.max([[1.0, 3.0]])
    array([[3.]])
    """
    return _symbols.apply("row_max", x)


@_along_rows
def min(x: _Value) -> _Any:
    """The least value of the row, or NaN if it has one.

    >>> sk.math.min([[1.0, 3.0]])
    array([[1.]])
    """
    return _symbols.apply("row_min", x)


@_along_rows
def logsumexp(x: _Value) -> _Any:
    """`log(sum(exp(x)))` of the row, without overflow.

    >>> sk.math.logsumexp([[1.0, 3.0]])
    array([[3.12692801]])
    """
    return _composites.row_logsumexp(x)
