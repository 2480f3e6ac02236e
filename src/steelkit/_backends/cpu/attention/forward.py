"""Attention for many queries on the CPU: tiled, with an online softmax.

An item is one block of query rows: see `strips`. Everything is held transposed, with a query in
each lane. The softmax then needs no reduction across lanes, and both products use the same register
tile: scores = k @ q.T, then out.T += v.T @ weights.

Bound by the FMA units; the softmax adds about 8 / head_dim to their work.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import cuts, softmax
from steelkit._backends.cpu.attention.epilogue import Epilogue
from steelkit._backends.cpu.attention.kv_layout import KVTile
from steelkit._backends.cpu.attention.non_finite import Detector, finite_part, non_finite_part
from steelkit._backends.cpu.attention.pieces import locate
from steelkit._backends.cpu.attention.score_matrix import ScoreMatrix
from steelkit._backends.cpu.attention.strips import MAX_STRIPS, Block, KeyRange, Strip
from steelkit._backends.cpu.attention.traits import KEY_TILE, Functions, Traits
from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, vectors, when
from steelkit._backends.simd.memory import Place, Tensor, scratch
from steelkit._backends.simd.values import (
    Value,
    Variable,
    constant,
    fma,
    larger,
    smaller,
    where,
)
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType


@kernel
def attention(
    item: Value,
    pieces: Sequence[Any],
    block_rows: Value,
    score_matrix: Sequence[Any],
    scale: Value,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    functions: Functions,
    traits: Traits,
    has_cuts: bool,
) -> None:
    """If it `has_cuts`, it splits the keys where `decode` does, and joins the splits in order."""
    (batch, key_head, number, blocks, _), (q, k, v, block_mask) = locate(item, pieces), inputs
    dtype, width, head_dim, value_dim, tile_rows, _ = traits
    matrix = ScoreMatrix(score_matrix, functions, batch, key_head)
    layout, epilogue = matrix.layout, Epilogue(outputs, matrix.layout, value_dim, width)
    # The last rows come first, since under a causal mask they are the longest tasks.
    first_row = (blocks - 1 - number) * block_rows
    stop_row = smaller(first_row + block_rows, matrix.rows)
    block = Block(traits, matrix, block_mask, first_row, stop_row, traits.strip_rows)
    states, split = _State.allocate(traits), Variable(1)  # the next
    totals = _State.allocate(traits) if has_cuts else None
    staged_k = scratch(dtype, KEY_TILE + tile_rows, padded(head_dim, dtype))

    for strip in block.strips():
        _OnlineSoftmax(strip, states, totals).begin(layout.of_queries(q), scale.to(dtype), epilogue)
    for first_key, count in block.key_tiles():
        if has_cuts:
            with when(first_key >= cuts.start_of(split.value)):
                split.value = cuts.count_for(first_key + 1)
                for strip in block.strips():
                    _OnlineSoftmax(strip, states, totals).end_split()
        k_tile, v_tile = layout.tiles(key_head, first_key, count, k, v)
        k_tile.stage(staged_k, head_dim, width)
        staged_v = _StagedValues(traits, v_tile)
        for strip in block.strips():
            keys = strip.keys_in_range(first_key, count)
            _OnlineSoftmax(strip, states, totals).attend(keys, staged_k, staged_v)
    for strip in block.strips():
        _OnlineSoftmax(strip, states, totals).finish(epilogue)


class _State(NamedTuple):
    """For each strip. The last axis of each array is the strip's rows."""

    q: Tensor  # scaled
    out: Tensor  # not yet normalised
    row_max: Tensor
    row_sum: Tensor

    @staticmethod
    def allocate(traits: Traits) -> "_State":
        shapes = (traits.head_dim,), (round_up(traits.value_dim, traits.tile_rows),), (), ()
        return _State(*(scratch(traits.dtype, MAX_STRIPS, *x, traits.strip_rows) for x in shapes))


class _StagedValues:
    """A tile of v, of which only the finite part is staged: see `non_finite`."""

    def __init__(self, traits: Traits, source: KVTile) -> None:
        dtype, width, _, value_dim, tile_rows, _ = traits
        self._source = source
        self.finite = scratch(dtype, KEY_TILE, padded(round_up(value_dim, tile_rows), dtype))
        self._key_has_non_finite = scratch(DType.bool, KEY_TILE)
        in_tile = Detector(dtype, width)
        source.stage(self.finite, value_dim, width, in_tile)
        self.has_non_finite = in_tile.found_any()
        for key in loop(0, where(self.has_non_finite, source.length, 0)):
            in_key = Detector(dtype, width)
            for column, lanes in vectors(0, value_dim, width):
                place = self.finite[key, column]
                place.store(finite_part(in_key(place.load(lanes))), lanes)
            self._key_has_non_finite[key].store(in_key.found_any())

    def add_non_finite(self, out: Tensor, strip: Strip, scores: Tensor, keys: KeyRange) -> None:
        """Add NaNs and infinities to the rows that see them. They need no weights."""
        for key, offset, score in strip.each(scores, keys):
            is_seen = score != -math.inf
            with when(self._key_has_non_finite[key].load() & is_seen.any()):
                for column in loop(0, strip.traits.value_dim):
                    term = non_finite_part(self._source.row(key)[column].load().to(out.dtype))
                    place = out[column, offset]
                    place.store(place.load(strip.lanes) + where(is_seen, term, 0))


