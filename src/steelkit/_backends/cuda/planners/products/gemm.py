"""The choice of a GEMM kernel and its tiles, and the launch of the portable one."""

import math
from typing import Any, TypeAlias

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Constant, Descriptor, Function, Launch, Plan
from steelkit._backends.cuda.planners.arithmetic import needs_column_major
from steelkit._backends.cuda.planners.matrices import can_store_by_tma, in_fast_layout
from steelkit._backends.cuda.planners.operands import all_strided
from steelkit._backends.cuda.planners.products import (
    gemm_tiles,
    sm90_gemm,
    sm90_quantized,
    sm90_tiles,
    small_tiles,
)
from steelkit._backends.cuda.planners.products.loaders import portable_loader, scales_argument
from steelkit._backends.cuda.planners.products.sums import Destination, destination
from steelkit._backends.cuda.portable.products.gemm import gemm
from steelkit._backends.cuda.portable.products.live_blocks import LiveBlocks
from steelkit._backends.cuda.portable.products.schedule import Schedule
from steelkit._backends.cuda.portable.products.segments import SegmentList
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._integers import ceil_div
from steelkit._ir.problems import ProductProblem
from steelkit._sizes import at_most

Tiling: TypeAlias = gemm_tiles.GemmTiling | sm90_tiles.Sm90Tiling | sm90_quantized.QuantizedTiling

# Tensor cores decode faster than FMA units, but they need two more launches.
_MOST_WEIGHTS_FOR_ONE_LAUNCH = 32 << 20


def choose_tiling(problem: ProductProblem, hardware: Hardware) -> Tiling:
    if problem.b_format:
        one_row = gemm_tiles.choose_one_row_tiling(problem, hardware)
        sm90 = sm90_quantized.choose_tiling(problem, hardware)
        is_small = math.prod((*problem.batch_shape, *problem.sizes)) <= _MOST_WEIGHTS_FOR_ONE_LAUNCH
        quantized = one_row or sm90 if is_small else sm90 or one_row
        return quantized or gemm_tiles.choose_quantized_tiling(problem, hardware)
    special = sm90_tiles.choose_tiling(problem, hardware) or small_tiles.choose_tiling(
        problem, hardware
    )
    return special or gemm_tiles.choose_tiling(problem, hardware)


def plan_gemm(
    plan: Plan,
    problem: ProductProblem,
    tiling: Tiling,
    live: LiveBlocks | None = None,
    segments: SegmentList | None = None,
) -> None:
    if isinstance(tiling, sm90_tiles.Sm90Tiling):
        return sm90_gemm.plan_launch(plan, problem, tiling, live, segments)
    if isinstance(tiling, sm90_quantized.QuantizedTiling):
        return sm90_quantized.plan_launch(plan, problem, tiling, segments)

    (_, n, k), hardware, use_tma = problem.sizes, plan.hardware, tiling.use_tma
    a, b = in_fast_layout(plan, problem.a, n, use_tma=use_tma), problem.b
    if not problem.b_format:
        by_columns = tiling.m >= WARPGROUP_ROWS and needs_column_major(tiling.arithmetic, hardware)
        reuse = gemm_tiles.reuse_of_b(problem)
        b = in_fast_layout(plan, b, reuse, use_tma=use_tma, column_major=by_columns)
    elif tiling.m == 1:
        a = gemm_tiles.in_spans(a, k, problem.b_format)
    tile, axis = (tiling.m, tiling.n, tiling.k), problem.segmented_axis
    tiles = gemm_tiles.count_tiles(problem, tile[:2]) * tiling.splits
    steps = ceil_div(k, tiling.k * tiling.splits)
    with destination(plan, problem, tiling.splits, tiling.n) as target:
        arguments: dict[str, Any] = output_arguments(problem, target, tile[:2]) | {
            "first_program": Constant(0),
            "a": portable_loader(a, None, (tiling.m, tiling.k), hardware, use_tma),
            "b": portable_loader(b, problem.b_format, (tiling.k, tiling.n), hardware, use_tma),
            "schedule": Schedule(
                tiles, steps, live, segments, Constant(axis), scales_argument(problem)
            ),
            "FOLD": target.fold,
            "TILE": ProductTile(*tile, gemm_tiles.swizzles_columns(problem), tiling.slices),
            "ARITHMETIC": tiling.arithmetic,
            "PERSISTENT": tiling.persistent,
        }
        if tiling.m == 1:  # a program is so short that the divisions that place it would show
            one = Constant(1)
            arguments["sizes"] = arguments["sizes"]._replace(m=one, splits=one, swizzle=one)
        stores_whole_tiles = tiling.splits == 1 and axis not in ("m", "n") and not problem.totals
        if use_tma and stores_whole_tiles and can_store_by_tma(problem.out, hardware):
            out = Descriptor(problem.out, (tiling.m, tiling.n // tiling.slices))
            arguments["outputs"] = (out, *arguments["outputs"][1:])
        programs = at_most(tiles, hardware.sm_count) if tiling.persistent else tiles
        name = gemm_tiles.gemm_name(problem, *tile)
        resources = tiling.warps, tiling.stages, tiling.registers
        can_join = not (tiling.persistent or problem.schedule)
        plan.launches.append(Launch(gemm, name, programs, arguments, *resources, can_join=can_join))
    return None


def output_arguments(
    problem: ProductProblem, target: Destination, tile: gemm_tiles.Tile
) -> dict[str, Any]:
    batch_rank, splits = len(problem.batch_shape), 1 if target.fold else target.outputs[0].shape[-1]
    return {
        "outputs": all_strided(target.outputs, batch_rank, 1, 1, 1),
        "operands": all_strided(target.operands, batch_rank, 1, 1),
        "sizes": gemm_tiles.sizes_argument(problem, tile, splits),
        "EPILOGUE": Function(target.epilogue, 1 + len(target.operands)),
    }
