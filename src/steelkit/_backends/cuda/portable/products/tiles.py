"""What the product kernels share: their tiles, and the way from an accumulator to the result.

A product whose depth is cut into several *splits* stores each one's sum as it is; a reduction then
adds those in a fixed order, and applies the epilogue.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import banded, corner
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    load_all,
    store,
    unravel,
)


class Sizes(NamedTuple):
    batch: Any  # a shape
    m: Any
    n: Any
    splits: Any
    band: Any  # rows or columns of tiles that are worked on together


class ProductTile(NamedTuple):
    m: int
    n: int
    k: int
    bands_columns: bool = False
    slices: int = 1  # the epilogue takes this many in turn, to save registers and shared memory
    a_transposed: bool = False
    b_transposed: bool = False
    bits: int = 0  # of a code, if an operand is quantized
    group_size: int = 0


@triton.jit
def place_tile(
    number, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BANDS_COLUMNS: tl.constexpr
):
    """The batch indices, first row, first column and split of a tile."""
    down = tl.cdiv(sizes.m, ROWS)
    across = tl.cdiv(sizes.n, COLUMNS)
    matrix, split, within = digits(number, (sizes.splits, down * across))
    if BANDS_COLUMNS:
        column, row = banded(within, across, down, sizes.band)
    else:
        row, column = banded(within, down, across, sizes.band)
    return unravel(matrix, sizes.batch), row * ROWS, column * COLUMNS, split


@triton.jit
def store_product(
    product,
    out,
    operands,
    batch,
    row,
    column,
    split,
    sizes,
    EPILOGUE: tl.constexpr,
    SLICES: tl.constexpr,
):
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    if SLICES > 1:
        left, right = product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        middle = column + COLUMNS // 2
        store_product(left, out, operands, batch, row, column, split, sizes, EPILOGUE, SLICES // 2)
        store_product(right, out, operands, batch, row, middle, split, sizes, EPILOGUE, SLICES // 2)
    else:
        rows = below(along(row, ROWS, 0), sizes.m)
        columns = below(along(column, COLUMNS, 1), sizes.n)
        groups = (Positions(batch, True), rows, columns, at(split))
        result = tl.broadcast_to(EPILOGUE(product, *load_all(operands, groups))[0], product.shape)
        if isinstance(out, tl.tensor_descriptor):
            out.store(corner(out, batch, row, column), result.reshape(out.block_shape))
        else:
            store(out, groups, result)
