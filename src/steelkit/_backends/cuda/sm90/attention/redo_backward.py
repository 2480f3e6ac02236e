"""Computes again, carefully, the tiles that a pass of attention's backward has marked.

It is a launch of its own because the fast kernel has no register to spare: even code that never
runs there makes its mainloop spill. A program is one warpgroup, and reads the marks of many tiles
at once. So with finite data its time is that of a launch.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.kv_layout import (
    FIRST_TILE,
    in_memory,
    keys_in_memory,
    read_field,
    rows_of_pack,
)
from steelkit._backends.cuda.portable.attention.schedule import numbered_tile
from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    excess_of,
    load_statistics,
    weighed,
    weights_of,
)
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions, dropped
from steelkit._backends.cuda.portable.attention.unseen import is_seen
from steelkit._backends.cuda.portable.operands import digits
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.attention.blocks import places_of_keys, places_of_rows
from steelkit._backends.cuda.sm90.attention.gradient_producers import LARGEST_FOLDED
from steelkit._backends.cuda.sm90.attention.gradients import make_exits, store_results, zeros_for
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    CONSUMERS,
    previous_block,
    search_lanes,
    work_fields,
    work_tile,
)
from steelkit._backends.cuda.sm90.attention.scores import (
    Parts,
    apply_masks,
    apply_score_mod,
    prepare_keys,
    query_numbers,
    spared_by_dropout,
)
from steelkit._backends.cuda.sm90.attention.softmax import as_factor
from steelkit._backends.cuda.sm90.attention.unseen import add_finite, first_block, product, reload
from steelkit._backends.cuda.sm90.barriers import keep, make_barriers
from steelkit._backends.cuda.sm90.layouts import Corner, accumulator_layout, one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import allocate_blocks
from steelkit._backends.cuda.sm90.stores import finish_stores
from steelkit._backends.cuda.sm90.traits import WARPGROUP_WARPS

_MARKS_AT_ONCE = gl.constexpr(128)


class _Work(NamedTuple):
    own: Any  # two descriptors
    swept: Any
    own_buffers: Any
    swept_buffers: Any
    reloads: Any
    exits: Any
    statistics: Any
    layout: Any
    sharing: Any
    rules: Any
    scale: Any
    unit: Any


@gluon.jit
def redo_backward(
    own,
    swept,
    statistics,
    block_mask,
    results,
    marks,
    row_tiles,
    tiles,
    layout,
    sharing,
    rules,
    scale,
    unit,
    TILE: GradientTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    """Here a tile is one consumer's 64 rows. Each has a word, with a byte from each warp.

    The words go by head, then by the `row_tiles`: those of a dense sequence, or of all listed ones.
    """
    work = _Work(
        own,
        swept,
        (allocate_blocks(own[0], 1), allocate_blocks(own[1], 1)),
        (allocate_blocks(swept[0], 1), allocate_blocks(swept[1], 1 + TILE.mirrored)),
        make_barriers(1, 1),
        make_exits(results, 1),
        statistics,
        layout,
        sharing,
        rules,
        scale.to(gl.float32),
        unit.to(gl.float32),
    )
    follow_earlier_kernels()
    marks, programs = marks.to(gl.pointer_type(gl.int32)), gl.num_programs(0)
    reloads = 0
    for first in range(gl.program_id(0).to(tiles.dtype), tiles, programs * _MARKS_AT_ONCE):
        numbers = first + gl.arange(0, _MARKS_AT_ONCE, one_to_a_thread(WARPGROUP_WARPS)) * programs
        exists = numbers < tiles
        if layout.table is not None:
            listed = read_field(layout, FIRST_TILE, layout.table.count)
            exists &= numbers // CONSUMERS % row_tiles < listed
        waiting = gl.where(gl.load(marks + numbers, exists, other=0) != 0, numbers, tiles)
        number = gl.min(waiting, 0)
        while number < tiles:
            place = digits(number, (row_tiles, CONSUMERS))
            reloads = _redo(work, block_mask, place, reloads, TILE, FUNCTIONS, PARTS)
            number = gl.min(gl.where(waiting > number, waiting, tiles), 0)
    finish_stores()
    keep(work.reloads)
    work.exits[0].staging._keep_alive()


@gluon.jit
def _redo(
    work, block_mask, place, reloads, TILE: GradientTile, FUNCTIONS: ScoreFunctions, PARTS: Parts
):
    layout, sharing = work.layout, work.sharing
    pack, row_tile, consumer = place
    batch, first_head = digits(pack * sharing.summed, (layout.packs,))
    if layout.table is not None:
        batch, row_tile = numbered_tile(layout, row_tile, search_lanes())[:2]
    first_row = row_tile * TILE.rows + consumer * CONSUMER_ROWS
    own_head = (batch, first_head // sharing.own)
    places = [places_of_rows(descriptor, layout, *own_head, first_row) for descriptor in work.own]
    reloads = reload(work, reloads, work.own, places, work.own_buffers)

    sums = [zeros_for(buffer) for buffer in work.swept_buffers[: len(work.exits)]]
    for head in range(first_head, first_head + sharing.summed):
        tile = work_tile(work, work_fields(work, block_mask, batch, head, row_tile, TILE), consumer)
        block = tile.last + 1
        for _ in range(tile.steps):
            info = previous_block(work, block_mask, tile, block, TILE)
            block = info.block
            first = (batch, head, block * TILE.keys)
            blocks = [places_of_keys(x, layout, *first, TILE.keys, False) for x in work.swept]
            reloads = reload(work, reloads, work.swept, blocks, work.swept_buffers)
            keys = prepare_keys(work, tile, info, TILE.keys, PARTS)
            sums = _add_terms(work, tile, keys, sums, TILE, FUNCTIONS)
    corner = Corner((batch, first_head // sharing.summed), first_row, 0)
    store_results(work, work.exits, corner, sums)
    return reloads


@gluon.jit
def _add_terms(work, tile, keys, sums, TILE: GradientTile, FUNCTIONS: ScoreFunctions):
    """Adds the terms of the blocks that have been reloaded."""
    first, second = work.swept_buffers
    if TILE.mirrored:
        LINE: gl.constexpr = gl.SliceLayout(0, accumulator_layout(TILE.keys))
        query = keys.first + gl.arange(0, TILE.keys, LINE)[None, :]
        queries = keys_in_memory(work.layout, *tile.head, query)
    else:
        query = query_numbers(tile, TILE.keys)[:, None]
        queries = in_memory(work.layout, rows_of_pack(work.layout, *tile.head, query))
    statistics = load_statistics(work.statistics, queries, work.unit, LARGEST_FOLDED)

    products = product(first_block(work.own_buffers[0], False), first_block(first, True))
    changed = apply_score_mod(work, products, tile, keys, FUNCTIONS)
    scores = apply_masks(work, changed[0], tile, keys, FUNCTIONS)
    weights = weights_of(scores - statistics.shift, statistics.origin, work.unit)
    d_weights = product(first_block(work.own_buffers[1], False), first_block(second, True))
    spared = spared_by_dropout(work, tile, keys, TILE.keys, FUNCTIONS)
    excess = excess_of(work.rules, d_weights, spared, statistics)
    d_products = weighed(weights, excess * changed[1]) if len(changed) > 1 else weights * excess

    # A row that sees a non-finite element of the first block has it in its score.
    seen = is_seen(scores)
    factor = as_factor(gl.where(seen, d_products, 0.0), sums[0].shape[1], first.dtype)
    if TILE.mirrored:
        kept = as_factor(
            dropped(gl.where(seen, weights, 0.0), spared), sums[1].shape[1], first.dtype
        )
        dk = add_finite(factor, seen, first, sums[0], False, False)
        return dk, add_finite(kept, seen, second, sums[1], False, True)
    else:
        return (add_finite(factor, seen, first, sums[0], False, False),)
