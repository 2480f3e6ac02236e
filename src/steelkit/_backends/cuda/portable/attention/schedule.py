"""Which work a program of attention takes: one tile of rows, or a share of a *stream*.

A stream is for tiles that are too few or too uneven to fill the GPU, as in decoding. The steps
through the keys of all a pack's tiles are laid end to end, and cut into equal *shares* (stream-K).
So the work is balanced by the live keys, whatever the lengths are. The part of a tile that falls in
one share is a *piece*. Only a share's first and last pieces can be less than a whole tile. Each of
those has a *slot* for its partial results, which `merge_pieces` joins in order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import reach_of_rows, within
from steelkit._backends.cuda.portable.attention.kv_layout import (
    FIRST_STEP,
    FIRST_TILE,
    STEPS,
    read_field,
    sequence_at,
    sequence_of,
)
from steelkit._backends.cuda.portable.matrices import swizzled
from steelkit._backends.cuda.portable.operands import Positions, digits

SEARCHED_AT_ONCE = tl.constexpr(256)  # sequences
WHOLE = tl.constexpr(-1)  # as a slot


class TileOrder(NamedTuple):
    packs: Any  # for each sequence
    all_packs: Any
    in_l2: Any  # packs whose keys stay in L2 together; if listed, that times their keys
    tiles: Any  # if listed, an upper bound


class Stream(NamedTuple):
    shares: Any
    least_steps: Any  # of a share
    start_steps: Any  # that each tile counts before its first keys


class Share(NamedTuple):
    number: Any
    start: Any
    stop: Any
    steps: Any  # of all shares but the last


class StreamedTile(NamedTuple):
    batch: Any
    row_tile: Any
    start: Any
    stop: Any


class Piece(NamedTuple):
    batch: Any
    pack: Any
    row_tile: Any
    reach: Any
    slot: Any
    stop: Any  # where the next piece starts


@triton.jit
def count_tiles(layout, order):
    if layout.table is None:
        return order.tiles
    else:
        return (
            read_field(layout, FIRST_TILE, layout.table.count).to(order.tiles.dtype) * order.packs
        )


@triton.jit
def locate_tile(layout, order, number, lanes, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr):
    """A tile's batch, pack and row tile.

    In causal attention the last queries and the first keys take longest, so they go first.
    """
    if layout.table is None:
        row_tiles = (layout.max_rows + (ROWS - 1)) // ROWS
        flat_pack, row_tile = swizzled(number, order.all_packs, row_tiles, order.in_l2)
        batch, pack = digits(flat_pack, (order.packs,))
    else:
        batch = sequence_at(layout, FIRST_TILE, number // order.packs, lanes)
        sequence = sequence_of(layout, batch)
        row_tiles = (sequence.rows + (ROWS - 1)) // ROWS
        own = number - read_field(layout, FIRST_TILE, batch).to(number.dtype) * order.packs
        fitting = tl.minimum(order.in_l2 // (sequence.keys + 1) + 1, order.packs)
        # Groups are equal, since a small last one would start its longest tiles too late.
        together = tl.cdiv(order.packs, order.packs // fitting)
        pack, row_tile = swizzled(own, order.packs, row_tiles, together)
    return batch, pack, row_tiles - 1 - row_tile if LAST_FIRST else row_tile


@triton.jit
def share_of(layout, stream, number):
    total = read_field(layout, FIRST_STEP, layout.table.count)
    steps = tl.maximum((total + stream.shares - 1) // stream.shares, stream.least_steps)
    return Share(number, number * steps, tl.minimum((number + 1) * steps, total), steps)


@triton.jit
def tile_at(layout, position, lanes):
    """The one that has this step of the stream."""
    batch = sequence_at(layout, FIRST_STEP, position, lanes)
    before = position - read_field(layout, FIRST_STEP, batch)
    return _streamed_tile(layout, batch, before // read_field(layout, STEPS, batch))


@triton.jit
def numbered_tile(layout, number, lanes):
    """Among the tiles of one pack in all the sequences."""
    batch = sequence_at(layout, FIRST_TILE, number, lanes)
    return _streamed_tile(layout, batch, number - read_field(layout, FIRST_TILE, batch))


@triton.jit
def _streamed_tile(layout, batch, row_tile):
    steps = read_field(layout, STEPS, batch)
    start = read_field(layout, FIRST_STEP, batch) + row_tile * steps
    return StreamedTile(batch, row_tile.to(batch.dtype), start, start + steps)


@triton.jit
def slot_of(share, begins_tile):
    return 2 * share + begins_tile.to(share.dtype)


@triton.jit
def span_of_program(layout, order, stream, program):
    """The position of its first piece, and where its last one stops."""
    if stream is None:
        return program * 0, (program < count_tiles(layout, order)).to(program.dtype)
    else:
        share = share_of(layout, stream, program // layout.packs)
        return share.start, share.stop


@triton.jit
def piece_at(
    layout, order, stream, program, position, lanes, ROWS: tl.constexpr, KEYS: tl.constexpr
):
    if stream is None:
        batch, pack, row_tile = locate_tile(layout, order, program, lanes, ROWS, True)
        reach = reach_of_rows(layout, batch, row_tile, ROWS, KEYS)
        return Piece(batch, pack, row_tile, reach, program * 0 + WHOLE, position + 1)
    else:
        number, pack = digits(program, (layout.packs,))
        share, tile = share_of(layout, stream, number), tile_at(layout, position, lanes)
        stop = tl.minimum(tile.stop, share.stop)
        first_seen = tl.maximum(sequence_of(layout, tile.batch).diagonals[0], 0) // KEYS
        ends = [
            (x - tile.start).to(number.dtype) + first_seen - stream.start_steps
            for x in (position, stop)
        ]
        reach = within(reach_of_rows(layout, tile.batch, tile.row_tile, ROWS, KEYS), *ends)
        is_whole = (position == tile.start) & (stop == tile.stop)
        slot = tl.where(is_whole, WHOLE, slot_of(number, position == tile.start))
        return Piece(tile.batch, pack, tile.row_tile, reach, slot, stop)


@triton.jit
def rows_in_slot(pack, row, inside):
    """Where the partial results have a tile's rows."""
    return Positions((pack * 0, pack, row), inside)
