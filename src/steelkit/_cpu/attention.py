"""Attention for many queries on the CPU: tiled, with an online softmax.

An item is a few *strips* of the rows that read one key head. Everything is held transposed, with
a query in each lane, so the softmax needs no step across lanes, and both products are the same
register tile: scores = k @ q.T, then out.T += v.T @ weights. Each tile of keys and values is packed
once for all the strips. A strip visits only the keys in its band, and the tiles that `tile_kinds`
found live; only a mixed one is masked.

Bound by the FMA units; the softmax adds about 8 / depth to their work.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._cpu import softmax, tile_kinds, tiles
from steelkit._cpu.plan import FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._cpu.score_functions import Context, Functions, Rules, context_of, functions_of
from steelkit._cpu.simd import (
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
from steelkit._cpu.softmax import QueryRows
from steelkit._dtypes import DType
from steelkit._expr.bounds import CLEAR, DEAD, MIXED
from steelkit._expr.graph import Graph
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
    kinds = None
    if problem.has_mask:
        kinds = tile_kinds.add_to(plan, problem, setting.strip_rows, _KEY_TILE)
    launch = attention(
        math.prod(grid),
        ceil_div(MIN_TASK_WORK, work),  # no coarser, since items differ so in their work
        grid,
        (rows, item_rows, keys, problem.group),
        problem.band,
        problem.scale,
        (problem.q, problem.k, problem.v, problem.mask, kinds, problem.sinks),
        context_of(problem),
        (problem.out, problem.lse),
        functions=functions_of(problem),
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
    context: Sequence[Any],
    outputs: Sequence[Any],
    *,
    functions: Functions,
    setting: Setting,
) -> None:
    batch, key_head, number = unravel(item, grid)
    (row_count, item_rows, keys, group), (q, k, v, mask, kinds, sinks) = sizes, inputs
    dtype, width, depth, value_depth, tile_rows, _ = setting
    rows = QueryRows(batch, key_head, group, band, keys)
    # Late rows come first: under a causal mask they are the longest tasks.
    first_row = (grid[-1] - 1 - number) * item_rows
    stop_row = smaller(first_row + item_rows, row_count)
    rules = Rules(band, mask, functions, Context(context, batch))
    memory = _Memory.allocate(setting)
    key_tile = scratch(dtype, _KEY_TILE + tile_rows, tiles.padded(depth, dtype))
    value_tile = scratch(dtype, _KEY_TILE, tiles.padded(round_up(value_depth, tile_rows), dtype))

    def strips() -> Iterator[_Strip]:
        for index in loop(0, ceil_div(stop_row - first_row, setting.strip_rows)):
            top = first_row + index * setting.strip_rows
            height = smaller(setting.strip_rows, stop_row - top)
            state = _Memory(*(array[index] for array in memory))
            yield _Strip(setting, rules, rows, top, height, state)

    def kind_of(strip: _Strip, origin: Value, tile_count: int = 1) -> Value:
        if kinds is None:
            return constant(CLEAR, DType.int8)
        place = kinds[batch, key_head, strip.number, origin // _KEY_TILE]
        kind: Value = place.load(Lanes(tile_count))
        return kind

    def live_spans(start: Value, stop: Value, tile_count: int) -> Iterator[Value]:
        """The first key of each aligned span of tiles in which some strip has a live one."""
        size = tile_count * _KEY_TILE
        for origin in loop(start - start % size, stop, size):
            is_live = Variable(constant(kinds is None, DType.bool))
            for strip in () if kinds is None else strips():
                is_live.value |= (kind_of(strip, origin, tile_count) != DEAD).any()
            with when(is_live.value):
                yield origin

    for strip in strips():
        strip.begin(q, scale.to(dtype), sinks)

    start, stop = rows.seen_by_any(first_row, stop_row - 1)
    for run in live_spans(start, stop, tile_kinds.RUN):
        run_stop = smaller(run + tile_kinds.RUN * _KEY_TILE, stop)
        for tile_start in live_spans(larger(run, start), run_stop, 1):
            count = smaller(_KEY_TILE, stop - tile_start)
            tiles.pack(key_tile, k[batch, key_head, tile_start:], count, depth, width)
            tiles.pack(value_tile, v[batch, key_head, tile_start:], count, value_depth, width)
            for strip in strips():
                strip.attend(tile_start, count, key_tile, value_tile, kind_of(strip, tile_start))

    for strip in strips():
        strip.finish(*outputs)


class _Memory(NamedTuple):
    """The state of each strip. The last axis of each array is the strip's rows."""

    queries: Tensor
    sums: Tensor  # of the weighted values
    peaks: Tensor
    totals: Tensor  # of the weights
    heads: Tensor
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
            scratch(DType.int32, _MAX_STRIPS, rows),
        )


