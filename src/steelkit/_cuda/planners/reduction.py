"""Plans for a ReduceProblem: one launch, or a tree of them if the reduced axes are cut."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from steelkit._arrays.view import Operand, View
from steelkit._cuda.hardware import LINE_BYTES, WARP_THREADS, Hardware
from steelkit._cuda.kernels.folds import FoldTile
from steelkit._cuda.kernels.reduce import reduce
from steelkit._cuda.plan import Launch, Plan
from steelkit._cuda.planners.elementwise import elements_per_thread
from steelkit._cuda.planners.folds import fold_functions, fold_traits, folded_tile_axis, kept_within
from steelkit._cuda.planners.operands import (
    all_strided,
    clamp,
    extent,
    extents,
    is_ragged,
    largest,
    power_of_two_above,
    stored_size,
    vector_width,
    views_among,
)
from steelkit._dtypes import DType
from steelkit._integers import ceil_div
from steelkit._problems import ReduceProblem

# Each lap adds a rounding to a running sum; this many keep float32 well within 1e-6.
MAX_LAPS = 8
_LAPS_PER_LAUNCH = 4  # what one more launch costs
_PROGRAMS_PER_PROCESSOR = 8
_BYTES_PER_THREAD = 128  # in flight in each lap
_MAX_ELEMENTS_PER_THREAD = 64


@dataclass(frozen=True)
class ReduceTiling:
    tile: FoldTile
    unroll: int
    laps: int
    warps: int


def plan_reduction(plan: Plan, problem: ReduceProblem, operands: Sequence[Operand] = ()) -> None:
    """`operands`, over the kept axes, are further arguments of the epilogue."""
    tiling = choose_tiling(problem, plan.hardware)
    length = math.prod(problem.reduced_shape)
    chunks = ceil_div(length, tiling.laps * tiling.unroll * tiling.tile.span)
    if chunks == 1:
        plan.launches.append(_launch(problem, operands, problem.outputs, tiling, chunks))
        return

    def partial_results(dtype: DType) -> View:
        """Laid out as the input is, so that both launches read and write whole lines."""
        if tiling.tile.axis == 1:
            return plan.allocate((*problem.kept_shape, chunks), dtype)
        view = plan.allocate((chunks, *problem.kept_shape), dtype)
        return view.permute([*range(1, view.rank), 0])

    fold, kept_rank = problem.fold, problem.kept_rank
    carries = tuple(map(partial_results, fold.carry))
    first = ReduceProblem(fold.to_carries(), problem.inputs, problem.outputs, kept_rank)
    plan.launches.append(_launch(first, (), carries, tiling, chunks))
    outputs = tuple(
        out.with_axes([*out.axes()[:kept_rank], (chunks, 0)]) for out in problem.outputs
    )
    plan_reduction(plan, ReduceProblem(fold.from_carries(), carries, outputs, kept_rank), operands)


def choose_tiling(problem: ReduceProblem, hardware: Hardware) -> ReduceTiling:
    views = views_among(problem.inputs) or list(problem.outputs)
    source, fold = largest(views), problem.fold
    axis = folded_tile_axis(source, problem.kept_rank)
    kept, length = math.prod(problem.kept_shape), math.prod(problem.reduced_shape)

    warps = 4 if axis == 1 else 8
    streamed = sum(v.dtype.itemsize for v in views if stored_size(v) == stored_size(source))
    wanted = min(_BYTES_PER_THREAD // streamed, _MAX_ELEMENTS_PER_THREAD)
    per_thread = elements_per_thread(wanted, fold.prologue, fold.combine)
    elements = warps * WARP_THREADS * per_thread
    least_kept = kept_within(source, problem.kept_rank, 2 * LINE_BYTES)
    reach = min(power_of_two_above(length), elements // least_kept)
    # Tiles that one thread combines cost less than positions that several must exchange.
    least_span = LINE_BYTES // source.dtype.itemsize if axis == 1 else 1
    unroll = clamp(reach // least_span, 1, per_thread // vector_width(source))
    tile = FoldTile(elements // reach, reach // unroll, axis)

    all_laps = ceil_div(length, reach)
    filling = (
        all_laps * ceil_div(kept, tile.kept) // (_PROGRAMS_PER_PROCESSOR * hardware.processors)
    )
    laps = all_laps if all_laps <= _LAPS_PER_LAUNCH else clamp(filling, 1, MAX_LAPS)
    if reach == 1:
        laps = min(all_laps, MAX_LAPS)  # or else a pass would shorten nothing
    return ReduceTiling(tile, unroll, laps, warps)


def _launch(
    problem: ReduceProblem,
    operands: Sequence[Operand],
    outputs: Sequence[View],
    tiling: ReduceTiling,
    chunks: int,
) -> Launch:
    kept_shape, reduced_shape, tile = problem.kept_shape, problem.reduced_shape, tiling.tile
    views = views_among(problem.inputs)
    width = vector_width(*views or outputs)
    kept_width, reduced_width = (1, width) if tile.axis == 1 else (width, 1)
    arguments = {
        "inputs": all_strided(problem.inputs, len(kept_shape), len(reduced_shape)),
        "operands": all_strided(operands, len(kept_shape)),
        "outputs": all_strided(outputs, len(kept_shape), 1),
        "kept_shape": extents(kept_shape, kept_width),
        "kept_count": extent(math.prod(kept_shape), kept_width),
        "reduced_shape": extents(reduced_shape, reduced_width),
        "length": extent(math.prod(reduced_shape), reduced_width),
        "laps": tiling.laps,
        "FOLD": fold_functions(problem.fold, len(problem.inputs), len(operands)),
        "TILE": tile,
        "UNROLL": tiling.unroll,
        "RAGGED": chunks > 1 and len(reduced_shape) == 1 and is_ragged(views),
    }
    traits = f"{fold_traits([*problem.inputs, *outputs], tile)}x{tiling.unroll}"
    programs = ceil_div(math.prod(kept_shape), tile.kept) * chunks
    return Launch(reduce, traits, programs, arguments, tiling.warps)
