"""outputs = epilogue(the fold of prologue(inputs) over a split of the reduced axes, *operands).

A program reduces one split for some kept positions. Each iteration loads UNROLL tiles at once and
combines them as a tree, so rounding errors grow only with the number of iterations. If there are
several splits, the outputs are carries, and another launch reduces those.

Bound by memory bandwidth: threads exchange nothing until the loop has ended. The exception is an
ORDERED fold, which does not commute. Its tiles interleave, so that the tree combines neighbours.
Each of its iterations ends in a scan, since `tl.reduce` may take the elements in any order.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import (
    FoldTile,
    kept_positions,
    last_of,
    select,
    spread,
)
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
    first_program,
    inputs,
    operands,
    outputs,
    kept_shape,
    kept_count,
    reduced_shape,
    length,
    iterations,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    UNROLL: tl.constexpr,
    PEELED: tl.constexpr,
    ORDERED: tl.constexpr,
):
    """If PEELED, whole iterations skip the bounds check, which is slow and can narrow loads."""
    follow_earlier_kernels()
    # Neighbouring programs read neighbouring memory.
    program = (tl.program_id(0) - first_program).to(length.dtype)
    STEP: tl.constexpr = TILE.span * UNROLL
    split_length = iterations * STEP
    if TILE.axis == 1:
        kept_tile, split = digits(program, (tl.cdiv(length, split_length),))
    else:
        split, kept_tile = digits(program, (tl.cdiv(kept_count, TILE.kept),))
    kept = kept_positions(kept_tile, kept_shape, kept_count, TILE)

    shape = reduced_shape
    start = split * split_length
    stop = tl.minimum(start + split_length, length)
    tile = kept.inside & (along(0, TILE.span, TILE.axis) >= 0)
    if ORDERED:
        total = spread(FOLD.identity(), kept.inside)
        for first in range(start, stop, STEP):
            steps = first + along(0, TILE.span, TILE.axis) * UNROLL
            part = _fold_tiles(inputs, kept, shape, steps, stop, FOLD, 1, UNROLL, True)
            part = tl.associative_scan(spread(part, tile), TILE.axis, FOLD.combine)
            total = spread(FOLD.combine(*total, *last_of(part, TILE.axis)), kept.inside)
    else:
        carry = spread(FOLD.identity(), tile)
        if PEELED:
            whole = start + (stop - start) // STEP * STEP
            carry = _mainloop(carry, inputs, kept, shape, start, whole, FOLD, TILE, UNROLL, False)
            start = whole
        carry = _mainloop(carry, inputs, kept, shape, start, stop, FOLD, TILE, UNROLL, True)
        total = tl.reduce(carry, TILE.axis, FOLD.combine, keep_dims=True)
    groups = (kept, at(split))
    store_all(outputs, groups, FOLD.epilogue(*total, *load_all(operands, groups)))


@triton.jit
def _mainloop(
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
        part = _fold_tiles(inputs, kept, shape, steps, stop, FOLD, TILE.span, UNROLL, BOUNDED)
        carry = spread(FOLD.combine(*carry, *part), carry[0])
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
    """The fold of COUNT tiles, which start at `steps`, `steps + APART` and so on."""
    if COUNT > 1:
        middle = steps + COUNT // 2 * APART
        earlier = _fold_tiles(inputs, kept, shape, steps, stop, FOLD, APART, COUNT // 2, BOUNDED)
        later = _fold_tiles(inputs, kept, shape, middle, stop, FOLD, APART, COUNT // 2, BOUNDED)
        return FOLD.combine(*earlier, *later)
    else:
        reduced = Positions(unravel(steps, shape), steps < stop if BOUNDED else True)
        carry = FOLD.prologue(*load_all(inputs, (kept, reduced)))
        return select(reduced.inside, carry, FOLD.identity())
