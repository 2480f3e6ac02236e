"""Carries a state through its chunks, or its gradient back through them.

A value's columns are independent, so a program takes some of one head's, and keeps their state in
registers. Its time is that of a chunk's products, one after the other. In a backward pass both
sweeps run in one launch, since neither needs the other.

Blocks of values are (tokens or key columns, value columns), or the transposes. Transposed, they are
the left operands, which the tensor cores take from registers: no sum goes through shared memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fused_multiply_add
from steelkit._backends.cuda.portable.matrices import multiply_add
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    load_all,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.recurrences import decays
from steelkit._backends.cuda.portable.recurrences.chunks import (
    CHUNK,
    LEAST_TOKENS,
    Chunk,
    bounds_of,
    fetch,
    live_tokens,
    load_tokens,
    stash_away,
    store_tokens,
)
from steelkit._backends.cuda.portable.recurrences.decays import gate


class SweepTile(NamedTuple):
    keys: int  # all of a key's columns
    columns: int
    is_transposed: bool
    stages: int
    arithmetic: Any


@triton.jit
def delta_sweep(
    tokens,
    out,
    initial,
    final,
    is_left,
    stash,
    sequences,
    sizes,
    SEED: tl.constexpr,
    TILE: tl.constexpr,
):
    """It leaves short sequences, and columns that do not stay finite, to be taken step by step.

    A product spreads a NaN to the earlier tokens of its chunk, but the NaN also stays in the state.
    """
    follow_earlier_kernels()
    program = tl.program_id(0).to(sizes.steps.dtype)
    head, left, span, ends = _own_work(program, sequences, sizes, TILE)
    flags = (ends[0], ends[1], below(left + tl.arange(0, TILE.columns), sizes.columns))
    if span[1] - span[0] < LEAST_TOKENS:
        store(is_left, flags, 1)
        return
    state = _first_state(initial, ends, SEED, TILE)
    state = _forward(state, tokens, out, stash, head, left, span, sizes, TILE)
    store(final, ends, state)
    store(is_left, flags, tl.sum(state * 0.0, 1 if TILE.is_transposed else 0) != 0)


@triton.jit
def delta_sweep_both_ways(
    tokens,
    d_out,
    dv,
    initial,
    d_final,
    d_initial,
    stash,
    sequences,
    sizes,
    SEED: tl.constexpr,
    D_SEED: tl.constexpr,
    TILE: tl.constexpr,
):
    """Stashes each chunk's state and updates, and their gradients."""
    follow_earlier_kernels()
    program, each_way = tl.program_id(0).to(sizes.steps.dtype), tl.num_programs(0) // 2
    head, left, span, ends = _own_work(program % each_way, sequences, sizes, TILE)
    if program < each_way:  # the longer sweep starts first
        d_state = _first_state(d_final, ends, D_SEED, TILE)
        d_state = _backward(d_state, tokens, d_out, dv, stash, head, left, span, sizes, TILE)
        store(d_initial, ends, d_state)
    else:
        state = _first_state(initial, ends, SEED, TILE)
        _forward(state, tokens, None, stash, head, left, span, sizes, TILE)


@triton.jit
def _forward(state, tokens, out, stash, head, left, span, sizes, TILE: tl.constexpr):
    for number in tl.range(tl.cdiv(span[1] - span[0], CHUNK), num_stages=TILE.stages):
        chunk = _chunk(number, head, span, sizes)
        live = live_tokens(chunk, tokens.mask)
        q, k, remaining_k, prefixes, remaining, whole = _decayed(tokens, stash, chunk, live, TILE)
        u = _turned(load_tokens(tokens.v, chunk, live, left, TILE.columns), TILE).to(tl.float32)
        held = state.to(TILE.arithmetic.operand)
        if out is None:
            stash_away(stash.states, chunk, left, 0, _turned(held, TILE).T)
        if tokens.beta is not None:
            u = fused_multiply_add(-prefixes, _times(k, held, None, TILE), u)
            u *= _gates(stash, chunk, decays.BETA, CHUNK, TILE)
            u = _times(_square(stash.inverses, chunk), u, None, TILE)
            if out is None:
                stash_away(stash.updates, chunk, 0, left, _turned(u, TILE))
        if out is not None:
            o = prefixes * _times(q, held, None, TILE)
            o = _times(_square(stash.weights, chunk), u, o, TILE)
            store_tokens(out, chunk, left, _turned(o, TILE))
            if held.dtype == tl.float16:  # which may overflow where the state does not
                state += tl.sum(o * 0.0, 1 if TILE.is_transposed else 0, keep_dims=True)
        state = _times(remaining_k.T, remaining * u, whole * state, TILE)
    return state


