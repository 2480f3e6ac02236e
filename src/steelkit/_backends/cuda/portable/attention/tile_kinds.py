"""Sorts the tiles of attention's scores by what the mask does to them: one byte for each.

A program takes a few columns of tiles through some of the rows. It first bounds a mask function
over each tile, and tries its corners. The tiles that this leaves open, and all those of an array,
are then gone through a few rows at a time, until a kept score and a changed one have been met.

For an array, bound by reading it once; for most functions, its time is that of a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import CLEAR, DEAD, MIXED, reach_of_band
from steelkit._backends.cuda.portable.attention.scores import (
    ScoreFunctions,
    mask_values,
    positions_of,
)
from steelkit._backends.cuda.portable.attention.softmax import rows_of_stack
from steelkit._backends.cuda.portable.operands import Positions, along, any_of, locate, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

_SPAN_STEP = tl.constexpr(1024)


class SurveyTile(NamedTuple):
    rows: int
    keys: int
    columns: int  # of tiles, for each program
    examined_rows: int  # at a time


class BoundFunctions(NamedTuple):
    """As in `bounds.Bounds`."""

    by_row: Any
    by_key: Any
    kind: Any


@triton.jit
def tile_kinds(
    kinds,
    rules,
    lengths,
    grid,
    row_tiles,
    TILE: SurveyTile,
    FUNCTIONS: ScoreFunctions,
    BOUNDS: BoundFunctions,
):
    follow_earlier_kernels()
    batch, stack, top, block = unravel(tl.program_id(0).to(row_tiles.dtype), grid)
    tiles = block * TILE.columns + tl.arange(0, TILE.columns)
    if FUNCTIONS.mask is not None:
        key = tl.minimum(tiles[:, None] * TILE.keys + along(0, TILE.keys, 1), lengths.keys - 1)
        any_row = _rows(batch, stack, top, lengths)
        by_key = BOUNDS.by_key(*positions_of(rules, any_row, key), *rules.operands)
        key_ends = _ends(by_key, key, 1)

    for row_tile in range(top, row_tiles, grid[2]):
        is_open = True
        found = tl.full((TILE.columns,), MIXED, tl.int32)
        if FUNCTIONS.mask is not None:
            rows = _rows(batch, stack, along(row_tile * TILE.rows, TILE.rows, 0), lengths)
            by_row = BOUNDS.by_row(*positions_of(rules, rows, key), *rules.operands)
            bound = BOUNDS.kind(*rules.operands, *_ends(by_row, rows.inside, 0), *key_ends)[0]
            found = tl.broadcast(bound.to(tl.int32), found)[0]
            is_open = _corners_agree(rules, batch, stack, row_tile, tiles, lengths, TILE, FUNCTIONS)
        reach = reach_of_band(row_tile, lengths, rules.band, TILE.rows, TILE.keys)
        found = tl.where((tiles >= reach.first) & (tiles < reach.stop), found, DEAD)

        open_tiles = tl.where((found == MIXED) & is_open, tiles, reach.stop)
        tile = tl.min(open_tiles)
        while tile < reach.stop:
            kind = _examine(rules, batch, stack, row_tile, tile, lengths, TILE, FUNCTIONS)
            found = tl.where(tiles == tile, kind, found)
            tile = tl.min(tl.where(open_tiles > tile, open_tiles, reach.stop))
        own = locate(kinds, (Positions((batch, stack, row_tile), True),))
        tl.store(own + tiles, found, tiles < tl.cdiv(lengths.keys, TILE.keys))


@triton.jit
def live_spans(kinds, spans, key_tiles):
    """A program takes one row of tiles. Without this, a narrow mask would cost each head a scan."""
    follow_earlier_kernels()
    row = tl.program_id(0).to(key_tiles.dtype)
    first = key_tiles
    stop = key_tiles * 0
    for start in range(0, key_tiles, _SPAN_STEP):
        tile = start + tl.arange(0, _SPAN_STEP)
        is_live = tl.load(kinds + row * key_tiles + tile, tile < key_tiles, other=DEAD) != DEAD
        first = tl.minimum(first, tl.min(tl.where(is_live, tile, key_tiles)))
        stop = tl.max(tl.where(is_live, tile + 1, stop))
    tl.store(spans + 2 * row, first)
    tl.store(spans + 2 * row + 1, stop)


@triton.jit
def _rows(batch, stack, row, lengths):
    """Those past the end repeat the last."""
    return rows_of_stack(batch, stack, tl.minimum(row, lengths.rows - 1), lengths)


@triton.jit
def _corners_agree(
    rules, batch, stack, row_tile, tiles, lengths, TILE: SurveyTile, FUNCTIONS: ScoreFunctions
):
    """Where they do not, a tile is surely mixed. So it is with most tiles on a mask's edge."""
    corner = along(0, 4, 1)
    rows = _rows(batch, stack, row_tile * TILE.rows + corner // 2 * (TILE.rows - 1), lengths)
    key = tl.minimum(tiles[:, None] * TILE.keys + corner % 2 * (TILE.keys - 1), lengths.keys - 1)
    kept = mask_values(rules, rows, key, (), lengths, FUNCTIONS)
    least, greatest = _ends((kept.to(tl.int32),), key, 1)
    return least == greatest


@triton.jit
def _ends(values, like, AXIS: tl.constexpr):
    """The least and the greatest of each."""
    ends = ()
    for number in tl.static_range(len(values)):
        tile = tl.broadcast(values[number], like)[0]
        ends = ends + (tl.min(tile, AXIS), tl.max(tile, AXIS))
    return ends


@triton.jit
def _examine(
    rules, batch, stack, row_tile, tile, lengths, TILE: SurveyTile, FUNCTIONS: ScoreFunctions
):
    key = along(tile * TILE.keys, TILE.keys, 1)
    row = row_tile * TILE.rows
    stop = tl.minimum(row + TILE.rows, lengths.rows)
    any_kept = False
    any_changed = False
    while (row < stop) & ~(any_kept & any_changed):
        rows = rows_of_stack(batch, stack, along(row, TILE.examined_rows, 0), lengths)
        values = mask_values(rules, rows, key, (), lengths, FUNCTIONS)
        if values.dtype.is_floating():
            kept = values != float("-inf")
            changed = values != 0
        else:
            kept = values
            changed = ~values
        inside = rows.inside & (key < lengths.keys)
        any_kept |= any_of(inside & kept)
        any_changed |= any_of(inside & changed)
        row += TILE.examined_rows
    return tl.where(any_kept, tl.where(any_changed, MIXED, CLEAR), DEAD)
