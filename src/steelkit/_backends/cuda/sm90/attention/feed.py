"""What keeps attention's teams supplied: a *scout* and a feeder, of one warp each.

The scout picks a tile and loads its queries, which takes several trips to memory; the feeder loads
the keys and values. It asks for the next tile only a few steps before that is needed, or a program
would draw work that an idle one could have had.

Under a mask the feeder passes over dead blocks of keys, and sends a *note* with each of the others:
one word, in the second buffer of the ring of keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS
from steelkit._backends.cuda.portable.attention.forward import AttentionTile
from steelkit._backends.cuda.portable.attention.key_tiles import (
    DEAD,
    LOOKAHEAD,
    MIXED,
    consult,
    kinds_of,
    reach_of_band,
)
from steelkit._backends.cuda.portable.matrices import banded
from steelkit._backends.cuda.portable.operands import digits
from steelkit._backends.cuda.sm90.barriers import arrive, keep, wait
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import (
    acquire,
    fill,
    keep_pipeline,
    place_of,
    set_word,
    word_of,
)
from steelkit._backends.cuda.sm90.tile_scheduler import next_tile, post_work, read_work

TEAMS = gl.constexpr(2)
TEAM_ROWS = gl.constexpr(WARPGROUP_ROWS)
TICKET_FIELDS = gl.constexpr(5)

_STEPS_OF_NOTICE = gl.constexpr(4)


class Schedule(NamedTuple):
    stacks: Any  # of all batches
    stacks_together: Any  # whose keys stay in L2 while their tiles are taken
    tiles: Any
    counter: Any
    links: Any = ()  # forward, with a counter: for each tile, the one that its program drew next


class Ticket(NamedTuple):
    steps: Any  # 0 if no tile is left
    last: Any  # block of keys, where the steps begin
    first_row: Any
    head: Any  # the batch indices of q


class Note(NamedTuple):
    block: Any
    is_mixed: Any  # by the mask
    is_edge: Any  # else neither mixed nor cut by the band, and one branch skips all masking


@gluon.jit
def scout(work, q, survey, schedule, TILE: AttentionTile):
    number = gl.program_id(0).to(schedule.tiles.dtype)
    lap = 0
    while number < schedule.tiles:
        batch, head, row_tile = locate_tile(work, schedule, number, TILE)
        post_work(work.tickets, lap, ticket_fields(work, survey, batch, head, row_tile, TILE))
        for team in gl.static_range(TEAMS):
            place = place_of(q, (batch, head), row_tile * TILE.rows + team * TEAM_ROWS, 0, False)
            fill(work.q, lap * TEAMS + team, q, place)
        wait(work.requests, 0, lap & 1)
        number = draw_tile(number, schedule)
        lap += 1
    post_work(work.tickets, lap, (0,))


@gluon.jit
def feed(work, k, v, survey, TILE: AttentionTile):
    """Keys go a step ahead of their values, in the order in which the teams ask for them."""
    lap = 0
    step = 0
    v_place = place_of(v, (0, 0), 0, 0, TILE.v_transposed)
    tile = read_tile(work, lap, 0)
    while tile.steps > 0:
        key_head = (tile.head[0], tile.head[1] // work.lengths.stacks_per_key_head)
        block = tile.last + 1
        for done in range(tile.steps):
            block = next_block(work, survey, tile, block, done, step, TILE)
            fill(work.k, step, k, place_of(k, key_head, 0, block * TILE.keys, TILE.k_transposed))
            if step > 0:
                fill(work.v, step - 1, v, v_place)
            v_place = place_of(v, key_head, block * TILE.keys, 0, TILE.v_transposed)
            step += 1
        lap += 1
        tile = read_tile(work, lap, 0)
    fill(work.v, step - 1, v, v_place)


@gluon.jit
def locate_tile(work, schedule, number, TILE: AttentionTile):
    """Its batch, head and row tile. The last rows go first: a causal band gives them most."""
    row_tiles = gl.cdiv(work.lengths.rows, TILE.rows)
    flat_head, from_end = banded(number, schedule.stacks, row_tiles, schedule.stacks_together)
    batch, head = digits(flat_head, (work.lengths.stacks,))
    return batch, head, row_tiles - 1 - from_end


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
def ticket_fields(work, survey, batch, head, row_tile, TILE: gl.constexpr):
    lengths = work.lengths
    reach = reach_of_band(row_tile, lengths, work.rules.band, TILE.rows, TILE.keys)
    if survey is None:
        steps = reach.stop - reach.first
        stop = reach.stop
    else:
        kinds, reach = consult(survey, (batch, head, row_tile), reach)
        steps, stop = _count_live(kinds, reach)
    # Rows that see no key take a step too, with a block that lies past the end.
    last = gl.where(steps > 0, stop - 1, gl.cdiv(lengths.keys, TILE.keys))
    return gl.maximum(steps, 1), last, row_tile * TILE.rows, batch, head


@gluon.jit
def next_block(work, survey, tile, block, done, step, TILE: gl.constexpr):
    """The live block before this one. Sends its note, and in good time asks for another tile."""
    arrive(work.requests, 0, done == gl.maximum(tile.steps - _STEPS_OF_NOTICE, 0))
    note = note_before(work, survey, tile, block, TILE)
    if survey is not None:
        acquire(work.k, step)
        set_word(work.k, step, 1, _packed(note.block, note.is_mixed, note.is_edge))
    return note.block


@gluon.jit
def note_before(work, survey, tile, block, TILE: gl.constexpr):
    """That of the live block before this one."""
    if survey is None:
        return Note(block - 1, False, True)
    else:
        kinds = kinds_of(survey, tile.head + (tile.first_row // TILE.rows,))
        block, is_mixed = _live_before(kinds, block, gl.cdiv(work.lengths.keys, TILE.keys))
        early, late = cuts_of_band(work, tile, block * TILE.keys, TILE.rows, TILE.keys)
        return Note(block, is_mixed, is_mixed | early | late)


@gluon.jit
def keep_barriers(work):
    keep_pipeline(work.q)
    keep_pipeline(work.k)
    keep_pipeline(work.v)
    keep_pipeline(work.tickets)
    keep(work.requests)
    keep(work.turns)


@gluon.jit
def take_turn(work, turn, TEAM: gl.constexpr):
    """Turns count from 1. The first team has the first."""
    wait(work.turns, TEAM, (turn + TEAM) & 1)


@gluon.jit
def pass_turn(work, TEAM: gl.constexpr):
    arrive(work.turns, 1 - TEAM)


@gluon.jit
def read_tile(work, lap, TEAM: gl.constexpr):
    """A tile's ticket, with the team's own first row."""
    return ticket_of(work, read_work(work.tickets, lap), TEAM)


@gluon.jit
def ticket_of(work, fields, team):
    wide = [field.to(work.lengths.rows.dtype) for field in fields]
    return Ticket(wide[0], wide[1], wide[2] + team * TEAM_ROWS, wide[3:])


@gluon.jit
def read_note(work, tile, done, step):
    """Before the step's keys are released. After the last tile no block is mixed."""
    if len(work.k.buffers) > 1:
        word = gl.where(tile.steps > 0, word_of(work.k, step, 1), 0)
        return Note((word >> 2).to(tile.last.dtype), (word & 2) != 0, (word & 1) != 0)
    else:
        return Note(tile.last - done, False, True)


