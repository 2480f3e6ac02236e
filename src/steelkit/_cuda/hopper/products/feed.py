"""The GEMM's feeder: it posts a ticket for each tile, and then loads the tile's blocks.

It takes all the steps of the depth, or follows a list of live blocks or a SegmentList. Only the
feeder works out where a tile lies: its divisions take half as long as a step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._cuda.hopper import rings
from steelkit._cuda.hopper.crews import GemmCrew
from steelkit._cuda.hopper.layouts import Corner
from steelkit._cuda.hopper.products import pairs, widths
from steelkit._cuda.hopper.products.unpacking import first_depth
from steelkit._cuda.hopper.tickets import post_ticket
from steelkit._cuda.kernels.operands import Positions, locate
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.products.packed import WORD_BITS
from steelkit._cuda.kernels.products.segments import place_piece, read_entry
from steelkit._cuda.kernels.products.tiles import ProductTile, place_tile


@gluon.jit
def feed(work, a, b, dense_steps, live, segment_list, TILE: ProductTile, CREW: GemmCrew):
    STEPS: gl.constexpr = CREW.block_size // TILE.k  # for each block
    lap = 0
    step = 0
    pairs.meet(CREW.down * CREW.across)
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile, row_stop = _place(number, work.sizes, segment_list, TILE, CREW)
        of_blocks = (tile.row // CREW.block_size, tile.column // CREW.block_size)
        in_lists = (Positions(tile.batch + of_blocks, True),)
        if len(live) > 0:
            follow_earlier_kernels()
            steps = gl.load(locate(live[0].counts, in_lists)) * STEPS
        elif CREW.segmented_axis == "k":
            follow_earlier_kernels()
            _, start, stop = read_entry(segment_list[0], tile.batch[0], work.tiles)
            steps = gl.cdiv(stop - start, TILE.k).to(gl.int32)
        else:
            steps = dense_steps.to(gl.int32)
        post_ticket(work.tickets, lap, (steps, tile.row, tile.column) + tile.batch + row_stop)
        follow_earlier_kernels()  # only now, or the divisions would be put off until after it
        block = _block_number(live, in_lists, 0, True)
        for done in range(steps):
            depth = block * CREW.block_size + done % STEPS * TILE.k
            block = _block_number(live, in_lists, (done + 1) // STEPS, done + 1 < steps)
            source = tile
            if CREW.segmented_axis == "k":
                outer, depth = window(start + depth, stop, TILE.k)
                source = Corner(outer, tile.row, tile.column)
            elif TILE.bits:
                depth += first_depth(tile, steps, TILE)
            _load_step(work.ring, step, a, b, source, depth, TILE, CREW)
            step += 1
        lap += 1
    pairs.part_ways(CREW.down * CREW.across, work.ring, step)


@gluon.jit
def _place(number, sizes, segment_list, TILE: ProductTile, CREW: GemmCrew):
    """A tile, and a tuple that holds the stop of its segment of rows, if it has one."""
    ROWS: gl.constexpr = TILE.m * CREW.down
    COLUMNS: gl.constexpr = TILE.n * CREW.across
    of_pair = number // (CREW.down * CREW.across)
    if CREW.segmented_axis == "m":
        batch, row, column, stop = place_piece(of_pair, segment_list[0], sizes, COLUMNS)
        row_stop = (stop,)
    else:
        batch, row, column, _ = place_tile(of_pair, sizes, ROWS, COLUMNS, TILE.bands_columns)
        row_stop = ()
    row, column = row + number % CREW.down * TILE.m, column + number % CREW.across * TILE.n
    return Corner(batch, row, column), row_stop


@gluon.jit
def window(first, stop, LINES: gl.constexpr):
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
def _load_step(ring, step, a, b, tile, depth, TILE: ProductTile, CREW: GemmCrew):
    column = depth // WORD_BITS * TILE.bits if TILE.bits else depth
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
