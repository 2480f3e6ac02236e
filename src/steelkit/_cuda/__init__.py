"""The NVIDIA back end.

`planners` turn a Problem and a `hardware` description into a `plan`: launches of the Triton
`kernels` or those of `hopper`, and their scratch arrays. Launches fall into `variants`, and the
`compiler` makes a `binary` of each, with the Graphs that `codegen` has written as Triton functions.
`binaries` keeps those, and `launch` runs them through the `driver`.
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
