"""Attention's backward pass for one strip of rows and one tile of keys. It takes five products:

    p.T = exp(k @ q.T - row_max - log_sum)      d_score.T = p.T * (v @ d_out.T - delta)
    dv += p.T @ d_out                           dk += d_score.T @ q           dq += d_score @ k

The first two have a query in each lane, and the other three have vectors along head_dim. So q and
d_out are staged both plain and transposed, and no tile of scores is ever transposed.

Those three take only the finite parts of d_out, q and k: see `non_finite`. The non-finite parts of
q and k need not be added, since they have already made a NaN of every score that they are seen in.

Bound by the FMA units; the exponentials add about 4 / head_dim to their work.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention.kv_layout import KVTile
from steelkit._backends.cpu.attention.non_finite import Detector, finite_part, non_finite_part
from steelkit._backends.cpu.attention.scatters import Accumulator
from steelkit._backends.cpu.attention.strips import MAX_STRIPS, KeyRange, Strip
from steelkit._backends.cpu.attention.traits import KEY_TILE, Traits
from steelkit._backends.cpu.panels import Adjustment, padded, stage
from steelkit._backends.simd.control import either, loop, vectors, when
from steelkit._backends.simd.elementary import softmax_weight
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Value, constant, fma, larger, where
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType

_KEY_ROWS = KEY_TILE + tiles.MAX_ROWS  # room for a register tile that starts at the last key
_MIN_STRIPS = 2


class StagedKeys:
    """A tile of k and v, and one block's share of their gradients. dv is needed if dk is."""

    def __init__(self, traits: Traits, needs_dq: bool, needs_dk: bool) -> None:
        self._traits, self.needs_dq, self.needs_dk = traits, needs_dq, needs_dk
        dtype, _, head_dim, value_dim, *_ = traits
        self.k, self.finite_k, self.dk, self.v, self.dv = (
            scratch(dtype, _KEY_ROWS, padded(columns, dtype))
            for columns in (head_dim, head_dim, head_dim, value_dim, value_dim)
        )

    def stage(self, k: KVTile, v: KVTile) -> None:
        _, width, head_dim, value_dim, *_ = self._traits
        k.stage(self.k, head_dim, width)
        v.stage(self.v, value_dim, width)
        if self.needs_dq:
            stage(self.finite_k, self.k, k.length, head_dim, width, finite_part)
        if self.needs_dk:
            tiles.clear(self.dk, _KEY_ROWS, round_up(head_dim, width), width)
            tiles.clear(self.dv, _KEY_ROWS, round_up(value_dim, width), width)

    def clear(self, dk: KVTile, dv: KVTile) -> None:
        for key in loop(0, dk.length):
            _clear_row(dk.row(key), self._traits.head_dim, self._traits.width)
            _clear_row(dv.row(key), self._traits.value_dim, self._traits.width)

    def add_to(self, dk: KVTile, dv: KVTile) -> None:
        _, width, head_dim, value_dim, *_ = self._traits
        for key in loop(0, dk.length):
            _add_row(dk.row(key), self.dk[key], head_dim, width)
            _add_row(dv.row(key), self.dv[key], value_dim, width)


