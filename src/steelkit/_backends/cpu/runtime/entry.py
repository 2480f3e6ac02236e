"""The step from Python into kernels: a built-in function, generated like the kernels themselves.

It follows a *script*, which says how to read each slot of a call and holds the jobs to run.

It works in one block of memory. From its first whole page, that holds a Run and the words read from
the slots, then each thread's scratch, and then the arena.
"""

import enum
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

from steelkit._backends import slots
from steelkit._backends.cpu.runtime import interrupts, workers
from steelkit._backends.cpu.runtime.interrupts import Run, Stop
from steelkit._backends.cpu.runtime.workers import Job, State
from steelkit._backends.simd.control import loop, loop_while, when
from steelkit._backends.simd.python import api, field_of
from steelkit._backends.simd.routines import Cursor, call_address, words_at
from steelkit._backends.simd.values import Value, Variable, as_index
from steelkit._backends.slots import Reading
from steelkit._integers import ceil_div, round_up

PAGE_BYTES = 4096


class _Header(enum.IntEnum):
    """The first words of a script. A Reading and its slot follow for each word, then the jobs."""

    BYTES, WORD_COUNT, WORDS_BYTES, SCRATCH_BYTES, ARENA_BYTES, READINGS = range(6)


def script_words(
    readings: Sequence[tuple[Reading, int]], jobs: Sequence[Sequence[float]], arena_bytes: int
) -> tuple[list[float], list[int]]:
    """A script that still lacks its kernels, and the place of each job in it."""
    body: list[float] = [word for pair in readings for word in pair]
    starts = []
    for job in jobs:
        starts.append(_Header.READINGS + len(body))
        body += job
    sizes = (round_up(x, PAGE_BYTES) for x in (8 * (Run.SLOTS + len(readings)), 0, arena_bytes))
    return [8 * (_Header.READINGS + len(body)), len(readings), *sizes, *body], starts


def set_kernel(script: MutableSequence[Any], job: int, address: int, scratch_bytes: int) -> None:
    script[job + Job.KERNEL] = address
    needed = round_up(scratch_bytes, PAGE_BYTES)
    script[_Header.SCRATCH_BYTES] = max(script[_Header.SCRATCH_BYTES], needed)


def follow_script(unused_module: Value, arguments: Value, unused_count: Value) -> Value:
    """It takes the script, the slots, `Library.address`, a NumPy block, and a pool's address or 0.

    It returns 0 when all is done. If the block is too small, it returns the size that it needs. If
    a kernel fails or is missing, it returns the Run as bytes.
    """
    text, given, address_of, block, address = Cursor(arguments).take(5)
    script, pool = api("PyBytes_AsString", text), api("PyLong_AsVoidPtr", address)
    memory, result = first_page(field_of(block, 0)), Variable(0)
    arena, needed = lay_out(script, pool)
    fits = needed <= words_at(memory)[Run.BYTES].load()
    with when(~fits):
        result.value = api("PyLong_FromLong", needed)
    with when(fits):
        read_slots(
            script, memory, lambda how, at: slots.read(how, at, given, memory + arena, address_of)
        )
        thread = api("PyEval_SaveThread")
        run_jobs(script, memory, pool)
        api("PyEval_RestoreThread", thread)
        # After a signal the result stays null, which raises the handler's exception.
        stop = words_at(memory)[Run.STOP].load()
        with when(stop == Stop.NONE):
            result.value = api("PyLong_FromLong", 0)
        with when(stop > Stop.SIGNAL):
            result.value = api("PyBytes_FromStringAndSize", memory, 8 * Run.SLOTS)
    return result.value


def first_page(address: Value) -> Value:
    return (address + (PAGE_BYTES - 1)) & -PAGE_BYTES


def lay_out(script: Value, pool: Value) -> tuple[Value, Value]:
    """Where the arena starts in the memory, and where it ends."""
    header, threads = words_at(script), Variable(1)
    with when(pool != 0):
        threads.value = words_at(pool)[State.THREADS].load()
    arena = (
        header[_Header.WORDS_BYTES].load() + threads.value * header[_Header.SCRATCH_BYTES].load()
    )
    return arena, arena + header[_Header.ARENA_BYTES].load()


def read_slots(script: Value, memory: Value, read: Callable[[Value, Value], Value]) -> None:
    """`read` gives the word for a Reading and its slot."""
    readings = Cursor(script + 8 * _Header.READINGS)
    for number in loop(0, words_at(script)[_Header.WORD_COUNT].load()):
        word = read(*readings.take(2))
        words_at(memory)[Run.SLOTS + number].store(word)


def run_jobs(script: Value, memory: Value, pool: Value) -> None:
    size, word_count, words_bytes, scratch_bytes = (words_at(script)[x].load() for x in range(4))
    run, scratch, end = words_at(memory), memory + words_bytes, script + size
    job, number = Variable(script + 8 * _Header.READINGS + 16 * word_count), Variable(0)
    interrupts.begin(memory)
    for _ in loop_while(lambda: (job.value < end) & ~interrupts.is_stopped(memory)):
        words = words_at(job.value)
        items, count = Variable(words[Job.ITEMS].load()), words[Job.COUNT].load()
        with when(count >= 0):
            items.value = words_at(run[Run.SLOTS + count].load())[0].load()
        tasks = ceil_div(items.value, words[Job.GRAIN].load())
        for word, value in enumerate((number.value, items.value, tasks), Run.JOB):
            run[word].store(value)
        with when((tasks > 0) & (words[Job.KERNEL].load() == 0)):
            run[Run.STOP].store(as_index(Stop.NO_KERNEL))
        is_shared = (pool != 0) & (tasks > 1) & ~interrupts.is_stopped(memory)
        with when(is_shared):
            submit = words_at(pool)[State.SUBMIT].load()
            call_address(submit, pool, job.value, memory, scratch, scratch_bytes)
        with when(~is_shared):
            workers.run_alone(job.value, memory, scratch)
        job.value, number.value = job.value + words[Job.BYTES].load(), number.value + 1
        with when(job.value < end):
            interrupts.check_signals(memory)
