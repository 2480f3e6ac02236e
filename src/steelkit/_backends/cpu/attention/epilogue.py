"""The end of the forward pass: merges splits of the keys, normalises rows, and stores the results.

The *partial* of a split holds its unnormalised output row, then its row_max, then its row_sum.
`merge_splits` is bound by reading the partials, which are small and in cache.
"""

import math
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.pieces import locate
from steelkit._backends.cpu.attention.score_matrix import RowIndex
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, vectors
from steelkit._backends.simd.elementary import log
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Index, Value, Variable, constant, where
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem


class Epilogue:
    """For one sequence."""

    @staticmethod
    def arguments(problem: AttentionProblem) -> tuple[Any, ...]:
        gain = problem.dropout and problem.dropout.gain
        return problem.sinks, gain, problem.out, problem.lse, *problem.statistics

    def __init__(
        self, arguments: Sequence[Any], layout: KVLayout, value_dim: Index, width: int
    ) -> None:
        self._sinks, self._gain, *outputs = arguments
        self._out, *self._statistics = (x and layout.of_queries(x) for x in outputs)
        self._value_dim, self._width = value_dim, width

    def sink(self, head: Value, dtype: DType) -> Value:
        return self._sinks[head].load().to(dtype) if self._sinks else constant(-math.inf, dtype)

    def store(self, index: RowIndex, unnormalised: Tensor, row_max: Value, row_sum: Value) -> None:
        factor = where(row_sum == 0, 0, 1 / row_sum)
        if self._gain is not None:
            factor *= self._gain.to(factor.dtype)
        for column, lanes in vectors(0, self._value_dim, self._width):
            self._out[*index, column].store(unnormalised[column].load(lanes) * factor, lanes)
        if any(self._statistics):
            log_sum = log(row_sum)
            values = row_max + log_sum, row_max, log_sum, row_max  # in the order of `arguments`
            for target, value in zip(self._statistics, values, strict=False):
                if target is not None:
                    target[index].store(value)

    def merge(self, index: RowIndex, partials: Tensor, splits: Index) -> None:
        """Merge a row's partials, in order, into the first, and store it."""
        maxima, sums = partials.T[self._value_dim], partials.T[self._value_dim + 1]
        sink = self.sink(index[0], partials.dtype)
        row_max, row_sum = Variable(sink), Variable(softmax.sink_weight(sink, sink))
        for split in loop(0, splits):
            row_max.value, add = softmax.joined(row_max.value, maxima[split].load())
            row_sum.value = add(row_sum.value, sums[split].load())
            for column, lanes in vectors(0, self._value_dim, self._width):
                total = where(split > 0, partials[0, column].load(lanes), 0)
                partials[0, column].store(add(total, partials[split, column].load(lanes)), lanes)
        self.store(index, partials[0], row_max.value, row_sum.value)


@kernel
def merge_splits(
    item: Value,
    pieces: Sequence[Any],
    sizes: Sequence[Any],
    kv_layout: Sequence[Any],
    partials: Tensor,
    outputs: Sequence[Any],
    *,
    width: int,
) -> None:
    """An item is one query head of a sequence. Listed splits have one each; the first merges."""
    (batch, head, number, listed, first), (splits, value_dim) = locate(item, pieces), sizes
    splits, first = (listed, first) if splits is None else (splits, batch * splits)
    layout = KVLayout(kv_layout, batch)
    for position in loop(0, where(number == 0, layout.queries, 0)):
        own = partials[first:, head, position]
        Epilogue(outputs, layout, value_dim, width).merge((head, position), own, splits)
