"""The launch of `sm90_gemm` for operands that have no format."""

import functools
from typing import Any

from steelkit._backends.cuda.plan import Constant, Descriptor, Function, Launch, Plan
from steelkit._backends.cuda.planners.matrices import (
    in_fast_layout,
    is_transposed,
    matrices_argument,
    windows,
)
from steelkit._backends.cuda.planners.operands import all_strided, vector_width
from steelkit._backends.cuda.planners.products import gemm_tiles, sm90_tiles
from steelkit._backends.cuda.planners.products.loaders import scales_argument
from steelkit._backends.cuda.planners.products.sm90_tiles import Sm90Tiling
from steelkit._backends.cuda.planners.products.sums import destination
from steelkit._backends.cuda.portable.products.live_blocks import LiveBlocks
from steelkit._backends.cuda.portable.products.schedule import Schedule
from steelkit._backends.cuda.portable.products.segments import SegmentList
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90.traits import GemmTraits, consumer_registers, start_registers
from steelkit._integers import ceil_div
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most


def plan_launch(
    plan: Plan,
    problem: ProductProblem,
    tiling: Sm90Tiling,
    live: LiveBlocks | None,
    segments: SegmentList | None,
) -> None:
    from steelkit._backends.cuda.sm90.products.float8 import Float8Loader
    from steelkit._backends.cuda.sm90.products.gemm import sm90_gemm
    from steelkit._backends.cuda.sm90.products.plain import PlainLoader

    accumulates, problem = problem.accumulates, sm90_tiles.as_stored(problem)
    outputs, problem = problem.outputs, tiling.view_of(problem)
    (_, n, k), b_reuse, hardware = problem.sizes, gemm_tiles.reuse_of_b(problem), plan.hardware
    # Smaller tiles are bound by their loads.
    is_large = tiling.consumers == 2 and tiling.m != tiling.n
    a_has_slack = is_large and (tiling.m < tiling.n or tiling.cluster_n == 2)
    b_has_slack = is_large and (tiling.n < tiling.m or tiling.cluster_m == 2)
    is_float8, step = problem.a.dtype.is_float8, sm90_tiles.step_k(problem)
    fast = functools.partial(in_fast_layout, plan, use_tma=True, column_major=is_float8)
    a = fast(problem.a.transpose() if is_float8 else problem.a, n, has_slack=a_has_slack)
    a, b = a.transpose() if is_float8 else a, fast(problem.b, b_reuse, has_slack=b_has_slack)

    tiles, rows = tiling.count_tiles(problem), tiling.m // tiling.consumers
    axis = problem.segmented_axis
    if axis == "k":
        a, b = _windows_of_one(a.transpose(), step).transpose(), _windows_of_one(b, step)
    buffers = sm90_tiles.choose_buffers(problem, tiling, hardware)
    operands: list[Any] = list(all_strided(problem.operands, len(problem.batch_shape), 1, 1))
    if (landing := sm90_tiles.landing_operand(problem, tiling, hardware)) is not None:
        operands[landing] = Descriptor(operands[landing].base, (rows, tiling.n))

    sizes = gemm_tiles.sizes_argument(problem, tiling.span, Constant(1))
    if tiling.is_swapped:  # no vector is loaded along n, so its factors need not make variants
        sizes = sizes._replace(n=n)
    tile = tiling.m, tiling.n, step
    arguments: dict[str, Any] = {
        "a": matrices_argument(a, (rows, step), hardware, use_tma=True),
        "b": _b_descriptor(b, tiling, step),
        "operands": tuple(operands),
        "sizes": sizes,
        "schedule": Schedule(tiles, ceil_div(k, step), live, segments, Constant(axis)),
        "width": tiling.width if tiling.width_step else Constant(tiling.n),
        "loader": Float8Loader(scales_argument(problem), Constant(a.dtype), Constant(b.dtype))
        if is_float8
        else PlainLoader(),
        "EPILOGUE": Function(problem.epilogue, 1 + len(problem.operands)),
        "TILE": ProductTile(*tile, gemm_tiles.swizzles_columns(problem)),
        "TRAITS": GemmTraits(
            cluster_m=tiling.cluster_m,
            cluster_n=tiling.cluster_n,
            cluster_size=tiling.cluster_m * tiling.cluster_n,
            consumers=tiling.consumers * tiling.turns,
            consumers_per_tile=tiling.consumers,
            registers=consumer_registers(),
            a_transposed=is_transposed(a),
            b_transposed=is_transposed(b),
            width_step=tiling.width_step,
            is_swapped=tiling.is_swapped,
            stages=buffers.stages,
            staged=buffers.staged,
            accumulates=accumulates,
            requests_late=is_float8 or tiling.requests_late,
            factor_words=sm90_tiles.scale_words(problem, tiling),
        ),
    }
    name, programs = gemm_tiles.gemm_name(problem, *tile), at_most(tiles, hardware.sm_count)
    with destination(plan, problem, 1, tiling.n) as target:
        slice_bytes = buffers.slice_width * outputs[0].dtype.itemsize
        arguments["FOLD"], arguments["outputs"] = (
            target.fold,
            (
                all_strided(target.outputs, len(problem.batch_shape), 1, 1, 1)
                if target.fold
                else tuple(_out_descriptor(x, tiling, axis, slice_bytes) for x in outputs)
            ),
        )
        launch = Launch(sm90_gemm, name, programs, arguments, registers=start_registers())
        plan.launches.append(launch)


def _out_descriptor(out: View, tiling: Sm90Tiling, axis: str, slice_bytes: int) -> Descriptor:
    """All results share the staging blocks, in which a row has `slice_bytes`."""
    rows, copied = tiling.m // tiling.consumers, slice_bytes // out.dtype.itemsize
    if axis == "m":
        out = _windows_of_one(out, rows)
    if tiling.width_step and tiling.is_swapped:
        out = windows(out, copied)
    elif tiling.width_step:
        out = windows(out.transpose(), copied, vector_width(out)).transpose()
    return Descriptor(out, (copied, rows) if tiling.is_swapped else (rows, copied))


def _b_descriptor(b: View, tiling: Sm90Tiling, step: int) -> Descriptor:
    """One copy takes all a tile's columns if they are rows in memory, and otherwise a line."""
    if is_transposed(b):
        return Descriptor(b.transpose(), (tiling.n, step), rows=tiling.width)
    return Descriptor(b, (step, sm90_tiles.LINE if tiling.width_step else tiling.n))


def _windows_of_one(shared: View, height: int) -> View:
    """Of a matrix that all segments share."""
    return windows(shared.with_axes(shared.axes()[1:]), height)
