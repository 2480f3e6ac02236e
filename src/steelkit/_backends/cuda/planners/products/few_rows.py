"""The products of a few rows in a compiled program, which stream a weight of halves.

The weight is the tensor cores' left operand, so that the rows need no padding to 64. K is never
split: with a long pipeline, half of the SMs can take all that the memory gives.
"""

from dataclasses import dataclass

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK, can_describe
from steelkit._backends.cuda.planners.products.gemm import plan_gemm
from steelkit._backends.cuda.planners.products.gemm_tiles import GemmTiling
from steelkit._backends.cuda.planners.products.loaders import arithmetic_of
from steelkit._integers import ceil_div, tile_side
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View

LEAST_COLUMNS = 48 * WARPGROUP_ROWS  # of the products that run side by side

_STEP_K = 128
_MAX_STAGES = 8
_LEAST_K = 1024
_WARPS = 4


@dataclass(frozen=True)
class FewRowsProblem:
    product: ProductProblem
    all_columns: int  # with those of the products that will run beside it

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.product.outputs


def streams_a_weight(problem: ProductProblem, hardware: Hardware) -> bool:
    (m, n, k), a, b = problem.sizes, problem.a, problem.b
    return (
        hardware.has_gluon
        and 1 < m <= WARPGROUP_ROWS
        and problem.out.size == m * n
        and k >= _LEAST_K
        and problem.has_plain_factors
        and not (problem.schedule or problem.totals)
        and a.dtype is b.dtype
        and a.dtype.is_half
        and all(can_describe(x, hardware) for x in (a, b.transpose()))
    )


def plan_few_rows(plan: Plan, problem: FewRowsProblem) -> None:
    product, hardware = problem.product, plan.hardware
    rows = tile_side(product.sizes[0], LEAST_BLOCK, WARPGROUP_ROWS)
    residents = 1 if ceil_div(problem.all_columns, WARPGROUP_ROWS) <= hardware.sm_count else 2
    stage_bytes = (WARPGROUP_ROWS + rows) * _STEP_K * product.a.dtype.itemsize
    stages = (hardware.shared_bytes // residents - 2 * BARRIER_BYTES) // stage_bytes
    stages, arithmetic = min(stages, _MAX_STAGES), arithmetic_of(product, hardware)
    tiling = GemmTiling(WARPGROUP_ROWS, rows, _STEP_K, arithmetic, 1, _WARPS, stages, use_tma=True)
    plan_gemm(plan, product.transpose(), tiling)
