"""The GEMM's feeder: it posts a ticket for each tile, and then loads the tile's blocks.

It takes all the steps of the depth, or follows a list of live blocks or a SegmentList. Only the
feeder works out where a tile lies: its divisions take half as long as a step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.operands import Positions, locate
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.packed import WORD_BITS
from steelkit._backends.cuda.portable.products.segments import place_piece, read_entry
from steelkit._backends.cuda.portable.products.tiles import ProductTile, place_tile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.layouts import Corner
from steelkit._backends.cuda.sm90.products import pairs, widths
from steelkit._backends.cuda.sm90.products.unpacking import first_depth
from steelkit._backends.cuda.sm90.tile_scheduler import post_work
from steelkit._backends.cuda.sm90.traits import GemmTraits


@gluon.jit
def feed(work, a, b, dense_steps, live, segment_list, TILE: ProductTile, TRAITS: GemmTraits):
    STEPS: gl.constexpr = TRAITS.block_size // TILE.k  # for each block
    lap = 0
    step = 0
    pairs.meet(TRAITS.down * TRAITS.across)
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile, row_stop = _place(number, work.sizes, segment_list, TILE, TRAITS)
        of_blocks = (tile.row // TRAITS.block_size, tile.column // TRAITS.block_size)
        in_lists = (Positions(tile.batch + of_blocks, True),)
        if len(live) > 0:
            follow_earlier_kernels()
            steps = gl.load(locate(live[0].counts, in_lists)) * STEPS
        elif TRAITS.segmented_axis == "k":
            follow_earlier_kernels()
            _, start, stop = read_entry(segment_list[0], tile.batch[0], work.tiles)
            steps = gl.cdiv(stop - start, TILE.k).to(gl.int32)
        else:
            steps = dense_steps.to(gl.int32)
        post_work(work.tickets, lap, (steps, tile.row, tile.column) + tile.batch + row_stop)
        follow_earlier_kernels()  # only now, or the divisions would be put off until after it
        block = _block_number(live, in_lists, 0, True)
        for done in range(steps):
            depth = block * TRAITS.block_size + done % STEPS * TILE.k
            block = _block_number(live, in_lists, (done + 1) // STEPS, done + 1 < steps)
            source = tile
            if TRAITS.segmented_axis == "k":
                outer, depth = window(start + depth, stop, TILE.k)
                source = Corner(outer, tile.row, tile.column)
            elif TILE.bits:
                depth += first_depth(tile, steps, TILE)
            _load_step(work.ring, step, a, b, source, depth, TILE, TRAITS)
            step += 1
        lap += 1
    pairs.part_ways(TRAITS.down * TRAITS.across, work.ring, step)


@gluon.jit
def _place(number, sizes, segment_list, TILE: ProductTile, TRAITS: GemmTraits):
    """A tile, and a tuple that holds the stop of its segment of rows, if it has one."""
    ROWS: gl.constexpr = TILE.m * TRAITS.down
    COLUMNS: gl.constexpr = TILE.n * TRAITS.across
    of_pair = number // (TRAITS.down * TRAITS.across)
    if TRAITS.segmented_axis == "m":
        batch, row, column, stop = place_piece(of_pair, segment_list[0], sizes, COLUMNS)
        row_stop = (stop,)
    else:
        batch, row, column, _ = place_tile(of_pair, sizes, ROWS, COLUMNS, TILE.bands_columns)
        row_stop = ()
    row, column = row + number % TRAITS.down * TILE.m, column + number % TRAITS.across * TILE.n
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
def _load_step(ring, step, a, b, tile, depth, TILE: ProductTile, TRAITS: GemmTraits):
    column = depth // WORD_BITS * TILE.bits if TILE.bits else depth
    slot, full = pipelines.acquire_for_loads(ring, step, (a,) * TRAITS.layers + b)
    for layer in gl.static_range(TRAITS.layers):
        top = tile.row + layer * (TILE.m // TRAITS.layers)
        place = pipelines.place_of(a, tile.batch, top, column, TILE.a_transposed)
        pairs.load_for(TRAITS.across, step, a, place, full, ring.buffers[1 + layer].index(slot))
    whole = ring.buffers[0].index(slot)
    for part in gl.static_range(len(b)):
        left = tile.column + widths.part_start(TILE.n, part)
        place = pipelines.place_of(b[part], tile.batch, depth, left, TILE.b_transposed)
        block = pipelines.columns_of(
            whole, widths.part_start(TILE.n, part), b[part], TILE.b_transposed
        )
        pairs.load_for(TRAITS.down, step, b[part], place, full, block)
