"""Factors that change with each step, such as block scales, pass through the pipeline too.

A consumer could load them only a step ahead, which is less than memory's latency. The producer
copies them word by word, so they may have any strides. They take a pipeline's last two buffers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.sm90.barriers import expect_copies
from steelkit._backends.cuda.sm90.layouts import one_to_a_thread
from steelkit._backends.cuda.sm90.pipelines import slot_of
from steelkit._backends.cuda.versions import async_copy

_async_copy = async_copy()


@gluon.jit
def places(COUNT: gl.constexpr):
    """Those of a buffer, as the producer holds them."""
    return gl.arange(0, COUNT, one_to_a_thread(1))


@gluon.jit
def fetch(pipeline, slot, pointers):
    """Call this before the producer's own arrival, which could otherwise end the phase."""
    for number in gl.static_range(2):
        block = pipeline.buffers[len(pipeline.buffers) - 2 + number].index(slot)
        _async_copy(block, pointers[number].to(gl.pointer_type(gl.int32)))
    expect_copies(pipeline.full, slot)


@gluon.jit
def words_of(pipeline, step, NUMBER: gl.constexpr, FIRST: gl.constexpr, COUNT: gl.constexpr):
    """Some words of one factor, in shared memory."""
    buffer = pipeline.buffers[len(pipeline.buffers) - 2 + NUMBER]
    return buffer.index(slot_of(pipeline, step)).slice(FIRST, COUNT)
