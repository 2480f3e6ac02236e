"""The scorer: q @ k.T, the user's functions and the online softmax."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.attention.key_tiles import EMPTY, PARTIAL
from steelkit._backends.cuda.portable.attention.kv_layout import in_memory
from steelkit._backends.cuda.portable.attention.schedule import WHOLE, rows_in_slot
from steelkit._backends.cuda.portable.attention.scores import (
    ScoreFunctions,
    dropped,
    hide_unseen,
    is_spared,
    modified,
)
from steelkit._backends.cuda.portable.attention.softmax import LOG2_E, conclude, finite_max
from steelkit._backends.cuda.portable.attention.unseen import is_seen
from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.operands import at, store
from steelkit._backends.cuda.sm90.attention.softmax import as_column, sum_by_thread
from steelkit._backends.cuda.sm90.barriers import arrive, meet
from steelkit._backends.cuda.sm90.gather_attention.work import (
    ROWS,
    kind_of,
    may_hide,
    read_piece,
    rows_of,
)
from steelkit._backends.cuda.sm90.hints import recomputed
from steelkit._backends.cuda.sm90.layouts import accumulator_layout
from steelkit._backends.cuda.sm90.pipelines import acquire, block_of, release, wait_for
from steelkit._backends.cuda.sm90.traits import GatherTraits


@gluon.jit
def score(work, block_mask, TRAITS: GatherTraits, FUNCTIONS: ScoreFunctions):
    LAYOUT: gl.constexpr = accumulator_layout(TRAITS.keys)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, TRAITS.keys, gl.SliceLayout(0, LAYOUT))[None, :]
    zeros = gl.zeros((ROWS, TRAITS.keys), gl.float32, LAYOUT)
    iteration = 0
    step = 0
    sent = 0
    piece = read_piece(work, iteration)
    while piece.batch >= 0:
        rows = rows_of(work, piece, row[:, None])
        row_max = gl.full((ROWS,), float("-inf"), gl.float32, row.type.layout)
        row_sum = sum_by_thread(zeros)
        wait_for(work.q, iteration)
        for block in range(piece.reach.first, piece.reach.stop):
            kind, key = kind_of(work, block_mask, piece, block), block * TRAITS.keys + column
            if kind != EMPTY:
                scores = _multiply(work, zeros, iteration, step, TRAITS)
                scores = modified(scores, work.rules, work.layout, rows, key, (), FUNCTIONS)[0]
                if kind == PARTIAL:
                    scores = hide_unseen(scores, work.rules, rows, key, work.layout, FUNCTIONS)

                old_max, row_max = row_max, gl.maximum(row_max, gl.max(scores, 1))
                weights = fast_exp2((scores - finite_max(row_max)[:, None]) * (work.unit * LOG2_E))
                shrink = fast_exp2((old_max - finite_max(row_max)) * (work.unit * LOG2_E))
                row_sum = row_sum * as_column(shrink, row_sum) + sum_by_thread(weights)
                spared = is_spared(work.rules, work.layout, rows, key, (), FUNCTIONS)
                weights = _marked(dropped(weights, spared), scores, may_hide(kind, FUNCTIONS))
                _send(work, sent, (weights.to(work.q.buffers[0].dtype),), shrink)
                step += work.steps_for_block
                sent += 1
        release(work.q, iteration)

        row_sum = gl.convert_layout(gl.sum(row_sum, 1), row.type.layout, assert_trivial=True)
        _send(work, sent, (), _conclude(work, piece, row, row_max, row_sum))
        iteration += 1
        sent += 1
        piece = read_piece(work, iteration)


@gluon.jit
def _multiply(work, scores, iteration, step, TRAITS: GatherTraits):
    """Unless the keys are also the values, it releases them on behalf of the adders."""
    wait_for(work.blocks, step)
    hopper.fence_async_shared()
    iteration = recomputed(iteration)  # or the queries' descriptors would stay in registers
    for slab in gl.static_range(TRAITS.key_slabs):
        queries, keys = (
            block_of(work.q, iteration, slab, False),
            block_of(work.blocks, step, slab, True),
        )
        scores = hopper.warpgroup_mma(queries, keys, scores, use_acc=slab > 0, is_async=True)
    scores = hopper.warpgroup_mma_wait(0, (scores,))
    for _ in gl.static_range(TRAITS.adders):
        release(work.blocks, step, work.steps_for_block > 1)
    return scores


@gluon.jit
def _marked(weights, scores, is_needed):
    """With -0 for hidden keys. The weight of one that is seen may underflow, but only to +0."""
    negative_zero = gl.to_tensor(-(1 << 31)).to(gl.float32, bitcast=True)
    while is_needed:  # a real branch, as in `subtract_if`
        weights = gl.where(is_seen(scores), weights, negative_zero)
        is_needed = recomputed(0) != 0
    return weights


@gluon.jit
def _send(work, step, weights, factors):
    slot = acquire(work.weights, step)
    if len(weights) > 0:
        work.weights.buffers[0].index(slot).store(weights[0])
    work.weights.buffers[1].index(slot).store(factors)
    meet()
    arrive(work.weights.full, slot)


@gluon.jit
def _conclude(work, piece, row, row_max, row_sum):
    """Stores the rows' statistics, and gives what the adders must multiply their sums by."""
    rows = rows_of(work, piece, row)
    factor = gl.full_like(row_sum, 1.0)
    if work.partial is None or piece.slot == WHOLE:
        factor = conclude(
            work.extras, in_memory(work.layout, rows), True, row_max, row_sum, work.unit
        )
    else:
        place = (rows_in_slot(piece.pack, row, rows.inside), at(piece.slot))
        store(work.partial.row_max, place, row_max)
        store(work.partial.row_sum, place, row_sum)
    return factor
