"""The producer, which follows the schedule and copies rows, and the converter of float8 blocks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from steelkit._backends.cuda import versions
from steelkit._backends.cuda.hardware import VECTOR_BYTES
from steelkit._backends.cuda.portable.attention.key_tiles import EMPTY
from steelkit._backends.cuda.portable.attention.kv_layout import (
    in_memory,
    keys_in_memory,
    kv_head_of,
)
from steelkit._backends.cuda.portable.attention.schedule import (
    SEARCHED_AT_ONCE,
    piece_at,
    span_of_program,
)
from steelkit._backends.cuda.portable.float8 import from_float8
from steelkit._backends.cuda.portable.operands import at, locate
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.barriers import arrive, expect_copies, meet
from steelkit._backends.cuda.sm90.gather_attention.work import (
    ROWS,
    first_slab,
    kind_of,
    post_end,
    post_piece,
    read_piece,
    rows_of,
)
from steelkit._backends.cuda.sm90.pipelines import acquire, release, slot_of, wait_for
from steelkit._backends.cuda.sm90.traits import SLAB_COLUMNS, WARPGROUP_WARPS, GatherTraits

_async_copy = versions.async_copy()

_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([8], [32], [WARPGROUP_WARPS.value], [0]))


@gluon.constexpr_function
def _in_vectors(dtype):
    """The layout of a slab in which each thread moves whole vectors."""
    width = 8 * VECTOR_BYTES // dtype.primitive_bitwidth
    lanes = SLAB_COLUMNS.value // width
    return gl.BlockedLayout([1, width], [32 // lanes, lanes], [WARPGROUP_WARPS.value, 1], [1, 0])


@gluon.jit
def produce(work, block_mask, order, stream, TRAITS: GatherTraits):
    program = gl.program_id(0).to(work.layout.packs.dtype)
    lanes = gl.arange(0, SEARCHED_AT_ONCE, _IN_EACH_WARP)
    position, stop = span_of_program(work.layout, order, stream, program)
    iteration = 0
    step = 0
    while position < stop:
        piece = piece_at(work.layout, order, stream, program, position, lanes, ROWS, TRAITS.keys)
        post_piece(work, iteration, piece)
        rows = in_memory(work.layout, rows_of(work, piece, _row_numbers(work.q)))
        if TRAITS.waits_late:  # the other warps store nothing before they have these queries
            follow_earlier_kernels()
        _copy(work.q, iteration, work.arrays[0], rows, TRAITS.key_slabs)
        head = kv_head_of(work.layout, piece.pack)
        for block in range(piece.reach.first, piece.reach.stop):
            if kind_of(work, block_mask, piece, block) != EMPTY:
                key = block * TRAITS.keys + _row_numbers(work.copies)
                keys = keys_in_memory(work.layout, piece.batch, head, key)
                _copy(work.copies, step, work.arrays[1], keys, TRAITS.key_slabs)
                if work.steps_for_block > 1:
                    _copy(work.copies, step + 1, work.arrays[2], keys, TRAITS.value_slabs)
                step += work.steps_for_block
        position = piece.stop
        iteration += 1
    if TRAITS.waits_late:  # in case no program has any work
        follow_earlier_kernels()
    post_end(work, iteration)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _row_numbers(pipeline):
    LAYOUT: gl.constexpr = _in_vectors(pipeline.buffers[0].dtype)
    return gl.arange(0, pipeline.buffers[0].shape[1], gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _copy(pipeline, step, array, rows, SLABS: gl.constexpr):
    """Rows that are not inside become zeros."""
    pointers = first_slab(locate(array, (rows, at(0))), rows.inside)
    slot = acquire(pipeline, step)
    for slab in gl.static_range(SLABS):
        target = pipeline.buffers[slab].index(slot)
        _async_copy(target, pointers + slab * SLAB_COLUMNS, rows.inside)
    expect_copies(pipeline.full, slot)
    arrive(pipeline.full, slot)


@gluon.jit
def convert(work, block_mask, TRAITS: GatherTraits):
    iteration = 0
    step = 0
    piece = read_piece(work, iteration)
    while piece.batch >= 0:
        for block in range(piece.reach.first, piece.reach.stop):
            if kind_of(work, block_mask, piece, block) != EMPTY:
                _widen(work, step, TRAITS.key_slabs, TRAITS.float8)
                _widen(work, step + 1, TRAITS.value_slabs, TRAITS.float8)
                step += 2
        iteration += 1
        piece = read_piece(work, iteration)


@gluon.jit
def _widen(work, step, SLABS: gl.constexpr, FLOAT8: gl.constexpr):
    wait_for(work.copies, step)
    source, target = slot_of(work.copies, step), acquire(work.blocks, step)
    for slab in gl.static_range(SLABS):
        halves = work.blocks.buffers[slab].index(target)
        bits = work.copies.buffers[slab].index(source).load(_in_vectors(gl.uint8))
        halves.store(from_float8(bits, FLOAT8).to(halves.dtype))
    meet()
    release(work.copies, step)
    arrive(work.blocks.full, target)
