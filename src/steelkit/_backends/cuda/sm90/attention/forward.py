"""out = softmax(mask(score_mod(scale * q @ k.T))) @ v for halves, and its lse.

Two consumer warpgroups take 64 rows of a tile each, and share its keys. Each step of the mainloop
starts two products: the scores of one block of keys, and the previous block's weights times its
values. The consumers ping-pong, so that one does its softmax while the other's products run. The
mainloop runs on from tile to tile: a tile's results are stored during the next tile's first step.
Tiles whose sums are not finite are computed again at the end: see `redo_forward`.

Bound by the tensor cores, or for small heads by the exponentials.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.attention.forward import AttentionTile
from steelkit._backends.cuda.portable.attention.kv_layout import in_memory
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions
from steelkit._backends.cuda.portable.attention.unseen import is_seen
from steelkit._backends.cuda.portable.operands import Positions
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.attention.blocks import (
    corner_of_result,
    places_of_keys,
    places_of_rows,
)
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    CONSUMERS,
    WORK_FIELDS,
    find_tile,
    keep_barriers,
    pass_turn,
    previous_block,
    produce_keys,
    produce_values,
    read_info,
    read_tile,
    schedule_tiles,
    sequence_of_tile,
    take_turn,
    work_fields,
    work_tile,
)
from steelkit._backends.cuda.sm90.attention.redo_forward import (
    make_report,
    mark_if_not_finite,
    redo_marked,
    report_marks,
)
from steelkit._backends.cuda.sm90.attention.scores import (
    Parts,
    apply_dropout,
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
from steelkit._backends.cuda.sm90.attention.unseen import (
    add_finite,
    first_block,
    product,
    reload,
)
from steelkit._backends.cuda.sm90.barriers import keep, make_barriers
from steelkit._backends.cuda.sm90.layouts import accumulator_layout
from steelkit._backends.cuda.sm90.pipelines import (
    allocate_blocks,
    allocate_matrices,
    allocate_words,
    block_of,
    make_pipeline,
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
    """What the tile scheduler, the producers and the consumers share."""

    q: Any  # three pipelines; this one's slots go to the consumers in turn
    k: Any
    v: Any
    queue: Any
    requests: Any  # the producer asks the tile scheduler for another work tile
    turns: Any
    report: Any  # the tiles that each consumer has marked to be redone
    reloads: Any
    extras: Any
    layout: Any
    rules: Any
    unit: Any


@gluon.jit
def sm90_attention(
    q,
    k,
    v,
    block_mask,
    out,
    extras,
    schedule,
    layout,
    rules,
    unit,
    TILE: AttentionTile,
    TRAITS: AttentionTraits,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    infos = () if block_mask is None else (allocate_words(TRAITS.key_stages),)
    keys = _allocate_keys(k, TRAITS.key_stages, TILE.keys, TILE.head_dim, not TILE.k_transposed)
    values = _allocate_keys(v, TRAITS.key_stages, TILE.keys, TILE.value_dim, TILE.v_transposed)
    work = _Work(
        make_pipeline((allocate_blocks(q, TRAITS.query_stages * CONSUMERS),), WARPGROUP_WARPS),
        make_pipeline((keys,) + infos, CONSUMERS * WARPGROUP_WARPS),
        make_pipeline((values,), CONSUMERS * WARPGROUP_WARPS),
        make_work_queue(WORK_FIELDS, CONSUMERS * WARPGROUP_WARPS + 2),
        make_barriers(1, 1),
        make_barriers(CONSUMERS, WARPGROUP_WARPS),
        make_report(),
        make_barriers(1, 1),
        extras,
        layout,
        rules,
        unit.to(gl.float32),
    )
    first = make_exit(out, TRAITS.staged)
    second = make_exit(out, TRAITS.staged)
    follow_earlier_kernels()
    gl.warp_specialize(
        [
            (
                _first_consumer,
                (work, first, (q, k, v), block_mask, schedule, TILE, FUNCTIONS, PARTS),
            ),
            (_second_consumer, (work, second, TILE, FUNCTIONS, PARTS)),
            (produce_keys, (work, k, block_mask, TILE)),
            (produce_values, (work, v, block_mask, TILE)),
            (schedule_tiles, (work, q, block_mask, schedule, TILE)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[
            consumer_registers(),
            PRODUCER_REGISTERS,
            PRODUCER_REGISTERS,
            PRODUCER_REGISTERS,
        ],
    )
    keep_barriers(work)
    keep(work.report.full)
    keep(work.reloads)


@gluon.jit
def _allocate_keys(
    descriptor,
    STAGES: gl.constexpr,
    KEYS: gl.constexpr,
    DIM: gl.constexpr,
    TRANSPOSED: gl.constexpr,
):
    if TRANSPOSED:
        return allocate_matrices(descriptor, STAGES, DIM, KEYS)
    else:
        return allocate_matrices(descriptor, STAGES, KEYS, DIM)


@gluon.jit
def _first_consumer(
    work,
    out,
    arrays,
    block_mask,
    schedule,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    _attend(work, out, TILE, FUNCTIONS, PARTS, 0)
    redo_marked(
        _redo, (work, out, arrays, block_mask, schedule, TILE, FUNCTIONS, PARTS), work, schedule
    )
    finish_stores()


@gluon.jit
def _second_consumer(work, out, TILE: AttentionTile, FUNCTIONS: ScoreFunctions, PARTS: Parts):
    _attend(work, out, TILE, FUNCTIONS, PARTS, 1)
    finish_stores()


@gluon.jit
def _attend(
    work,
    out,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
    CONSUMER: gl.constexpr,
):
    iteration = 0
    marks = 0
    tile = read_tile(work, iteration, CONSUMER)
    wait_for(work.q, CONSUMER, tile.steps > 0)
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(work, CONSUMER, 0, tile.steps > 0, TILE),))
    step = 0
    while tile.steps > 0:
        own = iteration * CONSUMERS + CONSUMER
        keys = prepare_keys(work, tile, read_info(work, tile, 0, step), TILE.keys, PARTS)
        release(work.k, step)
        scores = apply_rules(work, scores, tile, keys, FUNCTIONS)
        rows = begin(scores, work.unit, TILE.value_dim, work.v.buffers[0].dtype)
        rows = _with_dropout(work, rows, tile, keys, FUNCTIONS)
        step += 1
        for done in range(1, tile.steps):
            take_turn(work, step, CONSUMER)
            pending_scores = _start_scores(work, own, step, True, TILE)
            pending_sums = _start_sums(work, rows, step - 1, TILE)
            pass_turn(work, CONSUMER)
            keys = prepare_keys(work, tile, read_info(work, tile, done, step), TILE.keys, PARTS)
            scores = hopper.warpgroup_mma_wait(1, (pending_scores,))
            release(work.k, step)
            scores = apply_rules(work, scores, tile, keys, FUNCTIONS)
            sums, _, scores = hopper.warpgroup_mma_wait(0, (pending_sums, rows.weights, scores))
            release(work.v, step - 1)
            rows = _with_dropout(
                work, take_in(rows, sums, scores, work.unit), tile, keys, FUNCTIONS
            )
            step += 1
        release(work.q, own)

        take_turn(work, step, CONSUMER)
        pending_sums = _start_sums(work, rows, step - 1, TILE)
        factor = _conclude(work, tile, rows)
        iteration += 1
        following = read_tile(work, iteration, CONSUMER)
        # After the last tile, the scores are of whatever shared memory holds, and are dropped.
        goes_on = following.steps > 0
        wait_for(work.q, own + CONSUMERS, goes_on)
        pending_scores = _start_scores(work, own + CONSUMERS, step, goes_on, TILE)
        pass_turn(work, CONSUMER)
        sums = hopper.warpgroup_mma_wait(1, (pending_sums, rows.weights))[0]
        release(work.v, step - 1)
        _store(work, out, tile, sums, factor)
        marks = mark_if_not_finite(marks, iteration - 1, sums)
        tile = following
        scores = hopper.warpgroup_mma_wait(0, (pending_scores,))
    report_marks(work, marks, CONSUMER)


@gluon.jit
def _redo(
    work,
    out,
    arrays,
    block_mask,
    schedule,
    TILE: AttentionTile,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
    number,
    consumer,
    reloads,
):
    q, k, v = arrays
    queries, keys, values = work.q.buffers[0], work.k.buffers[0], work.v.buffers[0]
    batch, head, row_tile = find_tile(work, schedule, number, TILE.rows, True)
    tile = work_tile(work, work_fields(work, block_mask, batch, head, row_tile, TILE), consumer)
    places = places_of_rows(q, work.layout, batch, head, tile.first_row)
    reloads = reload(work, reloads, (q,), (places,), (queries,))

    rows = empty_rows(TILE.keys, TILE.value_dim, values.dtype)
    block = tile.last + 1
    for _ in range(tile.steps):
        info = previous_block(work, block_mask, tile, block, TILE)
        block = info.block
        first = (batch, head, block * TILE.keys)
        of_keys = places_of_keys(k, work.layout, *first, TILE.keys, not TILE.k_transposed)
        of_values = places_of_keys(v, work.layout, *first, TILE.keys, TILE.v_transposed)
        reloads = reload(work, reloads, (k, v), (of_keys, of_values), (keys, values))
        scores = product(first_block(queries, False), first_block(keys, TILE.k_transposed))
        prepared = prepare_keys(work, tile, info, TILE.keys, PARTS)
        scores = apply_rules(work, scores, tile, prepared, FUNCTIONS)
        rows = take_in(rows, rows.sums, scores, work.unit)
        rows = _with_dropout(work, rows, tile, prepared, FUNCTIONS)
        sums = add_finite(rows.weights, is_seen(scores), values, rows.sums, TILE.v_transposed, True)
        rows = Rows(rows.row_max, rows.row_sum, sums, rows.weights)
    _store(work, out, tile, rows.sums, _conclude(work, tile, rows))
    return reloads


@gluon.jit
def _start_scores(work, query_step, step, exists, TILE: AttentionTile):
    unused = gl.zeros((CONSUMER_ROWS, TILE.keys), gl.float32, accumulator_layout(TILE.keys))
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
def _with_dropout(work, rows, tile, keys, FUNCTIONS: ScoreFunctions):
    weights = apply_dropout(work, rows.weights, tile, keys, FUNCTIONS)
    return Rows(rows.row_max, rows.row_sum, rows.sums, weights)


@gluon.jit
def _conclude(work, tile, rows):
    query = query_numbers(tile, rows.weights.shape[1])
    positions = Positions(tile.head + (query,), query < sequence_of_tile(work, tile).rows)
    return normaliser(rows, in_memory(work.layout, positions), work.extras, work.unit)


@gluon.jit
def _store(work, out, tile, sums, factor):
    result = (sums * as_column(factor, sums)).to(out.staging.dtype)
    store_tile(
        result, out, corner_of_result(work.layout, *tile.head, tile.first_row, CONSUMER_ROWS)
    )
