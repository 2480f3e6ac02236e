"""Plans for a ProductProblem with block masks: list the live blocks, then multiply those."""

import math

from steelkit._backends.cuda.hardware import WARP_THREADS, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners.folds.arguments import fold_traits
from steelkit._backends.cuda.planners.matrices import is_transposed
from steelkit._backends.cuda.planners.operands import (
    dtype_names,
    extent,
    load_width,
    strided,
    vector_width,
)
from steelkit._backends.cuda.planners.products import gemm_tiles, hopper_gemm, hopper_tiles
from steelkit._backends.cuda.planners.products.gemm import (
    arithmetic_of,
    count_split_tiles,
    gemm_arguments,
    output_arguments,
)
from steelkit._backends.cuda.planners.products.gemm_tiles import gemv_on_tensor_cores
from steelkit._backends.cuda.planners.products.sums import destination
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.products.live_blocks import LiveBlocks, live_blocks
from steelkit._backends.cuda.portable.products.masked_gemm import masked_gemm
from steelkit._backends.cuda.portable.products.masked_gemv import masked_gemv
from steelkit._integers import ceil_div, clamp
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View

_LIST_WIDTH = 256  # mask values that a program looks at together
_GEMV_ROWS = 16
_GEMV_WARPS = 4
_GEMV_PROGRAMS = 8  # for each processor
_LEAST_GEMV_STEPS = 16  # for each split, if every block were live


def plan_masked_product(plan: Plan, problem: ProductProblem) -> None:
    if problem.sizes[1] == 1 or (problem.sizes[0] > 1 and is_transposed(problem.out)):
        problem = problem.transpose()
    m, n, _ = problem.sizes
    if m == 1:
        small_blocks = _block_size(problem) < WARPGROUP_ROWS  # too little for a step of the GEMM
        if small_blocks or not gemv_on_tensor_cores(problem, plan.hardware):
            _plan_gemv(plan, problem.transpose())
            return
    m_limit, n_limit, _ = _tile_limits(problem)
    # The tensor cores take a narrow tile at twice the speed of a low one.
    is_low = m_limit < WARPGROUP_ROWS <= min(n_limit, n)
    _plan_gemm(plan, problem.transpose() if is_low else problem)


def _plan_gemm(plan: Plan, problem: ProductProblem) -> None:
    live, arithmetic = _plan_lists(plan, problem), arithmetic_of(plan, problem)
    limits, accumulators = _tile_limits(problem), 1 + len(live.scales)
    if not live.scales and (fast := hopper_tiles.choose_tiling(problem, plan.hardware, limits)):
        hopper_gemm.plan_hopper_gemm(plan, problem, fast, live)
        return
    tiling = gemm_tiles.choose_tiling(problem, arithmetic, plan.hardware, limits, accumulators)
    with destination(plan, problem, tiling.splits) as target:
        arguments = gemm_arguments(plan, problem, target, arithmetic, tiling)
        arguments |= {"live": live, "BLOCK_SIZE": _block_size(problem)}
        traits = gemm_tiles.gemm_traits(problem, tiling.m, tiling.n, tiling.k)
        programs = count_split_tiles(problem, tiling)
        plan.launches.append(
            Launch(masked_gemm, traits, programs, arguments, tiling.warps, tiling.stages)
        )


def _tile_limits(problem: ProductProblem) -> tuple[int, int, int]:
    """A tile may span a few blocks, along an axis on which no mask varies."""
    block, masks = _block_size(problem), _masks_by_block(problem)
    m_limit, n_limit = (
        block if any(mask.strides[axis] for mask in masks) else 4 * block for axis in (-3, -2)
    )
    return m_limit, n_limit, block


def _choose_gemv_tiling(problem: ProductProblem, hardware: Hardware) -> tuple[FoldTile, int]:
    """The tile, and the number of splits."""
    (m, _, k), block = problem.sizes, _block_size(problem)
    rows, axis = (block, 0) if is_transposed(problem.a) else (_GEMV_ROWS, 1)
    width = load_width(problem.a, -1 if axis == 1 else -2)
    per_thread = clamp(4 * width, 16, 32) if axis == 1 else clamp(4 * width, 8, 32)
    tile = FoldTile(rows, _GEMV_WARPS * WARP_THREADS * per_thread // rows, axis)
    programs = math.prod(problem.batch_shape) * ceil_div(m, rows)
    wanted = hardware.sm_count * _GEMV_PROGRAMS * (2 if width == 1 else 1)
    return tile, clamp(wanted // programs, 1, k // (_LEAST_GEMV_STEPS * max(tile.span, block)))


def _plan_gemv(plan: Plan, problem: ProductProblem) -> None:
    """For n = 1."""
    m, _, k = problem.sizes
    live, batch_rank = _plan_lists(plan, problem), len(problem.batch_shape)
    tile, splits = _choose_gemv_tiling(problem, plan.hardware)
    with destination(plan, problem, splits) as target:
        arguments = output_arguments(problem, target, (tile.kept, 1)) | {
            "matrix": strided(problem.a, batch_rank, 1, 1),
            "vector": strided(problem.b.transpose(), batch_rank, 1, 1),
            "k": extent(k, vector_width(problem.a, problem.b)),
            "live": live,
            "TILE": tile,
            "ACCUMULATOR": problem.accumulator,
            "BLOCK_SIZE": _block_size(problem),
        }
        traits = fold_traits([problem.a, problem.b, problem.out], tile)
        programs = math.prod(problem.batch_shape) * splits * ceil_div(m, tile.kept)
        plan.launches.append(Launch(masked_gemv, traits, programs, arguments, _GEMV_WARPS))


def _block_size(problem: ProductProblem) -> int:
    assert problem.masks is not None
    return problem.masks.block_size


def _masks_by_block(problem: ProductProblem) -> list[View]:
    """Each mask, broadcast to (*batch, m blocks, n blocks, k blocks)."""
    masks = problem.masks
    assert masks is not None
    shape = (*problem.batch_shape, *(ceil_div(size, masks.block_size) for size in problem.sizes))
    aligned = (
        masks.out and masks.out.insert_axis(-1),
        masks.lhs and masks.lhs.insert_axis(-2),
        masks.rhs and masks.rhs.transpose().insert_axis(-3),
    )
    return [mask.broadcast_to(shape) for mask in aligned if mask]


def _plan_lists(plan: Plan, problem: ProductProblem) -> LiveBlocks:
    masks = _masks_by_block(problem)
    *places, depth = masks[0].shape
    shape = tuple(
        size if any(mask.strides[axis] for mask in masks) else 1 for axis, size in enumerate(places)
    )
    all_boolean = all(mask.dtype is DType.bool for mask in masks)
    scales = [] if all_boolean else [plan.temporary((*shape, depth), problem.accumulator)]
    live = LiveBlocks(
        strided(plan.temporary(shape, DType.int32), len(shape), hints=False),
        strided(plan.temporary((*shape, depth), DType.int32), len(shape), hints=False),
        tuple(strided(view, len(shape), hints=False) for view in scales),
    )
    arguments = {
        "masks": tuple(strided(mask, len(shape), 1, hints=False) for mask in masks),
        "live": live,
        "list_shape": shape,
        "depth_blocks": depth,
        "WIDTH": _LIST_WIDTH,
    }
    plan.launches.append(Launch(live_blocks, dtype_names(masks), math.prod(shape), arguments, 1))
    return live