class StripState(NamedTuple):
    """For each strip of a block. Both copies of q are scaled."""

    is_staged: Any
    d_out_has_non_finite: Any
    row_max: Tensor
    log_sum: Tensor
    delta: Tensor
    q_transposed: Tensor
    d_out_transposed: Tensor
    finite_q: Tensor
    finite_d_out: Tensor
    dq: Tensor

    @staticmethod
    def strips_in_block(traits: Traits, target: Target) -> int:
        """As many as fill half of L2."""
        columns = 3 * traits.head_dim + 2 * traits.value_dim
        strip_bytes = traits.strip_rows * columns * traits.dtype.itemsize
        return min(max(target.l2_bytes // 2 // strip_bytes, _MIN_STRIPS), MAX_STRIPS)

    @staticmethod
    def allocate(traits: Traits, strips: int) -> "StripState":
        (dtype, _, head_dim, value_dim, *_), rows = traits, traits.strip_rows
        return StripState(
            *(scratch(DType.bool, strips) for _ in range(2)),
            *(scratch(dtype, strips, rows) for _ in range(3)),
            *(scratch(dtype, strips, size, rows) for size in (head_dim, value_dim)),
            *(
                scratch(dtype, strips, round_up(rows, tiles.MAX_ROWS), padded(size, dtype))
                for size in (head_dim, value_dim, head_dim)
            ),
        )


class StripGradients:
    """One strip's staged rows, and their dq. `inputs` are q, d_out, row_max, log_sum and delta."""

    def __init__(self, strip: Strip, states: StripState, inputs: Sequence[Tensor]) -> None:
        self._strip, self._traits, self._inputs = strip, strip.traits, inputs
        self._state = StripState(*(array[strip.number] for array in states))

    def begin(self) -> None:
        self._state.is_staged.store(constant(False, DType.bool))

    def stage(self, scale: Value) -> None:
        """Rows are staged at their first visit, since under a sparse mask most get none."""
        strip, state, (q, d_out, row_max, log_sum, delta) = self._strip, self._state, self._inputs
        (dtype, width, head_dim, value_dim, *_), rows = self._traits, self._traits.strip_rows
        with when(~state.is_staged.load()):
            state.is_staged.store(constant(True, DType.bool))
            strip.locate()
            in_d_out = Detector(dtype, width)
            for lane in loop(0, rows):
                index, exists = strip.indices[lane], lane < strip.height
                # With a row_max of +inf, a lane past the last row gets no weights.
                state.row_max[lane].store(where(exists, row_max[index].load(), math.inf))
                state.log_sum[lane].store(log_sum[index].load())
                state.delta[lane].store(delta[index].load())
                _copy_row(state.finite_q[lane], q[index], head_dim, width, lambda x: x * scale)
                _copy_row(state.finite_d_out[lane], d_out[index], value_dim, width, in_d_out)
            stage(state.q_transposed, state.finite_q.T, head_dim, rows, width)
            stage(state.d_out_transposed, state.finite_d_out.T, value_dim, rows, width)
            stage(state.finite_q, state.finite_q, rows, head_dim, width, finite_part)
            state.d_out_has_non_finite.store(in_d_out.found_any())
            with when(state.d_out_has_non_finite.load()):
                stage(state.finite_d_out, state.finite_d_out, rows, value_dim, width, finite_part)
            tiles.clear(state.dq, round_up(rows, tiles.MAX_ROWS), round_up(head_dim, width), width)

    def visit(
        self,
        in_range: KeyRange,
        kv: StagedKeys,
        scatters: Sequence[Accumulator],
        was_decoded: Value | bool,
    ) -> None:
        strip, mask = self._strip, self._strip.variant.mask_array
        products, d_scores = strip.new_tile(), strip.new_tile()
        p, *slopes = [strip.new_tile(), strip.new_tile()] if strip.variant.score_mod else [products]
        factors = kv.k, self._state.q_transposed, self._traits.head_dim

        def find_products(keys: KeyRange) -> None:
            for like_decode in either(was_decoded):
                multiply = self._multiply_like_decode if like_decode else strip.multiply
                multiply(products, *factors, keys)

        for keys in strip.score(in_range, find_products, products, p, *slopes):
            self._to_probabilities(p, keys)
            if slopes or (mask and mask.dtype.is_float):
                keys = strip.trimmed(keys, p, 0)  # under a bias like ALiBi's, far keys have p = 0
            with when(keys.start < keys.stop):
                self._find_d_scores(d_scores, p, kv.v, keys)
                for scatter in scatters:
                    scatter.add(strip, keys, products, d_scores)
                for key, offset, slope in strip.each(slopes[0], keys) if slopes else ():
                    d_score = d_scores[key, offset].load(strip.lanes)
                    d_scores[key, offset].store(where(d_score == 0, 0, d_score * slope))
                self._add_products(p, d_scores, kv, keys)

    def add_to(self, dq: Tensor, scale: Value, is_first: Value) -> None:
        strip, (_, width, head_dim, *_) = self._strip, self._traits
        for row in loop(strip.top, strip.top + where(is_first, strip.height, 0)):
            _clear_row(dq[strip.matrix.index(row)], head_dim, width)
        for lane in loop(0, where(self._state.is_staged.load(), strip.height, 0)):
            total = dq[strip.indices[lane]]
            _add_row(total, self._state.dq[lane], head_dim, width, lambda x: x * scale)

    def _multiply_like_decode(
        self, out: Tensor, k: Tensor, q: Tensor, head_dim: int, keys: KeyRange
    ) -> None:
        """`Strip.multiply` with the roundings of `decode`: one sum for each lane, added pairwise.

        All the rows of a sequence that `decode` takes fit in the strip's first vector.
        """
        (dtype, width, *_), strip = self._traits, self._strip
        for key in loop(keys.start, keys.stop):
            [cells] = tiles.zero_tile(1, width, dtype, width)
            for first, (_, valid) in vectors(0, head_dim, width):
                assert not isinstance(valid, Value)
                for at, cell in enumerate(cells[:valid]):
                    query = q[first + at, 0].load(strip.lanes)
                    cell.value = fma(query, k[key, first + at].load(), cell.value)
            sums = [cell.value for cell in cells]
            while len(sums) > 1:
                sums = [x + y for x, y in zip(sums[::2], sums[1::2], strict=True)]
            for offset in strip.offsets:
                out[key, offset].store(constant(0, dtype, width) if offset else sums[0])

    def _to_probabilities(self, scores: Tensor, keys: KeyRange) -> None:
        """A p below epsilon cubed becomes 0, since its products would be subnormal, and so slow."""
        strip, limits = self._strip, np.finfo(scores.dtype.numpy)
        row_max, log_sum = strip.load(self._state.row_max), strip.load(self._state.log_sum)
        least = {  # above -inf, even if log_sum is -inf or NaN
            at: larger(row_max[at] + (log_sum[at] + 3 * math.log(limits.eps)), float(limits.min))
            for at in strip.offsets
        }
        for key, offset, score in strip.each(scores, keys):
            p = softmax_weight((score - row_max[offset]) - log_sum[offset])
            scores[key, offset].store(where(score < least[offset], 0, p))

    def _find_d_scores(self, d_scores: Tensor, p: Tensor, v: Tensor, keys: KeyRange) -> None:
        """This also applies dropout to p, which is then only needed for dv."""
        strip, state = self._strip, self._state
        strip.multiply(d_scores, v, state.d_out_transposed, self._traits.value_dim, keys)
        delta, drop = strip.load(state.delta), strip.dropout(keys)
        for key, offset, weight in strip.each(p, keys):
            d_weight = d_scores[key, offset].load(strip.lanes)
            if strip.variant.draw is not None:
                d_weight, spared = map(strip.variant.with_gain, drop(key, offset, d_weight, weight))
                p[key, offset].store(spared)
            d_scores[key, offset].store(where(weight == 0, 0, weight * (d_weight - delta[offset])))

    def _add_products(self, p: Tensor, d_scores: Tensor, kv: StagedKeys, keys: KeyRange) -> None:
        (_, width, head_dim, value_dim, *_), state = self._traits, self._state
        seen, rows = (keys.start, keys.stop), (0, self._strip.height)
        if kv.needs_dk:
            for factors in (p, d_scores):  # the last register tile may reach past the keys
                tiles.clear(factors[keys.stop :], tiles.MAX_ROWS, self._traits.strip_rows, width)
            tiles.add_product(kv.dv, p, state.finite_d_out, seen, rows, value_dim)
            with when(state.d_out_has_non_finite.load()):
                self._add_non_finite_d_out(kv.dv, p, keys)
            tiles.add_product(kv.dk, d_scores, state.finite_q, seen, rows, head_dim)
        if kv.needs_dq:
            tiles.add_product(state.dq, d_scores.T, kv.finite_k, rows, seen, head_dim)

    def _add_non_finite_d_out(self, dv: Tensor, p: Tensor, keys: KeyRange) -> None:
        (_, d_out, *_), (_, width, _, value_dim, *_) = self._inputs, self._traits
        for lane in loop(0, self._strip.height):
            row = d_out[self._strip.indices[lane]]
            for key in loop(keys.start, keys.stop):
                with when(p[key, lane].load() != 0):
                    _add_row(dv[key], row, value_dim, width, non_finite_part)


def _clear_row(row: Tensor, length: int, width: int) -> None:
    for column, lanes in vectors(0, length, width):
        row[column].store(constant(0, row.dtype, width), lanes)


def _copy_row(target: Tensor, source: Tensor, length: int, width: int, adjust: Adjustment) -> None:
    for column, lanes in vectors(0, length, width):
        target[column].store(adjust(source[column].load(lanes).to(target.dtype)))


def _add_row(
    total: Tensor, terms: Tensor, length: int, width: int, adjust: Adjustment = lambda x: x
) -> None:
    for column, lanes in vectors(0, length, width):
        term = adjust(terms[column].load(lanes).to(total.dtype))
        total[column].store(total[column].load(lanes) + term, lanes)
