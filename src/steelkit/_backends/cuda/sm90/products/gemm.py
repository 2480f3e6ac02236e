"""outputs = epilogue(a @ b, *operands) for halves, float8 or a packed `a`, by any Schedule.

Two consumer warpgroups cooperate on a large tile, and each takes half of its rows. They take small
tiles in turn (ping-pong), so that one's epilogue overlaps the other's mainloop. The epilogue's
operands are requested before the mainloop, and arrive during it.

Bound by the tensor cores, or with small tiles by the 64 bytes that an SM can load in each cycle.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.portable.matrices import corner
from steelkit._backends.cuda.portable.operands import load
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.schedule import count_tiles, has_pieces
from steelkit._backends.cuda.portable.products.tiles import ProductTile, Sizes, store_carry
from steelkit._backends.cuda.sm90 import pipelines, stores
from steelkit._backends.cuda.sm90.barriers import assembly, keep, make_barriers
from steelkit._backends.cuda.sm90.hints import recomputed
from steelkit._backends.cuda.sm90.layouts import Corner, accumulator_layout, accumulator_positions
from steelkit._backends.cuda.sm90.products import clusters
from steelkit._backends.cuda.sm90.products.producer import produce
from steelkit._backends.cuda.sm90.tile_scheduler import make_work_queue, read_work
from steelkit._backends.cuda.sm90.traits import PRODUCER_REGISTERS, WARPGROUP_WARPS, GemmTraits

_FIRST, _OTHER = gl.constexpr(0), gl.constexpr(1)
_FEW_REGISTERS = PRODUCER_REGISTERS
_ADDING_STORES = gl.constexpr(ptx.ADDING_STORES)


class _Shared(NamedTuple):
    """What the producer and the consumers share."""

    pipeline: Any  # with buffers for `b`, for each consumer's rows of `a`, and for any factors
    queue: Any  # of work tiles: the steps, row, column and batch indices, and a piece's stop
    turns: Any  # a barrier for each consumer, for ping-pong
    landed: Any  # likewise: an operand of its epilogue has arrived by TMA
    sizes: Any
    tiles: Any
    width: Any  # of a tile


@gluon.jit
def sm90_gemm(
    a,
    b,
    outputs,
    operands,
    sizes,
    schedule,
    width,
    loader,
    EPILOGUE: gl.constexpr,
    FOLD: gl.constexpr,
    TILE: ProductTile,
    TRAITS: GemmTraits,
):
    """A tile has `width` columns, of the `TILE.n` that it has room for.

    The outputs are all descriptors, or all Strided. What such a width or a segment cuts is in
    `window`s. With a FOLD, they take the carries of the tiles.
    """
    AXIS: gl.constexpr = schedule.axis
    FIELDS: gl.constexpr = 3 + len(sizes.batch) + has_pieces(AXIS)
    tiles = schedule.tiles
    if has_pieces(AXIS):
        follow_earlier_kernels()
        rows, columns = TILE.m * TRAITS.cluster_m, width * TRAITS.cluster_n
        tiles = count_tiles(schedule, sizes, rows, columns) * TRAITS.cluster_size
    buffers = (pipelines.allocate_wide_blocks(b, TRAITS.stages, TILE.n, TRAITS.b_transposed),)
    for _ in gl.static_range(TRAITS.consumers_per_tile):
        buffers = buffers + (pipelines.allocate_blocks(a, TRAITS.stages),)
    for factor in gl.static_range(len(TRAITS.factor_words)):
        buffers = buffers + (pipelines.allocate_words(TRAITS.stages, TRAITS.factor_words[factor]),)
    READING_WARPS: gl.constexpr = WARPGROUP_WARPS * TRAITS.consumers_per_tile * TRAITS.cluster_size
    shared = _Shared(
        pipelines.make_pipeline(buffers, READING_WARPS),
        make_work_queue(FIELDS, WARPGROUP_WARPS * TRAITS.consumers),
        make_barriers(TRAITS.consumers, WARPGROUP_WARPS),
        make_barriers(TRAITS.consumers, 1),
        sizes,
        tiles,
        width,
    )
    first = _exits(outputs, TRAITS)
    if TRAITS.consumers == 1:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (shared, loader, operands, first, EPILOGUE, FOLD, AXIS, TILE, TRAITS, _FIRST),
                ),
                (produce, (shared, a, b, schedule, loader, TILE, TRAITS)),
                (clusters.sync, (TRAITS.cluster_size,)),  # the rest of the producer's warpgroup
                (clusters.sync, (TRAITS.cluster_size,)),
            ],
            worker_num_warps=[1, 1, 2],
            worker_num_regs=[_FEW_REGISTERS, _FEW_REGISTERS, _FEW_REGISTERS],
        )
    else:
        other = _exits(outputs, TRAITS)
        gl.warp_specialize(
            [
                (
                    _consume,
                    (shared, loader, operands, first, EPILOGUE, FOLD, AXIS, TILE, TRAITS, _FIRST),
                ),
                (
                    _consume,
                    (shared, loader, operands, other, EPILOGUE, FOLD, AXIS, TILE, TRAITS, _OTHER),
                ),
                (produce, (shared, a, b, schedule, loader, TILE, TRAITS)),
                (clusters.sync, (TRAITS.cluster_size,)),
                (clusters.sync, (TRAITS.cluster_size,)),
            ],
            worker_num_warps=[4, 1, 1, 2],
            worker_num_regs=[TRAITS.registers, _FEW_REGISTERS, _FEW_REGISTERS, _FEW_REGISTERS],
        )
    pipelines.keep_pipeline(shared.pipeline)
    pipelines.keep_pipeline(shared.queue)
    keep(shared.turns)
    keep(shared.landed)


@gluon.jit
def _exits(outputs, TRAITS: GemmTraits):
    """The outputs, and the staging blocks that a consumer uses for them all."""
    return outputs, stores.make_exit(outputs[0], TRAITS.staged) if TRAITS.staged > 0 else outputs[0]


@gluon.jit
def _consume(
    shared,
    loader,
    operands,
    exits,
    EPILOGUE: gl.constexpr,
    FOLD: gl.constexpr,
    AXIS: gl.constexpr,
    TILE: ProductTile,
    TRAITS: GemmTraits,
    CONSUMER: gl.constexpr,
):
    ROWS: gl.constexpr = TILE.m // TRAITS.consumers_per_tile
    TURNS: gl.constexpr = TRAITS.consumers // TRAITS.consumers_per_tile
    RANK: gl.constexpr = len(shared.sizes.batch)
    landed = shared.landed.memory.index(CONSUMER)
    outputs, first = exits
    iteration = 0
    step = 0
    clusters.sync(TRAITS.cluster_size)
    follow_earlier_kernels()
    for _ in range(gl.program_id(0), shared.tiles, gl.num_programs(0)):
        fields = read_work(shared.queue, iteration)
        steps = fields[0]
        if iteration % TURNS == CONSUMER % TURNS:
            place = [field.to(shared.tiles.dtype) for field in fields[1:]]
            top = place[0] + CONSUMER % TRAITS.consumers_per_tile * ROWS
            tile, phase = Corner(place[2 : 2 + RANK], top, place[1]), iteration // TURNS & 1
            sizes = shared.sizes
            if not TRAITS.requests_late:
                groups = accumulator_positions(tile, sizes, ROWS, TILE.n)
                requests = [_request(operand, tile, groups, first, landed) for operand in operands]

            sums = gl.zeros((ROWS, TILE.n), gl.float32, accumulator_layout(TILE.n))
            job = (tile, step, steps, phase)
            sums = loader.mainloop(loader, sums, shared, job, TILE, TRAITS, CONSUMER)
            sums = gl.convert_layout(sums, accumulator_layout(TILE.n), assert_trivial=True)
            if TRAITS.requests_late:  # the positions too, or they would spill
                column = recomputed(tile.column // TILE.n) * TILE.n
                groups = accumulator_positions(Corner(tile.batch, top, column), sizes, ROWS, TILE.n)
                requests = [_request(operand, tile, groups, first, landed) for operand in operands]
            values = [_receive(request, sums, landed, phase) for request in requests]

            if AXIS == "m":
                outer, row = stores.window(tile.row, place[2 + RANK], ROWS)
                tile = Corner(outer, row, tile.column)
            elif AXIS == "n":
                sizes = Sizes(sizes.batch, sizes.m, place[2 + RANK], sizes.splits, sizes.swizzle)
            if FOLD is not None:
                rest, number = sizes.n - tile.column, tile.column // TILE.n
                store_carry(sums, values, outputs, groups, rest, number, EPILOGUE, FOLD)
            else:
                # Each result is computed just before its store, so only one takes registers. The
                # last is the cheapest in training, and its copy overlaps the others' arithmetic.
                for each in gl.static_range(len(outputs) - 1, -1, -1):
                    result = gl.broadcast(EPILOGUE(sums, *values)[each], sums)[0]
                    _store(result, outputs[each], first, tile, sizes, shared.width, AXIS, TRAITS)
        step += steps
        iteration += 1
    stores.finish_stores()


@gluon.jit
def _store(result, out, first, tile, sizes, width, AXIS: gl.constexpr, TRAITS: GemmTraits):
    if TRAITS.staged == 0:
        stores.store_from_registers(result, out, tile, sizes)
    else:
        out = stores.share_exit(first, out)
        if TRAITS.accumulates:
            assembly(_ADDING_STORES, ())
        if TRAITS.width_step > 0 or AXIS == "n":
            stop = gl.minimum(tile.column + width, sizes.n)
            stores.store_tile(result, out, tile, stop, TRAITS.is_swapped)
        else:
            stores.store_tile(result, out, tile, None, TRAITS.is_swapped)


@gluon.jit
def _request(operand, tile, groups, out, landed):
    """One operand may be a descriptor. TMA puts it where the result will later be staged."""
    if isinstance(operand, hopper.tma.tensor_descriptor):
        stores.finish_stores()
        block = out.staging.index(0)
        mbarrier.expect(landed, operand.block_type.nbytes)
        place = corner(operand, tile.batch, tile.row, tile.column)
        pipelines.tma_load(operand, place, landed, block)
        return block
    else:
        return load(operand, groups)


@gluon.jit
def _receive(request, like, landed, phase):
    if isinstance(request, gl.shared_memory_descriptor):
        mbarrier.wait(landed, phase)
        return pipelines.as_matrix(request).load(like.type.layout)
    else:
        return request
