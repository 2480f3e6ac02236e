"""The check of a loss's targets."""

from dataclasses import replace

from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.interrupts import fail
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.memory import Tensor, Uniform
from steelkit._backends.simd.values import Value
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import TargetProblem


def add_to(plan: Plan, problem: TargetProblem) -> None:
    error = f"{problem.what} has {{}} at position {{}}, but must be from 0 to {{}}, or ignore_index"
    launch = check_targets(
        1, 1, problem.targets.size, problem.classes, problem.targets, problem.ignored
    )
    plan.launches.append(replace(launch, errors=(error,)))


@kernel
def check_targets(
    item: Value, size: Value, classes: Value, targets: Tensor, ignored: Uniform
) -> None:
    for position in loop(0, size):
        target = targets[position].load()
        wide = target.to(DType.int64)
        is_ignored = (wide == ignored.load()) & ((wide >= 0) | target.dtype.is_signed)
        with when((target.to(DType.uint64) >= classes.to(DType.uint64)) & ~is_ignored):
            fail(0, target, position, classes - 1)
