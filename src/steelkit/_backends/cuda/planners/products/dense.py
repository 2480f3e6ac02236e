"""Plans for a ProductProblem with no masks or segments."""

import math
from dataclasses import replace

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.matrices import is_transposed
from steelkit._backends.cuda.planners.products.gemm import choose_tiling, plan_gemm
from steelkit._backends.cuda.planners.products.gemm_tiles import gemv_on_tensor_cores
from steelkit._backends.cuda.planners.products.sums import plan_as_reduction
from steelkit._ir.problems import ProductProblem
from steelkit._sizes import at_most

_MAX_TINY_AREA = 16  # a result this small would leave nearly all of a tensor core's tile empty

# A GEMM starts a program for each matrix, and an SM starts only one in about 150 ns.
_MAX_TINY_VOLUME = 1024
_MANY_MATRICES = 8  # for each SM

LEAST_FOLDED_SIDE = 32
_LEAST_FOLDED_AREA = 64 * 64  # for each SM


def plan_dense_product(plan: Plan, problem: ProductProblem) -> None:
    if problem.has_plain_factors:  # only a GEMM can load any others
        problem = _stack_vectors(problem.transpose() if problem.sizes[1] == 1 else problem)
        if _is_better_summed(problem, plan.hardware):
            plan_as_reduction(plan, problem)
            return
        if is_transposed(problem.out):
            problem = problem.transpose()
    plan_gemm(plan, problem, choose_tiling(problem, plan.hardware))


def can_fold_in_gemm(problem: ProductProblem, hardware: Hardware) -> bool:
    """A tile's columns are combined in no order. A product with few tiles is cheap to store."""
    assert problem.totals
    is_wide = at_most(*problem.sizes[:2]) >= LEAST_FOLDED_SIDE
    fills_gpu = problem.out.size >= hardware.sm_count * _LEAST_FOLDED_AREA
    return problem.totals.fold.commutes and is_wide and fills_gpu


def plan_folded_product(plan: Plan, problem: ProductProblem) -> None:
    plan_gemm(plan, problem, choose_tiling(problem, plan.hardware))


def _is_better_summed(problem: ProductProblem, hardware: Hardware) -> bool:
    m, n, k = problem.sizes
    if m * n <= _MAX_TINY_AREA or (m == 1 and not gemv_on_tensor_cores(problem, hardware)):
        return True
    are_many = math.prod(problem.batch_shape) >= _MANY_MATRICES * hardware.sm_count
    return are_many and m * n * k <= _MAX_TINY_VOLUME


def _stack_vectors(problem: ProductProblem) -> ProductProblem:
    """Turn a batch of single rows that share their `b` into the rows of one matrix."""
    *outer, batch, row, column = range(problem.out.rank)
    if problem.sizes[0] > 1 or problem.b.strides[batch] != 0:
        return problem
    swapped = [*outer, row, batch, column]
    b_axes = problem.b.axes()
    b_axes[batch] = (1, 0)
    problem = problem.with_each_like_out(lambda x: x.permute(swapped))
    return replace(problem, a=problem.a.permute(swapped), b=problem.b.with_axes(b_axes))
