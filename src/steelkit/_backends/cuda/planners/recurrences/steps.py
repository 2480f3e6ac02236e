"""Plans that take a RecurrenceProblem step by step."""

import math
from collections.abc import Sequence

from steelkit._backends.cuda.hardware import WARP_THREADS, WORD_BYTES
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
from steelkit._backends.cuda.portable.recurrences.steps import Arrays, StepTile, recurrence
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import RecurrenceProblem
from steelkit._ir.problems.recurrences import CHUNK, COLUMNS, ROW, TIME, varies_along_row
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import View, only_views

_VALUES_OF_A_WARP = 512
_MOST_WARPS = 16
_SUMMED_COLUMNS = 16  # with fewer, the sums of their terms would be too large a part of all states
_MOST_STAGES = 5
_PIPELINE_BYTES = 48 << 10


def choose_tile(problem: RecurrenceProblem) -> tuple[StepTile, int]:
    """Also the warps. Neither depends on the batch, so nor does the order of a sum.

    Triton lays a tile out like any load that has an element for each thread. So a program has twice
    as many threads as a row has values, or its warps would lie along the row and meet at each sum.
    """
    *_, columns, steps, length = problem.shape
    row = tile_side(length, 1, 1 << 30)
    if problem.sums and row >= _SUMMED_COLUMNS:
        side, of_warp = tile_side(columns, 1, _SUMMED_COLUMNS), _VALUES_OF_A_WARP // 2
    else:
        can_be_wide = row * WARP_THREADS <= _VALUES_OF_A_WARP * _MOST_WARPS
        side, of_warp = tile_side(columns, 1, WARP_THREADS if can_be_wide else 1), _VALUES_OF_A_WARP

    streamed = {
        at: x.dtype.itemsize * (side if x.strides[COLUMNS] else 1) * (row if x.strides[ROW] else 1)
        for at, x in enumerate(problem.inputs)
        if isinstance(x, View) and x.strides[TIME]
    }
    replayed = side * row * sum(x.dtype.itemsize for x in problem.checkpoints if problem.forward)
    ahead = _PIPELINE_BYTES // (sum(streamed.values()) + replayed or 1)
    stages = min(ahead + 1, _MOST_STAGES) if steps > 1 else 1
    narrow = [at for at in streamed if problem.inputs[at].dtype.itemsize < WORD_BYTES]
    early = sum(1 << at for at in narrow if not varies_along_row(problem.inputs[at]))
    is_whole = bool(columns % side == 0 and length == row)
    tile = StepTile(side, row, is_whole, stages, early if stages > 1 else 0)
    return tile, clamp(side * row // of_warp, 1, _MOST_WARPS)


def plan_steps(plan: Plan, problem: RecurrenceProblem, only: View | None = None) -> None:
    """`only` has a flag for each column to take. The others keep the outputs that they have."""
    if problem.forward:
        plan_steps(plan, problem.forward)
    (*outer, columns, steps, length), (tile, warps) = problem.shape, choose_tile(problem)
    programs = math.prod(outer) * ceil_div(columns, tile.columns)

    problem, partials = problem.with_partials(plan.temporary, tile.columns)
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
        "history": tuple(plan.temporary((programs, CHUNK, *tile[:2]), x.dtype) for x in replayed),
        "sequences": all_strided(problem.sequences, rank),
        "only": only and strided(only, rank, 1),
        "outer_shape": tuple(outer),
        "sizes": (extent(columns, width), steps, extent(length, width)),
        "SEED": Function(problem.seed, len(problem.initial)),
        "STEP": _functions(problem.step, len(problem.final) + arity),
        "REPLAY": problem.replay and _functions(problem.replay, arity),
        "REVERSE": problem.reverse,
        "TILE": tile,
    }
    name = f"{dtype_names(problem.outputs)}_{tile.columns}x{tile.row}"
    # A backward pass finds an extremum by comparing, so its elements must always be rounded alike.
    contracts = not any(node.op in ("row_max", "row_min") for node in problem.step.nodes)
    plan.launches.append(Launch(recurrence, name, programs, arguments, warps, contracts=contracts))
    for last_pass in partials.after:
        plan_reduction(plan, last_pass)


def _functions(step: Graph, arity: int) -> StepFunctions:
    folds, function = stages_of(step, arity)
    carries = sum(len(fold.carry) for fold in folds)
    return StepFunctions(linked_folds(folds, arity), Function(function, arity + carries))
