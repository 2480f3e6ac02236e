"""Which tiles of keys a tile of attention's rows must visit, and which of those need masking."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.kv_layout import among_all_tiles, sequence_of
from steelkit._backends.cuda.portable.operands import Positions, clamp, locate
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
    has_spans: Any  # only if a row of a dense batch is longer than LOOKAHEAD
    columns: Any  # their number, if it may lack some: the tiles past the last are partial


@triton.jit
def reach_of_rows(layout, batch, row_tile, ROWS: tl.constexpr, KEYS: tl.constexpr):
    sequence = sequence_of(layout, batch)
    first_query = row_tile * ROWS // layout.packed_heads
    last_query = (tl.minimum((row_tile + 1) * ROWS, sequence.rows) - 1) // layout.packed_heads
    lowest, highest = sequence.diagonals
    first = clamp(first_query + lowest, 0, sequence.keys) // KEYS
    first_full = tl.cdiv(clamp(last_query + lowest, 0, sequence.keys), KEYS)
    stop_full = clamp(first_query + highest + 1, 0, sequence.keys) // KEYS
    stop = tl.cdiv(clamp(last_query + highest + 1, 0, sequence.keys), KEYS)
    return within(Reach(first, first_full, stop_full, stop), first, stop)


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
            kind, end = _run_of_tiles(block_mask, kinds, first, splits, reach)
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
def _run_of_tiles(block_mask, kinds, first, step, reach):
    """The kind of tile `first`, and where the run of that kind ends."""
    tile = first + tl.arange(0, LOOKAHEAD) * step
    found = tl.where(tile < reach.stop, kinds_in_reach(block_mask, kinds, tile, reach), -1)
    kind = tl.sum(tl.where(tile == first, found, 0))
    return kind, tl.min(tl.where(found == kind, first + LOOKAHEAD * step, tile))


@triton.jit
def read_kinds(block_mask, kinds, tile, inside):
    """EMPTY for a tile that is not inside."""
    if len(block_mask.columns) == 0:
        return tl.load(kinds + tile, inside, other=EMPTY)
    else:
        found = tl.load(kinds + tile, inside & (tile < block_mask.columns[0]), other=PARTIAL)
        return tl.where(inside, found, EMPTY)


@triton.jit
def kinds_in_reach(block_mask, kinds, tile, reach):
    """A tile that the diagonal range cuts is not full."""
    kind = tl.where((tile >= reach.first_full) & (tile < reach.stop_full), FULL, PARTIAL)
    if block_mask is not None:
        kind = tl.minimum(kind, read_kinds(block_mask, kinds, tile, tile < reach.stop))
    return kind


@triton.jit
def _share_of_reach(reach, split, splits):
    share = tl.cdiv(reach.stop - reach.first, splits)
    return within(reach, reach.first + split * share, reach.first + (split + 1) * share)


@triton.jit
def place_in_block_mask(layout, batch, pack, row_tile):
    return batch, pack, among_all_tiles(layout, batch, row_tile)


@triton.jit
def live_range(block_mask, place, reach):
    """The kinds of one row of tiles, and its reach without the empty tiles at either end."""
    span = locate(block_mask.spans, (Positions(place, True),))
    if block_mask.has_spans != 0:
        reach = within(reach, tl.load(span), tl.load(span + 1))
    return kinds_of(block_mask, place), reach


@triton.jit
def kinds_of(block_mask, place):
    return locate(block_mask.kinds, (Positions(place, True),))


@triton.jit
def within(reach, first, stop):
    first = tl.maximum(first, reach.first)
    stop = tl.maximum(tl.minimum(stop, reach.stop), first)
    first_full = clamp(reach.first_full, first, stop)
    return Reach(first, first_full, clamp(reach.stop_full, first_full, stop), stop)
