"""The tile scheduler and the producer of attention's backward pass, much as in `producers`.

The tile scheduler loads a tile's own rows, and the producer loads the swept blocks. The one that
loads queries also puts their Statistics in the last three buffers of `d_out`'s pipeline. Heads that
add to the same rows get consecutive work tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.kv_layout import (
    in_memory,
    keys_in_memory,
    rows_of_pack,
)
from steelkit._backends.cuda.portable.attention.score_gradients import (
    GradientTile,
    Statistics,
    load_statistics,
)
from steelkit._backends.cuda.sm90.attention.blocks import copy_block, places_of_keys, places_of_rows
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    CONSUMERS,
    find_tile,
    first_tile,
    next_block,
    read_tile,
    work_fields,
)
from steelkit._backends.cuda.sm90.attention.softmax import any_in_warp
from steelkit._backends.cuda.sm90.barriers import meet, wait
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import (
    acquire,
    acquire_for_loads,
    slot_of,
)
from steelkit._backends.cuda.sm90.tile_scheduler import next_tile, post_work

# A row_max up to this is folded into the origin, which rounds it by 2^-15: too little for a half to
# show. Only larger ones need a shift, which does not fit in the registers beside the origin.
LARGEST_FOLDED = gl.constexpr(2.0**9)

_STATISTICS = gl.constexpr(len(Statistics._fields))


@gluon.jit
def schedule_tiles(work, own, statistics, block_mask, schedule, TILE: GradientTile):
    layout, sharing = work.layout, work.sharing
    number, tiles = first_tile(work, schedule)
    iteration = 0
    while number < tiles:
        batch, pack, row_tile = find_tile(work, schedule, number, TILE.rows, not TILE.mirrored)
        for member in range(sharing.summed):
            head = pack * sharing.summed + member
            post_work(
                work.queue, iteration, work_fields(work, block_mask, batch, head, row_tile, TILE)
            )
            for consumer in gl.static_range(CONSUMERS):
                row = row_tile * TILE.rows + consumer * CONSUMER_ROWS
                lines = ()
                if not TILE.mirrored:
                    rows = rows_of_pack(layout, batch, head, row + _lanes(CONSUMER_ROWS))
                    lines = _lines(work, statistics, in_memory(layout, rows))
                places = [places_of_rows(x, layout, batch, head // sharing.own, row) for x in own]
                _fill(work.q, iteration * CONSUMERS + consumer, own, places, lines)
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
            first_key = block * TILE.keys
            lines = ()
            if TILE.mirrored:
                queries = keys_in_memory(work.layout, *tile.head, first_key + _lanes(TILE.keys))
                lines = _lines(work, statistics, queries)
            places = [
                places_of_keys(x, work.layout, *tile.head, first_key, TILE.keys, False)
                for x in swept
            ]
            _fill(work.k, step, swept[:1], places[:1], ())
            _fill(work.v, step, swept[1:], places[1:], lines)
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
def _lanes(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, one_to_a_thread(1))


@gluon.jit
def _lines(work, statistics, queries):
    """The Statistics of some queries. TMA cannot load them, since they may have any alignment."""
    return load_statistics(statistics, queries, work.unit, LARGEST_FOLDED)


@gluon.jit
def _fill(pipeline, step, descriptors, places, lines):
    if len(lines) > 0:
        slot = acquire(pipeline, step)
        for line in gl.static_range(len(lines)):
            pipeline.buffers[len(descriptors) + line].index(slot).store(lines[line])
        meet()
    slot, full = acquire_for_loads(pipeline, step, descriptors)
    for block in gl.static_range(len(descriptors)):
        copy_block(descriptors[block], places[block], full, pipeline.buffers[block].index(slot))
