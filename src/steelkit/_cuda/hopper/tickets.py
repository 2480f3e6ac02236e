"""How a feeder picks its next tile, and tells its teams of it in a *ticket* of a few ints.

Tiles of equal work are dealt out in turn. Unequal ones are drawn from a counter, so that programs
end together. Which program takes a tile does not affect its bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._cuda.hopper.barriers import arrive
from steelkit._cuda.hopper.rings import claim, make_ring, release, slot_of, wait_for

_STAGES = gl.constexpr(4)


@gluon.jit
def make_tickets(FIELDS: gl.constexpr, READING_WARPS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    fields = ()
    for _ in gl.static_range(FIELDS):
        fields = fields + (gl.allocate_shared_memory(gl.int32, [_STAGES, 1], LAYOUT),)
    return make_ring(fields, READING_WARPS)


@gluon.jit
def next_tile(number, counter):
    """`counter` is one pointer to a zero, or none. A program's first tile has its own number."""
    if len(counter) > 0:
        return gl.num_programs(0) + gl.atomic_add(counter[0], 1, sem="relaxed").to(number.dtype)
    else:
        return gl.num_programs(0) + number


@gluon.jit
def post_ticket(tickets, lap, fields):
    slot = claim(tickets, lap)
    for number in gl.static_range(len(fields)):
        value = gl.full([1], gl.cast(fields[number], gl.int32), gl.int32, _everywhere(1))
        tickets.buffers[number].index(slot).store(value)
    arrive(tickets.full, slot)


@gluon.jit
def read_ticket(tickets, lap):
    wait_for(tickets, lap)
    slot = slot_of(tickets, lap)
    fields = [gl.max(x.index(slot).load(_everywhere(gl.num_warps())), 0) for x in tickets.buffers]
    release(tickets, lap)
    return fields


@gluon.constexpr_function
def _everywhere(warps):
    """The layout of one element that every thread holds."""
    return gl.BlockedLayout([1], [32], [warps], [0])
