"""`delta_gradients` for vector decays, through the levels of `vector_decays`.

The tensor cores give each logarithm's gradient, as a sum of terms that all have its decay as a
factor. Nothing cancels, so that one decay can be divided out, once it is raised to at least 2^-40.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.matrices import multiply_add
from steelkit._backends.cuda.portable.operands import along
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
from steelkit._backends.cuda.portable.recurrences.decays import gate
from steelkit._backends.cuda.portable.recurrences.delta_gradients import (
    diagonal,
    store_by_token,
    through_states,
    through_updates,
)
from steelkit._backends.cuda.portable.recurrences.vector_decays import (
    LEVELS,
    factors,
    is_late,
    load_logarithms,
    only_from,
    other_half,
    spans,
    to_middle,
    with_decay,
)

_LEAST_LOGARITHM = tl.constexpr(-40.0)


@triton.jit
def delta_vector_gradients(tokens, d_out, gradients, stash, sequences, sizes, TILE: tl.constexpr):
    follow_earlier_kernels()
    chunk, _ = own_chunk(sequences, sizes)
    if chunk.first >= chunk.stop:
        return
    OPERAND: tl.constexpr = TILE.arithmetic.operand
    live, i, j = live_tokens(chunk, tokens.mask), along(0, CHUNK, 0), along(0, CHUNK, 1)
    d_weights, by_updates, d_beta = through_updates(tokens, d_out, stash, chunk, live, sizes, TILE)
    d_diagonal, beta = diagonal(d_weights)[:, None], 0.0
    if tokens.beta is not None:
        beta = tl.load(gate(stash.gates, chunk, decays.BETA, i))
        d_beta -= tl.sum(by_updates * fetch(stash.overlaps, chunk, 0, 0, CHUNK, CHUNK).T, 1)
    d_square = tl.where(i >= j, d_weights.to(OPERAND), (-beta * by_updates).to(OPERAND).T)

    for left in tl.range(0, sizes.keys, TILE.keys, num_stages=1):
        of_out, of_residuals, of_update, d_whole = through_states(
            tokens, d_out, stash, chunk, live, left, sizes, TILE
        )
        logs = load_logarithms(tokens.gamma, chunk, live, left, sizes, TILE.keys, _LEAST_LOGARITHM)
        logs = logs.to(tl.float16)
        q = load_tokens(tokens.q, chunk, live, left, TILE.keys)
        k = load_tokens(tokens.k, chunk, live, left, TILE.keys)

        prefixes = factors(0, i + 1, logs, d_square)
        dq, dk = prefixes * of_out, prefixes * of_residuals
        d_beta -= tl.sum(k * dk, 1)
        dk *= -beta
        terms = q * dq + k * dk + tl.where(i == CHUNK - 1, prefixes * d_whole[None, :], 0.0)
        d_logs = multiply_add(
            spans(i, -i + CHUNK, d_square, OPERAND), terms, tl.zeros_like(dq), TILE.arithmetic
        )
        of_update *= factors(i + 1, -i + CHUNK - 1, logs, d_square)
        d_logs = multiply_add(
            spans(0, i, d_square, OPERAND), k * of_update, d_logs, TILE.arithmetic
        )
        dq, dk = dq + d_diagonal * k, dk + of_update + d_diagonal * q

        for level in tl.range(LEVELS, num_stages=1):
            scale = factors(*to_middle(i, level), logs, d_square)
            late, d_level = is_late(i, level), only_from(*other_half(i, level), d_square)
            rows, columns = tl.where(late, scale * q, scale * k), scale * k
            d_rows = multiply_add(d_level, columns, tl.zeros_like(dq), TILE.arithmetic)
            d_columns = multiply_add(d_level.T, rows, tl.zeros_like(dq), TILE.arithmetic)
            dq += scale * tl.where(late, d_rows, 0.0)
            dk += scale * tl.where(late, d_columns, d_columns + d_rows)
            takers = spans(*with_decay(i, level), d_square, OPERAND)
            d_logs = multiply_add(
                takers, d_rows * rows + d_columns * columns, d_logs, TILE.arithmetic
            )

        if gradients.q is not None:
            store_tokens(gradients.q, chunk, left, dq)
        if gradients.k is not None:
            store_tokens(gradients.k, chunk, left, dk)
        if gradients.gamma is not None:
            d_gamma = tl.where(
                live[1].inside[:, None], d_logs * fast_exp2(-logs.to(tl.float32)), 0.0
            )
            store_tokens(gradients.gamma, chunk, left, d_gamma)
    if gradients.beta is not None:
        store_by_token(gradients.beta, chunk, live, d_beta)
