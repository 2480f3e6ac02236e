"""Attention for a few queries on the CPU, as in decoding.

There are too few queries to fill the lanes, so vectors run along the head for both products, and
along the keys for the softmax between them. Keys and values are read once, in place, for all the
heads of a group. To feed many threads an item has one *split* of the keys: see `merge_splits`.
With so few rows, evaluating a mask is as cheap as bounding it, so that is how dead tiles are found.

Bound by memory bandwidth.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.merge_splits import merge_row
from steelkit._backends.cpu.attention.non_finite import Detector
from steelkit._backends.cpu.attention.query_rows import QueryRows
from steelkit._backends.cpu.attention.score_functions import Context, Functions, Rules
from steelkit._backends.cpu.simd import (
    Index,
    Lanes,
    Partial,
    Tensor,
    Value,
    Variable,
    constant,
    fma,
    kernel,
    larger,
    loop,
    scratch,
    smaller,
    unravel,
    vectors,
    when,
    where,
)
from steelkit._backends.cpu.simd.values import lane_numbers
from steelkit._backends.cpu.transposes import sum_each
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph

KEY_TILE = 64


class Setting(NamedTuple):
    """What `decode` is compiled for."""

    dtype: DType
    width: int
    depth: int
    value_depth: int
    rows: int  # of an item, and of its register tiles
    tile_columns: int  # keys, or vectors of values, in a register tile


@kernel
def decode(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    band: Sequence[Value],
    scale: Value,
    inputs: Sequence[Any],
    context: Sequence[Any],
    partials: Tensor | None,
    ending: Sequence[Any],
    *,
    functions: Functions,
    setting: Setting,
) -> None:
    """Without `partials` there is one split, and `ending` is as for `merge_splits`."""
    batch, key_head, split, row_group = unravel(item, grid)
    (row_count, keys, group, first_key, split_keys), (q, k, v, mask) = sizes, inputs
    rows = QueryRows(batch, key_head, group, band, keys)
    first_row = row_group * setting.rows
    height = smaller(setting.rows, row_count - first_row)
    start = first_key + split * split_keys
    stop = smaller(start + split_keys, rows.seen_by_any(first_row, first_row + height - 1)[1])
    rules = Rules(band, mask, functions, Context(context, batch))
    state = _Softmax(setting, rules, rows, first_row, height)

    state.begin(q, scale.to(setting.dtype))
    for origin in loop(start, stop, KEY_TILE):
        count = state.find_biases(origin, smaller(KEY_TILE, stop - origin))
        with when(count > 0):
            state.score(k[batch, key_head, origin:], count)
            state.weigh(origin, count)
            state.add_values(v[batch, key_head, origin:], count)
    for i in loop(0, height):
        index = state.index(i)
        if partials is not None:
            state.save(i, partials[*index, split])
        else:
            only_split = scratch(setting.dtype, 1, setting.value_depth + 2)
            state.save(i, only_split[0])
            merge_row(only_split, index, (1, setting.value_depth), ending, setting.width)


class _Softmax:
    """The running softmax of an item's rows. Past the last row, it repeats that one."""

    def __init__(
        self, setting: Setting, rules: Rules, rows: QueryRows, first: Value, height: Value
    ) -> None:
        self._rules = rules
        self._setting, self._rows, self._first, self._height = setting, rows, first, height
        dtype, width, depth, value_depth, count, _ = setting
        self._lanes = Lanes(width)
        self._heads, self._positions = (scratch(DType.int64, count) for _ in range(2))
        self._queries = scratch(dtype, count, round_up(depth, width))
        self._products = scratch(dtype, count, KEY_TILE, width)  # their lanes not yet added
        self._biases, self._scores, self._weights = (
            scratch(dtype, count, KEY_TILE) for _ in range(3)
        )
        self._sums = scratch(dtype, count, round_up(value_depth, width))
        self._peaks, self._totals, self._fades = (scratch(dtype, count) for _ in range(3))

    def begin(self, q: Tensor, scale: Value) -> None:
        dtype, width, depth, value_depth, count, _ = self._setting
        for i in loop(0, count):
            batch, head, position = self._rows.index(self._first + smaller(i, self._height - 1))
            self._heads[i].store(head)
            self._positions[i].store(position)
            query = q[batch, head, position]
            for column, lanes in vectors(0, depth, width):
                scaled = query[column].load(lanes).to(dtype) * scale
                self._queries[i, column].store(*tiles.zeroed([scaled], lanes))
            for column in loop(0, value_depth, width):
                self._sums[i, column].store(constant(0, dtype, width))
            self._peaks[i].store(constant(-math.inf, dtype))
            self._totals[i].store(constant(0, dtype))

    def find_biases(self, origin: Value, count: Value) -> Value:
        """Note what to add to each score of a tile. Returns its count, to the last key kept."""
        (dtype, width, *_), (band, mask, functions, context) = self._setting, self._rules
        ends = Variable(constant(0, DType.int32, width))
        for i in loop(0, self._setting.rows):
            index = self.index(i)
            function = functions.mask and self._for_row(functions.mask, i)
            for key in loop(0, count, width):
                bias = constant(0, dtype, width)
                if function:
                    [kept] = function.results(context.keys(origin + key, width), width)
                    bias = softmax.as_bias(DType.bool, kept.to(dtype))
                self._biases[i, key].store(bias)
            if mask is not None:
                for at, lanes in vectors(0, count, width):
                    value = mask[*index, origin + at].load(lanes).to(dtype)
                    self._biases[i, at].store(softmax.as_bias(mask.dtype, value))
            start = larger(index[-1] + band[0] - origin, 0).to(DType.int32)
            stop = larger(smaller(index[-1] + band[1] + 1 - origin, count), 0).to(DType.int32)
            for key in loop(0, count, width):
                keys, place = lane_numbers(width) + key.to(DType.int32), self._biases[i, key]
                bias = where((keys >= start) & (keys < stop), place.load(self._lanes), -math.inf)
                place.store(bias)
                ends.value = larger(where(bias != -math.inf, keys + 1, 0), ends.value)
        return ends.value.across(larger).to(DType.int64)

    def score(self, keys: Tensor, count: Value) -> None:
        dtype, width, depth, _, rows, columns = self._setting
        run = ceil_div(count, columns)  # of keys that one stream reads in order
        for first in loop(0, run):
            lines = [keys[smaller(first + j * run, count - 1) :] for j in range(columns)]
            tile = tiles.zero_tile(rows, columns, dtype, width)
            for at, lanes in vectors(0, depth, width):
                for line in lines:
                    line[KEY_TILE, at].prefetch(level=2)
                right = tiles.zeroed([line[0, at].load(lanes).to(dtype) for line in lines], lanes)
                left = (self._queries[i, at].load(self._lanes) for i in range(rows))
                tiles.add_outer_product(tile, left, right)
            for i, cells in enumerate(tile):
                for j, cell in enumerate(cells):
                    self._products[i, first + j * run, 0].store(cell.value)

    def weigh(self, origin: Value, count: Value) -> None:
        (dtype, width, *_), (_, _, functions, context) = self._setting, self._rules
        for i in loop(0, self._setting.rows):
            score_mod = functions.score_mod and self._for_row(functions.score_mod, i)
            old_peak = self._peaks[i].load()
            peaks, totals = Variable(old_peak.spread(width)), Variable(constant(0, dtype, width))
            for key in loop(0, count, width):
                dots = sum_each(
                    [self._products[i, key + j, 0].load(self._lanes) for j in range(width)]
                )
                if score_mod:
                    inputs = context.keys(origin + key, width) | context.scores(dots)
                    [dots] = score_mod.results(inputs, width)
                score = softmax.add_bias(dots, self._biases[i, key].load(self._lanes))
                self._scores[i, key].store(score)
                peaks.value = larger(score, peaks.value)
            peak = peaks.value.across(larger)
            for key in loop(0, count, width):
                weight = softmax.weight(self._scores[i, key].load(self._lanes), peak)
                self._weights[i, key].store(weight)
                totals.value += weight
            fade = softmax.weight(old_peak, peak)
            self._peaks[i].store(peak)
            self._fades[i].store(fade)
            self._totals[i].store(fma(self._totals[i].load(), fade, totals.value.sum()))

    def add_values(self, values: Tensor, count: Value) -> None:
        _, width, _, value_depth, _, columns = self._setting
        whole = value_depth - value_depth % (columns * width)
        for left in loop(0, whole, columns * width):
            self._add_columns(values, left, count, [self._lanes] * columns)
        rest = [min(width, value_depth - at) for at in range(whole, value_depth, width)]
        if rest:
            ragged = [Lanes(width, None if valid == width else valid) for valid in rest]
            self._add_columns(values, whole, count, ragged)

    def save(self, i: Value, partial: Tensor) -> None:
        """Store a row as `merge_splits` reads it."""
        _, width, _, value_depth, *_ = self._setting
        for column, lanes in vectors(0, value_depth, width):
            partial[column].store(self._sums[i, column].load(self._lanes), lanes)
        partial[value_depth].store(self._peaks[i].load())
        partial[value_depth + 1].store(self._totals[i].load())

    def index(self, i: Index) -> tuple[Value, Value, Value]:
        """The row's place in q, the mask and the results."""
        return self._rows.batch, self._heads[i].load(), self._positions[i].load()

    def _for_row(self, function: Graph, i: Value) -> Partial:
        context = self._rules.context
        return context.begin(function).given(context.rows(*self.index(i)[1:]))

    def _add_columns(
        self, values: Tensor, first: Index, count: Value, columns: Sequence[Lanes]
    ) -> None:
        """If a sum is not finite, it is made again without the unseen keys: 0 times NaN is NaN."""
        dtype, width, _, _, rows, _ = self._setting
        values, sums = values[:, first:], self._sums[:, first:]

        def load(key: Value) -> list[Value]:
            return [values[key, j * width].load(lanes).to(dtype) for j, lanes in enumerate(columns)]

        def add_to_sums(i: Index, row: list[Variable]) -> None:
            for place, cell in tiles.cells([row], sums[i:]):
                place.store(fma(place.load(self._lanes), self._fades[i].load(), cell.value))

        tile = tiles.zero_tile(rows, len(columns), dtype, width)
        for key in loop(0, count):
            values[key + KEY_TILE, 0].prefetch(level=2, width=len(columns) * width)
            right = load(key)
            left = [self._weights[i, key].load() for i in range(rows)]
            tiles.add_outer_product(tile, left, right)
        # A NaN or an infinity in v spoils its column in every row, so one row tells.
        detector = Detector(dtype, width)
        for cell in tile[0]:
            detector(cell.value)
        is_spoiled = detector.found_any()
        with when(~is_spoiled):
            for number, row in enumerate(tile):
                add_to_sums(number, row)

        for i in loop(0, where(is_spoiled, rows, 0)):
            [row] = tiles.zero_tile(1, len(columns), dtype, width)
            for key in loop(0, count):
                with when(self._scores[i, key].load() != -math.inf):
                    tiles.add_outer_product([row], [self._weights[i, key].load()], load(key))
            add_to_sums(i, row)
