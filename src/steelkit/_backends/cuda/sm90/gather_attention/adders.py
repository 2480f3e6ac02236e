"""An adder: the weights times some slabs of the values, and the stores of those columns.

In a block that may hide a key, it first looks for values that are not finite. If there are any, it
adds them to the rows that see them, and puts zeros in their places. So no tile is computed again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.attention.key_tiles import EMPTY
from steelkit._backends.cuda.portable.attention.kv_layout import (
    in_memory,
    keys_in_memory,
    kv_head_of,
)
from steelkit._backends.cuda.portable.attention.schedule import WHOLE, rows_in_slot
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions
from steelkit._backends.cuda.portable.attention.unseen import is_finite
from steelkit._backends.cuda.portable.float8 import as_numbers
from steelkit._backends.cuda.portable.operands import at, load, locate
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp
from steelkit._backends.cuda.sm90.attention.unseen import has_non_finite, keep_finite_parts
from steelkit._backends.cuda.sm90.barriers import meet
from steelkit._backends.cuda.sm90.gather_attention.work import (
    ROWS,
    first_slab,
    kind_of,
    may_hide,
    read_piece,
    rows_of,
)
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, factor_layout
from steelkit._backends.cuda.sm90.pipelines import block_of, release, slot_of, wait_for
from steelkit._backends.cuda.sm90.traits import SLAB_COLUMNS, GatherTraits

_SLAB = gl.constexpr(accumulator_layout(SLAB_COLUMNS.value))
_NEGATIVE_ZERO = gl.constexpr(0x8000)


@gluon.jit
def add(work, block_mask, TRAITS: GatherTraits, FUNCTIONS: ScoreFunctions, ADDER: gl.constexpr):
    FIRST: gl.constexpr = TRAITS.value_slabs * ADDER // TRAITS.adders
    STOP: gl.constexpr = TRAITS.value_slabs * (ADDER + 1) // TRAITS.adders
    iteration = 0
    step = work.steps_for_block - 1
    received = 0
    piece = read_piece(work, iteration)
    while piece.batch >= 0:
        sums = ()
        for _ in gl.static_range(FIRST, STOP):
            sums += (gl.zeros((ROWS, SLAB_COLUMNS), gl.float32, _SLAB),)
        for block in range(piece.reach.first, piece.reach.stop):
            kind = kind_of(work, block_mask, piece, block)
            if kind != EMPTY:
                values = _wait_for_values(work, step, FIRST, STOP)
                needs_care = False
                if may_hide(kind, FUNCTIONS):
                    needs_care = has_non_finite(values)
                shrink = _receive(work, received)
                if any_in_warp((shrink != 1).to(gl.int32)):
                    sums = [total * shrink[:, None] for total in sums]
                if needs_care:
                    sums = _add_non_finite(work, piece, block, received, sums, TRAITS, FIRST)
                    keep_finite_parts(values)
                sums = _add_products(work, sums, values, received)
                release(work.blocks, step)
                step += work.steps_for_block
                received += 1
        factor = _receive(work, received)
        sums = [total * factor[:, None] for total in sums]
        meet()
        release(work.weights, received)
        _store(work, piece, sums, FIRST)
        iteration += 1
        received += 1
        piece = read_piece(work, iteration)


@gluon.jit
def _wait_for_values(work, step, FIRST: gl.constexpr, STOP: gl.constexpr):
    wait_for(work.blocks, step)
    values = ()
    for slab in gl.static_range(FIRST, STOP):
        values += (block_of(work.blocks, step, slab, False),)
    return values


@gluon.jit
def _receive(work, step):
    wait_for(work.weights, step)
    return work.weights.buffers[1].index(slot_of(work.weights, step)).load(gl.SliceLayout(1, _SLAB))


@gluon.jit
def _add_products(work, sums, values, received):
    weights = block_of(work.weights, received, 0, False).load(factor_layout(SLAB_COLUMNS))
    hopper.fence_async_shared()
    release(work.weights, received)
    pending = ()
    for slab in gl.static_range(len(sums)):
        pending += (hopper.warpgroup_mma(weights, values[slab], sums[slab], is_async=True),)
    return hopper.warpgroup_mma_wait(0, pending + (weights,))[: len(sums)]


@gluon.jit
def _add_non_finite(work, piece, block, received, sums, TRAITS: GatherTraits, FIRST: gl.constexpr):
    """It goes key by key, since the sums leave few registers."""
    keys = gl.arange(0, TRAITS.keys, gl.SliceLayout(0, _SLAB))[None, :]
    column = gl.arange(0, SLAB_COLUMNS, gl.SliceLayout(0, _SLAB))[None, :]
    head = kv_head_of(work.layout, piece.pack)
    for number in range(TRAITS.keys):
        bits = block_of(work.weights, received, 0, False).load(_SLAB).to(gl.uint16, bitcast=True)
        sees = gl.max(((keys == number) & (bits != _NEGATIVE_ZERO)).to(gl.int32), 1)[:, None] != 0
        key = keys_in_memory(work.layout, piece.batch, head, block * TRAITS.keys + number)
        updated = ()
        for slab in gl.static_range(len(sums)):
            stored = load(work.arrays[2], (key, at(column + (FIRST + slab) * SLAB_COLUMNS)))
            value = as_numbers(stored, TRAITS.float8).to(gl.float32)
            updated += (gl.where(sees & ~is_finite(value), sums[slab] + value, sums[slab]),)
        sums = updated
    return sums


@gluon.jit
def _store(work, piece, slabs, FIRST: gl.constexpr):
    row = gl.arange(0, ROWS, gl.SliceLayout(1, _SLAB))[:, None]
    rows, column = rows_of(work, piece, row), at(FIRST * SLAB_COLUMNS)
    if work.partial is None or piece.slot == WHOLE:
        _store_slabs(locate(work.out, (in_memory(work.layout, rows), column)), slabs, rows.inside)
    else:
        place = (rows_in_slot(piece.pack, row, rows.inside), at(piece.slot), column)
        _store_slabs(locate(work.partial.weighted, place), slabs, rows.inside)


@gluon.jit
def _store_slabs(starts, slabs, inside):
    pointers = first_slab(starts, inside)
    for slab in gl.static_range(len(slabs)):
        gl.store(pointers + slab * SLAB_COLUMNS, slabs[slab], inside)
