"""Which tiles of keys a tile of attention's rows must visit, and which of those need masking."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, locate
from steelkit._ir.expr import bounds

DEAD, MIXED, CLEAR = map(tl.constexpr, (bounds.DEAD, bounds.MIXED, bounds.CLEAR))

LOOKAHEAD = tl.constexpr(128)  # kinds that a kernel reads at once


class Reach(NamedTuple):
    """The range of tiles that some row may see, and inside it those that the band leaves whole."""

    first: Any
    first_clear: Any
    stop_clear: Any
    stop: Any


class Survey(NamedTuple):
    """Of a mask. Each is Strided over batches, stacks and row tiles, and points at a list."""

    kinds: Any  # one for each tile of keys
    spans: Any  # the first tile that is not dead, and the one after the last
    has_spans: Any  # only if a row is longer than LOOKAHEAD


@triton.jit
def reach_of_band(row_tile, lengths, band, ROWS: tl.constexpr, KEYS: tl.constexpr):
    first_query = row_tile * ROWS // lengths.stack_heads
    last_query = (tl.minimum((row_tile + 1) * ROWS, lengths.rows) - 1) // lengths.stack_heads
    lowest, highest = band
    first = _clamp(first_query + lowest, 0, lengths.keys) // KEYS
    first_clear = tl.cdiv(_clamp(last_query + lowest, 0, lengths.keys), KEYS)
    stop_clear = _clamp(first_query + highest + 1, 0, lengths.keys) // KEYS
    stop = tl.cdiv(_clamp(last_query + highest + 1, 0, lengths.keys), KEYS)
    return _within(Reach(first, first_clear, stop_clear, stop), first, stop)


@triton.jit
def sweep(
    VISIT: tl.constexpr,
    state,
    arguments,
    survey,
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
    if survey is None:
        first, first_clear, stop_clear, stop = _share_of_reach(reach, split, splits)
        clear_count = stop_clear - first_clear
        if not MASKS_ALL:
            for tile in range(first_clear, stop_clear):
                state = VISIT(state, *arguments, tile, False, False)
        for edge in tl.range(
            first - MASKS_ALL * clear_count, stop - clear_count, num_stages=STAGES
        ):
            tile = tl.where(edge < first_clear, edge, edge + clear_count)
            if MASKS_ALL:  # in the same order, so that the sums are rounded alike
                tile = tl.where(edge < first, edge - first + stop_clear, tile)
            state = VISIT(state, *arguments, tile, True, CAREFUL)
    else:
        kinds, reach = consult(survey, place, reach)
        first = reach.first + split  # splits take tiles in turn, as the live ones may lie together
        while first < reach.stop:
            kind, end = _run_of_tiles(kinds, first, splits, reach)
            if MASKS_ALL:
                kind = tl.where(kind == CLEAR, MIXED, kind)
            else:
                for tile in range(first, tl.where(kind == CLEAR, end, first), splits):
                    state = VISIT(state, *arguments, tile, False, False)
            for tile in tl.range(
                first, tl.where(kind == MIXED, end, first), splits, num_stages=STAGES
            ):
                state = VISIT(state, *arguments, tile, True, CAREFUL)
            first = end
    return state


@triton.jit
def _run_of_tiles(kinds, first, step, reach):
    """The kind of tile `first`, and where the run of that kind ends."""
    tile = first + tl.arange(0, LOOKAHEAD) * step
    found = tl.load(kinds + tile, tile < reach.stop, other=-1).to(tl.int32)
    is_whole = (tile >= reach.first_clear) & (tile < reach.stop_clear)
    found = tl.minimum(found, tl.where(is_whole, CLEAR, MIXED))
    kind = tl.sum(tl.where(tile == first, found, 0))
    return kind, tl.min(tl.where(found == kind, first + LOOKAHEAD * step, tile))


@triton.jit
def _share_of_reach(reach, split, splits):
    share = tl.cdiv(reach.stop - reach.first, splits)
    return _within(reach, reach.first + split * share, reach.first + (split + 1) * share)


@triton.jit
def consult(survey, place, reach):
    """The kinds of one row of tiles, and its reach without the dead tiles at either end."""
    span = locate(survey.spans, (Positions(place, True),))
    if survey.has_spans != 0:
        reach = _within(reach, tl.load(span), tl.load(span + 1))
    return kinds_of(survey, place), reach


@triton.jit
def kinds_of(survey, place):
    return locate(survey.kinds, (Positions(place, True),))


@triton.jit
def _within(reach, first, stop):
    first = tl.maximum(first, reach.first)
    stop = tl.maximum(tl.minimum(stop, reach.stop), first)
    first_clear = _clamp(reach.first_clear, first, stop)
    return Reach(first, first_clear, _clamp(reach.stop_clear, first_clear, stop), stop)


@triton.jit
def _clamp(value, least, greatest):
    return tl.minimum(tl.maximum(value, least), greatest)
