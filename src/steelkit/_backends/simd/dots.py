"""Dot instructions, which add several products to each lane, and their plain equivalents."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from steelkit._backends.simd.function import current
from steelkit._backends.simd.values import Value, call, constant, fma, from_numbers, unify, where
from steelkit._ir.dtypes import DType


class Dot(NamedTuple):
    """Each lane of its factors is a 32-bit word, which holds `depth` elements of these dtypes."""

    left: DType
    right: DType
    is_narrow: bool = False  # whether a lane holds two 16-bit sums, until it is `widened`

    @property
    def depth(self) -> int:
        return 4 // self.left.itemsize

    def most_products(self, largest: int) -> int:
        """That a narrow lane can add, where no element of the right factor is greater than this."""
        return (2**15 - 1) // (2 * 128 * largest) * self.depth

    def widened(self, sums: Value) -> Value:
        if not self.is_narrow:
            return sums
        zeros = constant(0, sums.dtype, sums.width)
        return Dot(DType.int16, DType.int16)(sums, constant(0x10001, sums.dtype), zeros)

    def __call__(self, x: Value, y: Value, addend: Value) -> Value:
        """Integers wrap. The bfloat16 instructions take subnormal factors and sums for zero."""
        x, y = unify(x, y)
        symbol, is_x86 = current().target.dot_intrinsic(*self), current().target.is_x86
        if symbol is None:
            return self._plain(x, y, addend)

        def result(*arguments: Value) -> Value:
            return Value(addend.dtype, addend.width, call(symbol, addend.type, *arguments))

        if self.left is DType.bfloat16:
            return result(addend, _as_bfloats(x), _as_bfloats(y))
        if self.left is DType.int16:
            return addend + result(x.bits_as(self.left), y.bits_as(self.right))
        words = (y, x) if self.left.is_signed else (x, y)  # the one with no sign comes first
        octets = [word.bits_as(DType.int8) for word in words]
        if self.is_narrow:
            halves = addend.bits_as(DType.int16)
            halves += Value(halves.dtype, halves.width, call(symbol, halves.type, *octets))
            return halves.bits_as(addend.dtype)
        return result(addend, *(words if is_x86 else octets))

    def _plain(self, x: Value, y: Value, addend: Value) -> Value:
        products = [*zip(elements_of(x, self.left), elements_of(y, self.right), strict=True)]
        if self.is_narrow:
            low, high = (fma(*products[at], operator.mul(*products[at + 1])) for at in (0, 2))
            pair = (low & 0xFFFF | high << 16).bits_as(DType.int16)
            return (addend.bits_as(DType.int16) + pair).bits_as(addend.dtype)
        for factors in reversed(products):
            addend = fma(*factors, addend)
        return addend


def look_up_bytes(table: Sequence[int], words: Value) -> Value:
    """Each byte, which is below 16, becomes that entry of the table."""
    indices, symbol = words.bits_as(DType.uint8), current().target.byte_permute_intrinsic
    if symbol is None:
        found = constant(0, DType.uint8, indices.width)
        for index, entry in enumerate(table):
            found = where(indices == index, entry, found)
    else:
        entries = from_numbers([*table] * (indices.width // len(table)), DType.uint8)
        found = Value(DType.uint8, indices.width, call(symbol, indices.type, entries, indices))
    return found.bits_as(words.dtype)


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
