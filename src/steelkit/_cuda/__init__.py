"""The NVIDIA back end.

`planners` turn a Problem and a `hardware` description into a `plan`: launches of the Triton
`kernels`, and their scratch arrays. `compiler` makes a binary for each class of launch, with the
Graphs that `codegen` has written as Triton functions, and `launch` runs them.
"""

from steelkit import _debug
from steelkit._arrays.library import Device, Library
from steelkit._cuda import hardware, launch
from steelkit._cuda.planners import plan_for
from steelkit._problems import Problem


def prepare(problem: Problem, library: Library, device: Device) -> launch.LoadedPlan:
    plan = plan_for(problem, hardware.describe(device.ordinal))
    _debug.log(_debug.PLANS, plan)
    return launch.LoadedPlan(plan, library, device)
