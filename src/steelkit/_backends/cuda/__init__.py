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
from typing import cast

from steelkit import _debug
from steelkit._backends.cuda import hardware, launch
from steelkit._backends.cuda.binaries import binaries_for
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
    """Deferred, if the Problems have Sizes.

    Only the compiler knows whether a kernel fits the GPU. If one does not, its Problem alone is
    planned again, with tiles of half the side.
    """
    gpu = hardware.describe(device.ordinal)
    planned_for = [gpu] * len(problems)
    while True:
        plan, owners = Plan(gpu, [*temporaries]), list[int]()
        for number, problem in enumerate(problems):
            part = plan_for(problem, planned_for[number], plan.temporaries)
            plan.temporaries = part.temporaries
            plan.launches += part.launches
            owners += [number] * len(part.launches)
        found = binaries_for(plan.launches, gpu)
        refusals = {at: x for at, x in zip(owners, found, strict=True) if isinstance(x, str)}
        if not refusals:
            _debug.log(_debug.PLANS, plan)
            return launch.load(plan, cast(list[Binary], found), library, device)
        for number, refusal in refusals.items():
            side = planned_for[number].longest_tile_side
            if side == LEAST_BLOCK:
                raise OutOfResources(refusal)
            _debug.log(_debug.PLANS, refusal)
            planned_for[number] = replace(gpu, has_gluon=False, longest_tile_side=side // 2)
