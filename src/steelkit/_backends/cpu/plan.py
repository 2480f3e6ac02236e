"""A Plan: the kernels that solve a Problem, and how one is bound to a call's arrays and run."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steelkit._backends.cpu.simd import Launch
from steelkit._backends.cpu.simd.entry import Reading, Script
from steelkit._backends.cpu.simd.pool import pool_for
from steelkit._backends.cpu.simd.target import Target
from steelkit._backends.cpu.simd.workers import make_job
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Library
from steelkit._ir.view import Operand, Shape, View

# In elements read: some ten microseconds, which is worth handing to another thread.
MIN_TASK_WORK = 1 << 15
_MAX_TASK_WORK = 1 << 20  # signals are heard between tasks, and a user's function may be slow
FMAS_FOR_EACH_READ = 8  # in the time that an element takes to read or stage
ENOUGH_ITEMS = 64  # for a cut that changes the order of a sum, and so may not follow the cores
_TASKS_FOR_EACH_CORE = 8  # so that a late or slow thread holds up little


@dataclass
class Plan:
    target: Target
    launches: list[Launch] = field(default_factory=list)
    workspace: list[View] = field(default_factory=list)

    def __str__(self) -> str:
        return ", then ".join(map(str, self.launches))

    def temporary(self, shape: Shape, dtype: DType) -> View:
        """An array that lasts for one run. Its slot is negative, to stay clear of the call's."""
        self.workspace.append(View.contiguous(-1 - len(self.workspace), dtype, shape))
        return self.workspace[-1]

    def grain(self, items: int, work_of_each: int) -> int:
        """How many items make a task."""
        even_share = items // (self.target.cores * _TASKS_FOR_EACH_CORE)
        most = _MAX_TASK_WORK // work_of_each
        return max(min(even_share, most), ceil_div(MIN_TASK_WORK, work_of_each))

    def bind(self, library: Library) -> Callable[[list[Any]], None]:
        """Compile the kernels, and return the function that runs them on a call's slots."""
        operands = {operand.slot: operand for one in self.launches for operand in one.operands()}
        given = [operand for slot, operand in operands.items() if slot >= 0]
        positions = {operand.slot: at for at, operand in enumerate([*given, *self.workspace])}
        kernels = [launch.compile(self.target) for launch in self.launches]
        jobs = [
            make_job(kernel.address, launch.items, launch.grain, launch.words(positions))
            for kernel, launch in zip(kernels, self.launches, strict=True)
        ]
        readings = [_reading(operand, library) for operand in given]
        is_shared = any(launch.items > launch.grain for launch in self.launches)

        def runner(readings: Iterable[tuple[int, Reading]]) -> Callable[[list[Any]], None]:
            script = Script([*readings], jobs, kernels)
            return script.runner(functools.partial(pool_for, library) if is_shared else None)

        if library.has_numpy_abi and not self.workspace:  # the entry can read the call's own slots
            return runner(zip(positions, readings, strict=True))

        run = runner(enumerate([*readings, *[Reading.NUMPY_ARRAY] * len(self.workspace)]))
        allocators = [functools.partial(np.empty, x.shape, x.dtype.numpy) for x in self.workspace]
        opaque = [(x.slot, not library.has_numpy_abi and isinstance(x, View)) for x in given]

        def gather_and_run(slots: list[Any]) -> None:
            items = [library.address(slots[at]) if ask else slots[at] for at, ask in opaque]
            run([*items, *map(operator.call, allocators)])

        return gather_and_run


def _reading(operand: Operand, library: Library) -> Reading:
    """Other libraries' arrays are passed as their addresses."""
    if isinstance(operand, View):
        return Reading.NUMPY_ARRAY if library.has_numpy_abi else Reading.INTEGER
    return Reading.FLOAT if operand.dtype.is_float else Reading.INTEGER
