"""One pass of attention's backward, for halves: dq, or mirrored dk and dv.

Two consumer warpgroups take 64 rows of a tile each, and share the swept blocks. In each step of the
mainloop, a consumer adds the previous block's terms to its sums, and starts the next block's two
products: the scores, and the gradients of the weights. It turns those into terms while the other
consumer has the tensor cores. A tile's results are stored after the next tile's first step. Each
warp also marks whether its sums are not finite, for `redo_backward`.

Bound by the tensor cores: three products in a step, or four if mirrored.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.attention.kv_layout import among_all_tiles, sequence_of
from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    excess_of,
    weighed,
    weights_of,
)
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions, dropped, with_gain
from steelkit._backends.cuda.portable.operands import Positions, digits, store
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.attention.blocks import corner_of_result
from steelkit._backends.cuda.sm90.attention.gradient_producers import (
    allocate_statistics,
    has_shifts,
    produce,
    schedule_tiles,
    statistics_of,
)
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    CONSUMERS,
    WORK_FIELDS,
    WorkTile,
    keep_barriers,
    pass_turn,
    read_info,
    read_tile,
    take_turn,
)
from steelkit._backends.cuda.sm90.attention.scores import (
    Parts,
    apply_masks,
    apply_score_mod,
    prepare_keys,
    spared_by_dropout,
)
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp
from steelkit._backends.cuda.sm90.attention.unseen import (
    needs_redo_in_warp,
)
from steelkit._backends.cuda.sm90.barriers import make_barriers
from steelkit._backends.cuda.sm90.hints import pinned, recomputed, subtract_if
from steelkit._backends.cuda.sm90.layouts import (
    Corner,
    accumulator_layout,
    factor_layout,
    one_to_a_thread,
)
from steelkit._backends.cuda.sm90.pipelines import (
    allocate_blocks,
    allocate_words,
    block_of,
    make_pipeline,
    release,
    wait_for,
)
from steelkit._backends.cuda.sm90.stores import finish_stores, make_exit, share_exit, store_tile
from steelkit._backends.cuda.sm90.tile_scheduler import make_work_queue
from steelkit._backends.cuda.sm90.traits import (
    PRODUCER_REGISTERS,
    WARPGROUP_WARPS,
    GradientTraits,
    consumer_registers,
)

_LEAST_REGISTERS = gl.constexpr(24)  # that a thread can be left with


class _Work(NamedTuple):
    """What all the warps share. The pipelines are named as in the forward pass."""

    q: Any  # the own side; this pipeline's slots go to the consumers in turn
    k: Any  # the swept side's first array
    v: Any  # and its second
    queue: Any
    requests: Any
    turns: Any
    marks: Any
    layout: Any
    sharing: Any
    rules: Any
    scale: Any
    unit: Any


class _Terms(NamedTuple):
    """What a step leaves for the next one to multiply by the swept blocks."""

    factors: Any  # the gradients of the products, and if mirrored the weights
    adds: Any  # false if they begin new sums


@gluon.jit
def sm90_attention_gradients(
    own,
    swept,
    statistics,
    block_mask,
    results,
    marks,
    schedule,
    layout,
    sharing,
    rules,
    scale,
    unit,
    TILE: GradientTile,
    TRAITS: GradientTraits,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
):
    q = (allocate_blocks(own[0], CONSUMERS), allocate_blocks(own[1], CONSUMERS))
    k = (allocate_blocks(swept[0], TRAITS.swept_stages),)
    v = (allocate_blocks(swept[1], TRAITS.swept_stages),)
    if block_mask is not None:
        k = k + (allocate_words(TRAITS.swept_stages),)
    if TILE.mirrored:
        v = v + allocate_statistics(TRAITS.swept_stages, TILE.keys)
    else:
        q = q + allocate_statistics(CONSUMERS, CONSUMER_ROWS)
    work = _Work(
        make_pipeline(q, WARPGROUP_WARPS),
        make_pipeline(k, CONSUMERS * WARPGROUP_WARPS),
        make_pipeline(v, CONSUMERS * WARPGROUP_WARPS),
        make_work_queue(WORK_FIELDS, CONSUMERS * WARPGROUP_WARPS + 1),
        make_barriers(1, 1),
        make_barriers(CONSUMERS, WARPGROUP_WARPS),
        marks,
        layout,
        sharing,
        rules,
        scale.to(gl.float32),
        unit.to(gl.float32),
    )
    first, second = make_exits(results, TRAITS.staged), make_exits(results, TRAITS.staged)
    # With both dk and dv, a score_mod or dropout needs every register that the producers can spare.
    IS_TIGHT: gl.constexpr = TILE.mirrored and (
        FUNCTIONS.score_mod is not None or FUNCTIONS.draw is not None
    )
    OF_PRODUCER: gl.constexpr = _LEAST_REGISTERS if IS_TIGHT else PRODUCER_REGISTERS
    follow_earlier_kernels()
    gl.warp_specialize(
        [
            (_sweep, (work, first, TILE, TRAITS, FUNCTIONS, PARTS, gl.constexpr(0))),
            (_sweep, (work, second, TILE, TRAITS, FUNCTIONS, PARTS, gl.constexpr(1))),
            (produce, (work, swept, statistics, block_mask, TILE)),
            (schedule_tiles, (work, own, statistics, block_mask, schedule, TILE)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[consumer_registers(1, OF_PRODUCER), OF_PRODUCER, OF_PRODUCER],
    )
    keep_barriers(work)


@gluon.jit
def make_exits(results, STAGED: gl.constexpr):
    """A consumer's results go out one after the other, through the same blocks."""
    first = make_exit(results[0], STAGED)
    return (first, share_exit(first, results[1])) if len(results) > 1 else (first,)


