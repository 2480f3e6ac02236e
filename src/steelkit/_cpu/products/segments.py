"""Products of which each batch element takes a range of one axis, as each expert takes its rows.

The best kernel depends on the lengths of the ranges, which only a call knows. So each call sorts
them, longest first, and cuts that list where the kernel changes: GEMM has the long ranges, and a
GEMV for 8, 4, 2 or 1 rows the others. Plans for the pieces are made when first needed, and kept.
An empty range of rows or columns is in no piece, and costs nothing.
"""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from steelkit._arrays.library import Library
from steelkit._arrays.numpy_arrays import NUMPY
from steelkit._arrays.view import Scalar
from steelkit._cpu.indexing.indices import Step, finder
from steelkit._cpu.products import gemv
from steelkit._cpu.products.items import Ranges, RangesProblem
from steelkit._dtypes import DType
from steelkit._integers import round_up
from steelkit._problems import ProductProblem, Segments

_MAX_PLANS = 256  # for each Problem
_LENGTH_BITS = 3  # a plan serves all the lengths that round up to the same few leading bits


def prepare(
    problem: ProductProblem, library: Library, prepare_piece: Callable[[RangesProblem], Step]
) -> Step:
    segments = problem.segments
    assert segments is not None
    find_bounds = finder(segments.bounds, library)
    extent = problem.sizes["mnk".index(segments.axis)] // segments.unit
    # A table's address is passed after the slots that the kernels read.
    table_slot = 1 + max(view.slot for view in (problem.a, problem.b, problem.out))
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}

    @functools.lru_cache(_MAX_PLANS)
    def step_for(count: int, longest: int, mean: int) -> Step:
        ranges = Ranges(Scalar(table_slot, DType.int64), count, longest, mean)
        return prepare_piece(RangesProblem(**fields, ranges=ranges))

    def run(slots: list[Any]) -> None:
        bounds = find_bounds(slots)
        if segments.fault is None:  # else a grouping made them
            bounds = _checked(bounds, extent, segments)
        table = _table(bounds, segments.unit)
        lengths, first = table[:, 2].tolist(), 0
        while first < len(lengths) and (lengths[first] or segments.axis == "k"):
            longest, shorter = _piece_of(lengths[first], segments.axis)
            stop = bisect.bisect_left(lengths, -shorter, first, key=operator.neg)
            mean = (
                longest if longest <= gemv.MAX_ROWS else sum(lengths[first:stop]) // (stop - first)
            )
            address = NUMPY.address(table) + first * table.strides[0]
            step_for(stop - first, longest, _rounded(mean))([*slots[:table_slot], address])
            first = stop

    return run


def _piece_of(longest: int, axis: str) -> tuple[int, int]:
    """The length that a piece is planned for, and the greatest that is left to the next piece."""
    if axis == "k":
        return _rounded(longest), -1
    if longest > gemv.MAX_ROWS:
        return _rounded(longest), gemv.MAX_ROWS
    rows = 1 << (longest - 1).bit_length()
    return rows, rows // 2


def _rounded(length: int) -> int:
    return round_up(max(length, 1), 1 << max(length.bit_length() - _LENGTH_BITS, 0))


def _table(bounds: np.ndarray, unit: int) -> np.ndarray:
    """The batch element, start and length of each range, longest first."""
    starts = bounds[:, 0]
    shortfalls = starts - bounds[:, 1]
    table = np.empty((len(bounds), 3), np.int64)
    table[:, 0] = order = shortfalls.argsort(kind="stable")
    table[:, 1], table[:, 2] = starts[order] * unit, shortfalls[order] * -unit
    return table


def _checked(given: np.ndarray, extent: int, segments: Segments) -> np.ndarray:
    """As int64, and with no range that ends before it starts."""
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
