"""The KV layout: the only place that knows a sequence's lengths, and where its keys are.

A *sequence* is one member of the batch. Every attention kernel, portable or sm90, counts its
queries and keys from 0, and asks this module for the rest.

With few queries, the heads that read one KV head are packed into the rows of one matrix, query by
query, so that a block of keys is loaded once for all of them (packed GQA). A *pack* is such a
matrix. Otherwise each head is a pack of its own.
"""

from typing import Any, NamedTuple

import triton

from steelkit._backends.cuda.portable.operands import Positions


class KVLayout(NamedTuple):
    """Of a dense batch, in which all sequences are alike."""

    packs: Any  # for each sequence
    packs_per_kv_head: Any
    packed_heads: Any
    max_rows: Any  # queries times packed_heads
    max_keys: Any
    head_dim: Any
    value_dim: Any
    diagonals: Any
    first_positions: Any


class Sequence(NamedTuple):
    rows: Any
    keys: Any
    diagonals: Any  # the least and the greatest `key - query` that is seen
    # What i and j count from. For j it is 0, but Triton must not know: it would take a multiple of
    # 16 plus a range for non-negative, and get `(j - 16) // 4` wrong.
    first_positions: Any


@triton.jit
def sequence_of(layout, batch):
    return Sequence(layout.max_rows, layout.max_keys, layout.diagonals, layout.first_positions)


@triton.jit
def locate_keys(layout, batch, pack, first_key):
    """The indices of the matrix that holds a block of a pack's keys, and its first row there."""
    return (batch, pack // layout.packs_per_kv_head), first_key


@triton.jit
def rows_of_pack(layout, batch, pack, row):
    """The batch, head and query of some rows."""
    head = pack * layout.packed_heads + row % layout.packed_heads
    inside = row < sequence_of(layout, batch).rows
    return Positions((batch, head, row // layout.packed_heads), inside)
