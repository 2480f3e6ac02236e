"""The thread pool. Its loops are native code, so that handing out work takes about a microsecond.

The caller posts a job, and then claims tasks just as the workers do. It waits for tasks, never for
workers, so one that is asleep or descheduled costs nothing. Each thread has a *share* of adjacent
tasks, which it does before it helps with others': it so meets the same data call after call, in its
own caches. Idle workers spin briefly and then sleep. A caller that finds the pool taken runs its
whole job itself.
"""

import ctypes
import enum
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from steelkit import _threads
from steelkit._cpu.simd import compiler
from steelkit._cpu.simd.control import loop, loop_while, when
from steelkit._cpu.simd.function import Function, current
from steelkit._cpu.simd.memory import Pointer, Tensor
from steelkit._cpu.simd.target import host
from steelkit._cpu.simd.values import Index, Value, Variable, as_index, call, constant, smaller
from steelkit._dtypes import DType
from steelkit._integers import ceil_div, round_up

_PAGE_BYTES = 4096
_SHARE_WORDS = 16
_SPINS_BEFORE_SLEEP = 10_000  # some 200 microseconds: longer than Python takes between two calls
_SPINS_BEFORE_YIELD = 1_000


class _Job(enum.IntEnum):
    """The words of a job. The kernel's own follow them."""

    KERNEL, ITEMS, GRAIN, TASKS, SCRATCH_BYTES, WORDS = range(6)


class _State(enum.IntEnum):
    """The words that threads share. Those with different writers lie 128 bytes apart."""

    TAKEN = 0
    UNCLAIMED, JOB, SLOTS, ARENA, RETIRED, THREADS = range(16, 22)
    UNFINISHED = 32
    SLEEPERS = 48
    MUTEX = 64
    CONDITION = 80
    SHARES = 96  # the next task of each


def make_job(kernel: int, items: int, grain: int, scratch_bytes: int, words: bytes) -> bytes:
    stride = round_up(scratch_bytes, _PAGE_BYTES)
    return struct.pack("5q", kernel, items, grain, ceil_div(items, grain), stride) + words


def run(job: bytes, slots: bytes, scratch_bytes: int) -> None:
    pool = _pool
    if pool is None or pool.threads != _threads.count():
        pool = _replace_pool()
    arena = _arena
    needed = pool.threads * (scratch_bytes + _PAGE_BYTES)
    if arena.size < needed:
        arena.grow(needed)
    pool.submit(pool.state, job, slots, arena.address)


class _Arena(threading.local):
    """Scratch memory for all the threads that work on this thread's jobs. It goes when it does."""

    size = 0

    def grow(self, size: int) -> None:
        self._memory = np.zeros(size + _PAGE_BYTES, np.uint8)
        self.address = round_up(self._memory.ctypes.data, _PAGE_BYTES)
        self.size = size


class _Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.state = (ctypes.c_int64 * (_State.SHARES + threads * _SHARE_WORDS))()
        self.state[_State.THREADS] = threads
        self.submit = _native(_submit, 4)
        self.retire = functools.partial(_native(_retire, 1), self.state)
        _native(_initialise, 1)(self.state)
        # The frames of these threads keep the state alive, through the interpreter's exit too.
        for seat in range(1, threads):
            arguments = (self.state, seat)
            threading.Thread(None, _native(_work, 2), "steelkit", arguments, daemon=True).start()


_arena = _Arena()
_pool: _Pool | None = None


def _replace_pool() -> _Pool:
    global _pool
    with compiler.lock:
        if _pool is None or _pool.threads != _threads.count():
            old, _pool = _pool, _Pool(_threads.count())
            if old is not None:
                old.retire()
        return _pool


def _forget_pool() -> None:
    global _pool
    _pool = None


os.register_at_fork(after_in_child=_forget_pool)  # a child has none of the workers


@functools.cache
def _native(body: Callable[..., None], parameter_count: int) -> Any:
    """`body` compiled, as a function of words that releases the GIL."""
    function, name = Function(host()), f"pool{body.__name__}"
    parameters = [Value(DType.int64, 1, f"%word{number}") for number in range(parameter_count)]
    with function.emitting():
        body(_Shared(parameters[0]), *parameters[1:])
    address = compiler.load(name, function.module(name, ", ".join(map(str, parameters))), host())
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameter_count)(address)


# Everything below emits native code.


def _words_at(address: Value) -> Tensor:
    return Tensor(Pointer.from_address(address), DType.int64, [1])


class _Shared:
    """Access to the pool's state. All is sequentially consistent, so no wake-up can be lost."""

    def __init__(self, address: Value) -> None:
        self._words = _words_at(address)

    def __getitem__(self, word: Index) -> Value:
        return self._atomic(f"load atomic i64, {self._words[word].pointer} seq_cst, align 8")

    def __setitem__(self, word: Index, value: Index) -> None:
        self.update("xchg", word, value)

    def update(self, operation: str, word: Index, value: Index) -> Value:
        """Change a word, and return what it was."""
        pointer = self._words[word].pointer
        return self._atomic(f"atomicrmw {operation} {pointer}, {as_index(value)} seq_cst")

    def pthread(self, function: str, *words: _State | None) -> None:
        pointers = (
            Pointer("null") if word is None else self._words[word].pointer for word in words
        )
        call(f"pthread_{function}", "i32", *pointers)

    def wake_sleepers(self) -> None:
        with when(self[_State.SLEEPERS] > 0):
            # Whoever counted itself under the mutex is waiting by the time it is free.
            self.pthread("mutex_lock", _State.MUTEX)
            self.pthread("mutex_unlock", _State.MUTEX)
            self.pthread("cond_broadcast", _State.CONDITION)

    @staticmethod
    def _atomic(instruction: str) -> Value:
        return Value.emit(DType.int64, 1, instruction)


