"""Elementary functions on vectors of float32 and float64, to a few ulps.

Each reduces its argument to a small range and sums a series there. Functions that are rare in
kernels go lane by lane to the C library instead.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.values import (
    Value,
    Variable,
    call,
    constant,
    fma,
    intrinsic,
    larger,
    smaller,
    unify,
    where,
)
from steelkit._ir.dtypes import DType

LOG2_E = math.log2(math.e)
# ln 2 and pi / 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_PARTS = {
    DType.float32: (0.693359375, -2.1219444005469057e-04),
    DType.float64: (6.93147180369123816490e-01, 1.90821492927058770002e-10),
}
_HALF_PI_PARTS = (1.57079632673412561417, 6.07710050650619224932e-11)
_MAX_REDUCED_ANGLE = 2.0**20
_ERFC_IS_ZERO_FROM = 10.0


class _Format(NamedTuple):
    integer: DType
    mantissa_bits: int
    bias: int
    exp_degree: int  # at which the series' remainder is below half an ulp
    log_degree: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to a whole number, and leaves that in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits


_FORMATS = {
    DType.float32: _Format(DType.int32, 23, 127, exp_degree=7, log_degree=4),
    DType.float64: _Format(DType.int64, 52, 1023, exp_degree=13, log_degree=10),
}


def from_c_library(name: str, *arguments: Value) -> Value:
    first, *_ = arguments = tuple(unify(*arguments))
    symbol = name + ("f" if first.dtype is DType.float32 else "")
    if first.width == 1:
        return Value(first.dtype, 1, call(symbol, first.type, *arguments))
    result = Variable(first)
    for lane in loop(0, first.width):
        scalar = from_c_library(name, *(argument.lane(lane) for argument in arguments))
        inserted = f"insertelement {result.value}, {scalar}, {lane}"
        result.value = Value.emit(first.dtype, first.width, inserted)
    return result.value


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant term."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _exp_series(base: float, degree: int) -> list[float]:
    return [math.log(base) ** power / math.factorial(power) for power in range(degree + 1)]


def _into_exponent(rounded: Value) -> Value:
    """The whole number that `rounder` left in the low bits, moved to the exponent field."""
    form = _FORMATS[rounded.dtype]
    return rounded.bits_as(form.integer) << form.mantissa_bits


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """n, in the exponent field, and r, such that x = n * ln(2) + r with |r| <= ln(2) / 2."""
    rounder = _FORMATS[x.dtype].rounder
    high, low = _LN2_PARTS[x.dtype]
    rounded = fma(x, LOG2_E, rounder)
    whole = rounded - rounder
    return _into_exponent(rounded), fma(whole, -low, fma(whole, -high, x))


def _scaled_or_saturated(x: Value, base: float, mantissa: Value, exponent: Value) -> Value:
    """base ** x from its parts. It is 0 where it would be subnormal, which is slow to make."""
    limits = np.finfo(x.dtype.numpy)
    lowest, highest = (math.log(limit, base) for limit in (limits.smallest_normal, limits.max))
    if float(limits.dtype.type(highest)) > highest:
        highest = float(np.nextafter(limits.dtype.type(highest), 0))
    scaled = (mantissa.bits_as(exponent.dtype) + exponent).bits_as(x.dtype)
    return where(x <= highest, where(x >= lowest, scaled, 0), x + math.inf)


def exp(x: Value) -> Value:
    exponent, rest = _split_exponent(x)
    mantissa = _polynomial(rest, _exp_series(math.e, _FORMATS[x.dtype].exp_degree))
    return _scaled_or_saturated(x, math.e, mantissa, exponent)


def exp2(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    rounded = x + form.rounder
    mantissa = _polynomial(x - (rounded - form.rounder), _exp_series(2, form.exp_degree))
    return _scaled_or_saturated(x, 2, mantissa, _into_exponent(rounded))


def softmax_weight(x: Value) -> Value:
    """A quicker exp, for x <= 0 or NaN. Its error is a few ulps of 1, not of the result."""
    form = _FORMATS[x.dtype]
    # At -bias the exponent field is 0, which makes the scale, and so the result, exactly 0.
    power = larger(-form.bias, x * LOG2_E)
    rounded = power + (form.rounder + form.bias)
    rest = power - (rounded - (form.rounder + form.bias))
    mantissa = _polynomial(rest, _exp_series(2, form.exp_degree - 1))
    return mantissa * _into_exponent(rounded).bits_as(x.dtype)


def expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    exponent, rest = _split_exponent(larger(-form.mantissa_bits, x))
    series = fma(rest * rest, _polynomial(rest, _exp_series(math.e, form.exp_degree)[2:]), rest)
    # Half of 2^n, since 2^n itself may overflow where the result does not.
    half_scale = (exponent + ((form.bias - 1) << form.mantissa_bits)).bits_as(x.dtype)
    result = 2 * fma(half_scale, series, half_scale - 0.5)
    return where(x <= math.log(np.finfo(x.dtype.numpy).max), result, x + math.inf)


def tanh(x: Value) -> Value:
    growth = expm1(2 * smaller(20, abs(x)))
    return intrinsic("copysign", growth / (growth + 2), x)


def log(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    is_subnormal = x < float(np.finfo(x.dtype.numpy).smallest_normal)
    bits = where(is_subnormal, x * 2.0**form.mantissa_bits, x).bits_as(form.integer)
    # x = 2^exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    lowest_mantissa = constant(math.sqrt(0.5), x.dtype).bits_as(form.integer)
    exponent = (bits - lowest_mantissa) >> form.mantissa_bits
    f = (bits - (exponent << form.mantissa_bits)).bits_as(x.dtype) - 1
    whole = where(is_subnormal, exponent - form.mantissa_bits, exponent).to(DType.int32).to(x.dtype)
    # log(1 + f) = 2 atanh(s) = 2s + 2s^3/3 + ..., and 2s = f - s f, whose leading term is exact.
    s = f / (f + 2)
    tail = s * s * _polynomial(s * s, [2 / (2 * term + 3) for term in range(form.log_degree)])
    high, low = _LN2_PARTS[x.dtype]
    result = fma(whole, high, fma(whole, low, fma(s, tail - f, f)))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(lost == lost, lost, 0)


@functools.cache
def _erfc_fit() -> list[float]:
    """erfc(x) exp(x^2) / t for t = 1 / (1 + x/2), which is smooth, as a polynomial in 2t - 1."""

    def ratio(centred: float) -> float:
        t = (centred + 1) / 2
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    domain = [2 / (1 + _ERFC_IS_ZERO_FROM / 2) - 1, 1]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), 10, domain)
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def erfc(x: Value) -> Value:
    if x.dtype is DType.float64:
        return from_c_library("erfc", x)
    size = smaller(_ERFC_IS_ZERO_FROM, abs(x))
    t = 1 / fma(size, 0.5, 1)
    square = size * size
    bell = exp(-square) * (1 - fma(size, size, -square))  # corrected for the square's rounding
    tail = bell * t * _polynomial(fma(t, 2, -1), _erfc_fit())
    return where(x < 0, 2 - tail, tail)


def erf(x: Value) -> Value:
    if x.dtype is DType.float64:
        return from_c_library("erf", x)
    series = [
        2 / math.sqrt(math.pi) * (-1) ** term / (math.factorial(term) * (2 * term + 1))
        for term in range(11)
    ]
    far = intrinsic("copysign", 1 - erfc(abs(x)), x)
    return where(abs(x) < 1, x * _polynomial(x * x, series), far)


def _sine(name: str, quarter_turns: int, x: Value) -> Value:
    """sin(x + quarter_turns * pi / 2)."""
    if x.dtype is DType.float64 or x.width == 1:
        return from_c_library(name, x)
    wide, rounder = x.to(DType.float64), _FORMATS[DType.float64].rounder
    rounded = fma(wide, 2 / math.pi, rounder)
    high, low = _HALF_PI_PARTS
    rest = fma(rounded - rounder, -low, fma(rounded - rounder, -high, wide)).to(x.dtype)
    quadrant = rounded.bits_as(DType.int64).to(DType.int32) + quarter_turns
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(11)]
    sine = rest * _polynomial(rest * rest, terms[1::2])
    near = where((quadrant & 1) == 0, sine, _polynomial(rest * rest, terms[::2]))
    result = Variable(where((quadrant & 2) == 0, near, -near))
    is_far = abs(x) > _MAX_REDUCED_ANGLE
    with when(is_far.any()):
        result.value = where(is_far, from_c_library(name, x), result.value)
    return result.value


sin = functools.partial(_sine, "sin", 0)
cos = functools.partial(_sine, "cos", 1)
