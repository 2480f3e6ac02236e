"""Plans for a ProductProblem with no masks, packing or segments."""

from dataclasses import replace

from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.matrices import is_transposed
from steelkit._backends.cuda.planners.products import gemm_tiles, hopper_gemm, hopper_tiles
from steelkit._backends.cuda.planners.products.gemm import arithmetic_of, plan_gemm
from steelkit._backends.cuda.planners.products.gemm_tiles import gemv_on_tensor_cores
from steelkit._backends.cuda.planners.products.sums import plan_as_reduction
from steelkit._ir.problems import ProductProblem

_MAX_TINY_AREA = 16  # a result this small would leave nearly all of a tensor core's tile empty


def plan_dense_product(plan: Plan, problem: ProductProblem) -> None:
    problem = _stack_vectors(problem.transpose() if problem.sizes[1] == 1 else problem)
    m, n, _ = problem.sizes
    if m * n <= _MAX_TINY_AREA or (m == 1 and not gemv_on_tensor_cores(problem, plan.hardware)):
        plan_as_reduction(plan, problem)
        return
    if is_transposed(problem.out):
        problem = problem.transpose()
    if hopper_tiling := hopper_tiles.choose_tiling(problem, plan.hardware):
        hopper_gemm.plan_hopper_gemm(plan, problem, hopper_tiling)
        return
    arithmetic = arithmetic_of(plan, problem)
    plan_gemm(
        plan, problem, arithmetic, gemm_tiles.choose_tiling(problem, arithmetic, plan.hardware)
    )


def _stack_vectors(problem: ProductProblem) -> ProductProblem:
    """Make the rows of one matrix of a batch of rows that share their `b`."""
    *outer, batch, row, column = range(problem.out.rank)
    if problem.sizes[0] > 1 or problem.b.strides[batch] != 0:
        return problem
    swapped = [*outer, row, batch, column]
    b_axes = problem.b.axes()
    b_axes[batch] = (1, 0)
    return replace(
        problem,
        a=problem.a.permute(swapped),
        b=problem.b.with_axes(b_axes),
        out=problem.out.permute(swapped),
        operands=tuple(operand.permute(swapped) for operand in problem.operands),
    )
