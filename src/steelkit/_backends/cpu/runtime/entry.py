"""The step from Python into kernels: a built-in function, generated like the kernels themselves.

It follows a *script*, which says how to read each slot of a call and holds the jobs to run. It
costs an eighth of a call through ctypes, and uses only CPython's stable ABI.

It works in one block of memory. From its first whole page, that holds a Run and the words read from
the slots, then each thread's scratch, and then the arena.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

from steelkit._backends.cpu.runtime import interrupts, workers
from steelkit._backends.cpu.runtime.interrupts import Run, Stop
from steelkit._backends.cpu.runtime.workers import Job, State
from steelkit._backends.simd import routines, target
from steelkit._backends.simd.control import loop, loop_while, when
from steelkit._backends.simd.routines import call_address, words_at
from steelkit._backends.simd.values import Index, Value, Variable, as_index, call
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.library import DATA_POINTER_OFFSET

PAGE_BYTES = 4096
_METH_FASTCALL = 0x80


class Reading(enum.IntEnum):
    """What a slot holds. ARENA comes with an offset into the arena instead of a slot."""

    NUMPY_ARRAY, INTEGER, FLOAT, ARENA = range(4)


class _Header(enum.IntEnum):
    """The first words of a script. A slot and its Reading follow for each word, then the jobs."""

    BYTES, WORD_COUNT, WORDS_BYTES, SCRATCH_BYTES, ARENA_BYTES, READINGS = range(6)


def script_words(
    readings: Sequence[tuple[int, Reading]], jobs: Sequence[Sequence[float]], arena_bytes: int
) -> tuple[list[float], list[int]]:
    """A script that still lacks its kernels, and the place of each job in it."""
    body: list[float] = [word for slot, reading in readings for word in (slot, reading.value)]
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


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )


_DEFINITION = _PyMethodDef(b"run_kernels", None, _METH_FASTCALL, None)  # outlives its function


@functools.cache
def built_in() -> Callable[[bytes, list[Any], Any, int], int | bytes]:
    _DEFINITION.address = routines.address_of(follow_script, target.host())
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(ctypes.addressof(_DEFINITION), None, None)  # type: ignore[no-any-return]


def _python(function: str, *words: Index) -> Value:
    return Value(DType.int64, 1, call(function, "i64", *map(as_index, words)))


def follow_script(unused_module: Value, arguments: Value, unused_count: Value) -> Value:
    """Called as run_kernels(script, slots, a NumPy block of memory, the address of a pool or 0).

    It returns 0 when all is done. If the block is too small, it returns the size that it needs. If
    a kernel fails or is missing, it returns the Run as bytes.
    """
    text, slots, block, address = (words_at(arguments)[number].load() for number in range(4))
    script, pool = _python("PyBytes_AsString", text), _python("PyLong_AsVoidPtr", address)
    memory = (_data_of(block) + (PAGE_BYTES - 1)) & -PAGE_BYTES
    header, threads, result = words_at(script), Variable(1), Variable(0)
    with when(pool != 0):
        threads.value = words_at(pool)[State.THREADS].load()
    arena = (
        header[_Header.WORDS_BYTES].load() + threads.value * header[_Header.SCRATCH_BYTES].load()
    )
    needed = arena + header[_Header.ARENA_BYTES].load()
    fits = needed <= words_at(memory)[Run.BYTES].load()
    with when(~fits):
        result.value = _python("PyLong_FromLong", needed)
    with when(fits):
        readings = header[_Header.READINGS :]
        for number in loop(0, header[_Header.WORD_COUNT].load()):
            word = _read(slots, memory + arena, *(readings[2 * number + x].load() for x in (0, 1)))
            words_at(memory)[Run.SLOTS + number].store(word)
        _run_jobs(script, memory, pool)
        # After a signal the result stays null, which raises the handler's exception.
        stop = words_at(memory)[Run.STOP].load()
        with when(stop == Stop.NONE):
            result.value = _python("PyLong_FromLong", 0)
        with when(stop > Stop.SIGNAL):
            result.value = _python("PyBytes_FromStringAndSize", memory, 8 * Run.SLOTS)
    return result.value


def _run_jobs(script: Value, memory: Value, pool: Value) -> None:
    size, word_count, words_bytes, scratch_bytes = (words_at(script)[x].load() for x in range(4))
    run, scratch, end = words_at(memory), memory + words_bytes, script + size
    job, number = Variable(script + 8 * _Header.READINGS + 16 * word_count), Variable(0)
    interrupts.begin(memory)
    thread = _python("PyEval_SaveThread")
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
    call("PyEval_RestoreThread", "void", thread)


def _data_of(array: Value) -> Value:
    address: Value = words_at(array + DATA_POINTER_OFFSET)[0].load()
    return address


def _read(slots: Value, arena: Value, slot: Value, reading: Value) -> Value:
    word = Variable(arena + slot)
    with when(reading != Reading.ARENA):
        item = _python("PyList_GetItem", slots, slot)
        with when(reading == Reading.NUMPY_ARRAY):
            word.value = _data_of(item)
        with when(reading == Reading.INTEGER):
            word.value = _python("PyLong_AsUnsignedLongLongMask", item)
        with when(reading == Reading.FLOAT):
            number = Value(DType.float64, 1, call("PyFloat_AsDouble", "double", item))
            word.value = number.bits_as(DType.int64)
    return word.value
