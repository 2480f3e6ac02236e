"""Plans for a ProductProblem: its schedules, and for each of them a GEMM or a GEMV."""

from collections.abc import Sequence

from steelkit._backends.cpu.folds import reduce_planner
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products import expand, gemm_planner, gemv_planner, segments, small_gemm
from steelkit._backends.cpu.products.schedules import MaskedSchedule, Schedule
from steelkit._integers import ceil_div
from steelkit._ir.problems import BlockMasks, ProductProblem, Segments
from steelkit._sizes import at_most

_LEAST_FOLDED_SIDE = 32
_LEAST_FOLDED_SIZE = 1 << 16  # a smaller product stays in L2, and may need split-K


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.totals:
        _add_folded(plan, problem)
        return
    if small_gemm.suits(problem):
        small_gemm.add_to(plan, problem)
        return
    for schedule in _schedules(plan, problem):
        (gemv_planner if gemv_planner.suits(schedule) else gemm_planner).add_to(plan, schedule)


def _add_folded(plan: Plan, problem: ProductProblem) -> None:
    """A product with a short side is no larger than its factors, and is stored."""
    m, n, _ = problem.sizes
    is_fused = at_most(m, n) >= _LEAST_FOLDED_SIDE and problem.out.size >= _LEAST_FOLDED_SIZE
    for place in problem.chunks(ceil_div(n, _LEAST_FOLDED_SIDE) if is_fused else n):
        chunk = problem.narrow(*place)
        if is_fused:
            carries = gemm_planner.add_folded(plan, Schedule(chunk))
            reduce_planner.add_to(plan, chunk.from_carries(carries))
        else:
            product = plan.temporary(chunk.out.shape, chunk.accumulator)
            add_to(plan, chunk.into(product))
            reduce_planner.add_to(plan, chunk.reduction(product))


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
