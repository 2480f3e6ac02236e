"""out = epilogue(a @ b, *operands) for halves, dense or over the blocks that `live_blocks` lists.

Two teams share a large tile, in two *layers* of rows. They take small tiles in turn, so that one's
epilogue is hidden behind the other's products. The operands of the epilogue are asked for before
the products, and so arrive behind them. The product may be over segments, and `a` may be words that
the teams unpack.

Bound by the tensor cores, or with small tiles by the 64 bytes a processor can take in each cycle.
"""

from typing import Any, NamedTuple

from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._backends.cuda.portable.matrices import corner
from steelkit._backends.cuda.portable.operands import load
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.segments import count_pieces
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.barriers import arrive, keep, make_barriers, wait
from steelkit._backends.cuda.sm90.layouts import Corner, accumulator_layout, accumulator_positions
from steelkit._backends.cuda.sm90.products import pairs, widths
from steelkit._backends.cuda.sm90.products.feed import feed, window
from steelkit._backends.cuda.sm90.products.unpacking import add_unpacked
from steelkit._backends.cuda.sm90.stores import (
    finish_stores,
    make_exit,
    store_from_registers,
    store_tile,
)
from steelkit._backends.cuda.sm90.tile_scheduler import make_work_queue, read_work
from steelkit._backends.cuda.sm90.traits import PRODUCER_REGISTERS, WARPGROUP_WARPS, GemmTraits


class _Work(NamedTuple):
    """What the feeder and the teams share."""

    ring: Any  # with a buffer for `b`, and then one for each layer of `a`
    tickets: Any
    turns: Any  # a barrier for each team
    landed: Any  # likewise: an operand of its epilogue has arrived
    sizes: Any
    tiles: Any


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
    segment_list,
    factors,
    EPILOGUE: gl.constexpr,
    TILE: ProductTile,
    TRAITS: GemmTraits,
):
    """`live`, `segment_list` and `factors` hold one item or none, and `b` one for each part.

    With Factors, `out` is Strided. With a SegmentList, the arrays that it cuts are in `window`s.
    """
    PROGRAMS: gl.constexpr = TRAITS.down * TRAITS.across
    if TRAITS.segmented_axis == "m":
        follow_earlier_kernels()
        tiles = count_pieces(segment_list[0], sizes, TILE.n * TRAITS.across) * TRAITS.across
    buffers = (
        pipelines.allocate_wide_blocks(
            b[0], TRAITS.stages, next_power_of_2(TILE.n), TILE.b_transposed
        ),
    )
    for _ in gl.static_range(TRAITS.layers):
        buffers = buffers + (pipelines.allocate_blocks(a, TRAITS.stages),)
    work = _Work(
        pipelines.make_pipeline(buffers, WARPGROUP_WARPS * TRAITS.layers * PROGRAMS),
        make_work_queue(
            3 + len(sizes.batch) + (TRAITS.segmented_axis == "m"), WARPGROUP_WARPS * TRAITS.teams
        ),
        make_barriers(TRAITS.teams, WARPGROUP_WARPS),
        make_barriers(TRAITS.teams, 1),
        sizes,
        tiles,
    )
    widths.narrow_products(TILE.n)
    first = _exit(out, TRAITS)
    if TRAITS.teams == 1:
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (work, factors, operands, first, EPILOGUE, TILE, TRAITS, gl.constexpr(0)),
                ),
                (feed, (work, a, b, steps, live, segment_list, TILE, TRAITS)),
                (pairs.meet, (PROGRAMS,)),  # the rest of the feeder's group of four warps
                (pairs.meet, (PROGRAMS,)),
            ],
            worker_num_warps=[1, 1, 2],
            worker_num_regs=[PRODUCER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        second = _exit(out, TRAITS)
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (work, factors, operands, first, EPILOGUE, TILE, TRAITS, gl.constexpr(0)),
                ),
                (
                    _multiply,
                    (work, factors, operands, second, EPILOGUE, TILE, TRAITS, gl.constexpr(1)),
                ),
                (feed, (work, a, b, steps, live, segment_list, TILE, TRAITS)),
                (pairs.meet, (PROGRAMS,)),
                (pairs.meet, (PROGRAMS,)),
            ],
            worker_num_warps=[4, 1, 1, 2],
            worker_num_regs=[
                TRAITS.registers,
                PRODUCER_REGISTERS,
                PRODUCER_REGISTERS,
                PRODUCER_REGISTERS,
            ],
        )
    pipelines.keep_pipeline(work.ring)
    pipelines.keep_pipeline(work.tickets)
    keep(work.turns)
    keep(work.landed)


