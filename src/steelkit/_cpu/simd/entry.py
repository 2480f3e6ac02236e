"""The step from Python into kernels: a built-in function, generated like the kernels themselves.

It follows a *script*, which says how to read each slot of a call and holds the jobs to run. It
costs an eighth of a call through ctypes, and finds NumPy's addresses by itself. It uses only
CPython's stable ABI.
"""

import ctypes
import enum
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from steelkit._arrays.numpy_arrays import DATA_POINTER_OFFSET
from steelkit._cpu.simd import routines, target
from steelkit._cpu.simd.control import loop, loop_while, when
from steelkit._cpu.simd.pool import Pool
from steelkit._cpu.simd.routines import call_address, words_at
from steelkit._cpu.simd.values import Index, Value, Variable, as_index, call
from steelkit._cpu.simd.workers import Job, State, run_items
from steelkit._dtypes import DType
from steelkit._integers import round_up

_PAGE_BYTES = 4096
_METH_FASTCALL = 0x80


class Reading(enum.IntEnum):
    """What a slot holds."""

    NUMPY_ARRAY, INTEGER, FLOAT = range(3)


class _Header(enum.IntEnum):
    """The first words of a script. A slot and its Reading follow for each word, then the jobs."""

    BYTES, WORD_COUNT, WORDS_BYTES, SCRATCH_BYTES, READINGS = range(5)


class Script:
    """Memory for a run is the words that were read from the slots, then each thread's scratch."""

    def __init__(
        self, readings: Sequence[tuple[int, Reading]], jobs: Sequence[bytes], scratch_bytes: int
    ) -> None:
        self._words_bytes = round_up(8 * len(readings), _PAGE_BYTES)
        self._scratch_bytes = round_up(scratch_bytes, _PAGE_BYTES)
        body = b"".join([*(struct.pack("2q", *pair) for pair in readings), *jobs])
        sizes = len(readings), self._words_bytes, self._scratch_bytes
        self._text = struct.pack("4q", 8 * _Header.READINGS + len(body), *sizes) + body

    def runner(self, find_pool: Callable[[], Pool] | None) -> Callable[[list[Any]], None]:
        """The function that runs the jobs on a call's slots. With no pool, the caller does."""
        enter, text = _built_in(), self._text
        words_bytes, scratch_bytes = self._words_bytes, self._scratch_bytes
        size_alone = words_bytes + scratch_bytes

        def run_alone(slots: list[Any]) -> None:
            _, address, size = _memory.block
            enter(text, slots, address if size >= size_alone else _memory.grow(size_alone), 0)

        if find_pool is None:
            return run_alone

        def run_in_pool(slots: list[Any]) -> None:
            pool, (_, address, size) = find_pool(), _memory.block
            needed = words_bytes + pool.threads * scratch_bytes
            enter(text, slots, address if size >= needed else _memory.grow(needed), pool.address)

        return run_in_pool


class _Memory(threading.local):
    """For all the threads that work on this thread's jobs. It goes when this thread does."""

    block: tuple[Any, int, int] = (None, 0, 0)  # an array, and the address and size of its pages

    def grow(self, size: int) -> int:
        array = np.empty(size + _PAGE_BYTES, np.uint8)  # for which NumPy asks for huge pages
        address = round_up(array.ctypes.data, _PAGE_BYTES)
        self.block = array, address, size
        return address


_memory = _Memory()


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )


_DEFINITION = _PyMethodDef(b"run_kernels", None, _METH_FASTCALL, None)  # outlives its function


@functools.cache
def _built_in() -> Callable[[bytes, list[Any], int, int], None]:
    _DEFINITION.address = routines.address_of(follow_script, target.host())
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(ctypes.addressof(_DEFINITION), None, None)  # type: ignore[no-any-return]


def _python(function: str, *words: Index) -> Value:
    return Value(DType.int64, 1, call(function, "i64", *map(as_index, words)))


def follow_script(unused_module: Value, arguments: Value, unused_count: Value) -> Value:
    """Called as run_kernels(script, slots, the address of memory, the address of a pool or 0)."""
    text, slots, *addresses = (words_at(arguments)[number].load() for number in range(4))
    script = _python("PyBytes_AsString", text)
    memory, pool = (_python("PyLong_AsVoidPtr", address) for address in addresses)
    size, word_count, words_bytes, scratch_bytes = (
        words_at(script)[word].load() for word in range(_Header.READINGS)
    )
    readings, scratch = words_at(script)[_Header.READINGS :], memory + words_bytes
    for number in loop(0, word_count):
        item = _python("PyList_GetItem", slots, readings[2 * number].load())
        words_at(memory)[number].store(_read(item, readings[2 * number + 1].load()))

    thread = _python("PyEval_SaveThread")
    job = Variable(script + 8 * _Header.READINGS + 16 * word_count)
    for _ in loop_while(lambda: job.value < script + size):
        words = words_at(job.value)
        is_shared = (pool != 0) & (words[Job.TASKS].load() > 1)
        with when(is_shared):
            submit = words_at(pool)[State.SUBMIT].load()
            call_address(submit, pool, job.value, memory, scratch, scratch_bytes)
        with when(~is_shared):
            run_items(job.value, memory, 0, words[Job.ITEMS].load(), scratch)
        job.value += words[Job.BYTES].load()
    call("PyEval_RestoreThread", "void", thread)
    return _python("PyLong_FromLong", 0)


def _read(item: Value, reading: Value) -> Value:
    word = Variable(0)
    with when(reading == Reading.NUMPY_ARRAY):
        word.value = words_at(item + DATA_POINTER_OFFSET)[0].load()
    with when(reading == Reading.INTEGER):
        word.value = _python("PyLong_AsUnsignedLongLongMask", item)
    with when(reading == Reading.FLOAT):
        number = Value(DType.float64, 1, call("PyFloat_AsDouble", "double", item))
        word.value = number.bits_as(DType.int64)
    return word.value
