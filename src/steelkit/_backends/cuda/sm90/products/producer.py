"""The GEMM's producer warp: it posts each work tile to the consumers, and then loads its blocks.

It alone follows the Schedule. Placing a tile takes divisions that last half as long as a step of
the mainloop, so the consumers are spared them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.operands import Positions, locate
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.schedule import place_tile
from steelkit._backends.cuda.portable.products.segments import read_entry
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.barriers import expect
from steelkit._backends.cuda.sm90.layouts import Corner
from steelkit._backends.cuda.sm90.products import clusters, factors
from steelkit._backends.cuda.sm90.stores import window
from steelkit._backends.cuda.sm90.tile_scheduler import post_work
from steelkit._backends.cuda.sm90.traits import GemmTraits


@gluon.jit
def produce(shared, a, b, schedule, loader, TILE: ProductTile, TRAITS: GemmTraits):
    BLOCK_SIZE: gl.constexpr = TILE.k if schedule.live is None else schedule.live.block_size
    STEPS: gl.constexpr = BLOCK_SIZE // TILE.k  # for each block
    iteration = 0
    step = 0
    clusters.sync(TRAITS.cluster_size)
    for number in range(gl.program_id(0), shared.tiles, gl.num_programs(0)):
        tile, stops = _place(number, shared, schedule, TILE, TRAITS)
        in_lists = (
            Positions(tile.batch + (tile.row // BLOCK_SIZE, tile.column // BLOCK_SIZE), True),
        )
        if schedule.live is not None:
            follow_earlier_kernels()
            steps = gl.load(locate(schedule.live.counts, in_lists)) * STEPS
        elif schedule.axis == "k":
            follow_earlier_kernels()
            _, start, stop = read_entry(schedule.segments, tile.batch[0], shared.tiles)
            steps = gl.cdiv(stop - start, TILE.k).to(gl.int32)
        else:
            steps = schedule.steps.to(gl.int32)
        post_work(shared.queue, iteration, (steps, tile.row, tile.column) + tile.batch + stops)
        follow_earlier_kernels()  # only now, so that the divisions overlap the kernel before
        block = _block_number(schedule, in_lists, 0, True)
        for done in range(steps):
            k = block * BLOCK_SIZE + done % STEPS * TILE.k
            block = _block_number(schedule, in_lists, (done + 1) // STEPS, done + 1 < steps)
            source = tile
            if schedule.axis == "k":
                outer, k = window(start + k, stop, TILE.k)
                source = Corner(outer, tile.row, tile.column)
            elif TRAITS.splits_k:
                k += first_k(tile, steps, TILE)
            _load_step(shared, step, a, b, loader, source, k, TILE, TRAITS)
            step += 1
        iteration += 1
    clusters.producer_tail(TRAITS.cluster_size, shared.pipeline, step)


@gluon.jit
def first_k(tile, steps, TILE: ProductTile):
    """With split-K, the last batch axis counts the splits."""
    return tile.batch[len(tile.batch) - 1] * steps * TILE.k


@gluon.jit
def _place(number, shared, schedule, TILE: ProductTile, TRAITS: GemmTraits):
    """The Schedule places the whole cluster's tile, of which this program takes its part."""
    ROWS: gl.constexpr = TILE.m * TRAITS.cluster_m
    sizes, columns = shared.sizes, shared.width * TRAITS.cluster_n
    of_cluster = number // TRAITS.cluster_size
    batch, row, column, split, stops = place_tile(schedule, of_cluster, sizes, ROWS, columns, TILE)
    if len(batch) < len(sizes.batch):  # a piece of a segment gives only its member
        batch = batch + (split,)
    row += number % TRAITS.cluster_m * TILE.m
    return Corner(batch, row, column + number % TRAITS.cluster_n * shared.width), stops


@gluon.jit
def _block_number(schedule, in_lists, entry, exists):
    if schedule.live is None:
        return entry
    else:
        return gl.load(locate(schedule.live.blocks, in_lists) + entry, exists, other=0)


@gluon.jit
def _load_step(shared, step, a, b, loader, tile, k, TILE: ProductTile, TRAITS: GemmTraits):
    B_COLUMNS: gl.constexpr = b.block_shape[len(b.block_shape) - 1 - TRAITS.b_transposed]
    A_BYTES: gl.constexpr = TRAITS.consumers_per_tile * a.block_type.nbytes
    pipeline = shared.pipeline
    slot = pipelines.acquire(pipeline, step)
    if len(TRAITS.factor_words) > 0:
        factors.fetch(pipeline, slot, loader.locate_factors(loader, tile, k, shared.sizes, TILE))
    expect(pipeline.full, slot, A_BYTES + shared.width * (b.block_type.nbytes // B_COLUMNS))
    full = pipeline.full.memory.index(slot)
    for consumer in gl.static_range(TRAITS.consumers_per_tile):
        top = tile.row + consumer * (TILE.m // TRAITS.consumers_per_tile)
        row, column = loader.corner(loader, top, k)
        place = pipelines.place_of(a, tile.batch, row, column, TRAITS.a_transposed)
        block = pipeline.buffers[1 + consumer].index(slot)
        clusters.multicast(TRAITS.cluster_n, step, a, place, full, block)
    whole = pipeline.buffers[0].index(slot)
    for left in gl.static_range(0, TILE.n, B_COLUMNS):
        place = pipelines.place_of(b, tile.batch, k, tile.column + left, TRAITS.b_transposed)
        block = pipelines.columns_of(whole, left, b, TRAITS.b_transposed)
        is_wanted = True if left == 0 else left < shared.width
        clusters.multicast(TRAITS.cluster_m, step, b, place, full, block, is_wanted)
