"""out = epilogue(matrix @ vector, *operands), over the blocks that `live_blocks` has listed.

A program takes some rows of one block, and gathers several live blocks into each tile. Either
axis of the matrix may be the contiguous one. A masked block is never read, so a NaN in one cannot
reach the result. Bound by the bandwidth of reading the live blocks.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    load,
    load_all,
    locate,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.live_blocks import share_of_list


@triton.jit
def masked_gemv(
    matrix,
    vector,
    outputs,
    operands,
    sizes,
    k,
    live,
    EPILOGUE: tl.constexpr,
    TILE: FoldTile,
    ACCUMULATOR: tl.constexpr,
):
    BLOCK_SIZE: tl.constexpr = live.block_size
    follow_earlier_kernels()
    program = tl.program_id(0).to(k.dtype)
    number, split, tile = digits(program, (sizes.splits, tl.cdiv(sizes.m, TILE.kept)))
    batch = Positions(unravel(number, sizes.batch), True)
    rows = below(along(tile * TILE.kept, TILE.kept, 1 - TILE.axis), sizes.m)
    place = Positions(batch.indices + (tile * TILE.kept // BLOCK_SIZE, 0), True)
    count = share_of_list(live, place, split, sizes.splits)

    lane = along(0, TILE.span, TILE.axis)
    sums = tl.zeros((rows.inside & (lane >= 0)).shape, ACCUMULATOR)
    for position in range(0, count * BLOCK_SIZE, TILE.span):
        is_listed = (position + lane) // BLOCK_SIZE < count
        entry = split + (position + lane) // BLOCK_SIZE * sizes.splits
        block = tl.load(locate(live.blocks, (place,)) + entry, is_listed, other=0)
        index = block.to(k.dtype) * BLOCK_SIZE + (position + lane) % BLOCK_SIZE
        ks = Positions((index,), is_listed & (index < k))
        factors = load(vector, (batch, rows, ks)).to(ACCUMULATOR)
        terms = load(matrix, (batch, rows, ks)).to(ACCUMULATOR) * factors
        if len(live.scales) > 0:
            terms *= tl.load(locate(live.scales[0], (place,)) + entry, is_listed, other=0)
        sums = tl.where(ks.inside, sums + terms, sums)

    groups = (batch, rows, at(0), at(split))
    product = tl.sum(sums, TILE.axis, keep_dims=True)
    store_all(outputs, groups, EPILOGUE(product, *load_all(operands, groups)))
