"""A Plan: the kernels that solve a Problem, and how one is bound to a call's arrays and run."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from steelkit._arrays.library import CPU, Library
from steelkit._arrays.numpy_arrays import NUMPY
from steelkit._arrays.view import Scalar, Shape, View
from steelkit._cpu.simd import Launch, pool
from steelkit._cpu.simd.target import Target
from steelkit._dtypes import DType
from steelkit._integers import ceil_div

# In elements read: some ten microseconds, which is worth handing to another thread.
MIN_TASK_WORK = 1 << 15
FMAS_FOR_EACH_READ = 8  # in the time that an element takes to read or pack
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
        return max(even_share, ceil_div(MIN_TASK_WORK, work_of_each))

    def bind(self, library: Library) -> Callable[[Sequence[Any]], None]:
        """Compile the kernels, and return the function that runs them on a call's slots."""
        operands = {operand.slot: operand for one in self.launches for operand in one.operands()}
        scalars = [slot for slot, operand in operands.items() if isinstance(operand, Scalar)]
        arrays = [slot for slot in operands if slot >= 0 and slot not in scalars]
        order = [*scalars, *arrays, *(view.slot for view in self.workspace)]
        formats = ["d" if operands[slot].dtype.is_float else "q" for slot in scalars]
        pack = struct.Struct("".join(formats).ljust(len(order), "Q")).pack
        positions = {slot: position for position, slot in enumerate(order)}

        jobs = []
        for launch in self.launches:
            kernel, scratch_bytes = launch.compile(self.target)
            words = launch.words(positions)
            job = pool.make_job(kernel, launch.items, launch.grain, scratch_bytes, words)
            jobs.append((job, scratch_bytes))
        allocators = [NUMPY.allocator(view.shape, view.dtype, CPU) for view in self.workspace]
        address = library.address

        def run(slots: Sequence[Any]) -> None:
            workspace = [allocate() for allocate in allocators]
            words = pack(
                *[slots[slot] for slot in scalars],
                *[address(slots[slot]) for slot in arrays],
                *map(NUMPY.address, workspace),
            )
            for job, scratch_bytes in jobs:
                pool.run(job, words, scratch_bytes)

        return run
