"""Attention for many queries on the CPU: tiled, with an online softmax.

An item is a few *strips* of the rows that read one key head. Everything is held transposed, with
a query in each lane, so the softmax needs no step across lanes, and both products are the same
register tile: scores = k @ q.T, then out.T += v.T @ weights. Each tile of keys and values is packed
once for all the strips. A strip visits only the keys in its band, and skips a tile that the mask
hides from it. Bound by the FMA units; the softmax adds about 8 / depth to their work.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._cpu import softmax, tiles
from steelkit._cpu.plan import FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._cpu.simd import (
    Index,
    Lanes,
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
from steelkit._cpu.softmax import QueryRows
from steelkit._dtypes import DType
from steelkit._integers import ceil_div, round_up
from steelkit._problems import AttentionProblem

_KEY_TILE = 64
_MAX_STRIPS = 8


class Setting(NamedTuple):
    dtype: DType
    width: int
    depth: int
    value_depth: int
    tile_rows: int  # keys or value columns in the register tile
    tile_vectors: int

    @property
    def strip_rows(self) -> int:
        return self.tile_vectors * self.width


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    (batch, _, queries, depth), (_, key_heads, keys, value_depth) = problem.q.shape, problem.v.shape
    tile = (8, 2) if plan.target.vector_registers >= 32 else (4, 3)
    width = plan.target.lanes(problem.accumulator)
    setting = Setting(problem.accumulator, width, depth, value_depth, *tile)
    rows = queries * problem.group
    # A strip's bits do not depend on its neighbours, so items may follow the machine.
    all_strips = batch * key_heads * ceil_div(rows, setting.strip_rows)
    item_rows = setting.strip_rows * min(ceil_div(all_strips, 4 * plan.target.cores), _MAX_STRIPS)
    grid = (batch, key_heads, ceil_div(rows, item_rows))
    work = min(rows, item_rows) * keys * (depth + value_depth) // FMAS_FOR_EACH_READ + 1
    launch = attention(
        math.prod(grid),
        ceil_div(MIN_TASK_WORK, work),  # no coarser, since items differ so in their work
        grid,
        (rows, item_rows, keys, problem.group),
        problem.band,
        problem.scale,
        (problem.q, problem.k, problem.v, problem.mask, problem.sinks),
        (problem.out, problem.lse),
        setting=setting,
    )
    plan.launches.append(launch)


@kernel
def attention(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    band: Sequence[Value],
    scale: Value,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    setting: Setting,
) -> None:
    batch, key_head, number = unravel(item, grid)
    (row_count, item_rows, keys, group), (q, k, v, mask, sinks) = sizes, inputs
    dtype, width, depth, value_depth, tile_rows, _ = setting
    rows = QueryRows(batch, key_head, group, band, keys)
    # Late rows come first: under a causal mask they are the longest tasks.
    first_row = (grid[-1] - 1 - number) * item_rows
    stop_row = smaller(first_row + item_rows, row_count)
    memory = _Memory.allocate(setting)
    key_tile = scratch(dtype, _KEY_TILE + tile_rows, tiles.padded(depth, dtype))
    value_tile = scratch(dtype, _KEY_TILE, tiles.padded(round_up(value_depth, tile_rows), dtype))

    def strips() -> Iterator[_Strip]:
        for index in loop(0, ceil_div(stop_row - first_row, setting.strip_rows)):
            top = first_row + index * setting.strip_rows
            height = smaller(setting.strip_rows, stop_row - top)
            yield _Strip(setting, rows, top, height, _Memory(*(array[index] for array in memory)))

    for strip in strips():
        strip.begin(q, scale.to(dtype), sinks)

    start, stop = rows.seen_by_any(first_row, stop_row - 1)
    for tile_start in loop(start - start % _KEY_TILE, stop, _KEY_TILE):
        count = smaller(_KEY_TILE, stop - tile_start)
        tiles.pack(key_tile, k[batch, key_head, tile_start:], count, depth, width)
        tiles.pack(value_tile, v[batch, key_head, tile_start:], count, value_depth, width)
        for strip in strips():
            strip.attend(tile_start, count, key_tile, value_tile, mask, band)

    for strip in strips():
        strip.finish(*outputs)


class _Memory(NamedTuple):
    """The state of each strip. The last axis of each array is the strip's rows."""

    queries: Tensor
    sums: Tensor  # of the weighted values
    peaks: Tensor
    totals: Tensor  # of the weights
    positions: Tensor

    @staticmethod
    def allocate(setting: Setting) -> "_Memory":
        dtype, rows = setting.dtype, setting.strip_rows
        return _Memory(
            scratch(dtype, _MAX_STRIPS, setting.depth, rows),
            scratch(dtype, _MAX_STRIPS, round_up(setting.value_depth, setting.tile_rows), rows),
            scratch(dtype, _MAX_STRIPS, rows),
            scratch(dtype, _MAX_STRIPS, rows),
            scratch(DType.int32, _MAX_STRIPS, rows),
        )