class _OnlineSoftmax:
    """For one strip."""

    def __init__(self, strip: Strip, states: _State, totals: _State | None) -> None:
        """Any `totals` are of the splits that have ended."""
        self._strip, self._state = strip, _State(*(array[strip.number] for array in states))
        self._totals = _State(*(x[strip.number] for x in totals)) if totals else self._state

    def begin(self, q: Tensor, scale: Value, epilogue: Epilogue) -> None:
        """A sink is the row's first score, of a key with no value."""
        strip, state = self._strip, self._totals
        dtype, width, head_dim, value_dim, tile_rows, _ = strip.traits
        strip.locate()
        for lane in loop(0, strip.traits.strip_rows):
            state.row_max[lane].store(epilogue.sink(strip.indices[lane][0], dtype))
        for offset, sink in strip.load(state.row_max).items():
            state.row_sum[offset].store(softmax.sink_weight(sink, sink))
            for column in loop(0, round_up(value_dim, tile_rows)):
                state.out[column, offset].store(constant(0, dtype, width))
        if state is not self._state:
            self._begin_split()
        strip.stage_rows(self._state.q, q, head_dim, lambda query: query * scale)

    def end_split(self) -> None:
        strip, state, totals = self._strip, self._state, self._totals
        for at, split_max in strip.load(state.row_max).items():
            row_max, add = softmax.joined(totals.row_max[at].load(strip.lanes), split_max)
            totals.row_max[at].store(row_max)

            def join(total: Place, term: Place, add: Any = add) -> None:
                total.store(add(total.load(strip.lanes), term.load(strip.lanes)))

            join(totals.row_sum[at], state.row_sum[at])
            for column in loop(0, strip.traits.value_dim):
                join(totals.out[column, at], state.out[column, at])
        self._begin_split()

    def _begin_split(self) -> None:
        state, (dtype, width, _, value_dim, tile_rows, _) = self._state, self._strip.traits
        for offset in self._strip.offsets:
            state.row_max[offset].store(constant(-math.inf, dtype, width))
            state.row_sum[offset].store(constant(0, dtype, width))
        tiles.clear(state.out, round_up(value_dim, tile_rows), self._strip.traits.strip_rows, width)

    def attend(self, in_range: KeyRange, k: Tensor, v: _StagedValues) -> None:
        strip, state = self._strip, self._state
        scores, saved_scores = strip.new_tile(), strip.new_tile()
        multiply = functools.partial(strip.multiply, scores, k, state.q, strip.traits.head_dim)
        for keys in strip.score(in_range, multiply, scores, scores):
            with when(v.has_non_finite):
                for key, offset, score in strip.each(scores, keys):
                    saved_scores[key, offset].store(score)
            corrections = self._to_weights(scores, keys)
            self._add_values(scores, v.finite, keys, corrections)
            with when(v.has_non_finite):
                v.add_non_finite(state.out, strip, saved_scores, keys)

    def finish(self, epilogue: Epilogue) -> None:
        strip, state = self._strip, self._totals
        if state is not self._state:
            self.end_split()
        for lane in loop(0, strip.height):
            statistics = state.row_max[lane].load(), state.row_sum[lane].load()
            epilogue.store(strip.indices[lane], state.out.T[lane], *statistics)

    def _to_weights(self, scores: Tensor, keys: KeyRange) -> list[Value]:
        """Overwrite scores with weights. Returns the corrections for the earlier keys' sums."""
        strip, state, (dtype, width, *_) = self._strip, self._state, self._strip.traits
        old_max = strip.load(state.row_max)
        row_max = {offset: Variable(old) for offset, old in old_max.items()}
        for _, offset, score in strip.each(scores, keys):
            row_max[offset].value = larger(score, row_max[offset].value)
        tile_sum = {offset: Variable(constant(0, dtype, width)) for offset in strip.offsets}
        drop = strip.dropout(keys)
        for key, offset, score in strip.each(scores, keys):
            weight = softmax.weight(score, row_max[offset].value)
            scores[key, offset].store(*drop(key, offset, weight))
            tile_sum[offset].value += weight

        corrections = [softmax.correction(old_max[at], row_max[at].value) for at in strip.offsets]
        for offset, correction in zip(strip.offsets, corrections, strict=True):
            state.row_max[offset].store(row_max[offset].value)
            old_sum = state.row_sum[offset].load(strip.lanes)
            state.row_sum[offset].store(old_sum * correction + tile_sum[offset].value)
        return corrections

    def _add_values(
        self, weights: Tensor, v: Tensor, keys: KeyRange, corrections: Sequence[Value]
    ) -> None:
        _, width, _, value_dim, rows, columns = self._strip.traits
        for column in loop(0, value_dim, rows):
            tile = tiles.product(v.T[column:], weights, keys.start, keys.stop, rows, columns, width)
            cells = tiles.cells(tile, self._state.out[column:])
            for (place, cell), correction in zip(cells, [*corrections] * rows, strict=True):
                place.store(fma(place.load(self._strip.lanes), correction, cell.value))
