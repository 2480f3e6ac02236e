"""How threads share a job. The loops are native code, so handing out work takes a microsecond.

The caller posts a job, and then claims tasks just as the workers do. It waits for tasks and not for
workers, so a worker that is asleep or descheduled costs nothing. Each thread first does its own
*share* of adjacent tasks, so repeated calls find their data in the same core's caches. Then it
steals from the others' shares. Idle workers spin briefly and then sleep. A caller that finds the
pool busy runs its whole job itself.

A pool may have no workers of its own, and hand each job to an OpenMP team instead.
"""

import enum
from collections.abc import Callable

from steelkit._backends.cpu.runtime.interrupts import Run, check_signals, is_stopped
from steelkit._backends.simd.control import loop, loop_while, when
from steelkit._backends.simd.float_mode import default_float_mode
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Pointer
from steelkit._backends.simd.routines import SharedWords, call_address, words_at
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    call,
    constant,
    larger,
    smaller,
)
from steelkit._ir.dtypes import DType

SHARE_WORDS = 16
_SPINS_BEFORE_SLEEP = 10_000  # some hundreds of microseconds: more than Python takes between calls
_SPINS_BEFORE_YIELD = 1_000


class Job(enum.IntEnum):
    """The words of a launch in a script. COUNT is where its `count` is passed, or -1."""

    BYTES, KERNEL, ITEMS, GRAIN, COUNT, WORDS = range(6)


class State(enum.IntEnum):
    """The words that threads share. Those with different writers lie 128 bytes apart."""

    THREADS, RETIRED, SUBMIT = range(3)
    GOMP_PARALLEL, OMP_GET_THREAD_NUM, JOIN_TEAM = range(3, 6)  # or zeros
    TAKEN = 16
    UNCLAIMED, JOB, MEMORY, SCRATCH, SCRATCH_BYTES = range(32, 37)
    UNFINISHED = 48
    SLEEPERS = 64
    MUTEX = 80  # 40 to 64 bytes, depending on the C library
    CONDITION = 96
    SHARES = 112  # the next task of each


class _PoolState(SharedWords):
    def pthread(self, function: str, *words: State | None) -> None:
        pointers = (
            Pointer("null") if word is None else self._words[word].pointer for word in words
        )
        call(f"pthread_{function}", "i32", *pointers)

    def wake_sleepers(self, wanted: Value) -> None:
        """Wake workers until at least `wanted` are awake."""
        with when(self[State.SLEEPERS] > 0):
            # A worker counts itself under the mutex, so it is waiting once the mutex is free.
            self.pthread("mutex_lock", State.MUTEX)
            self.pthread("mutex_unlock", State.MUTEX)
            wants_all = wanted >= self[State.THREADS] - 1
            with when(wants_all):
                self.pthread("cond_broadcast", State.CONDITION)
            with when(~wants_all):
                for _ in loop(self[State.THREADS] - 1 - self[State.SLEEPERS], wanted):
                    self.pthread("cond_signal", State.CONDITION)


def initialise_pool(pool: Value) -> None:
    state = _PoolState(pool)
    state.pthread("mutex_init", State.MUTEX, None)
    state.pthread("cond_init", State.CONDITION, None)


def retire_pool(pool: Value) -> None:
    state = _PoolState(pool)
    state[State.RETIRED] = 1
    state.wake_sleepers(state[State.THREADS])


