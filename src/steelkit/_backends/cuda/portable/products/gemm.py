"""out = epilogue(a @ b, *operands), on the tensor cores.

A program takes every `num_programs`-th tile. If it is PERSISTENT, Triton fuses the two loops, so
that the first blocks of the next tile are on their way during the epilogue. `b` may be Packed, and
`segment_list` may hold the SegmentList of a product over segments.

Bound by the tensor cores for large tiles, and by reading the larger operand for skinny ones.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import Arithmetic, load_block, multiply_add
from steelkit._backends.cuda.portable.operands import along
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.packed import unpack_block
from steelkit._backends.cuda.portable.products.segments import count_pieces, place_piece, read_entry
from steelkit._backends.cuda.portable.products.tiles import (
    ProductTile,
    Sizes,
    place_tile,
    store_product,
)


@triton.jit
def gemm(
    a,
    b,
    out,
    operands,
    sizes,
    tiles,
    steps,
    segment_list,
    EPILOGUE: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
    PERSISTENT: tl.constexpr,
):
    """Each split takes `steps` blocks of the depth; the last may run past its end, into zeros."""
    follow_earlier_kernels()
    number = tl.program_id(0)
    if len(segment_list) > 0:
        if segment_list[0].along_k:
            _tile_of_range(
                a, b, out, operands, sizes, number, segment_list[0], EPILOGUE, TILE, ARITHMETIC
            )
        elif number < count_pieces(segment_list[0], sizes, TILE.n):
            batch, row, column, stop = place_piece(number, segment_list[0], sizes, TILE.n)
            piece = Sizes(sizes.batch, stop, sizes.n, sizes.splits, sizes.band)
            _tile(
                a,
                b,
                out,
                operands,
                piece,
                (batch, row, column, 0),
                steps,
                EPILOGUE,
                TILE,
                ARITHMETIC,
            )
    elif PERSISTENT:
        for each in tl.range(number, tiles, tl.num_programs(0), flatten=True):
            place = place_tile(each, sizes, TILE.m, TILE.n, TILE.bands_columns)
            _tile(a, b, out, operands, sizes, place, steps, EPILOGUE, TILE, ARITHMETIC)
    else:
        place = place_tile(number, sizes, TILE.m, TILE.n, TILE.bands_columns)
        _tile(a, b, out, operands, sizes, place, steps, EPILOGUE, TILE, ARITHMETIC)


@triton.jit
def _tile(
    a,
    b,
    out,
    operands,
    sizes,
    place,
    steps,
    EPILOGUE: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
):
    batch, row, column, split = place
    product = _sum_steps(a, b, batch, row, column, split * steps, steps, TILE, ARITHMETIC)
    store_product(product, out, operands, batch, row, column, split, sizes, EPILOGUE, TILE.slices)


@triton.jit
def _tile_of_range(
    a,
    b,
    out,
    operands,
    sizes,
    number,
    segment_list,
    EPILOGUE: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
):
    """Blocks keep their alignment, so the one at each end of the range is partly zeroed."""
    batch, row, column, split = place_tile(number, sizes, TILE.m, TILE.n, TILE.bands_columns)
    member, start, stop = read_entry(segment_list, batch[0], sizes.n)
    if member < 0:
        return
    batch = (member,)
    share = tl.cdiv(stop - start, sizes.splits)
    start, stop = (
        tl.minimum(start + split * share, stop),
        tl.minimum(start + (split + 1) * share, stop),
    )
    first = tl.cdiv(start, TILE.k)
    last = tl.maximum(stop // TILE.k, first)
    product = _sum_steps(a, b, batch, row, column, first, last - first, TILE, ARITHMETIC)
    for end in tl.range(2, num_stages=1):
        low = tl.where(end == 0, start, last * TILE.k)
        high = tl.where(end == 0, tl.minimum(first * TILE.k, stop), stop)
        if low < high:
            depth = low // TILE.k * TILE.k
            across, down = along(depth, TILE.k, 1), along(depth, TILE.k, 0)
            a_block, b_block = _blocks(a, b, batch, row, column, depth, TILE, ARITHMETIC)
            a_block = tl.where((across >= low) & (across < high), a_block, tl.zeros_like(a_block))
            b_block = tl.where((down >= low) & (down < high), b_block, tl.zeros_like(b_block))
            product = multiply_add(a_block, b_block, product, ARITHMETIC)
    store_product(product, out, operands, batch, row, column, split, sizes, EPILOGUE, TILE.slices)


@triton.jit
def _sum_steps(a, b, batch, row, column, first, steps, TILE: ProductTile, ARITHMETIC: Arithmetic):
    product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
    for step in range(steps):
        blocks = _blocks(a, b, batch, row, column, (first + step) * TILE.k, TILE, ARITHMETIC)
        product = multiply_add(blocks[0], blocks[1], product, ARITHMETIC)
    return product


@triton.jit
def _blocks(a, b, batch, row, column, depth, TILE: ProductTile, ARITHMETIC: Arithmetic):
    a_block = load_block(a, batch, row, depth, TILE.m, TILE.k, TILE.a_transposed)
    if TILE.bits:
        b_block = unpack_block(b, batch, depth, column, TILE, ARITHMETIC)
    else:
        b_block = load_block(b, batch, depth, column, TILE.k, TILE.n, TILE.b_transposed)
    return a_block, b_block
