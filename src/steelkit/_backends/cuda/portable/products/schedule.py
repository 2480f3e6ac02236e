"""Which tiles a GEMM computes, and over which part of K. The sm90 kernel uses this too.

A *work tile* is one tile of the result in one split of K. Work tiles are numbered, so that programs
can share them out.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import swizzled
from steelkit._backends.cuda.portable.operands import digits, unravel
from steelkit._backends.cuda.portable.products.segments import read_entry
from steelkit._backends.cuda.portable.products.tiles import ProductTile


class Schedule(NamedTuple):
    """With neither `live` nor `segments`, it is dense: every tile, over all of K."""

    tiles: Any  # the number of work tiles; for segments of m or n, only a bound on it
    steps: Any  # of the mainloop, in each split; the last split may run past K, into zeros
    live: Any  # the LiveBlocks of a masked product
    segments: Any  # a SegmentList
    axis: Any  # a constant: "m", "n" or "k" with segments, and otherwise ""
    scales: Any = None  # the BlockScales of a dense product


@triton.constexpr_function
def has_pieces(axis):
    return axis in ("m", "n")


@triton.jit
def count_tiles(schedule, sizes, height, width):
    """The true number of work tiles, for segments of m or n."""
    pieces = tl.load(schedule.segments.count).to(sizes.n.dtype)
    per_piece = tl.cdiv(sizes.n, width) if schedule.axis == "m" else tl.cdiv(sizes.m, height)
    return pieces * per_piece * sizes.splits


@triton.jit
def place_tile(schedule, number, sizes, height, width, TILE: ProductTile):
    """A work tile's batch indices, first row, first column and split.

    A fifth result is a tuple. For a piece of a segment, it holds where the segment stops.
    """
    down, across = tl.cdiv(sizes.m, height), tl.cdiv(sizes.n, width)
    if has_pieces(schedule.axis):
        pieces = tl.load(schedule.segments.count).to(sizes.n.dtype)
        within, split = digits(number, (sizes.splits,))
        others = across if schedule.axis == "m" else down
        piece, other = swizzled(within, pieces, others, sizes.swizzle)
        member, start, stop = read_entry(schedule.segments, piece, sizes.n)
        if schedule.axis == "m":
            return (member,), start, other * width, split, (stop,)
        else:
            return (member,), other * height, start, split, (stop,)
    else:
        matrix, split, within = digits(number, (sizes.splits, down * across))
        if TILE.swizzles_columns:
            column, row = swizzled(within, across, down, sizes.swizzle)
        else:
            row, column = swizzled(within, down, across, sizes.swizzle)
        return unravel(matrix, sizes.batch), row * height, column * width, split, ()