class _Strip:
    """As many rows as a register tile has lanes, and their running softmax."""

    def __init__(
        self, setting: Setting, rows: QueryRows, top: Value, height: Value, state: _Memory
    ) -> None:
        self._setting, self._rows, self._top, self._height = setting, rows, top, height
        self._state = state
        self._lanes = Lanes(setting.width)
        self._offsets = range(0, setting.strip_rows, setting.width)

    def begin(self, q: Tensor, scale: Value, sinks: Tensor | None) -> None:
        state, (dtype, width, depth, value_depth, tile_rows, _) = self._state, self._setting
        for lane in loop(0, self._setting.strip_rows):
            row = self._row(lane)
            state.positions[lane].store(self._rows.position(row))
            state.peaks[lane].store(softmax.sink_logit(sinks, self._rows.head(row), dtype))
        for offset in self._offsets:
            peak = state.peaks[offset].load(self._lanes)
            state.totals[offset].store(softmax.weight(peak, peak))
            for column in loop(0, round_up(value_depth, tile_rows)):
                state.sums[column, offset].store(constant(0, dtype, width))
        self._pack_rows(state.queries, q, 0, depth, lambda query: query * scale)

    def attend(
        self,
        origin: Value,
        count: Value,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        band: Sequence[Value],
    ) -> None:
        """Take in the `count` packed keys and values, the first of which is number `origin`."""
        dtype, last_row = self._setting.dtype, self._top + self._height - 1
        start, stop = self._rows.seen_by_any(self._top, last_row)
        start, stop = larger(start - origin, 0), smaller(stop - origin, count)
        scores = scratch(dtype, _KEY_TILE + self._setting.tile_rows, self._setting.strip_rows)
        biases = scratch(dtype, _KEY_TILE, self._setting.strip_rows)

        with when(start < stop):
            is_seen: Value | bool = True
            if mask is not None:
                to_bias = functools.partial(softmax.as_bias, mask.dtype)
                self._pack_rows(biases[start:], mask, origin + start, stop - start, to_bias)
                is_seen = self._keeps_any(biases, start, stop)
            with when(is_seen):
                self._score(scores, keys, start, stop)
                if mask is not None:
                    for key, offset, score in self._each(scores, start, stop):
                        bias = biases[key, offset].load(self._lanes)
                        scores[key, offset].store(softmax.add_bias(score, bias))
                common_start, common_stop = self._rows.seen_by_all(self._top, last_row)
                with when((origin + start < common_start) | (origin + stop > common_stop)):
                    self._apply_band(scores, origin, start, stop, band)
                fades = self._weigh(scores, start, stop)
                self._add_values(scores, values, start, stop, fades)

    def finish(self, out: Tensor, lse: Tensor | None) -> None:
        state, setting = self._state, self._setting
        for lane in loop(0, self._height):
            index, total = self._rows.index(self._top + lane), state.totals[lane].load()
            factor = softmax.normaliser(total)
            for column, lanes in vectors(0, setting.value_depth, setting.width):
                out[*index, column].store(state.sums.T[lane, column].load(lanes) * factor, lanes)
            if lse is not None:
                lse[index].store(softmax.log_sum_exp(state.peaks[lane].load(), total))

    def _row(self, lane: Value) -> Value:
        """Lanes past the last row repeat it."""
        return self._top + smaller(lane, self._height - 1)

    def _pack_rows(
        self, target: Tensor, source: Tensor, start: Index, length: Index, adjust: tiles.Adjustment
    ) -> None:
        def line(lane: Value) -> Any:
            return source[*self._rows.index(self._row(lane)), start:]

        setting = self._setting
        tiles.pack_transposed(target, line, setting.strip_rows, length, setting.width, adjust)

    def _each(self, tile: Tensor, start: Value, stop: Value) -> Iterator[tuple[Value, int, Value]]:
        """The key, offset and value of each vector in a range of a tile."""
        for key in loop(start, stop):
            for offset in self._offsets:
                yield key, offset, tile[key, offset].load(self._lanes)

    def _keeps_any(self, biases: Tensor, start: Value, stop: Value) -> Value:
        keeps = Variable(constant(False, DType.bool, self._setting.width))
        for _, _, bias in self._each(biases, start, stop):
            keeps.value |= bias != -math.inf
        return keeps.value.any()

    def _score(self, scores: Tensor, keys: Tensor, start: Value, stop: Value) -> None:
        dtype, width, depth, _, tile_rows, tile_vectors = self._setting
        for key in loop(start, stop, tile_rows):
            tile = tiles.zero_tile(tile_rows, tile_vectors, dtype, width)
            for k in loop(0, depth):
                tiles.add_products(
                    tile, tiles.first_rows(keys[key:], tile_rows), self._state.queries, k
                )
            for place, cell in tiles.cells(tile, scores[key:], width):
                place.store(cell.value)

    def _apply_band(
        self, scores: Tensor, origin: Value, start: Value, stop: Value, band: Sequence[Value]
    ) -> None:
        lowest, highest = (limit.to(DType.int32) for limit in band)
        for key, offset, score in self._each(scores, start, stop):
            distance = (origin + key).to(DType.int32) - self._state.positions[offset].load(
                self._lanes
            )
            scores[key, offset].store(
                where((distance >= lowest) & (distance <= highest), score, -math.inf)
            )

    def _weigh(self, scores: Tensor, start: Value, stop: Value) -> list[Value]:
        """Turn scores into weights. Returns the factors that bring old sums to the new peaks."""
        state, (dtype, width, *_) = self._state, self._setting
        old_peaks = {offset: state.peaks[offset].load(self._lanes) for offset in self._offsets}
        peaks = {offset: Variable(peak) for offset, peak in old_peaks.items()}
        for _, offset, score in self._each(scores, start, stop):
            peaks[offset].value = larger(score, peaks[offset].value)
        totals = {offset: Variable(constant(0, dtype, width)) for offset in self._offsets}
        for key, offset, score in self._each(scores, start, stop):
            weight = softmax.weight(score, peaks[offset].value)
            scores[key, offset].store(weight)
            totals[offset].value += weight

        fades = [softmax.weight(old_peaks[offset], peaks[offset].value) for offset in self._offsets]
        for offset, fade in zip(self._offsets, fades, strict=True):
            state.peaks[offset].store(peaks[offset].value)
            state.totals[offset].store(
                state.totals[offset].load(self._lanes) * fade + totals[offset].value
            )
        return fades

    def _add_values(
        self, weights: Tensor, values: Tensor, start: Value, stop: Value, fades: Sequence[Value]
    ) -> None:
        dtype, width, _, value_depth, tile_rows, tile_vectors = self._setting
        for column in loop(0, value_depth, tile_rows):
            tile = tiles.zero_tile(tile_rows, tile_vectors, dtype, width)
            for k in loop(start, stop):
                tiles.add_products(tile, tiles.first_rows(values.T[column:], tile_rows), weights, k)
            cells = tiles.cells(tile, self._state.sums[column:], width)
            for (place, cell), fade in zip(cells, [*fades] * tile_rows, strict=True):
                place.store(fma(place.load(self._lanes), fade, cell.value))
