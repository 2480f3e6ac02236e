"""Merges the Softmax of each split of the keys, in a fixed order, and stores attention's results.

A program takes some columns of one row, and all the splits at once. They are few, and still in
L2, so its time is that of a launch.
"""

import triton
import triton.language as tl

from steelkit._cuda.kernels.operands import Positions, along, below, digits, load, unravel
from steelkit._cuda.kernels.softmax import LOG2_E, Softmax, finite_peak, store_results


@triton.jit
def merge_splits(
    partial,
    results,
    row_shape,
    value_depth,
    unit,
    splits,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0).to(splits.dtype)
    row, column_tile = digits(program, (tl.cdiv(value_depth, COLUMNS),))
    rows = Positions(unravel(along(row, 1, 0), row_shape), True)
    each = below(along(0, SPLITS, 0), splits)
    columns = below(along(column_tile * COLUMNS, COLUMNS, 1), value_depth)

    peaks = tl.where(each.inside, load(partial.peak, (rows, each)), float("-inf"))
    peak = tl.max(peaks, 0, keep_dims=True)
    unit = unit.to(peak.dtype)
    shrink = tl.exp2((peaks - finite_peak(peak)) * (unit * LOG2_E))
    total = tl.sum(load(partial.total, (rows, each)) * shrink, 0, keep_dims=True)
    weighted = tl.sum(load(partial.weighted, (rows, each, columns)) * shrink, 0, keep_dims=True)
    store_results(results, rows, columns, column_tile == 0, Softmax(peak, total, weighted), unit)