@gluon.jit
def _exit(out, TRAITS: GemmTraits):
    if TRAITS.staged > 0:
        return make_exit(out, TRAITS.staged, TRAITS.slice_width, TRAITS.is_swapped)
    else:
        return out


@gluon.jit
def _multiply(
    work,
    factors,
    operands,
    out,
    EPILOGUE: gl.constexpr,
    TILE: ProductTile,
    TRAITS: GemmTraits,
    TEAM: gl.constexpr,
):
    ROWS: gl.constexpr = TILE.m // TRAITS.layers
    TURNS: gl.constexpr = TRAITS.teams // TRAITS.layers
    RANK: gl.constexpr = len(work.sizes.batch)
    landed = work.landed.memory.index(TEAM)
    lap = 0
    step = 0
    pairs.meet(TRAITS.down * TRAITS.across)
    follow_earlier_kernels()
    for _ in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        ticket = read_work(work.tickets, lap)
        steps = ticket[0]
        if lap % TURNS == TEAM % TURNS:
            place = [field.to(work.tiles.dtype) for field in ticket[1:]]
            tile = Corner(place[2 : 2 + RANK], place[0] + TEAM % TRAITS.layers * ROWS, place[1])
            phase = lap // TURNS & 1
            requests = ()
            for part in gl.static_range(widths.count_parts(TILE.n)):
                left = Corner(tile.batch, tile.row, tile.column + widths.part_start(TILE.n, part))
                groups = accumulator_positions(
                    left, work.sizes, ROWS, widths.part_width(TILE.n, part)
                )
                requests = requests + ([_request(x, tile, groups, out, landed) for x in operands],)

            products = _products(work, factors, tile, step, steps, phase, TILE, TRAITS, TEAM)

            if TRAITS.segmented_axis == "m":
                outer, row = window(tile.row, place[2 + RANK], ROWS)
                tile = Corner(outer, row, tile.column)
            for part in gl.static_range(len(products)):
                values = [_receive(x, products[part], landed, phase) for x in requests[part]]
                result = gl.broadcast(EPILOGUE(products[part], *values)[0], products[part])[0]
                if TRAITS.staged > 0:
                    store_tile(
                        result, out, tile, widths.part_start(TILE.n, part), TRAITS.is_swapped
                    )
                else:
                    store_from_registers(result, out, tile, work.sizes)
        step += steps
        lap += 1
    finish_stores()


@gluon.jit
def _products(
    work,
    factors,
    tile,
    first,
    steps,
    phase,
    TILE: ProductTile,
    TRAITS: GemmTraits,
    TEAM: gl.constexpr,
):
    """The parts of the team's layer."""
    PROGRAMS: gl.constexpr = TRAITS.down * TRAITS.across
    COLUMNS: gl.constexpr = next_power_of_2(TILE.n)
    sums = gl.zeros((TILE.m // TRAITS.layers, COLUMNS), gl.float32, accumulator_layout(COLUMNS))
    if TILE.bits:
        sums = add_unpacked(
            sums, work.ring, first, steps, factors[0], tile, work.sizes.m, TEAM, TILE, PROGRAMS
        )
    else:
        if TRAITS.teams > TRAITS.layers:
            wait(work.turns, TEAM, phase ^ (1 - TEAM))
        for step in range(first, first + steps):
            pipelines.wait_for(work.ring, step)
            a_block = pipelines.block_of(
                work.ring, step, 1 + TEAM % TRAITS.layers, TILE.a_transposed
            )
            b_block = pipelines.block_of(work.ring, step, 0, TILE.b_transposed)
            pending = hopper.warpgroup_mma(a_block, b_block, sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(1, (pending,))
            pipelines.release(work.ring, step - 1, step > first, PROGRAMS)
        if TRAITS.teams > TRAITS.layers:
            arrive(work.turns, 1 - TEAM)
        sums = hopper.warpgroup_mma_wait(0, (sums,))
        pipelines.release(work.ring, first + steps - 1, steps > 0, PROGRAMS)
    return widths.parts_of(sums, TILE.n)


@gluon.jit
def _request(operand, tile, groups, out, landed):
    """One operand may be a descriptor. It lands where the result will be staged."""
    if isinstance(operand, hopper.tma.tensor_descriptor):
        finish_stores()
        block = out.staging.index(0)
        mbarrier.expect(landed, operand.block_type.nbytes)
        pipelines.tma_load(
            operand, corner(operand, tile.batch, tile.row, tile.column), landed, block
        )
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
