"""All of a chunk that does not depend on the state: its gates, `weights` and `inverse`.

A program takes one chunk of one head. Vector decays cannot wait until after a product, so
it then also stashes q and k with their decays.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.matrices import multiply_add
from steelkit._backends.cuda.portable.operands import along, load
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.recurrences import decays
from steelkit._backends.cuda.portable.recurrences.chunks import (
    CHUNK,
    live_tokens,
    load_tokens,
    own_chunk,
    stash_away,
)
from steelkit._backends.cuda.portable.recurrences.decays import between, gate, store_decays
from steelkit._backends.cuda.portable.recurrences.vector_decays import (
    LEVELS,
    factors,
    is_late,
    load_logarithms,
    other_half,
    to_middle,
)

_LOGARITHM_OF_ZERO = tl.constexpr(-512.0)
_WARPS, _ROWS = tl.constexpr(4), tl.constexpr(16)  # each warp first inverts the block in its rows


@triton.jit
def delta_solve(
    tokens,
    stash,
    sequences,
    sizes,
    least_length,
    KEYS: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    INVERSION: tl.constexpr,
):
    follow_earlier_kernels()
    chunk, length = own_chunk(sequences, sizes)
    if (chunk.first >= chunk.stop) | (length < least_length):
        return
    live, beta = live_tokens(chunk, tokens.mask), tl.zeros((CHUNK,), tl.float32)
    if tokens.beta is not None:
        beta = tl.where(live[1].inside, load(tokens.beta, live).to(tl.float32), 0.0)
    if stash.queries is None:
        _with_scalars(tokens, stash, chunk, live, beta, KEYS, ARITHMETIC, INVERSION)
    else:
        _with_vectors(tokens, stash, chunk, live, beta, sizes, KEYS, ARITHMETIC, INVERSION)


@triton.jit
def _with_scalars(
    tokens,
    stash,
    chunk,
    live,
    beta,
    KEYS: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    INVERSION: tl.constexpr,
):
    gamma = tl.where(live[1].inside, load(tokens.gamma, live).to(tl.float32), 1.0)
    q, k = load_tokens(tokens.q, chunk, live, 0, KEYS), load_tokens(tokens.k, chunk, live, 0, KEYS)
    store_decays(stash.gates, chunk, gamma)
    tl.store(gate(stash.gates, chunk, decays.BETA, tl.arange(0, CHUNK)), beta)
    tl.debug_barrier()  # each thread reads back the gates that it needs, in the layout of its sums

    i, j, zeros = along(0, CHUNK, 0), along(0, CHUNK, 1), tl.zeros((CHUNK, CHUNK), tl.float32)
    g = between(stash.gates, chunk, i, j)
    weights = tl.where(i >= j, g * multiply_add(q, k.T, zeros, ARITHMETIC), 0.0)
    stash_away(stash.weights, chunk, 0, 0, weights)
    if stash.inverses is not None:
        g *= -tl.load(gate(stash.gates, chunk, decays.BETA, i))
        lower = tl.where(i > j, g * multiply_add(k, k.T, zeros, ARITHMETIC), 0.0)
        stash_away(stash.inverses, chunk, 0, 0, _inverse(lower, INVERSION))


@triton.jit
def _with_vectors(
    tokens,
    stash,
    chunk,
    live,
    beta,
    sizes,
    KEYS: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    INVERSION: tl.constexpr,
):
    i, j, zeros = along(0, CHUNK, 0), along(0, CHUNK, 1), tl.zeros((CHUNK, CHUNK), tl.float32)
    square = zeros
    for left in range(0, sizes.keys, KEYS):
        logs = load_logarithms(tokens.gamma, chunk, live, left, sizes, KEYS, _LOGARITHM_OF_ZERO)
        q = load_tokens(tokens.q, chunk, live, left, KEYS)
        k = load_tokens(tokens.k, chunk, live, left, KEYS)
        whole = fast_exp2(tl.sum(logs, 0))
        tl.store(gate(stash.gates, chunk, decays.WHOLE, left + tl.arange(0, KEYS)), whole)
        logs = logs.to(tl.float16)
        square += tl.where(i == j, multiply_add(q, k.T, zeros, ARITHMETIC), 0.0)

        prefixes = factors(0, i + 1, logs, square)
        stash_away(stash.queries, chunk, 0, left, prefixes * q)
        if stash.keys is not None:
            stash_away(stash.keys, chunk, 0, left, prefixes * k)
        remaining = factors(i + 1, -i + CHUNK - 1, logs, square)
        stash_away(stash.remaining_keys, chunk, 0, left, remaining * k)
        for level in range(LEVELS):
            scale = factors(*to_middle(i, level), logs, square)
            rows = tl.where(is_late(i, level), scale * q, scale * k)
            found = multiply_add(rows, (scale * k).T, zeros, ARITHMETIC)
            first, count = other_half(i, level)
            square = tl.where(
                (j - first).to(tl.uint32) < count.to(tl.uint32), square + found, square
            )

    stash_away(stash.weights, chunk, 0, 0, tl.where(i >= j, square, 0.0))
    if stash.inverses is not None:
        tl.store(gate(stash.gates, chunk, decays.BETA, tl.arange(0, CHUNK)), beta)
        upper = tl.where(i < j, square, 0.0)
        if stash.overlaps is not None:
            stash_away(stash.overlaps, chunk, 0, 0, upper)
        stash_away(stash.inverses, chunk, 0, 0, _inverse(upper * -beta[None, :], INVERSION).T)


@triton.jit
def _inverse(triangle, ARITHMETIC: tl.constexpr):
    """Of I - triangle. Each level doubles the side of the diagonal blocks that are inverted.

    A power series would take as many products, but its terms grow and cancel if keys are alike.
    """
    warps = tl.arange(0, _WARPS)
    is_own = warps[:, None, None, None] == warps[None, None, :, None]
    blocks = tl.sum(tl.where(is_own, triangle.reshape(_WARPS, _ROWS, _WARPS, _ROWS), 0.0), 2)
    pairs = tl.where(_apart(_ROWS) == 0, 1.0, tl.where(_apart(_ROWS) == 1, blocks, 0.0))
    blocks = _doubled(pairs, blocks, 1, 4, ARITHMETIC)
    inverse = tl.where(is_own, blocks[:, :, None, :], 0.0).reshape(CHUNK, CHUNK)
    return _doubled(inverse, triangle, 4, 6, ARITHMETIC)


@triton.jit
def _doubled(inverse, triangle, FIRST: tl.constexpr, STOP: tl.constexpr, ARITHMETIC: tl.constexpr):
    """[[A, 0], [-C, B]] has the inverse [[A', 0], [B' @ C @ A', B']]."""
    for level in tl.static_range(FIRST, STOP):
        corners = multiply_add(inverse, triangle, tl.zeros_like(triangle), ARITHMETIC)
        corners = tl.where(_apart(triangle.shape[-1]) >> level == 1, corners, 0.0)
        inverse = multiply_add(corners, inverse, inverse, ARITHMETIC)
    return inverse


@triton.jit
def _apart(SIDE: tl.constexpr):
    """Its highest bit is half the side of the least diagonal block that holds an element."""
    return along(0, SIDE, 0) ^ along(0, SIDE, 1)
