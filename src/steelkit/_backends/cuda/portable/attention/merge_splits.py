"""Merges the Softmax of each split of the keys, in a fixed order, and stores attention's results.

A program takes some columns of a few rows, and all the splits at once. They are few, and still in
L2, so its time is that of a launch.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.softmax import LOG2_E, conclude, finite_max
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    below,
    digits,
    load,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def merge_splits(
    partial,
    out,
    extras,
    row_shape,
    row_count,
    value_dim,
    unit,
    splits,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    follow_earlier_kernels()
    program = tl.program_id(0).to(splits.dtype)
    row_tile, column_tile = digits(program, (tl.cdiv(value_dim, COLUMNS),))
    each = below(tl.arange(0, SPLITS)[:, None, None], splits)
    flat = along(row_tile * ROWS, ROWS, 0)[None, :, :]
    rows = Positions(unravel(flat, row_shape), flat < row_count)
    columns = below(along(column_tile * COLUMNS, COLUMNS, 1)[None, :, :], value_dim)

    row_maxima = tl.where(each.inside, load(partial.row_max, (rows, each)), float("-inf"))
    row_max = tl.max(row_maxima, 0, keep_dims=True)
    unit = unit.to(row_max.dtype)
    shrink = tl.exp2((row_maxima - finite_max(row_max)) * (unit * LOG2_E))
    row_sum = tl.sum(load(partial.row_sum, (rows, each)) * shrink, 0, keep_dims=True)
    weighted = tl.sum(load(partial.weighted, (rows, each, columns)) * shrink, 0, keep_dims=True)
    factor = conclude(extras, rows, column_tile == 0, row_max, row_sum, unit)
    store(out, (rows, columns), weighted * factor)
