"""Barriers in shared memory (mbarriers), which each warp waits on and arrives at by itself.

Triton synchronises the whole warpgroup around each of Gluon's own barrier operations. So these are
written in assembly, on an address that `ptx.amend` fills in.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._backends.cuda import ptx

_BARRIER_BYTES = gl.constexpr(8)
_ADDRESS = gl.constexpr(ptx.BARRIER_ADDRESS)

_INIT = gl.constexpr("""{
    .reg .pred first;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared::cta.b64 [$1], $2;
}""")
_WAIT = gl.constexpr("""{
    .reg .pred done;
    setp.eq.u32 done, $3, 0;
    @done bra.uni over;
    again:
    mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
    @!done bra.uni again;
    over:
}""")
_ARRIVE = gl.constexpr("""{
    .reg .pred arrives;
    .reg .u32 lane;
    mov.u32 lane, %laneid;
    setp.lt.u32 arrives, lane, $2;
    @arrives mbarrier.arrive.shared::cta.b64 _, [$1];
}""")
_EXPECT = gl.constexpr("""{
    .reg .pred arrives;
    elect.sync _|arrives, -1;
    @arrives mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;
}""")
_EXPECT_COPIES = gl.constexpr("cp.async.mbarrier.arrive.shared::cta.b64 [$1];")
_MEET = gl.constexpr("bar.warp.sync -1;")
_ARRIVE_IN_CLUSTER = gl.constexpr("""{
    .reg .pred arrives;
    .reg .u32 lane, barrier;
    mov.u32 lane, %laneid;
    setp.lt.u32 arrives, lane, $2;
    @arrives mapa.shared::cluster.u32 barrier, $1, lane;
    @arrives mbarrier.arrive.shared::cluster.b64 _, [barrier];
}""")


class Barriers(NamedTuple):
    memory: Any
    address: Any


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    mbarrier.init(memory.index(0), count=ARRIVALS)
    address = assembly(_ADDRESS, ())
    for number in gl.static_range(1, COUNT):
        assembly(_INIT, (address + number * _BARRIER_BYTES, ARRIVALS))
    return Barriers(memory, address)


@gluon.jit
def keep(barriers):
    """Call this at the end, even for unused ones, or Triton reuses their memory.

    A barrier that has been initialised may overwrite its memory at any later time.
    """
    barriers.memory._keep_alive()


@gluon.jit
def wait(barriers, number, phase, wanted=True):
    assembly(_WAIT, (barriers.address + number * _BARRIER_BYTES, phase, wanted))


@gluon.jit
def arrive(barriers, number, wanted=True, PROGRAMS: gl.constexpr = 1):
    """Each warp arrives once. If PROGRAMS is 2, it does so in both programs of the cluster."""
    arguments = (barriers.address + number * _BARRIER_BYTES, gl.where(wanted, PROGRAMS, 0))
    assembly(_ARRIVE if PROGRAMS == 1 else _ARRIVE_IN_CLUSTER, arguments)


@gluon.jit
def meet():
    """The warp's threads wait for one another, so that one can arrive for the stores of all."""
    assembly(_MEET, ())


@gluon.jit
def expect(barriers, number, byte_count):
    """For a lone warp: arrive, and hold the phase open until TMA has brought so many bytes."""
    assembly(_EXPECT, (barriers.address + number * _BARRIER_BYTES, byte_count))


@gluon.jit
def expect_copies(barriers, number):
    """Hold the phase open until each thread's `cp.async`s have landed. This is not an arrival."""
    assembly(_EXPECT_COPIES, (barriers.address + number * _BARRIER_BYTES,))


@gluon.jit
def assembly(CODE: gl.constexpr, arguments):
    """Run by every thread, with an int32 result in $0 and int32 arguments from $1."""
    words = [gl.cast(argument, gl.int32) for argument in arguments]
    return gl.inline_asm_elementwise(CODE, _constraints(len(words)), words, gl.int32, False, 1)


@gluon.constexpr_function
def _constraints(arguments):
    """The memory clobber keeps LLVM from moving a shared load past a wait or an arrival."""
    return "=r" + ",r" * arguments + ",~{memory}"
