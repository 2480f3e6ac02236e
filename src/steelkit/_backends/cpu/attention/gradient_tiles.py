"""Where a strip of rows meets a tile of keys in attention's backward pass. That is five products:

    p.T = exp(k @ q.T - row_max - log_sum)      d_score.T = p.T * (v @ d_out.T - baseline)
    dv += p.T @ d_out                           dk += d_score.T @ q           dq += d_score @ k

The first two have a query in each lane, and the others run along the head. So q and d_out are
staged both ways round, and no tile of scores is ever transposed.

The last three take only the finite parts of d_out, q and k: see `non_finite`. The rest of q and k
is never needed, since where it is seen it has made the scores NaN already.

Bound by the FMA units; the exponentials add about 4 / depth to their work.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention.non_finite import Detector, finite_part, non_finite_part
from steelkit._backends.cpu.attention.scatters import Sums
from steelkit._backends.cpu.attention.strips import (
    KEY_TILE,
    MAX_STRIPS,
    Block,
    Keys,
    Setting,
    Strip,
)
from steelkit._backends.cpu.panels import Adjustment, padded, stage
from steelkit._backends.cpu.simd import (
    Tensor,
    Value,
    constant,
    fma,
    larger,
    loop,
    scratch,
    vectors,
    when,
    where,
)
from steelkit._backends.cpu.simd.elementary import softmax_weight
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType

_KEY_ROWS = KEY_TILE + tiles.MAX_ROWS  # room for a register tile that starts at the last key
_MIN_STRIPS = 2


class KeyTile:
    """A staged tile of keys and values, and one block's share of their gradients."""

    def __init__(self, setting: Setting, for_queries: bool, for_keys: bool) -> None:
        self._setting, self.for_queries, self.for_keys = setting, for_queries, for_keys
        dtype, _, depth, value_depth, *_ = setting
        self.k, self.finite_k, self.dk, self.v, self.dv = (
            scratch(dtype, _KEY_ROWS, padded(columns, dtype))
            for columns in (depth, depth, depth, value_depth, value_depth)
        )

    def stage(self, k: Tensor, v: Tensor, count: Value) -> None:
        _, width, depth, value_depth, *_ = self._setting
        stage(self.k, k, count, depth, width)
        stage(self.v, v, count, value_depth, width)
        if self.for_queries:
            stage(self.finite_k, self.k, count, depth, width, finite_part)
        if self.for_keys:
            tiles.clear(self.dk, _KEY_ROWS, round_up(depth, width), width)
            tiles.clear(self.dv, _KEY_ROWS, round_up(value_depth, width), width)

    def add_to(self, dk: Tensor, dv: Tensor, count: Value) -> None:
        _, width, depth, value_depth, *_ = self._setting
        for key in loop(0, count):
            _add_row(dk[key], self.dk[key], depth, width)
            _add_row(dv[key], self.dv[key], value_depth, width)


