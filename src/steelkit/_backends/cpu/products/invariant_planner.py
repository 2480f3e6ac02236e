"""Plans for a product under batch invariance, where the order of `gemm` is the only one.

That order follows K alone. For a few rows there are GEMVs that keep it.
"""

from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products import gemm_planner, gemv, gemv_axpy, gemv_planner
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.gemv_in_order import MAX_COLUMNS, MAX_K, gemv_in_order
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.products.splits import whole_k
from steelkit._integers import round_up
from steelkit._ir.formats import RUN
from steelkit._sizes import at_most


def add_to(plan: Plan, schedule: Schedule) -> None:
    m, n, _ = schedule.sizes
    if schedule.problem.has_plain_factors and n <= gemv.MAX_ROWS and n < m:
        schedule = schedule.transpose()
    problem, (m, n, k) = schedule.problem, schedule.sizes
    if m > gemv.MAX_ROWS or problem.masks or problem.scales or schedule.varies_k or k == 0:
        gemm_planner.add_to(plan, schedule)
        return
    tiling = Tiling.choose(schedule, plan.hardware)
    splits = whole_k(plan, schedule, tuple(x.insert_axis(-3) for x in problem.outputs))
    chunk_k, rounding = tiling.chunk_k(k, splits.traits.k_alignment), tiling.rounding
    if not schedule.loader.streams_along_k(problem.b, n, k):
        if not tiling.dot and chunk_k <= gemv_axpy.CHUNK_K:
            gemv_planner.add_axpy(plan, schedule, int(m), chunk_k)
            return
    elif k <= MAX_K and not (rounding and rounding.block < RUN):
        columns = round_up(
            gemv_planner.columns_for_cores(plan, splits, n, MAX_COLUMNS), splits.traits.width
        )
        tiles, arguments = splits.deal(plan, (m, columns), at_most(columns, n) * k)
        constants = {"traits": splits.traits, "mr": int(m), "dot": tiling.dot, "rounding": rounding}
        plan.launches.append(gemv_in_order(*tiles, arguments, chunk_k, **constants))
        return
    gemm_planner.add_to(plan, schedule)
