"""The scout and the feeder of attention's backward pass, which work as in `feed`.

The scout loads a tile's own rows, and the feeder the swept blocks. Whichever of them has the
queries' side also puts their Statistics in the last two buffers of the ring that holds `d_out`.
Heads that add to the same rows get a ticket each, one after another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._cuda.hopper.attention.feed import (
    ONE_WARP,
    TEAM_ROWS,
    TEAMS,
    next_block,
    post_tile,
    read_tile,
)
from steelkit._cuda.hopper.barriers import assembly, wait
from steelkit._cuda.hopper.rings import claim, claim_for_loads, place_of, slot_of, tma_load
from steelkit._cuda.hopper.tickets import next_tile, post_ticket
from steelkit._cuda.kernels.attention.score_gradients import (
    GradientTile,
    Statistics,
    load_statistics,
)
from steelkit._cuda.kernels.matrices import banded
from steelkit._cuda.kernels.operands import Positions, digits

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
            post_tile(work, survey, lap, batch, head, row_tile, TILE)
            for team in gl.static_range(TEAMS):
                row = row_tile * TILE.rows + team * TEAM_ROWS
                lines = ()
                if not TILE.mirrored:
                    lines = _lines(statistics, (batch, head), row, lengths.rows, TEAM_ROWS)
                _fill(work.q, lap * TEAMS + team, own, (batch, head // sharing.own), row, lines)
            wait(work.requests, 0, lap & 1)
            lap += 1
        number = next_tile(number, schedule.counter)
    post_ticket(work.tickets, lap, (0,))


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
                lines = _lines(statistics, tile.head, row, work.lengths.keys, TILE.keys)
            _fill(work.k, step, swept[:1], head, row, ())
            _fill(work.v, step, swept[1:], head, row, lines)
            step += 1
        lap += 1
        tile = read_tile(work, lap, 0)


@gluon.jit
def allocate_statistics(COUNT: gl.constexpr, QUERIES: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    origin = gl.allocate_shared_memory(gl.float32, [COUNT, QUERIES], LAYOUT)
    return origin, gl.allocate_shared_memory(gl.float32, [COUNT, QUERIES], LAYOUT)


@gluon.jit
def statistics_of(ring, step, LAYOUT: gl.constexpr, AXIS: gl.constexpr):
    """Along one axis of a block of scores."""
    FIRST: gl.constexpr = len(ring.buffers) - 2
    LINE: gl.constexpr = gl.SliceLayout(1 - AXIS, LAYOUT)
    origin = ring.buffers[FIRST].index(slot_of(ring, step)).load(LINE)
    baseline = ring.buffers[FIRST + 1].index(slot_of(ring, step)).load(LINE)
    return Statistics(gl.expand_dims(origin, 1 - AXIS), gl.expand_dims(baseline, 1 - AXIS))


@gluon.jit
def _lines(statistics, head, first, queries, COUNT: gl.constexpr):
    """TMA cannot bring these, since their rows may have any alignment."""
    query = first + gl.arange(0, COUNT, ONE_WARP)
    return load_statistics(statistics, Positions(head + (query,), query < queries))


@gluon.jit
def _fill(ring, step, descriptors, head, row, lines):
    if len(lines) > 0:
        slot = claim(ring, step)
        for line in gl.static_range(len(lines)):
            ring.buffers[len(descriptors) + line].index(slot).store(lines[line])
        assembly(_WARP_MEETS, ())  # one thread arrives for all
    slot, full = claim_for_loads(ring, step, descriptors)
    for block in gl.static_range(len(descriptors)):
        place = place_of(descriptors[block], head, row, 0, False)
        tma_load(descriptors[block], place, full, ring.buffers[block].index(slot))
