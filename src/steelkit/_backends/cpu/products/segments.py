"""Products in which each member of a batch has a segment of one axis, as each expert has its rows.

The best kernel depends on the lengths, which only a call knows. So each call sorts the segments,
longest first, and cuts that list into *pieces* where the kernel changes: GEMM has the long ones,
and a GEMV for 8, 4, 2 or 1 rows the others. Plans for the pieces are made when first needed, and
kept. An empty segment of rows or columns is in no piece, and costs nothing.
"""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steelkit._backends.cpu.indexing.indices import Step, finder
from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan
from steelkit._backends.cpu.products import gemv
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Library
from steelkit._ir.problems import ProductProblem, Segments
from steelkit._ir.view import Scalar, Shape

_MAX_PLANS = 256  # for each Problem
_LENGTH_BITS = 3  # a plan serves all the lengths that round up to the same few leading bits


class Piece(NamedTuple):
    """Some of a product's segments, checked and sorted by falling length."""

    table: Scalar  # the address of three int64 for each: its batch element, start and length
    members: int
    longest: int  # or a little more
    mean: int


@dataclass(frozen=True, kw_only=True)
class SegmentedProblem(ProductProblem):
    """To a planner, a batch with a member for each segment, all as long as the longest."""

    piece: Piece

    @property
    def batch_shape(self) -> Shape:
        return (self.piece.members,)

    @property
    def sizes(self) -> tuple[int, int, int]:
        assert self.segments is not None
        sizes = dict(zip("mnk", super().sizes, strict=True))
        sizes[self.segments.axis] = self.piece.longest
        return sizes["m"], sizes["n"], sizes["k"]


def grain(plan: Plan, problem: ProductProblem, items: int, work_of_each: int) -> int:
    """How many items make a task. Uneven segments make uneven items, so those tasks are small."""
    if isinstance(problem, SegmentedProblem) and problem.piece.mean < problem.piece.longest:
        return ceil_div(MIN_TASK_WORK, work_of_each)
    return plan.grain(items, work_of_each)


def prepare(
    problem: ProductProblem, library: Library, prepare_piece: Callable[[SegmentedProblem], Step]
) -> Step:
    segments = problem.segments
    assert segments is not None
    find_bounds = finder(segments.bounds, library)
    find_keys = finder(segments.groups.keys, library) if segments.groups else None
    is_sparse = segments.is_sparse
    writes_empty = segments.axis == "k" and not is_sparse
    extent = problem.sizes["mnk".index(segments.axis)] // segments.unit
    # A table's address is passed after the slots that the kernels read.
    table_slot = 1 + max(view.slot for view in (problem.a, problem.b, problem.out))
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}

    @functools.lru_cache(_MAX_PLANS)
    def step_for(count: int, longest: int, mean: int) -> Step:
        piece = Piece(Scalar(table_slot, DType.int64), count, longest, mean)
        return prepare_piece(SegmentedProblem(**fields, piece=piece))

    def run(slots: list[Any]) -> None:
        bounds = find_bounds(slots)
        if find_keys is None:
            bounds = _checked(bounds, extent, segments)
        table = _table(bounds, segments.unit)
        if find_keys and is_sparse:
            table[:, 0] = find_keys(slots)[table[:, 0]]
        lengths, first = table[:, 2].tolist(), 0
        while first < len(lengths) and (lengths[first] or writes_empty):
            longest, shorter = _piece_of(lengths[first], segments.axis, writes_empty)
            stop = bisect.bisect_left(lengths, -shorter, first, key=operator.neg)
            count = stop - first
            mean = longest if longest <= gemv.MAX_ROWS else sum(lengths[first:stop]) // count
            address = table.ctypes.data + first * table.strides[0]
            step_for(count, longest, _rounded(mean))([*slots[:table_slot], address])
            first = stop

    return run


def _piece_of(longest: int, axis: str, writes_empty: bool) -> tuple[int, int]:
    """The length that a piece is planned for, and the greatest that is left to the next piece."""
    if axis == "k":
        return _rounded(longest), -1 if writes_empty else 0
    if longest > gemv.MAX_ROWS:
        return _rounded(longest), gemv.MAX_ROWS
    rows = 1 << (longest - 1).bit_length()
    return rows, rows // 2


def _rounded(length: int) -> int:
    return round_up(max(length, 1), 1 << max(length.bit_length() - _LENGTH_BITS, 0))


def _table(bounds: np.ndarray, unit: int) -> np.ndarray:
    """The batch element, start and length of each segment, longest first."""
    starts = bounds[:, 0]
    shortfalls = starts - bounds[:, 1]
    table = np.empty((len(bounds), 3), np.int64)
    table[:, 0] = order = shortfalls.argsort(kind="stable")
    table[:, 1], table[:, 2] = starts[order] * unit, shortfalls[order] * -unit
    return table


def _checked(given: np.ndarray, extent: int, segments: Segments) -> np.ndarray:
    """As int64, and with no segment that ends before it starts."""
    bounds = given.astype(np.int64)
    [outside, _] = (bounds.view(np.uint64) > extent).nonzero()  # a negative bound is too large
    if len(outside):
        raise ValueError(
            f"segmented_mm: segment {outside[0]} is {given[outside[0]].tolist()}, "
            f"but its start and end must each be from 0 to {extent}"
        )
    starts, stops = bounds.T
    np.maximum(starts, stops, out=stops)
    if segments.axis != "k":
        [live] = (stops > starts).nonzero()
        live = live[starts[live].argsort()]
        [overlaps] = (starts[live[1:]] < stops[live[:-1]]).nonzero()
        if len(overlaps):
            first, second = live[overlaps[0] :][:2]
            raise ValueError(
                f"segmented_mm: segments {first} and {second} are {given[first].tolist()} and "
                f"{given[second].tolist()}, but must not overlap"
            )
    return bounds
