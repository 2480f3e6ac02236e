"""What the product kernels share: their sizes, their tiles and their epilogue.

With split-K, each split stores its sums as they are. A reduction then adds the splits in a fixed
order, and applies the epilogue. With a Fold, the epilogue gives its carry, and each tile stores one
for each row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import select, spread
from steelkit._backends.cuda.portable.matrices import corner
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    load_all,
    store,
    store_all,
)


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
    product, outputs, operands, tile, split, sizes, EPILOGUE: tl.constexpr, SLICES: tl.constexpr
):
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    batch, row, column = tile
    if SLICES > 1:
        left, right = product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        right_tile = (batch, row, column + COLUMNS // 2)
        store_product(left, outputs, operands, tile, split, sizes, EPILOGUE, SLICES // 2)
        store_product(right, outputs, operands, right_tile, split, sizes, EPILOGUE, SLICES // 2)
    else:
        matrix, rows, columns = tile_positions(tile, sizes, ROWS, COLUMNS)
        groups = (matrix, rows, columns, at(split))
        results = EPILOGUE(product, *load_all(operands, groups))
        for each in tl.static_range(len(outputs)):
            _store(outputs[each], tile, groups, tl.broadcast_to(results[each], product.shape))


@triton.jit
def _store(out, tile, groups, result):
    if isinstance(out, tl.tensor_descriptor):
        out.store(corner(out, *tile), result.reshape(out.block_shape))
    else:
        store(out, groups, result)


@triton.jit
def tile_positions(tile, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    batch, row, column = tile
    rows = below(along(row, ROWS, 0), sizes.m)
    columns = below(along(column, COLUMNS, 1), sizes.n)
    if sizes.first_column is not None:
        inside = columns.inside & (columns.indices[0] >= sizes.first_column)
        columns = Positions(columns.indices, inside)
    return Positions(batch, True), rows, columns


@triton.jit
def store_carry(
    product, values, outputs, groups, rest, number, EPILOGUE: tl.constexpr, FOLD: tl.constexpr
):
    """Fold each row of a tile. It is the `number`-th along n, where `rest` columns are left.

    A tile that only completes a cluster has none.
    """
    if rest >= product.shape[1]:
        carry = tl.reduce(spread(EPILOGUE(product, *values), product), 1, FOLD.combine, True)
    else:
        elements = select(groups[2].inside, EPILOGUE(product, *values), FOLD.identity())
        carry = tl.reduce(spread(elements, product), 1, FOLD.combine, True)
    store_all(outputs, (groups[0], groups[1], at(0), Positions((number,), rest > 0)), carry)
