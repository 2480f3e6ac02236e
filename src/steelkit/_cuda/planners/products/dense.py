"""Plans for a dense ProductProblem, and the parts that masked ones share."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._arrays.view import Operand, View, merge_axes
from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.matrices import Arithmetic
from steelkit._cuda.kernels.products.gemm import gemm
from steelkit._cuda.kernels.products.segments import Schedule
from steelkit._cuda.kernels.products.tiles import ProductTile
from steelkit._cuda.plan import Descriptor, Function, Launch, Plan
from steelkit._cuda.planners.folds.reduction import plan_reduction
from steelkit._cuda.planners.matrices import (
    can_store_by_tma,
    choose_arithmetic,
    has_wide_rows,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    needs_column_major,
    packed_argument,
)
from steelkit._cuda.planners.operands import (
    all_strided,
    distance,
    largest,
    strided,
)
from steelkit._cuda.planners.products import gemm_tiles, hopper_gemm, hopper_tiles
from steelkit._cuda.planners.products.gemm_tiles import Tile
from steelkit._dtypes import DType
from steelkit._expr.graph import Graph, identity_graph
from steelkit._expr.trace import cast, trace
from steelkit._expr.typing import Type, specialise
from steelkit._integers import ceil_div
from steelkit._problems import Fold, ProductProblem, ReduceProblem

_MAX_TINY_AREA = 16  # a result this small would leave nearly all of a tensor core's tile empty


class Destination(NamedTuple):
    """Where a kernel's sums go."""

    out: View  # (*batch, m, n, splits)
    operands: tuple[Operand, ...]
    epilogue: Graph


def plan_product(plan: Plan, problem: ProductProblem) -> None:
    problem = _stack_vectors(problem.transpose() if problem.sizes[1] == 1 else problem)
    m, n, _ = problem.sizes
    if m * n <= _MAX_TINY_AREA or (m == 1 and not gemv_on_tensor_cores(problem, plan.hardware)):
        _plan_as_reduction(plan, problem)
        return
    if is_transposed(problem.out):
        problem = problem.transpose()
    if hopper_tiling := hopper_tiles.choose_tiling(problem, plan.hardware):
        hopper_gemm.plan_hopper_gemm(plan, problem, hopper_tiling)
        return
    arithmetic = arithmetic_of(plan, problem)
    plan_gemm(
        plan, problem, arithmetic, gemm_tiles.choose_tiling(problem, arithmetic, plan.hardware)
    )


def plan_gemm(
    plan: Plan,
    problem: ProductProblem,
    arithmetic: Arithmetic,
    tiling: gemm_tiles.GemmTiling,
    schedule: Schedule | None = None,
) -> None:
    tiles = tile_count(problem, tiling)
    with destination(plan, problem, tiling.splits) as target:
        arguments = gemm_arguments(plan, problem, target, arithmetic, tiling) | {
            "tiles": tiles,
            "steps": ceil_div(problem.sizes[2], tiling.k * tiling.splits),
            "schedule": (schedule,) if schedule else (),
            "PERSISTENT": tiling.persistent,
        }
        programs = min(tiles, plan.hardware.processors) if tiling.persistent else tiles
        traits = gemm_tiles.gemm_traits(problem, tiling.m, tiling.n, tiling.k)
        plan.launches.append(Launch(gemm, traits, programs, arguments, tiling.warps, tiling.stages))


def gemv_on_tensor_cores(problem: ProductProblem, hardware: Hardware) -> bool:
    """For m = 1. They widen halves at no cost, which outweighs a tile that is nearly empty."""
    a, b = problem.a, problem.b
    fills_tiles = min(b.shape[-2:]) >= 64 and gemm_tiles.is_large(problem, hardware)
    return a.dtype is b.dtype and b.dtype.is_half and has_wide_rows(b) and fills_tiles


@contextlib.contextmanager
def destination(plan: Plan, problem: ProductProblem, splits: int) -> Iterator[Destination]:
    """The result itself, or else scratch, and after the kernel a launch that adds the splits."""
    out = problem.out.insert_axis(-1, splits)
    if splits == 1:
        yield Destination(out, problem.operands, problem.epilogue)
        return
    sums = plan.allocate((splits, *problem.out.shape), problem.accumulator)
    sums = sums.permute([*range(1, sums.rank), 0])
    unchanged = identity_graph([problem.accumulator])
    yield Destination(sums, (), unchanged)
    _plan_sum(plan, problem, unchanged, [sums])


def arithmetic_of(plan: Plan, problem: ProductProblem) -> Arithmetic:
    views, depth = [problem.a, problem.b], problem.sizes[2]
    return choose_arithmetic(views, problem.accumulator, depth, plan.hardware, problem.allow_tf32)


def tile_count(problem: ProductProblem, tiling: gemm_tiles.GemmTiling) -> int:
    return gemm_tiles.count_tiles(problem, (tiling.m, tiling.n)) * tiling.splits


