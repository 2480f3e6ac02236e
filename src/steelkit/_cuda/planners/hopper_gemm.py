"""Plans for the products that `hopper.gemm` can take, and its tile rules."""

import math
from dataclasses import dataclass
from typing import Any

from steelkit._arrays.view import View, only_views
from steelkit._cuda.hardware import WARP_THREADS, Hardware
from steelkit._cuda.kernels.live_blocks import LiveBlocks
from steelkit._cuda.kernels.products import ProductTile
from steelkit._cuda.plan import Descriptor, Function, Launch, Plan
from steelkit._cuda.planners import gemm_tiles
from steelkit._cuda.planners.gemm_tiles import LONGEST_SIDE, WARPGROUP_ROWS
from steelkit._cuda.planners.matrices import (
    can_describe,
    can_store_by_tma,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    reaches_tma,
)
from steelkit._cuda.planners.operands import all_strided
from steelkit._integers import ceil_div
from steelkit._problems import ProductProblem

START_REGISTERS = 168  # of each thread: the file, shared out evenly among three groups of warps

_DEPTH = 64  # of a step: the widest swizzle, in halves
_SHALLOW_DEPTH = 2048  # up to which setting up more stages costs more than they gain
_MAX_SHALLOW_STAGES = 6
_MAX_STAGES = 12
_STAGING_BYTES = 32 << 10  # for each team
_TEAM_WARPS = 8  # of all teams together
_DATA_REGISTERS = 180  # of a thread, for the accumulator and the epilogue's operands

# The speed of each tile on an H100, as a share of the best. Small ones load more for each product.
_TILE_SPEEDS = {
    (128, 256): 1.0,
    (256, 128): 0.96,
    (128, 224): 0.94,
    (128, 192): 0.95,
    (128, 160): 0.87,
    (128, 128): 0.9,
    (256, 64): 0.8,
    (64, 256): 0.88,
    (64, 192): 0.83,
    (64, 128): 0.71,
    (64, 64): 0.51,
}
_TWO_TEAM_AREA = 128 * 160

# The time of an epilogue, in steps of the same tile.
_STORE_STEPS = 0.5
_STEPS_PER_NODE = 0.2


@dataclass(frozen=True)
class HopperTiling:
    m: int
    n: int
    teams: int


def choose_tiling(
    problem: ProductProblem, hardware: Hardware, limits: tuple[int, int, int] = (LONGEST_SIDE,) * 3
) -> HopperTiling | None:
    """The one whose last wave ends first; None if the portable kernel is needed, or faster."""
    (m, n, k), a, b = problem.sizes, problem.a, problem.b
    is_possible = (
        hardware.has_gluon
        and a.dtype is b.dtype
        and a.dtype.is_half
        and min(m, n, *limits) >= WARPGROUP_ROWS
        and reaches_tma(a, n, hardware)
        and reaches_tma(b, m, hardware)
        and can_store_by_tma(problem.out, hardware)
    )
    if not is_possible or gemm_tiles.needs_splits(problem, hardware):
        return None

    def time(tiling: HopperTiling) -> float:
        tile = tiling.m, tiling.n
        waves = ceil_div(gemm_tiles.count_tiles(problem, tile), hardware.processors)
        epilogue = _STORE_STEPS + _STEPS_PER_NODE * len(problem.epilogue.nodes)
        exposed = epilogue * (waves if tiling.teams == 1 else 1)
        return math.prod(tile) * (waves * ceil_div(k, _DEPTH) / _TILE_SPEEDS[tile] + exposed)

    tilings = [
        HopperTiling(*tile, 2 if math.prod(tile) <= _TWO_TEAM_AREA else 1)
        for tile in _TILE_SPEEDS
        if _divides(tile[0], limits[0]) and _divides(tile[1], limits[1])
    ]
    fitting = [
        tiling for tiling in tilings if _registers(problem, tiling, hardware) <= _DATA_REGISTERS
    ]
    return min(fitting, key=time, default=None)


def _divides(side: int, limit: int) -> bool:
    """Whether tiles stay inside the blocks that a mask tells apart."""
    return limit >= LONGEST_SIDE or limit % side == 0


