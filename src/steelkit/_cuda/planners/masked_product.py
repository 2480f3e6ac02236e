"""Plans for a ProductProblem with block masks: list the live blocks, then multiply those."""

import math
from dataclasses import dataclass

from steelkit._arrays.view import View
from steelkit._cuda.hardware import WARP_THREADS, Hardware
from steelkit._cuda.kernels.folds import FoldTile
from steelkit._cuda.kernels.live_blocks import LiveBlocks, live_blocks
from steelkit._cuda.kernels.masked_gemm import masked_gemm
from steelkit._cuda.kernels.masked_gemv import masked_gemv
from steelkit._cuda.plan import Launch, Plan
from steelkit._cuda.planners import gemm_tiles
from steelkit._cuda.planners.folds import fold_traits
from steelkit._cuda.planners.matrices import is_transposed
from steelkit._cuda.planners.operands import (
    clamp,
    dtype_names,
    extent,
    strided,
    vector_width,
)
from steelkit._cuda.planners.product import (
    arithmetic_of,
    destination,
    gemm_arguments,
    gemm_traits,
    output_arguments,
    tile_count,
)
from steelkit._dtypes import DType
from steelkit._integers import ceil_div
from steelkit._problems import ProductProblem

_LIST_WIDTH = 256  # mask values that a program looks at together
_UNLIMITED = 256  # no tile has a longer side


@dataclass(frozen=True)
class GemvTiling:
    tile: FoldTile
    warps: int
    splits: int


def plan_masked_product(plan: Plan, problem: ProductProblem) -> None:
    m, n, _ = problem.sizes
    if n > 1 and (m == 1 or is_transposed(problem.out)):
        problem = problem.transpose()
    assert problem.masks is not None
    block = problem.masks.block_size
    masks = _masks_by_block(problem)
    live = _plan_lists(plan, masks, problem.accumulator)
    if problem.sizes[1] == 1:
        _plan_gemv(plan, problem, live, block)
        return

    # A tile may span blocks along an axis on which no mask varies.
    m_limit, n_limit = (
        block if any(mask.strides[axis] for mask in masks) else _UNLIMITED for axis in (-3, -2)
    )
    arithmetic = arithmetic_of(plan, problem)
    limits = (m_limit, n_limit, block)
    tiling = gemm_tiles.choose_tiling(problem, arithmetic, plan.hardware, limits, bool(live.scales))
    with destination(plan, problem, tiling.splits) as target:
        arguments = gemm_arguments(plan, problem, target, arithmetic, tiling)
        arguments |= {"live": live, "BLOCK": block}
        traits, programs = gemm_traits(problem, tiling), tile_count(problem, tiling)
        plan.launches.append(
            Launch(masked_gemm, traits, programs, arguments, tiling.warps, tiling.stages)
        )


def choose_gemv_tiling(problem: ProductProblem, block: int, hardware: Hardware) -> GemvTiling:
    m, _, k = problem.sizes
    per_thread = 2 * vector_width(problem.a)
    if is_transposed(problem.a):
        warps, rows, axis = 8, block, 0
    else:
        warps, rows, axis = 4, 8, 1
    tile = FoldTile(rows, warps * WARP_THREADS * per_thread // rows, axis)
    programs = math.prod(problem.batch_shape) * ceil_div(m, rows)
    splits = clamp(8 * hardware.processors // programs, 1, k // (16 * max(tile.span, block)))
    return GemvTiling(tile, warps, splits)


def _plan_gemv(plan: Plan, problem: ProductProblem, live: LiveBlocks, block: int) -> None:
    m, _, k = problem.sizes
    tiling = choose_gemv_tiling(problem, block, plan.hardware)
    batch_rank = len(problem.batch_shape)
    with destination(plan, problem, tiling.splits) as target:
        arguments = output_arguments(problem, target) | {
            "matrix": strided(problem.a, batch_rank, 1, 1),
            "vector": strided(problem.b.transpose(), batch_rank, 1, 1),
            "k": extent(k, vector_width(problem.a, problem.b)),
            "live": live,
            "TILE": tiling.tile,
            "ACCUMULATOR": problem.accumulator,
            "BLOCK": block,
        }
        traits = fold_traits([problem.a, problem.b, problem.out], tiling.tile)
        programs = math.prod(problem.batch_shape) * tiling.splits * ceil_div(m, tiling.tile.kept)
        plan.launches.append(Launch(masked_gemv, traits, programs, arguments, tiling.warps))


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


def _plan_lists(plan: Plan, masks: list[View], accumulator: DType) -> LiveBlocks:
    *places, depth = masks[0].shape
    shape = tuple(
        size if any(mask.strides[axis] for mask in masks) else 1 for axis, size in enumerate(places)
    )
    all_boolean = all(mask.dtype is DType.bool for mask in masks)
    scales = [] if all_boolean else [plan.allocate((*shape, depth), accumulator)]
    live = LiveBlocks(
        strided(plan.allocate(shape, DType.int32), len(shape), hints=False),
        strided(plan.allocate((*shape, depth), DType.int32), len(shape), hints=False),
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