def output_arguments(problem: ProductProblem, target: Destination, tile: Tile) -> dict[str, Any]:
    batch_rank = len(problem.batch_shape)
    return {
        "out": strided(target.out, batch_rank, 1, 1, 1),
        "operands": all_strided(target.operands, batch_rank, 1, 1),
        "sizes": gemm_tiles.sizes_argument(problem, tile, splits=target.out.shape[-1]),
        "EPILOGUE": Function(target.epilogue, 1 + len(target.operands)),
    }


def gemm_arguments(
    plan: Plan,
    problem: ProductProblem,
    target: Destination,
    arithmetic: Arithmetic,
    tiling: gemm_tiles.GemmTiling,
) -> dict[str, Any]:
    """Those that the dense and the masked kernel have in common."""
    m, n, _ = problem.sizes
    a, b, hardware, use_tma = problem.a, problem.b, plan.hardware, tiling.use_tma
    a = in_fast_layout(plan, a, n, use_tma=use_tma)
    if problem.packing:
        b_argument: Any = packed_argument(b, problem.packing)
        b_transposed = problem.packing.along_depth
    else:
        column_major = needs_column_major(arithmetic, hardware)
        b = in_fast_layout(plan, b, m, use_tma=use_tma, column_major=column_major)
        b_argument = matrices_argument(b, (tiling.k, tiling.n), hardware, use_tma=use_tma)
        b_transposed = is_transposed(b)
    arguments = output_arguments(problem, target, (tiling.m, tiling.n)) | {
        "a": matrices_argument(a, (tiling.m, tiling.k), hardware, use_tma=use_tma),
        "b": b_argument,
        "TILE": ProductTile(
            tiling.m,
            tiling.n,
            tiling.k,
            gemm_tiles.bands_columns(problem),
            tiling.slices,
            is_transposed(a),
            b_transposed,
            *((problem.packing.bits, problem.packing.group_size) if problem.packing else ()),
        ),
        "ARITHMETIC": arithmetic,
    }
    stores_whole_tiles = tiling.splits == 1 and problem.segmented_axis != "m"
    if use_tma and stores_whole_tiles and can_store_by_tma(problem.out, hardware):
        arguments["out"] = Descriptor(problem.out, (tiling.m, tiling.n // tiling.slices))
    return arguments


def _stack_vectors(problem: ProductProblem) -> ProductProblem:
    """Make the rows of one matrix of a batch of rows that share their `b`."""
    *outer, batch, row, column = range(problem.out.rank)
    if problem.sizes[0] > 1 or problem.b.strides[batch] != 0:
        return problem
    swapped = [*outer, row, batch, column]
    b_axes = problem.b.axes()
    b_axes[batch] = (1, 0)
    return replace(
        problem,
        a=problem.a.permute(swapped),
        b=problem.b.with_axes(b_axes),
        out=problem.out.permute(swapped),
        operands=tuple(operand.permute(swapped) for operand in problem.operands),
    )


def _plan_as_reduction(plan: Plan, problem: ProductProblem) -> None:
    """A GEMV uses each element once, so it is a sum of products, bound by reading them."""
    a, b, accumulator = problem.a, problem.b, problem.accumulator
    shape = (*problem.out.shape, problem.sizes[2])
    factors = [a.insert_axis(-2), b.transpose().insert_axis(-3)]
    multiply = trace(lambda x, y: cast(x, accumulator) * cast(y, accumulator), (None, None))
    prologue = specialise(multiply, [Type(a.dtype), Type(b.dtype)], [accumulator])
    _plan_sum(plan, problem, prologue, [factor.broadcast_to(shape) for factor in factors])


def _plan_sum(plan: Plan, problem: ProductProblem, prologue: Graph, inputs: list[View]) -> None:
    """The result, from inputs shaped like it but for a last axis, along which they are summed."""
    rank, source = problem.out.rank, largest(inputs)
    order = [*sorted(range(rank), key=lambda axis: -distance(source, axis)), rank]
    last = [item.insert_axis(-1, source.shape[-1]) for item in (problem.out, *problem.operands)]
    merged: list[Any] = merge_axes([item.permute(order) for item in (*inputs, *last)], 0, rank)
    out, *operands = merged[len(inputs) :]
    fold = Fold(prologue, *_addition(problem.accumulator), problem.epilogue)
    summed = ReduceProblem(fold, tuple(merged[: len(inputs)]), (out,), out.rank - 1)
    plan_reduction(plan, summed, operands)


def _addition(dtype: DType) -> tuple[Graph, Graph]:
    """Its combine and its identity."""
    combine = specialise(trace(operator.add, (None, None)), [Type(dtype)] * 2, [dtype])
    return combine, specialise(trace(lambda: 0, ()), [], [dtype])
