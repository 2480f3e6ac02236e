"""Dot products with quantized weights, from which each group's scale and bias are factored out.

    sum(a * (scale * code + bias)) = scale * sum(a * code) + bias * sum(a)

A lane holds several neighbouring codes. Each is masked in place, without a shift, which leaves it
multiplied by a power of two; `a` is reordered to match, and divided by that power. So a vector of
weights takes a mask, a conversion and one FMA. Unpacking takes a shift and another FMA as well.

This would turn an infinite activation into NaN, and could overflow or underflow on an extreme one,
so `is_safe` looks for those first. Huge weights can overflow too, which shows in the sums.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.affine_codes import fit_a_table, load_fields
from steelkit._backends.cpu.loaders.interface import MAX_STEP_VECTORS, Span
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Value, Variable, constant, divided, fma
from steelkit._integers import power_of_two_below
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import WORD_BITS

if TYPE_CHECKING:
    from steelkit._backends.cpu.loaders.affine import AffineLoader, AffineStep

_MAX_ROWS = 2  # each row pays for the factors, whereas all rows share the cost of unpacking
_MAX_SIZE = 2.0**90  # of an activation or its inverse, which leaves a word's 32 bits to spare


def pays(target: Target, bits: int, dtype: DType, rows: int) -> bool:
    """Looking weights up in a table is just as quick, where one instruction permutes 16 lanes."""
    has_table = fit_a_table(target, bits, dtype) and target.lanes(dtype) >= 16
    return rows <= _MAX_ROWS and not has_table


class FactoredDots:
    def __init__(self, b: "AffineLoader", span: Span, max_k: int) -> None:
        self._bits, self._dtype, self._width, self._span = b.traits.bits, b.dtype, b.width, span
        self._step_vectors = min(b.traits.group_size // b.width, MAX_STEP_VECTORS)
        self._step_size = self._step_vectors * b.width
        fitting = power_of_two_below(WORD_BITS // self._bits)
        # A load can widen whole bytes, which then need no mask.
        self._codes_in_lane = 1 if self._bits == 8 else min(self._step_vectors, fitting)
        # Each step's vectors of `a`, and then their sum.
        shape = _MAX_ROWS, max_k // self._step_size, self._step_vectors + 1, b.width
        self._a = scratch(b.dtype, *shape)[:, -divided(span[0], self._step_size) :].settled()

    def is_safe(self, a: Tensor, rows: Value) -> Value:
        is_extreme = Variable(constant(False, DType.bool, self._width))
        for row in loop(0, rows):
            for k in loop(*self._span, self._width):
                size = abs(a[row, k].load(Lanes(self._width)).to(self._dtype))
                is_extreme.value |= (size > _MAX_SIZE) | ((size < 1 / _MAX_SIZE) & (size > 0))
        return ~is_extreme.value.any()

    def stage(self, row: Value, source: Tensor) -> None:
        width, count = self._width, self._codes_in_lane
        for k in loop(*self._span, self._step_size):
            staged, vectors = self._a[row, divided(k, self._step_size)], []
            for first in range(0, self._step_vectors, count):
                values = source[k + first * width].load(Lanes(count * width)).to(self._dtype)
                for code in range(count):
                    vectors.append(values.shuffle(range(code, count * width, count)))
                    staged[first + code, 0].store(vectors[-1] * 2.0 ** -self._shift_left_in(code))
            staged[self._step_vectors, 0].store(functools.reduce(operator.add, vectors))

    def add_step(
        self, tile: tiles.Tile, streams: Sequence["AffineLoader"], step: "AffineStep"
    ) -> None:
        width, count, a = self._width, self._codes_in_lane, self._a[:, step.number]
        sums = tiles.zero_tile(len(tile), len(streams), self._dtype, width)
        for first in range(0, self._step_vectors, count):
            words, rest = (x.words[0, step.word :] for x in streams), step.codes[first * width :]
            fields = [load_fields(source, rest, self._bits, count, width) for source in words]
            for code in range(count):
                left = [a[i, first + code, 0].load(Lanes(width)) for i in range(len(tile))]
                for j, field in enumerate(fields):
                    codes = self._masked(field, code)
                    for row, x in zip(sums, left, strict=True):
                        row[j].value = fma(x, codes, row[j].value) if first + code else x * codes
                tiles.fence(sums)
        for j, stream in enumerate(streams):
            scale, bias = stream.factors(0, step)
            for i, row in enumerate(tile):
                sum_of_a = a[i, self._step_vectors, 0].load(Lanes(width))
                row[j].value = fma(scale, sums[i][j].value, fma(bias, sum_of_a, row[j].value))

    def _shift_left_in(self, code: int) -> int:
        """A code that reaches a lane's sign bit is shifted down after all."""
        return 0 if (code + 1) * self._bits == WORD_BITS else code * self._bits

    def _masked(self, field: Value, code: int) -> Value:
        kept = self._shift_left_in(code)
        masked = field >> (code * self._bits - kept) & ((1 << self._bits) - 1) << kept
        return masked.to(DType.int32).to(self._dtype)
