"""The NVIDIA back end.

`planners` turn a Problem and a `hardware` description into a `plan`: launches of the Triton
`kernels` or those of `hopper`, and their scratch arrays. Launches fall into `variants`, and the
`compiler` makes a `binary` of each, with the Graphs that `codegen` has written as Triton functions.
`binaries` keeps those, and `launch` runs them through the `driver`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steelkit import _debug
from steelkit._backends.cuda import hardware, launch
from steelkit._backends.cuda.compiler import OutOfResources
from steelkit._backends.cuda.planners import plan_for
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.plan import Step
from steelkit._ir.library import Device, Library
from steelkit._ir.problems import Problem
from steelkit._ir.view import View


def prepare(
    problems: Sequence[Problem], temporaries: Sequence[View], library: Library, device: Device
) -> Step:
    steps = [prepare_problem(problem, library, device) for problem in problems]
    allocators = {x.slot: library.allocator(x.shape, x.dtype, device) for x in temporaries}

    def run(slots: list[Any]) -> None:
        for slot, allocate in allocators.items():
            slots[slot] = allocate()
        for step in steps:
            step(slots)

    return run


def prepare_problem(problem: Problem, library: Library, device: Device) -> launch.LoadedPlan:
    """Only the compiler knows what a kernel needs. If that is too much, the tiles are halved."""
    gpu = hardware.describe(device.ordinal)
    while True:
        plan = plan_for(problem, gpu)
        _debug.log(_debug.PLANS, plan)
        try:
            return launch.LoadedPlan(plan, library, device)
        except OutOfResources as error:
            if gpu.longest_tile_side == LEAST_BLOCK:
                raise
            _debug.log(_debug.PLANS, error)
            gpu = replace(gpu, has_gluon=False, longest_tile_side=gpu.longest_tile_side // 2)
