"""The tile scheduler and the producer of attention's backward pass, much as in `producers`.

The tile scheduler loads a tile's own rows, and the producer loads the swept blocks. The one that
loads queries also puts their Statistics in the last three buffers of `d_out`'s pipeline. Heads that
add to the same rows get consecutive work tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.kv_layout import locate_keys, sequence_of
from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    Statistics,
    load_statistics,
)
from steelkit._backends.cuda.portable.matrices import swizzled
from steelkit._backends.cuda.portable.operands import Positions, digits
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    CONSUMERS,
    next_block,
    read_tile,
    sequence_of_tile,
    work_fields,
)
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp
from steelkit._backends.cuda.sm90.barriers import assembly, wait
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import (
    acquire,
    acquire_for_loads,
    place_of,
    slot_of,
    tma_load,
)
from steelkit._backends.cuda.sm90.tile_scheduler import next_tile, post_work

# A row_max up to this is folded into the origin, which rounds it by 2^-15: too little for a half to
# show. Only larger ones need a shift, which does not fit in the registers beside the origin.
LARGEST_FOLDED = gl.constexpr(2.0**9)

_STATISTICS = gl.constexpr(len(Statistics._fields))
_WARP_MEETS = gl.constexpr("bar.warp.sync -1;")


@gluon.jit
def schedule_tiles(work, own, statistics, block_mask, schedule, TILE: GradientTile):
    layout, sharing = work.layout, work.sharing
    row_tiles = gl.cdiv(layout.max_rows, TILE.rows)
    number = gl.program_id(0).to(row_tiles.dtype)
    iteration = 0
    while number < schedule.tiles:
        pack, row_tile = swizzled(number, schedule.packs, row_tiles, schedule.packs_in_l2)
        if not TILE.mirrored:  # if causal, the last rows take longest
            row_tile = row_tiles - 1 - row_tile
        for member in range(sharing.summed):
            batch, head = digits(pack * sharing.summed + member, (layout.packs,))
            post_work(
                work.queue, iteration, work_fields(work, block_mask, batch, head, row_tile, TILE)
            )
            for consumer in gl.static_range(CONSUMERS):
                row = row_tile * TILE.rows + consumer * CONSUMER_ROWS
                lines = ()
                if not TILE.mirrored:
                    queries = sequence_of(layout, batch).rows
                    lines = _lines(work, statistics, (batch, head), row, queries, CONSUMER_ROWS)
                _fill(
                    work.q,
                    iteration * CONSUMERS + consumer,
                    own,
                    (batch, head // sharing.own),
                    row,
                    lines,
                )
            wait(work.requests, 0, iteration & 1)
            iteration += 1
        number = next_tile(number, schedule.counter)
    post_work(work.queue, iteration, (0,))


@gluon.jit
def produce(work, swept, statistics, block_mask, TILE: GradientTile):
    iteration = 0
    step = 0
    tile = read_tile(work, iteration, 0)
    while tile.steps > 0:
        block = tile.last + 1
        for done in range(tile.steps):
            block = next_block(work, block_mask, tile, block, done, step, TILE)
            head, row = locate_keys(work.layout, *tile.head, block * TILE.keys)
            lines = ()
            if TILE.mirrored:
                queries = sequence_of_tile(work, tile).keys
                lines = _lines(work, statistics, tile.head, block * TILE.keys, queries, TILE.keys)
            _fill(work.k, step, swept[:1], head, row, ())
            _fill(work.v, step, swept[1:], head, row, lines)
            step += 1
        iteration += 1
        tile = read_tile(work, iteration, 0)


@gluon.jit
def allocate_statistics(COUNT: gl.constexpr, QUERIES: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = ()
    for _ in gl.static_range(_STATISTICS):
        buffers = buffers + (gl.allocate_shared_memory(gl.float32, [COUNT, QUERIES], LAYOUT),)
    return buffers


@gluon.jit
def statistics_of(pipeline, step, LAYOUT: gl.constexpr, AXIS: gl.constexpr):
    """Along one axis of a block of scores. Those that are not used are not loaded."""
    LINE: gl.constexpr = gl.SliceLayout(1 - AXIS, LAYOUT)
    buffers = pipeline.buffers[len(pipeline.buffers) - _STATISTICS :]
    lines = [buffer.index(slot_of(pipeline, step)).load(LINE) for buffer in buffers]
    return Statistics(*[gl.expand_dims(line, 1 - AXIS) for line in lines])


@gluon.jit
def has_shifts(pipeline, step):
    """Whether any of a block's 64 queries has a shift."""
    IN_EACH_WARP: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    shifts = pipeline.buffers[len(pipeline.buffers) - _STATISTICS].index(slot_of(pipeline, step))
    return any_in_warp((shifts.load(IN_EACH_WARP) != 0).to(gl.int32))


@gluon.jit
def _lines(work, statistics, head, first, queries, COUNT: gl.constexpr):
    """The Statistics of some queries. TMA cannot load them, since they may have any alignment."""
    query = first + gl.arange(0, COUNT, one_to_a_thread(1))
    return load_statistics(
        statistics, Positions(head + (query,), query < queries), work.unit, LARGEST_FOLDED
    )


@gluon.jit
def _fill(pipeline, step, descriptors, head, row, lines):
    if len(lines) > 0:
        slot = acquire(pipeline, step)
        for line in gl.static_range(len(lines)):
            pipeline.buffers[len(descriptors) + line].index(slot).store(lines[line])
        assembly(_WARP_MEETS, ())  # one thread arrives for all
    slot, full = acquire_for_loads(pipeline, step, descriptors)
    for block in gl.static_range(len(descriptors)):
        place = place_of(descriptors[block], head, row, 0, False)
        tma_load(descriptors[block], place, full, pipeline.buffers[block].index(slot))
