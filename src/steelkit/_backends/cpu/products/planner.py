"""Plans for a ProductProblem: its schedules, and for each of them a GEMM or a GEMV."""

from collections.abc import Sequence

from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products import expand, gemm_planner, gemv_planner, segments, small_gemm
from steelkit._backends.cpu.products.schedules import MaskedSchedule, Schedule
from steelkit._ir.problems import BlockMasks, ProductProblem, Segments


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if small_gemm.suits(problem):
        small_gemm.add_to(plan, problem)
        return
    for schedule in _schedules(plan, problem):
        (gemv_planner if gemv_planner.suits(schedule) else gemm_planner).add_to(plan, schedule)


def _schedules(plan: Plan, problem: ProductProblem) -> Sequence[Schedule]:
    match problem.schedule:
        case None:
            return [Schedule(problem)]
        case BlockMasks():
            return [MaskedSchedule(problem)]
        case Segments(axis, unit=unit) as given:
            if unit % Schedule(problem).loader.alignment(axis):
                problem = expand.with_plain_b(plan, problem)
            return segments.schedules(plan, problem, given)