def _registers(problem: ProductProblem, tiling: HopperTiling, hardware: Hardware) -> float:
    sums = tiling.m * tiling.n * tiling.teams / (_TEAM_WARPS * WARP_THREADS)

    def held(view: View) -> float:
        by_row, by_column = view.strides[-2:]
        elements = (sums if by_row else tiling.n / 4) if by_column else 4
        return elements * max(view.dtype.itemsize, 2) / 4

    landing = _landing(problem, tiling, hardware)
    loaded = [operand for number, operand in enumerate(problem.operands) if number != landing]
    return sums + sum(map(held, only_views(loaded)))


def _is_staged_whole(problem: ProductProblem, tiling: HopperTiling) -> bool:
    tile_bytes = tiling.m * tiling.n * problem.out.dtype.itemsize
    return tiling.n.bit_count() == 1 and tile_bytes <= _STAGING_BYTES


def _landing(problem: ProductProblem, tiling: HopperTiling, hardware: Hardware) -> int | None:
    """The number of an operand, such as a residual, that TMA can bring to the staging block."""
    for number, operand in enumerate(problem.operands if _is_staged_whole(problem, tiling) else ()):
        is_like_out = operand.dtype is problem.out.dtype
        if isinstance(operand, View) and is_like_out and can_describe(operand, hardware):
            return number
    return None


def plan_hopper_gemm(
    plan: Plan, problem: ProductProblem, tiling: HopperTiling, live: LiveBlocks | None = None
) -> None:
    from steelkit._cuda.hopper.gemm import Crew, hopper_gemm, part_widths

    (m, n, k), out, hardware = problem.sizes, problem.out, plan.hardware
    is_large = tiling.teams == 1  # smaller tiles are bound by their loads
    a = in_fast_layout(plan, problem.a, n, use_tma=True, has_slack=is_large and tiling.m < tiling.n)
    b = in_fast_layout(plan, problem.b, m, use_tma=True, has_slack=is_large and tiling.n < tiling.m)
    tile, widths = (tiling.m, tiling.n), part_widths(tiling.n)
    tiles = gemm_tiles.count_tiles(problem, tile)
    teams = tiling.teams if tiles > hardware.processors else 1  # a second would get no tile

    column_bytes = tiling.m * out.dtype.itemsize
    staged = 1 if _is_staged_whole(problem, tiling) else 2
    slice_width = min(widths[-1], _STAGING_BYTES // (staged * column_bytes))
    staging_bytes = teams * staged * slice_width * column_bytes
    room = hardware.shared_bytes - gemm_tiles.BARRIER_BYTES - staging_bytes
    most_stages = _MAX_SHALLOW_STAGES if k <= _SHALLOW_DEPTH else _MAX_STAGES
    stages = min(room // (sum(tile) * _DEPTH * a.dtype.itemsize), most_stages)

    operands: list[Any] = list(all_strided(problem.operands, len(problem.batch_shape), 1, 1))
    if (landing := _landing(problem, tiling, hardware)) is not None:
        operands[landing] = Descriptor(operands[landing].base, tile)

    block = problem.masks.block_size if problem.masks else _DEPTH
    layouts = is_transposed(a), is_transposed(b)
    arguments = {
        "a": matrices_argument(a, (tiling.m, _DEPTH), hardware, use_tma=True),
        "b": tuple(matrices_argument(b, (_DEPTH, x), hardware, use_tma=True) for x in widths),
        "out": Descriptor(out, (tiling.m, slice_width)),
        "operands": tuple(operands),
        "sizes": gemm_tiles.sizes_argument(problem, tile, splits=1),
        "tiles": tiles,
        "steps": ceil_div(k, _DEPTH),
        "live": (live,) if live else (),
        "EPILOGUE": Function(problem.epilogue, 1 + len(problem.operands)),
        "TILE": ProductTile(*tile, _DEPTH, gemm_tiles.bands_columns(problem), 1, *layouts),
        "CREW": Crew(teams, stages, staged, block),
    }
    traits = gemm_tiles.gemm_traits(problem, *tile, _DEPTH)
    programs, warps = min(tiles, hardware.processors), _TEAM_WARPS // tiling.teams
    plan.launches.append(
        Launch(hopper_gemm, traits, programs, arguments, warps, registers=START_REGISTERS)
    )
