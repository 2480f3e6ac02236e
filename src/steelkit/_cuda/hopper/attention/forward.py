"""out = softmax(mask(score_mod(scale * q @ k.T))) @ v for halves, and its lse.

Two teams take 64 rows of a tile each, and share its keys. A *step* starts two products: the scores
of one block of keys, and the weights of the block before times its values. The teams take turns, so
that one weighs its scores while the other's products run. Steps go on from tile to tile, so results
are stored during the next tile's first step.

Bound by the tensor cores, or for shallow heads by the exponentials.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._cuda.hopper.attention.feed import (
    TEAM_ROWS,
    TEAMS,
    TICKET_FIELDS,
    feed,
    keep_barriers,
    pass_turn,
    read_tile,
    scout,
    take_turn,
)
from steelkit._cuda.hopper.attention.scores import Parts, apply_rules, prepare_keys, query_numbers
from steelkit._cuda.hopper.attention.softmax import Units, begin, finish, take_in
from steelkit._cuda.hopper.barriers import make_barriers
from steelkit._cuda.hopper.crews import FEEDER_REGISTERS, TEAM_WARPS, AttentionCrew, team_registers
from steelkit._cuda.hopper.layouts import Corner, accumulator_layout
from steelkit._cuda.hopper.rings import (
    allocate_blocks,
    allocate_words,
    block_of,
    make_ring,
    release,
    wait_for,
)
from steelkit._cuda.hopper.stores import finish_stores, make_exit, store_tile
from steelkit._cuda.hopper.tickets import make_tickets
from steelkit._cuda.kernels.attention.forward import AttentionTile
from steelkit._cuda.kernels.attention.scores import ScoreFunctions
from steelkit._cuda.kernels.operands import Positions
from steelkit._cuda.kernels.overlap import follow_earlier_kernels


class _Work(NamedTuple):
    """What the scout, the feeder and the teams share."""

    q: Any  # three rings; the steps of this one go round the teams
    k: Any
    v: Any
    tickets: Any
    requests: Any  # for a ticket
    turns: Any
    extras: Any
    lengths: Any
    rules: Any
    units: Any


@gluon.jit
def hopper_attention(
    q,
    k,
    v,
    survey,
    out,
    extras,
    schedule,
    lengths,
    rules,
    units,
    TILE: AttentionTile,
    CREW: AttentionCrew,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    notes = () if survey is None else (allocate_words(CREW.key_stages),)
    work = _Work(
        make_ring((allocate_blocks(q, CREW.query_stages * TEAMS),), TEAM_WARPS),
        make_ring((allocate_blocks(k, CREW.key_stages),) + notes, TEAMS * TEAM_WARPS),
        make_ring((allocate_blocks(v, CREW.key_stages),), TEAMS * TEAM_WARPS),
        make_tickets(TICKET_FIELDS, TEAMS * TEAM_WARPS + 1),
        make_barriers(1, 1),
        make_barriers(TEAMS, TEAM_WARPS),
        extras,
        lengths,
        rules,
        Units(*[unit.to(gl.float32) for unit in units]),
    )
    first = make_exit(out, CREW.staged, out.block_shape[3])
    second = make_exit(out, CREW.staged, out.block_shape[3])
    follow_earlier_kernels()
    gl.warp_specialize(
        [
            (_attend, (work, first, TILE, FUNCTIONS, PARTS, gl.constexpr(0))),
            (_attend, (work, second, TILE, FUNCTIONS, PARTS, gl.constexpr(1))),
            (feed, (work, k, v, survey, TILE)),
            (scout, (work, q, survey, schedule, TILE)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[team_registers(), FEEDER_REGISTERS, FEEDER_REGISTERS],
    )
    keep_barriers(work)


@gluon.jit
def _attend(
    work,
    out,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
    TEAM: gl.constexpr,
):
    lap = 0
    tile = read_tile(work, lap, TEAM)
    wait_for(work.q, TEAM)
    rows = _first_block(
        work, _start_scores(work, TEAM, 0, True, TILE), tile, 0, TILE, FUNCTIONS, PARTS
    )
    step = 1
    while tile.steps > 0:
        own = lap * TEAMS + TEAM
        for done in range(1, tile.steps):
            take_turn(work, step, TEAM)
            pending_scores = _start_scores(work, own, step, True, TILE)
            pending_sums = _start_sums(work, rows, step - 1, TILE)
            pass_turn(work, TEAM)
            keys = prepare_keys(work, tile, done, step, TILE.keys, PARTS)
            scores = hopper.warpgroup_mma_wait(1, (pending_scores,))
            release(work.k, step)
            scores = apply_rules(work, scores, tile, keys, FUNCTIONS)
            sums, _, scores = hopper.warpgroup_mma_wait(0, (pending_sums, rows.weights, scores))
            release(work.v, step - 1)
            rows = take_in(rows, sums, scores, work.units)
            step += 1
        release(work.q, own)

        take_turn(work, step, TEAM)
        pending_sums = _start_sums(work, rows, step - 1, TILE)
        lap += 1
        following = read_tile(work, lap, TEAM)
        # After the last tile, the scores are of whatever shared memory holds, and are dropped.
        goes_on = following.steps > 0
        wait_for(work.q, own + TEAMS, goes_on)
        pending_scores = _start_scores(work, own + TEAMS, step, goes_on, TILE)
        pass_turn(work, TEAM)
        sums = hopper.warpgroup_mma_wait(1, (pending_sums, rows.weights))[0]
        release(work.v, step - 1)
        _store(work, out, tile, rows, sums)
        tile = following
        rows = _first_block(work, pending_scores, tile, step, TILE, FUNCTIONS, PARTS)
        step += 1
    finish_stores()


@gluon.jit
def _start_scores(work, query_step, step, exists, TILE: AttentionTile):
    unused = gl.zeros((TEAM_ROWS, TILE.keys), gl.float32, accumulator_layout(TILE.keys))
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
def _first_block(
    work,
    pending_scores,
    tile,
    step,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    keys = prepare_keys(work, tile, 0, step, TILE.keys, PARTS)
    scores = hopper.warpgroup_mma_wait(0, (pending_scores,))
    release(work.k, step, tile.steps > 0)
    scores = apply_rules(work, scores, tile, keys, FUNCTIONS)
    return begin(scores, work.units, TILE.value_depth, work.v.buffers[0].dtype)


@gluon.jit
def _store(work, out, tile, rows, sums):
    query = query_numbers(tile, rows.weights.shape[1])
    positions = Positions(tile.head + (query,), query < work.lengths.rows)
    result = finish(rows, sums, positions, work.extras, work.units)
    store_tile(result.to(out.staging.dtype), out, Corner(tile.head, tile.first_row, 0))
