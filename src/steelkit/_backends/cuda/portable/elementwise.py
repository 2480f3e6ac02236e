"""outputs = function(inputs), for any strides.

A program takes one tile: columns along the last axis, and rows through all the others. Bound by
memory bandwidth, if the tile covers whole cache lines of every array.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    load_all,
    store_all,
    unravel,
    with_places,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def elementwise(
    inputs,
    outputs,
    places,
    row_shape,
    rows,
    columns,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RAGGED: tl.constexpr,
):
    follow_earlier_kernels()
    program = tl.program_id(0).to(rows.dtype)
    across = tl.cdiv(columns, COLUMNS)
    row = along(program // across * ROWS, ROWS, 0)
    row_group = Positions(unravel(row, row_shape), row < rows)
    first = program % across * COLUMNS
    column = along(first, COLUMNS, 1)
    # A bound that may fall inside a vector makes every load narrow, so whole tiles skip the check.
    if RAGGED and first + COLUMNS <= columns:
        _apply(inputs, outputs, places, (row_group, at(column)), FUNCTION)
    else:
        _apply(inputs, outputs, places, (row_group, below(column, columns)), FUNCTION)


@triton.jit
def _apply(inputs, outputs, places, groups, FUNCTION: tl.constexpr):
    store_all(outputs, with_places(groups, places), FUNCTION(*load_all(inputs, groups)))
