"""out = epilogue(a @ b, *operands), on the tensor cores.

A program takes every `num_programs`-th tile. If it is PERSISTENT, Triton fuses the two loops, so
that the first blocks of the next tile are on their way during the epilogue.

Bound by the tensor cores for large tiles, and by reading the larger operand for skinny ones.
"""

import triton
import triton.language as tl

from steelkit._cuda.kernels.matrices import Arithmetic, load_block, multiply_add
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.products import ProductTile, place_tile, store_product


@triton.jit
def gemm(
    a,
    b,
    out,
    operands,
    sizes,
    tiles,
    steps,
    EPILOGUE: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
    PERSISTENT: tl.constexpr,
):
    """Each split takes `steps` blocks of the depth; the last may run past its end, into zeros."""
    follow_earlier_kernels()
    if PERSISTENT:
        for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _tile(a, b, out, operands, sizes, number, steps, EPILOGUE, TILE, ARITHMETIC)
    else:
        _tile(a, b, out, operands, sizes, tl.program_id(0), steps, EPILOGUE, TILE, ARITHMETIC)


@triton.jit
def _tile(
    a,
    b,
    out,
    operands,
    sizes,
    number,
    steps,
    EPILOGUE: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
):
    batch, row, column, split = place_tile(number, sizes, TILE.m, TILE.n, TILE.bands_columns)
    product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
    for step in range(steps):
        depth = (split * steps + step) * TILE.k
        a_block = load_block(a, batch, row, depth, TILE.m, TILE.k, TILE.a_transposed)
        b_block = load_block(b, batch, depth, column, TILE.k, TILE.n, TILE.b_transposed)
        product = multiply_add(a_block, b_block, product, ARITHMETIC)
    store_product(product, out, operands, batch, row, column, split, sizes, EPILOGUE, TILE.slices)
