"""The work of `decode` on one register tile of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.kv_layout import KVTile
from steelkit._backends.cpu.attention.non_finite import Detector
from steelkit._backends.cpu.attention.score_matrix import RowIndices, ScoreMatrix
from steelkit._backends.cpu.attention.traits import KEY_TILE, Traits
from steelkit._backends.cpu.transposes import sum_each
from steelkit._backends.simd.control import Lanes, loop, vectors, when
from steelkit._backends.simd.graphs import Partial
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    constant,
    fma,
    lane_numbers,
    larger,
    smaller,
    where,
)
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph


class Run(NamedTuple):
    """Its *members* are each register tile of rows of each head."""

    row_tiles: int
    heads: int = 1
    keys: int = KEY_TILE  # of a tile
    in_order: bool = False  # whether it must give the bits of `attention`


class Streamed(NamedTuple):
    """One member's keys or values in a tile."""

    first_tile: KVTile  # of the run's first head
    head_stride: Index
    member: Value
    run: Run
    length: Value

    def row(self, key: Index) -> Tensor:
        return self._of_head(self.member // self.run.row_tiles, key)

    def ahead(self, key: Index) -> Tensor:
        """What to prefetch beside a row: the members go through the next tile in memory's order."""
        row_tiles, heads, keys, _ = self.run
        place = (self.member * keys + key) // row_tiles
        return self._of_head(place % heads, keys + place // heads)

    def _of_head(self, head: Value, key: Index) -> Tensor:
        row = self.first_tile.row(key)
        offset = head * self.head_stride if self.run.heads > 1 else 0
        return Tensor(row.pointer.advanced(offset, row.dtype), row.dtype, row.strides)


class Rows(NamedTuple):
    """What a member keeps from one tile of keys to the next."""

    indices: Tensor
    q: Tensor
    out: Tensor
    row_max: Tensor
    row_sum: Tensor

    @staticmethod
    def allocate(traits: Traits, members: int) -> "Rows":
        dtype, width, head_dim, value_dim, rows, _ = traits
        return Rows(
            scratch(DType.int32, members, 2, rows),
            *(scratch(dtype, members, rows, round_up(x, width)) for x in (head_dim, value_dim)),
            *(scratch(dtype, members, rows) for _ in range(2)),
        )


class OnlineSoftmax:
    """For one register tile of rows."""

    def __init__(self, traits: Traits, matrix: ScoreMatrix, first_row: Value, kept: Rows) -> None:
        dtype, width, _, _, rows, _ = traits
        self._traits, self._lanes, self._matrix = traits, Lanes(width), matrix
        self._variant, self._diagonals = matrix.variant, matrix.layout.diagonals
        self._first_row, self.height = first_row, smaller(rows, matrix.rows - first_row)
        self.indices = RowIndices(kept.indices, rows)
        self._q, self._out, self._row_max, self._row_sum = kept[1:]
        self._products = scratch(dtype, rows, KEY_TILE, width)  # a score is the sum of the lanes
        self._biases, self._scores, self._weights = (
            scratch(dtype, rows, KEY_TILE) for _ in range(3)
        )
        self._corrections = scratch(dtype, rows)

    def begin(self, q: Tensor, scale: Value) -> None:
        dtype, width, head_dim, value_dim, rows, _ = self._traits
        self.indices.fill(self._matrix, self._first_row, self.height)
        for i in loop(0, rows):
            query = q[self.indices[i]]
            for column, lanes in vectors(0, head_dim, width):
                scaled = query[column].load(lanes).to(dtype) * scale
                self._q[i, column].store(*tiles.zeroed([scaled], lanes))
            for column in loop(0, value_dim, width):
                self._out[i, column].store(constant(0, dtype, width))
            self._row_max[i].store(constant(-math.inf, dtype))
            self._row_sum[i].store(constant(0, dtype))

    def find_biases(self, first_key: Value, count: Value) -> Value:
        """Store what masking adds to each score. Returns `count`, less the trailing masked keys."""
        (dtype, width, _, _, rows, _), variant = self._traits, self._variant
        ends = Variable(constant(0, DType.int32, width))
        for i in loop(0, rows):
            head, position = self.indices[i]
            function = variant.mask_function and self._given_row(variant.mask_function, i)
            if (mask := variant.mask_array) is not None:
                for at, lanes in vectors(0, count, width):
                    value = mask[head, position, first_key + at].load(lanes).to(dtype)
                    self._biases[i, at].store(softmax.as_bias(mask.dtype, value))
            lowest, highest = (position + diagonal - first_key for diagonal in self._diagonals)
            start = larger(lowest, 0).to(DType.int32)
            stop = larger(smaller(highest + 1, count), 0).to(DType.int32)
            for key in loop(0, count, width):
                keys, place = lane_numbers(width) + key.to(DType.int32), self._biases[i, key]
                is_seen = (keys >= start) & (keys < stop)
                if function:
                    is_seen &= function.results(variant.keys(first_key + key, width), width)[0]
                bias = place.load(self._lanes) if mask else constant(0, dtype)
                bias = where(is_seen, bias, -math.inf)
                place.store(bias)
                ends.value = larger(where(bias != -math.inf, keys + 1, 0), ends.value)
        return ends.value.across(larger).to(DType.int64)

    def multiply(self, k: Streamed) -> None:
        """Each column of the register tile reads its own run of the keys, as one stream."""
        dtype, width, head_dim, _, rows, columns = self._traits
        run = ceil_div(k.length, columns)
        for first in loop(0, run):
            keys = [smaller(first + j * run, k.length - 1) for j in range(columns)]
            lines, ahead = (
                [*map(k.row, keys)],
                [k.ahead(first * columns + j) for j in range(columns)],
            )
            tile = tiles.zero_tile(rows, columns, dtype, width)
            for at, lanes in vectors(0, head_dim, width):
                for line in ahead:
                    line[at].prefetch(level=2)
                right = tiles.zeroed([line[at].load(lanes).to(dtype) for line in lines], lanes)
                left = (self._q[i, at].load(self._lanes) for i in range(rows))
                tiles.add_outer_product(tile, left, right)
            for i, cells in enumerate(tile):
                for j, cell in enumerate(cells):
                    self._products[i, first + j * run, 0].store(cell.value)

    def find_weights(self, first_key: Value, count: Value) -> None:
        (dtype, width, _, _, rows, _), variant = self._traits, self._variant
        for i in loop(0, rows):
            score_mod = variant.score_mod and self._given_row(variant.score_mod, i)
            draw = variant.draw and self._given_row(variant.draw, i)
            old_max = self._row_max[i].load()
            maxima, sums = Variable(old_max.spread(width)), Variable(constant(0, dtype, width))
            for key in loop(0, count, width):
                dots = self._dots(i, key)
                if score_mod:
                    inputs = variant.keys(first_key + key, width) | variant.scores(dots)
                    [dots] = score_mod.results(inputs, width)
                score = softmax.add_bias(dots, self._biases[i, key].load(self._lanes))
                self._scores[i, key].store(score)
                maxima.value = larger(score, maxima.value)
            row_max = maxima.value.across(larger)
            for key in loop(0, count, width):
                weight = softmax.weight(self._scores[i, key].load(self._lanes), row_max)
                self._add_weight(sums, i, key, weight)
                if draw:
                    [draws] = draw.results(variant.keys(first_key + key, width), width)
                    weight = where(variant.is_spared(draws), weight, 0)
                self._weights[i, key].store(weight)
            self._row_max[i].store(row_max)
            self._correct(i, old_max, row_max, sums.value)

    def _dots(self, i: Value, key: Value) -> Value:
        width = self._traits.width
        return sum_each([self._products[i, key + j, 0].load(self._lanes) for j in range(width)])

    def _add_weight(self, sums: Variable, i: Value, key: Value, weight: Value) -> None:
        sums.value += weight

    def _correct(self, i: Value, old_max: Value, row_max: Value, sums: Value) -> None:
        self._corrections[i].store(correction := softmax.weight(old_max, row_max))
        self._row_sum[i].store(fma(self._row_sum[i].load(), correction, sums.sum()))

    def add_values(self, v: Streamed) -> None:
        _, width, _, value_dim, _, columns = self._traits
        whole = value_dim - value_dim % (columns * width)
        for left in loop(0, whole, columns * width):
            self._add_columns(v, left, [self._lanes] * columns)
        rest = [min(width, value_dim - at) for at in range(whole, value_dim, width)]
        if rest:
            self._add_columns(v, whole, [Lanes(width, None if n == width else n) for n in rest])

    def save(self, i: Value, partial: Tensor) -> None:
        """Store a row as a partial: see `epilogue`."""
        _, width, _, value_dim, *_ = self._traits
        for column, lanes in vectors(0, value_dim, width):
            partial[column].store(self._out[i, column].load(self._lanes), lanes)
        partial[value_dim].store(self._row_max[i].load())
        partial[value_dim + 1].store(self._row_sum[i].load())

    def _given_row(self, function: Graph, i: Value) -> Partial:
        return self._variant.begin(function).given(self._variant.rows(*self.indices[i]))

    def _add_columns(self, v: Streamed, first: Index, columns: Sequence[Lanes]) -> None:
        """A sum that is not finite is redone without the masked keys, as 0 times NaN is NaN."""
        dtype, width, _, _, rows, _ = self._traits

        def load(key: Value) -> list[Value]:
            row = v.row(key)[first:]
            return [row[j * width].load(lanes).to(dtype) for j, lanes in enumerate(columns)]

        def add_to_out(i: Index, row: list[Variable]) -> None:
            for place, cell in tiles.cells([row], self._out[i:, first:]):
                place.store(fma(place.load(self._lanes), self._corrections[i].load(), cell.value))

        tile = tiles.zero_tile(rows, len(columns), dtype, width)
        for key in loop(0, v.length):
            v.ahead(key)[first].prefetch(level=2, width=len(columns) * width)
            right, left = load(key), [self._weights[i, key].load() for i in range(rows)]
            tiles.add_outer_product(tile, left, right)
        # A NaN or an infinity in v reaches its column in every row, so checking one row is enough.
        detector = Detector(dtype, width)
        for cell in tile[0]:
            detector(cell.value)
        must_redo = detector.found_any()
        with when(~must_redo):
            for number, row in enumerate(tile):
                add_to_out(number, row)

        for i in loop(0, where(must_redo, rows, 0)):
            [row] = tiles.zero_tile(1, len(columns), dtype, width)
            for key in loop(0, v.length):
                with when(self._scores[i, key].load() != -math.inf):
                    tiles.add_outer_product([row], [self._weights[i, key].load()], load(key))
            add_to_out(i, row)
