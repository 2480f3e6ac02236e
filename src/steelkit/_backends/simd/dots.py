"""Dot instructions, which add several products to each lane, and their plain equivalents."""

from typing import NamedTuple

from steelkit._backends.simd.function import current
from steelkit._backends.simd.values import Value, call, fma, unify
from steelkit._ir.dtypes import DType


class Dot(NamedTuple):
    """Each lane of its factors is a 32-bit word, which holds `depth` elements of these dtypes."""

    left: DType
    right: DType

    @property
    def depth(self) -> int:
        return 4 // self.left.itemsize

    def __call__(self, x: Value, y: Value, addend: Value) -> Value:
        """Integers wrap. The bfloat16 instruction takes subnormal factors and sums for zero."""
        x, y = unify(x, y)
        symbol = current().target.dot_intrinsic(self.left, self.right)
        if symbol is None:
            products = zip(elements_of(x, self.left), elements_of(y, self.right), strict=True)
            for factors in reversed([*products]):
                addend = fma(*factors, addend)
            return addend

        def result(*arguments: Value) -> Value:
            return Value(addend.dtype, addend.width, call(symbol, addend.type, *arguments))

        if self.left is DType.bfloat16:
            return result(addend, _as_bfloats(x), _as_bfloats(y))
        if self.left is DType.int16:
            return addend + result(x.bits_as(self.left), y.bits_as(self.right))
        return result(addend, y, x) if self.left.is_signed else result(addend, x, y)


def elements_of(words: Value, dtype: DType) -> list[Value]:
    """The first element of each word, the second and so on, in float32 or int32."""
    if dtype is DType.bfloat16:
        words = words.bits_as(DType.uint32)
        return [half.bits_as(DType.float32) for half in (words << 16, words & 0xFFFF0000)]
    words, rest = words.bits_as(DType.int32 if dtype.is_signed else DType.uint32), 32 - dtype.bits
    return [(words << up >> rest).to(DType.int32) for up in range(rest, -1, -dtype.bits)]


class _Bfloats(Value):
    """In LLVM's own type. All other instructions get halves as integers."""

    @property
    def type(self) -> str:
        return f"<{self.width} x bfloat>"


def _as_bfloats(words: Value) -> Value:
    name = current().instruction(f"bitcast {words} to <{2 * words.width} x bfloat>")
    return _Bfloats(DType.bfloat16, 2 * words.width, name)
