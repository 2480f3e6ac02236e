"""Plans for a ReduceProblem: one launch, or a tree of them if the reduced axes are split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from steelkit._backends.cuda.hardware import LINE_BYTES, SECTOR_BYTES, WARP_THREADS, Hardware
from steelkit._backends.cuda.plan import Constant, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import elements_per_thread
from steelkit._backends.cuda.planners.folds.arguments import (
    fold_arguments,
    fold_traits,
    folded_tile_axis,
    kept_within,
)
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    is_ragged,
    largest,
    load_width,
    stored_size,
)
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.folds.reduce import reduce
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ReduceProblem
from steelkit._ir.view import View, only_views
from steelkit._sizes import at_least

# Each iteration adds a rounding to a running sum; this many keep float32 well within 1e-6.
MAX_ITERATIONS = 8
_MAX_PRECISE_ITERATIONS = 64  # down columns, where partials are many, if no carry is float32
_ITERATIONS_PER_LAUNCH = 4  # one more launch costs as much as this many
_PROGRAMS_PER_SM = 8
_LONG_PROGRAMS_PER_SM = 5  # so that all are resident at once
_WARPS = 4
_UNALIGNED_WARPS = 8  # down long rows that are loaded element by element

# What one thread has in flight in each iteration. More would cost registers, and so occupancy.
_MAX_BYTES = 128
_MAX_LOADS = 16
_MAX_ELEMENTS = 64
_MAX_UNROLL = 8
_MAX_COLUMNS = 8  # each has a carry of its own, which the threads exchange at the end

_SCRATCH_PER_MILLE = 9  # of the input
_FREE_SCRATCH_BYTES = 512 << 10
_BUSY_NODES_PER_BYTE = 3
_SHARING_ROWS = 4  # for each load of an input that all rows share, such as a GEMV's vector


@dataclass(frozen=True)
class ReduceTiling:
    tile: FoldTile
    unroll: int
    iterations: int
    warps: int


def plan_reduction(plan: Plan, problem: ReduceProblem) -> None:
    tiling = choose_tiling(problem, plan.hardware)
    splits = ceil_div(problem.length, tiling.iterations * tiling.unroll * tiling.tile.span)
    if splits == 1:
        plan.launches.append(_launch(problem, problem.outputs, tiling, splits))
        return

    def new_partials(dtype: DType) -> View:
        """Laid out as the input is, so that both launches read and write whole lines."""
        if tiling.tile.axis == 1:
            return plan.temporary((*problem.kept_shape, splits), dtype)
        view = plan.temporary((splits, *problem.kept_shape), dtype)
        return view.permute([*range(1, view.rank), 0])

    partials = tuple(map(new_partials, problem.fold.carry))
    plan.launches.append(_launch(problem.first_pass(), partials, tiling, splits))
    plan_reduction(plan, problem.second_pass(partials))


def choose_tiling(problem: ReduceProblem, hardware: Hardware) -> ReduceTiling:
    tile, unroll, warps = _choose_tile(problem)
    step = tile.span * unroll
    needed = ceil_div(problem.length, step)
    if needed <= _ITERATIONS_PER_LAUNCH:
        return ReduceTiling(tile, unroll, needed, warps)
    kept, carry = math.prod(problem.kept_shape), problem.fold.carry
    may_run_long = tile.axis == 0 and DType.float32 not in carry
    ends_slowly = tile.kept * tile.span >= _MAX_COLUMNS * warps * WARP_THREADS
    per_sm = _LONG_PROGRAMS_PER_SM if may_run_long and ends_slowly else _PROGRAMS_PER_SM
    to_fill_gpu = needed * ceil_div(kept, tile.kept) // (per_sm * hardware.sm_count)
    split_bytes = kept * sum(dtype.itemsize for dtype in carry)
    to_fit_scratch = ceil_div(needed, at_least(_scratch_allowance(problem) // split_bytes, 1))
    limit = _MAX_PRECISE_ITERATIONS if may_run_long else MAX_ITERATIONS
    least = ceil_div(2, step)  # every pass must shorten the axis
    most = clamp(at_least(to_fill_gpu, to_fit_scratch), least, limit)
    return ReduceTiling(tile, unroll, ceil_div(needed, ceil_div(needed, most)), warps)


def _scratch_allowance(problem: ReduceProblem) -> int:
    input_bytes = sum(view.size * view.dtype.itemsize for view in only_views(problem.inputs))
    return at_least(input_bytes * _SCRATCH_PER_MILLE // 1000, _FREE_SCRATCH_BYTES)


def _choose_tile(problem: ReduceProblem) -> tuple[FoldTile, int, int]:
    """The tile, how many of them an iteration loads, and the warps."""
    views = only_views(problem.inputs) or list(problem.outputs)
    source, fold, kept_rank = largest(views), problem.fold, problem.kept_rank
    axis, itemsize = folded_tile_axis(source, kept_rank), source.dtype.itemsize
    width = load_width(source, -1 if axis == 1 else kept_rank - 1)
    if axis == 0:
        width = min(width, _MAX_COLUMNS)
    streamed = [view for view in views if stored_size(view) == stored_size(source)]
    fitting = _MAX_BYTES // sum(view.dtype.itemsize for view in streamed)
    wanted = min(fitting, _MAX_LOADS * width, _MAX_ELEMENTS)
    per_thread = elements_per_thread(wanted, fold.prologue, fold.combine)
    shares_input = any(view.strides[-1] and not view.strides[kept_rank - 1] for view in views)
    shares_input &= len(streamed) < len(views)

    # An unaligned tile shares a cache line with the next, so such tiles are made wider.
    is_unaligned = axis == 0 and width == 1
    least_kept = kept_within(source, kept_rank, LINE_BYTES * (itemsize if is_unaligned else 1))
    warps = _UNALIGNED_WARPS if is_unaligned and least_kept >= LINE_BYTES else _WARPS
    threads = warps * WARP_THREADS
    elements = threads * per_thread
    if shares_input:
        least_kept = max(least_kept, _SHARING_ROWS)
    step = tile_side(problem.length, 1, elements // least_kept)

    # Unrolling is cheaper than a longer span, since threads must exchange values along the span.
    if shares_input:
        least_span = threads * width  # or the shared input would go through shared memory
    elif axis == 1 and step * itemsize > SECTOR_BYTES:
        least_span = SECTOR_BYTES // itemsize
    else:
        least_span = width if axis == 1 else 1
    unroll = clamp(step // least_span, 1, min(per_thread // width, _MAX_UNROLL))
    if axis == 1 and not shares_input:  # each short row costs a thread registers of its own
        elements = clamp(2 * threads * unroll * max(width, 2), step, elements)
    return FoldTile(elements // step, step // unroll, axis), unroll, warps


def _bounds_are_costly(problem: ReduceProblem) -> bool:
    """Whether bounds checks would narrow the loads, or slow a loop bound by arithmetic."""
    views = only_views(problem.inputs)
    if len(problem.reduced_shape) == 1 and is_ragged(views):
        return True
    element_bytes = sum(view.dtype.itemsize for view in views)
    return len(problem.fold.combine.nodes) >= _BUSY_NODES_PER_BYTE * element_bytes


def _launch(
    problem: ReduceProblem,
    outputs: Sequence[View],
    tiling: ReduceTiling,
    splits: int,
) -> Launch:
    kept_rank, tile, views = problem.kept_rank, tiling.tile, only_views(problem.inputs) or outputs
    arguments = fold_arguments(problem, kept_rank, tile, views) | {
        "first_program": Constant(0),
        "operands": all_strided(problem.operands, kept_rank),
        "outputs": all_strided(outputs, kept_rank, 1),
        "iterations": tiling.iterations,
        "UNROLL": tiling.unroll,
        "PEELED": tiling.iterations * splits > 1 and _bounds_are_costly(problem),
        "ORDERED": not problem.fold.commutes,
    }
    traits = f"{fold_traits([*problem.inputs, *outputs], tile)}x{tiling.unroll}"
    programs = ceil_div(math.prod(problem.kept_shape), tile.kept) * splits
    return Launch(reduce, traits, programs, arguments, tiling.warps, can_join=True)
