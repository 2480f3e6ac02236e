"""Plans for a ScanProblem: walked if the kept axes can fill the GPU, and otherwise chained."""

import math
from dataclasses import dataclass
from typing import Any

from steelkit._cuda.hardware import LINE_BYTES, WARP_THREADS, Hardware
from steelkit._cuda.kernels.chained_scan import chained_scan
from steelkit._cuda.kernels.folds import FoldTile
from steelkit._cuda.kernels.scan_tile import ScanMode
from steelkit._cuda.kernels.walking_scan import RUN, walking_scan
from steelkit._cuda.plan import Function, Launch, Plan
from steelkit._cuda.planners.elementwise import elements_per_thread
from steelkit._cuda.planners.folds import fold_functions, fold_traits, folded_tile_axis, kept_within
from steelkit._cuda.planners.operands import (
    all_strided,
    extent,
    extents,
    is_ragged,
    largest,
    power_of_two_above,
    vector_width,
    views_among,
)
from steelkit._dtypes import DType
from steelkit._integers import ceil_div
from steelkit._problems import ScanProblem

_SHORT_WALK = 4  # tiles; clearing the board and looking back cost as much
_LEAST_RADIX = 16


@dataclass(frozen=True)
class ScanTiling:
    tile: FoldTile
    warps: int
    chained: bool
    stages: int = 1


def plan_scan(plan: Plan, problem: ScanProblem) -> None:
    tiling = choose_tiling(problem, plan.hardware)
    tile, kept_shape = tiling.tile, problem.kept_shape
    views = views_among([*problem.inputs, *problem.outputs])
    width = vector_width(*views)
    kept_width, scanned_width = (1, width) if tile.axis == 1 else (width, 1)
    seed = Function(problem.seed, len(problem.initial))
    arguments: dict[str, Any] = {
        "inputs": all_strided(problem.inputs, len(kept_shape), 1),
        "initial": all_strided(problem.initial, len(kept_shape)),
        "outputs": all_strided(problem.outputs, len(kept_shape), 1),
        "kept_shape": extents(kept_shape, kept_width),
        "kept_count": extent(math.prod(kept_shape), kept_width),
        "length": extent(problem.length, scanned_width),
        "FOLD": fold_functions(problem.fold, len(problem.inputs)),
        "TILE": tile,
        "MODE": ScanMode(seed, problem.reverse, problem.inclusive),
    }
    traits = fold_traits(views, tile)
    kept_tiles = ceil_div(math.prod(kept_shape), tile.kept)
    if not tiling.chained:
        arguments["STAGES"] = tiling.stages
        plan.launches.append(Launch(walking_scan, traits, kept_tiles, arguments, tiling.warps))
        return

    # Every thread must wait on a word of its own: warps that read copies of one word at different
    # times could disagree on whether to wait again, and never meet at the next barrier.
    radix = max(_LEAST_RADIX, tiling.warps * WARP_THREADS // tile.kept)
    nodes = [ceil_div(problem.length, tile.span)]  # at each level
    while nodes[-1] > radix:
        nodes.append(ceil_div(nodes[-1], radix))
    plane = kept_tiles * sum(nodes) * tile.kept
    board = plan.allocate((1 + plane * _carry_words(problem),), DType.int64, zeroed=True)
    arguments |= {"board": board, "plane": plane, "levels": len(nodes), "RADIX": radix}
    arguments["RAGGED"] = not problem.reverse and is_ragged(views)
    programs = kept_tiles * nodes[0]
    plan.launches.append(Launch(chained_scan, traits, programs, arguments, tiling.warps))


def choose_tiling(problem: ScanProblem, hardware: Hardware) -> ScanTiling:
    source = largest(views_among([*problem.inputs, *problem.outputs]))
    fold, kept_rank = problem.fold, len(problem.kept_shape)
    axis = folded_tile_axis(source, kept_rank)
    least_kept = kept_within(source, kept_rank, LINE_BYTES)

    def tile_of(warps: int, registers: int) -> FoldTile:
        wanted = registers // _carry_words(problem)
        per_thread = elements_per_thread(wanted, fold.prologue, fold.combine, fold.epilogue)
        elements = warps * WARP_THREADS * per_thread
        span = min(power_of_two_above(problem.length), elements // least_kept)
        return FoldTile(elements // span, span, axis)

    walk = ScanTiling(tile_of(4, 16), 4, False) if axis else ScanTiling(tile_of(8, 16), 8, False, 3)
    steps = ceil_div(problem.length, walk.tile.span)
    programs = ceil_div(math.prod(problem.kept_shape), walk.tile.kept)
    fills_gpu = programs >= hardware.processors * (4 if axis else 0.9)
    if steps <= _SHORT_WALK or (fills_gpu and steps <= RUN.value**2):
        return walk
    return ScanTiling(tile_of(4, 64), 4, True)


def _carry_words(problem: ScanProblem) -> int:
    """The 32-bit registers that one carry takes."""
    return sum(ceil_div(dtype.bits, 32) for dtype in problem.fold.carry)
