"""Which tiles of keys a tile of attention's rows must visit, and which of those need masking."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.kv_layout import sequence_of
from steelkit._backends.cuda.portable.operands import Positions, locate
from steelkit._ir.expr import bounds

EMPTY, PARTIAL, FULL = map(tl.constexpr, (bounds.EMPTY, bounds.PARTIAL, bounds.FULL))

LOOKAHEAD = tl.constexpr(128)  # kinds that a kernel reads at once


class Reach(NamedTuple):
    """The tiles that some row may see, and within them those wholly inside the diagonal range."""

    first: Any
    first_full: Any
    stop_full: Any
    stop: Any


class BlockMask(NamedTuple):
    """Each array is Strided over batches, packs and row tiles, and points at that row's list."""

    kinds: Any  # EMPTY, PARTIAL or FULL, for each tile of keys
    spans: Any  # the first tile that is not empty, and the one after the last
    has_spans: Any  # only if a row is longer than LOOKAHEAD


@triton.jit
def reach_of_rows(layout, batch, row_tile, ROWS: tl.constexpr, KEYS: tl.constexpr):
    sequence = sequence_of(layout, batch)
    first_query = row_tile * ROWS // layout.packed_heads
    last_query = (tl.minimum((row_tile + 1) * ROWS, sequence.rows) - 1) // layout.packed_heads
    lowest, highest = sequence.diagonals
    first = _clamp(first_query + lowest, 0, sequence.keys) // KEYS
    first_full = tl.cdiv(_clamp(last_query + lowest, 0, sequence.keys), KEYS)
    stop_full = _clamp(first_query + highest + 1, 0, sequence.keys) // KEYS
    stop = tl.cdiv(_clamp(last_query + highest + 1, 0, sequence.keys), KEYS)
    return _within(Reach(first, first_full, stop_full, stop), first, stop)


@triton.jit
def sweep(
    VISIT: tl.constexpr,
    state,
    arguments,
    block_mask,
    place,
    reach,
    share,
    CAREFUL: tl.constexpr,
    MASKS_ALL: tl.constexpr,
):
    """`state = VISIT(state, *arguments, tile, MASKED, CAREFUL)`, for a row's live tiles.

    `share` is the split to take, and the number of splits. Only masked tiles are taken CAREFUL, and
    without a pipeline, whose shared memory they need. MASKS_ALL makes that every tile.

    Run-time values go in a tuple within `arguments`. With one directly in it, Triton 3.6 would lose
    the constants of the tuples beside it.
    """
    STAGES: tl.constexpr = 1 if CAREFUL else None
    split, splits = share
    if block_mask is None:
        first, first_full, stop_full, stop = _share_of_reach(reach, split, splits)
        full_count = stop_full - first_full
        if not MASKS_ALL:
            for tile in range(first_full, stop_full):
                state = VISIT(state, *arguments, tile, False, False)
        for edge in tl.range(first - MASKS_ALL * full_count, stop - full_count, num_stages=STAGES):
            tile = tl.where(edge < first_full, edge, edge + full_count)
            if MASKS_ALL:  # in the same order, so that the sums are rounded alike
                tile = tl.where(edge < first, edge - first + stop_full, tile)
            state = VISIT(state, *arguments, tile, True, CAREFUL)
    else:
        kinds, reach = live_range(block_mask, place, reach)
        first = reach.first + split  # splits take tiles in turn, as the live ones may lie together
        while first < reach.stop:
            kind, end = _run_of_tiles(kinds, first, splits, reach)
            if MASKS_ALL:
                kind = tl.where(kind == FULL, PARTIAL, kind)
            else:
                for tile in range(first, tl.where(kind == FULL, end, first), splits):
                    state = VISIT(state, *arguments, tile, False, False)
            for tile in tl.range(
                first, tl.where(kind == PARTIAL, end, first), splits, num_stages=STAGES
            ):
                state = VISIT(state, *arguments, tile, True, CAREFUL)
            first = end
    return state


@triton.jit
def _run_of_tiles(kinds, first, step, reach):
    """The kind of tile `first`, and where the run of that kind ends."""
    tile = first + tl.arange(0, LOOKAHEAD) * step
    found = tl.load(kinds + tile, tile < reach.stop, other=-1).to(tl.int32)
    is_whole = (tile >= reach.first_full) & (tile < reach.stop_full)
    found = tl.minimum(found, tl.where(is_whole, FULL, PARTIAL))
    kind = tl.sum(tl.where(tile == first, found, 0))
    return kind, tl.min(tl.where(found == kind, first + LOOKAHEAD * step, tile))


@triton.jit
def _share_of_reach(reach, split, splits):
    share = tl.cdiv(reach.stop - reach.first, splits)
    return _within(reach, reach.first + split * share, reach.first + (split + 1) * share)


@triton.jit
def live_range(block_mask, place, reach):
    """The kinds of one row of tiles, and its reach without the empty tiles at either end."""
    span = locate(block_mask.spans, (Positions(place, True),))
    if block_mask.has_spans != 0:
        reach = _within(reach, tl.load(span), tl.load(span + 1))
    return kinds_of(block_mask, place), reach


@triton.jit
def kinds_of(block_mask, place):
    return locate(block_mask.kinds, (Positions(place, True),))


@triton.jit
def _within(reach, first, stop):
    first = tl.maximum(first, reach.first)
    stop = tl.maximum(tl.minimum(stop, reach.stop), first)
    first_full = _clamp(reach.first_full, first, stop)
    return Reach(first, first_full, _clamp(reach.stop_full, first_full, stop), stop)


@triton.jit
def _clamp(value, least, greatest):
    return tl.minimum(tl.maximum(value, least), greatest)
