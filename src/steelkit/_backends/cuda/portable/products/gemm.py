"""outputs = epilogue(a @ b, *operands), on the tensor cores.

`a` and `b` are loaders, and the Schedule picks the tiles and their part of K. Any loader goes with
any Schedule. A PERSISTENT program takes every `num_programs`-th work tile, and Triton fuses that
loop with the mainloop, so that the next tile's first blocks load during the epilogue.

Bound by the tensor cores for large tiles, and by reading the larger operand for skinny ones.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import Arithmetic, multiply_add
from steelkit._backends.cuda.portable.operands import Positions, along, load_all, locate
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.block_scales import locate_scales
from steelkit._backends.cuda.portable.products.live_blocks import share_of_list
from steelkit._backends.cuda.portable.products.one_row import sum_one_row
from steelkit._backends.cuda.portable.products.schedule import count_tiles, has_pieces, place_tile
from steelkit._backends.cuda.portable.products.segments import read_entry
from steelkit._backends.cuda.portable.products.tiles import (
    ProductTile,
    Sizes,
    store_carry,
    store_product,
    tile_positions,
)


@triton.jit
def gemm(
    first_program,
    a,
    b,
    outputs,
    operands,
    sizes,
    schedule,
    EPILOGUE: tl.constexpr,
    FOLD: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
    PERSISTENT: tl.constexpr,
):
    if TILE.m > 1:  # `sum_one_row` does this later
        follow_earlier_kernels()
    number = tl.program_id(0) - first_program
    if PERSISTENT:
        for each in tl.range(number, schedule.tiles, tl.num_programs(0), flatten=True):
            _work_tile(
                a, b, outputs, operands, sizes, schedule, each, EPILOGUE, FOLD, TILE, ARITHMETIC
            )
    elif not has_pieces(schedule.axis) or number < count_tiles(schedule, sizes, TILE.m, TILE.n):
        _work_tile(
            a, b, outputs, operands, sizes, schedule, number, EPILOGUE, FOLD, TILE, ARITHMETIC
        )


@triton.jit
def _work_tile(
    a,
    b,
    outputs,
    operands,
    sizes,
    schedule,
    number,
    EPILOGUE: tl.constexpr,
    FOLD: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
):
    batch, row, column, split, stops = place_tile(schedule, number, sizes, TILE.m, TILE.n, TILE)
    if schedule.axis == "m":
        sizes = Sizes(sizes.batch, stops[0], sizes.n, sizes.splits, sizes.swizzle)
    elif schedule.axis == "n":  # the loader needs an aligned column, so the store skips some
        sizes = Sizes(sizes.batch, sizes.m, stops[0], sizes.splits, sizes.swizzle, column)
        column = column // TILE.n * TILE.n
    elif schedule.axis == "k":
        member, start, stop = read_entry(schedule.segments, batch[0], sizes.n)
        if member < 0:
            return
        batch = (member,)
    tile, steps = (batch, row, column), schedule.steps

    if schedule.axis == "k":
        share = tl.cdiv(stop - start, sizes.splits)
        start, stop = [tl.minimum(start + each * share, stop) for each in (split, split + 1)]
        product = _sum_range(a, b, tile, start, stop, TILE, ARITHMETIC)
    elif schedule.live is not None:
        product = _sum_live_blocks(a, b, tile, schedule, split, sizes.splits, TILE, ARITHMETIC)
    elif TILE.m == 1:
        product = sum_one_row(a, b, tile, steps, TILE, ARITHMETIC)
    elif schedule.scales is not None:
        first = split * steps
        product = _sum_scaled_steps(a, b, tile, first, steps, schedule, sizes, TILE, ARITHMETIC)
    else:
        product = _sum_steps(a, b, tile, split * steps, steps, TILE, ARITHMETIC)
    if FOLD is None:
        store_product(product, outputs, operands, tile, split, sizes, EPILOGUE, TILE.slices)
    else:
        groups = tile_positions(tile, sizes, TILE.m, TILE.n)
        values, rest = load_all(operands, groups), sizes.n - column
        store_carry(product, values, outputs, groups, rest, column // TILE.n, EPILOGUE, FOLD)


@triton.jit
def _sum_steps(a, b, tile, first, steps, TILE: ProductTile, ARITHMETIC: Arithmetic):
    product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
    for step in range(steps):
        product = _add_step(product, a, b, tile, (first + step) * TILE.k, TILE, ARITHMETIC)
    return product


@triton.jit
def _sum_scaled_steps(
    a, b, tile, first, steps, schedule, sizes, TILE: ProductTile, ARITHMETIC: Arithmetic
):
    batch, row, column = tile
    rows, columns = along(row, TILE.m, 0), along(column, TILE.n, 1)
    COLUMNS: tl.constexpr = schedule.scales.columns
    if TILE.n <= COLUMNS:
        columns = column
    product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
    for step in range(first, first + steps):
        of_a, of_b = locate_scales(
            schedule.scales, batch, rows, columns, step * TILE.k, sizes, COLUMNS
        )
        sums = _add_step(tl.zeros_like(product), a, b, tile, step * TILE.k, TILE, ARITHMETIC)
        product += sums * tl.load(of_a) * tl.load(of_b)
    return product


@triton.jit
def _sum_live_blocks(
    a, b, tile, schedule, split, splits, TILE: ProductTile, ARITHMETIC: Arithmetic
):
    """A masked block is never read, so a NaN in one cannot reach the result."""
    live = schedule.live
    STEPS: tl.constexpr = live.block_size // TILE.k  # for each block
    batch, row, column = tile
    place = Positions(batch + (row // live.block_size, column // live.block_size), True)
    count = share_of_list(live, place, split, splits)
    blocks = locate(live.blocks, (place,)) + split

    product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
    # Each entry is read one step ahead. If a block's address depended on a load in the same step,
    # Triton would halve the pipeline. The first read is always inside the list's memory.
    block = tl.load(blocks).to(count.dtype)
    for step in range(tl.minimum(count * STEPS, schedule.steps * splits)):  # K may end in a block
        k = block * live.block_size + step % STEPS * TILE.k
        following = (step + 1) // STEPS
        block = tl.load(blocks + following * splits, following < count, other=0).to(count.dtype)
        if len(live.scales) > 0:
            scale = tl.load(locate(live.scales[0], (place,)) + split + step // STEPS * splits)
            product += scale * _add_step(tl.zeros_like(product), a, b, tile, k, TILE, ARITHMETIC)
        else:
            product = _add_step(product, a, b, tile, k, TILE, ARITHMETIC)
    return product


@triton.jit
def _sum_range(a, b, tile, start, stop, TILE: ProductTile, ARITHMETIC: Arithmetic):
    """Blocks stay aligned, so the one at each end of the range is only partly inside it."""
    first = tl.cdiv(start, TILE.k)
    last = tl.maximum(stop // TILE.k, first)
    product = _sum_steps(a, b, tile, first, last - first, TILE, ARITHMETIC)
    for end in tl.range(2, num_stages=1):
        low = tl.where(end == 0, start, last * TILE.k)
        high = tl.where(end == 0, tl.minimum(first * TILE.k, stop), stop)
        if low < high:
            k = low // TILE.k * TILE.k
            ks = k + tl.arange(0, TILE.k)
            counts = (ks >= low) & (ks < high)
            product = add_partial_step(product, a, b, tile, k, counts, TILE, ARITHMETIC)
    return product


@triton.jit
def _add_step(product, a, b, tile, k, TILE: ProductTile, ARITHMETIC: Arithmetic):
    """A step that is too short for `tl.dot` is a few outer products, straight from L1."""
    if TILE.k < 16:
        for each in tl.static_range(TILE.k):
            column = a.load(a, tile[0], tile[1], k + each, TILE.m, 1, ARITHMETIC)
            row = b.load(b, tile[0], k + each, tile[2], 1, TILE.n, ARITHMETIC)
            product += column.to(product.dtype) * row.to(product.dtype)
        return product
    else:
        a_block, b_block = _blocks(a, b, tile, k, TILE, ARITHMETIC)
        return multiply_add(a_block, b_block, product, ARITHMETIC)


@triton.jit
def add_partial_step(product, a, b, tile, k, counts, TILE: ProductTile, ARITHMETIC: Arithmetic):
    """`counts` has a flag for each position from `k` on. The others add nothing, even if NaN."""
    a_block, b_block = _blocks(a, b, tile, k, TILE, ARITHMETIC)
    a_block = tl.where(counts[None, :], a_block, tl.zeros_like(a_block))
    b_block = tl.where(counts[:, None], b_block, tl.zeros_like(b_block))
    return multiply_add(a_block, b_block, product, ARITHMETIC)


@triton.jit
def _blocks(a, b, tile, k, TILE: ProductTile, ARITHMETIC: Arithmetic):
    batch, row, column = tile
    a_block = a.load(a, batch, row, k, TILE.m, TILE.k, ARITHMETIC)
    return a_block, b.load(b, batch, k, column, TILE.k, TILE.n, ARITHMETIC)
