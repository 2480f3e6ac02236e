"""outputs = function(inputs, the fold of the inputs over the reduced axes), as in softmax.

A program takes some kept positions, and holds all their elements in registers, so the inputs are
read just once. Bound by memory bandwidth.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import FoldTile, kept_positions, select, spread
from steelkit._backends.cuda.portable.operands import Positions, along, load_all, store_all, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def normalise(
    inputs,
    outputs,
    kept_shape,
    kept_count,
    reduced_shape,
    length,
    FOLD: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
):
    follow_earlier_kernels()
    kept = kept_positions(tl.program_id(0).to(length.dtype), kept_shape, kept_count, TILE)
    steps = along(0, TILE.span, TILE.axis)
    reduced = Positions(unravel(steps, reduced_shape), steps < length)

    values = load_all(inputs, (kept, reduced))
    carry = select(reduced.inside, FOLD.prologue(*values), FOLD.identity())
    carry = spread(carry, kept.inside & reduced.inside)
    results = FOLD.epilogue(*tl.reduce(carry, TILE.axis, FOLD.combine, keep_dims=True))
    store_all(outputs, (kept, reduced), FUNCTION(*values, *results))
