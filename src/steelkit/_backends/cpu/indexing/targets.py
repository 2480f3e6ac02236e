"""The check of a loss's targets, of a stand-in's indices, and of a recurrence's bounds."""

from dataclasses import replace

from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.interrupts import fail
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.memory import Tensor, Uniform
from steelkit._backends.simd.values import Value, Variable
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import TargetProblem


def add_to(plan: Plan, problem: TargetProblem) -> None:
    if problem.are_bounds:
        error = f"{problem.what} has {{}} at position {{}}, but must rise, and be from 0 to {{}}"
        launch = check_bounds(1, 1, problem.targets.size, problem.classes - 1, problem.targets)
        plan.launches.append(replace(launch, errors=(error,)))
        return
    allowed = "0 to {2}, or ignore_index" if problem.ignored else "-{3} to {2}"
    error = f"{problem.what} has {{0}} at position {{1}}, but must be from {allowed}"
    launch = check_targets(
        1, 1, problem.targets.size, problem.classes, problem.targets, problem.ignored
    )
    plan.launches.append(replace(launch, errors=(error,)))


@kernel
def check_bounds(item: Value, size: Value, limit: Value, bounds: Tensor) -> None:
    least = Variable(0)
    for position in loop(0, size):
        bound = bounds[position].load()
        with when((bound.to(DType.int64) < least.value) | (bound.to(DType.int64) > limit)):
            fail(0, bound, position, limit)
        least.value = bound.to(DType.int64)


@kernel
def check_targets(
    item: Value, size: Value, classes: Value, targets: Tensor, ignored: Uniform | None
) -> None:
    for position in loop(0, size):
        target = targets[position].load()
        wide = target.to(DType.int64)
        is_allowed = (wide < 0) & (wide >= -classes) if ignored is None else wide == ignored.load()
        is_allowed &= (wide >= 0) | target.dtype.is_signed
        with when((target.to(DType.uint64) >= classes.to(DType.uint64)) & ~is_allowed):
            fail(0, target, position, classes - 1, classes)
