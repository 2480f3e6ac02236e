"""Pipelines: circular buffers in shared memory, which a producer fills and consumers read.

Both sides count *steps* from the start of the kernel. Step s uses slot s % stages, and the parity
of s // stages is the phase of that slot's barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._backends.cuda.portable.matrices import corner
from steelkit._backends.cuda.sm90.barriers import arrive, keep, make_barriers, wait
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.versions import tma_copies

tma_load, _ = tma_copies()


class Pipeline(NamedTuple):
    buffers: Any  # one for each block of a step, each with a first axis over the slots
    full: Any  # a barrier for each slot: the blocks have arrived
    free: Any  # likewise: every warp that reads them is done


@gluon.jit
def make_pipeline(buffers, READING_WARPS: gl.constexpr, WRITERS: gl.constexpr = 1):
    STAGES: gl.constexpr = buffers[0].shape[0]
    return Pipeline(buffers, make_barriers(STAGES, WRITERS), make_barriers(STAGES, READING_WARPS))


@gluon.jit
def keep_pipeline(pipeline):
    keep(pipeline.full)
    keep(pipeline.free)


@gluon.jit
def allocate_blocks(descriptor, COUNT: gl.constexpr):
    shape: gl.constexpr = [COUNT] + descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def allocate_matrices(descriptor, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Blocks that may be larger than the descriptor's."""
    shape: gl.constexpr = _resized(COUNT, descriptor.block_type, ROWS, COLUMNS)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def allocate_words(COUNT: gl.constexpr, WORDS: gl.constexpr = 1):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.int32, [COUNT, WORDS], LAYOUT)


@gluon.jit
def allocate_wide_blocks(
    descriptor, COUNT: gl.constexpr, COLUMNS: gl.constexpr, TRANSPOSED: gl.constexpr
):
    """Each block has room for several of the descriptor's blocks, side by side."""
    shape: gl.constexpr = _widened(COUNT, descriptor.block_type, COLUMNS, TRANSPOSED)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def columns_of(wide_block, FIRST: gl.constexpr, descriptor, TRANSPOSED: gl.constexpr):
    """The columns of a wide block, from FIRST on, that one TMA copy moves."""
    AXIS: gl.constexpr = len(wide_block.shape) - 1 - TRANSPOSED
    return wide_block.slice(FIRST, descriptor.block_shape[AXIS], AXIS)


@gluon.jit
def place_of(descriptor, batch, row, column, TRANSPOSED: gl.constexpr):
    """The coordinates of the block at (row, column) of the matrices, or of their transposes."""
    if TRANSPOSED:
        return corner(descriptor, batch, column, row)
    else:
        return corner(descriptor, batch, row, column)


@gluon.jit
def acquire(pipeline, step):
    """Wait until a step's slot is free, and return it."""
    slot = slot_of(pipeline, step)
    wait(
        pipeline.free, slot, _phase_of(pipeline, step) ^ 1
    )  # the first use of a slot does not wait
    return slot


@gluon.jit
def acquire_for_loads(pipeline, step, descriptors):
    """Also return the slot's barrier, which now expects one load through each descriptor."""
    slot = acquire(pipeline, step)
    full = pipeline.full.memory.index(slot)
    mbarrier.expect(full, total_bytes(descriptors))
    return slot, full


@gluon.jit
def fill(pipeline, step, descriptor, place):
    """Load a step of a pipeline whose only TMA block is in its first buffer."""
    slot, full = acquire_for_loads(pipeline, step, (descriptor,))
    tma_load(descriptor, place, full, pipeline.buffers[0].index(slot))


@gluon.jit
def set_word(pipeline, step, NUMBER: gl.constexpr, value):
    """The slot must have been acquired."""
    word = gl.full([1], gl.cast(value, gl.int32), gl.int32, one_to_a_thread(gl.num_warps()))
    pipeline.buffers[NUMBER].index(slot_of(pipeline, step)).store(word)


@gluon.jit
def wait_for(pipeline, step, wanted=True):
    wait(pipeline.full, slot_of(pipeline, step), _phase_of(pipeline, step), wanted)


@gluon.jit
def block_of(pipeline, step, NUMBER: gl.constexpr, TRANSPOSED: gl.constexpr):
    block = as_matrix(pipeline.buffers[NUMBER].index(slot_of(pipeline, step)))
    if TRANSPOSED:
        return block.permute((1, 0))
    else:
        return block


@gluon.jit
def word_of(pipeline, step, NUMBER: gl.constexpr):
    word = pipeline.buffers[NUMBER].index(slot_of(pipeline, step))
    return gl.max(word.load(one_to_a_thread(gl.num_warps())), 0)


@gluon.jit
def release(pipeline, step, wanted=True, PROGRAMS: gl.constexpr = 1):
    """This does not wait for loads from the slot. Use their values first, or fence them."""
    arrive(pipeline.free, slot_of(pipeline, step), wanted, PROGRAMS)


@gluon.jit
def as_matrix(block):
    """Without the batch axes, which have size 1."""
    RANK: gl.constexpr = len(block.shape)
    return block.reshape([block.shape[RANK - 2], block.shape[RANK - 1]])


@gluon.jit
def slot_of(pipeline, step):
    return (gl.cast(step, gl.uint32) % pipeline.buffers[0].shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(pipeline, step):
    return (gl.cast(step, gl.uint32) // pipeline.buffers[0].shape[0] & 1).to(gl.int32)


@gluon.constexpr_function
def _widened(count, block_type, columns, transposed):
    shape = [count, *block_type.shape]
    shape[-1 - transposed] = columns
    return shape


@gluon.constexpr_function
def _resized(count, block_type, rows, columns):
    return [count, *block_type.shape[:-2], rows, columns]


@gluon.constexpr_function
def slot_bytes(buffers):
    """Of one block in each."""
    return sum(x.numel // x.shape[0] * x.dtype.primitive_bitwidth // 8 for x in buffers)


@gluon.constexpr_function
def total_bytes(descriptors):
    return sum(descriptor.block_type.nbytes for descriptor in descriptors)
