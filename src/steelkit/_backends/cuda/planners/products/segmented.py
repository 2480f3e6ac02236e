"""Plans for a ProductProblem with segments.

The segments are listed, a GEMM follows that list, and a last kernel writes NaN wherever a bad index
or range leaves no right value. Only the GPU knows the segments' lengths, so tiles are chosen for
the average length.
"""

from dataclasses import replace

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners.indexing import keys_argument
from steelkit._backends.cuda.planners.matrices import is_transposed, padded_copy, reaches_tma
from steelkit._backends.cuda.planners.operands import dtype_names, strided, vector_width
from steelkit._backends.cuda.planners.products import gemm_tiles, loaders
from steelkit._backends.cuda.planners.products.gemm import choose_tiling, plan_gemm
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.products.faults import mend_holes, poison
from steelkit._backends.cuda.portable.products.segments import (
    ENTRY_FIELDS,
    Ranges,
    SegmentList,
    list_segments,
)
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import Groups, ProductProblem, Segments
from steelkit._ir.view import View
from steelkit._sizes import at_least, at_most

_SEGMENTS_AT_ONCE = 256
_FAULT_TILE = 64  # of the kernels that mostly find nothing to do


def plan_segmented_product(plan: Plan, problem: ProductProblem) -> None:
    axis = problem.segmented_axis
    if not problem.b_format and (axis == "n" or (axis == "k" and is_transposed(problem.out))):
        problem = problem.transpose()
    assert problem.segments is not None
    segments, axis, groups = problem.segments, problem.segments.axis, problem.segments.groups
    count, size = segments.bounds.shape[0], problem.sizes["mnk".index(axis)] // segments.unit
    ranges = Ranges(strided(segments.bounds, 1, 1, hints=False), count, size, segments.unit)
    if axis == "m" and _would_misalign_tma(problem, segments.unit, plan.hardware):
        problem = replace(problem, a=padded_copy(plan, problem.a, use_tma=True))

    typical = _with_average_segments(problem, segments)
    tiling = choose_tiling(typical, plan.hardware)
    side = tiling.n if axis == "n" else tiling.m if axis == "m" else 0
    capacity = count if axis == "k" else gemm_tiles.count_pieces(problem, side)
    entries = plan.temporary((capacity, ENTRY_FIELDS.value), DType.int64)
    segment_list = SegmentList(entries, plan.temporary((), DType.int64))
    faults = None if groups or axis == "k" else plan.temporary((2,), DType.bool)
    arguments = {
        "ranges": ranges,
        "keys": keys_argument(groups) if groups and groups.is_sparse else None,
        "faults": faults,
        "segment_list": segment_list,
        "capacity": capacity,
        "AXIS": axis,
        "SIDE": side,
        "WIDTH": _SEGMENTS_AT_ONCE,
    }
    plan.launches.append(Launch(list_segments, dtype_names([segments.bounds]), 1, arguments))
    plan_gemm(plan, problem, tiling, segments=segment_list)

    if axis != "k" or groups is None:
        _plan_poison(plan, problem, ranges, groups, groups.faults if groups else faults)
    elif groups.faults:
        _plan_mend(plan, problem, ranges, groups, loaders.arithmetic_of(typical, plan.hardware))


def _would_misalign_tma(problem: ProductProblem, unit: int, hardware: Hardware) -> bool:
    """A piece may start at any row, but TMA traps on a block that starts inside a vector."""
    a = problem.a
    starts_anywhere = is_transposed(a) and unit % vector_width(a) != 0
    return starts_anywhere and reaches_tma(a, problem.sizes[1], hardware)


def _with_average_segments(problem: ProductProblem, segments: Segments) -> ProductProblem:
    """A batch of dense products with the same layouts, for the tile rules. It is never run."""
    sizes, count = dict(zip("mnk", problem.sizes, strict=True)), segments.bounds.shape[0]
    whole = sizes[segments.axis]
    if segments.axis == "k":
        sizes["k"] = at_least(ceil_div(whole, count), 2)
    else:
        count = at_most(count, whole // segments.unit)
        # Each piece decodes its weights anew, so a tile should also hold a longer segment.
        with_headroom = whole * 3 // 2 if problem.b_format else whole
        sizes[segments.axis] = at_most(ceil_div(with_headroom, count), whole)

    def resized(view: View, axes: str) -> View:
        return replace(view, shape=(count, *(sizes[axis] for axis in axes)))

    out = resized(problem.out, "mn")
    if segments.axis != "k":  # as if each member had a result of its own
        out = replace(out, strides=(sizes["m"] * problem.out.strides[1], *out.strides[1:]))
    b = problem.b if problem.b_format else resized(problem.b, "kn")
    return replace(problem, a=resized(problem.a, "mk"), b=b, out=out)


def _plan_poison(
    plan: Plan, problem: ProductProblem, ranges: Ranges, groups: Groups | None, faults: View | None
) -> None:
    axis, out = problem.segmented_axis, problem.out
    if axis != "k":  # a matrix for each step of the bounds
        _, (_, stride), others = (out if axis == "m" else out.transpose()).axes()
        out = out.with_axes([(ranges.size, ranges.unit * stride), (ranges.unit, stride), others])
    arguments = {
        "out": strided(out, 1, 2, hints=False),
        "shape": out.shape,
        "elements": out.shape[1] * out.shape[2],
        "ranges": ranges,
        "keys": groups and keys_argument(groups),
        "faults": faults,
        "AXIS": axis,
        "TILE": _FAULT_TILE,
    }
    programs = ceil_div(out.shape[0], _FAULT_TILE)
    plan.launches.append(Launch(poison, dtype_names([out]), programs, arguments))


def _plan_mend(
    plan: Plan, problem: ProductProblem, ranges: Ranges, groups: Groups, arithmetic: Arithmetic
) -> None:
    (m, n, _), side, k = problem.sizes, _FAULT_TILE, loaders.LEAST_DECODED
    arguments = {
        "a": loaders.portable_loader(problem.a, None, (side, k), plan.hardware, False),
        "b": loaders.portable_loader(problem.b, problem.b_format, (k, side), plan.hardware, False),
        "out": strided(problem.out, 1, 1, 1, hints=False),
        "shape": (m, n),
        "ranges": ranges,
        "keys": keys_argument(groups),
        "faults": groups.faults,
        "IS_SPARSE": groups.is_sparse,
        "TILE": ProductTile(side, side, k),
        "ARITHMETIC": arithmetic,
    }
    name = dtype_names([problem.a, problem.b, problem.out])
    plan.launches.append(Launch(mend_holes, name, ceil_div(m, side) * ceil_div(n, side), arguments))
