"""The list that a product over segments follows: checked ranges, made on the GPU.

Along k an entry is a segment. Along m it is a *piece* of one, as high as a tile, so rows that share
a matrix of `b` share a tile, and an empty segment costs nothing. One program makes the list, in
about the time of a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._cuda.kernels.matrices import banded
from steelkit._cuda.kernels.operands import any_of, at, below, load
from steelkit._cuda.kernels.overlap import follow_earlier_kernels

ENTRY_FIELDS = tl.constexpr(3)  # the segment, a start and a stop


class SegmentList(NamedTuple):
    entries: Any
    count: Any  # points at the number of entries
    along_depth: Any  # a constant


class Ranges(NamedTuple):
    bounds: Any  # Strided over the segments, and then their two ends
    count: Any
    size: Any  # of the axis, in units
    unit: Any


@triton.jit
def list_segments(
    ranges, fault, segment_list, capacity, factor, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    """`fault` holds a pointer if a sort made the ranges. `factor` becomes 1, or NaN on a fault."""
    follow_earlier_kernels()
    listed = tl.zeros((), tl.int64)
    is_bad = tl.zeros((WIDTH,), tl.int1)
    for first in range(0, ranges.count, WIDTH):
        segment = below(first + tl.arange(0, WIDTH), ranges.count)
        start, stop, strays = _clamped(ranges, segment)
        is_bad |= strays & segment.inside
        if segment_list.along_depth:
            pieces = segment.inside.to(tl.int64)
        else:
            pieces = tl.where(segment.inside, tl.cdiv(stop - start, ROWS), 0)
        entry = listed + tl.cumsum(pieces, 0) - pieces
        for piece in range(tl.max(pieces)):
            # Only ranges that overlap can overfill the list.
            exists = (piece < pieces) & (entry + piece < capacity)
            fields = segment_list.entries + (entry + piece) * ENTRY_FIELDS
            tl.store(fields, segment.indices[0], exists)
            tl.store(fields + 1, start + piece * ROWS, exists)
            tl.store(fields + 2, stop, exists)
        listed += tl.sum(pieces)
    tl.store(segment_list.count, tl.minimum(listed, capacity))

    fails = any_of(is_bad)
    if len(fault) > 0:
        fails |= tl.load(fault[0])
    elif not segment_list.along_depth:
        fails |= _overlap(ranges, WIDTH)
    tl.store(factor, tl.where(fails, float("nan"), 1.0))


@triton.jit
def _clamped(ranges, segment):
    """A start and a stop that are safe and in order, and whether the given ones leave the axis."""
    start = load(ranges.bounds, (segment, at(0))).to(tl.int64)
    stop = load(ranges.bounds, (segment, at(1))).to(tl.int64)
    strays = (tl.minimum(start, stop) < 0) | (tl.maximum(start, stop) > ranges.size)
    start = tl.minimum(tl.maximum(start, 0), ranges.size)
    stop = tl.minimum(tl.maximum(stop, start), ranges.size)
    return start * ranges.unit, stop * ranges.unit, strays


@triton.jit
def _overlap(ranges, WIDTH: tl.constexpr):
    """Ranges that follow each other, as nearly all do, need not be compared pair by pair."""
    steps_back = tl.zeros((WIDTH,), tl.int1)
    for first in range(1, ranges.count, WIDTH):
        segment = below(first + tl.arange(0, WIDTH), ranges.count)
        earlier = below(segment.indices[0] - 1, ranges.count - 1)
        steps_back |= segment.inside & (_clamped(ranges, segment)[0] < _clamped(ranges, earlier)[1])

    meets = tl.zeros((WIDTH,), tl.int1)
    for first in range(0, tl.where(any_of(steps_back), ranges.count, 0), WIDTH):
        segment = below(first + tl.arange(0, WIDTH), ranges.count)
        start, stop, _ = _clamped(ranges, segment)
        for number in range(first, ranges.count):
            other = _clamped(ranges, at(number))
            shared = tl.minimum(stop, other[1]) - tl.maximum(start, other[0])
            meets |= (shared > 0) & (segment.indices[0] < number)
    return any_of(meets)


@triton.jit
def read_entry(segment_list, entry, like):
    """Its fields, as integers `like` another."""
    fields = segment_list.entries + tl.cast(entry, tl.int64) * ENTRY_FIELDS
    return [tl.load(fields + field).to(like.dtype) for field in (0, 1, 2)]


@triton.jit
def count_pieces(segment_list, sizes, COLUMNS: tl.constexpr):
    """The tiles of a product over segments of m."""
    return tl.load(segment_list.count).to(sizes.n.dtype) * tl.cdiv(sizes.n, COLUMNS)


@triton.jit
def place_piece(number, segment_list, sizes, COLUMNS: tl.constexpr):
    """The batch indices, first row and first column of such a tile, and where its segment stops."""
    down = tl.load(segment_list.count).to(sizes.n.dtype)
    entry, column = banded(number, down, tl.cdiv(sizes.n, COLUMNS), sizes.band)
    segment, row, stop = read_entry(segment_list, entry, sizes.n)
    return (segment,), row, column * COLUMNS, stop
