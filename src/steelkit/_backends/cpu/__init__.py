"""The CPU back end: a folder for each family of kernels, written in the language of `simd`."""

from collections.abc import Sequence
from typing import assert_never

from steelkit import _debug
from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.attention import forward_planner, gradient_planner
from steelkit._backends.cpu.folds import reduce_planner, rows_planner, scan_planner
from steelkit._backends.cpu.indexing import indices, take, targets
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products import planner as product_planner
from steelkit._backends.cpu.recurrences import planner as recurrence_planner
from steelkit._backends.cpu.runtime.loaded_plan import load
from steelkit._backends.plan import Step
from steelkit._backends.simd import target
from steelkit._ir import problems as ir
from steelkit._ir.library import Device, Library
from steelkit._ir.view import View


def prepare(
    problems: Sequence[ir.Problem],
    temporaries: Sequence[View],
    library: Library,
    device: Device,
    can_restart: bool = True,
) -> Step:
    """A run `can_restart` if no Problem writes an input."""
    return load(plan_of(problems, temporaries), library, can_restart)


def plan_of(problems: Sequence[ir.Problem], temporaries: Sequence[View]) -> Plan:
    plan = Plan(target.host(), [*temporaries])
    for problem in problems:
        add_to(plan, problem)
    _debug.log(_debug.PLANS, plan)
    return plan


def add_to(plan: Plan, problem: ir.Problem) -> None:
    match problem:
        case ir.MapProblem():
            elementwise.add_to(plan, problem)
        case ir.ReduceProblem():
            reduce_planner.add_to(plan, problem)
        case ir.RowProblem():
            rows_planner.add_to(plan, problem)
        case ir.ScanProblem():
            scan_planner.add_to(plan, problem)
        case ir.RecurrenceProblem():
            recurrence_planner.add_to(plan, problem)
        case ir.ProductProblem():
            product_planner.add_to(plan, problem)
        case ir.LossProblem() | ir.LossGradientProblem():
            for each in problem.in_passes(plan.temporary):
                add_to(plan, each)
        case ir.GroupProblem():
            indices.add_to(plan, problem)
        case ir.TargetProblem():
            targets.add_to(plan, problem)
        case ir.TakeProblem():
            take.add_to(plan, problem)
        case ir.AttentionProblem():
            forward_planner.add_to(plan, problem)
        case ir.AttentionGradientProblem():
            gradient_planner.add_to(plan, problem)
        case _:
            assert_never(problem)
