"""Attention for halves, under a band. Two teams take 64 rows of a tile each, and share its keys.

A *step* starts two products: the scores of one block of keys, and the weights of the block before
times its values. The teams take turns, so that one weighs its scores while the other's products
run. Steps go on from tile to tile, so results are stored during the next tile's first step.

Bound by the tensor cores, or for shallow heads by the exponentials.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._cuda.hopper.barriers import arrive, keep, make_barriers, wait
from steelkit._cuda.hopper.rings import (
    allocate_blocks,
    block_of,
    fill,
    keep_ring,
    make_ring,
    place_of,
    release,
    wait_for,
)
from steelkit._cuda.hopper.softmax import Units, begin, finish, take_in
from steelkit._cuda.hopper.stores import (
    TEAM_WARPS,
    Corner,
    accumulator_layout,
    finish_stores,
    make_exit,
    store_tile,
)
from steelkit._cuda.hopper.tickets import make_tickets, next_tile, post_ticket, read_ticket
from steelkit._cuda.kernels.attention import AttentionTile, key_tiles
from steelkit._cuda.kernels.matrices import banded
from steelkit._cuda.kernels.operands import Positions, digits
from steelkit._cuda.kernels.overlap import follow_earlier_kernels

_TEAMS = gl.constexpr(2)
_TEAM_ROWS = gl.constexpr(64)
_LANE_BITS = gl.constexpr(0b110)
_NO_TILE = gl.constexpr(-1)


class Crew(NamedTuple):
    query_stages: int
    key_stages: int  # and as many of values
    staged: int  # slices of the result that each team can have on their way out


class Schedule(NamedTuple):
    heads: Any  # of all batches
    together: Any  # heads whose keys stay in L2 while their tiles are taken
    tiles: Any
    counter: Any


class _Work(NamedTuple):
    """What the feeder and the teams share."""

    q: Any  # three rings; the steps of this one go round the teams
    k: Any
    v: Any
    tickets: Any
    turns: Any
    extras: Any
    lengths: Any
    band: Any
    units: Any


class _Ticket(NamedTuple):
    last: Any  # block of keys, where the steps begin; or _NO_TILE
    first: Any
    first_row: Any
    head: Any  # the batch indices of q


@gluon.jit
def hopper_attention(
    q, k, v, out, extras, schedule, lengths, band, units, TILE: AttentionTile, CREW: Crew
):
    work = _Work(
        make_ring((allocate_blocks(q, CREW.query_stages * _TEAMS),), TEAM_WARPS),
        make_ring((allocate_blocks(k, CREW.key_stages),), _TEAMS * TEAM_WARPS),
        make_ring((allocate_blocks(v, CREW.key_stages),), _TEAMS * TEAM_WARPS),
        make_tickets(5, _TEAMS * TEAM_WARPS),
        make_barriers(_TEAMS, TEAM_WARPS),
        extras,
        lengths,
        band,
        Units(*[unit.to(gl.float32) for unit in units]),
    )
    first = make_exit(out, CREW.staged, out.block_shape[3])
    second = make_exit(out, CREW.staged, out.block_shape[3])
    follow_earlier_kernels()
    gl.warp_specialize(
        [
            (_attend, (work, first, TILE, gl.constexpr(0))),
            (_attend, (work, second, TILE, gl.constexpr(1))),
            (_feed, (work, q, k, v, schedule, TILE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
    keep_ring(work.q)
    keep_ring(work.k)
    keep_ring(work.v)
    keep_ring(work.tickets)
    keep(work.turns)


@gluon.jit
def _feed(work, q, k, v, schedule, TILE: AttentionTile):
    """Keys go a step ahead of their values, in the order in which the teams ask for them."""
    lengths = work.lengths
    row_tiles = gl.cdiv(lengths.rows, TILE.rows)
    number = gl.program_id(0).to(row_tiles.dtype)
    lap = 0
    step = 0
    v_place = place_of(v, (0, 0), 0, 0, TILE.v_transposed)
    while number < schedule.tiles:
        # The last rows go first: under a causal band they have the most keys.
        flat_head, tiles_from_end = banded(number, schedule.heads, row_tiles, schedule.together)
        batch, head = digits(flat_head, (lengths.stacks,))
        key_head = (batch, head // lengths.stacks_per_key_head)
        row_tile = row_tiles - 1 - tiles_from_end
        first, _, _, stop = key_tiles(row_tile, 0, 1, lengths, work.band, TILE)
        last = gl.maximum(stop - 1, first)  # rows that see no key take a step too
        post_ticket(work.tickets, lap, (last, first, row_tile * TILE.rows, batch, head))

        for done in range(last - first + 1):
            first_key = (last - done) * TILE.keys
            fill(work.k, step, k, place_of(k, key_head, 0, first_key, TILE.k_transposed))
            if step > 0:
                fill(work.v, step - 1, v, v_place)
            if done == 0:
                for team in gl.static_range(_TEAMS):
                    row = row_tile * TILE.rows + team * _TEAM_ROWS
                    q_place = place_of(q, (batch, head), row, 0, False)
                    fill(work.q, lap * _TEAMS + team, q, q_place)
            v_place = place_of(v, key_head, first_key, 0, TILE.v_transposed)
            step += 1
        number = next_tile(number, schedule.counter)
        lap += 1
    post_ticket(work.tickets, lap, (_NO_TILE,))
    fill(work.v, step - 1, v, v_place)


@gluon.jit
def _attend(work, out, TILE: AttentionTile, TEAM: gl.constexpr):
    lap = 0
    tile = _read(work, lap, TEAM)
    wait_for(work.q, TEAM)
    rows = _first_block(work, _start_scores(work, TEAM, 0, True, TILE), tile, 0, TILE)
    step = 1
    while tile.last != _NO_TILE:
        own = lap * _TEAMS + TEAM
        for done in range(1, tile.last - tile.first + 1):
            _take_turn(work, step, TEAM)
            pending_scores = _start_scores(work, own, step, True, TILE)
            pending_sums = _start_sums(work, rows, step - 1, TILE)
            _pass_turn(work, TEAM)
            scores = hopper.warpgroup_mma_wait(1, (pending_scores,))
            release(work.k, step)
            scores = _hide_unseen(work, scores, tile, tile.last - done)
            sums, _, scores = hopper.warpgroup_mma_wait(0, (pending_sums, rows.weights, scores))
            release(work.v, step - 1)
            rows = take_in(rows, sums, scores, work.units)
            step += 1
        release(work.q, own)

        _take_turn(work, step, TEAM)
        pending_sums = _start_sums(work, rows, step - 1, TILE)
        lap += 1
        following = _read(work, lap, TEAM)
        # After the last tile, the scores are of whatever shared memory holds, and are dropped.
        goes_on = following.last != _NO_TILE
        wait_for(work.q, own + _TEAMS, goes_on)
        pending_scores = _start_scores(work, own + _TEAMS, step, goes_on, TILE)
        _pass_turn(work, TEAM)
        sums = hopper.warpgroup_mma_wait(1, (pending_sums, rows.weights))[0]
        release(work.v, step - 1)
        _store(work, out, tile, rows, sums)
        tile = following
        rows = _first_block(work, pending_scores, tile, step, TILE)
        step += 1
    finish_stores()


@gluon.jit
def _read(work, lap, TEAM: gl.constexpr):
    """A tile's ticket, with the team's own first row."""
    fields = [field.to(work.lengths.rows.dtype) for field in read_ticket(work.tickets, lap)]
    return _Ticket(fields[0], fields[1], fields[2] + TEAM * _TEAM_ROWS, fields[3:])


@gluon.jit
def _take_turn(work, step, TEAM: gl.constexpr):
    wait(work.turns, TEAM, (step + TEAM) & 1)


@gluon.jit
def _pass_turn(work, TEAM: gl.constexpr):
    arrive(work.turns, 1 - TEAM)


@gluon.jit
def _start_scores(work, query_step, step, exists, TILE: AttentionTile):
    unused = gl.zeros((_TEAM_ROWS, TILE.keys), gl.float32, accumulator_layout(TILE.keys))
    wait_for(work.k, step, exists)
    queries = block_of(work.q, query_step, 0, False)
    keys = block_of(work.k, step, 0, TILE.k_transposed)
    return hopper.warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_sums(work, rows, step, TILE: AttentionTile):
    wait_for(work.v, step)
    values = block_of(work.v, step, 0, TILE.v_transposed)
    return hopper.warpgroup_mma(rows.weights, values, rows.sums, is_async=True)


@gluon.jit
def _first_block(work, pending_scores, tile, step, TILE: AttentionTile):
    scores = hopper.warpgroup_mma_wait(0, (pending_scores,))
    release(work.k, step, tile.last != _NO_TILE)
    scores = _hide_unseen(work, scores, tile, tile.last)
    return begin(scores, work.units, TILE.value_depth, work.v.buffers[0].dtype)


@gluon.jit
def _hide_unseen(work, scores, tile, block):
    """-inf where a key is unseen, by selection and not addition, which would keep a NaN."""
    KEYS: gl.constexpr = scores.shape[1]
    lowest, highest = work.band
    first_key = block * KEYS
    key = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
    # Only these bits of a column differ between threads. Without them it is a constant.
    own_first = first_key + (key & _LANE_BITS)
    key &= ~_LANE_BITS
    query = _query_numbers(tile, KEYS)[:, None]
    if first_key + KEYS > gl.minimum(tile.first_row + highest + 1, work.lengths.keys):
        last = gl.minimum(query + highest, work.lengths.keys - 1)
        scores = gl.where(key <= last - own_first, scores, float("-inf"))
    if first_key < tile.first_row + _TEAM_ROWS - 1 + lowest:
        scores = gl.where(key >= query + lowest - own_first, scores, float("-inf"))
    return scores


@gluon.jit
def _query_numbers(tile, KEYS: gl.constexpr):
    return tile.first_row + gl.arange(0, _TEAM_ROWS, gl.SliceLayout(1, accumulator_layout(KEYS)))


@gluon.jit
def _store(work, out, tile, rows, sums):
    query = _query_numbers(tile, rows.weights.shape[1])
    positions = Positions(tile.head + (query,), query < work.lengths.rows)
    result = finish(rows, sums, positions, work.extras, work.units)
    store_tile(result.to(out.staging.dtype), out, Corner(tile.head, tile.first_row, 0))
