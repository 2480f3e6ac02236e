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

from steelkit._backends.cuda.portable.attention.key_tiles import reach_of_band, sweep
from steelkit._backends.cuda.portable.attention.scatters import scatter_tile
from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    load_statistics,
    weighed,
    weights_of,
)
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions, hide_unseen, modified
from steelkit._backends.cuda.portable.attention.unseen import (
    add_non_finite,
    finite_part,
    is_seen,
    is_spoilt,
)
from steelkit._backends.cuda.portable.matrices import (
    Arithmetic,
    banded,
    hide_origin,
    load_block,
    multiply_add,
)
from steelkit._backends.cuda.portable.operands import Positions, along, below, digits, store
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


class Widths(NamedTuple):
    """Of blocks, for the two arrays of a side."""

    depths: tuple[int, int]
    whole_depth: bool  # else the depths are taken in slices
    columns: tuple[int, ...]  # of each result
    whole_columns: bool  # the results are as wide as the depths, and use the same blocks


class _Work(NamedTuple):
    """What stays the same while a program sweeps its heads."""

    own: object  # blocks, or the whole arrays if the depth is sliced
    own_head: object
    swept: object
    statistics: object  # of the rows, or if mirrored the whole arrays
    scatters: object
    first_row: object
    column_tile: object
    lengths: object
    rules: object
    scale: object
    unit: object


