"""Plans for a ProductProblem: its schedules, and for each of them a GEMM or a GEMV."""

from collections.abc import Sequence
from dataclasses import replace

from steelkit import _invariance
from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.folds import reduce_planner
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products import (
    expand,
    gemm_planner,
    gemv_planner,
    invariant_planner,
    segments,
    small_gemm,
)
from steelkit._backends.cpu.products.schedules import MaskedSchedule, Schedule
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.problems import BlockMasks, BlockScales, MapProblem, ProductProblem, Segments
from steelkit._ir.problems.products import SCALED_BLOCK
from steelkit._sizes import at_most

_LEAST_FOLDED_SIDE = 32
_LEAST_FOLDED_SIZE = 1 << 16  # a smaller product stays in L2, and may need split-K


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.totals:
        _add_folded(plan, problem)
        return
    if problem.scales:
        problem = _with_a_scaled(plan, problem, problem.scales)
    in_order = _invariance.is_on() and problem.accumulator.is_inexact
    if small_gemm.suits(problem) and not in_order:
        small_gemm.add_to(plan, problem)
        return
    for schedule in _schedules(plan, problem):
        if in_order:
            invariant_planner.add_to(plan, schedule)
        else:
            (gemv_planner if gemv_planner.suits(schedule) else gemm_planner).add_to(plan, schedule)


def _with_a_scaled(plan: Plan, problem: ProductProblem, scales: BlockScales) -> ProductProblem:
    """A loader applies the scales of `b`. Those of `a`, the smaller factor, are applied here."""
    a, scaled = problem.a, plan.temporary(problem.a.shape, DType.float32)
    whole, rest = divmod(a.shape[-1], SCALED_BLOCK)
    for first, count, size in [(0, whole, SCALED_BLOCK), (whole, 1, rest)]:
        if count and size:
            source, target = (
                x.narrow(-1, first * SCALED_BLOCK, count * size).in_groups(size)
                for x in (a, scaled)
            )
            value = read(source).to(scaled.dtype) * read(
                scales.a.narrow(-1, first, count).insert_axis(-1)
            )
            elementwise.add_to(plan, MapProblem.arranged(*as_function([value]), [target]))
    return replace(problem, a=scaled)


def _add_folded(plan: Plan, problem: ProductProblem) -> None:
    """A product with a short side is no larger than its factors, and is stored."""
    m, n, _ = problem.sizes
    is_fused = at_most(m, n) >= _LEAST_FOLDED_SIDE and problem.out.size >= _LEAST_FOLDED_SIZE
    is_fused = is_fused and not _invariance.is_on()  # its tiles of columns follow the rows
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
