"""The warps that supply attention's consumers: a tile scheduler and two producers.

The tile scheduler picks a work tile and loads its queries, which takes several trips to memory. One
producer loads the keys and one the values, since a block in small pages takes many copies. The
first requests the next work tile only four key blocks ahead: earlier would take it from an idle SM.

Under a mask the producers skip empty blocks of keys. The first sends a KeyBlockInfo with each other
block, as one word in the second buffer of the keys' pipeline.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS
from steelkit._backends.cuda.portable.attention.forward import AttentionTile
from steelkit._backends.cuda.portable.attention.key_tiles import (
    EMPTY,
    LOOKAHEAD,
    PARTIAL,
    kinds_of,
    live_range,
    place_in_block_mask,
    reach_of_rows,
    read_kinds,
)
from steelkit._backends.cuda.portable.attention.kv_layout import sequence_of
from steelkit._backends.cuda.portable.attention.schedule import count_tiles, locate_tile
from steelkit._backends.cuda.sm90.attention.blocks import copy_block, places_of_keys, places_of_rows
from steelkit._backends.cuda.sm90.barriers import arrive, expect, keep, wait
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import (
    acquire,
    fill,
    keep_pipeline,
    set_word,
    slot_bytes,
    word_of,
)
from steelkit._backends.cuda.sm90.tile_scheduler import next_tile, post_work, read_work

CONSUMERS = gl.constexpr(2)
CONSUMER_ROWS = gl.constexpr(WARPGROUP_ROWS)
WORK_FIELDS = gl.constexpr(5)

_STEPS_OF_NOTICE = gl.constexpr(4)
_SEARCHED_AT_ONCE = gl.constexpr(32)


class Schedule(NamedTuple):
    order: Any
    counter: Any
    links: Any = ()  # forward, with a counter: for each tile, the one that its program drew next


class WorkTile(NamedTuple):
    steps: Any  # 0 if no tile is left
    last: Any  # the block of keys of the first step; steps go backwards from it
    first_row: Any
    head: Any  # the batch indices of q


class KeyBlockInfo(NamedTuple):
    block: Any
    is_partial: Any  # by the mask
    is_edge: Any  # partial, or cut by the diagonal range; else one branch skips all masking


@gluon.jit
def schedule_tiles(work, q, block_mask, schedule, TILE: AttentionTile):
    number, tiles = first_tile(work, schedule)
    iteration = 0
    while number < tiles:
        batch, head, row_tile = find_tile(work, schedule, number, TILE.rows, True)
        post_work(work.queue, iteration, work_fields(work, block_mask, batch, head, row_tile, TILE))
        for consumer in gl.static_range(CONSUMERS):
            row = row_tile * TILE.rows + consumer * CONSUMER_ROWS
            place = places_of_rows(q, work.layout, batch, head, row)[0]
            fill(work.q, iteration * CONSUMERS + consumer, q, place)
        wait(work.requests, 0, iteration & 1)
        number = draw_tile(number, schedule)
        iteration += 1
    post_work(work.queue, iteration, (0,))


@gluon.jit
def produce_keys(work, k, block_mask, TILE: AttentionTile):
    _produce(work, work.k, k, block_mask, TILE, not TILE.k_transposed, True)


@gluon.jit
def produce_values(work, v, block_mask, TILE: AttentionTile):
    _produce(work, work.v, v, block_mask, TILE, TILE.v_transposed, False)


@gluon.jit
def _produce(
    work,
    pipeline,
    descriptor,
    block_mask,
    TILE: AttentionTile,
    TRANSPOSED: gl.constexpr,
    LEADS: gl.constexpr,
):
    iteration = 0
    step = 0
    tile = read_tile(work, iteration, 0)
    while tile.steps > 0:
        block = tile.last + 1
        for done in range(tile.steps):
            if LEADS:
                block = next_block(work, block_mask, tile, block, done, step, TILE)
            else:
                block = previous_block(work, block_mask, tile, block, TILE).block
            first = tile.head + (block * TILE.keys,)
            places = places_of_keys(descriptor, work.layout, *first, TILE.keys, TRANSPOSED)
            slot = acquire(pipeline, step)
            expect(pipeline.full, slot, slot_bytes(pipeline.buffers[:1]))
            full = pipeline.full.memory.index(slot)
            copy_block(descriptor, places, full, pipeline.buffers[0].index(slot))
            step += 1
        iteration += 1
        tile = read_tile(work, iteration, 0)


@gluon.jit
def first_tile(work, schedule):
    """The program's, and the number of all tiles. Of listed sequences, it may get none."""
    return gl.program_id(0).to(schedule.order.tiles.dtype), count_tiles(work.layout, schedule.order)


@gluon.jit
def search_lanes():
    return gl.arange(0, _SEARCHED_AT_ONCE, one_to_a_thread(gl.num_warps()))


@gluon.jit
def find_tile(work, schedule, number, ROWS: gl.constexpr, LAST_FIRST: gl.constexpr):
    return locate_tile(work.layout, schedule.order, number, search_lanes(), ROWS, LAST_FIRST)


@gluon.jit
def draw_tile(number, schedule):
    following = next_tile(number, schedule.counter)
    if len(schedule.links) > 0:
        gl.store(schedule.links[0] + number, following)
    return following


@gluon.jit
def tile_drawn_after(number, schedule):
    if len(schedule.links) > 0:
        return gl.load(schedule.links[0] + number).to(number.dtype)
    else:
        return next_tile(number, schedule.counter)


