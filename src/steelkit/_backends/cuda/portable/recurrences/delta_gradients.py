"""The gradients of q, k, gamma and beta, once the sweeps have stashed the states and updates.

A program takes one chunk of one head. It first finds the gradients of the chunk's two square
matrices, then those of q and k, and last goes back through the products of decays. A decay's
gradient is a sum of products that leave it out, so it is right for a decay of 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import multiply_add
from steelkit._backends.cuda.portable.operands import along, below, store
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.recurrences import decays
from steelkit._backends.cuda.portable.recurrences.chunks import (
    CHUNK,
    fetch,
    live_tokens,
    load_tokens,
    own_chunk,
    store_tokens,
)
from steelkit._backends.cuda.portable.recurrences.decays import between, gate


class GradientTile(NamedTuple):
    keys: int  # the columns of q and k that are taken at once
    columns: int
    arithmetic: Any


@triton.jit
def delta_gradients(tokens, d_out, gradients, stash, sequences, sizes, TILE: tl.constexpr):
    follow_earlier_kernels()
    chunk, _ = own_chunk(sequences, sizes)
    if chunk.first >= chunk.stop:
        return
    live = live_tokens(chunk, tokens.mask)
    d_qk, d_kk, d_g, d_beta = _of_squares(tokens, d_out, stash, chunk, live, sizes, TILE)

    own = tl.arange(0, CHUNK)
    prefixes = tl.load(gate(stash.gates, chunk, decays.PREFIXES, own))
    remaining = tl.load(gate(stash.gates, chunk, decays.REMAINING, own))
    if tokens.beta is not None:
        beta = tl.load(gate(stash.gates, chunk, decays.BETA, own))
    d_prefixes, d_remaining, d_whole = tl.zeros_like(prefixes), tl.zeros_like(prefixes), 0.0
    for left in range(0, sizes.keys, TILE.keys):
        of_out, of_residuals, of_update, overlap = through_states(
            tokens, d_out, stash, chunk, live, left, sizes, TILE
        )
        q = load_tokens(tokens.q, chunk, live, left, TILE.keys)
        k = load_tokens(tokens.k, chunk, live, left, TILE.keys)
        d_whole += tl.sum(overlap)
        d_prefixes += tl.sum(q * of_out, 1)
        d_remaining += tl.sum(k * of_update, 1)
        dk = remaining[:, None] * of_update
        if tokens.beta is not None:
            along_k = tl.sum(k * of_residuals, 1)
            d_prefixes -= beta * along_k
            d_beta -= prefixes * along_k
            dk -= (beta * prefixes)[:, None] * of_residuals
            dk = multiply_add(d_kk, k, dk, TILE.arithmetic)
        if gradients.q is not None:
            dq = multiply_add(d_qk, k, prefixes[:, None] * of_out, TILE.arithmetic)
            store_tokens(gradients.q, chunk, left, dq)
        if gradients.k is not None:
            store_tokens(gradients.k, chunk, left, multiply_add(d_qk.T, q, dk, TILE.arithmetic))

    if gradients.beta is not None:
        store_by_token(gradients.beta, chunk, live, d_beta)
    if gradients.gamma is not None:
        d_gamma = _of_decays(d_g, d_prefixes, d_remaining, d_whole, stash.gates, chunk, TILE)
        store_by_token(gradients.gamma, chunk, live, d_gamma)


@triton.jit
def store_by_token(gradient, chunk, live, values):
    inside = below(chunk.first + tl.arange(0, CHUNK), chunk.stop)
    store(gradient, (live[0], inside), tl.where(live[1].inside, values, 0.0))


@triton.jit
def through_updates(tokens, d_out, stash, chunk, live, sizes, TILE: tl.constexpr):
    """dO @ U.T, dU @ U.T, and the row sums of dU * V."""
    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    d_weights, by_updates, by_values = zeros, zeros, zeros
    for left in range(0, sizes.columns, TILE.columns):
        u = _updates(tokens, stash, chunk, live, left, TILE)
        d_o = load_tokens(d_out, chunk, live, left, TILE.columns)
        d_weights = multiply_add(d_o, u.T, d_weights, TILE.arithmetic)
        if tokens.beta is not None:
            d_u = fetch(stash.d_updates, chunk, 0, left, CHUNK, TILE.columns)
            by_updates = multiply_add(d_u, u.T, by_updates, TILE.arithmetic)
            v = load_tokens(tokens.v, chunk, live, left, TILE.columns)
            by_values = multiply_add(d_u, v.T, by_values, TILE.arithmetic)
    return d_weights, by_updates, diagonal(by_values)


@triton.jit
def _of_squares(tokens, d_out, stash, chunk, live, sizes, TILE: tl.constexpr):
    """The gradients of Q @ K.T, of K @ K.T plus its transpose, and of G; and a part of beta's."""
    d_weights, by_updates, d_beta = through_updates(tokens, d_out, stash, chunk, live, sizes, TILE)
    zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
    qk, kk = zeros, zeros
    for left in range(0, sizes.keys, TILE.keys):
        k = load_tokens(tokens.k, chunk, live, left, TILE.keys)
        qk = multiply_add(
            load_tokens(tokens.q, chunk, live, left, TILE.keys), k.T, qk, TILE.arithmetic
        )
        if tokens.beta is not None:
            kk = multiply_add(k, k.T, kk, TILE.arithmetic)

    i, j = along(0, CHUNK, 0), along(0, CHUNK, 1)
    g = between(stash.gates, chunk, i, j)
    d_g, d_kk = d_weights * qk, zeros
    if tokens.beta is not None:
        beta = tl.load(gate(stash.gates, chunk, decays.BETA, i))
        by_updates = tl.where(i > j, by_updates, 0.0)
        d_beta -= tl.sum(by_updates * kk * g, 1)
        d_g -= beta * (by_updates * kk)
        d_kk = -beta * by_updates * g
    OPERAND: tl.constexpr = TILE.arithmetic.operand
    d_kk = d_kk.to(OPERAND)
    return (d_weights * g).to(OPERAND), tl.where(i > j, d_kk, d_kk.T), d_g.to(OPERAND), d_beta


