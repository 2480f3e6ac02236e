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
    in_place,
    load,
    load_all,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def elementwise(
    first_program,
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
    program = (tl.program_id(0) - first_program).to(rows.dtype)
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
    row = None if places is None else load(places, groups)
    store_all(outputs, in_place(groups, row), FUNCTION(*load_all(inputs, groups)))
