"""A Plan with its kernels compiled, written as a script that the entry runs in one native call."""

import array
import functools
import os
import struct
import threading
from collections.abc import MutableSequence
from typing import Any

import numpy as np

from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime import entry
from steelkit._backends.cpu.runtime.entry import PAGE_BYTES
from steelkit._backends.cpu.runtime.interrupts import Run, Stop
from steelkit._backends.cpu.runtime.pool import pool_for
from steelkit._backends.plan import Arena, Step
from steelkit._backends.simd import compiler
from steelkit._backends.simd.python import built_in
from steelkit._backends.slots import reading_of
from steelkit._ir.library import Library
from steelkit._sizes import at_least, deferred, packed

# A thread keeps its arena up to this size, so repeated calls take no page faults. glibc's malloc
# keeps as much. A larger arena is allocated for each call.
MAX_KEPT_ARENA = 64 << 20


def load(plan: Plan, library: Library, can_restart: bool = True) -> Step:
    """Deferred, if the Plan has Sizes."""
    arena = plan.arena()
    words, starts = script_of(plan, arena, library)
    loaded = LoadedPlan(plan, library, starts, can_restart)
    loaded.fill_in(words)
    spare_items = functools.reduce(at_least, (x.items - x.grain for x in plan.launches), 0)
    return deferred(functools.partial, loaded.run, packed(words), spare_items, arena.size)


def script_of(plan: Plan, arena: Arena, library: Library) -> tuple[list[float], list[int]]:
    """Its words, with no kernels yet, and the place of each job among them."""
    operands = {x.slot: x for launch in plan.launches for x in launch.operands()}
    readings = [reading_of(operand, arena, library) for operand in operands.values()]
    positions = {slot: at for at, slot in enumerate(operands)}
    return entry.script_words(readings, [x.job(positions) for x in plan.launches], arena.size)


class LoadedPlan:
    """What the scripts of one class of shapes share. It reads no size from the launches."""

    def __init__(self, plan: Plan, library: Library, starts: list[int], can_restart: bool) -> None:
        self.launches, self._target, self._library = plan.launches, plan.hardware, library
        self._enter, self._address = built_in(entry.follow_script), library.address
        self._starts = starts  # of the jobs, in words
        # A launch whose items are counted at run time may never have any, so its compile waits.
        # The run that needs it stops, and starts again.
        self._compiled = [
            (launch.loaded if launch.count and can_restart else launch.compile)(self._target)
            for launch in plan.launches
        ]
        self._has_late_compiles = None in self._compiled

    def run(self, script: bytes, spare_items: int, arena_bytes: int, slots: list[Any]) -> None:
        """Threads share the work if some launch has `spare_items`, beyond its first task."""
        script = self._updated(script) if self._has_late_compiles else script
        pool = pool_for(self._library) if spare_items else None
        threads, block = pool.address if pool else 0, _memory.block
        while outcome := self._enter(script, slots, self._address, block, threads):
            if isinstance(outcome, bytes):
                self._compile_or_raise(outcome)
                script = self._updated(script)
                continue
            block = _new_block(outcome)
            if arena_bytes <= MAX_KEPT_ARENA:
                _memory.block = block

    def fill_in(self, words: MutableSequence[Any]) -> None:
        for start, kernel in zip(self._starts, self._compiled, strict=True):
            if kernel:
                entry.set_kernel(words, start, kernel.address, kernel.scratch_bytes)

    def _updated(self, script: bytes) -> bytes:
        self.fill_in(words := array.array("q", script))
        return words.tobytes()

    def _compile_or_raise(self, report: bytes) -> None:
        run = struct.unpack(f"{Run.SLOTS}q", report)
        launch = self.launches[run[Run.JOB]]
        if run[Run.STOP] == Stop.ERROR:
            values = (x % 2**64 if run[Run.IS_UNSIGNED] else x for x in run[Run.VALUES :])
            raise ValueError(launch.errors[run[Run.ERROR]].format(*values))
        with compiler.lock:
            # If another thread came first, a third may be running the kernel that it compiled.
            if self._compiled[run[Run.JOB]] is None:
                self._compiled[run[Run.JOB]] = launch.compile(self._target)


def _new_block(size: int) -> np.ndarray:
    """Memory for the entry. It has some to spare, so that growing sizes seldom replace it."""
    size += size // 4
    block = np.empty(size + PAGE_BYTES, np.uint8)  # for which NumPy asks for huge pages
    run = np.ndarray(Run.SLOTS, np.uint64, block, -block.ctypes.data % PAGE_BYTES)
    run[Run.BYTES], run[Run.MAIN_THREAD] = size, threading.main_thread().ident
    return block


class _Memory(threading.local):
    """The block for the calls that this thread makes. It is freed when the thread ends.

    A run holds its own reference, because Python drops this one at exit even for a busy daemon.
    """

    block = np.zeros(2 * PAGE_BYTES, np.uint8)  # it says that it has no bytes, so it is never used


_memory = _Memory()
os.register_at_fork(after_in_child=lambda: vars(_memory).clear())  # its main thread may be another