@triton.jit
def through_states(tokens, d_out, stash, chunk, live, left, sizes, TILE: tl.constexpr):
    """For some key columns: dO @ H.T, dU @ H.T, U @ dH.T, and the row sums of H * dH."""
    zeros = tl.zeros((CHUNK, TILE.keys), tl.float32)
    of_out, of_residuals, of_update = zeros, zeros, zeros
    for top in range(0, sizes.columns, TILE.columns):
        state = fetch(stash.states, chunk, top, left, TILE.columns, TILE.keys)
        d_state = fetch(stash.d_states, chunk, top, left, TILE.columns, TILE.keys)
        d_o = load_tokens(d_out, chunk, live, top, TILE.columns)
        of_out = multiply_add(d_o, state, of_out, TILE.arithmetic)
        u = _updates(tokens, stash, chunk, live, top, TILE)
        of_update = multiply_add(u, d_state, of_update, TILE.arithmetic)
        if tokens.beta is not None:
            d_u = fetch(stash.d_updates, chunk, 0, top, CHUNK, TILE.columns)
            of_residuals = multiply_add(d_u, state, of_residuals, TILE.arithmetic)
    # A loop of its own: see "Shared blocks" in versions.py.
    terms = tl.zeros((TILE.columns, TILE.keys), tl.float32)
    for top in tl.range(0, sizes.columns, TILE.columns, num_stages=3):
        state = fetch(stash.states, chunk, top, left, TILE.columns, TILE.keys)
        d_state = fetch(stash.d_states, chunk, top, left, TILE.columns, TILE.keys)
        terms += state.to(tl.float32) * d_state
    return of_out, of_residuals, of_update, tl.sum(terms, 0)


@triton.jit
def _of_decays(d_g, d_prefixes, d_remaining, d_whole, gates, chunk, TILE: tl.constexpr):
    """A product with decay m in it is that of the decays after m, times that of those before."""
    own, m, other = tl.arange(0, CHUNK), along(0, CHUNK, 0), along(0, CHUNK, 1)
    after = between(gates, chunk, other, m)
    remaining = tl.load(gate(gates, chunk, decays.REMAINING, own))
    to_ends = multiply_add(after, d_g, remaining[:, None] * d_remaining[None, :], TILE.arithmetic)
    within = tl.sum(to_ends * between(gates, chunk, m - 1, other), 1)
    from_start = tl.sum(after * d_prefixes[None, :], 1) + remaining * d_whole
    before = tl.load(gate(gates, chunk, decays.PREFIXES, own - 1), own > 0, other=1)
    return within + before * from_start


@triton.jit
def diagonal(square):
    """Dot products of rows go through the tensor cores too: see "Shared blocks" in versions.py."""
    return tl.sum(tl.where(along(0, CHUNK, 0) == along(0, CHUNK, 1), square, 0.0), 1)


@triton.jit
def _updates(tokens, stash, chunk, live, left, TILE: tl.constexpr):
    if tokens.beta is None:
        return load_tokens(tokens.v, chunk, live, left, TILE.columns)
    else:
        return fetch(stash.updates, chunk, 0, left, CHUNK, TILE.columns)
