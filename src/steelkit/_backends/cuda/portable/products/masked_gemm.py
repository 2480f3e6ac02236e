"""out = epilogue(a @ b, *operands), over just the pairs of blocks that `live_blocks` has listed.

A tile never spans blocks that a mask tells apart, and a dead pair is never read, so a NaN in one
cannot reach the result. Time follows the live blocks. With small blocks the tiles are small, and
the bound is the bandwidth of L2 rather than the tensor cores.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import Arithmetic, load_block, multiply_add
from steelkit._backends.cuda.portable.operands import Positions, locate
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.live_blocks import share_of_list
from steelkit._backends.cuda.portable.products.tiles import ProductTile, place_tile, store_product


@triton.jit
def masked_gemm(
    a,
    b,
    out,
    operands,
    sizes,
    live,
    EPILOGUE: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
    BLOCK_SIZE: tl.constexpr,
):
    follow_earlier_kernels()
    STEPS: tl.constexpr = BLOCK_SIZE // TILE.k  # for each block
    number = tl.program_id(0)
    batch, row, column, split = place_tile(number, sizes, TILE.m, TILE.n, TILE.bands_columns)
    place = Positions(batch + (row // BLOCK_SIZE, column // BLOCK_SIZE), True)
    count = share_of_list(live, place, split, sizes.splits)
    blocks = locate(live.blocks, (place,)) + split

    product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
    # Each entry is read a step ahead: behind a load in the same step, Triton halves the pipeline.
    # The first needs no bound, as a list has room for at least one entry for each split.
    block = tl.load(blocks).to(count.dtype)
    for step in range(count * STEPS):
        depth = block * BLOCK_SIZE + step % STEPS * TILE.k
        following = (step + 1) // STEPS
        entry = blocks + following * sizes.splits
        block = tl.load(entry, following < count, other=0).to(count.dtype)
        a_block = load_block(a, batch, row, depth, TILE.m, TILE.k, TILE.a_transposed)
        b_block = load_block(b, batch, depth, column, TILE.k, TILE.n, TILE.b_transposed)
        if len(live.scales) > 0:
            scale = tl.load(locate(live.scales[0], (place,)) + split + step // STEPS * sizes.splits)
            product += scale * multiply_add(a_block, b_block, tl.zeros_like(product), ARITHMETIC)
        else:
            product = multiply_add(a_block, b_block, product, ARITHMETIC)
    store_product(product, out, operands, batch, row, column, split, sizes, EPILOGUE, TILE.slices)
