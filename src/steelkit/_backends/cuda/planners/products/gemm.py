"""The launch of the portable `gemm`, and the arguments that the masked kernels take too."""

from typing import Any

from steelkit._backends.cuda.plan import Descriptor, Function, Launch, Plan
from steelkit._backends.cuda.planners.arithmetic import choose_arithmetic, needs_column_major
from steelkit._backends.cuda.planners.matrices import (
    can_store_by_tma,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    packed_argument,
)
from steelkit._backends.cuda.planners.operands import all_strided, strided
from steelkit._backends.cuda.planners.products import gemm_tiles
from steelkit._backends.cuda.planners.products.gemm_tiles import Tile
from steelkit._backends.cuda.planners.products.sums import Destination, destination
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.products.gemm import gemm
from steelkit._backends.cuda.portable.products.segments import SegmentList
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._integers import ceil_div
from steelkit._ir.problems import ProductProblem


def plan_gemm(
    plan: Plan,
    problem: ProductProblem,
    arithmetic: Arithmetic,
    tiling: gemm_tiles.GemmTiling,
    segment_list: SegmentList | None = None,
) -> None:
    tiles = count_split_tiles(problem, tiling)
    with destination(plan, problem, tiling.splits) as target:
        arguments = gemm_arguments(plan, problem, target, arithmetic, tiling) | {
            "tiles": tiles,
            "steps": ceil_div(problem.sizes[2], tiling.k * tiling.splits),
            "segment_list": (segment_list,) if segment_list else (),
            "PERSISTENT": tiling.persistent,
        }
        programs = min(tiles, plan.hardware.sm_count) if tiling.persistent else tiles
        traits = gemm_tiles.gemm_traits(problem, tiling.m, tiling.n, tiling.k)
        plan.launches.append(Launch(gemm, traits, programs, arguments, tiling.warps, tiling.stages))


def arithmetic_of(plan: Plan, problem: ProductProblem) -> Arithmetic:
    views, depth = [problem.a, problem.b], problem.sizes[2]
    return choose_arithmetic(views, problem.accumulator, depth, plan.hardware, problem.allow_tf32)


def count_split_tiles(problem: ProductProblem, tiling: gemm_tiles.GemmTiling) -> int:
    return gemm_tiles.count_tiles(problem, (tiling.m, tiling.n)) * tiling.splits


def output_arguments(problem: ProductProblem, target: Destination, tile: Tile) -> dict[str, Any]:
    batch_rank = len(problem.batch_shape)
    return {
        "out": strided(target.out, batch_rank, 1, 1, 1),
        "operands": all_strided(target.operands, batch_rank, 1, 1),
        "sizes": gemm_tiles.sizes_argument(problem, tile, splits=target.out.shape[-1]),
        "EPILOGUE": Function(target.epilogue, 1 + len(target.operands)),
    }


def gemm_arguments(
    plan: Plan,
    problem: ProductProblem,
    target: Destination,
    arithmetic: Arithmetic,
    tiling: gemm_tiles.GemmTiling,
) -> dict[str, Any]:
    """Those that the dense and the masked kernel have in common."""
    n, b_reuse = problem.sizes[1], gemm_tiles.reuse_of_b(problem)
    a, b, hardware, use_tma = problem.a, problem.b, plan.hardware, tiling.use_tma
    a = in_fast_layout(plan, a, n, use_tma=use_tma)
    if problem.b_format:
        b_argument: Any = packed_argument(b, problem.b_format)
        b_transposed = problem.b_format.along_k
    else:
        column_major = needs_column_major(arithmetic, hardware)
        b = in_fast_layout(plan, b, b_reuse, use_tma=use_tma, column_major=column_major)
        b_argument = matrices_argument(b, (tiling.k, tiling.n), hardware, use_tma=use_tma)
        b_transposed = is_transposed(b)
    arguments = output_arguments(problem, target, (tiling.m, tiling.n)) | {
        "a": matrices_argument(a, (tiling.m, tiling.k), hardware, use_tma=use_tma),
        "b": b_argument,
        "TILE": ProductTile(
            tiling.m,
            tiling.n,
            tiling.k,
            a_transposed=is_transposed(a),
            b_transposed=b_transposed,
            bands_columns=gemm_tiles.bands_columns(problem),
            slices=tiling.slices,
            bits=problem.b_format.bits if problem.b_format else 0,
            group_size=problem.b_format.group_size if problem.b_format else 0,
        ),
        "ARITHMETIC": arithmetic,
    }
    stores_whole_tiles = tiling.splits == 1 and problem.segmented_axis != "m"
    if use_tma and stores_whole_tiles and can_store_by_tma(problem.out, hardware):
        arguments["out"] = Descriptor(problem.out, (tiling.m, tiling.n // tiling.slices))
    return arguments