def submit_job(
    pool: Value, job: Value, memory: Value, scratch: Value, scratch_bytes: Value
) -> None:
    """Each thread has `scratch_bytes` of `scratch`."""
    state = _PoolState(pool)
    has_pool = state.update("xchg", State.TAKEN, 1) == 0
    with when(~has_pool):
        run_alone(job, memory, scratch)
    with when(has_pool):
        threads, tasks = state[State.THREADS], words_at(memory)[Run.TASKS].load()
        for share in loop(0, threads):
            state.prepare(State.SHARES + share * SHARE_WORDS, share * tasks // threads)
        state.prepare(State.UNFINISHED, tasks)
        for word, value in enumerate((job, memory, scratch, scratch_bytes), State.JOB):
            state.prepare(word, value)
        state[State.UNCLAIMED] = tasks
        with when(state[State.GOMP_PARALLEL] != 0):
            call_address(state[State.GOMP_PARALLEL], state[State.JOIN_TEAM], pool, threads, 0)
        state.wake_sleepers(tasks - 1)
        _claim_tasks(state, 0)
        _await_tasks(state)
        state[State.TAKEN] = 0


def join_team(pool: Value) -> None:
    """What each thread of an OpenMP team does."""
    state = _PoolState(pool)
    thread = call_address(state[State.OMP_GET_THREAD_NUM]).to(DType.int32)
    _claim_tasks(state, thread.to(DType.int64))
    with when(thread == 0):  # the caller, which could not handle signals at OpenMP's barrier
        _await_tasks(state)


def work_in_pool(pool: Value, thread: Value) -> None:
    state = _PoolState(pool)

    def is_idle() -> Value:
        return (state[State.UNCLAIMED] <= 0) & (state[State.RETIRED] == 0)

    for _ in loop_while(lambda: state[State.RETIRED] == 0):
        _claim_tasks(state, thread)
        with when(_spin(is_idle, _SPINS_BEFORE_SLEEP)):
            state.pthread("mutex_lock", State.MUTEX)
            state.update("add", State.SLEEPERS, 1)
            with when(is_idle()):
                state.pthread("cond_wait", State.CONDITION, State.MUTEX)
            state.update("sub", State.SLEEPERS, 1)
            state.pthread("mutex_unlock", State.MUTEX)


def run_alone(job: Value, memory: Value, scratch: Value) -> None:
    tasks, task = words_at(memory)[Run.TASKS].load(), Variable(0)
    for _ in loop_while(lambda: (task.value < tasks) & ~is_stopped(memory)):
        _run_task(job, memory, task.value, scratch)
        task.value += 1
        with when(task.value < tasks):
            check_signals(memory)


def _run_task(job: Value, memory: Value, task: Value, scratch: Value) -> None:
    kernel, grain = (words_at(job)[word].load() for word in (Job.KERNEL, Job.GRAIN))
    first, slots = task * grain, memory + 8 * Run.SLOTS
    stop = smaller(first + grain, words_at(memory)[Run.ITEMS].load())
    with default_float_mode():
        call_address(kernel, job + 8 * Job.WORDS, slots, first, stop, scratch, memory)


def _spin(condition: Callable[[], Value], limit: int) -> Value:
    """Wait while `condition` holds, for at most `limit` rounds. Returns whether it gave up."""
    hint, arguments = current().target.spin_hint
    rounds = Variable(0)
    for _ in loop_while(lambda: condition() & (rounds.value < limit)):
        call(hint, "void", *(constant(argument, DType.int32) for argument in arguments))
        rounds.value += 1
    return rounds.value == limit


def _claim_tasks(state: _PoolState, thread: Index) -> None:
    for _ in loop_while(lambda: state[State.UNCLAIMED] > 0):
        # The job is read only after a claim, which keeps it from ending or being replaced.
        with when(state.update("sub", State.UNCLAIMED, 1) > 0):
            job, memory = state[State.JOB], state[State.MEMORY]
            task = _find_task(state, thread, words_at(memory)[Run.TASKS].load())
            _run_task(job, memory, task, state[State.SCRATCH] + thread * state[State.SCRATCH_BYTES])
            check_signals(memory)
            with when(is_stopped(memory)):
                withdrawn = larger(state.update("xchg", State.UNCLAIMED, 0), 0)
                state.update("sub", State.UNFINISHED, withdrawn)
            state.update("sub", State.UNFINISHED, 1)


def _await_tasks(state: _PoolState) -> None:
    for _ in loop_while(lambda: state[State.UNFINISHED] > 0):
        with when(_spin(lambda: state[State.UNFINISHED] > 0, _SPINS_BEFORE_YIELD)):
            call("sched_yield", "i32")
            check_signals(state[State.MEMORY])


def _find_task(state: _PoolState, thread: Index, tasks: Value) -> Value:
    """The next task of the first share that has one. A claim guarantees that one does."""
    threads, share, task = state[State.THREADS], Variable(thread), Variable(0)

    def is_exhausted() -> Value:
        task.value = state.update("add", State.SHARES + share.value * SHARE_WORDS, 1)
        return task.value >= (share.value + 1) * tasks // threads

    for _ in loop_while(is_exhausted):
        share.value = (share.value + 1) % threads
    return task.value