class _Strip:
    """As many rows as a register tile has lanes, and their running softmax."""

    def __init__(
        self,
        setting: Setting,
        rules: Rules,
        rows: QueryRows,
        top: Value,
        height: Value,
        state: _Memory,
    ) -> None:
        self._setting, self._rows, self._top, self._height = setting, rows, top, height
        self._rules, self._state, self.number = rules, state, top // setting.strip_rows
        self._lanes = Lanes(setting.width)
        self._offsets = range(0, setting.strip_rows, setting.width)

    def begin(self, q: Tensor, scale: Value, sinks: Tensor | None) -> None:
        state, (dtype, width, depth, value_depth, tile_rows, _) = self._state, self._setting
        for lane in loop(0, self._setting.strip_rows):
            row = self._row(lane)
            state.heads[lane].store(self._rows.head(row))
            state.positions[lane].store(self._rows.position(row))
            state.peaks[lane].store(softmax.sink_logit(sinks, self._rows.head(row), dtype))
        for offset in self._offsets:
            peak = state.peaks[offset].load(self._lanes)
            state.totals[offset].store(softmax.weight(peak, peak))
            for column in loop(0, round_up(value_depth, tile_rows)):
                state.sums[column, offset].store(constant(0, dtype, width))
        self._pack_rows(state.queries, q, 0, depth, lambda query: query * scale)

    def attend(
        self, origin: Value, count: Value, keys: Tensor, values: Tensor, kind: Value
    ) -> None:
        """Take in the `count` packed keys and values, the first of which is number `origin`."""
        dtype, last_row = self._setting.dtype, self._top + self._height - 1
        band_start, band_stop = self._rows.seen_by_any(self._top, last_row)
        first = Variable(larger(band_start - origin, 0))
        end = Variable(where(kind == DEAD, 0, smaller(band_stop - origin, count)))
        scores = scratch(dtype, _KEY_TILE + self._setting.tile_rows, self._setting.strip_rows)
        biases = scratch(dtype, _KEY_TILE, self._setting.strip_rows)
        has_mask = self._rules.mask is not None or self._rules.functions.mask is not None
        if has_mask:
            with when((kind == MIXED) & (first.value < end.value)):
                self._find_biases(biases, origin, first.value, end.value)
                first.value, end.value = self._kept_keys(biases, first.value, end.value)

        start, stop = first.value, end.value
        with when(start < stop):
            self._score(scores, keys, start, stop)
            self._modify(scores, origin, start, stop)
            if has_mask:
                for key, offset, score in self._each(scores, start, where(kind == MIXED, stop, 0)):
                    bias = biases[key, offset].load(self._lanes)
                    scores[key, offset].store(softmax.add_bias(score, bias))
            common_start, common_stop = self._rows.seen_by_all(self._top, last_row)
            with when((origin + start < common_start) | (origin + stop > common_stop)):
                self._apply_band(scores, origin, start, stop)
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

    def _for_rows(self, function: Graph) -> dict[int, Partial]:
        """For each vector of the strip, the function with its rows given."""
        context, state = self._rules.context, self._state
        begun = context.begin(function)
        return {
            offset: begun.given(
                context.rows(*(x[offset].load(self._lanes) for x in (state.heads, state.positions)))
            )
            for offset in self._offsets
        }

    def _find_biases(self, biases: Tensor, origin: Value, start: Value, stop: Value) -> None:
        _, mask, functions, context = self._rules
        if mask is not None:
            to_bias = functools.partial(softmax.as_bias, mask.dtype)
            self._pack_rows(biases[start:], mask, origin + start, stop - start, to_bias)
        if functions.mask is not None:
            by_offset = self._for_rows(functions.mask)
            for key in loop(start, stop):
                for offset, function in by_offset.items():
                    [keeps] = function.results(context.keys(origin + key), self._setting.width)
                    biases[key, offset].store(softmax.as_bias(DType.bool, keeps.to(biases.dtype)))

    def _kept_keys(self, biases: Tensor, start: Value, stop: Value) -> tuple[Value, Value]:
        """The range without the keys at its ends that no row keeps."""
        first, end = Variable(stop), Variable(start)
        for key in loop(start, stop):
            kept = (biases[key, offset].load(self._lanes) != -math.inf for offset in self._offsets)
            is_kept = functools.reduce(operator.or_, kept).any()
            first.value = where(is_kept, smaller(first.value, key), first.value)
            end.value = where(is_kept, key + 1, end.value)
        return first.value, end.value

    def _modify(self, scores: Tensor, origin: Value, start: Value, stop: Value) -> None:
        _, _, functions, context = self._rules
        if functions.score_mod is not None:
            by_offset = self._for_rows(functions.score_mod)
            for key, offset, score in self._each(scores, start, stop):
                inputs = context.keys(origin + key) | context.scores(score)
                scores[key, offset].store(*by_offset[offset].results(inputs, self._setting.width))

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

    def _apply_band(self, scores: Tensor, origin: Value, start: Value, stop: Value) -> None:
        lowest, highest = (limit.to(DType.int32) for limit in self._rules.band)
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
