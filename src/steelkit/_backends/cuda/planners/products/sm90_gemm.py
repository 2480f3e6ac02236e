"""The launch of `sm90_gemm` for operands that have no format."""

import math
from dataclasses import replace
from typing import Any

from steelkit._backends.cuda.plan import Constant, Descriptor, Function, Launch, Plan
from steelkit._backends.cuda.planners.matrices import (
    in_fast_layout,
    is_transposed,
    matrices_argument,
)
from steelkit._backends.cuda.planners.operands import all_strided
from steelkit._backends.cuda.planners.products import gemm_tiles, sm90_tiles
from steelkit._backends.cuda.planners.products.sm90_tiles import TILE_K, Sm90Tiling
from steelkit._backends.cuda.portable.products.live_blocks import LiveBlocks
from steelkit._backends.cuda.portable.products.schedule import Schedule
from steelkit._backends.cuda.portable.products.segments import SegmentList
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90.traits import GemmTraits, consumer_registers, start_registers
from steelkit._integers import ceil_div
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most


def plan_launch(
    plan: Plan,
    problem: ProductProblem,
    tiling: Sm90Tiling,
    live: LiveBlocks | None,
    segments: SegmentList | None,
) -> None:
    from steelkit._backends.cuda.sm90.products.gemm import sm90_gemm
    from steelkit._backends.cuda.sm90.products.plain import PlainLoader
    from steelkit._backends.cuda.sm90.products.widths import part_widths

    out, problem = problem.out, tiling.view_of(problem)
    (_, n, k), b_reuse, hardware = problem.sizes, gemm_tiles.reuse_of_b(problem), plan.hardware
    is_large = tiling.consumers == 2  # smaller tiles are bound by their loads
    a_has_slack = is_large and (tiling.m < tiling.n or tiling.cluster_n == 2)
    b_has_slack = is_large and (tiling.n < tiling.m or tiling.cluster_m == 2)
    a = in_fast_layout(plan, problem.a, n, use_tma=True, has_slack=a_has_slack)
    b = in_fast_layout(plan, problem.b, b_reuse, use_tma=True, has_slack=b_has_slack)
    b_widths = part_widths(tiling.n)
    assert is_transposed(b) or b_widths[-1] >= TILE_K, "the parts must have one swizzle"

    tiles, rows = tiling.count_tiles(problem), tiling.m // tiling.consumers
    axis = problem.segmented_axis
    if axis == "m":
        out = _windows(out, rows)
    elif axis == "k":
        a, b = _windows(a.transpose(), TILE_K).transpose(), _windows(b, TILE_K)
    consumers = 2 if tiles > hardware.sm_count else tiling.consumers
    buffers = sm90_tiles.choose_buffers(problem, tiling, consumers, hardware)
    copied = math.gcd(tiling.n, buffers.slice_width)
    operands: list[Any] = list(all_strided(problem.operands, len(problem.batch_shape), 1, 1))
    if (landing := sm90_tiles.landing_operand(problem, tiling, hardware)) is not None:
        operands[landing] = Descriptor(operands[landing].base, (rows, tiling.n))

    tile = tiling.m, tiling.n, TILE_K
    arguments = {
        "a": matrices_argument(a, (rows, TILE_K), hardware, use_tma=True),
        "b": tuple(matrices_argument(b, (TILE_K, x), hardware, use_tma=True) for x in b_widths),
        "out": Descriptor(out, (copied, rows) if tiling.is_swapped else (rows, copied)),
        "operands": tuple(operands),
        "sizes": gemm_tiles.sizes_argument(problem, tiling.span, Constant(1)),
        "schedule": Schedule(tiles, ceil_div(k, TILE_K), live, segments, Constant(axis)),
        "loader": PlainLoader(),
        "EPILOGUE": Function(problem.epilogue, 1 + len(problem.operands)),
        "TILE": ProductTile(*tile, gemm_tiles.swizzles_columns(problem)),
        "TRAITS": GemmTraits(
            cluster_m=tiling.cluster_m,
            cluster_n=tiling.cluster_n,
            cluster_size=tiling.cluster_m * tiling.cluster_n,
            consumers=consumers,
            consumers_per_tile=tiling.consumers,
            registers=consumer_registers(),
            a_transposed=is_transposed(a),
            b_transposed=is_transposed(b),
            is_swapped=tiling.is_swapped,
            **buffers._asdict(),
        ),
    }
    name, programs = gemm_tiles.gemm_name(problem, *tile), at_most(tiles, hardware.sm_count)
    plan.launches.append(Launch(sm90_gemm, name, programs, arguments, registers=start_registers()))


def _windows(matrix: View, height: int) -> View:
    """A batch whose member w holds the rows before row w. Rows before the first are never used."""
    _, (rows, stride), columns = matrix.axes()
    windows = matrix.with_axes([(rows + 1, stride), (height, stride), columns])
    return replace(windows, offset=matrix.offset - height * stride)
