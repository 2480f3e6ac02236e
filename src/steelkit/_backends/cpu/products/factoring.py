"""Dot products with packed weights, from which each group's scale and bias are factored out.

    sum(a * (scale * code + bias)) = scale * sum(a * code) + bias * sum(a)

A lane holds several neighbouring codes, and each is masked where it lies: `a` is reordered to meet
it, and divided by the power of two that is left in it. So a vector of weights takes a mask, a
conversion and one FMA, where unpacking takes a shift and another FMA as well.

That would make NaN of an infinite activation, and could overflow or underflow on an extreme one.
Huge weights can overflow the two terms, too. `is_safe` tells beforehand, and `has_overflowed`
afterwards, when the weights have to be unpacked instead.
"""

import functools
import math
import operator
from collections.abc import Sequence

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.products import weights
from steelkit._backends.cpu.products.streams import (
    MAX_STEP_VECTORS,
    PackedStreams,
    Span,
    Step,
    Streams,
)
from steelkit._backends.cpu.products.weights import Encoding
from steelkit._backends.cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    Variable,
    constant,
    fma,
    loop,
    scratch,
)
from steelkit._backends.cpu.simd.target import Target
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import WORD_BITS

_MAX_ROWS = 2  # each row pays for the factors, and all share the cost of unpacking
_MAX_SIZE = 2.0**90  # of an activation or its inverse, which leaves a word's 32 bits to spare


def pays(target: Target, bits: int, dtype: DType, rows: int) -> bool:
    """Looking weights up in a table is as quick, where one instruction permutes 16 lanes."""
    has_table = weights.fit_a_table(target, bits, dtype) and target.lanes(dtype) >= 16
    return rows <= _MAX_ROWS and not has_table


def is_safe(a: Tensor, rows: Value, span: Span, dtype: DType, width: int) -> Value:
    is_extreme = Variable(constant(False, DType.bool, width))
    for row in loop(0, rows):
        for k in loop(*span, width):
            size = abs(a[row, k].load(Lanes(width)).to(dtype))
            is_extreme.value |= (size > _MAX_SIZE) | ((size < 1 / _MAX_SIZE) & (size > 0))
    return ~is_extreme.value.any()


def has_overflowed(tile: tiles.Tile) -> Value:
    total = functools.reduce(operator.add, (cell.value for row in tile for cell in row))
    return (~(abs(total) < math.inf)).any()


class FactoredDots:
    """The products of some rows of `a` with packed lines, over a span of up to `max_depth`."""

    def __init__(
        self, encoding: Encoding, dtype: DType, width: int, span: Span, max_depth: int
    ) -> None:
        self._bits, self._dtype, self._width, self._span = encoding.bits, dtype, width, span
        self._step_vectors = min(encoding.group_size // width, MAX_STEP_VECTORS)
        fitting = 1 << (WORD_BITS // self._bits).bit_length() - 1
        # A load can widen whole bytes, which then need no mask.
        self._codes_in_lane = 1 if self._bits == 8 else min(self._step_vectors, fitting)
        # Each step's vectors of `a`, and then their sum.
        steps = max_depth // (self._step_vectors * width)
        memory = scratch(dtype, _MAX_ROWS, steps, self._step_vectors + 1, width)
        self._a = memory[:, -self._step_of(span[0]) :].settled()

    def stage(self, row: Value, source: Tensor) -> None:
        width, count = self._width, self._codes_in_lane
        for k in loop(*self._span, self._step_vectors * width):
            staged, vectors = self._a[row, self._step_of(k)], []
            for first in range(0, self._step_vectors, count):
                values = source[k + first * width].load(Lanes(count * width)).to(self._dtype)
                for code in range(count):
                    vectors.append(values.shuffle(range(code, count * width, count)))
                    staged[first + code, 0].store(vectors[-1] * 2.0 ** -self._shift_left_in(code))
            staged[self._step_vectors, 0].store(functools.reduce(operator.add, vectors))

    def add_step(self, tile: tiles.Tile, lines: Sequence[Streams], step: Step) -> None:
        """tile[i][j] += the product of row i and line j, over one step."""
        width, count, a = self._width, self._codes_in_lane, self._a[:, step.number]
        packed_lines = [line for line in lines if isinstance(line, PackedStreams)]
        sums = tiles.zero_tile(len(tile), len(lines), self._dtype, width)
        for first in range(0, self._step_vectors, count):
            fields = [line.fields(step, first * width, count) for line in packed_lines]
            for code in range(count):
                left = [a[i, first + code, 0].load(Lanes(width)) for i in range(len(tile))]
                for j, field in enumerate(fields):
                    codes = self._masked(field, code)
                    for row, x in zip(sums, left, strict=True):
                        row[j].value = fma(x, codes, row[j].value) if first + code else x * codes
                tiles.fence(sums)
        for j, line in enumerate(packed_lines):
            scale, bias = line.factors(0, step)
            for i, row in enumerate(tile):
                sum_of_a = a[i, self._step_vectors, 0].load(Lanes(width))
                row[j].value = fma(scale, sums[i][j].value, fma(bias, sum_of_a, row[j].value))

    def _step_of(self, k: Index) -> Index:
        return k >> (self._step_vectors * self._width).bit_length() - 1

    def _shift_left_in(self, code: int) -> int:
        """A code that reaches a lane's sign bit is shifted down."""
        return 0 if (code + 1) * self._bits == WORD_BITS else code * self._bits

    def _masked(self, field: Value, code: int) -> Value:
        kept = self._shift_left_in(code)
        masked = field >> (code * self._bits - kept) & ((1 << self._bits) - 1) << kept
        return masked.to(DType.int32).to(self._dtype)
