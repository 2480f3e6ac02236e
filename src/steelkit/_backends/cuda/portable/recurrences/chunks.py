"""The gated delta rule in chunks of 64 tokens: what its kernels share.

H is the state before a chunk, as (key columns, value columns). `prefixes[i]` is the product of the
decays up to token i, `G[i, j]` that of those after j and up to i, and `remaining` is G's last row.
A vector times a matrix scales its rows.

    weights = G * (Q @ K.T)
    inverse = (I + beta * G * (K @ K.T), below the diagonal) ** -1
    U = inverse @ (beta * (V - prefixes * (K @ H)))         # or V, without beta
    O = prefixes * (Q @ H) + weights @ U
    H = prefixes[-1] * H + K.T @ (remaining * U)

With vector decays, `prefixes` and `remaining` are matrices that scale Q and K, before the products.

Chunks start at multiples of 64 from their sequence's start. A token that is masked, or past the
end, is read as zeros with a decay of 1, so it changes nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import corner, load_block
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    digits,
    load,
    load_all,
    offset,
    unravel,
)

CHUNK = tl.constexpr(64)
LEAST_TOKENS = tl.constexpr(16)  # of a sequence whose outputs come from chunks
_SEARCHED = tl.constexpr(512)  # sequences, at once


class Tokens(NamedTuple):
    """The inputs, or their gradients. Each may be None."""

    q: Any  # batches of (tokens, columns) matrices, with one for each head
    k: Any
    v: Any
    gamma: Any  # the same if the decays are vectors, or else as beta
    beta: Any  # Strided, by head and token
    mask: Any
    end: Any = None  # see "Lost constants" in versions.py


class Stash(NamedTuple):
    """What one kernel leaves for the next: batches of matrices, with one for each Chunk."""

    gates: Any  # see decays.py
    weights: Any
    inverses: Any
    overlaps: Any  # with vector decays, in a backward pass: (G * (K @ K.T)).T
    queries: Any  # with vector decays: prefixes * Q, prefixes * K and remaining * K
    keys: Any
    remaining_keys: Any
    updates: Any  # in a backward pass: U, H.T, and the gradients of U and of the next H.T
    d_updates: Any
    states: Any
    d_states: Any
    end: Any = None


class Sizes(NamedTuple):
    heads: Any  # the shape of the outer axes, without that of packed sequences
    head_count: Any
    sequences: Any
    steps: Any
    keys: Any  # the columns of a key,
    columns: Any  # and of a value


class Chunk(NamedTuple):
    """Of one head."""

    head: Any  # an index for each axis
    first: Any  # token
    stop: Any  # of its sequence
    place: Any  # in the Stash


@triton.jit
def bounds_of(sequence, sequences, sizes):
    """Its first token, its end, and the number of its first chunk. Some numbers go unused."""
    if len(sequences) == 0:
        return sizes.steps * 0, sizes.steps, sizes.steps * 0
    else:
        start, stop = [x.to(sizes.steps.dtype) for x in load_all(sequences, (at(sequence),))]
        return start, stop, start // CHUNK + sequence


@triton.jit
def own_chunk(sequences, sizes):
    """For a kernel with a program for each place. Also the length of the chunk's sequence."""
    place = tl.program_id(0).to(sizes.steps.dtype)
    number, head = digits(place, (sizes.head_count,))
    sequence = place * 0
    if len(sequences) > 0:
        for left in range(1, sizes.sequences, _SEARCHED):
            later = left + tl.arange(0, _SEARCHED)
            starts = load(sequences[0], (Positions((later,), later < sizes.sequences),))
            has_begun = (later < sizes.sequences) & (starts // CHUNK + later <= number)
            sequence += tl.sum(has_begun.to(tl.int32))
    start, stop, first_chunk = bounds_of(sequence, sequences, sizes)
    first = tl.where(number < first_chunk, stop, start + (number - first_chunk) * CHUNK)
    return Chunk(unravel(head, sizes.heads), first, stop, place), stop - start


@triton.jit
def live_tokens(chunk, mask):
    """The groups of axes of a Strided in Tokens."""
    head, tokens = Positions(chunk.head, True), chunk.first + tl.arange(0, CHUNK)
    is_live = tokens < chunk.stop
    if mask is not None:
        is_live = is_live & (load(mask, (head, Positions((tokens,), is_live))) != 0)
    return head, Positions((tokens,), is_live)


@triton.jit
def load_tokens(array, chunk, live, left, COLUMNS: tl.constexpr):
    """TMA is used only if every token is live, and the array ends where the sequence does."""
    if isinstance(array, tl.tensor_descriptor):
        return load_block(array, chunk.head, chunk.first, left, CHUNK, COLUMNS, False)
    else:
        pointers, columns = _pointers(array, chunk.head, chunk.first, left, CHUNK, COLUMNS)
        return tl.load(pointers, live[1].inside[:, None] & columns, other=0)


@triton.jit
def store_tokens(array, chunk, left, block):
    if isinstance(array, tl.tensor_descriptor):
        _store_by_tma(array, chunk.head, chunk.first, left, block)
    else:
        pointers, columns = _pointers(array, chunk.head, chunk.first, left, CHUNK, block.shape[1])
        tl.store(pointers, block, (along(chunk.first, CHUNK, 0) < chunk.stop) & columns)


@triton.jit
def fetch(array, chunk, top, left, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """From the Stash."""
    return load_block(array, (chunk.place,), top, left, ROWS, COLUMNS, False)


@triton.jit
def stash_away(array, chunk, top, left, block):
    if isinstance(array, tl.tensor_descriptor):
        _store_by_tma(array, (chunk.place,), top, left, block)
    else:
        ROWS: tl.constexpr = block.shape[0]
        pointers, columns = _pointers(array, (chunk.place,), top, left, ROWS, block.shape[1])
        tl.store(pointers, block, (along(top, ROWS, 0) < array.rows) & columns)


@triton.jit
def _pointers(matrices, batch, top, left, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """And which columns are inside. The offsets within a block are the same for all blocks."""
    first = matrices.base + offset(batch, matrices.batch_strides) + top * matrices.row_stride
    columns = along(left, COLUMNS, 1)
    within = along(0, ROWS, 0) * matrices.row_stride + columns * matrices.column_stride
    return first + within, columns < matrices.columns


@triton.jit
def _store_by_tma(descriptor, batch, top, left, block):
    block = block.to(descriptor.dtype).reshape(descriptor.block_shape)
    descriptor.store(corner(descriptor, batch, top, left), block)
