"""A Plan that another runtime's native code can run, on any thread and without Python.

So all its kernels are compiled at once, its memory comes from malloc, and its errors are C strings.
"""

import array
import ctypes
import enum
import functools
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit import _cache, _threads
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime import entry
from steelkit._backends.cpu.runtime.entry import PAGE_BYTES
from steelkit._backends.cpu.runtime.interrupts import Run, Stop
from steelkit._backends.cpu.runtime.loaded_plan import MAX_KEPT_ARENA, script_of
from steelkit._backends.cpu.runtime.pool import Pool, pool_for
from steelkit._backends.simd import compiler
from steelkit._backends.simd.control import when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.python import api
from steelkit._backends.simd.routines import Cursor, SharedWords, words_at
from steelkit._backends.simd.values import Value, Variable, as_index, where
from steelkit._backends.slots import Reading
from steelkit._ir.library import Library
from steelkit._sizes import packed

MESSAGE_BYTES = 512
_HUGE_PAGES_FROM = 4 << 20  # bytes, as in NumPy
_VALUE_COUNT = Run.SLOTS - Run.VALUES


class Outcome(enum.IntEnum):
    DONE, BAD_VALUE, OUT_OF_MEMORY = range(3)


class _Record(NamedTuple):
    """What `run` reads of a StandalonePlan: addresses, but for the flag."""

    script: Any
    formats: Any  # for each job, printf's formats of each error, with signed and unsigned values
    shared: Any
    wants_threads: Any


class _Shared(enum.IntEnum):
    """The words that all runs share. BLOCK is the memory that the last one left, or 0."""

    POOL, RUNS, BLOCK = range(3)


class StandalonePlan:
    """Its `address` is for `run`, and is good while this object lives."""

    def __init__(self, plan: Plan, library: Library) -> None:
        words, starts = script_of(plan, plan.arena(), library)
        # Equal for two plans, even of two processes, only if they compute the same.
        self.digest = _cache.digest(repr([words, *((x.variant, x.errors) for x in plan.launches)]))
        self.can_fail = any(launch.errors for launch in plan.launches)
        self._kernels = [launch.compile(plan.hardware) for launch in plan.launches]
        for start, kernel in zip(starts, self._kernels, strict=True):
            entry.set_kernel(words, start, kernel.address, kernel.scratch_bytes)
        self._script = array.array("q", packed(words))
        self._formats = [_formats_of(launch.errors) for launch in plan.launches]
        self._formats_by_job = array.array("q", map(ctypes.addressof, self._formats))
        record = _Record(
            self._script.buffer_info()[0],
            self._formats_by_job.buffer_info()[0],
            _shared_words(library),
            any(launch.items > launch.grain for launch in plan.launches),
        )
        self._record = array.array("q", record)
        self.address = self._record.buffer_info()[0]


def _formats_of(errors: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    fields = [[f"%{1 + at}$ll{kind}" for at in range(_VALUE_COUNT)] for kind in "du"]
    formats = [x.replace("%", "%%").format(*each).encode() for x in errors for each in fields]
    return (ctypes.c_char_p * len(formats))(*formats)


@functools.cache
def _shared_words(library: Library) -> int:
    """Their address. A run cannot ask for the pool, so the words follow `set_num_threads`."""
    words = (ctypes.c_int64 * len(_Shared))()
    pools: list[Pool] = []  # the last is current, and runs may still be using the others

    def publish_pool() -> None:
        with compiler.lock:
            pools.append(pool_for(library))
            words[_Shared.POOL] = pools[-1].address
        with compiler.lock:  # taking it again orders the store above before this load
            if not words[_Shared.RUNS]:
                del pools[:-1]

    publish_pool()
    _threads.listeners.append(publish_pool)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, pools)))  # runs may outlast the interpreter
    return ctypes.addressof(words)


def run(address: Value, slots: Value, message: Value) -> Value:
    """Emit a run on `slots`, which has a word for each, and return its Outcome.

    For a bad value, it writes at most MESSAGE_BYTES to `message`.
    """
    plan, outcome = Cursor(address).take_record(_Record), Variable(Outcome.OUT_OF_MEMORY)
    shared = SharedWords(plan.shared)
    shared.update("add", _Shared.RUNS, 1)
    pool = where(plan.wants_threads != 0, shared[_Shared.POOL], 0)
    arena, needed = entry.lay_out(plan.script, pool)
    block = _take_block(shared, needed)
    with when(block != 0):
        memory = entry.first_page(block)
        entry.read_slots(plan.script, memory, _reader(slots, memory + arena))
        entry.run_jobs(plan.script, memory, pool)
        has_failed = words_at(memory)[Run.STOP].load() != Stop.NONE
        outcome.value = where(has_failed, as_index(Outcome.BAD_VALUE), Outcome.DONE)
        with when(has_failed):
            _format_error(plan.formats, memory, message)
        spare = Variable(block)
        with when(needed - arena <= MAX_KEPT_ARENA):
            spare.value = shared.update("xchg", _Shared.BLOCK, block)
        api("free", spare.value)
    shared.update("sub", _Shared.RUNS, 1)
    return outcome.value


def advise_huge_pages(start: Value, size: Value) -> None:
    """For new memory, where faults on small pages take longer than most kernels."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with when(size >= _HUGE_PAGES_FROM):
            skipped = -start & mmap.PAGESIZE - 1
            api("madvise", start + skipped, size - skipped, mmap.MADV_HUGEPAGE)


def _take_block(shared: SharedWords, size: Value) -> Value:
    """One that no other run has, or 0."""
    block = Variable(shared.update("xchg", _Shared.BLOCK, 0))
    room = Variable(0)
    with when(block.value != 0):
        room.value = words_at(entry.first_page(block.value))[Run.BYTES].load()
    with when(room.value < size):
        api("free", block.value)
        block.value = api("malloc", size + PAGE_BYTES)
        with when(block.value != 0):
            advise_huge_pages(block.value, size)
            run = words_at(entry.first_page(block.value))
            run[Run.BYTES].store(size)
            run[Run.MAIN_THREAD].store(as_index(0))  # so that no thread takes the GIL for signals
    return block.value


def _reader(slots: Value, arena: Value) -> Callable[[Value, Value], Value]:
    def read(reading: Value, slot: Value) -> Value:
        word = Variable(arena + slot)
        with when(reading != Reading.ARENA):
            word.value = words_at(slots)[slot].load()
        return word.value  # type: ignore[no-any-return]

    return read


def _format_error(formats: Value, memory: Value, message: Value) -> None:
    run = words_at(memory)
    of_job = words_at(words_at(formats)[run[Run.JOB].load()].load())
    text = of_job[2 * run[Run.ERROR].load() + run[Run.IS_UNSIGNED].load()].load()
    values = ", ".join(str(run[Run.VALUES + at].load()) for at in range(_VALUE_COUNT))
    current().declarations.add("declare i32 @snprintf(i64, i64, i64, ...)")
    arguments = f"{message}, i64 {MESSAGE_BYTES}, {text}, {values}"
    current().instruction(f"call i32 (i64, i64, i64, ...) @snprintf({arguments})")