@triton.jit
def attention_gradients(
    own,
    swept,
    statistics,
    survey,
    results,
    scatters,
    lengths,
    sharing,
    rules,
    scale,
    unit,
    stacks,
    stacks_together,
    column_tiles,
    result_depths,
    TILE: GradientTile,
    WIDTHS: Widths,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    READS: tl.constexpr,
):
    follow_earlier_kernels()
    row_tiles = tl.cdiv(lengths.rows, TILE.rows)
    number, column_tile = digits(tl.program_id(0).to(stacks.dtype), (column_tiles,))
    flat_stack, row_tile = banded(number, stacks, row_tiles, stacks_together)
    if not TILE.mirrored:  # under a causal band, the last queries and the first keys take longest
        row_tile = row_tiles - 1 - row_tile
    batch, stack = digits(flat_stack, (lengths.stacks // sharing.summed,))
    first_row = row_tile * TILE.rows
    row = along(first_row, TILE.rows, 0)
    rows = Positions((batch, stack, row), row < lengths.rows)
    scale, unit = scale.to(ARITHMETIC.accumulator), unit.to(ARITHMETIC.accumulator)

    own_head = (batch, stack * sharing.summed // sharing.own)
    if WIDTHS.whole_depth:
        own = (
            load_block(own[0], own_head, first_row, 0, TILE.rows, WIDTHS.depths[0], False),
            load_block(own[1], own_head, first_row, 0, TILE.rows, WIDTHS.depths[1], False),
        )
    if not TILE.mirrored:
        statistics = load_statistics(statistics, rows, unit, 0)
    work = _Work(
        own,
        own_head,
        swept,
        statistics,
        scatters,
        first_row,
        column_tile,
        lengths,
        rules,
        scale,
        unit,
    )

    sums = _sweep(work, survey, rows, sharing, TILE, WIDTHS, ARITHMETIC, FUNCTIONS, READS, False)
    if len(results) > 0:
        needs_care = False
        for result in tl.static_range(len(results)):
            needs_care |= is_spoilt(sums[result], rows)
        if needs_care:
            sums = _sweep(
                work, survey, rows, sharing, TILE, WIDTHS, ARITHMETIC, FUNCTIONS, READS, True
            )

    for result in tl.static_range(len(results)):
        column = along(column_tile * WIDTHS.columns[result], WIDTHS.columns[result], 1)
        total = sums[result] * scale if result == 0 else sums[result]
        store(results[result], (rows, below(column, result_depths[result])), total)


@triton.jit
def _sweep(
    work,
    survey,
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
    batch, stack, row = result_rows.indices
    row_tile = work.first_row // TILE.rows
    reach = reach_of_band(row_tile, work.lengths, work.rules.band, TILE.rows, TILE.keys)
    for member in range(sharing.summed):
        head = stack * sharing.summed + member
        rows = Positions((batch, head, row), result_rows.inside)
        swept_head = (batch, head // work.lengths.stacks_per_key_head)
        sums = sweep(
            _visit,
            sums,
            (work, rows, swept_head, TILE, WIDTHS, ARITHMETIC, FUNCTIONS, READS),
            survey,
            (batch, head, row_tile),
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
    swept_head,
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
    statistics = work.statistics
    if TILE.mirrored:
        queries = Positions(rows.indices[:2] + (key,), key < work.lengths.keys)
        statistics = load_statistics(statistics, queries, work.unit, 0)

    products, first = _products(work, swept_head, first_key, 0, TILE, WIDTHS, ARITHMETIC)
    changed = modified(products, rules, rows, key, (), FUNCTIONS)
    scores = changed[0]
    if MASKED:
        scores = hide_unseen(scores, rules, rows, key, work.lengths, FUNCTIONS)
    weights = weights_of(scores - statistics.shift, statistics.origin, work.unit)
    # Few queries take other instructions forward than here, and no GPU promises them the same bits.
    weights = tl.minimum(weights, 1.0, tl.PropagateNan.ALL)
    if CAREFUL or len(sums) == 0:  # the statistics of a row that sees a NaN are NaN
        weights = tl.where(is_seen(scores), weights, 0.0)
    weights = hide_origin(weights)
    d_weights, second = _products(work, swept_head, first_key, 1, TILE, WIDTHS, ARITHMETIC)
    excess = d_weights - statistics.baseline

    if len(sums) == 0:
        scatter_tile(work, rows, first_key, products, weights, excess, READS)
        return sums
    else:
        d_products = weighed(weights, excess * changed[1]) if len(changed) > 1 else weights * excess
        place = (swept_head, first_key)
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
            dv = multiply_add(weights, second, sums[1], ARITHMETIC)
            if CAREFUL:
                dv = add_non_finite(dv, is_seen(scores), _d_out, (work, place, TILE, WIDTHS))
            updated = updated + (dv,)
        return updated


@triton.jit
def _products(
    work,
    swept_head,
    first_key,
    WHICH: tl.constexpr,
    TILE: GradientTile,
    WIDTHS: Widths,
    ARITHMETIC: Arithmetic,
):
    """Of the rows of one array of each side; and the swept block, if it is whole."""
    DEPTH: tl.constexpr = WIDTHS.depths[WHICH]
    own, swept = work.own[WHICH], work.swept[WHICH]
    products = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
    if WIDTHS.whole_depth:
        block = load_block(swept, swept_head, first_key, 0, TILE.keys, DEPTH, False)
        return multiply_add(own, tl.trans(block), products, ARITHMETIC, TILE.mirrored), block
    else:
        for first in range(0, swept.columns, DEPTH):
            left = load_block(own, work.own_head, work.first_row, first, TILE.rows, DEPTH, False)
            right = load_block(swept, swept_head, first, first_key, DEPTH, TILE.keys, True)
            products = multiply_add(left, right, products, ARITHMETIC, TILE.mirrored)
        return products, ()


@triton.jit
def _columns(work, place, WHICH: tl.constexpr, TILE: GradientTile, WIDTHS: Widths):
    """The program's share of the swept block with this head and first row."""
    COLUMNS: tl.constexpr = WIDTHS.columns[WHICH]
    first = work.column_tile * COLUMNS
    return load_block(work.swept[WHICH], *place, first, TILE.keys, COLUMNS, False)


@triton.jit
def _d_out(work, place, TILE: GradientTile, WIDTHS: Widths):
    return _columns(work, place, 1, TILE, WIDTHS)
