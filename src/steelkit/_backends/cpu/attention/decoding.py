"""Attention for a few queries on the CPU, as in decoding.

There are too few queries to fill the lanes, so vectors run along head_dim in both products, and
along the keys in the softmax between them. Keys and values are read once, in place, for all the
heads of a group. To give many threads work, an item takes one split of the keys (split-KV), and
`merge_splits` follows. There is no block mask: with so few rows, evaluating the mask is as cheap.

An item takes a *run* of register tiles, which go through each tile of keys in turn. They may be of
several heads: where a token's heads lie side by side, as in pages, one head's rows are too short
for memory to stream.

Bound by memory bandwidth.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu.attention import cuts
from steelkit._backends.cpu.attention.decoding_in_order import InOrder
from steelkit._backends.cpu.attention.decoding_rows import OnlineSoftmax, Rows, Run, Streamed
from steelkit._backends.cpu.attention.epilogue import Epilogue
from steelkit._backends.cpu.attention.pieces import locate, seen_keys
from steelkit._backends.cpu.attention.score_matrix import ScoreMatrix
from steelkit._backends.cpu.attention.traits import KEY_TILE, Functions, Traits
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import either, loop, when
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import (
    Value,
    larger,
    smaller,
)
from steelkit._integers import ceil_div, round_up


@kernel
def decode(
    item: Value,
    pieces: Sequence[Any],
    score_matrix: Sequence[Any],
    scale: Value,
    inputs: Sequence[Tensor],
    partials: Tensor | None,
    outputs: Sequence[Any] | None,
    *,
    functions: Functions,
    traits: Traits,
    run: Run,
) -> None:
    """A sequence with several splits stores `partials`, and one with a single split `outputs`."""
    (batch, run_number, split, splits, first_split), (q, k, v) = locate(item, pieces), inputs
    dtype, width, _, value_dim, tile_rows, _ = traits
    kept, first_head = Rows.allocate(traits, run.heads * run.row_tiles), run_number * run.heads
    first_matrix = ScoreMatrix(score_matrix, functions, batch, first_head)
    layout, rows = first_matrix.layout, first_matrix.rows
    (first_seen, seen), kind = seen_keys(layout), InOrder if run.in_order else OnlineSoftmax
    split_keys = round_up(ceil_div(seen, splits), KEY_TILE)
    start, end = first_seen + split * split_keys, first_seen + (split + 1) * split_keys
    if run.in_order:  # whose splits and tiles lie at fixed places
        start = larger(cuts.start_of(split), first_seen - first_seen % KEY_TILE)
        end = cuts.start_of(split + 1)

    def members(top: Value) -> Iterator[tuple[Value, OnlineSoftmax]]:
        for member in loop(0, run.heads * run.row_tiles):
            first_row = top + member % run.row_tiles * tile_rows
            with when(first_row < rows):
                head = first_head + member // run.row_tiles
                matrix = ScoreMatrix(score_matrix, functions, batch, head)
                own = Rows(*(x[member] for x in kept))
                yield member, kind(traits, matrix, first_row, own)

    # Only a ragged batch may have more rows than one round takes.
    for top in loop(0, rows, run.row_tiles * tile_rows):
        last_row = smaller(top + run.row_tiles * tile_rows, rows) - 1
        stop = smaller(end, first_matrix.seen_by_any(top, last_row)[1])
        for _, state in members(top):
            state.begin(layout.of_queries(q), scale.to(dtype))
        for first_key in loop(start, stop, run.keys):
            in_tile = smaller(run.keys, stop - first_key)
            k_tile, v_tile = layout.tiles(first_head, first_key, in_tile, k, v, most=run.keys)
            for member, state in members(top):
                count = state.find_biases(first_key, in_tile)
                with when(count > 0):
                    state.multiply(Streamed(k_tile, k.strides[1], member, run, count))
                    state.find_weights(first_key, count)
                    state.add_values(Streamed(v_tile, v.strides[1], member, run, count))
        for _, state in members(top):
            for i in loop(0, state.height):
                for is_split in either(splits > 1 if partials and outputs else not outputs):
                    if is_split and partials:
                        state.save(i, partials[first_split + split, *state.indices[i]])
                    elif outputs:
                        only_split = scratch(dtype, 1, value_dim + 2)
                        state.save(i, only_split[0])
                        epilogue = Epilogue(outputs, layout, value_dim, width)
                        epilogue.merge(state.indices[i], only_split, 1)
