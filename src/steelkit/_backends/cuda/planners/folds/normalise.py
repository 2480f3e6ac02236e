"""Plans for a NormaliseProblem: one pass if the reduced axes fit in registers, else two."""

import math

from steelkit._backends.cuda.hardware import SECTOR_BYTES, WARP_THREADS
from steelkit._backends.cuda.plan import Function, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import plan_map
from steelkit._backends.cuda.planners.folds.arguments import (
    fold_arguments,
    fold_traits,
    folded_tile_axis,
    kept_within,
)
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.operands import all_strided, largest
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.folds.normalise import normalise
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.problems import NormaliseProblem
from steelkit._ir.view import only_views

_BYTES_PER_THREAD = 64  # of the inputs; more would lower occupancy
_MAX_REGISTER_BYTES = 128  # likewise, once widened
_FILLING_WARPS = 32  # for each SM. With fewer, short rows end sooner on more threads,
_FEW_ELEMENTS = 4  # which then have this many each.
_LEAST_WARPS = 4
_MAX_WARPS = 32
_BEYOND_ANY_SPAN = _MAX_WARPS * WARP_THREADS * _MAX_REGISTER_BYTES


def plan_normalise(plan: Plan, problem: NormaliseProblem) -> None:
    views, kept_rank = only_views(problem.inputs), problem.kept_rank
    source, shape = largest(views), problem.outputs[0].shape
    kept_shape, reduced_shape = shape[:kept_rank], shape[kept_rank:]
    span = tile_side(math.prod(reduced_shape), 1, _BEYOND_ANY_SPAN)
    elements = span * kept_within(source, kept_rank, 2 * SECTOR_BYTES)
    most_per_thread = _MAX_REGISTER_BYTES // sum(max(x.dtype.itemsize, 4) for x in views)
    if elements > _MAX_WARPS * WARP_THREADS * most_per_thread:
        reduction, mapping = problem.in_two_passes(plan.temporary)
        plan_reduction(plan, reduction)
        plan_map(plan, mapping)
        return

    per_warp = WARP_THREADS * min(_BYTES_PER_THREAD // source.dtype.itemsize, most_per_thread)
    if (
        math.prod(shape) < _FILLING_WARPS * plan.hardware.sm_count * per_warp
        and span < WARP_THREADS
    ):
        per_warp = WARP_THREADS * _FEW_ELEMENTS
    warps = clamp(elements // per_warp, _LEAST_WARPS, _MAX_WARPS)
    kept = max(elements, warps * per_warp) // span
    tile = FoldTile(kept, span, folded_tile_axis(source, kept_rank))
    arity = len(problem.inputs) + len(problem.fold.epilogue.outputs)
    arguments = fold_arguments(problem, kept_rank, tile, [*views, *problem.outputs]) | {
        "outputs": all_strided(problem.outputs, kept_rank, len(reduced_shape)),
        "FUNCTION": Function(problem.function, arity),
    }
    traits = fold_traits([*problem.inputs, *problem.outputs], tile)
    programs = ceil_div(math.prod(kept_shape), tile.kept)
    plan.launches.append(Launch(normalise, traits, programs, arguments, warps))
