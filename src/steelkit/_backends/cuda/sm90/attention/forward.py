"""out = softmax(mask(score_mod(scale * q @ k.T))) @ v for halves, and its lse.

Two teams take 64 rows of a tile each, and share its keys. A *step* starts two products: the scores
of one block of keys, and the weights of the block before times its values. The teams take turns, so
that one weighs its scores while the other's products run. Steps go on from tile to tile, so results
are stored during the next tile's first step. Tiles whose sums are not finite are computed again at
the end, as `spoilt_tiles` describes.

Bound by the tensor cores, or for shallow heads by the exponentials.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.attention.forward import AttentionTile
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions
from steelkit._backends.cuda.portable.attention.unseen import is_seen
from steelkit._backends.cuda.portable.operands import Positions
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.attention.feed import (
    TEAM_ROWS,
    TEAMS,
    TICKET_FIELDS,
    feed,
    keep_barriers,
    locate_tile,
    note_before,
    pass_turn,
    read_note,
    read_tile,
    scout,
    take_turn,
    ticket_fields,
    ticket_of,
)
from steelkit._backends.cuda.sm90.attention.scores import (
    Parts,
    apply_rules,
    prepare_keys,
    query_numbers,
)
from steelkit._backends.cuda.sm90.attention.softmax import (
    Rows,
    as_column,
    begin,
    empty_rows,
    normaliser,
    take_in,
)
from steelkit._backends.cuda.sm90.attention.spoilt_tiles import (
    make_report,
    noted,
    redo_spoilt,
    report_spoilt,
)
from steelkit._backends.cuda.sm90.attention.unseen import (
    add_finite,
    first_block,
    product,
    reload,
)
from steelkit._backends.cuda.sm90.barriers import keep, make_barriers
from steelkit._backends.cuda.sm90.layouts import Corner, accumulator_layout
from steelkit._backends.cuda.sm90.pipelines import (
    allocate_blocks,
    allocate_words,
    block_of,
    make_pipeline,
    place_of,
    release,
    wait_for,
)
from steelkit._backends.cuda.sm90.stores import finish_stores, make_exit, store_tile
from steelkit._backends.cuda.sm90.tile_scheduler import make_work_queue
from steelkit._backends.cuda.sm90.traits import (
    PRODUCER_REGISTERS,
    WARPGROUP_WARPS,
    AttentionTraits,
    consumer_registers,
)


class _Work(NamedTuple):
    """What the scout, the feeder and the teams share."""

    q: Any  # three rings; the steps of this one go round the teams
    k: Any
    v: Any
    tickets: Any
    requests: Any  # for a ticket
    turns: Any
    report: Any  # of spoilt tiles
    reloads: Any
    extras: Any
    lengths: Any
    rules: Any
    unit: Any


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
    unit,
    TILE: AttentionTile,
    TRAITS: AttentionTraits,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    notes = () if survey is None else (allocate_words(TRAITS.key_stages),)
    work = _Work(
        make_pipeline((allocate_blocks(q, TRAITS.query_stages * TEAMS),), WARPGROUP_WARPS),
        make_pipeline((allocate_blocks(k, TRAITS.key_stages),) + notes, TEAMS * WARPGROUP_WARPS),
        make_pipeline((allocate_blocks(v, TRAITS.key_stages),), TEAMS * WARPGROUP_WARPS),
        make_work_queue(TICKET_FIELDS, TEAMS * WARPGROUP_WARPS + 1),
        make_barriers(1, 1),
        make_barriers(TEAMS, WARPGROUP_WARPS),
        make_report(),
        make_barriers(1, 1),
        extras,
        lengths,
        rules,
        unit.to(gl.float32),
    )
    first = make_exit(out, TRAITS.staged, out.block_shape[3])
    second = make_exit(out, TRAITS.staged, out.block_shape[3])
    follow_earlier_kernels()
    gl.warp_specialize(
        [
            (_first_team, (work, first, (q, k, v), survey, schedule, TILE, FUNCTIONS, PARTS)),
            (_second_team, (work, second, TILE, FUNCTIONS, PARTS)),
            (feed, (work, k, v, survey, TILE)),
            (scout, (work, q, survey, schedule, TILE)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[consumer_registers(), PRODUCER_REGISTERS, PRODUCER_REGISTERS],
    )
    keep_barriers(work)
    keep(work.report.full)
    keep(work.reloads)


@gluon.jit
def _first_team(
    work,
    out,
    arrays,
    survey,
    schedule,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    _attend(work, out, TILE, FUNCTIONS, PARTS, 0)
    redo_spoilt(
        _redo, (work, out, arrays, survey, schedule, TILE, FUNCTIONS, PARTS), work, schedule
    )
    finish_stores()


@gluon.jit
def _second_team(work, out, TILE: AttentionTile, FUNCTIONS: ScoreFunctions, PARTS: Parts):
    _attend(work, out, TILE, FUNCTIONS, PARTS, 1)
    finish_stores()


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
    spoilt = 0
    tile = read_tile(work, lap, TEAM)
    wait_for(work.q, TEAM)
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(work, TEAM, 0, True, TILE),))
    step = 0
    while tile.steps > 0:
        own = lap * TEAMS + TEAM
        keys = prepare_keys(work, tile, read_note(work, tile, 0, step), TILE.keys, PARTS)
        release(work.k, step)
        scores = apply_rules(work, scores, tile, keys, FUNCTIONS)
        rows = begin(scores, work.unit, TILE.value_depth, work.v.buffers[0].dtype)
        step += 1
        for done in range(1, tile.steps):
            take_turn(work, step, TEAM)
            pending_scores = _start_scores(work, own, step, True, TILE)
            pending_sums = _start_sums(work, rows, step - 1, TILE)
            pass_turn(work, TEAM)
            keys = prepare_keys(work, tile, read_note(work, tile, done, step), TILE.keys, PARTS)
            scores = hopper.warpgroup_mma_wait(1, (pending_scores,))
            release(work.k, step)
            scores = apply_rules(work, scores, tile, keys, FUNCTIONS)
            sums, _, scores = hopper.warpgroup_mma_wait(0, (pending_sums, rows.weights, scores))
            release(work.v, step - 1)
            rows = take_in(rows, sums, scores, work.unit)
            step += 1
        release(work.q, own)

        take_turn(work, step, TEAM)
        pending_sums = _start_sums(work, rows, step - 1, TILE)
        factor = _conclude(work, tile, rows)
        lap += 1
        following = read_tile(work, lap, TEAM)
        # After the last tile, the scores are of whatever shared memory holds, and are dropped.
        goes_on = following.steps > 0
        wait_for(work.q, own + TEAMS, goes_on)
        pending_scores = _start_scores(work, own + TEAMS, step, goes_on, TILE)
        pass_turn(work, TEAM)
        sums = hopper.warpgroup_mma_wait(1, (pending_sums, rows.weights))[0]
        release(work.v, step - 1)
        _store(out, tile, sums, factor)
        spoilt = noted(spoilt, lap - 1, sums)
        tile = following
        scores = hopper.warpgroup_mma_wait(0, (pending_scores,))
    report_spoilt(work, spoilt, TEAM)


@gluon.jit
def _redo(
    work,
    out,
    arrays,
    survey,
    schedule,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
    number,
    team,
    reloads,
):
    q, k, v = arrays
    queries, keys, values = work.q.buffers[0], work.k.buffers[0], work.v.buffers[0]
    batch, head, row_tile = locate_tile(work, schedule, number, TILE)
    tile = ticket_of(work, ticket_fields(work, survey, batch, head, row_tile, TILE), team)
    key_head = (batch, head // work.lengths.stacks_per_key_head)
    place = place_of(q, tile.head, tile.first_row, 0, False)
    reloads = reload(work, reloads, (q,), (place,), (queries,))

    rows = empty_rows(TILE.keys, TILE.value_depth, values.dtype)
    block = tile.last + 1
    for _ in range(tile.steps):
        note = note_before(work, survey, tile, block, TILE)
        block = note.block
        places = (
            place_of(k, key_head, 0, block * TILE.keys, TILE.k_transposed),
            place_of(v, key_head, block * TILE.keys, 0, TILE.v_transposed),
        )
        reloads = reload(work, reloads, (k, v), places, (keys, values))
        scores = product(first_block(queries, False), first_block(keys, TILE.k_transposed))
        scores = apply_rules(
            work, scores, tile, prepare_keys(work, tile, note, TILE.keys, PARTS), FUNCTIONS
        )
        rows = take_in(rows, rows.sums, scores, work.unit)
        sums = add_finite(rows.weights, is_seen(scores), values, rows.sums, TILE.v_transposed, True)
        rows = Rows(rows.peak, rows.total, sums, rows.weights)
    _store(out, tile, rows.sums, _conclude(work, tile, rows))
    return reloads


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
def _conclude(work, tile, rows):
    query = query_numbers(tile, rows.weights.shape[1])
    positions = Positions(tile.head + (query,), query < work.lengths.rows)
    return normaliser(rows, positions, work.extras, work.unit)


@gluon.jit
def _store(out, tile, sums, factor):
    result = (sums * as_column(factor, sums)).to(out.staging.dtype)
    store_tile(result, out, Corner(tile.head, tile.first_row, 0))
