"""Quantized products in integers, for the dot instructions.

    sum(a * (scale * code + bias)) = scale * step * sum(q * code) + bias * step * sum(q)

Each *block* of `a`, which lies within a group of the weights, is rounded to integers `q` times one
`step`. A `q` is cut into signed *digits* that a dot instruction can take. Three bytes keep as many
bits of a block's greatest value as float32 has, and one byte is `precision="int8"`.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from steelkit._backends.cpu.loaders.codes import field_across
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.dots import Dot, look_up_bytes
from steelkit._backends.simd.memory import Place, Tensor
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import (
    Value,
    Variable,
    constant,
    divided,
    fma,
    larger,
    smaller,
    where,
)
from steelkit._integers import power_of_two_below
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import E2M1, WORD_BITS, Encoding
from steelkit._ir.problems import ProductProblem

Header: TypeAlias = Callable[[int], Value]  # loads one of the vectors before a block's words

MAX_SIZE = 2.0**90  # of an activation or its inverse, which leaves a word's 32 bits to spare

_FULL_BITS = 24
_MAX_BLOCK = 128  # so that no sum overflows
_MIN_BLOCK = 16
_E2M1_OFFSET = 12  # makes twice each value a byte with no sign
_TO_INTEGER = 1.5 * 2.0**23  # adding this leaves a small float's nearest integer in the low bits
_SMALL, _TINY = 2.0**-8, 2.0**-22  # relative to a block's greatest value


class Rounding(NamedTuple):
    encoding: Encoding
    dot: Dot
    digits: int
    block: int

    @staticmethod
    def choose(problem: ProductProblem, target: Target) -> "Rounding | None":
        packed = problem.b_format
        if not packed or not packed.along_k or problem.accumulator is not DType.float32:
            return None
        encoding = packed.encoding
        if encoding.codes == "e4m3" or problem.masks or problem.segmented_axis == "k":
            return None
        if encoding.group_size * encoding.bits < WORD_BITS:
            return None
        largest = 2 * _E2M1_OFFSET if encoding.codes == "e2m1" else (1 << encoding.bits) - 1
        choices = [Dot(DType.int8, DType.uint8), Dot(DType.int8, DType.int8)]
        choices += [Dot(DType.int8, DType.uint8, is_narrow=True)]
        choices += [Dot(DType.int16, DType.int16)] * (encoding.is_affine and problem.allow_int8)
        for dot in choices:
            most = power_of_two_below(dot.most_products(largest)) if dot.is_narrow else _MAX_BLOCK
            if most >= _MIN_BLOCK and target.prefers_dot(*dot):
                digits = 1 if problem.allow_int8 else _FULL_BITS // 8
                return Rounding(encoding, dot, digits, min(encoding.group_size, most, _MAX_BLOCK))
        return None

    @property
    def header(self) -> int:
        """The vectors that are staged before a block's words.

        They are its step, and then its total. Without biases, they are its `first_sums` instead.
        """
        return 2 if self.encoding.is_affine else 1 + self.digits

    def places(self, count: int) -> list[range]:
        """For each word that `code_words` makes of so many codes, which of them it holds."""
        bits, depth = self.encoding.bits, self.dot.depth
        apart = 1 if WORD_BITS % bits else self.dot.right.bits // bits
        starts = (first + at for first in range(0, count, apart * depth) for at in range(apart))
        return [range(start, start + apart * depth, apart) for start in starts]

    def code_words(self, words: Sequence[Value]) -> Iterator[Value]:
        """Packed words, as the right factors of the dot instruction."""
        (kind, bits, *_), size = self.encoding, self.dot.right.bits
        mask, shifts = (1 << bits) - 1, range(0, WORD_BITS, size)
        for places in self.places(len(words) * WORD_BITS // bits):
            if WORD_BITS % bits:
                fields = (field_across(words, code, bits) & mask for code in places)
                word = functools.reduce(operator.or_, map(operator.lshift, fields, shifts))
            else:
                word = field_across(words, places[0], bits) & sum(mask << at for at in shifts)
            if kind == "e2m1":
                table = [int(sign * 2 * x) + _E2M1_OFFSET for sign in (1, -1) for x in E2M1]
                word = look_up_bytes(table, word)
            yield (word ^ 0x80808080 if self._centres_codes else word).bits_as(DType.int32)

    def factors(self, scale: Value, *bias: Value) -> list[Value]:
        """The scale and any bias that go with `code_words`."""
        if not bias:
            return [scale * 0.5]
        return [scale, fma(scale, 128, *bias) if self._centres_codes else bias[0]]

    @property
    def _centres_codes(self) -> bool:
        return self.encoding.bits == 8 and self.dot.right is DType.int8

    def round(self, values: Tensor, staged: Tensor, width: int) -> Value:
        """Each lane of `values` is a block. `staged` gets its header, and then its words.

        Those meet the `code_words`, each with its highest digit first. An infinity or NaN makes the
        step NaN. Returns whether all blocks are finite, and of a range that they suit.
        """
        unrolled = self.places(1)[0].step * self.dot.depth  # the fewest that fill whole words

        def runs() -> Iterator[tuple[Value, list[Value]]]:
            for first in loop(0, self.block, unrolled):
                yield first, [values[first + k, 0].load(Lanes(width)) for k in range(unrolled)]

        low, high, poison = (Variable(constant(0, DType.float32, width)) for _ in range(3))
        for _, run in runs():
            low.value = smaller(_pairwise(smaller, run), low.value)
            high.value = larger(_pairwise(larger, run), high.value)
            poison.value += _pairwise(operator.add, [x * 0 for x in run])
        size = larger(high.value, -low.value)
        rounder = (
            _Exact(size) if self.digits > 1 else _Nearest(self.dot.left, low.value, high.value)
        )
        totals = [Variable(constant(0, DType.int32, width)) for _ in range(self.header - 1)]
        offsets = constant(_E2M1_OFFSET * 0x01010101, DType.int32)
        for first, run in runs():
            words = staged[self.header + divided(first, self.dot.depth) * self.digits :]
            for number, places in enumerate(self.places(unrolled)):
                integers = [rounder.integer(run[k]) for k in places]
                if self.encoding.is_affine:
                    totals[0].value += _pairwise(operator.add, integers)
                for digit, word in enumerate(self._digit_words(integers)):
                    words[number * self.digits + digit, 0].store(word)
                    if not self.encoding.is_affine:
                        totals[digit].value = self.dot(word, offsets, totals[digit].value)
        step = rounder.step + poison.value
        if self.encoding.is_affine:
            rest = [totals[0].value.to(step.dtype) * step]
        else:
            rest = [
                -x.value.bits_as(DType.int16 if self.dot.is_narrow else staged.dtype)
                for x in totals
            ]
        for at, vector in enumerate((step, *rest)):
            staged[at, 0].store(vector.bits_as(staged.dtype))
        is_moderate = (size == 0) | ((size > 1 / MAX_SIZE) & (size < MAX_SIZE))
        return ~(~(is_moderate & (poison.value == 0) & rounder.is_faithful())).any()

    def _digit_words(self, integers: Sequence[Value]) -> Iterator[Value]:
        """Adding half the base to a digit and flipping its top bit gives it a sign."""
        size = self.dot.left.bits
        halves = sum(1 << (digit + 1) * size - 1 for digit in range(self.digits - 1))
        signed = [(x + halves) ^ halves for x in integers]
        for digit in reversed(range(self.digits)):
            fields = (x >> digit * size & (1 << size) - 1 for x in signed)
            yield _pairwise(operator.or_, [x << at * size for at, x in enumerate(fields)])

    def first_sums(self, header: Header, width: int) -> list[Value]:
        """For each digit. They cancel, exactly, what the offset of e2m1's codes will add."""
        if self.encoding.is_affine:
            return [constant(0, DType.int32, width)] * self.digits
        return [header(1 + digit).spread(width) for digit in range(self.digits)]

    def add_scaled(
        self, place: Place, sums: Sequence[Value], header: Header, factors: Sequence[Value]
    ) -> None:
        """From each digit's sums over a block."""
        high, *lower = (self.dot.widened(x) for x in sums)
        products = high.to(DType.float32)
        if lower:
            low = functools.reduce(lambda x, y: (x << 8) + y, lower).to(DType.float32)
            products = fma(products, 256.0 ** len(lower), low)
        total = place.load(Lanes(high.width))
        for bias in factors[1:]:
            total = fma(header(1).bits_as(DType.float32), bias, total)
        place.store(fma(products * header(0).bits_as(DType.float32), factors[0], total))


