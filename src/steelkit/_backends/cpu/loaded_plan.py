"""A Plan with its kernels compiled, written as a script that the entry runs in one native call."""

import os
import struct
import threading
from typing import Any

import numpy as np

from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.simd import compiler, entry
from steelkit._backends.cpu.simd.entry import PAGE_BYTES, Reading
from steelkit._backends.cpu.simd.interrupts import Run, Stop
from steelkit._backends.cpu.simd.pool import pool_for
from steelkit._backends.plan import Step
from steelkit._ir.library import Library
from steelkit._ir.view import View

# A thread keeps its arena up to this size, so repeated calls take no page faults. glibc's malloc
# keeps as much. A larger arena is allocated for each call.
_MAX_KEPT_ARENA = 64 << 20


class LoadedPlan:
    def __init__(self, plan: Plan, library: Library) -> None:
        self._plan, self._library, self._arena = plan, library, plan.arena()
        self._is_shared = any(launch.items > launch.grain for launch in plan.launches)
        operands = {x.slot: x for launch in plan.launches for x in launch.operands()}
        self._positions = {slot: at for at, slot in enumerate(operands)}
        self._readings: list[tuple[int, Reading]] = []
        self._opaque: list[int] = []  # the slots of arrays whose addresses only Python can find
        for slot, operand in operands.items():
            if slot in self._arena.offsets:
                self._readings.append((self._arena.offsets[slot], Reading.ARENA))
            elif not isinstance(operand, View):
                reading = Reading.FLOAT if operand.dtype.is_float else Reading.INTEGER
                self._readings.append((slot, reading))
            elif library.has_numpy_abi:
                self._readings.append((slot, Reading.NUMPY_ARRAY))
            else:
                self._readings.append((slot, Reading.INTEGER))
                self._opaque.append(slot)
        # A launch whose items are counted at run time may never have any, so its compile waits.
        self._kernels = [
            launch.compile(plan.hardware) if launch.count is None else launch.loaded(plan.hardware)
            for launch in plan.launches
        ]
        self._enter, self._script = entry.built_in(), self._write_script()

    def step(self) -> Step:
        """`run`, or a shortcut to it that saves a tiny call on NumPy's arrays 2% of its time."""
        enter = self._enter

        def run_directly(slots: list[Any]) -> None:
            if enter(self._script, slots, _memory.block, 0):
                self.run(slots)

        return self.run if self._opaque or self._is_shared else run_directly

    def run(self, slots: list[Any]) -> None:
        if self._opaque:
            slots, address = slots.copy(), self._library.address
            for slot in self._opaque:
                slots[slot] = address(slots[slot])
        pool = pool_for(self._library) if self._is_shared else None
        block = _memory.block
        # No Problem writes its inputs, so a run that stops for a compile can simply start again.
        while outcome := self._enter(self._script, slots, block, pool.address if pool else 0):
            if isinstance(outcome, bytes):
                self._compile_or_raise(outcome)
                continue
            block = _new_block(outcome)
            if self._arena.size <= _MAX_KEPT_ARENA:
                _memory.block = block

    def _write_script(self) -> bytes:
        pairs = zip(self._plan.launches, self._kernels, strict=True)
        jobs = [
            launch.job(kernel.address if kernel else 0, self._positions) for launch, kernel in pairs
        ]
        scratch_bytes = max((kernel.scratch_bytes for kernel in self._kernels if kernel), default=0)
        return entry.write_script(self._readings, jobs, scratch_bytes, self._arena.size)

    def _compile_or_raise(self, report: bytes) -> None:
        run = struct.unpack(f"{Run.SLOTS}q", report)
        launch = self._plan.launches[run[Run.JOB]]
        if run[Run.STOP] == Stop.ERROR:
            values = (x % 2**64 if run[Run.IS_UNSIGNED] else x for x in run[Run.VALUES :])
            raise ValueError(launch.errors[run[Run.ERROR]].format(*values))
        with compiler.lock:
            # If another thread came first, a third may be running the kernel that it compiled.
            if self._kernels[run[Run.JOB]] is None:
                self._kernels[run[Run.JOB]] = launch.compile(self._plan.hardware)
            self._script = self._write_script()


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
