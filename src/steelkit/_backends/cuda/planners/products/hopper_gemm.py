"""Plans for the products that `hopper_gemm` can take."""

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
from steelkit._backends.cuda.planners.products import gemm_tiles, hopper_tiles
from steelkit._backends.cuda.planners.products.hopper_tiles import DEPTH, HopperTiling
from steelkit._backends.cuda.portable.products.live_blocks import LiveBlocks
from steelkit._backends.cuda.portable.products.segments import SegmentList
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90.traits import GemmTraits, consumer_registers, start_registers
from steelkit._integers import ceil_div
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View


def plan_hopper_gemm(
    plan: Plan,
    problem: ProductProblem,
    tiling: HopperTiling,
    live: LiveBlocks | None = None,
    segment_list: SegmentList | None = None,
) -> None:
    from steelkit._backends.cuda.sm90.products.gemm import hopper_gemm
    from steelkit._backends.cuda.sm90.products.widths import part_widths

    out, problem = problem.out, tiling.view_of(problem)
    (_, n, k), b_reuse, hardware = problem.sizes, gemm_tiles.reuse_of_b(problem), plan.hardware
    # Smaller tiles are bound by their loads.
    a_has_slack = tiling.layers == 2 and (tiling.m < tiling.n or tiling.across == 2)
    b_has_slack = tiling.layers == 2 and (tiling.n < tiling.m or tiling.down == 2)
    a = in_fast_layout(plan, problem.a, n, use_tma=True, has_slack=a_has_slack)
    b = in_fast_layout(plan, problem.b, b_reuse, use_tma=True, has_slack=b_has_slack)
    b_widths = part_widths(tiling.n)
    assert is_transposed(b) or b_widths[-1] >= DEPTH, "the parts must have one swizzle"

    tiles, rows = tiling.count_tiles(problem), tiling.m // tiling.layers
    axis = problem.segmented_axis
    if axis == "m":
        out = _windows(out, rows)
    elif axis == "k":
        a, b = _windows(a.transpose(), DEPTH).transpose(), _windows(b, DEPTH)
    teams = 2 if tiles > hardware.sm_count else tiling.layers
    buffers = hopper_tiles.choose_buffers(problem, tiling, teams, hardware)
    copied = math.gcd(tiling.n, buffers.slice_width)
    operands: list[Any] = list(all_strided(problem.operands, len(problem.batch_shape), 1, 1))
    if (landing := hopper_tiles.landing_operand(problem, tiling, hardware)) is not None:
        operands[landing] = Descriptor(operands[landing].base, (rows, tiling.n))

    tile = tiling.m, tiling.n, DEPTH
    sizes = gemm_tiles.sizes_argument(problem, tiling.span, splits=1)
    arguments = {
        "a": matrices_argument(a, (rows, DEPTH), hardware, use_tma=True),
        "b": tuple(matrices_argument(b, (DEPTH, x), hardware, use_tma=True) for x in b_widths),
        "out": Descriptor(out, (copied, rows) if tiling.is_swapped else (rows, copied)),
        "operands": tuple(operands),
        "sizes": sizes._replace(splits=Constant(1)),
        "tiles": tiles,
        "steps": ceil_div(k, DEPTH),
        "live": (live,) if live else (),
        "segment_list": (segment_list,) if segment_list else (),
        "factors": (),
        "EPILOGUE": Function(problem.epilogue, 1 + len(problem.operands)),
        "TILE": ProductTile(
            *tile,
            bands_columns=gemm_tiles.bands_columns(problem),
            a_transposed=is_transposed(a),
            b_transposed=is_transposed(b),
        ),
        "TRAITS": GemmTraits(
            down=tiling.down,
            across=tiling.across,
            teams=teams,
            layers=tiling.layers,
            stages=buffers.stages,
            block_size=problem.masks.block_size if problem.masks else DEPTH,
            registers=consumer_registers(),
            staged=buffers.staged,
            slice_width=buffers.slice_width,
            is_swapped=tiling.is_swapped,
            segmented_axis=axis,
        ),
    }
    traits, programs = gemm_tiles.gemm_traits(problem, *tile), min(tiles, hardware.sm_count)
    plan.launches.append(
        Launch(hopper_gemm, traits, programs, arguments, registers=start_registers())
    )


def _windows(matrix: View, lines: int) -> View:
    """A batch whose member w is the rows before row w. No row before the first is ever touched."""
    _, (rows, stride), columns = matrix.axes()
    windows = matrix.with_axes([(rows + 1, stride), (lines, stride), columns])
    return replace(windows, offset=matrix.offset - lines * stride)
