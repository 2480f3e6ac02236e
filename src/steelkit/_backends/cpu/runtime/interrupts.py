"""Stopping a run early: for Ctrl-C, or because a kernel has found a bad value.

The main thread lets Python's signal handlers run between its tasks. The other threads work on
meanwhile. If a handler raises, each thread stops at the end of its task or at a `checkpoint`, and
the call ends with that exception. Otherwise the result is as if nothing had happened.
"""

import enum
import time

from steelkit._backends.simd.control import when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Pointer, Tensor
from steelkit._backends.simd.routines import SharedWords
from steelkit._backends.simd.values import Index, Value, call, constant
from steelkit._ir.dtypes import DType

# Taking the GIL from a busy thread costs 5 ms, so it cannot be done much more often.
_NANOSECONDS_BETWEEN_CHECKS = 100_000_000
_KERNELS_MEMORY = Value(DType.int64, 1, "%memory")  # a parameter of every kernel


class Run(enum.IntEnum):
    """The first words of a run's memory. The slots follow them."""

    BYTES, MAIN_THREAD, NEXT_CHECK, STOP = range(4)
    JOB, ITEMS, TASKS = range(4, 7)  # the number of the current job, and its size in this run
    ERROR, IS_UNSIGNED, VALUES = range(7, 10)  # from `fail`
    SLOTS = 16


class Stop(enum.IntEnum):
    NONE, SIGNAL, ERROR, NO_KERNEL = range(4)


def begin(memory: Value) -> None:
    run = SharedWords(memory)
    run.prepare(Run.NEXT_CHECK, 0)
    run.prepare(Run.STOP, Stop.NONE)


def is_stopped(memory: Value) -> Value:
    return SharedWords(memory)[Run.STOP] != Stop.NONE


def check_signals(memory: Value) -> None:
    """Any thread may call this at any rate. The first call of a run only starts the clock."""
    run = SharedWords(memory)
    is_main = Value(DType.int64, 1, call("pthread_self", "i64")) == run[Run.MAIN_THREAD]
    with when(is_main & ~is_stopped(memory)):
        due = run[Run.NEXT_CHECK]
        with when(_nanoseconds() >= due):
            with when(due != 0):
                _run_handlers(run)
            run.prepare(Run.NEXT_CHECK, _nanoseconds() + _NANOSECONDS_BETWEEN_CHECKS)


def checkpoint() -> None:
    """Handles signals inside a long item, and returns from the kernel if the run is stopped.

    It calls the C library, so it belongs outside the loops that keep vectors in registers.
    """
    check_signals(_KERNELS_MEMORY)
    with when(is_stopped(_KERNELS_MEMORY)):
        _return()


def fail(error: int, *values: Value) -> None:
    """End a launch of one item, and the run. The call raises `errors[error].format(*values)`."""
    assert len(values) <= Run.SLOTS - Run.VALUES
    run, is_unsigned = SharedWords(_KERNELS_MEMORY), any(not x.dtype.is_signed for x in values)
    words: list[Index] = [error, int(is_unsigned), *(value.to(DType.int64) for value in values)]
    for at, word in enumerate(words, Run.ERROR):
        run.prepare(at, word)
    run[Run.STOP] = Stop.ERROR
    _return()


def _return() -> None:
    current().statement(f"ret void\n{current().label('never')}:")


def _run_handlers(run: SharedWords) -> None:
    size = run.update("xchg", Run.BYTES, 0)  # so that a handler's own call gets another block
    held = Value(DType.int32, 1, call("PyGILState_Ensure", "i32"))
    with when(Value(DType.int32, 1, call("PyErr_CheckSignals", "i32")) != 0):
        run[Run.STOP] = Stop.SIGNAL
    call("PyGILState_Release", "void", held)
    run[Run.BYTES] = size


def _nanoseconds() -> Value:
    timespec = Pointer(current().stack_slot("[2 x i64]"))
    call("clock_gettime", "i32", constant(time.CLOCK_MONOTONIC, DType.int32), timespec)
    seconds, nanoseconds = (Tensor(timespec, DType.int64, [1])[word].load() for word in range(2))
    total: Value = seconds * 10**9 + nanoseconds
    return total
