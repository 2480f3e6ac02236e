"""How a program picks its next tile, and tells its teams of it in a *ticket* of a few ints.

Tiles of equal work are dealt out in turn. Unequal ones are drawn from a counter, so that programs
end together. Which program takes a tile does not affect its bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.sm90.barriers import arrive
from steelkit._backends.cuda.sm90.pipelines import (
    acquire,
    allocate_words,
    make_pipeline,
    release,
    set_word,
    wait_for,
    word_of,
)

_STAGES = gl.constexpr(4)


@gluon.jit
def make_work_queue(FIELDS: gl.constexpr, READING_WARPS: gl.constexpr):
    fields = ()
    for _ in gl.static_range(FIELDS):
        fields = fields + (allocate_words(_STAGES),)
    return make_pipeline(fields, READING_WARPS)


@gluon.jit
def next_tile(number, counter):
    """`counter` is one pointer to a zero, or none. A program's first tile has its own number."""
    if len(counter) > 0:
        return gl.num_programs(0) + gl.atomic_add(counter[0], 1, sem="relaxed").to(number.dtype)
    else:
        return gl.num_programs(0) + number


@gluon.jit
def post_work(tickets, lap, fields):
    slot = acquire(tickets, lap)
    for number in gl.static_range(len(fields)):
        set_word(tickets, lap, number, fields[number])
    arrive(tickets.full, slot)


@gluon.jit
def read_work(tickets, lap):
    wait_for(tickets, lap)
    fields = ()
    for number in gl.static_range(len(tickets.buffers)):
        fields = fields + (word_of(tickets, lap, number),)
    release(tickets, lap)
    return fields
