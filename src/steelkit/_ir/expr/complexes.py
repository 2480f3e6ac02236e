"""Operations on complex numbers, in terms of primitives on their parts.

Derivatives are those of the primitives. So, as in `composites`, branches are picked with `where`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from steelkit._ir.expr.composites import exp, log, where
from steelkit._ir.expr.symbols import Symbol, apply


class Complex(NamedTuple):
    real: Any
    imag: Any = 0.0  # a Symbol, unless this stands for a real argument

    @property
    def is_real(self) -> bool:
        return not isinstance(self.imag, Symbol)


def _choose(condition: Symbol, x: Complex, y: Complex) -> Complex:
    return Complex(where(condition, x.real, y.real), where(condition, x.imag, y.imag))


def _multiply(x: Complex, y: Complex) -> Complex:
    if x.is_real:
        x, y = y, x
    if y.is_real:
        return Complex(x.real * y.real, x.imag * y.real)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _divide(x: Complex, y: Complex) -> Complex:
    """Smith's method, which squares nothing that could overflow."""
    if y.is_real:
        return Complex(x.real / y.real, x.imag / y.real)
    is_steep = abs(y.real) < abs(y.imag)
    x, y = (_choose(is_steep, Complex(z.imag, -z.real), z) for z in (x, y))
    slope = y.imag / y.real
    scale = y.real + y.imag * slope
    return Complex((x.real + x.imag * slope) / scale, (x.imag - x.real * slope) / scale)


def whole_power(x: Complex, exponent: int) -> Complex:
    if exponent < 0:
        return _divide(Complex(1.0), whole_power(x, -exponent))
    if exponent < 2:
        return x if exponent else Complex(1.0)
    root = whole_power(x, exponent // 2)
    square = _multiply(root, root)
    return _multiply(square, x) if exponent % 2 else square


def _absolute(x: Complex) -> Symbol:
    """With slope 0 at 0, as for a real number."""
    is_zero = (x.real == 0) & (x.imag == 0)
    return where(is_zero, 0, apply("hypot", where(is_zero, 1, x.real), x.imag))


def _angle(x: Complex) -> Symbol:
    return apply("atan2", x.imag, x.real)


def _exp(x: Complex) -> Complex:
    radius = exp(x.real)
    return Complex(radius * apply("cos", x.imag), radius * apply("sin", x.imag))


def _expm1(x: Complex) -> Complex:
    versine = 2 * apply("sin", 0.5 * x.imag) ** 2  # 1 - cos, without its cancellation
    return Complex(apply("expm1", x.real) * apply("cos", x.imag) - versine, _exp(x).imag)


def _sqrt(x: Complex) -> Complex:
    """The larger part of the root is found first, from a sum that cannot cancel."""
    is_left = x.real < 0
    larger = apply("sqrt", 0.5 * where(is_left, -x.real, x.real) + 0.5 * _absolute(x))
    larger = where(is_left, apply("copysign", larger, x.imag), larger)
    smaller = x.imag / where(larger == 0, 1, 2 * larger)
    return _choose(is_left, Complex(smaller, larger), Complex(larger, smaller))


def _is_nan(x: Complex) -> Any:
    return (x.real != x.real) | (x.imag != x.imag)


def _is_at_most(x: Complex, y: Complex) -> Any:
    """By real parts, and then by imaginary ones, as in NumPy and MLX. False beside a NaN."""
    is_before = (x.real < y.real) | ((x.real == y.real) & (x.imag <= y.imag))
    return is_before & ~(_is_nan(x) | _is_nan(y))


RULES: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: Complex(x.real + y.real, x.imag + y.imag),
    "subtract": lambda x, y: Complex(x.real - y.real, x.imag - y.imag),
    "multiply": _multiply,
    "divide": _divide,
    "negative": lambda x: Complex(-x.real, -x.imag),
    "conjugate": lambda x: Complex(x.real, -x.imag),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "absolute": _absolute,
    "angle": _angle,
    "equal": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "not_equal": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
    "maximum": lambda x, y: _choose(_is_at_most(x, y) | _is_nan(y), y, x),
    "minimum": lambda x, y: _choose(_is_at_most(y, x) | _is_nan(y), y, x),
    "floating": lambda x, *others: x,
    "exp": _exp,
    "expm1": _expm1,
    "log": lambda x: Complex(log(_absolute(x)), _angle(x)),
    "sqrt": _sqrt,
}
