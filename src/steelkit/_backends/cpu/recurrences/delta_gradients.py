"""The backward pass of a chunk of the gated delta rule, in the names of `delta_chunk`.

Products that sum over a value's columns are made transposed, with vectors along the tokens. So no
state is ever transposed, and each token's dot products are sums of whole vectors.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.recurrences.delta_chunk import (
    TOKENS,
    Chunk,
    Tokens,
    add_rows,
    blocks_of,
    matrix,
    multiply,
    product,
    transpose,
)
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Value, Variable, constant, fma, lane_numbers, where
from steelkit._ir.dtypes import DType
from steelkit._ir.problems.recurrences import CHUNK


class ChunkGradients:
    """Turns `d_state` from that of the chunk's last state into that of its first, `state`."""

    def __init__(
        self,
        chunk: Chunk,
        state: Tensor,
        d_state: Tensor,
        d_out: Tensor | None,
        wanted: Sequence[Any],
    ) -> None:
        self._chunk, (dtype, key, value) = chunk, chunk.sizes
        self._has_beta = chunk.beta is not None
        chunk.solve(state, reads_out=False)
        # The gradients of the residuals, and below them those of the outputs.
        self._d_rows = matrix(dtype, 2 * CHUNK, value)
        if d_out is None:
            tiles.clear(self._d_rows[CHUNK:], CHUNK, value, CHUNK)
        else:
            chunk.stage(d_out, self._d_rows[CHUNK:], value)
        self._d_beta = self._substitute(multiply(chunk.k, d_state, CHUNK, value, key))

        u_t, d_rows_t = transpose(chunk.u, CHUNK, value), transpose(self._d_rows, 2 * CHUNK, value)
        d_dots, d_decays = self._of_weights(u_t)
        by_state = matrix(dtype, key, 2 * CHUNK)  # S @ d_rows.T
        first = 0 if self._has_beta else CHUNK
        sizes, target = (key, 2 * CHUNK - first, value), by_state[:, first:]
        product(state, d_rows_t[:, first:], sizes, lambda place, x: target[place].store(x))
        by_update = multiply(d_state, u_t, key, CHUNK, value)
        d_prefixes, d_remaining = self._of_keys_and_queries(by_state, by_update, d_dots)
        d_whole = self._update(state, d_state, wanted)
        last = d_decays[CHUNK - 1, 0]
        last.store(last.load(TOKENS) + d_remaining)
        self._d_gamma = self._of_gamma(d_decays, d_prefixes, d_whole)

    def store(self, targets: Tokens, count: Value) -> None:
        (dtype, key, value), chunk = self._chunk.sizes, self._chunk
        width = current().target.lanes(dtype)
        rows = (
            (targets.q, self._dq, key),
            (targets.k, self._dk, key),
            (targets.v, self._d_rows, value),
        )
        for token in loop(0, count):
            is_live = chunk.is_live(token)
            for target, source, columns in rows:
                for left in loop(0, columns, width) if target else ():
                    target[token, left].store(
                        where(is_live, source[token, left].load(Lanes(width)), 0)
                    )
            for target, source in ((targets.gamma, self._d_gamma), (targets.beta, self._d_beta)):
                if target:
                    target[token].store(where(is_live, source[token].load(), 0))

    def _substitute(self, by_update: Tensor) -> Tensor:
        """From the last token to the first. Returns the gradient of beta."""
        chunk, d_rows, (dtype, _, value) = self._chunk, self._d_rows, self._chunk.sizes
        d_beta = scratch(dtype, CHUNK)
        for number in loop(0, CHUNK):
            j, total = CHUNK - 1 - number, Variable(constant(0, dtype))
            for left, lanes in blocks_of(value, dtype):
                d_u = by_update[j, left].load(lanes) * chunk.decays[CHUNK - 1, j].load()
                weights, rows = chunk.weights[:, j], d_rows[:, left:]
                d_u = add_rows(d_u, weights, rows, CHUNK + j, 2 * CHUNK)
                if self._has_beta:
                    d_u = add_rows(d_u, weights, rows, j + 1, CHUNK)
                    total.value += (d_u * chunk.residuals[j, left].load(lanes)).sum()
                    d_u *= chunk.beta[j].load()
                d_rows[j, left].store(d_u)
            d_beta[j].store(total.value)
        return d_beta

    def _of_weights(self, u_t: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the chunk's `dots`, and of its `decays`."""
        chunk, (dtype, _, value) = self._chunk, self._chunk.sizes
        d_dots, d_decays = (
            multiply(self._d_rows, u_t, 2 * CHUNK, CHUNK, value),
            matrix(dtype, CHUNK, CHUNK),
        )
        for i in loop(0, CHUNK):
            tokens, total = lane_numbers(CHUNK) - i.to(DType.int32), constant(0, dtype, CHUNK)
            for row, sign, is_used in [(CHUNK + i, 1, tokens <= 0), (i, -1, tokens < 0)][
                : 1 + self._has_beta
            ]:
                d_weights = sign * d_dots[row, 0].load(TOKENS)
                total += where(is_used, d_weights * chunk.dots[row, 0].load(TOKENS), 0)
                d_dots[row, 0].store(where(is_used, d_weights * chunk.decays[i, 0].load(TOKENS), 0))
            d_decays[i, 0].store(total)
        return d_dots, d_decays

    def _of_keys_and_queries(
        self, by_state: Tensor, by_update: Tensor, d_dots: Tensor
    ) -> tuple[Value, Value]:
        """Finds dq and dk. Returns the gradients of the chunk's `prefixes` and `remaining`."""
        chunk, (dtype, key, _) = self._chunk, self._chunk.sizes
        first, d_dots_t = 0 if self._has_beta else CHUNK, transpose(d_dots, 2 * CHUNK, CHUNK)
        for i in loop(0, CHUNK) if self._has_beta else ():  # K is on both sides of K @ K.T
            d_dots[i, 0].store(d_dots[i, 0].load(TOKENS) + d_dots_t[i, 0].load(TOKENS))
        both_t = transpose(chunk.k_and_q, 2 * CHUNK, key)
        dq_t = multiply(both_t, d_dots_t[:, CHUNK:], key, CHUNK, CHUNK)
        dk_t = multiply(both_t[:, first:], d_dots[first:], key, CHUNK, 2 * CHUNK - first)

        prefixes, remaining = chunk.prefixes[0].load(TOKENS), chunk.remaining()
        d_prefixes, d_remaining = (Variable(constant(0, dtype, CHUNK)) for _ in range(2))
        for row in loop(0, key):
            k, q = (both_t[row, at].load(TOKENS) for at in (0, CHUNK))
            of_out, of_update = by_state[row, CHUNK].load(TOKENS), by_update[row, 0].load(TOKENS)
            dq_t[row, 0].store(fma(prefixes, of_out, dq_t[row, 0].load(TOKENS)))
            dk, term = fma(remaining, of_update, dk_t[row, 0].load(TOKENS)), q * of_out
            if self._has_beta:
                of_residual = -by_state[row, 0].load(TOKENS)
                dk, term = fma(prefixes, of_residual, dk), fma(k, of_residual, term)
            dk_t[row, 0].store(dk)
            d_prefixes.value += term
            d_remaining.value = fma(k, of_update, d_remaining.value)
            for at, factor in ((0, -k), (CHUNK, q)):
                both_t[row, at].store(factor * prefixes)
        self._dq, self._dk = (transpose(x, key, CHUNK) for x in (dq_t, dk_t))
        self._readers = both_t[:, first:], self._d_rows[first:], 2 * CHUNK - first
        return d_prefixes.value, d_remaining.value

    def _update(self, state: Tensor, d_state: Tensor, wanted: Sequence[Any]) -> Value:
        """Returns the gradient of the decay over the whole chunk."""
        (dtype, key, value), (readers, d_rows, count) = self._chunk.sizes, self._readers
        whole, lanes = self._chunk.prefixes[CHUNK - 1].load(), Lanes(current().target.lanes(dtype))
        total = Variable(constant(0, dtype, lanes.width))

        def add(place: Any, term: Value) -> None:
            later = d_state[place].load(lanes)
            total.value = fma(later, state[place].load(lanes), total.value)
            d_state[place].store(fma(later, whole, term))

        product(readers, d_rows, (key, value, count), add, wanted)
        return total.value.sum()

    def _of_gamma(self, d_decays: Tensor, d_prefixes: Value, d_whole: Value) -> Tensor:
        """Back through the running products."""
        chunk, dtype = self._chunk, self._chunk.sizes.dtype
        d_gamma, of_row, of_prefix = (
            scratch(dtype, CHUNK),
            Variable(constant(0, dtype, CHUNK)),
            Variable(d_whole),
        )
        for number in loop(0, CHUNK):
            i = CHUNK - 1 - number
            before, is_earlier = where(i > 0, i - 1, 0), lane_numbers(CHUNK) < i.to(DType.int32)
            row = where(is_earlier, of_row.value + d_decays[i, 0].load(TOKENS), 0)
            prefix, gamma = of_prefix.value + d_prefixes.lane(i), chunk.gamma[i].load()
            through_row = (row * chunk.decays[before, 0].load(TOKENS)).sum()
            d_gamma[i].store(
                fma(prefix, where(i > 0, chunk.prefixes[before].load(), 1), through_row)
            )
            of_row.value, of_prefix.value = row * gamma, prefix * gamma
        return d_gamma
