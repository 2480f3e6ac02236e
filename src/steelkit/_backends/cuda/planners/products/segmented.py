"""Plans for a ProductProblem with segments: list them, run a dense kernel by that list, and then
put NaN wherever a bad index or range leaves no right value.

The lengths are known only on the GPU, so tiles are chosen for segments of the average length.
"""

from dataclasses import replace
from typing import Any

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Constant, Launch, Plan
from steelkit._backends.cuda.planners.indexing import keys_argument
from steelkit._backends.cuda.planners.matrices import is_transposed
from steelkit._backends.cuda.planners.operands import dtype_names, strided
from steelkit._backends.cuda.planners.products import gemm_tiles, hopper_gemm, hopper_tiles
from steelkit._backends.cuda.planners.products.gemm import arithmetic_of, plan_gemm
from steelkit._backends.cuda.planners.products.gemm_tiles import LONGEST_SIDE
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.products.faults import (
    Target,
    mend_holes,
    spoil_members,
    spoil_rows,
    spoil_void_rows,
)
from steelkit._backends.cuda.portable.products.segments import (
    ENTRY_FIELDS,
    Ranges,
    SegmentList,
    list_segments,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import Groups, ProductProblem, Segments
from steelkit._ir.view import View

_SEGMENTS_AT_ONCE = 256
_FAULT_TILE = 64  # of the kernels that mostly find nothing to do
_MAX_PIECE_ROWS = 128  # half a piece is wasted at the end of each segment


def plan_segmented_product(plan: Plan, problem: ProductProblem) -> None:
    axis = problem.segmented_axis
    if axis == "n" or (axis == "k" and is_transposed(problem.out)):
        problem = problem.transpose()
    assert problem.segments is not None
    segments = problem.segments

    typical = _with_average_segments(problem, segments)
    arithmetic = arithmetic_of(plan, typical)
    checks_rows = segments.axis == "m" and not segments.groups
    faults = plan.temporary((2,), DType.bool) if checks_rows else None
    limits = (_MAX_PIECE_ROWS if segments.axis == "m" else LONGEST_SIDE, LONGEST_SIDE, LONGEST_SIDE)
    if fast := _hopper_tiling(typical, segments, plan.hardware, limits):
        segment_list = _plan_list(plan, problem, segments, faults, fast.m)
        hopper_gemm.plan_hopper_gemm(plan, problem, fast, segment_list=segment_list)
    else:
        tiling = gemm_tiles.choose_tiling(typical, arithmetic, plan.hardware, limits)
        segment_list = _plan_list(plan, problem, segments, faults, tiling.m)
        plan_gemm(plan, problem, arithmetic, tiling, segment_list)

    if segments.groups is None:
        _plan_spoil_segments(plan, problem, segments, faults)
    elif segments.axis == "m":
        _plan_spoil_void_rows(plan, problem, segments.groups)
    elif segments.groups.faults:
        _plan_mend(plan, problem, segments, arithmetic)


def _with_average_segments(problem: ProductProblem, segments: Segments) -> ProductProblem:
    """A batch of dense products with the same layouts, for the tile rules. It is never run."""
    (m, n, k), (count, _) = problem.sizes, segments.bounds.shape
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
    if segments.axis == "k" and segments.is_sparse:  # that kernel writes every member in turn
        return None
    cuts_lines = segments.axis == "m" or (is_transposed(typical.a) and not is_transposed(typical.b))
    return hopper_tiles.choose_tiling(typical, hardware, limits) if cuts_lines else None


def _plan_list(
    plan: Plan, problem: ProductProblem, segments: Segments, faults: View | None, rows: int
) -> SegmentList:
    along_k, groups = segments.axis == "k", segments.groups
    capacity = segments.bounds.shape[0] if along_k else gemm_tiles.count_row_tiles(problem, rows)
    entries = plan.temporary((capacity, ENTRY_FIELDS.value), DType.int64)
    segment_list = SegmentList(entries, plan.temporary((), DType.int64), Constant(along_k))
    arguments = {
        "ranges": _ranges(problem, segments),
        "keys": (keys_argument(groups),) if groups and groups.is_sparse else (),
        "faults": (faults,) if faults else (),
        "segment_list": segment_list,
        "capacity": capacity,
        "ROWS": 0 if along_k else rows,
        "WIDTH": _SEGMENTS_AT_ONCE,
    }
    plan.launches.append(Launch(list_segments, dtype_names([segments.bounds]), 1, arguments))
    return segment_list


def _ranges(problem: ProductProblem, segments: Segments) -> Ranges:
    size = problem.sizes["mnk".index(segments.axis)] // segments.unit
    bounds = segments.bounds
    return Ranges(strided(bounds, 1, 1, hints=False), bounds.shape[0], size, segments.unit)


def _plan_spoil_segments(
    plan: Plan, problem: ProductProblem, segments: Segments, faults: View | None
) -> None:
    ranges = _ranges(problem, segments)
    if segments.axis == "k":
        _plan_spoil(plan, spoil_members, problem.out, ranges=ranges)
    else:
        _plan_spoil(
            plan, spoil_rows, _by_step(problem.out, ranges.size), ranges=ranges, faults=faults
        )


def _plan_spoil_void_rows(plan: Plan, problem: ProductProblem, groups: Groups) -> None:
    out, faults = _by_step(problem.out, groups.keys.size), (groups.faults,) if groups.faults else ()
    _plan_spoil(plan, spoil_void_rows, out, keys=keys_argument(groups), faults=faults)


def _by_step(out: View, steps: int) -> View:
    """The rows of a product over segments of m, as a matrix for each step of the bounds."""
    _, (rows, stride), columns = out.axes()
    unit = rows // steps
    return out.with_axes([(steps, unit * stride), (unit, stride), columns])


def _plan_spoil(plan: Plan, kernel: Any, out: View, **arguments: Any) -> None:
    count, rows, columns = out.shape
    target = Target(strided(out, 1, 2, hints=False), count, (rows, columns), rows * columns)
    arguments = {"target": target, **arguments, "TILE": _FAULT_TILE}
    plan.launches.append(
        Launch(kernel, dtype_names([out]), ceil_div(count, _FAULT_TILE), arguments)
    )


def _plan_mend(
    plan: Plan, problem: ProductProblem, segments: Segments, arithmetic: Arithmetic
) -> None:
    assert segments.groups is not None
    (m, n, _), views = problem.sizes, (problem.a, problem.b, problem.out)
    a, b, out = (strided(view, 1, 1, 1, hints=False) for view in views)
    arguments = {
        "a": a,
        "b": b,
        "out": out,
        "shape": (m, n),
        "ranges": _ranges(problem, segments),
        "keys": keys_argument(segments.groups),
        "faults": segments.groups.faults,
        "IS_SPARSE": segments.is_sparse,
        "TILE": _FAULT_TILE,
        "ARITHMETIC": arithmetic,
    }
    programs = ceil_div(m, _FAULT_TILE) * ceil_div(n, _FAULT_TILE)
    plan.launches.append(Launch(mend_holes, dtype_names(views), programs, arguments))