@gluon.jit
def work_fields(work, block_mask, batch, head, row_tile, TILE: gl.constexpr):
    reach = reach_of_rows(work.layout, batch, row_tile, TILE.rows, TILE.keys)
    if block_mask is None:
        steps = reach.stop - reach.first
        stop = reach.stop
    else:
        place = place_in_block_mask(work.layout, batch, head, row_tile)
        kinds, reach = live_range(block_mask, place, reach)
        steps, stop = _count_live(block_mask, kinds, reach)
    # Rows that see no key take a step too, with a block that lies past the end.
    last = gl.where(steps > 0, stop - 1, gl.cdiv(sequence_of(work.layout, batch).keys, TILE.keys))
    return gl.maximum(steps, 1), last, row_tile * TILE.rows, batch, head


@gluon.jit
def next_block(work, block_mask, tile, block, done, step, TILE: gl.constexpr):
    """The number of the next block. Sends its KeyBlockInfo, and requests the next tile in time."""
    arrive(work.requests, 0, done == gl.maximum(tile.steps - _STEPS_OF_NOTICE, 0))
    info = previous_block(work, block_mask, tile, block, TILE)
    if block_mask is not None:
        acquire(work.k, step)
        set_word(work.k, step, 1, _packed(info.block, info.is_partial, info.is_edge))
    return info.block


@gluon.jit
def previous_block(work, block_mask, tile, block, TILE: gl.constexpr):
    """The KeyBlockInfo of the last block before this one that is not empty."""
    if block_mask is None:
        return KeyBlockInfo(block - 1, False, True)
    else:
        place = place_in_block_mask(work.layout, *tile.head, tile.first_row // TILE.rows)
        blocks = gl.cdiv(sequence_of_tile(work, tile).keys, TILE.keys)
        block, is_partial = _live_before(block_mask, kinds_of(block_mask, place), block, blocks)
        early, late = cuts_of_diagonals(work, tile, block * TILE.keys, TILE.rows, TILE.keys)
        return KeyBlockInfo(block, is_partial, is_partial | early | late)


@gluon.jit
def keep_barriers(work):
    keep_pipeline(work.q)
    keep_pipeline(work.k)
    keep_pipeline(work.v)
    keep_pipeline(work.queue)
    keep(work.requests)
    keep(work.turns)


@gluon.jit
def take_turn(work, turn, CONSUMER: gl.constexpr):
    """Turns count from 1. The first consumer has the first."""
    wait(work.turns, CONSUMER, (turn + CONSUMER) & 1)


@gluon.jit
def pass_turn(work, CONSUMER: gl.constexpr):
    arrive(work.turns, 1 - CONSUMER)


@gluon.jit
def read_tile(work, iteration, CONSUMER: gl.constexpr):
    """The next WorkTile, with the consumer's own first row."""
    return work_tile(work, read_work(work.queue, iteration), CONSUMER)


@gluon.jit
def work_tile(work, fields, consumer):
    wide = [field.to(work.layout.max_rows.dtype) for field in fields]
    return WorkTile(wide[0], wide[1], wide[2] + consumer * CONSUMER_ROWS, wide[3:])


@gluon.jit
def sequence_of_tile(work, tile):
    return sequence_of(work.layout, tile.head[0])


@gluon.jit
def read_info(work, tile, done, step):
    """Call this before the step's keys are released."""
    if len(work.k.buffers) > 1:
        word = word_of(work.k, step, 1)
        return KeyBlockInfo((word >> 2).to(tile.last.dtype), (word & 2) != 0, (word & 1) != 0)
    else:
        return KeyBlockInfo(tile.last - done, False, True)


@gluon.jit
def cuts_of_diagonals(work, tile, first_key, ROWS: gl.constexpr, KEYS: gl.constexpr):
    """Whether some row does not see the block's first key, and whether some does not its last."""
    sequence = sequence_of_tile(work, tile)
    lowest, highest = sequence.diagonals
    stop = gl.minimum(tile.first_row + highest + 1, sequence.keys)
    return first_key < tile.first_row + ROWS - 1 + lowest, first_key + KEYS > stop


@gluon.jit
def _packed(block, is_partial, is_edge):
    return 4 * block + 2 * is_partial.to(gl.int32) + is_edge.to(gl.int32)


@gluon.jit
def _count_live(block_mask, kinds, reach):
    """How many blocks are not empty, and where the last of those ends."""
    counts = gl.zeros([LOOKAHEAD], reach.stop.dtype, one_to_a_thread(gl.num_warps()))
    stops = gl.zeros_like(counts)
    for first in range(reach.first, reach.stop, LOOKAHEAD):
        block = first + gl.arange(0, LOOKAHEAD, counts.type.layout)
        is_live = read_kinds(block_mask, kinds, block, block < reach.stop) != EMPTY
        counts += is_live.to(gl.int32)
        stops = gl.where(is_live, block + 1, stops)
    return gl.sum(counts, 0), gl.max(stops, 0)


@gluon.jit
def _live_before(block_mask, kinds, stop, blocks):
    """The last block before `stop` that is not empty, and whether it is partial."""
    found = gl.where(stop > blocks, 2 * blocks, -1)  # the block past the end counts as full
    while found < 0:
        stop -= LOOKAHEAD
        block = stop + gl.arange(0, LOOKAHEAD, one_to_a_thread(gl.num_warps()))
        kind = read_kinds(block_mask, kinds, block, block >= 0)
        found = gl.max(gl.where(kind == EMPTY, -1, 2 * block + (kind == PARTIAL).to(gl.int32)), 0)
    return found >> 1, (found & 1) != 0
