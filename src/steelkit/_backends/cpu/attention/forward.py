"""Attention for many queries on the CPU: tiled, with an online softmax.

An item is a block of the rows that read one key head: see `strips`. Everything is held transposed,
with a query in each lane, so the softmax needs no step across lanes, and both products are the same
register tile: scores = k @ q.T, then out.T += v.T @ weights.

Bound by the FMA units; the softmax adds about 8 / depth to their work.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.non_finite import Detector, finite_part, non_finite_part
from steelkit._backends.cpu.attention.query_rows import QueryRows
from steelkit._backends.cpu.attention.score_functions import Context, Functions, Rules
from steelkit._backends.cpu.attention.strips import (
    KEY_TILE,
    MAX_STRIPS,
    Block,
    Keys,
    Setting,
    Strip,
)
from steelkit._backends.cpu.panels import padded, stage
from steelkit._backends.cpu.simd import (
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
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType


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
    dtype, width, depth, _, tile_rows, _ = setting
    rows = QueryRows(batch, key_head, group, band, keys)
    # Late rows come first: under a causal mask they are the longest tasks.
    first_row = (grid[-1] - 1 - number) * item_rows
    stop_row = smaller(first_row + item_rows, row_count)
    rules = Rules(band, mask, functions, Context(context, batch))
    kinds = None if kinds is None else kinds[batch, key_head]
    block = Block(setting, rules, rows, kinds, first_row, stop_row, setting.strip_rows)
    memory = _Memory.allocate(setting)
    key_tile = scratch(dtype, KEY_TILE + tile_rows, padded(depth, dtype))

    for strip in block.strips():
        _Softmax(setting, strip, memory).begin(q, scale.to(dtype), sinks)
    for origin, count in block.live_tiles():
        stage(key_tile, k[batch, key_head, origin:], count, depth, width)
        value_tile = _ValueTile(setting, v[batch, key_head, origin:], count)
        for strip in block.strips():
            running = _Softmax(setting, strip, memory)
            running.attend(strip.in_reach(origin, count), key_tile, value_tile)
    for strip in block.strips():
        _Softmax(setting, strip, memory).finish(*outputs)


class _Memory(NamedTuple):
    """The state of each strip. The last axis of each array is the strip's rows."""

    queries: Tensor
    sums: Tensor  # of the weighted values
    peaks: Tensor
    totals: Tensor  # of the weights

    @staticmethod
    def allocate(setting: Setting) -> "_Memory":
        dtype, rows = setting.dtype, setting.strip_rows
        return _Memory(
            scratch(dtype, MAX_STRIPS, setting.depth, rows),
            scratch(dtype, MAX_STRIPS, round_up(setting.value_depth, setting.tile_rows), rows),
            scratch(dtype, MAX_STRIPS, rows),
            scratch(dtype, MAX_STRIPS, rows),
        )


class _ValueTile:
    """A tile of v, of which the finite part is staged: see `non_finite`."""

    def __init__(self, setting: Setting, source: Tensor, count: Value) -> None:
        dtype, width, _, value_depth, tile_rows, _ = setting
        self._source, self._depth = source, value_depth
        self.finite = scratch(dtype, KEY_TILE, padded(round_up(value_depth, tile_rows), dtype))
        self._key_has_rest = scratch(DType.bool, KEY_TILE)
        in_tile = Detector(dtype, width)
        stage(self.finite, source, count, value_depth, width, in_tile)
        self.has_rest = in_tile.found_any()
        for key in loop(0, where(self.has_rest, count, 0)):
            in_key = Detector(dtype, width)
            for column, lanes in vectors(0, value_depth, width):
                place = self.finite[key, column]
                place.store(finite_part(in_key(place.load(lanes))), lanes)
            self._key_has_rest[key].store(in_key.found_any())

    def add_rest(self, sums: Tensor, strip: Strip, scores: Tensor, keys: Keys) -> None:
        """Add the NaNs and infinities to the rows that see them. No weight would change those."""
        for key, offset, score in strip.each(scores, keys):
            is_seen = score != -math.inf
            with when(self._key_has_rest[key].load() & is_seen.any()):
                for column in loop(0, self._depth):
                    rest = non_finite_part(self._source[key, column].load().to(sums.dtype))
                    place = sums[column, offset]
                    place.store(place.load(strip.lanes) + where(is_seen, rest, 0))


