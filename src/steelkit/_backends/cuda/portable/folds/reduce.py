"""outputs = epilogue(the fold of prologue(inputs) over a chunk of the reduced axes, *operands).

A program takes some kept positions through one chunk, in a few laps. Each lap loads UNROLL tiles
at once and combines them as a tree, so rounding errors grow only with the number of laps. If there
are several chunks, the outputs are carries, and another launch reduces those.

Bound by memory bandwidth: threads exchange nothing until the last lap is done. Only a fold that
does not commute is ORDERED. Its tiles interleave, so that the tree combines neighbours, and each
lap ends in a scan, since Triton's own reduction takes the elements in any order.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import FoldTile, last_of, select, spread
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    digits,
    load_all,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def reduce(
    inputs,
    operands,
    outputs,
    kept_shape,
    kept_count,
    reduced_shape,
    length,
    laps,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    UNROLL: tl.constexpr,
    PEELED: tl.constexpr,
    ORDERED: tl.constexpr,
):
    """If PEELED, whole laps go without a bound, which costs a selection and can narrow loads."""
    follow_earlier_kernels()
    # Neighbouring programs read neighbouring memory.
    program = tl.program_id(0).to(length.dtype)
    REACH: tl.constexpr = TILE.span * UNROLL
    chunk_length = laps * REACH
    if TILE.axis == 1:
        kept_tile, chunk = digits(program, (tl.cdiv(length, chunk_length),))
    else:
        chunk, kept_tile = digits(program, (tl.cdiv(kept_count, TILE.kept),))
    flat = along(kept_tile * TILE.kept, TILE.kept, 1 - TILE.axis)
    kept = Positions(unravel(flat, kept_shape), flat < kept_count)

    shape = reduced_shape
    start = chunk * chunk_length
    stop = tl.minimum(start + chunk_length, length)
    tile = kept.inside & (along(0, TILE.span, TILE.axis) >= 0)
    if ORDERED:
        total = spread(FOLD.identity(), kept.inside)
        for first in range(start, stop, REACH):
            steps = first + along(0, TILE.span, TILE.axis) * UNROLL
            lap = _fold_tiles(inputs, kept, shape, steps, stop, FOLD, 1, UNROLL, True)
            lap = tl.associative_scan(spread(lap, tile), TILE.axis, FOLD.combine)
            total = spread(FOLD.combine(*total, *last_of(lap, TILE.axis)), kept.inside)
    else:
        carry = spread(FOLD.identity(), tile)
        if PEELED:
            whole = start + (stop - start) // REACH * REACH
            carry = _fold_laps(carry, inputs, kept, shape, start, whole, FOLD, TILE, UNROLL, False)
            start = whole
        carry = _fold_laps(carry, inputs, kept, shape, start, stop, FOLD, TILE, UNROLL, True)
        total = tl.reduce(carry, TILE.axis, FOLD.combine, keep_dims=True)
    groups = (kept, at(chunk))
    store_all(outputs, groups, FOLD.epilogue(*total, *load_all(operands, groups)))


@triton.jit
def _fold_laps(
    carry,
    inputs,
    kept,
    shape,
    start,
    stop,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    UNROLL: tl.constexpr,
    BOUNDED: tl.constexpr,
):
    for first in range(start, stop, TILE.span * UNROLL):
        steps = along(first, TILE.span, TILE.axis)
        lap = _fold_tiles(inputs, kept, shape, steps, stop, FOLD, TILE.span, UNROLL, BOUNDED)
        carry = spread(FOLD.combine(*carry, *lap), carry[0])
    return carry


@triton.jit
def _fold_tiles(
    inputs,
    kept,
    shape,
    steps,
    stop,
    FOLD: tl.constexpr,
    APART: tl.constexpr,
    COUNT: tl.constexpr,
    BOUNDED: tl.constexpr,
):
    """COUNT tiles: one at `steps`, and each of the others APART from the one before."""
    if COUNT > 1:
        middle = steps + COUNT // 2 * APART
        earlier = _fold_tiles(inputs, kept, shape, steps, stop, FOLD, APART, COUNT // 2, BOUNDED)
        later = _fold_tiles(inputs, kept, shape, middle, stop, FOLD, APART, COUNT // 2, BOUNDED)
        return FOLD.combine(*earlier, *later)
    else:
        reduced = Positions(unravel(steps, shape), steps < stop if BOUNDED else True)
        carry = FOLD.prologue(*load_all(inputs, (kept, reduced)))
        return select(reduced.inside, carry, FOLD.identity())
