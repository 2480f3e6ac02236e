"""The NVIDIA back end.

1. The `planners` turn Problems and a `hardware` description into a `plan`: launches of the Triton
   kernels in `portable`, or of the Gluon kernels in `sm90`.
2. `variants` says what the compiler may assume of a launch, and `codegen` writes its Graphs as
   Triton functions.
3. The `compiler` makes a binary of each variant, and `binaries` caches those.
4. `launch` runs the plan, through the `driver`.

For a compiled program, `programs` improves the plan as a whole, and `graphs` runs it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from steelkit import _debug
from steelkit._backends.cuda import graphs, hardware, launch, programs
from steelkit._backends.cuda.binaries import binaries_for
from steelkit._backends.cuda.compiler import Binary, OutOfResources
from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners import AnyProblem, plan_for
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.cuda.programs import schedule
from steelkit._backends.cuda.programs.accesses import Memory
from steelkit._backends.plan import Step
from steelkit._ir.library import Device, Library
from steelkit._ir.problems import Problem
from steelkit._ir.view import View

# From each Problem's launches to those of the Plan, with the numbers of the Problems of each.
_Arrange: TypeAlias = Callable[[list[list[Launch]]], list[tuple[Launch, frozenset[int]]]]


def prepare(
    problems: Sequence[Problem], temporaries: Sequence[View], library: Library, device: Device
) -> Step:
    """Deferred, if the Problems have Sizes."""
    gpu = hardware.describe(device.ordinal)
    return launch.load(*_compiled(problems, temporaries, gpu, _in_order), library, device)


def prepare_program(
    problems: Sequence[Problem],
    temporaries: Sequence[View],
    library: Library,
    device: Device,
    aliased: frozenset[int],
) -> Step:
    gpu, memory = hardware.describe(device.ordinal), Memory(aliased)
    plan = Plan(gpu, [*temporaries])
    fused = programs.restated(problems, plan, memory)
    arrange = functools.partial(schedule.arranged, fused, memory)
    return graphs.load(*_compiled(fused, plan.temporaries, gpu, arrange), library, device)


def _in_order(launches: list[list[Launch]]) -> list[tuple[Launch, frozenset[int]]]:
    return [(each, frozenset([number])) for number, own in enumerate(launches) for each in own]


def _compiled(
    problems: Sequence[AnyProblem], temporaries: Sequence[View], gpu: Hardware, arrange: _Arrange
) -> tuple[Plan, list[Binary]]:
    """Only the compiler knows whether a kernel fits the GPU. If one does not, its Problem alone is
    planned again, with tiles of half the side.
    """
    planned_for = [gpu] * len(problems)
    while True:
        plan, launches = Plan(gpu, [*temporaries]), []
        for problem, model in zip(problems, planned_for, strict=True):
            part = plan_for(problem, model, plan.temporaries)
            plan.temporaries = part.temporaries
            launches.append(part.launches)
        chain = arrange(launches)
        plan.launches = [each for each, _ in chain]
        found = binaries_for(plan.launches, gpu)
        pairs = zip(chain, found, strict=True)
        refusals = {at: x for (_, owners), x in pairs if isinstance(x, str) for at in owners}
        if not refusals:
            _debug.log(_debug.PLANS, plan)
            return plan, cast(list[Binary], found)
        for number, refusal in refusals.items():
            side = planned_for[number].longest_tile_side
            if side == LEAST_BLOCK:
                raise OutOfResources(refusal)
            _debug.log(_debug.PLANS, refusal)
            planned_for[number] = replace(gpu, has_gluon=False, longest_tile_side=side // 2)