class _Softmax:
    """The running softmax of one strip."""

    def __init__(self, setting: Setting, strip: Strip, memory: _Memory) -> None:
        self._setting, self._strip = setting, strip
        self._state = _Memory(*(array[strip.index] for array in memory))

    def begin(self, q: Tensor, scale: Value, sinks: Tensor | None) -> None:
        strip, state = self._strip, self._state
        dtype, width, depth, value_depth, tile_rows, _ = self._setting
        strip.locate()
        for lane in loop(0, self._setting.strip_rows):
            state.peaks[lane].store(softmax.sink_logit(sinks, strip.place(lane)[1], dtype))
        for offset in strip.offsets:
            peak = state.peaks[offset].load(strip.lanes)
            state.totals[offset].store(softmax.sink_weight(peak, peak))
            for column in loop(0, round_up(value_depth, tile_rows)):
                state.sums[column, offset].store(constant(0, dtype, width))
        strip.stage_rows(state.queries, q, 0, depth, lambda query: query * scale)

    def attend(self, in_reach: Keys, key_tile: Tensor, value_tile: _ValueTile) -> None:
        strip = self._strip
        scores, saved_scores = strip.new_tile(), strip.new_tile()

        def multiply(keys: Keys) -> None:
            strip.multiply(scores, keys, key_tile, self._state.queries, self._setting.depth)

        for keys in strip.score(in_reach, multiply, scores, scores):
            with when(value_tile.has_rest):
                for key, offset, score in strip.each(scores, keys):
                    saved_scores[key, offset].store(score)
            self._add_values(scores, value_tile.finite, keys, self._weigh(scores, keys))
            with when(value_tile.has_rest):
                value_tile.add_rest(self._state.sums, strip, saved_scores, keys)

    def finish(self, out: Tensor, *statistics: Tensor | None) -> None:
        state, setting = self._state, self._setting
        for lane in loop(0, self._strip.height):
            index, total = self._strip.place(lane), state.totals[lane].load()
            factor = softmax.normaliser(total)
            for column, lanes in vectors(0, setting.value_depth, setting.width):
                out[*index, column].store(state.sums.T[lane, column].load(lanes) * factor, lanes)
            softmax.store_statistics(statistics, index, state.peaks[lane].load(), total)

    def _weigh(self, scores: Tensor, keys: Keys) -> list[Value]:
        """Turn scores into weights. Returns the factors that bring old sums to the new peaks."""
        strip, state, (dtype, width, *_) = self._strip, self._state, self._setting
        old_peaks = {offset: state.peaks[offset].load(strip.lanes) for offset in strip.offsets}
        peaks = {offset: Variable(peak) for offset, peak in old_peaks.items()}
        for _, offset, score in strip.each(scores, keys):
            peaks[offset].value = larger(score, peaks[offset].value)
        totals = {offset: Variable(constant(0, dtype, width)) for offset in strip.offsets}
        for key, offset, score in strip.each(scores, keys):
            weight = softmax.weight(score, peaks[offset].value)
            scores[key, offset].store(weight)
            totals[offset].value += weight

        fades = [softmax.fade(old_peaks[offset], peaks[offset].value) for offset in strip.offsets]
        for offset, fade in zip(strip.offsets, fades, strict=True):
            state.peaks[offset].store(peaks[offset].value)
            state.totals[offset].store(
                state.totals[offset].load(strip.lanes) * fade + totals[offset].value
            )
        return fades

    def _add_values(
        self, weights: Tensor, values: Tensor, keys: Keys, fades: Sequence[Value]
    ) -> None:
        _, width, _, value_depth, tile_rows, tile_vectors = self._setting
        for column in loop(0, value_depth, tile_rows):
            tile = tiles.product(
                values.T[column:], weights, keys.start, keys.stop, tile_rows, tile_vectors, width
            )
            cells = tiles.cells(tile, self._state.sums[column:])
            for (place, cell), fade in zip(cells, [*fades] * tile_rows, strict=True):
                place.store(fma(place.load(self._strip.lanes), fade, cell.value))
