"""One pass of attention's backward: dq, or mirrored dk and dv, or what `scatters` adds up.

A program takes a tile of its own side's rows through the tiles of the swept side that it sees, and
through the heads that add to the same rows. It computes their scores again, so nothing is stored
for each score and no float is added atomically. A tile whose sums are not finite is computed again,
as `unseen` describes.

A head too deep for shared memory is multiplied a slice at a time, and results too wide for the
registers are shared among programs, each of which computes the scores anew.

Bound by the tensor cores: three products for each tile of dq, and four for one of dk and dv.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import (
    place_in_block_mask,
    reach_of_rows,
    sweep,
)
from steelkit._backends.cuda.portable.attention.kv_layout import (
    in_memory,
    keys_in_memory,
    load_rows,
    locate_keys,
    locate_rows,
    sequence_of,
)
from steelkit._backends.cuda.portable.attention.scatters import scatter_tile
from steelkit._backends.cuda.portable.attention.schedule import (
    SEARCHED_AT_ONCE,
    count_tiles,
    locate_tile,
)
from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    excess_of,
    load_statistics,
    weighed,
    weights_of,
)
from steelkit._backends.cuda.portable.attention.scores import (
    ScoreFunctions,
    dropped,
    hide_unseen,
    is_spared,
    modified,
    with_gain,
)
from steelkit._backends.cuda.portable.attention.unseen import (
    add_non_finite,
    finite_part,
    is_seen,
    needs_redo,
)
from steelkit._backends.cuda.portable.matrices import (
    Arithmetic,
    multiply_add,
)
from steelkit._backends.cuda.portable.operands import Positions, along, below, digits, store
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.versions import hide_origin


class Widths(NamedTuple):
    """Of blocks, for the two arrays of a side."""

    dims: tuple[int, int]
    whole_head: bool  # else the heads are taken in slices
    columns: tuple[int, ...]  # of each result
    whole_columns: bool  # the results are as wide as the heads, and use the same blocks


class _Work(NamedTuple):
    """What stays the same while a program sweeps its heads."""

    own: object  # blocks, or the whole arrays if the head dimension is sliced
    own_place: object
    swept: object
    statistics: object  # of the rows, or if mirrored the whole arrays
    scatters: object
    first_row: object
    column_tile: object
    layout: object
    rules: object
    scale: object
    unit: object


@triton.jit
def attention_gradients(
    own,
    swept,
    statistics,
    block_mask,
    results,
    scatters,
    layout,
    sharing,
    rules,
    scale,
    unit,
    order,
    column_tiles,
    result_dims,
    TILE: GradientTile,
    WIDTHS: Widths,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    READS: tl.constexpr,
):
    follow_earlier_kernels()
    number, column_tile = digits(tl.program_id(0).to(order.tiles.dtype), (column_tiles,))
    if layout.table is not None and number >= count_tiles(layout, order):
        return
    lanes = tl.arange(0, SEARCHED_AT_ONCE)
    batch, pack, row_tile = locate_tile(layout, order, number, lanes, TILE.rows, not TILE.mirrored)
    first_row = row_tile * TILE.rows
    row = along(first_row, TILE.rows, 0)
    rows = Positions((batch, pack, row), row < sequence_of(layout, batch).rows)
    scale, unit = scale.to(ARITHMETIC.accumulator), unit.to(ARITHMETIC.accumulator)

    own_place = locate_rows(
        layout, batch, pack * sharing.summed // sharing.own, first_row, TILE.rows
    )
    if WIDTHS.whole_head:
        own = (
            load_rows(layout, own[0], own_place, 0, TILE.rows, WIDTHS.dims[0]),
            load_rows(layout, own[1], own_place, 0, TILE.rows, WIDTHS.dims[1]),
        )
    if not TILE.mirrored:
        statistics = load_statistics(statistics, in_memory(layout, rows), unit, 0)
    work = _Work(
        own,
        own_place,
        swept,
        statistics,
        scatters,
        first_row,
        column_tile,
        layout,
        rules,
        scale,
        unit,
    )

    sums = _sweep(
        work, block_mask, rows, sharing, TILE, WIDTHS, ARITHMETIC, FUNCTIONS, READS, False
    )
    if len(results) > 0:
        is_marked = False
        for result in tl.static_range(len(results)):
            is_marked |= needs_redo(sums[result], rows)
        if is_marked:
            sums = _sweep(
                work, block_mask, rows, sharing, TILE, WIDTHS, ARITHMETIC, FUNCTIONS, READS, True
            )

    for result in tl.static_range(len(results)):
        column = along(column_tile * WIDTHS.columns[result], WIDTHS.columns[result], 1)
        total = sums[result] * scale if result == 0 else with_gain(rules, sums[result])
        store(results[result], (in_memory(layout, rows), below(column, result_dims[result])), total)


@triton.jit
def _sweep(
    work,
    block_mask,
    result_rows,
    sharing,
    TILE: GradientTile,
    WIDTHS: Widths,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    READS: tl.constexpr,
    CAREFUL: tl.constexpr,
):
    """The sums over all the heads that add to these rows."""
    sums = ()
    for result in tl.static_range(len(WIDTHS.columns)):
        sums = sums + (tl.zeros((TILE.rows, WIDTHS.columns[result]), ARITHMETIC.accumulator),)
    batch, pack, row = result_rows.indices
    row_tile = work.first_row // TILE.rows
    reach = reach_of_rows(work.layout, batch, row_tile, TILE.rows, TILE.keys)
    for member in range(sharing.summed):
        head = pack * sharing.summed + member
        rows = Positions((batch, head, row), result_rows.inside)
        sums = sweep(
            _visit,
            sums,
            (work, rows, TILE, WIDTHS, ARITHMETIC, FUNCTIONS, READS),
            block_mask,
            place_in_block_mask(work.layout, batch, head, row_tile),
            reach,
            (0, 1),
            CAREFUL,
            CAREFUL,
        )
    return sums


@triton.jit
def _visit(
    sums,
    work,
    rows,
    TILE: GradientTile,
    WIDTHS: Widths,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    READS: tl.constexpr,
    tile,
    MASKED: tl.constexpr,
    CAREFUL: tl.constexpr,
):
    """Add one more tile's terms to the sums."""
    rules = work.rules
    first_key = tile * TILE.keys
    key = along(first_key, TILE.keys, 1)
    batch, head, _ = rows.indices
    place = locate_keys(work.layout, batch, head, first_key, TILE.keys)
    statistics = work.statistics
    if TILE.mirrored:
        queries = keys_in_memory(work.layout, batch, head, key)
        statistics = load_statistics(statistics, queries, work.unit, 0)

    products, first = _products(work, place, 0, TILE, WIDTHS, ARITHMETIC)
    changed = modified(products, rules, work.layout, rows, key, (), FUNCTIONS)
    scores = changed[0]
    if MASKED:
        scores = hide_unseen(scores, rules, rows, key, work.layout, FUNCTIONS)
    weights = weights_of(scores - statistics.shift, statistics.origin, work.unit)
    # With few queries the forward pass uses other instructions, whose bits may differ from these.
    weights = tl.minimum(weights, 1.0, tl.PropagateNan.ALL)
    if CAREFUL or len(sums) == 0:  # the statistics of a row that sees a NaN are NaN
        weights = tl.where(is_seen(scores), weights, 0.0)
    weights = hide_origin(weights)
    d_weights, second = _products(work, place, 1, TILE, WIDTHS, ARITHMETIC)
    spared = is_spared(rules, work.layout, rows, key, (), FUNCTIONS)
    excess = excess_of(rules, d_weights, spared, statistics)

    if len(sums) == 0:
        scatter_tile(work, rows, first_key, products, weights, excess, READS)
        return sums
    else:
        d_products = weighed(weights, excess * changed[1]) if len(changed) > 1 else weights * excess
        if not WIDTHS.whole_columns:
            first = _columns(work, place, 0, TILE, WIDTHS)
        if CAREFUL:  # a row that sees a non-finite element of this block has it in its score
            d_products, first = tl.where(is_seen(scores), d_products, 0.0), finite_part(first)
        updated = (multiply_add(hide_origin(d_products), first, sums[0], ARITHMETIC),)
        if TILE.mirrored:
            if not WIDTHS.whole_columns:
                second = _d_out(work, place, TILE, WIDTHS)
            if CAREFUL:
                second = finite_part(second)
            dv = multiply_add(dropped(weights, spared), second, sums[1], ARITHMETIC)
            if CAREFUL:
                dv = add_non_finite(dv, is_seen(scores), _d_out, (work, place, TILE, WIDTHS))
            updated = updated + (dv,)
        return updated


