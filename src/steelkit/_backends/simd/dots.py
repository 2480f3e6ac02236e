"""Dot instructions, which add several products to each lane, and their plain equivalents."""

from steelkit._backends.simd.function import current
from steelkit._backends.simd.values import Value, call, fma, unify
from steelkit._ir.dtypes import DType


def widened_pairs(words: Value) -> list[Value]:
    """The first and the second bfloat16 of each 32-bit word, in float32."""
    words = words.bits_as(DType.uint32)
    return [half.bits_as(DType.float32) for half in (words << 16, words & 0xFFFF0000)]


def bfloat16_dot(x: Value, y: Value, addend: Value) -> Value:
    """addend + x[1] * y[1] + x[0] * y[0], where each lane of x and y holds two bfloat16.

    The instruction takes subnormal factors and sums for zero.
    """
    x, y = unify(x, y)
    if symbol := current().target.bfloat16_dot_intrinsic:
        name = call(symbol, addend.type, addend, _as_bfloats(x), _as_bfloats(y))
        return Value(addend.dtype, addend.width, name)
    (x0, x1), (y0, y1) = widened_pairs(x), widened_pairs(y)
    return fma(x0, y0, fma(x1, y1, addend))


class _Bfloats(Value):
    """In LLVM's own type. All other instructions get halves as integers."""

    @property
    def type(self) -> str:
        return f"<{self.width} x bfloat>"


def _as_bfloats(words: Value) -> Value:
    name = current().instruction(f"bitcast {words} to <{2 * words.width} x bfloat>")
    return _Bfloats(DType.bfloat16, 2 * words.width, name)