class RowState(NamedTuple):
    """For each strip of a block. Both copies of q are scaled."""

    is_staged: Tensor
    d_out_has_rest: Tensor
    row_max: Tensor
    log_sum: Tensor
    baseline: Tensor
    q_transposed: Tensor
    d_out_transposed: Tensor
    finite_q: Tensor
    finite_d_out: Tensor
    dq: Tensor

    @staticmethod
    def strips_in_block(setting: Setting, target: Target) -> int:
        columns = 3 * setting.depth + 2 * setting.value_depth
        strip_bytes = setting.strip_rows * columns * setting.dtype.itemsize
        return min(max(target.l2_bytes // 2 // strip_bytes, _MIN_STRIPS), MAX_STRIPS)

    @staticmethod
    def allocate(setting: Setting, strips: int) -> "RowState":
        (dtype, _, depth, value_depth, *_), rows = setting, setting.strip_rows
        return RowState(
            *(scratch(DType.bool, strips) for _ in range(2)),
            *(scratch(dtype, strips, rows) for _ in range(3)),
            *(scratch(dtype, strips, size, rows) for size in (depth, value_depth)),
            *(
                scratch(dtype, strips, round_up(rows, tiles.MAX_ROWS), padded(size, dtype))
                for size in (depth, value_depth, depth)
            ),
        )


class RowTile:
    """One strip's staged rows, and their dq."""

    def __init__(
        self, block: Block, strip: Strip, states: RowState, inputs: Sequence[Tensor]
    ) -> None:
        """`inputs` are q, d_out, row_max, log_sum and the baseline."""
        self._rows, self._inputs = block.rows, inputs
        self._setting, self._rules, self._strip = block.setting, block.rules, strip
        self._state = RowState(*(array[strip.index] for array in states))
        self._is_staged = states.is_staged[strip.index]
        self._d_out_has_rest = states.d_out_has_rest[strip.index]

    def begin(self) -> None:
        self._is_staged.store(constant(False, DType.bool))

    def stage(self, scale: Value) -> None:
        """This waits for the first visit, since under a sparse mask most turns have none."""
        strip, state, (q, d_out, row_max, log_sum, baseline) = (
            self._strip,
            self._state,
            self._inputs,
        )
        (dtype, width, depth, value_depth, *_), rows = self._setting, self._setting.strip_rows
        with when(~self._is_staged.load()):
            self._is_staged.store(constant(True, DType.bool))
            strip.locate()
            in_d_out = Detector(dtype, width)
            for lane in loop(0, rows):
                place = strip.place(lane)
                # A lane past the last row gets no weights.
                state.row_max[lane].store(
                    where(lane < strip.height, row_max[place].load(), math.inf)
                )
                state.log_sum[lane].store(log_sum[place].load())
                state.baseline[lane].store(baseline[place].load())
                _copy_row(state.finite_q[lane], q[place], depth, width, lambda x: x * scale)
                _copy_row(state.finite_d_out[lane], d_out[place], value_depth, width, in_d_out)
            stage(state.q_transposed, state.finite_q.T, depth, rows, width)
            stage(state.d_out_transposed, state.finite_d_out.T, value_depth, rows, width)
            stage(state.finite_q, state.finite_q, rows, depth, width, finite_part)
            self._d_out_has_rest.store(in_d_out.found_any())
            with when(self._d_out_has_rest.load()):
                stage(state.finite_d_out, state.finite_d_out, rows, value_depth, width, finite_part)
            tiles.clear(state.dq, round_up(rows, tiles.MAX_ROWS), round_up(depth, width), width)

    def visit(
        self, in_reach: Keys, tile: KeyTile, scatters: Sequence[Sums], was_decoded: bool
    ) -> None:
        strip, (_, mask, functions, _) = self._strip, self._rules
        products, d_scores = strip.new_tile(), strip.new_tile()
        p, *slopes = [strip.new_tile(), strip.new_tile()] if functions.score_mod else [products]
        multiply = self._multiply_as_decode if was_decoded else self._multiply
        find_products = functools.partial(multiply, products, tile.k)
        for keys in strip.score(in_reach, find_products, products, p, *slopes):
            self._to_probabilities(p, keys)
            if functions.score_mod or (mask and mask.dtype.is_float):
                keys = strip.trimmed(keys, p, 0)  # a bias such as ALiBi's leaves far keys nothing
            with when(keys.start < keys.stop):
                self._find_d_scores(d_scores, p, tile.v, keys)
                for scatter in scatters:
                    scatter.add(strip, keys, products, d_scores)
                for key, offset, slope in strip.each(slopes[0], keys) if slopes else ():
                    d_score = d_scores[key, offset].load(strip.lanes)
                    d_scores[key, offset].store(where(d_score == 0, 0, d_score * slope))
                self._add_products(p, d_scores, tile, keys)

    def add_to(self, dq: Tensor, scale: Value, is_first: Value) -> None:
        strip, (_, width, depth, *_) = self._strip, self._setting
        for row in loop(strip.top, strip.top + where(is_first, strip.height, 0)):
            batch, head, position = self._rows.index(row)
            tiles.clear(dq[batch, head, position:], 1, depth, width)
        for lane in loop(0, where(self._is_staged.load(), strip.height, 0)):
            _add_row(dq[strip.place(lane)], self._state.dq[lane], depth, width, lambda x: x * scale)

    def _multiply(self, products: Tensor, k: Tensor, keys: Keys) -> None:
        self._strip.multiply(products, keys, k, self._state.q_transposed, self._setting.depth)

    def _multiply_as_decode(self, products: Tensor, k: Tensor, keys: Keys) -> None:
        """With the roundings of `decode`, which has a sum for each lane, and adds those in pairs.

        Its rows fit in the strip's first vector.
        """
        (dtype, width, depth, *_), strip, q = self._setting, self._strip, self._state.q_transposed
        for key in loop(keys.start, keys.stop):
            [cells] = tiles.zero_tile(1, width, dtype, width)
            for first, (_, valid) in vectors(0, depth, width):
                assert not isinstance(valid, Value)
                for at, cell in enumerate(cells[:valid]):
                    query = q[first + at, 0].load(strip.lanes)
                    cell.value = fma(query, k[key, first + at].load(), cell.value)
            sums = [cell.value for cell in cells]
            while len(sums) > 1:
                sums = [x + y for x, y in zip(sums[::2], sums[1::2], strict=True)]
            for offset in strip.offsets:
                products[key, offset].store(constant(0, dtype, width) if offset else sums[0])

    def _to_probabilities(self, scores: Tensor, keys: Keys) -> None:
        """One below epsilon cubed counts as 0: its products would be subnormal, which is slow."""
        strip, limits = self._strip, np.finfo(scores.dtype.numpy)
        row_max, log_sum = (
            {offset: array[offset].load(strip.lanes) for offset in strip.offsets}
            for array in (self._state.row_max, self._state.log_sum)
        )
        least = {  # above -inf, even if log_sum is -inf or NaN
            at: larger(row_max[at] + (log_sum[at] + 3 * math.log(limits.eps)), float(limits.min))
            for at in strip.offsets
        }
        for key, offset, score in strip.each(scores, keys):
            p = softmax_weight((score - row_max[offset]) - log_sum[offset])
            scores[key, offset].store(where(score < least[offset], 0, p))

    def _find_d_scores(self, d_scores: Tensor, p: Tensor, values: Tensor, keys: Keys) -> None:
        strip, state = self._strip, self._state
        strip.multiply(d_scores, keys, values, state.d_out_transposed, self._setting.value_depth)
        baseline = {offset: state.baseline[offset].load(strip.lanes) for offset in strip.offsets}
        for key, offset, weight in strip.each(p, keys):
            d_weight = d_scores[key, offset].load(strip.lanes) - baseline[offset]
            d_scores[key, offset].store(where(weight == 0, 0, weight * d_weight))

    def _add_products(self, p: Tensor, d_scores: Tensor, tile: KeyTile, keys: Keys) -> None:
        (_, width, depth, value_depth, *_), state = self._setting, self._state
        seen, rows = (keys.start, keys.stop), (0, self._strip.height)
        if tile.for_keys:
            for factors in (p, d_scores):  # the last register tile may reach past the keys
                tiles.clear(factors[keys.stop :], tiles.MAX_ROWS, self._setting.strip_rows, width)
            tiles.add_product(tile.dv, p, state.finite_d_out, seen, rows, value_depth)
            with when(self._d_out_has_rest.load()):
                self._add_rest_of_d_out(tile.dv, p, keys)
            tiles.add_product(tile.dk, d_scores, state.finite_q, seen, rows, depth)
        if tile.for_queries:
            tiles.add_product(state.dq, d_scores.T, tile.finite_k, rows, seen, depth)

    def _add_rest_of_d_out(self, dv: Tensor, p: Tensor, keys: Keys) -> None:
        (_, d_out, *_), (_, width, _, value_depth, *_) = self._inputs, self._setting
        for lane in loop(0, self._strip.height):
            row = d_out[self._strip.place(lane)]
            for key in loop(keys.start, keys.stop):
                with when(p[key, lane].load() != 0):
                    _add_row(dv[key], row, value_depth, width, non_finite_part)


def _copy_row(target: Tensor, source: Tensor, length: int, width: int, adjust: Adjustment) -> None:
    for column, lanes in vectors(0, length, width):
        target[column].store(adjust(source[column].load(lanes).to(target.dtype)))


def _add_row(
    total: Tensor, terms: Tensor, length: int, width: int, adjust: Adjustment = lambda x: x
) -> None:
    for column, lanes in vectors(0, length, width):
        term = adjust(terms[column].load(lanes).to(total.dtype))
        total[column].store(total[column].load(lanes) + term, lanes)
