"""Plans for a RowProblem: one kernel if a row fits in registers, else a pass for each stage."""

import math
from dataclasses import dataclass

from steelkit._backends.cuda.hardware import SECTOR_BYTES, WARP_THREADS, Hardware
from steelkit._backends.cuda.plan import Constant, Function, Launch, Plan, RowFunctions
from steelkit._backends.cuda.planners.elementwise import elements_per_thread, plan_map
from steelkit._backends.cuda.planners.folds.arguments import (
    axis_arguments,
    fold_traits,
    folded_tile_axis,
    kept_within,
)
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    divisor,
    extent,
    largest,
    load_width,
    vector_width,
)
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.folds.rowwise import Rows, rowwise
from steelkit._integers import ceil_div, clamp, round_up, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import Fold, MapProblem, RowProblem
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import View, only_views
from steelkit._sizes import at_least, at_most

_MAX_CLUSTER = 8
_LONGEST = 1 << 20  # beyond all that a cluster holds
_FEW_ELEMENTS = 4  # for each thread, while the GPU is not full
_FILLING_WARPS = 32  # for each SM
_MAX_SUMMED_TILES = 256  # one after another


@dataclass(frozen=True)
class RowTiling:
    tile: FoldTile
    warps: int
    pieces: int = 1  # of a row
    resident: int = 0  # programs for each SM, if they take tiles in turn
    stages: int = 1


def plan_rows(plan: Plan, problem: RowProblem) -> None:
    folds, _ = stages_of(problem.function, len(problem.inputs))
    is_one_pass = not problem.sums and len(folds) + bool(problem.elements) <= 1
    if not is_one_pass and (tiling := choose_tiling(problem, plan.hardware)):
        _plan_launch(plan, problem, tiling)
        return
    for each in problem.in_passes(plan.temporary):
        match each:
            case MapProblem():
                plan_map(plan, each)
            case RowProblem():
                plan_rows(plan, each)
            case _:
                plan_reduction(plan, each)


def _streams(problem: RowProblem) -> list[View]:
    """The arrays that vary along a row."""
    views = [x for x in only_views(problem.inputs) if problem.varies_along_rows(x)]
    return views or [*problem.outputs]


def choose_tiling(problem: RowProblem, hardware: Hardware) -> RowTiling | None:
    streams, rank = _streams(problem), problem.kept_rank
    source, (folds, function) = largest(streams), stages_of(problem.function, len(problem.inputs))
    axis, least_kept = folded_tile_axis(source, rank), kept_within(source, rank, 2 * SECTOR_BYTES)
    held = [x for x in streams if any(x.strides[:rank])] or streams
    words = sum(ceil_div(x.dtype.itemsize, 4) for x in (*held, *problem.sums))
    width = load_width(source, -1 if axis else rank - 1)
    most = elements_per_thread(64 // words, function, *(fold.prologue for fold in folds))
    usual = min(most, 64 // source.dtype.itemsize, 8 * width)
    span = tile_side(problem.length, 1, _LONGEST)
    if math.prod(problem.shape) < _FILLING_WARPS * hardware.sm_count * WARP_THREADS * usual:
        usual = min(usual, max(_FEW_ELEMENTS, width))

    pieces, capacity = 1, (16 if folds else 4) * WARP_THREADS * (most if folds else usual)
    if span * least_kept > capacity and not folds:
        span = max(capacity // least_kept, 1)
        pieces = ceil_div(problem.length, span)
    elif span * least_kept > capacity:
        pieces = span * least_kept // capacity
        if pieces > (_MAX_CLUSTER if hardware.has_clusters and least_kept == 1 else 1):
            return None
        span //= pieces
    warps = clamp(span * least_kept // (WARP_THREADS * usual), 4, 16)
    kept = max(span * least_kept, warps * WARP_THREADS * usual) // span
    resident = max(16 // warps, 1) if problem.sums else 0
    return RowTiling(FoldTile(kept, span, axis), warps, pieces, resident, 2 if problem.sums else 1)


def _plan_launch(plan: Plan, problem: RowProblem, tiling: RowTiling) -> None:
    folds, function = stages_of(problem.function, len(problem.inputs))
    tile, pieces, rank = tiling.tile, tiling.pieces, problem.kept_rank
    tiles, views = ceil_div(math.prod(problem.kept_shape), tile.kept), _streams(problem)
    groups, turns, partials, last_pass = tiles, None, list[View](), None
    if tiling.resident:
        wanted = at_least(tiling.resident * plan.hardware.sm_count // pieces, 1)
        turns = at_most(ceil_div(tiles, wanted), _MAX_SUMMED_TILES)
        groups = ceil_div(tiles, turns)
    if problem.sums:
        partials, last_pass = problem.with_partial_sums(plan.temporary, groups)
    cluster = pieces if folds else 1
    carries = [dtype for fold in folds for dtype in fold.carry]
    exchange = plan.temporary((len(carries), tiles, cluster), DType.uint64) if cluster > 1 else None
    width, ranks = vector_width(*views, *problem.elements), (rank, len(problem.reduced_shape))
    piece_length = round_up(ceil_div(problem.length, pieces), min(width, tile.span))
    axes = axis_arguments(problem, rank, tile, [*views, *problem.elements])
    shares = divisor(pieces), extent(piece_length, width), turns, Constant(cluster), exchange
    arguments = {
        "inputs": axes["inputs"],
        "outputs": (all_strided(problem.elements, *ranks), all_strided(problem.totals, rank)),
        "partials": all_strided(partials, 1, ranks[1]),
        "rows": Rows._make([*(axes[name] for name in Rows._fields[:4]), *shares]),
        "FOLDS": _linked(folds, len(problem.inputs)),
        "FUNCTION": Function(function, len(problem.inputs) + len(carries)),
        "TILE": tile,
        "STAGES": tiling.stages,
    }
    traits = fold_traits([*views, *problem.outputs], tile)
    plan.launches.append(Launch(rowwise, traits, groups * pieces, arguments, tiling.warps))
    if last_pass:
        plan_reduction(plan, last_pass)


def _linked(folds: tuple[Fold, ...], arity: int) -> RowFunctions | None:
    if not folds:
        return None
    fold, parts = folds[0], len(folds[0].carry)
    functions = Function(fold.prologue, arity), Function(fold.combine, 2 * parts)
    return RowFunctions(*functions, Function(fold.identity, 0), _linked(folds[1:], arity + parts))