class _Nearest:
    """One digit. The step's sign gives the greatest value the end of the range that is longer."""

    def __init__(self, digit: DType, low: Value, high: Value) -> None:
        end, size, other = 1 << digit.bits - 1, larger(high, -low), smaller(high, -low)
        # The inverse of a tiny step would overflow.
        self._lift = where(size < 1 / MAX_SIZE, constant(2.0**64, size.dtype), 1)
        step = larger(size * self._lift * (1 / end), other * self._lift * (1 / (end - 1)))
        step = where(high > -low, -step, step)
        self._inverse, self.step = where(size == 0, 0, 1 / step), step / self._lift

    def integer(self, x: Value) -> Value:
        shifted = fma(x * self._lift, self._inverse, _TO_INTEGER).bits_as(DType.int32)
        return shifted - constant(_TO_INTEGER, DType.float32).bits_as(DType.int32)

    def is_faithful(self) -> Value:
        return constant(True, DType.bool)


class _Exact:
    """Several digits. The step is a power of two, so a value that has few bits stays as it is."""

    def __init__(self, size: Value) -> None:
        # The margin leaves room for the signs of the lower digits.
        power = (size * (1 + 2.0**-7)).bits_as(DType.int32) & 0x7F800000
        self.step = larger(power.bits_as(DType.float32), 1 / MAX_SIZE) * 2.0 ** (2 - _FULL_BITS)
        self._inverse, self._size = 1 / self.step, size
        self._lead, self._has_tiny = (
            Variable(constant(0, dtype, size.width)) for dtype in (DType.int32, DType.bool)
        )

    def integer(self, x: Value) -> Value:
        scaled = x * self._inverse
        rounded = scaled.nearest_integer()
        is_large = abs(x) >= self._size * _SMALL
        is_blurred = ~is_large & (rounded.to(x.dtype) != scaled)
        self._lead.value += is_large.to(DType.int32) - is_blurred.to(DType.int32)
        self._has_tiny.value |= (abs(x) < self._size * _TINY) & (x != 0)
        return rounded

    def is_faithful(self) -> Value:
        """Whether large values outnumber the small ones that lost bits, and none is tiny."""
        return (self._lead.value > 0) & ~self._has_tiny.value


def _pairwise(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    while len(values) > 1:
        values = [*map(combine, values[::2], values[1::2])]
    return values[0]
