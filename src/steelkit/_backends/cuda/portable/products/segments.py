"""The list that a product over segments follows. It is made on the GPU, from checked ranges.

Along k, an entry is a segment. Along m or n it is a *piece*: one tile's worth of a segment. So the
rows that share a matrix of `b` share tiles, and an empty segment costs nothing. A range that leaves
the axis is listed as empty, and `faults.py` deals with it. One program makes the list, in about the
time of a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.indexing.grouping import read_keys
from steelkit._backends.cuda.portable.operands import Positions, any_of, at, below, load
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

ENTRY_FIELDS = tl.constexpr(3)  # the member of the batch, or -1 for none; a start and a stop


class SegmentList(NamedTuple):
    entries: Any
    count: Any  # points at the number of entries


class Ranges(NamedTuple):
    bounds: Any  # Strided over the segments, and then their two ends
    count: Any
    size: Any  # of the axis, in units
    unit: Any


@triton.jit
def list_segments(
    ranges,
    keys,
    faults,
    segment_list,
    capacity,
    AXIS: tl.constexpr,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A piece is at most SIDE long. `keys` are those of sparse groups, or None.

    `faults` may point at two flags: whether the list overflows, and whether any range may
    leave the axis or overlap another.
    """
    follow_earlier_kernels()
    listed = tl.zeros((), tl.int64)
    is_suspect = tl.zeros((WIDTH,), tl.int1)
    for first in range(0, ranges.count, WIDTH):
        segment = below(first + tl.arange(0, WIDTH), ranges.count)
        start, stop, strays = read_range(ranges, segment)
        if faults is not None:
            earlier = Positions((tl.maximum(segment.indices[0] - 1, 0),), segment.inside)
            steps_back = (segment.indices[0] > 0) & (start < read_range(ranges, earlier)[1])
            is_suspect |= segment.inside & (strays | steps_back)
        stop = tl.where(strays, start, stop)
        member = segment.indices[0]
        if keys is not None:
            member = tl.where(start < stop, read_keys(keys, below(start, stop)), -1)
        start, stop = start * ranges.unit, stop * ranges.unit

        # Along n, `b` has a format, and its loader can start only at a multiple of SIDE.
        origin = start // SIDE * SIDE if AXIS == "n" else start
        if AXIS == "k":
            pieces = segment.inside.to(tl.int64)
        else:
            pieces = tl.where(segment.inside & (start < stop), tl.cdiv(stop - origin, SIDE), 0)
        entry = listed + tl.cumsum(pieces, 0) - pieces
        for piece in range(tl.max(pieces)):
            # Only ranges that overlap can overfill the list.
            exists = (piece < pieces) & (entry + piece < capacity)
            fields = segment_list.entries + (entry + piece) * ENTRY_FIELDS
            tl.store(fields, member, exists)
            tl.store(fields + 1, tl.maximum(origin + piece * SIDE, start), exists)
            tl.store(fields + 2, stop, exists)
        listed += tl.sum(pieces)
    tl.store(segment_list.count, tl.minimum(listed, capacity))
    if faults is not None:
        tl.store(faults, listed > capacity)
        tl.store(faults + 1, any_of(is_suspect))


@triton.jit
def read_range(ranges, segment):
    """The start and the stop, clamped and in order; and whether the given ones leave the axis."""
    start = load(ranges.bounds, (segment, at(0))).to(tl.int64)
    stop = load(ranges.bounds, (segment, at(1))).to(tl.int64)
    strays = (tl.minimum(start, stop) < 0) | (tl.maximum(start, stop) > ranges.size)
    start = tl.minimum(tl.maximum(start, 0), ranges.size)
    stop = tl.minimum(tl.maximum(stop, start), ranges.size)
    return start, stop, strays


@triton.jit
def read_entry(segment_list, entry, like):
    """Its fields, with the dtype of `like`."""
    fields = segment_list.entries + tl.cast(entry, tl.int64) * ENTRY_FIELDS
    return [tl.load(fields + field).to(like.dtype) for field in (0, 1, 2)]