def _initialise(state: _Shared) -> None:
    state.pthread("mutex_init", _State.MUTEX, None)
    state.pthread("cond_init", _State.CONDITION, None)


def _retire(state: _Shared) -> None:
    state[_State.RETIRED] = 1
    state.wake_sleepers()


def _submit(state: _Shared, job: Value, slots: Value, arena: Value) -> None:
    words = _words_at(job)
    tasks = words[_Job.TASKS].load()
    has_pool = Variable(constant(False, DType.bool))
    with when(tasks > 1):
        has_pool.value = state.update("xchg", _State.TAKEN, 1) == 0
    with when(~has_pool.value):
        _run_items(words, slots, 0, words[_Job.ITEMS].load(), arena)
    with when(has_pool.value):
        state[_State.JOB], state[_State.SLOTS], state[_State.ARENA] = job, slots, arena
        threads = state[_State.THREADS]
        for share in loop(0, threads):
            state[_State.SHARES + share * _SHARE_WORDS] = share * tasks // threads
        state[_State.UNFINISHED] = tasks
        state[_State.UNCLAIMED] = tasks
        state.wake_sleepers()
        _claim_tasks(state, 0)
        for _ in loop_while(lambda: state[_State.UNFINISHED] > 0):
            _spin(lambda: state[_State.UNFINISHED] > 0, _SPINS_BEFORE_YIELD)
            with when(state[_State.UNFINISHED] > 0):
                call("sched_yield", "i32")
        state[_State.TAKEN] = 0


def _work(state: _Shared, seat: Value) -> None:
    def is_idle() -> Value:
        return (state[_State.UNCLAIMED] <= 0) & (state[_State.RETIRED] == 0)

    for _ in loop_while(lambda: state[_State.RETIRED] == 0):
        _claim_tasks(state, seat)
        with when(_spin(is_idle, _SPINS_BEFORE_SLEEP)):
            state.pthread("mutex_lock", _State.MUTEX)
            state.update("add", _State.SLEEPERS, 1)
            with when(is_idle()):
                state.pthread("cond_wait", _State.CONDITION, _State.MUTEX)
            state.update("sub", _State.SLEEPERS, 1)
            state.pthread("mutex_unlock", _State.MUTEX)


def _spin(condition: Callable[[], Value], limit: int) -> Value:
    """Wait while `condition` holds, for at most `limit` rounds. True if they ran out."""
    hint, arguments = current().target.spin_hint
    rounds = Variable(0)
    for _ in loop_while(lambda: condition() & (rounds.value < limit)):
        call(hint, "void", *(constant(argument, DType.int32) for argument in arguments))
        rounds.value += 1
    return rounds.value == limit


def _claim_tasks(state: _Shared, seat: Index) -> None:
    for _ in loop_while(lambda: state[_State.UNCLAIMED] > 0):
        # The job is read only after a claim, which keeps it from ending or being replaced.
        with when(state.update("sub", _State.UNCLAIMED, 1) > 0):
            words = _words_at(state[_State.JOB])
            items, grain, tasks, scratch_bytes = (
                words[word].load()
                for word in (_Job.ITEMS, _Job.GRAIN, _Job.TASKS, _Job.SCRATCH_BYTES)
            )
            first = _find_task(state, seat, tasks) * grain
            scratch = state[_State.ARENA] + seat * scratch_bytes
            _run_items(words, state[_State.SLOTS], first, smaller(first + grain, items), scratch)
            state.update("sub", _State.UNFINISHED, 1)


def _find_task(state: _Shared, seat: Index, tasks: Value) -> Value:
    """The next task of the first share that has one. A claim guarantees that one does."""
    threads, share, task = state[_State.THREADS], Variable(seat), Variable(0)

    def is_exhausted() -> Value:
        task.value = state.update("add", _State.SHARES + share.value * _SHARE_WORDS, 1)
        return task.value >= (share.value + 1) * tasks // threads

    for _ in loop_while(is_exhausted):
        share.value = (share.value + 1) % threads
    return task.value


def _run_items(job: Tensor, slots: Value, first: Index, stop: Value, scratch: Value) -> None:
    kernel = Pointer.from_address(job[_Job.KERNEL].load())
    slots_at, scratch_at = Pointer.from_address(slots), Pointer.from_address(scratch)
    arguments = (job[_Job.WORDS].pointer, slots_at, as_index(first), stop, scratch_at)
    current().statement(f"call void {kernel.name}({', '.join(map(str, arguments))})")
