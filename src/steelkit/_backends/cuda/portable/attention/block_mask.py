"""Makes attention's block mask: a byte for each tile of scores, EMPTY, PARTIAL or FULL.

A program takes a few columns of tiles through some of the rows. It first bounds a mask function
over each tile, and evaluates the tile's corners. Tiles that are still undecided, and all tiles of a
mask array, are then read a few rows at a time, until both a kept score and a changed one are found.

For an array, bound by reading it once. For most functions, its time is that of a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import (
    EMPTY,
    FULL,
    PARTIAL,
    kinds_of,
    place_in_block_mask,
    reach_of_rows,
)
from steelkit._backends.cuda.portable.attention.kv_layout import (
    FIRST_TILE,
    read_field,
    rows_of_pack,
    sequence_of,
)
from steelkit._backends.cuda.portable.attention.schedule import SEARCHED_AT_ONCE, numbered_tile
from steelkit._backends.cuda.portable.attention.scores import (
    ScoreFunctions,
    mask_values,
    positions_of,
)
from steelkit._backends.cuda.portable.operands import along, any_of, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

_SPAN_STEP = tl.constexpr(1024)


class BlockMaskTile(NamedTuple):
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
def classify_tiles(
    block_mask,
    rules,
    layout,
    grid,
    row_tiles,
    TILE: BlockMaskTile,
    FUNCTIONS: ScoreFunctions,
    BOUNDS: BoundFunctions,
):
    follow_earlier_kernels()
    batch, pack, top, block = unravel(tl.program_id(0).to(row_tiles.dtype), grid)
    if layout.table is None:
        rows = (top, row_tiles, grid[2])
        _classify(block_mask, rules, layout, batch, pack, rows, block, TILE, FUNCTIONS, BOUNDS)
    elif top < read_field(layout, FIRST_TILE, layout.table.count):  # one row, of any length
        batch, top = numbered_tile(layout, top, tl.arange(0, SEARCHED_AT_ONCE))[:2]
        reach, rows = reach_of_rows(layout, batch, top, TILE.rows, TILE.keys), (top, top + 1, 1)
        stop = tl.cdiv(tl.minimum(reach.stop, block_mask.columns[0]), TILE.columns)
        for each in range(reach.first // TILE.columns + block, stop, grid[3]):
            _classify(block_mask, rules, layout, batch, pack, rows, each, TILE, FUNCTIONS, BOUNDS)


@triton.jit
def _classify(
    block_mask,
    rules,
    layout,
    batch,
    pack,
    row_tiles,
    block,
    TILE: BlockMaskTile,
    FUNCTIONS: ScoreFunctions,
    BOUNDS: BoundFunctions,
):
    """`row_tiles` are the start, stop and step of a range."""
    top, bottom, step = row_tiles
    tiles = block * TILE.columns + tl.arange(0, TILE.columns)
    if FUNCTIONS.mask is not None:
        key = tl.minimum(
            tiles[:, None] * TILE.keys + along(0, TILE.keys, 1), sequence_of(layout, batch).keys - 1
        )
        any_row = _rows(batch, pack, top, layout)
        by_key = BOUNDS.by_key(*positions_of(layout, any_row, key), *rules.operands)
        key_ends = _ends(by_key, key, 1)

    for row_tile in range(top, bottom, step):
        is_open = True
        found = tl.full((TILE.columns,), PARTIAL, tl.int32)
        if FUNCTIONS.mask is not None:
            rows = _rows(batch, pack, along(row_tile * TILE.rows, TILE.rows, 0), layout)
            by_row = BOUNDS.by_row(*positions_of(layout, rows, key), *rules.operands)
            bound = BOUNDS.kind(*rules.operands, *_ends(by_row, rows.inside, 0), *key_ends)[0]
            found = tl.broadcast(bound.to(tl.int32), found)[0]
            is_open = _corners_agree(rules, batch, pack, row_tile, tiles, layout, TILE, FUNCTIONS)
        reach = reach_of_rows(layout, batch, row_tile, TILE.rows, TILE.keys)
        found = tl.where((tiles >= reach.first) & (tiles < reach.stop), found, EMPTY)

        open_tiles = tl.where((found == PARTIAL) & is_open, tiles, reach.stop)
        tile = tl.min(open_tiles)
        while tile < reach.stop:
            kind = _examine(rules, batch, pack, row_tile, tile, layout, TILE, FUNCTIONS)
            found = tl.where(tiles == tile, kind, found)
            tile = tl.min(tl.where(open_tiles > tile, open_tiles, reach.stop))
        own = kinds_of(block_mask, place_in_block_mask(layout, batch, pack, row_tile))
        columns = (
            tl.cdiv(layout.max_keys, TILE.keys) if layout.table is None else block_mask.columns[0]
        )
        tl.store(own + tiles, found, tiles < columns)


@triton.jit
def nonempty_spans(kinds, spans, key_tiles):
    """Finds the first and last non-empty tile of each row, so that no head need search."""
    follow_earlier_kernels()
    row = tl.program_id(0).to(key_tiles.dtype)
    first = key_tiles
    stop = key_tiles * 0
    for start in range(0, key_tiles, _SPAN_STEP):
        tile = start + tl.arange(0, _SPAN_STEP)
        is_live = tl.load(kinds + row * key_tiles + tile, tile < key_tiles, other=EMPTY) != EMPTY
        first = tl.minimum(first, tl.min(tl.where(is_live, tile, key_tiles)))
        stop = tl.max(tl.where(is_live, tile + 1, stop))
    tl.store(spans + 2 * row, first)
    tl.store(spans + 2 * row + 1, stop)


@triton.jit
def _rows(batch, pack, row, layout):
    """Rows past the end repeat the last row."""
    return rows_of_pack(layout, batch, pack, tl.minimum(row, sequence_of(layout, batch).rows - 1))


@triton.jit
def _corners_agree(
    rules, batch, pack, row_tile, tiles, layout, TILE: BlockMaskTile, FUNCTIONS: ScoreFunctions
):
    """A tile whose corners differ is partial. That decides most tiles on the edge of a mask."""
    corner = along(0, 4, 1)
    rows = _rows(batch, pack, row_tile * TILE.rows + corner // 2 * (TILE.rows - 1), layout)
    key = tl.minimum(
        tiles[:, None] * TILE.keys + corner % 2 * (TILE.keys - 1),
        sequence_of(layout, batch).keys - 1,
    )
    kept = mask_values(rules, rows, key, (), layout, FUNCTIONS)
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
    rules, batch, pack, row_tile, tile, layout, TILE: BlockMaskTile, FUNCTIONS: ScoreFunctions
):
    key = along(tile * TILE.keys, TILE.keys, 1)
    row = row_tile * TILE.rows
    stop = tl.minimum(row + TILE.rows, sequence_of(layout, batch).rows)
    any_kept = False
    any_changed = False
    while (row < stop) & ~(any_kept & any_changed):
        rows = rows_of_pack(layout, batch, pack, along(row, TILE.examined_rows, 0))
        values = mask_values(rules, rows, key, (), layout, FUNCTIONS)
        if values.dtype.is_floating():
            kept = values != float("-inf")
            changed = values != 0
        else:
            kept = values
            changed = ~values
        inside = rows.inside & (key < sequence_of(layout, batch).keys)
        any_kept |= any_of(inside & kept)
        any_changed |= any_of(inside & changed)
        row += TILE.examined_rows
    return tl.where(any_kept, tl.where(any_changed, PARTIAL, FULL), EMPTY)
