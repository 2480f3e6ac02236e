"""Rings of shared memory, which a feeder fills and teams read.

Both sides count *steps* from the start of the kernel. Step s uses slot s % stages, and the parity
of s // stages is the phase of that slot's barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._cuda.kernels.matrices import corner
from steelkit._cuda.versions import tma_copies

tma_load, _ = tma_copies()


class Ring(NamedTuple):
    buffers: Any  # for each thing that a step brings, its place in every slot
    full: Any  # a barrier for each slot: the blocks have arrived
    free: Any  # likewise: every reader is done


@gluon.jit
def make_ring(descriptors, STAGES: gl.constexpr, READERS: gl.constexpr):
    buffers = ()
    for number in gl.static_range(len(descriptors)):
        buffers = buffers + (allocate_blocks(descriptors[number], STAGES),)
    return Ring(buffers, make_barriers(STAGES, 1), make_barriers(STAGES, READERS))


@gluon.jit
def allocate_blocks(descriptor, COUNT: gl.constexpr):
    shape: gl.constexpr = [COUNT] + descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(barriers.index(number), count=ARRIVALS)
    return barriers


@gluon.jit
def place_of(descriptor, batch, row, column, TRANSPOSED: gl.constexpr):
    """The coordinates of the block from (row, column) of the matrices, or of their transposes."""
    if TRANSPOSED:
        return corner(descriptor, batch, column, row)
    else:
        return corner(descriptor, batch, row, column)


@gluon.jit
def claim(ring, step):
    """A step's slot, once it is free."""
    slot = slot_of(ring, step)
    mbarrier.wait(ring.free.index(slot), _phase_of(ring, step) ^ 1)  # at first this passes at once
    return slot


@gluon.jit
def fill(ring, step, descriptors, places):
    slot = claim(ring, step)
    full = ring.full.index(slot)
    mbarrier.expect(full, _total_bytes(descriptors))
    for number in gl.static_range(len(descriptors)):
        tma_load(descriptors[number], places[number], full, ring.buffers[number].index(slot))


@gluon.jit
def wait_for(ring, step, wanted=True):
    mbarrier.wait(ring.full.index(slot_of(ring, step)), _phase_of(ring, step), pred=wanted)


@gluon.jit
def block_of(ring, step, NUMBER: gl.constexpr, TRANSPOSED: gl.constexpr):
    block = as_matrix(ring.buffers[NUMBER].index(slot_of(ring, step)))
    if TRANSPOSED:
        return block.permute((1, 0))
    else:
        return block


@gluon.jit
def release(ring, step, wanted=True):
    mbarrier.arrive(ring.free.index(slot_of(ring, step)), pred=wanted)


@gluon.jit
def as_matrix(block):
    """Without the batch axes, which have size 1."""
    RANK: gl.constexpr = len(block.shape)
    return block.reshape([block.shape[RANK - 2], block.shape[RANK - 1]])


@gluon.jit
def slot_of(ring, step):
    return (gl.cast(step, gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring, step):
    return (gl.cast(step, gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.constexpr_function
def _total_bytes(descriptors):
    return sum(descriptor.block_type.nbytes for descriptor in descriptors)
