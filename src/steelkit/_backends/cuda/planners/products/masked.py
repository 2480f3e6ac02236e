"""Plans for a ProductProblem with block masks: list the live blocks, then multiply those."""

import math

from steelkit._backends.cuda.hardware import WARP_THREADS, WARPGROUP_ROWS
from steelkit._backends.cuda.plan import Constant, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import without_float8
from steelkit._backends.cuda.planners.folds.arguments import fold_traits
from steelkit._backends.cuda.planners.matrices import is_transposed
from steelkit._backends.cuda.planners.operands import (
    dtype_names,
    extent,
    load_width,
    strided,
    vector_width,
)
from steelkit._backends.cuda.planners.products import gemm_tiles
from steelkit._backends.cuda.planners.products.gemm import (
    choose_tiling,
    output_arguments,
    plan_gemm,
)
from steelkit._backends.cuda.planners.products.sums import destination
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.products.live_blocks import LiveBlocks, live_blocks
from steelkit._backends.cuda.portable.products.masked_gemv import masked_gemv
from steelkit._integers import ceil_div, clamp
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem

_LIST_WIDTH = 256  # mask values that a program looks at together
_GEMV_ROWS = 16
_GEMV_WARPS = 4
_GEMV_PROGRAMS = 8  # for each SM
_LEAST_GEMV_STEPS = 16  # for each split, if every block were live


def plan_masked_product(plan: Plan, problem: ProductProblem) -> None:
    if not problem.b_format:  # which only `b` can have, and only a GEMM can load
        if problem.sizes[1] == 1 or (problem.sizes[0] > 1 and is_transposed(problem.out)):
            problem = problem.transpose()
        (m, n, _), (m_limit, n_limit, block) = problem.sizes, gemm_tiles.tile_limits(problem)
        small_blocks = block < WARPGROUP_ROWS  # too little for a step of the GEMM
        prefers_gemv = small_blocks or not gemm_tiles.gemv_on_tensor_cores(problem, plan.hardware)
        if m == 1 and prefers_gemv and not (problem.a.dtype.is_float8 or problem.b.dtype.is_float8):
            _plan_gemv(plan, problem.transpose(), block)
            return
        # The tensor cores take a tall, narrow tile at twice the speed of a short, wide one.
        if m_limit < WARPGROUP_ROWS <= min(n_limit, n):
            problem = problem.transpose()
    plan_gemm(plan, problem, choose_tiling(problem, plan.hardware), live=_plan_lists(plan, problem))


def _plan_gemv(plan: Plan, problem: ProductProblem, block: int) -> None:
    """For n = 1."""
    (m, _, k), batch_rank = problem.sizes, len(problem.batch_shape)
    rows, axis = (block, 0) if is_transposed(problem.a) else (_GEMV_ROWS, 1)
    width = load_width(problem.a, -1 if axis == 1 else -2)
    per_thread = clamp(4 * width, 16 if axis == 1 else 8, 32)
    tile = FoldTile(rows, _GEMV_WARPS * WARP_THREADS * per_thread // rows, axis)
    tiles = math.prod(problem.batch_shape) * ceil_div(m, rows)
    wanted = plan.hardware.sm_count * _GEMV_PROGRAMS * (2 if width == 1 else 1)
    splits = clamp(wanted // tiles, 1, k // (_LEAST_GEMV_STEPS * max(tile.span, block)))
    live = _plan_lists(plan, problem)
    with destination(plan, problem, splits) as target:
        arguments = output_arguments(problem, target, (tile.kept, 1)) | {
            "matrix": strided(problem.a, batch_rank, 1, 1),
            "vector": strided(problem.b.transpose(), batch_rank, 1, 1),
            "k": extent(k, vector_width(problem.a, problem.b)),
            "live": live,
            "TILE": tile,
            "ACCUMULATOR": problem.accumulator,
        }
        name = fold_traits([problem.a, problem.b, problem.out], tile)
        plan.launches.append(Launch(masked_gemv, name, tiles * splits, arguments, _GEMV_WARPS))


def _plan_lists(plan: Plan, problem: ProductProblem) -> LiveBlocks:
    given = without_float8(plan, problem.masks)
    blocks = (*problem.batch_shape, *(ceil_div(size, given.block_size) for size in problem.sizes))
    aligned = (
        given.out and given.out.insert_axis(-1),
        given.lhs and given.lhs.insert_axis(-2),
        given.rhs and given.rhs.transpose().insert_axis(-3),
    )
    masks = [mask.broadcast_to(blocks) for mask in aligned if mask]
    *places, k_blocks = blocks
    shape = tuple(
        size if any(mask.strides[axis] for mask in masks) else 1 for axis, size in enumerate(places)
    )
    is_scaled = gemm_tiles.scales_blocks(problem)
    scales = [plan.temporary((*shape, k_blocks), problem.accumulator)] if is_scaled else []
    live = LiveBlocks(
        strided(plan.temporary(shape, DType.int32), len(shape), hints=False),
        strided(plan.temporary((*shape, k_blocks), DType.int32), len(shape), hints=False),
        tuple(strided(view, len(shape), hints=False) for view in scales),
        Constant(given.block_size),
    )
    arguments = {
        "masks": tuple(strided(mask, len(shape), 1, hints=False) for mask in masks),
        "live": live,
        "list_shape": shape,
        "k_blocks": k_blocks,
        "WIDTH": _LIST_WIDTH,
    }
    plan.launches.append(Launch(live_blocks, dtype_names(masks), math.prod(shape), arguments, 1))
    return live
