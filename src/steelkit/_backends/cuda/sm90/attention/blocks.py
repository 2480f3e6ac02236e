"""Where TMA finds a block of a sequence's rows or keys.

A block may reach into the next sequence. What is loaded from there is masked, as any hidden key is.
Stores must stop short, so the descriptors of a listed result have `window`s. A block of paged keys
is copied in *slices*, each of which lies within one page.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.kv_layout import (
    keys_in_memory,
    kv_head_of,
    sequence_of,
)
from steelkit._backends.cuda.sm90.layouts import Corner
from steelkit._backends.cuda.sm90.pipelines import place_of, tma_load
from steelkit._backends.cuda.sm90.stores import window
from steelkit._backends.cuda.sm90.traits import SLAB_COLUMNS


@gluon.jit
def corner_of_result(layout, batch, head, first_row, ROWS: gl.constexpr):
    if layout.table is None:
        return Corner((batch, head), first_row, 0)
    else:
        sequence = sequence_of(layout, batch)
        first = sequence.first_query
        end, row = window(first + first_row, first + sequence.rows, ROWS)
        return Corner((batch, head) + end, row, 0)


@gluon.jit
def places_of_rows(descriptor, layout, batch, head, first_row):
    """For `copy_block`."""
    row = sequence_of(layout, batch).first_query + first_row
    return (place_of(descriptor, (batch, head), row, 0, False),)


@gluon.jit
def places_of_keys(
    descriptor, layout, batch, pack, first_key, KEYS: gl.constexpr, TRANSPOSED: gl.constexpr
):
    """For `copy_block`: one for each slice. If TRANSPOSED, the descriptor's columns are keys."""
    head = kv_head_of(layout, pack)
    if layout.pages is None:
        row = sequence_of(layout, batch).first_key + first_key
        return (place_of(descriptor, (batch, head), row, 0, TRANSPOSED),)
    else:
        HEIGHT: gl.constexpr = descriptor.block_shape[2]
        places = ()
        for first in gl.static_range(0, KEYS, HEIGHT):
            indices, inside = keys_in_memory(layout, batch, head, first_key + first)
            row = gl.where(inside, indices[2], layout.page_size)  # which reads as zeros
            places += (place_of(descriptor, indices[:2], row, 0, False),)
        return places


@gluon.jit
def copy_block(descriptor, places, barrier, block):
    """A slice is one slab wide, since the block keeps each slab's columns together."""
    if len(places) == 1:
        tma_load(descriptor, places[0], barrier, block)
    else:
        HEIGHT: gl.constexpr = descriptor.block_shape[2]
        COLUMNS: gl.constexpr = block.shape[3]
        for number in gl.static_range(len(places)):
            for column in gl.static_range(0, COLUMNS, SLAB_COLUMNS):
                part = block.slice(number * HEIGHT, HEIGHT, 2).slice(column, SLAB_COLUMNS, 3)
                tma_load(descriptor, places[number][:3] + (gl.to_tensor(column),), barrier, part)
