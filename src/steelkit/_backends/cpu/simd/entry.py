"""The step from Python into kernels: a built-in function, generated like the kernels themselves.

It follows a *script*, which says how to read each slot of a call and holds the jobs to run. It
costs an eighth of a call through ctypes, and finds NumPy's addresses by itself. It uses only
CPython's stable ABI.
"""

import ctypes
import enum
import functools
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from steelkit._backends.cpu.simd import interrupts, routines, target, workers
from steelkit._backends.cpu.simd.compiler import Compiled
from steelkit._backends.cpu.simd.control import loop, loop_while, when
from steelkit._backends.cpu.simd.interrupts import Run
from steelkit._backends.cpu.simd.pool import Pool
from steelkit._backends.cpu.simd.routines import call_address, words_at
from steelkit._backends.cpu.simd.values import Index, Value, Variable, as_index, call
from steelkit._backends.cpu.simd.workers import Job, State
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.library import DATA_POINTER_OFFSET

_PAGE_BYTES = 4096
_METH_FASTCALL = 0x80


class Reading(enum.IntEnum):
    """What a slot holds."""

    NUMPY_ARRAY, INTEGER, FLOAT = range(3)


class _Header(enum.IntEnum):
    """The first words of a script. A slot and its Reading follow for each word, then the jobs."""

    BYTES, WORD_COUNT, WORDS_BYTES, SCRATCH_BYTES, READINGS = range(5)


class Script:
    """Memory for a run is a Run and the words read from the slots, then each thread's scratch."""

    def __init__(
        self,
        readings: Sequence[tuple[int, Reading]],
        jobs: Sequence[bytes],
        kernels: Sequence[Compiled],
    ) -> None:
        self._kernels = kernels  # the jobs have only their addresses
        words_bytes = round_up(8 * (Run.SLOTS + len(readings)), _PAGE_BYTES)
        scratch_bytes = round_up(max(kernel.scratch_bytes for kernel in kernels), _PAGE_BYTES)
        body = b"".join([*(struct.pack("2q", *pair) for pair in readings), *jobs])
        sizes = len(readings), words_bytes, scratch_bytes
        self._text = struct.pack("4q", 8 * _Header.READINGS + len(body), *sizes) + body

    def runner(self, find_pool: Callable[[], Pool] | None) -> Callable[[list[Any]], None]:
        """The function that runs the jobs on a call's slots. With no pool, the caller does."""
        enter = _built_in()

        def run_alone(slots: list[Any]) -> None:
            while needed := enter(self._text, slots, _memory.block, 0):
                _memory.replace(needed)

        if find_pool is None:
            return run_alone

        def run_in_pool(slots: list[Any]) -> None:
            pool = find_pool()
            while needed := enter(self._text, slots, _memory.block, pool.address):
                _memory.replace(needed)

        return run_in_pool


class _Memory(threading.local):
    """For all the threads that work on this thread's jobs. It goes when this thread does.

    A run holds its block as an argument: at exit, Python drops these even for a busy daemon.
    """

    block = np.zeros(2 * _PAGE_BYTES, np.uint8)  # used from its first whole page; this has 0 BYTES

    def replace(self, size: int) -> None:
        block = np.empty(size + _PAGE_BYTES, np.uint8)  # for which NumPy asks for huge pages
        run = np.ndarray(Run.SLOTS, np.uint64, block, -block.ctypes.data % _PAGE_BYTES)
        run[Run.BYTES], run[Run.MAIN_THREAD] = size, threading.main_thread().ident
        self.block = block


_memory = _Memory()
os.register_at_fork(after_in_child=lambda: vars(_memory).clear())  # its main thread may be another


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )


_DEFINITION = _PyMethodDef(b"run_kernels", None, _METH_FASTCALL, None)  # outlives its function


@functools.cache
def _built_in() -> Callable[[bytes, list[Any], np.ndarray, int], int]:
    _DEFINITION.address = routines.address_of(follow_script, target.host())
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(ctypes.addressof(_DEFINITION), None, None)  # type: ignore[no-any-return]


def _python(function: str, *words: Index) -> Value:
    return Value(DType.int64, 1, call(function, "i64", *map(as_index, words)))


def follow_script(unused_module: Value, arguments: Value, unused_count: Value) -> Value:
    """Called as run_kernels(script, slots, a block of memory, the address of a pool or 0).

    Returns 0, or, having done nothing, the bytes of memory that it needs.
    """
    text, slots, block, address = (words_at(arguments)[number].load() for number in range(4))
    script, pool = _python("PyBytes_AsString", text), _python("PyLong_AsVoidPtr", address)
    memory = (_data_of(block) + (_PAGE_BYTES - 1)) & -_PAGE_BYTES
    header, threads, result = words_at(script), Variable(1), Variable(0)
    with when(pool != 0):
        threads.value = words_at(pool)[State.THREADS].load()
    needed = header[_Header.WORDS_BYTES].load()
    needed += threads.value * header[_Header.SCRATCH_BYTES].load()
    fits = needed <= words_at(memory)[Run.BYTES].load()
    with when(~fits):
        result.value = _python("PyLong_FromLong", needed)
    with when(fits):
        _read_slots(script, slots, memory)
        _run_jobs(script, memory, pool)
        with when(~interrupts.is_stopped(memory)):  # else null, for the handler's exception
            result.value = _python("PyLong_FromLong", 0)
    return result.value


def _read_slots(script: Value, slots: Value, memory: Value) -> None:
    readings = words_at(script)[_Header.READINGS :]
    for number in loop(0, words_at(script)[_Header.WORD_COUNT].load()):
        item = _python("PyList_GetItem", slots, readings[2 * number].load())
        words_at(memory)[Run.SLOTS + number].store(_read(item, readings[2 * number + 1].load()))


def _run_jobs(script: Value, memory: Value, pool: Value) -> None:
    size, word_count, words_bytes, scratch_bytes = (
        words_at(script)[word].load() for word in range(_Header.READINGS)
    )
    scratch, end = memory + words_bytes, script + size
    job = Variable(script + 8 * _Header.READINGS + 16 * word_count)
    interrupts.begin(memory)
    thread = _python("PyEval_SaveThread")
    for _ in loop_while(lambda: (job.value < end) & ~interrupts.is_stopped(memory)):
        words = words_at(job.value)
        is_shared = (pool != 0) & (words[Job.TASKS].load() > 1)
        with when(is_shared):
            submit = words_at(pool)[State.SUBMIT].load()
            call_address(submit, pool, job.value, memory, scratch, scratch_bytes)
        with when(~is_shared):
            workers.run_alone(job.value, memory, scratch)
        job.value += words[Job.BYTES].load()
        with when(job.value < end):
            interrupts.check_signals(memory)
    call("PyEval_RestoreThread", "void", thread)


def _data_of(array: Value) -> Value:
    address: Value = words_at(array + DATA_POINTER_OFFSET)[0].load()
    return address


def _read(item: Value, reading: Value) -> Value:
    word = Variable(0)
    with when(reading == Reading.NUMPY_ARRAY):
        word.value = _data_of(item)
    with when(reading == Reading.INTEGER):
        word.value = _python("PyLong_AsUnsignedLongLongMask", item)
    with when(reading == Reading.FLOAT):
        number = Value(DType.float64, 1, call("PyFloat_AsDouble", "double", item))
        word.value = number.bits_as(DType.int64)
    return word.value
