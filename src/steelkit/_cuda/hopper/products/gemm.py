"""out = epilogue(a @ b, *operands) for halves, dense or over the blocks that `live_blocks` lists.

Two teams share a large tile, in two *layers* of rows. They take small tiles in turn, so that one's
epilogue is hidden behind the other's products. The operands of the epilogue are asked for before
the products, and so arrive behind them. Only the feeder works out where a tile lies: its divisions
take half as long as a step.

The feeder can also follow a Schedule of segments, and `a` can be words that the teams unpack.

Bound by the tensor cores, or with small tiles by the 64 bytes a processor can take in each cycle.
"""

from typing import Any, NamedTuple

from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from steelkit._cuda.hopper import rings
from steelkit._cuda.hopper.barriers import arrive, keep, make_barriers, wait
from steelkit._cuda.hopper.products import pairs, widths
from steelkit._cuda.hopper.products.unpacking import add_unpacked, first_depth
from steelkit._cuda.hopper.stores import (
    TEAM_WARPS,
    Corner,
    accumulator_layout,
    finish_stores,
    make_exit,
    store_from_registers,
    store_tile,
)
from steelkit._cuda.hopper.tickets import make_tickets, post_ticket, read_ticket
from steelkit._cuda.kernels.matrices import corner
from steelkit._cuda.kernels.operands import Positions, below, load, locate
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.products.segments import count_pieces, place_piece, read_entry
from steelkit._cuda.kernels.products.tiles import ProductTile, place_tile


class Crew(NamedTuple):
    down: int  # programs, one above the other: a pair shares its blocks of `b`
    across: int  # or side by side, and shares those of `a`
    teams: int
    layers: int
    stages: int
    staged: int  # slices of the result that each team can have on their way out
    slice_columns: int
    out_transposed: bool
    block: int  # the depth that an entry of a list stands for
    registers: int  # of a thread of the second team
    segments: str  # their axis, "m" or "k"; or empty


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
    schedule,
    factors,
    EPILOGUE: gl.constexpr,
    TILE: ProductTile,
    CREW: Crew,
):
    """`b` has a descriptor for each part. `live`, `schedule` and `factors` hold one item or none.

    With Factors, `out` is Strided. With a Schedule, the arrays that segments cut are `_window`s.
    """
    PROGRAMS: gl.constexpr = CREW.down * CREW.across
    if CREW.segments == "m":
        follow_earlier_kernels()
        tiles = count_pieces(schedule[0], sizes, TILE.n * CREW.across) * CREW.across
    buffers = (
        rings.allocate_wide_blocks(b[0], CREW.stages, next_power_of_2(TILE.n), TILE.b_transposed),
    )
    for _ in gl.static_range(CREW.layers):
        buffers = buffers + (rings.allocate_blocks(a, CREW.stages),)
    work = _Work(
        rings.make_ring(buffers, TEAM_WARPS * CREW.layers * PROGRAMS),
        make_tickets(3 + len(sizes.batch) + (CREW.segments == "m"), TEAM_WARPS * CREW.teams),
        make_barriers(CREW.teams, TEAM_WARPS),
        make_barriers(CREW.teams, 1),
        sizes,
        tiles,
    )
    widths.narrow_products(TILE.n)
    first = _exit(out, CREW)
    if CREW.teams == 1:
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (work, factors, operands, first, EPILOGUE, TILE, CREW, gl.constexpr(0)),
                ),
                (_feed, (work, a, b, steps, live, schedule, TILE, CREW)),
                (pairs.meet, (PROGRAMS,)),  # the rest of the feeder's group of four warps
                (pairs.meet, (PROGRAMS,)),
            ],
            worker_num_warps=[1, 1, 2],
            worker_num_regs=[40, 40, 40],
        )
    else:
        second = _exit(out, CREW)
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (work, factors, operands, first, EPILOGUE, TILE, CREW, gl.constexpr(0)),
                ),
                (
                    _multiply,
                    (work, factors, operands, second, EPILOGUE, TILE, CREW, gl.constexpr(1)),
                ),
                (_feed, (work, a, b, steps, live, schedule, TILE, CREW)),
                (pairs.meet, (PROGRAMS,)),
                (pairs.meet, (PROGRAMS,)),
            ],
            worker_num_warps=[4, 1, 1, 2],
            worker_num_regs=[CREW.registers, 40, 40, 40],
        )
    rings.keep_ring(work.ring)
    rings.keep_ring(work.tickets)
    keep(work.turns)
    keep(work.landed)


