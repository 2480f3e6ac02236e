"""What the product kernels share: their sizes, their tiles and their epilogue.

With split-K, each split stores its sums as they are. A reduction then adds the splits in a fixed
order, and applies the epilogue.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import corner
from steelkit._backends.cuda.portable.operands import Positions, along, at, below, load_all, store


class Sizes(NamedTuple):
    batch: Any  # a shape
    m: Any
    n: Any
    splits: Any
    swizzle: Any  # the rows or columns of tiles in a tile group
    first_column: Any = None  # if those before it must not be stored


class ProductTile(NamedTuple):
    m: int
    n: int
    k: int
    swizzles_columns: bool = False  # whether a tile group is made of columns, and not of rows
    slices: int = 1  # the epilogue takes this many in turn, to save registers and shared memory


@triton.jit
def store_product(
    product, out, operands, tile, split, sizes, EPILOGUE: tl.constexpr, SLICES: tl.constexpr
):
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    batch, row, column = tile
    if SLICES > 1:
        left, right = product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        right_tile = (batch, row, column + COLUMNS // 2)
        store_product(left, out, operands, tile, split, sizes, EPILOGUE, SLICES // 2)
        store_product(right, out, operands, right_tile, split, sizes, EPILOGUE, SLICES // 2)
    else:
        rows = below(along(row, ROWS, 0), sizes.m)
        columns = below(along(column, COLUMNS, 1), sizes.n)
        if sizes.first_column is not None:
            inside = columns.inside & (columns.indices[0] >= sizes.first_column)
            columns = Positions(columns.indices, inside)
        groups = (Positions(batch, True), rows, columns, at(split))
        result = tl.broadcast_to(EPILOGUE(product, *load_all(operands, groups))[0], product.shape)
        if isinstance(out, tl.tensor_descriptor):
            out.store(corner(out, batch, row, column), result.reshape(out.block_shape))
        else:
            store(out, groups, result)
