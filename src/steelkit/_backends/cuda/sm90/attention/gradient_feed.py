"""The scout and the feeder of attention's backward pass, which work as in `feed`.

The scout loads a tile's own rows, and the feeder the swept blocks. Whichever of them has the
queries' side also puts their Statistics in the last three buffers of the ring that holds `d_out`.
Heads that add to the same rows get a ticket each, one after another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    Statistics,
    load_statistics,
)
from steelkit._backends.cuda.portable.matrices import banded
from steelkit._backends.cuda.portable.operands import Positions, digits
from steelkit._backends.cuda.sm90.attention.feed import (
    TEAM_ROWS,
    TEAMS,
    next_block,
    read_tile,
    ticket_fields,
)
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp
from steelkit._backends.cuda.sm90.barriers import assembly, wait
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import (
    acquire,
    acquire_for_loads,
    place_of,
    slot_of,
    tma_load,
)
from steelkit._backends.cuda.sm90.tile_scheduler import next_tile, post_work

# An origin of this size is rounded by 2^-15, which no half shows. Rows with no greater peak need
# no shift, whose values for a block of queries would not fit in the registers beside the others.
LARGEST_FOLDED = gl.constexpr(2.0**9)

_STATISTICS = gl.constexpr(len(Statistics._fields))
_WARP_MEETS = gl.constexpr("bar.warp.sync -1;")


@gluon.jit
def scout(work, own, statistics, survey, schedule, TILE: GradientTile):
    lengths, sharing = work.lengths, work.sharing
    row_tiles = gl.cdiv(lengths.rows, TILE.rows)
    number = gl.program_id(0).to(row_tiles.dtype)
    lap = 0
    while number < schedule.tiles:
        stack, row_tile = banded(number, schedule.stacks, row_tiles, schedule.stacks_together)
        if not TILE.mirrored:  # under a causal band, these take longest
            row_tile = row_tiles - 1 - row_tile
        for member in range(sharing.summed):
            batch, head = digits(stack * sharing.summed + member, (lengths.stacks,))
            post_work(work.tickets, lap, ticket_fields(work, survey, batch, head, row_tile, TILE))
            for team in gl.static_range(TEAMS):
                row = row_tile * TILE.rows + team * TEAM_ROWS
                lines = ()
                if not TILE.mirrored:
                    lines = _lines(work, statistics, (batch, head), row, lengths.rows, TEAM_ROWS)
                _fill(work.q, lap * TEAMS + team, own, (batch, head // sharing.own), row, lines)
            wait(work.requests, 0, lap & 1)
            lap += 1
        number = next_tile(number, schedule.counter)
    post_work(work.tickets, lap, (0,))


@gluon.jit
def feed(work, swept, statistics, survey, TILE: GradientTile):
    lap = 0
    step = 0
    tile = read_tile(work, lap, 0)
    while tile.steps > 0:
        head = (tile.head[0], tile.head[1] // work.lengths.stacks_per_key_head)
        block = tile.last + 1
        for done in range(tile.steps):
            block = next_block(work, survey, tile, block, done, step, TILE)
            row = block * TILE.keys
            lines = ()
            if TILE.mirrored:
                lines = _lines(work, statistics, tile.head, row, work.lengths.keys, TILE.keys)
            _fill(work.k, step, swept[:1], head, row, ())
            _fill(work.v, step, swept[1:], head, row, lines)
            step += 1
        lap += 1
        tile = read_tile(work, lap, 0)


@gluon.jit
def allocate_statistics(COUNT: gl.constexpr, QUERIES: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = ()
    for _ in gl.static_range(_STATISTICS):
        buffers = buffers + (gl.allocate_shared_memory(gl.float32, [COUNT, QUERIES], LAYOUT),)
    return buffers


@gluon.jit
def statistics_of(ring, step, LAYOUT: gl.constexpr, AXIS: gl.constexpr):
    """Along one axis of a block of scores. Those that are not used are not loaded."""
    LINE: gl.constexpr = gl.SliceLayout(1 - AXIS, LAYOUT)
    buffers = ring.buffers[len(ring.buffers) - _STATISTICS :]
    lines = [buffer.index(slot_of(ring, step)).load(LINE) for buffer in buffers]
    return Statistics(*[gl.expand_dims(line, 1 - AXIS) for line in lines])


@gluon.jit
def has_shifts(ring, step):
    """Whether any of a block's 64 queries has one."""
    IN_EACH_WARP: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    shifts = ring.buffers[len(ring.buffers) - _STATISTICS].index(slot_of(ring, step))
    return any_in_warp((shifts.load(IN_EACH_WARP) != 0).to(gl.int32))


@gluon.jit
def _lines(work, statistics, head, first, queries, COUNT: gl.constexpr):
    """TMA cannot bring these, since their rows may have any alignment."""
    query = first + gl.arange(0, COUNT, one_to_a_thread(1))
    return load_statistics(
        statistics, Positions(head + (query,), query < queries), work.unit, LARGEST_FOLDED
    )


@gluon.jit
def _fill(ring, step, descriptors, head, row, lines):
    if len(lines) > 0:
        slot = acquire(ring, step)
        for line in gl.static_range(len(lines)):
            ring.buffers[len(descriptors) + line].index(slot).store(lines[line])
        assembly(_WARP_MEETS, ())  # one thread arrives for all
    slot, full = acquire_for_loads(ring, step, descriptors)
    for block in gl.static_range(len(descriptors)):
        place = place_of(descriptors[block], head, row, 0, False)
        tma_load(descriptors[block], place, full, ring.buffers[block].index(slot))
