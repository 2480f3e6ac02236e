"""Dot products with quantized weights, from which each group's scale and bias are factored out.

    sum(a * (scale * code + bias)) = scale * sum(a * code) + bias * sum(a)

A lane holds several neighbouring codes. Each is masked in place, without a shift, which leaves it
multiplied by a power of two; `a` is reordered to match, and divided by that power. So a vector of
weights takes a mask, a conversion and one FMA. Unpacking takes a shift and another FMA as well.

This would turn an infinite activation into NaN, and could overflow or underflow on an extreme one,
so `stage` looks for those first. Huge weights can overflow too, which shows in the sums.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.codes import fit_a_table, load_fields
from steelkit._backends.cpu.loaders.interface import MAX_STEP_VECTORS, Room, Span
from steelkit._backends.cpu.loaders.rounding import MAX_SIZE
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Index, Value, Variable, constant, divided, fma
from steelkit._integers import power_of_two_below
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import RUN, WORD_BITS, Encoding

if TYPE_CHECKING:
    from steelkit._backends.cpu.loaders.packed import PackedLoader, PackedStep

_MAX_ROWS = 2  # each row pays for the factors, whereas all rows share the cost of unpacking


class FactoredDots(NamedTuple):
    streams: int

    @staticmethod
    def choose(
        encoding: Encoding, target: Target, dtype: DType, rows: int
    ) -> "FactoredDots | None":
        """Looking weights up in a table is as quick, where one instruction permutes 16 lanes."""
        has_table = fit_a_table(target, encoding.bits, dtype) and target.lanes(dtype) >= 16
        if rows > _MAX_ROWS or has_table or not encoding.is_affine or encoding.group_size < RUN:
            return None
        return FactoredDots((target.vector_registers - 3) // (2 * rows + 1))  # two sums, and codes

    def chunk_k(self, most: int, rows: int) -> int:
        return most // rows

    def staged(self, b: "PackedLoader", span: Span, room: Room) -> "_Staged":
        return _Staged(b, span, room[1])


class _Staged:
    def __init__(self, b: "PackedLoader", span: Span, max_k: int) -> None:
        self._b, self._span, self._max_k = b, span, max_k
        self._bits, self._dtype, self._width = b.encoding.bits, b.dtype, b.width
        self._step_vectors = min(b.encoding.group_size // b.width, MAX_STEP_VECTORS)
        self._step_size = self._step_vectors * b.width
        fitting = power_of_two_below(WORD_BITS // self._bits)
        # A load can widen whole bytes, which then need no mask.
        self._codes_in_lane = 1 if self._bits == 8 else min(self._step_vectors, fitting)
        # Each step's vectors of `a`, and then their sum.
        shape = _MAX_ROWS, max_k // self._step_size, self._step_vectors + 1, b.width
        self._a = scratch(b.dtype, *shape)[:, -divided(span[0], self._step_size) :].settled()

    def stage(self, rows: Iterable[tuple[Value, Tensor]]) -> Value:
        is_extreme = Variable(constant(False, DType.bool, self._width))
        for row, source in rows:
            for k in loop(*self._span, self._width):
                size = abs(source[k].load(Lanes(self._width)).to(self._dtype))
                is_extreme.value |= (size > MAX_SIZE) | ((size < 1 / MAX_SIZE) & (size > 0))
            self._stage_row(row, source)
        return ~is_extreme.value.any()

    def add(
        self, tile: tiles.Tile, top: Value, streams: Sequence["PackedLoader"], next_row: Index
    ) -> None:
        streams = self._b.opened(streams, 1, self._span, (1, self._max_k))
        ahead = [stream.ahead(next_row, 1 - next_row) for stream in streams]
        for step in self._b.steps(*self._span, MAX_STEP_VECTORS):
            for stream in ahead:
                stream.prefetch(0, step)
            self._add_step(tile, streams, step)

    def _stage_row(self, row: Value, source: Tensor) -> None:
        width, count = self._width, self._codes_in_lane
        for k in loop(*self._span, self._step_size):
            staged, vectors = self._a[row, divided(k, self._step_size)], []
            for first in range(0, self._step_vectors, count):
                values = source[k + first * width].load(Lanes(count * width)).to(self._dtype)
                for code in range(count):
                    vectors.append(values.shuffle(range(code, count * width, count)))
                    staged[first + code, 0].store(vectors[-1] * 2.0 ** -self._shift_left_in(code))
            staged[self._step_vectors, 0].store(functools.reduce(operator.add, vectors))

    def _add_step(
        self, tile: tiles.Tile, streams: Sequence["PackedLoader"], step: "PackedStep"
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
            scale, bias = stream.factors_by_lane(0, step.group, [0])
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