@triton.jit
def _products(
    work,
    place,
    WHICH: tl.constexpr,
    TILE: GradientTile,
    WIDTHS: Widths,
    ARITHMETIC: Arithmetic,
):
    """Of the rows of one array of each side; and the swept block, if it is whole."""
    HEAD_DIM: tl.constexpr = WIDTHS.dims[WHICH]
    own, swept = work.own[WHICH], work.swept[WHICH]
    products = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
    if WIDTHS.whole_head:
        block = load_rows(work.layout, swept, place, 0, TILE.keys, HEAD_DIM)
        return multiply_add(own, tl.trans(block), products, ARITHMETIC, TILE.mirrored), block
    else:
        for first in range(0, swept.columns, HEAD_DIM):
            left = load_rows(work.layout, own, work.own_place, first, TILE.rows, HEAD_DIM)
            right = tl.trans(load_rows(work.layout, swept, place, first, TILE.keys, HEAD_DIM))
            products = multiply_add(left, right, products, ARITHMETIC, TILE.mirrored)
        return products, ()


@triton.jit
def _columns(work, place, WHICH: tl.constexpr, TILE: GradientTile, WIDTHS: Widths):
    """The program's share of the swept block with this head and first row."""
    COLUMNS: tl.constexpr = WIDTHS.columns[WHICH]
    first = work.column_tile * COLUMNS
    return load_rows(work.layout, work.swept[WHICH], place, first, TILE.keys, COLUMNS)


@triton.jit
def _d_out(work, place, TILE: GradientTile, WIDTHS: Widths):
    return _columns(work, place, 1, TILE, WIDTHS)
