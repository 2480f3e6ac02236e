"""Python's and NumPy's operators where they differ from the hardware's, in terms of primitives.

Both arguments of each function have the same dtype.
"""

from steelkit._ir.expr.composites import maximum, minimum, where
from steelkit._ir.expr.symbols import Symbol, apply


def _safe_divisor(y: Symbol) -> Symbol:
    # Dividing by 0, or the least integer by -1, traps.
    return where((y == 0) | (y == -1), 1, y)


def integer_truncated_remainder(x: Symbol, y: Symbol) -> Symbol:
    divisor = _safe_divisor(y)
    return x - apply("quotient", x, divisor) * divisor


def _rounded_up(truncated_remainder: Symbol, y: Symbol) -> Symbol:
    """Whether a division that rounds toward zero gave one more than the floor."""
    return (truncated_remainder != 0) & ((truncated_remainder < 0) != (y < 0))


def integer_floor_divide(x: Symbol, y: Symbol) -> Symbol:
    quotient = apply("quotient", x, _safe_divisor(y))
    quotient = where(_rounded_up(integer_truncated_remainder(x, y), y), quotient - 1, quotient)
    return where(y == 0, 0, where(y == -1, -x, quotient))


def integer_remainder(x: Symbol, y: Symbol) -> Symbol:
    rest = integer_truncated_remainder(x, y)
    return where(_rounded_up(rest, y), rest + y, rest)


def float_truncated_remainder(x: Symbol, y: Symbol) -> Symbol:
    return apply("fmod", x, y)


def float_floor_divide(x: Symbol, y: Symbol) -> Symbol:
    # floor(x / y) is wrong where the division rounds up to a whole number, as in 1 // 0.1.
    rest = apply("fmod", x, y)
    quotient = apply("rint", (x - rest) / y)
    quotient = where(_rounded_up(rest, y), quotient - 1, quotient)
    return where(y == 0, x / y, apply("copysign", quotient, x / y))


def float_remainder(x: Symbol, y: Symbol) -> Symbol:
    rest = apply("fmod", x, y)
    # A zero takes the sign of y. Adding 0.0 clears its own, and unlike copysign keeps the slope.
    sign = apply("copysign", 1.0, y)
    return (where(_rounded_up(rest, y), rest + y, rest) * sign + 0.0) * sign


def left_shift(x: Symbol, count: Symbol, bits: int) -> Symbol:
    return where((count < 0) | (count >= bits), 0, apply("shift_left", x, count & (bits - 1)))


def right_shift(x: Symbol, count: Symbol, bits: int) -> Symbol:
    all_shifted_out = apply("shift_right", apply("shift_right", x, bits - 1), 1)
    shifted = apply("shift_right", x, count & (bits - 1))
    return where((count < 0) | (count >= bits), all_shifted_out, shifted)


def integer_power(x: Symbol, exponent: Symbol, bits: int) -> Symbol:
    result, square = where((exponent & 1) != 0, x, 1), x
    for bit in range(1, bits):
        square = square * square
        result = where((apply("shift_right", exponent, bit) & 1) != 0, result * square, result)
    return where((exponent < 0) & (abs(x) != 1), 0, result)


def index_in_range(index: Symbol, size: Symbol) -> Symbol:
    """A negative index counts from the end, and one that is still outside is clamped."""
    return minimum(maximum(where(index < 0, index + size, index), 0), size - 1)


def whole_power(x: Symbol, exponent: int) -> Symbol:
    """`x ** exponent` for a known, positive exponent."""
    if exponent == 1:
        return x
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