@gluon.jit
def _sweep(
    work,
    exits,
    TILE: GradientTile,
    TRAITS: GradientTraits,
    FUNCTIONS: ScoreFunctions,
    PARTS: Parts,
    CONSUMER: gl.constexpr,
):
    LAYOUT: gl.constexpr = accumulator_layout(TILE.keys)
    # The own rows' slot is free only after a tile's last step. The first sums of the next tile
    # need no rows, so they run while those arrive. With dropout, that would make the loop spill.
    WAITS_LATE: gl.constexpr = TILE.mirrored and not TRAITS.holds_rows and FUNCTIONS.draw is None
    # The first step multiplies whatever shared memory holds, and its sums are dropped.
    sums = (zeros_for(work.k.buffers[0]),)
    if TILE.mirrored:
        sums = sums + (zeros_for(work.v.buffers[0]),)
    terms = _Terms(_factors(work, _zeros(TILE.keys), _zeros(TILE.keys), TILE), False)
    iteration = 0
    step = 0
    tile = read_tile(work, iteration, CONSUMER)
    zero = tile.first_row * 0
    corner = Corner((zero, zero), zero, 0)  # of the sums
    while tile.steps > 0:
        own = iteration * CONSUMERS + CONSUMER
        if not WAITS_LATE:
            wait_for(work.q, own)
        if not TILE.mirrored:
            statistics = statistics_of(work.q, own, LAYOUT, 0)
            is_shifted = any_in_warp(gl.max((statistics.shift != 0).to(gl.int32), 1))
        if TRAITS.holds_rows:
            rows = [block.load(factor_layout(TILE.keys)) for block in _rows(work, own)]
            hopper.fence_async_shared()  # or the next rows may overtake these loads
            release(work.q, own)

        for done in range(tile.steps):
            step = recomputed(step)  # or what is derived from these would stay in registers
            tile = WorkTile(tile.steps, tile.last, recomputed(tile.first_row), tile.head)
            if not TRAITS.holds_rows:
                rows = _rows(work, recomputed(own))
            take_turn(work, step + 1, CONSUMER)
            pending_sums = _start_sums(work, terms, sums, step - 1)
            if WAITS_LATE:
                wait_for(work.q, recomputed(own), done == 0)
            pending_scores = _start_product(rows[0], work.k, step, TILE)
            # The factors' registers are needed for the second product.
            sums = hopper.warpgroup_mma_wait(1, pending_sums)[: len(sums)]
            pending_d_weights = _start_product(rows[1], work.v, step, TILE)
            release(work.k, step - 1, step > 0)
            if TILE.mirrored:
                release(work.v, step - 1, step > 0)
                is_shifted = has_shifts(work.v, step)
            products = hopper.warpgroup_mma_wait(1, (pending_scores,))
            pass_turn(work, CONSUMER)

            info = read_info(work, tile, recomputed(done), step)
            keys = prepare_keys(work, tile, info, TILE.keys, PARTS)
            if TILE.mirrored:
                statistics = statistics_of(work.v, step, LAYOUT, 1)
            changed = apply_score_mod(work, products, tile, keys, FUNCTIONS)
            if len(changed) > 1:  # the slopes are used up at once, for want of registers
                spared = spared_by_dropout(work, tile, keys, TILE.keys, FUNCTIONS)
                excess = _excess(work, pending_d_weights, spared, statistics, step, TILE)
                excess = pinned(excess * changed[1])
            scores = apply_masks(work, changed[0], tile, keys, FUNCTIONS)
            if not TILE.mirrored:
                scores = subtract_if(is_shifted, scores, statistics.shift)
            elif is_shifted:
                scores -= statistics_of(work.v, step, LAYOUT, 1).shift
            weights = weights_of(scores, statistics.origin, work.unit)
            if len(changed) > 1:
                d_products, kept = weighed(weights, excess), dropped(weights, spared)
            else:
                spared = spared_by_dropout(work, tile, keys, TILE.keys, FUNCTIONS)
                kept = dropped(weights, spared)
                if TILE.mirrored and len(spared) > 0:  # to hold the flags would cost more
                    kept = pinned(kept)
                    spared = (kept != 0,)
                excess = _excess(work, pending_d_weights, spared, statistics, step, TILE)
                d_products = weights * excess
            if not TRAITS.holds_rows:
                release(work.q, own, done == tile.steps - 1)

            begins = (done == 0) & (tile.head[1] % work.sharing.summed == 0)
            terms = _Terms(_factors(work, d_products, kept, TILE), ~begins)
            if begins & (step > 0):
                _store(work, exits, corner, sums)
            step += 1
        iteration += 1
        corner = Corner((tile.head[0], tile.head[1] // work.sharing.summed), tile.first_row, 0)
        tile = read_tile(work, iteration, CONSUMER)

    take_turn(work, step + 1, CONSUMER)
    pending_sums = _start_sums(work, terms, sums, step - 1)
    sums = hopper.warpgroup_mma_wait(0, pending_sums)[: len(sums)]
    pass_turn(work, CONSUMER)
    if step > 0:
        _store(work, exits, corner, sums)
    finish_stores()


@gluon.jit
def _rows(work, own):
    return block_of(work.q, own, 0, False), block_of(work.q, own, 1, False)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros((CONSUMER_ROWS, COLUMNS), gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def zeros_for(buffer):
    """Sums that are as wide as its blocks."""
    return _zeros(buffer.shape[len(buffer.shape) - 1])


@gluon.jit
def _start_product(rows, pipeline, step, TILE: GradientTile):
    wait_for(pipeline, step)
    block = block_of(pipeline, step, 0, True)
    return hopper.warpgroup_mma(rows, block, _zeros(TILE.keys), use_acc=False, is_async=True)


@gluon.jit
def _excess(work, pending_d_weights, spared, statistics, step, TILE: GradientTile):
    d_weights = hopper.warpgroup_mma_wait(0, (pending_d_weights,))
    if not TILE.mirrored:
        release(work.v, step)
    return excess_of(work.rules, d_weights, spared, statistics)


@gluon.jit
def _factors(work, d_products, weights, TILE: GradientTile):
    factors = (d_products, weights) if TILE.mirrored else (d_products,)
    return [_packed(factor.to(work.k.buffers[0].dtype)) for factor in factors]


@gluon.jit
def _packed(halves):
    """Two to a word. Halves that are carried round a loop may be paired wrongly, and shuffled."""
    pairs = halves.reshape(halves.shape[0], halves.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", pairs, gl.int32, False, 1)


@gluon.jit
def _unpacked(words, COLUMNS: gl.constexpr, DTYPE: gl.constexpr):
    UNPACK: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    pairs = gl.inline_asm_elementwise(UNPACK, "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
    halves = gl.join(*pairs).reshape(words.shape[0], 2 * words.shape[1]).to(DTYPE, bitcast=True)
    return gl.convert_layout(halves, factor_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def _start_sums(work, terms, sums, step):
    blocks = (block_of(work.k, step, 0, False), block_of(work.v, step, 0, False))
    pending = ()
    in_use = ()
    for which in gl.static_range(len(sums)):
        block, total = blocks[which], sums[which]
        factor = _unpacked(terms.factors[which], total.shape[1], block.dtype)
        total = hopper.warpgroup_mma(factor, block, total, use_acc=terms.adds, is_async=True)
        pending, in_use = pending + (total,), in_use + (factor,)
    return pending + in_use


@gluon.jit
def _store(work, exits, corner, sums):
    # Or the addresses would be computed before the mainloop, and stay in registers.
    corner = Corner([recomputed(index) for index in corner.batch], recomputed(corner.row), 0)
    rows_left = sequence_of(work.layout, corner.batch[0]).rows - corner.row
    is_marked = False
    for which in gl.static_range(len(sums)):
        is_marked |= needs_redo_in_warp(sums[which], rows_left)
    store_results(work, exits, corner, sums)
    thread = gl.arange(0, WARPGROUP_WARPS * 32, one_to_a_thread(WARPGROUP_WARPS))
    row_tile, consumer = digits(corner.row // CONSUMER_ROWS, (CONSUMERS,))
    row_tile = among_all_tiles(work.layout, corner.batch[0], row_tile)
    warp = (row_tile * CONSUMERS + consumer) * WARPGROUP_WARPS + thread // 32
    store(work.marks, (Positions(corner.batch + (warp,), thread % 32 == 0),), is_marked)


@gluon.jit
def store_results(work, exits, corner, sums):
    """The corner's row counts within its sequence."""
    corner = corner_of_result(work.layout, *corner.batch, corner.row, CONSUMER_ROWS)
    for which in gl.static_range(len(sums)):
        total = sums[which] * work.scale if which == 0 else with_gain(work.rules, sums[which])
        store_tile(total.to(exits[which].staging.dtype), exits[which], corner)
