"""Plans for a ScanProblem: one pass, of a walking or a chained scan."""

import math

from steelkit._backends.cuda.plan import Function, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import plan_zeros
from steelkit._backends.cuda.planners.folds import scan_tiles
from steelkit._backends.cuda.planners.folds.arguments import (
    axes_arguments,
    carry_words,
    fold_functions,
    fold_traits,
)
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    is_ragged,
)
from steelkit._backends.cuda.portable.folds.chained_scan import chained_scan
from steelkit._backends.cuda.portable.folds.scan_tile import ScanMode
from steelkit._backends.cuda.portable.folds.walking_scan import walking_scan
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ScanProblem
from steelkit._ir.view import only_views


def plan_scan(plan: Plan, problem: ScanProblem) -> None:
    tiling = scan_tiles.choose_tiling(problem, plan.hardware)
    tile, kept_shape = tiling.tile, problem.kept_shape
    views = only_views(problem.streams)
    seed = Function(problem.seed, len(problem.initial))
    arguments = axes_arguments(kept_shape, (problem.length,), tile, views) | {
        "inputs": all_strided(problem.inputs, len(kept_shape), 1),
        "initial": all_strided(problem.initial, len(kept_shape)),
        "operands": all_strided(problem.operands, len(kept_shape), 1),
        "outputs": all_strided(problem.outputs, len(kept_shape), 1),
        "FOLD": fold_functions(problem.fold, len(problem.inputs), len(problem.operands)),
        "TILE": tile,
        "MODE": ScanMode(seed, problem.reverse, problem.inclusive, tiling.strands),
    }
    del arguments["reduced_shape"]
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
    board = plan_zeros(plan, (1 + plane * carry_words(problem.fold),), DType.int64)
    arguments |= {"board": board, "plane": plane, "levels": len(nodes), "RADIX": radix}
    arguments["RAGGED"] = tile.axis == 1 and not problem.reverse and is_ragged(views)
    programs = kept_tiles * nodes[0]
    plan.launches.append(Launch(chained_scan, traits, programs, arguments, tiling.warps))
