"""Plans for a ScanProblem: one launch, of a walking or a chained scan."""

import math
from typing import Any

from steelkit._cuda.kernels.chained_scan import chained_scan
from steelkit._cuda.kernels.scan_tile import ScanMode
from steelkit._cuda.kernels.walking_scan import walking_scan
from steelkit._cuda.plan import Function, Launch, Plan
from steelkit._cuda.planners import scan_tiles
from steelkit._cuda.planners.folds import (
    carry_words,
    fold_functions,
    fold_traits,
)
from steelkit._cuda.planners.operands import (
    all_strided,
    extent,
    extents,
    is_ragged,
    vector_width,
    views_among,
)
from steelkit._dtypes import DType
from steelkit._integers import ceil_div
from steelkit._problems import ScanProblem


def plan_scan(plan: Plan, problem: ScanProblem) -> None:
    tiling = scan_tiles.choose_tiling(problem, plan.hardware)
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
        "MODE": ScanMode(seed, problem.reverse, problem.inclusive, tiling.strands),
    }
    traits = fold_traits(views, tile)
    kept_tiles = ceil_div(math.prod(kept_shape), tile.kept)
    radix = tiling.radix
    if radix is None:
        arguments["STAGES"] = tiling.stages
        plan.launches.append(Launch(walking_scan, traits, kept_tiles, arguments, tiling.warps))
        return

    nodes = [ceil_div(problem.length, tile.span)]  # at each level
    while nodes[-1] > radix:
        nodes.append(ceil_div(nodes[-1], radix))
    plane = kept_tiles * sum(nodes) * tile.kept
    board = plan.allocate((1 + plane * carry_words(problem.fold),), DType.int64, zeroed=True)
    arguments |= {"board": board, "plane": plane, "levels": len(nodes), "RADIX": radix}
    arguments["RAGGED"] = tile.axis == 1 and not problem.reverse and is_ragged(views)
    programs = kept_tiles * nodes[0]
    plan.launches.append(Launch(chained_scan, traits, programs, arguments, tiling.warps))
