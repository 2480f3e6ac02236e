"""out = epilogue(a @ b, *operands) for halves, dense or over the blocks that `live_blocks` lists.

One team of eight warps multiplies large tiles. Small ones need four, and a second team then takes
every other tile, so that one's epilogue is hidden behind the other's products.
The operands of the epilogue are asked for before the products, and so arrive behind them.

Gluon's shapes are powers of two, so a tile of another width is made of *parts* side by side, each
with its own descriptor of `b` and its own accumulator.

Bound by the tensor cores, or with small tiles by the bandwidth of L2.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._cuda.hopper.rings import (
    as_matrix,
    block_of,
    fill,
    make_barriers,
    make_ring,
    place_of,
    release,
    tma_load,
    wait_for,
)
from steelkit._cuda.hopper.stores import accumulator_layout, finish_stores, make_exit, store_tile
from steelkit._cuda.kernels.matrices import corner
from steelkit._cuda.kernels.operands import Positions, below, load, locate
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.products import ProductTile, place_tile


class Crew(NamedTuple):
    teams: int
    stages: int
    staged: int  # slices of the result that each team can have on their way out
    block: int  # the depth that an entry of a list stands for


class _Work(NamedTuple):
    """What the feeder and the teams share."""

    ring: Any
    signals: Any  # a barrier for each team's turn, then one for the operand that lands for it
    sizes: Any
    tiles: Any
    steps: Any  # of a dense tile
    live: Any  # one LiveBlocks, or none


class _Tile(NamedTuple):
    batch: Any
    row: Any
    column: Any
    in_lists: Any


@gluon.jit
def hopper_gemm(
    a,
    b,
    out,
    operands,
    sizes,
    tiles,
    steps,
    live,
    EPILOGUE: gl.constexpr,
    TILE: ProductTile,
    CREW: Crew,
):
    ring = make_ring((a,) + b, CREW.stages, 1)
    work = _Work(ring, make_barriers(2 * CREW.teams, 1), sizes, tiles, steps, live)
    first = make_exit(out, CREW.staged)
    if CREW.teams == 1:
        gl.warp_specialize(
            [
                (_multiply, (work, operands, first, EPILOGUE, TILE, CREW, gl.constexpr(0))),
                (_feed, (work, a, b, TILE, CREW)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        second = make_exit(out, CREW.staged)
        gl.warp_specialize(
            [
                (_multiply, (work, operands, first, EPILOGUE, TILE, CREW, gl.constexpr(0))),
                (_multiply, (work, operands, second, EPILOGUE, TILE, CREW, gl.constexpr(1))),
                (_feed, (work, a, b, TILE, CREW)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


@gluon.jit
def _feed(work, a, b, TILE: ProductTile, CREW: Crew):
    STEPS: gl.constexpr = CREW.block // TILE.k  # for each block
    step = 0
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile = _place(work, number, TILE, CREW)
        follow_earlier_kernels()
        block = _block_number(work, tile, 0, True)
        steps = _count_steps(work, tile, STEPS)
        for done in range(steps):
            depth = block * CREW.block + done % STEPS * TILE.k
            block = _block_number(work, tile, (done + 1) // STEPS, done + 1 < steps)
            places = (place_of(a, tile.batch, tile.row, depth, TILE.a_transposed),)
            for part in gl.static_range(len(b)):
                left = tile.column + _start(TILE.n, part)
                places = places + (place_of(b[part], tile.batch, depth, left, TILE.b_transposed),)
            fill(work.ring, step, (a,) + b, places)
            step += 1


@gluon.jit
def _place(work, number, TILE: ProductTile, CREW: Crew):
    batch, row, column, _ = place_tile(number, work.sizes, TILE)
    in_lists = Positions(batch + (row // CREW.block, column // CREW.block), True)
    return _Tile(batch, row, column, (in_lists,))


@gluon.jit
def _count_steps(work, tile, STEPS: gl.constexpr):
    if len(work.live) > 0:
        return gl.load(locate(work.live[0].counts, tile.in_lists)) * STEPS
    else:
        return work.steps.to(gl.int32)


@gluon.jit
def _block_number(work, tile, entry, exists):
    if len(work.live) > 0:
        return gl.load(locate(work.live[0].blocks, tile.in_lists) + entry, exists, other=0)
    else:
        return entry


@gluon.jit
def _multiply(
    work, operands, out, EPILOGUE: gl.constexpr, TILE: ProductTile, CREW: Crew, TEAM: gl.constexpr
):
    PARTS: gl.constexpr = len(work.ring.buffers) - 1
    lap = 0
    step = 0
    follow_earlier_kernels()
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile = _place(work, number, TILE, CREW)
        steps = _count_steps(work, tile, CREW.block // TILE.k)
        if lap % CREW.teams == TEAM:
            phase = lap // CREW.teams & 1
            landed = work.signals.index(CREW.teams + TEAM)
            zeros = ()
            requests = ()
            for part in gl.static_range(PARTS):
                zeros = zeros + (_zeros(TILE.m, _width(TILE.n, part)),)
                groups = _positions(tile, zeros[part], _start(TILE.n, part), work.sizes)
                requests = requests + ([_request(x, tile, groups, out, landed) for x in operands],)

            products = _products(work, zeros, step, steps, phase, TILE, CREW, TEAM)

            for part in gl.static_range(PARTS):
                values = [_receive(x, zeros[part], landed, phase) for x in requests[part]]
                result = gl.broadcast(EPILOGUE(products[part], *values)[0], zeros[part])[0]
                store_tile(result, out, tile.batch, tile.row, tile.column, _start(TILE.n, part))
        step += steps
        lap += 1
    finish_stores()


@gluon.jit
def _products(work, zeros, first, steps, phase, TILE: ProductTile, CREW: Crew, TEAM: gl.constexpr):
    PARTS: gl.constexpr = len(zeros)
    sums = zeros
    if CREW.teams == 2:
        mbarrier.wait(work.signals.index(TEAM), phase ^ (1 - TEAM))
    for step in range(first, first + steps):
        wait_for(work.ring, step)
        a_block = block_of(work.ring, step, 0, TILE.a_transposed)
        pending = ()
        for part in gl.static_range(PARTS):
            b_block = block_of(work.ring, step, 1 + part, TILE.b_transposed)
            pending = pending + (hopper.warpgroup_mma(a_block, b_block, sums[part], is_async=True),)
        sums = _wait_for_products(PARTS, pending)
        release(work.ring, step - 1, step > first)
    if CREW.teams == 2:
        mbarrier.arrive(work.signals.index(1 - TEAM))
    sums = _wait_for_products(0, sums)
    release(work.ring, first + steps - 1, steps > 0)
    return sums


@gluon.jit
def _wait_for_products(LEFT_RUNNING: gl.constexpr, pending):
    sums = hopper.warpgroup_mma_wait(LEFT_RUNNING, pending)
    return sums if len(pending) > 1 else (sums,)


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.zeros((ROWS, COLUMNS), gl.float32, accumulator_layout(gl.num_warps(), COLUMNS))


@gluon.jit
def _positions(tile, like, FIRST: gl.constexpr, sizes):
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return (
        Positions(tile.batch, True),
        below(tile.row + rows, sizes.m),
        below(tile.column + FIRST + columns, sizes.n),
    )


@gluon.jit
def _request(operand, tile, groups, out, landed):
    """One operand may be a descriptor. It lands where the result will be staged."""
    if isinstance(operand, hopper.tma.tensor_descriptor):
        finish_stores()
        block = out.staging.index(0)
        mbarrier.expect(landed, operand.block_type.nbytes)
        tma_load(operand, corner(operand, tile.batch, tile.row, tile.column), landed, block)
        return block
    else:
        return load(operand, groups)


@gluon.jit
def _receive(request, like, landed, phase):
    if isinstance(request, gl.shared_memory_descriptor):
        mbarrier.wait(landed, phase)
        return as_matrix(request).load(like.type.layout)
    else:
        return request


@gluon.constexpr_function
def part_widths(width):
    """The powers of two that add up to it, widest first."""
    return [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]


@gluon.constexpr_function
def _width(width, part):
    return part_widths(width)[part]


@gluon.constexpr_function
def _start(width, part):
    return sum(part_widths(width)[:part])
