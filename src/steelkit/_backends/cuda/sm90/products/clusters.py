"""Clusters of two programs, 2i and 2i + 1, which can reach each other's shared memory.

Their pipelines move in step, and a stage is free only when the consumers of both have released it.
A block that both need is read from L2 once and multicast, by each producer in turn. That saves
bandwidth and power. With a SIZE of 1, these functions serve a program that is not in a cluster.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.sm90.barriers import assembly
from steelkit._backends.cuda.sm90.pipelines import acquire, tma_load

_MULTICAST_BEGINS = gl.constexpr(ptx.MULTICAST_BEGINS)
_MULTICAST_ENDS = gl.constexpr(ptx.MULTICAST_ENDS)
_SYNC = gl.constexpr("""
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
""")


@gluon.jit
def sync(SIZE: gl.constexpr):
    """Wait until the other program's barriers exist. Every warp must call this, idle ones too."""
    if SIZE == 2:
        assembly(_SYNC, ())


@gluon.jit
def multicast(SIZE: gl.constexpr, step, descriptor, place, barrier, block, wanted=True):
    """A TMA load into this block of each program, which signals this barrier of each."""
    if SIZE == 2:
        is_own_turn = (step ^ gl.program_id(0)) & 1 == 0
        assembly(_MULTICAST_BEGINS, ())
        tma_load(descriptor, place, barrier, block, is_own_turn & wanted)
        assembly(_MULTICAST_ENDS, ())
    else:
        tma_load(descriptor, place, barrier, block, wanted)


@gluon.jit
def producer_tail(SIZE: gl.constexpr, pipeline, steps):
    """A program must not exit until the other's last releases have reached its barriers."""
    if SIZE == 2:
        for step in range(steps, steps + pipeline.buffers[0].shape[0]):
            acquire(pipeline, step)