@gluon.jit
def _exit(out, CREW: Crew):
    if CREW.staged > 0:
        return make_exit(out, CREW.staged, CREW.slice_columns, CREW.out_transposed)
    else:
        return out


@gluon.jit
def _feed(work, a, b, dense_steps, live, schedule, TILE: ProductTile, CREW: Crew):
    STEPS: gl.constexpr = CREW.block // TILE.k  # for each block
    lap = 0
    step = 0
    pairs.meet(CREW.down * CREW.across)
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile, last_row = _place(number, work.sizes, schedule, TILE, CREW)
        in_lists = (
            Positions(tile.batch + (tile.row // CREW.block, tile.column // CREW.block), True),
        )
        if len(live) > 0:
            follow_earlier_kernels()
            steps = gl.load(locate(live[0].counts, in_lists)) * STEPS
        elif CREW.segments == "k":
            follow_earlier_kernels()
            _, start, stop = read_entry(schedule[0], tile.batch[0], work.tiles)
            steps = gl.cdiv(stop - start, TILE.k).to(gl.int32)
        else:
            steps = dense_steps.to(gl.int32)
        post_ticket(work.tickets, lap, (steps, tile.row, tile.column) + tile.batch + last_row)
        follow_earlier_kernels()  # only now, or the divisions would be put off until after it
        block = _block_number(live, in_lists, 0, True)
        for done in range(steps):
            depth = block * CREW.block + done % STEPS * TILE.k
            block = _block_number(live, in_lists, (done + 1) // STEPS, done + 1 < steps)
            source = tile
            if CREW.segments == "k":
                outer, depth = _window(start + depth, stop, TILE.k)
                source = Corner(outer, tile.row, tile.column)
            elif TILE.bits:
                depth += first_depth(tile, steps, TILE)
            _load_step(work.ring, step, a, b, source, depth, TILE, CREW)
            step += 1
        lap += 1
    pairs.part_ways(CREW.down * CREW.across, work.ring, step)


@gluon.jit
def _place(number, sizes, schedule, TILE: ProductTile, CREW: Crew):
    """A tile, and a tuple that holds the stop of its segment of rows, if it has one."""
    ROWS: gl.constexpr = TILE.m * CREW.down
    COLUMNS: gl.constexpr = TILE.n * CREW.across
    of_pair = number // (CREW.down * CREW.across)
    if CREW.segments == "m":
        batch, row, column, stop = place_piece(of_pair, schedule[0], sizes, COLUMNS)
        last_row = (stop,)
    else:
        batch, row, column, _ = place_tile(of_pair, sizes, ROWS, COLUMNS, TILE.bands_columns)
        last_row = ()
    row, column = row + number % CREW.down * TILE.m, column + number % CREW.across * TILE.n
    return Corner(batch, row, column), last_row


@gluon.jit
def _window(first, stop, LINES: gl.constexpr):
    """The window and the line at which a block starts, if lines from `stop` on are left out.

    Window w is the LINES lines before line w, so TMA's own check of its edge cuts the block short.
    """
    end = gl.minimum(first + LINES, stop)
    return (end,), gl.minimum(first + LINES - end, LINES)


@gluon.jit
def _block_number(live, in_lists, entry, exists):
    if len(live) > 0:
        return gl.load(locate(live[0].blocks, in_lists) + entry, exists, other=0)
    else:
        return entry


@gluon.jit
def _load_step(ring, step, a, b, tile, depth, TILE: ProductTile, CREW: Crew):
    column = depth // 32 * TILE.bits if TILE.bits else depth
    slot, full = rings.claim_for_loads(ring, step, (a,) * CREW.layers + b)
    for layer in gl.static_range(CREW.layers):
        top = tile.row + layer * (TILE.m // CREW.layers)
        place = rings.place_of(a, tile.batch, top, column, TILE.a_transposed)
        pairs.load_for(CREW.across, step, a, place, full, ring.buffers[1 + layer].index(slot))
    whole = ring.buffers[0].index(slot)
    for part in gl.static_range(len(b)):
        left = tile.column + widths.part_start(TILE.n, part)
        place = rings.place_of(b[part], tile.batch, depth, left, TILE.b_transposed)
        block = rings.columns_of(whole, widths.part_start(TILE.n, part), b[part], TILE.b_transposed)
        pairs.load_for(CREW.down, step, b[part], place, full, block)


@gluon.jit
def _multiply(
    work,
    factors,
    operands,
    out,
    EPILOGUE: gl.constexpr,
    TILE: ProductTile,
    CREW: Crew,
    TEAM: gl.constexpr,
):
    ROWS: gl.constexpr = TILE.m // CREW.layers
    TURNS: gl.constexpr = CREW.teams // CREW.layers
    RANK: gl.constexpr = len(work.sizes.batch)
    landed = work.landed.memory.index(TEAM)
    lap = 0
    step = 0
    pairs.meet(CREW.down * CREW.across)
    follow_earlier_kernels()
    for _ in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        ticket = read_ticket(work.tickets, lap)
        steps = ticket[0]
        if lap % TURNS == TEAM % TURNS:
            place = [field.to(work.tiles.dtype) for field in ticket[1:]]
            tile = Corner(place[2 : 2 + RANK], place[0] + TEAM % CREW.layers * ROWS, place[1])
            phase = lap // TURNS & 1
            requests = ()
            for part in gl.static_range(widths.count_parts(TILE.n)):
                groups = _positions(tile, work.sizes, ROWS, TILE.n, part)
                requests = requests + ([_request(x, tile, groups, out, landed) for x in operands],)

            products = _products(work, factors, tile, step, steps, phase, TILE, CREW, TEAM)

            if CREW.segments == "m":
                outer, row = _window(tile.row, place[2 + RANK], ROWS)
                tile = Corner(outer, row, tile.column)
            for part in gl.static_range(len(products)):
                values = [_receive(x, products[part], landed, phase) for x in requests[part]]
                result = gl.broadcast(EPILOGUE(products[part], *values)[0], products[part])[0]
                if CREW.staged > 0:
                    store_tile(
                        result, out, tile, widths.part_start(TILE.n, part), CREW.out_transposed
                    )
                else:
                    store_from_registers(result, out, tile, work.sizes)
        step += steps
        lap += 1
    finish_stores()


@gluon.jit
def _products(
    work, factors, tile, first, steps, phase, TILE: ProductTile, CREW: Crew, TEAM: gl.constexpr
):
    """The parts of the team's layer."""
    PROGRAMS: gl.constexpr = CREW.down * CREW.across
    COLUMNS: gl.constexpr = next_power_of_2(TILE.n)
    sums = gl.zeros((TILE.m // CREW.layers, COLUMNS), gl.float32, accumulator_layout(COLUMNS))
    if TILE.bits:
        sums = add_unpacked(
            sums, work.ring, first, steps, factors[0], tile, work.sizes.m, TEAM, TILE, PROGRAMS
        )
    else:
        if CREW.teams > CREW.layers:
            wait(work.turns, TEAM, phase ^ (1 - TEAM))
        for step in range(first, first + steps):
            rings.wait_for(work.ring, step)
            a_block = rings.block_of(work.ring, step, 1 + TEAM % CREW.layers, TILE.a_transposed)
            b_block = rings.block_of(work.ring, step, 0, TILE.b_transposed)
            pending = hopper.warpgroup_mma(a_block, b_block, sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(1, (pending,))
            rings.release(work.ring, step - 1, step > first, PROGRAMS)
        if CREW.teams > CREW.layers:
            arrive(work.turns, 1 - TEAM)
        sums = hopper.warpgroup_mma_wait(0, (sums,))
        rings.release(work.ring, first + steps - 1, steps > 0, PROGRAMS)
    return widths.parts_of(sums, TILE.n)


@gluon.jit
def _positions(tile, sizes, ROWS: gl.constexpr, WIDTH: gl.constexpr, PART: gl.constexpr):
    COLUMNS: gl.constexpr = widths.part_width(WIDTH, PART)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(COLUMNS)))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator_layout(COLUMNS)))[None, :]
    return (
        Positions(tile.batch, True),
        below(tile.row + rows, sizes.m),
        below(tile.column + widths.part_start(WIDTH, PART) + columns, sizes.n),
    )


@gluon.jit
def _request(operand, tile, groups, out, landed):
    """One operand may be a descriptor. It lands where the result will be staged."""
    if isinstance(operand, hopper.tma.tensor_descriptor):
        finish_stores()
        block = out.staging.index(0)
        mbarrier.expect(landed, operand.block_type.nbytes)
        rings.tma_load(operand, corner(operand, tile.batch, tile.row, tile.column), landed, block)
        return block
    else:
        return load(operand, groups)


@gluon.jit
def _receive(request, like, landed, phase):
    if isinstance(request, gl.shared_memory_descriptor):
        mbarrier.wait(landed, phase)
        return rings.as_matrix(request).load(like.type.layout)
    else:
        return request
