"""Plans for a RowProblem: one kernel if a row fits in registers, else a pass for each stage."""

import math
from collections.abc import Sequence

from steelkit._backends.cuda.plan import Constant, Function, Launch, Plan, RowFunctions
from steelkit._backends.cuda.planners.elementwise import plan_map
from steelkit._backends.cuda.planners.folds.arguments import (
    axis_arguments,
    carry_words,
    fold_traits,
)
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.folds.row_tiles import (
    RowTiling,
    choose_local_tiling,
    choose_tiling,
    streams_of,
)
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    divisor,
    extent,
    vector_width,
)
from steelkit._backends.cuda.portable.folds.rowwise import Rows, rowwise
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import Fold, MapProblem, ReduceProblem, RowProblem
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import View
from steelkit._sizes import at_least, at_most

_MAX_SUMMED_TILES = 256  # one after another
_LEAST_MAPPED_LENGTH = 8192


def plan_rows(plan: Plan, problem: RowProblem) -> None:
    count, hardware = len(problem.inputs), plan.hardware
    folds, online = (stages_of(problem.function, count, x).folds for x in (False, True))
    has_exponentials, only_folds = folds[:1] != online[:1], not (problem.elements or problem.sums)
    if only_folds and has_exponentials and len(online) == 1:
        tiling = choose_local_tiling(problem, hardware) or choose_tiling(problem, hardware)
        tiling = tiling if tiling and tiling.pieces == 1 else None
    elif problem.sums or len(folds) + bool(problem.elements) > 1:
        tiling = choose_tiling(problem, hardware)
    else:  # a map does a row's own work in each thread, for each of its rows
        is_map = problem.elements and not folds and problem.length < _LEAST_MAPPED_LENGTH
        tiling = choose_local_tiling(problem, hardware) if is_map else None
    # With more to fold than a peak and its total, a cluster waits longer than a pass takes.
    if tiling and not (tiling.pieces > 2 and has_exponentials and len(online[0].carry) > 2):
        _plan_launch(plan, problem, tiling)
        return
    for number, each in enumerate(problem.in_passes(plan.temporary)):
        match each:
            case MapProblem():
                plan_map(plan, each)
            case RowProblem():
                plan_rows(plan, each)
            case _ if has_exponentials and number == 0:
                _plan_by_pieces(plan, each, problem.first_carry(plan.temporary))
            case _:
                plan_reduction(plan, each)


def _plan_by_pieces(plan: Plan, reduction: ReduceProblem, carry: RowProblem) -> None:
    """Exponentials are cheaper after their peak than online, so each piece finds its own first."""
    if tiling := choose_local_tiling(carry, plan.hardware):
        shape = (*carry.kept_shape, tiling.pieces)
        partials = tuple(plan.temporary(shape, dtype) for dtype in reduction.fold.carry)
        _plan_launch(plan, carry, tiling, partials)
        reduction = reduction.second_pass(partials)
    plan_reduction(plan, reduction)


def _plan_launch(
    plan: Plan, problem: RowProblem, tiling: RowTiling, of_pieces: Sequence[View] = ()
) -> None:
    """With `of_pieces`, each piece counts as a row, and those arrays take its totals."""
    folds, function = stages_of(problem.function, len(problem.inputs))
    tile, pieces, rank = tiling.tile, tiling.pieces, problem.kept_rank
    tiles, views = ceil_div(math.prod(problem.kept_shape), tile.kept), streams_of(problem)
    groups, turns, partials, last_pass = tiles, None, list[View](), None
    cluster, count = int(pieces) if folds and not of_pieces else 1, len(problem.outputs)
    if tiling.programs:
        # A cluster lies within one GPC, so large ones leave some SMs over.
        sms = plan.hardware.sm_count if cluster <= 2 else plan.hardware.sm_count * 10 // 11
        wanted = at_least(tiling.programs * sms // pieces, 1)
        turns = at_most(ceil_div(tiles, wanted), _MAX_SUMMED_TILES)
        groups = ceil_div(tiles, turns)
    if problem.sums:
        partials, last_pass = problem.with_partial_sums(plan.temporary, groups)
    arity = len(problem.inputs) + sum(len(fold.carry) for fold in folds)
    coarse = (
        at for at in range(count - len(problem.sums), count) if problem.outputs[at].dtype.is_half
    )
    width, ranks = vector_width(*views, *problem.elements), (rank, len(problem.reduced_shape))
    even = round_up(ceil_div(problem.length, pieces), min(width, tile.span))
    piece_length = extent(even if cluster > 1 or problem.sums else tile.span, width)
    axes = axis_arguments(problem, rank, tile, [*views, *problem.elements])
    sizes = (axes[name] for name in ("kept_shape", "kept_count", "reduced_shape", "length"))
    exchange = Constant(cluster), Constant(sum(map(carry_words, folds)))
    totals = all_strided(of_pieces, rank, 1) or all_strided(problem.totals, rank)
    arguments = {
        "first_program": Constant(0),
        "inputs": axes["inputs"],
        "outputs": (all_strided(problem.elements, *ranks), totals),
        "partials": all_strided(partials, 1, ranks[1]),
        "rows": Rows._make([*sizes, divisor(pieces), piece_length, turns, *exchange]),
        "FOLDS": linked_folds(folds, len(problem.inputs)),
        "FUNCTION": Function(function, arity, coarse=tuple(coarse)),
        "TILE": tile,
        "STAGES": tiling.stages,
    }
    traits = fold_traits([*views, *problem.outputs], tile)
    plan.launches.append(
        Launch(rowwise, traits, groups * pieces, arguments, tiling.warps, can_join=cluster == 1)
    )
    if last_pass:
        plan_reduction(plan, last_pass)


def linked_folds(folds: tuple[Fold, ...], arity: int) -> RowFunctions | None:
    if not folds:
        return None
    fold, parts = folds[0], len(folds[0].carry)
    functions = Function(fold.prologue, arity), Function(fold.combine, 2 * parts)
    later = linked_folds(folds[1:], arity + parts)
    return RowFunctions(*functions, Function(fold.identity, 0), carry_words(fold), later)
