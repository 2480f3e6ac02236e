"""Plans for a RecurrenceProblem."""

import math
from collections.abc import Sequence

from steelkit._backends.cuda.hardware import WARP_THREADS
from steelkit._backends.cuda.plan import Function, Launch, Plan, StepFunctions
from steelkit._backends.cuda.planners.elementwise import plan_map
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.folds.rows import linked_folds
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    dtype_names,
    extent,
    strided,
    vector_width,
)
from steelkit._backends.cuda.portable.operands import Strided
from steelkit._backends.cuda.portable.recurrence import Arrays, recurrence
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import RecurrenceProblem
from steelkit._ir.problems.recurrences import CHUNK, varies_along_row
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import View, only_views

_VALUES_FOR_EACH_THREAD = 16
_MOST_WARPS = 16
_LEAST_COLUMNS = 16  # whose terms are added, so that their sums are a small part of all the states


def plan_recurrence(plan: Plan, problem: RecurrenceProblem) -> None:
    """A tile takes one warp if it can, since then no step has a barrier."""
    *outer, columns, steps, length = problem.shape
    row, of_warp = tile_side(length, 1, 1 << 30), WARP_THREADS * _VALUES_FOR_EACH_THREAD
    wanted = clamp(of_warp // row, _LEAST_COLUMNS if problem.sums else 1, WARP_THREADS)
    tile = tile_side(columns, 1, wanted)
    programs = math.prod(outer) * ceil_div(columns, tile)

    problem, partials = problem.with_partials(plan.temporary, tile)
    for each in partials.before:
        plan_map(plan, each)
    replayed = problem.checkpoints if problem.replay else ()
    rank, width = len(outer), vector_width(*only_views([*problem.inputs, *problem.outputs]))

    def stored(views: Sequence[View]) -> tuple[Strided, ...]:
        return tuple(strided(x, rank, *[1] * (2 + varies_along_row(x))) for x in views)

    arity = len(replayed) + len(problem.inputs)
    arguments = {
        "arrays": Arrays(
            all_strided(problem.inputs, rank, 1, 1, 1),
            stored(problem.results),
            stored(problem.sums),
        ),
        "initial": all_strided(problem.initial, rank, 1, 1, 1),
        "final": stored(problem.final),
        "checkpoints": stored(problem.checkpoints),
        "history": tuple(plan.temporary((programs, CHUNK, tile, row), x.dtype) for x in replayed),
        "sequences": all_strided(problem.sequences, rank),
        "outer_shape": tuple(outer),
        "sizes": (extent(columns, width), steps, extent(length, width)),
        "SEED": Function(problem.seed, len(problem.initial)),
        "STEP": _functions(problem.step, len(problem.final) + arity),
        "REPLAY": problem.replay and _functions(problem.replay, arity),
        "REVERSE": problem.reverse,
        "COLUMNS": tile,
        "ROW": row,
    }
    name, warps = f"{dtype_names(problem.outputs)}_{tile}x{row}", tile * row // of_warp
    # A backward pass finds an extremum by comparing, so its elements must always be rounded alike.
    contracts = not any(node.op in ("row_max", "row_min") for node in problem.step.nodes)
    warps = clamp(warps, 1, _MOST_WARPS)
    plan.launches.append(Launch(recurrence, name, programs, arguments, warps, contracts=contracts))
    for last_pass in partials.after:
        plan_reduction(plan, last_pass)


def _functions(step: Graph, arity: int) -> StepFunctions:
    folds, function = stages_of(step, arity)
    carries = sum(len(fold.carry) for fold in folds)
    return StepFunctions(linked_folds(folds, arity), Function(function, arity + carries))
