"""The KV layout: the only place that knows a sequence's lengths, and where its rows are in memory.

A *sequence* is one member of the batch. Every attention kernel, portable or sm90, counts its
queries and keys from 0, and asks this module for the rest. In a dense batch all sequences are
alike. Otherwise they are *listed* in the sequence table, which `sequences` has checked and written.

With few queries, the heads that read one KV head are packed into the rows of one matrix, query by
query, so that a block of keys is loaded once for all of them (packed GQA). A *pack* is such a
matrix. Otherwise each head is a pack of its own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import load_block
from steelkit._backends.cuda.portable.operands import Positions, along, clamp, offset

# The rows of the sequence table, which has a column for each sequence. The first ones make a
# Sequence. FIRST_TILE and FIRST_STEP are running sums, with the total in one more column.
SEQUENCE_FIELDS = tl.constexpr(8)
FIRST_TILE, FIRST_STEP, STEPS, IS_BAD, HAS_BAD_PAGE, FIELDS = map(tl.constexpr, range(8, 14))


class SequenceTable(NamedTuple):
    base: Any
    count: Any


class Pages(NamedTuple):
    entries: Any
    strides: Any  # by sequence, and by its pages
    count: Any


class KVLayout(NamedTuple):
    packs: Any  # for each sequence
    packs_per_kv_head: Any
    packed_heads: Any
    max_rows: Any  # queries times packed_heads
    max_keys: Any
    head_dim: Any
    value_dim: Any
    diagonals: Any  # this and the next are those of a dense batch
    first_positions: Any
    table: Any  # or None
    pages: Any  # likewise
    page_size: Any  # a constant, so it is not in `pages`: see "Lost constants" in versions.py


class Sequence(NamedTuple):
    rows: Any
    keys: Any
    diagonals: Any  # the least and the greatest `key - query` that is seen
    # What i and j count from. For j it is 0, but Triton must not know: it would take a multiple of
    # 16 plus a range for non-negative, and get `(j - 16) // 4` wrong.
    first_positions: Any
    first_query: Any  # in a ragged array
    first_key: Any


@triton.jit
def sequence_of(layout, batch):
    if layout.table is None:
        rows, keys = layout.max_rows, layout.max_keys
        return Sequence(rows, keys, layout.diagonals, layout.first_positions, rows * 0, rows * 0)
    else:
        own = ()
        for field in tl.static_range(SEQUENCE_FIELDS):
            own = own + (read_field(layout, field, batch).to(layout.max_rows.dtype),)
        return Sequence(own[0], own[1], own[2:4], own[4:6], own[6], own[7])  # type: ignore[misc]


@triton.jit
def field_row(table, FIELD: tl.constexpr):
    return table.base + FIELD * (table.count + 1).to(tl.int64)


@triton.jit
def read_field(layout, FIELD: tl.constexpr, batch):
    return tl.load(field_row(layout.table, FIELD) + batch)


@triton.jit
def sequence_at(layout, FIELD: tl.constexpr, position, lanes):
    """The sequence in which a running sum passes `position`.

    `lanes` is a range. Each round of the search tries that many sequences.
    """
    span = layout.table.count
    first = span * 0
    while span > 1:
        step = (span + (lanes.shape[0] - 1)) // lanes.shape[0]
        sums = tl.load(field_row(layout.table, FIELD) + first + lanes * step, lanes * step < span)
        skipped = tl.max(tl.where((lanes * step < span) & (sums <= position), lanes, 0), 0) * step
        first += skipped
        span = tl.minimum(step, span - skipped)
    return first


@triton.jit
def among_all_tiles(layout, batch, row_tile):
    """Arrays with an element for each row tile have those of all listed sequences on one axis."""
    if layout.table is None:
        return row_tile
    else:
        return row_tile + read_field(layout, FIRST_TILE, batch).to(layout.packs.dtype)


@triton.jit
def rows_of_pack(layout, batch, pack, row):
    """The batch, head and query of some rows."""
    head = pack * layout.packed_heads + row % layout.packed_heads
    inside = row < sequence_of(layout, batch).rows
    return Positions((batch, head, row // layout.packed_heads), inside)


@triton.jit
def in_memory(layout, rows):
    """Where q, the results or the statistics have these rows."""
    batch, head, query = rows.indices
    return Positions((batch, head, query + sequence_of(layout, batch).first_query), rows.inside)


@triton.jit
def keys_in_memory(layout, batch, head, key):
    """Where a KV head has these keys. A bad entry of the page table is clamped."""
    sequence = sequence_of(layout, batch)
    if layout.pages is None:
        return Positions((batch, head, key + sequence.first_key), key < sequence.keys)
    else:
        inside = key < sequence.keys
        number = (key.to(tl.uint32) // tl.cast(layout.page_size, tl.uint32)).to(key.dtype)
        entries, strides, count = layout.pages
        page = tl.load(entries + offset((batch, number), strides), inside, other=0).to(key.dtype)
        page = clamp(page, 0, count - 1)
        return Positions((page, head, key - number * layout.page_size), inside)


@triton.jit
def kv_head_of(layout, pack):
    return pack // layout.packs_per_kv_head


@triton.jit
def locate_keys(layout, batch, pack, first_key, KEYS: tl.constexpr):
    """A block of a pack's keys, for `load_rows`."""
    if layout.table is None:
        return (batch, kv_head_of(layout, pack)), first_key
    else:
        return keys_in_memory(layout, batch, kv_head_of(layout, pack), along(first_key, KEYS, 0))


@triton.jit
def locate_rows(layout, batch, head, first_row, ROWS: tl.constexpr):
    """Likewise, a block of the rows of a head that is not packed."""
    if layout.table is None:
        return (batch, head), first_row
    else:
        row = along(first_row, ROWS, 0)
        return in_memory(
            layout, Positions((batch, head, row), row < sequence_of(layout, batch).rows)
        )


@triton.jit
def load_rows(
    layout,
    matrices,
    place,
    first_column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
):
    """As `load_block`. The rows of listed sequences are gathered, and are never TRANSPOSED."""
    if layout.table is None:
        return load_block(matrices, *place, first_column, ROWS, COLUMNS, TRANSPOSED)
    else:
        indices, inside = place
        starts = matrices.base + offset(indices, matrices.batch_strides + (matrices.row_stride,))
        columns = along(first_column, COLUMNS, 1)
        inside &= columns < matrices.columns
        return tl.load(starts + columns * matrices.column_stride, inside, other=0)
