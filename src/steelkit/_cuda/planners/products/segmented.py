"""Plans for a ProductProblem with segments: list them, then run a dense kernel by that list.

The lengths are known only on the GPU, so tiles are chosen for segments of the average length.
"""

from dataclasses import replace

from steelkit._arrays.view import View
from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.products.segments import (
    ENTRY_FIELDS,
    Ranges,
    SegmentList,
    list_segments,
)
from steelkit._cuda.plan import Constant, Launch, Plan
from steelkit._cuda.planners.matrices import is_transposed
from steelkit._cuda.planners.operands import dtype_names, strided
from steelkit._cuda.planners.products import gemm_tiles, hopper_gemm, hopper_tiles
from steelkit._cuda.planners.products.gemm import arithmetic_of, plan_gemm
from steelkit._cuda.planners.products.gemm_tiles import LONGEST_SIDE
from steelkit._dtypes import DType
from steelkit._expr.expressions import parameters, to_graph
from steelkit._integers import ceil_div
from steelkit._problems import ProductProblem, Segments

_SEGMENTS_AT_ONCE = 256
_MAX_PIECE_ROWS = 128  # half a piece is wasted at the end of each segment


def plan_segmented_product(plan: Plan, problem: ProductProblem) -> None:
    axis = problem.segmented_axis
    if axis == "n" or (axis == "k" and is_transposed(problem.out)):
        problem = problem.transpose()
    assert problem.segments is not None
    segments = problem.segments

    # Bad ranges cannot be reported without waiting for the GPU, so they make this NaN.
    factor = plan.allocate((), problem.accumulator)
    product, multiplier = parameters([problem.accumulator] * 2)
    problem = replace(
        problem,
        epilogue=to_graph([(product * multiplier).to(problem.out.dtype)]),
        operands=(factor.broadcast_to(problem.out.shape),),
    )
    typical = _with_average_segments(problem, segments)
    limits = (_MAX_PIECE_ROWS if segments.axis == "m" else LONGEST_SIDE, LONGEST_SIDE, LONGEST_SIDE)
    if fast := _hopper_tiling(typical, segments, plan.hardware, limits):
        segment_list = _plan_list(plan, problem, segments, factor, fast.m)
        hopper_gemm.plan_hopper_gemm(plan, problem, fast, segment_list=segment_list)
        return
    arithmetic = arithmetic_of(plan, typical)
    tiling = gemm_tiles.choose_tiling(typical, arithmetic, plan.hardware, limits)
    plan_gemm(
        plan, problem, arithmetic, tiling, _plan_list(plan, problem, segments, factor, tiling.m)
    )


def _with_average_segments(problem: ProductProblem, segments: Segments) -> ProductProblem:
    """A batch of dense products with the same layouts, for the tile rules. It is never run."""
    (m, n, k), (count,) = problem.sizes, problem.batch_shape
    if segments.axis == "m":
        count = min(count, m // segments.unit)
        m = ceil_div(m, count)
    else:
        k = max(ceil_div(k, count), 2)

    def resized(view: View, rows: int, columns: int) -> View:
        return replace(view, shape=(count, rows, columns))

    out = resized(problem.out, m, n)
    if segments.axis == "m":  # each member has rows of its own
        out = replace(out, strides=(m * problem.out.strides[1], *out.strides[1:]))
    return replace(problem, a=resized(problem.a, m, k), b=resized(problem.b, k, n), out=out)


def _hopper_tiling(
    typical: ProductProblem, segments: Segments, hardware: Hardware, limits: tuple[int, int, int]
) -> hopper_tiles.HopperTiling | None:
    """TMA can cut a block short only between the lines of its memory."""
    cuts_lines = segments.axis == "m" or (is_transposed(typical.a) and not is_transposed(typical.b))
    return hopper_tiles.choose_tiling(typical, hardware, limits) if cuts_lines else None


def _plan_list(
    plan: Plan, problem: ProductProblem, segments: Segments, factor: View, rows: int
) -> SegmentList:
    (m, _, k), (count,), along_depth = problem.sizes, problem.batch_shape, segments.axis == "k"
    capacity = count if along_depth else gemm_tiles.count_row_tiles(problem, rows)
    entries = plan.allocate((capacity, ENTRY_FIELDS.value), DType.int64)
    segment_list = SegmentList(entries, plan.allocate((), DType.int64), Constant(along_depth))
    size = (k if along_depth else m) // segments.unit
    arguments = {
        "ranges": Ranges(strided(segments.bounds, 1, 1, hints=False), count, size, segments.unit),
        "fault": (segments.fault,) if segments.fault else (),
        "segment_list": segment_list,
        "capacity": capacity,
        "factor": factor,
        "ROWS": 0 if along_depth else rows,
        "WIDTH": _SEGMENTS_AT_ONCE,
    }
    plan.launches.append(Launch(list_segments, dtype_names([segments.bounds]), 1, arguments))
    return segment_list
