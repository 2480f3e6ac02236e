"""The CPU back end: a folder for each family of kernels, written in the language of `simd`."""

from collections.abc import Callable, Sequence
from typing import Any, assert_never

from steelkit import _debug
from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.attention import decoding_planner, forward_planner, gradient_planner
from steelkit._backends.cpu.folds import reduce_planner, scan_planner
from steelkit._backends.cpu.indexing import indices, take
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products import gemm_planner, gemv_planner, segments
from steelkit._backends.cpu.simd import target
from steelkit._backends.plan import Step
from steelkit._ir.library import Device, Library
from steelkit._ir.problems import (
    AttentionGradientProblem,
    AttentionProblem,
    GroupProblem,
    MapProblem,
    NormaliseProblem,
    Problem,
    ProductProblem,
    ReduceProblem,
    ScanProblem,
    TakeProblem,
)
from steelkit._ir.view import View


def prepare(
    problems: Sequence[Problem], temporaries: Sequence[View], library: Library, device: Device
) -> Step:
    steps = [prepare_problem(problem, library) for problem in problems]
    allocators = {x.slot: library.allocator(x.shape, x.dtype, device) for x in temporaries}

    def run(slots: list[Any]) -> None:
        for slot, allocate in allocators.items():
            slots[slot] = allocate()
        for step in steps:
            step(slots)

    return run


def prepare_problem(problem: Problem, library: Library) -> Callable[[list[Any]], None]:
    def planned(problem: Problem) -> Callable[[list[Any]], None]:
        plan = make_plan(problem, target.host())
        _debug.log(_debug.PLANS, f"plan {plan}")
        return plan.bind(library)

    match problem:
        case GroupProblem():
            return indices.prepare_grouping(problem, library)
        case TakeProblem():
            return take.with_check(planned(problem), problem, library)
        case ProductProblem() if problem.segments:
            return segments.prepare(problem, library, planned)
    return planned(problem)


def make_plan(problem: Problem, cpu: target.Target) -> Plan:
    plan = Plan(cpu)
    match problem:
        case MapProblem():
            elementwise.add_to(plan, problem)
        case ReduceProblem() | NormaliseProblem():
            reduce_planner.add_to(plan, problem)
        case ScanProblem():
            scan_planner.add_to(plan, problem)
        case ProductProblem() if gemv_planner.suits(problem):
            gemv_planner.add_to(plan, problem)
        case ProductProblem():
            gemm_planner.add_to(plan, problem)
        case TakeProblem():
            take.add_to(plan, problem)
        case AttentionProblem() if decoding_planner.suits(problem, cpu):
            decoding_planner.add_to(plan, problem)
        case AttentionProblem():
            forward_planner.add_to(plan, problem)
        case AttentionGradientProblem():
            gradient_planner.add_to(plan, problem)
        case GroupProblem():
            raise AssertionError("the host groups indices, with no plan")
        case _:
            assert_never(problem)
    return plan
