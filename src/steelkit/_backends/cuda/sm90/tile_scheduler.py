"""How a program picks its next work tile, and passes it to its consumers as a few ints in a queue.

Tiles of equal work are dealt out in turn. Unequal ones are taken from an atomic counter, so that
all programs end together. A tile's bits do not depend on which program takes it.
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
def make_work_queue(FIELDS: gl.constexpr, READING_WARPS: gl.constexpr, WRITERS: gl.constexpr = 1):
    fields = ()
    for _ in gl.static_range(FIELDS):
        fields = fields + (allocate_words(_STAGES),)
    return make_pipeline(fields, READING_WARPS, WRITERS)


@gluon.jit
def next_tile(number, counter):
    """`counter` may hold a pointer to an int that starts at 0. Program p begins with tile p."""
    if len(counter) > 0:
        return gl.num_programs(0) + gl.atomic_add(counter[0], 1, sem="relaxed").to(number.dtype)
    else:
        return gl.num_programs(0) + number


@gluon.jit
def post_work(queue, iteration, fields):
    slot = acquire(queue, iteration)
    for number in gl.static_range(len(fields)):
        set_word(queue, iteration, number, fields[number])
    arrive(queue.full, slot)


@gluon.jit
def read_work(queue, iteration):
    wait_for(queue, iteration)
    fields = ()
    for number in gl.static_range(len(queue.buffers)):
        fields = fields + (word_of(queue, iteration, number),)
    release(queue, iteration)
    return fields