@triton.jit
def _backward(d_state, tokens, d_out, dv, stash, head, left, span, sizes, TILE: tl.constexpr):
    count = tl.cdiv(span[1] - span[0], CHUNK)
    for number in tl.range(count, num_stages=TILE.stages):
        chunk = _chunk(count - 1 - number, head, span, sizes)
        live = live_tokens(chunk, tokens.mask)
        q, k, remaining_k, prefixes, remaining, whole = _decayed(tokens, stash, chunk, live, TILE)
        d_o = _turned(load_tokens(d_out, chunk, live, left, TILE.columns), TILE)
        held = d_state.to(TILE.arithmetic.operand)
        stash_away(stash.d_states, chunk, left, 0, _turned(held, TILE).T)
        d_u = remaining * _times(remaining_k, held, None, TILE)
        d_u = _times(_square(stash.weights, chunk).T, d_o, d_u, TILE)
        d_state = _times(q.T, prefixes * d_o, whole * d_state, TILE)
        if tokens.beta is not None:
            d_u = _times(_square(stash.inverses, chunk).T, d_u, None, TILE)
            stash_away(stash.d_updates, chunk, 0, left, _turned(d_u, TILE))
            d_u *= _gates(stash, chunk, decays.BETA, CHUNK, TILE)
            d_state = _times(k.T, -prefixes * d_u, d_state, TILE)
        if dv is not None:
            store_tokens(dv, chunk, left, _turned(d_u, TILE))
    return d_state


@triton.jit
def _decayed(tokens, stash, chunk, live, TILE: tl.constexpr):
    """Q and K to read the state, K to write it, the decays that those lack, and the state's.

    Loads that a sweep does not use are compiled out.
    """
    if stash.queries is None:
        k = load_tokens(tokens.k, chunk, live, 0, TILE.keys)
        q = load_tokens(tokens.q, chunk, live, 0, TILE.keys)
        prefixes = _gates(stash, chunk, decays.PREFIXES, CHUNK, TILE)
        whole = tl.load(gate(stash.gates, chunk, decays.PREFIXES, CHUNK - 1))
        return q, k, k, prefixes, _gates(stash, chunk, decays.REMAINING, CHUNK, TILE), whole
    else:
        q = fetch(stash.queries, chunk, 0, 0, CHUNK, TILE.keys)
        k = q if stash.keys is None else fetch(stash.keys, chunk, 0, 0, CHUNK, TILE.keys)
        remaining_k = fetch(stash.remaining_keys, chunk, 0, 0, CHUNK, TILE.keys)
        one = tl.full((), 1, tl.float32)
        return q, k, remaining_k, one, one, _gates(stash, chunk, decays.WHOLE, TILE.keys, TILE)


@triton.jit
def _own_work(program, sequences, sizes, TILE: tl.constexpr):
    """The last is the groups of axes of a state's array."""
    member, tile = digits(program, (tl.cdiv(sizes.columns, TILE.columns),))
    sequence, head = digits(member, (sizes.head_count,))
    AXIS: tl.constexpr = 0 if TILE.is_transposed else 1
    left = tile * TILE.columns
    values = below(along(left, TILE.columns, AXIS), sizes.columns)
    keys = below(along(0, TILE.keys, 1 - AXIS), sizes.keys)
    ends = (at(sequence), Positions(unravel(head, sizes.heads), True), values, keys)
    return head, left, bounds_of(sequence, sequences, sizes), ends


@triton.jit
def _first_state(arrays, ends, SEED: tl.constexpr, TILE: tl.constexpr):
    return tl.where(ends[2].inside & ends[3].inside, SEED(*load_all(arrays, ends))[0], 0.0)


@triton.jit
def _chunk(number, head, span, sizes):
    start, stop, first_chunk = span
    place = (first_chunk + number) * sizes.head_count + head
    return Chunk(unravel(head, sizes.heads), start + number * CHUNK, stop, place)


@triton.jit
def _square(matrices, chunk):
    return fetch(matrices, chunk, 0, 0, CHUNK, CHUNK)


@triton.jit
def _gates(stash, chunk, ROW: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr):
    """The same for each value column."""
    row = tl.load(gate(stash.gates, chunk, ROW, tl.arange(0, COUNT)))
    return row[None, :] if TILE.is_transposed else row[:, None]


@triton.jit
def _turned(values, TILE: tl.constexpr):
    return values.T if TILE.is_transposed else values


@triton.jit
def _times(matrix, values, total, TILE: tl.constexpr):
    """total + matrix @ values, with the same roundings however the values are held."""
    if total is None:
        ROWS: tl.constexpr = matrix.shape[0]
        return _times(
            matrix, values, _turned(tl.zeros((ROWS, TILE.columns), tl.float32), TILE), TILE
        )
    elif TILE.is_transposed:
        return multiply_add(values, matrix.T, total, TILE.arithmetic, True)
    else:
        return multiply_add(matrix, values, total, TILE.arithmetic)