@gluon.jit
def cuts_of_band(work, tile, first_key, ROWS: gl.constexpr, KEYS: gl.constexpr):
    """Whether some row does not see the block's first key, and whether some does not its last."""
    lowest, highest = work.rules.band
    stop = gl.minimum(tile.first_row + highest + 1, work.lengths.keys)
    return first_key < tile.first_row + ROWS - 1 + lowest, first_key + KEYS > stop


@gluon.jit
def _packed(block, is_mixed, is_edge):
    return 4 * block + 2 * is_mixed.to(gl.int32) + is_edge.to(gl.int32)


@gluon.jit
def _count_live(kinds, reach):
    """How many blocks are not dead, and where the last of those ends."""
    counts = gl.zeros([LOOKAHEAD], reach.stop.dtype, one_to_a_thread(gl.num_warps()))
    stops = gl.zeros_like(counts)
    for first in range(reach.first, reach.stop, LOOKAHEAD):
        block = first + gl.arange(0, LOOKAHEAD, counts.type.layout)
        is_live = gl.load(kinds + block, block < reach.stop, other=DEAD) != DEAD
        counts += is_live.to(gl.int32)
        stops = gl.where(is_live, block + 1, stops)
    return gl.sum(counts, 0), gl.max(stops, 0)


@gluon.jit
def _live_before(kinds, stop, blocks):
    """The last block before `stop` that is not dead, and whether it is mixed."""
    found = gl.where(stop > blocks, 2 * blocks, -1)  # one past the end counts as clear
    while found < 0:
        stop -= LOOKAHEAD
        block = stop + gl.arange(0, LOOKAHEAD, one_to_a_thread(gl.num_warps()))
        kind = gl.load(kinds + block, block >= 0, other=DEAD)
        found = gl.max(gl.where(kind == DEAD, -1, 2 * block + (kind == MIXED).to(gl.int32)), 0)
    return found >> 1, (found & 1) != 0
