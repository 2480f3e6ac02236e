"""The NVIDIA back end.

1. The `planners` turn Problems and a `hardware` description into a `plan`: launches of the Triton
   kernels in `portable`, or of the Gluon kernels in `sm90`.
2. `variants` says what the compiler may assume of a launch, and `codegen` writes its Graphs as
   Triton functions.
3. The `compiler` makes a binary of each variant, and `binaries` caches those.
4. `launch` runs the plan, through the `driver`.
"""

from collections.abc import Sequence
from dataclasses import replace

from steelkit import _debug
from steelkit._backends.cuda import hardware, launch
from steelkit._backends.cuda.binaries import binary_for
from steelkit._backends.cuda.compiler import Binary, OutOfResources
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners import plan_for
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.plan import Step
from steelkit._ir.library import Device, Library
from steelkit._ir.problems import Problem
from steelkit._ir.view import View


def prepare(
    problems: Sequence[Problem], temporaries: Sequence[View], library: Library, device: Device
) -> Step:
    plan = Plan(hardware.describe(device.ordinal), [*temporaries])
    binaries = [binary for problem in problems for binary in _add_and_compile(plan, problem)]
    _debug.log(_debug.PLANS, plan)
    return launch.LoadedPlan(plan, binaries, library, device)


def _add_and_compile(plan: Plan, problem: Problem) -> list[Binary]:
    """Add a Problem's launches to the Plan, and return their binaries.

    Only the compiler knows whether a kernel fits the GPU. If one does not, this Problem alone is
    planned again, with tiles of half the side.
    """
    gpu = plan.hardware
    while True:
        part = plan_for(problem, gpu, plan.temporaries)
        try:
            binaries = [binary_for(each, gpu) for each in part.launches]
        except OutOfResources as error:
            if gpu.longest_tile_side == LEAST_BLOCK:
                raise
            _debug.log(_debug.PLANS, error)
            gpu = replace(gpu, has_gluon=False, longest_tile_side=gpu.longest_tile_side // 2)
        else:
            plan.temporaries = part.temporaries
            plan.launches += part.launches
            return binaries
