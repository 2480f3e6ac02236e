"""A *pair* is a cluster of two programs, 2i and 2i + 1, which reach each other's shared memory.

Their rings move in step, and a slot is free only when the readers of both are done with it. A block
that both need is read from L2 once, by each feeder in turn, which saves bandwidth and power.

With PROGRAMS of 1, these functions serve a program that is alone.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.sm90.barriers import assembly
from steelkit._backends.cuda.sm90.pipelines import acquire, tma_load

_MULTICAST_BEGINS = gl.constexpr(ptx.MULTICAST_BEGINS)
_MULTICAST_ENDS = gl.constexpr(ptx.MULTICAST_ENDS)
_MEET = gl.constexpr("""
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
""")


@gluon.jit
def meet(PROGRAMS: gl.constexpr):
    """Wait until the partner's barriers exist. Every warp of both must call this, idle ones too."""
    if PROGRAMS == 2:
        assembly(_MEET, ())


@gluon.jit
def load_for(PROGRAMS: gl.constexpr, step, descriptor, place, barrier, block):
    """A TMA load into this block of each program, which counts on this barrier of each."""
    if PROGRAMS == 2:
        is_own_turn = (step ^ gl.program_id(0)) & 1 == 0
        assembly(_MULTICAST_BEGINS, ())
        tma_load(descriptor, place, barrier, block, is_own_turn)
        assembly(_MULTICAST_ENDS, ())
    else:
        tma_load(descriptor, place, barrier, block)


@gluon.jit
def part_ways(PROGRAMS: gl.constexpr, ring, steps):
    """A feeder must stay until the partner's last releases have reached it."""
    if PROGRAMS == 2:
        for step in range(steps, steps + ring.buffers[0].shape[0]):
            acquire(ring, step)
