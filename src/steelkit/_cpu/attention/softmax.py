"""What the attention kernels share: the rows that read one key head, and the online softmax."""

import math
from collections.abc import Sequence

from steelkit._cpu.simd import Index, Tensor, Value, constant, larger, smaller, where
from steelkit._cpu.simd.elementary import log, softmax_weight
from steelkit._dtypes import DType


class QueryRows:
    """All the queries that read one key head, as rows: by position first, then by head.

    Folding the heads in lets grouped heads share each reading of the keys and values.
    """

    def __init__(
        self, batch: Value, key_head: Value, group: Value, band: Sequence[Value], keys: Value
    ) -> None:
        self._batch, self._key_head, self._group = batch, key_head, group
        self._band, self._keys = band, keys

    def position(self, row: Value) -> Value:
        return row // self._group

    def head(self, row: Value) -> Value:
        return self._key_head * self._group + row % self._group

    def index(self, row: Value) -> tuple[Value, Value, Value]:
        """The row's place in q, the mask and the results."""
        return self._batch, self.head(row), self.position(row)

    def seen_by_any(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The start and stop of the keys that the band shows to some row from `first` to `last`."""
        lowest, highest = self._band
        start, stop = self.position(first) + lowest, self.position(last) + highest + 1
        return larger(start, 0), smaller(stop, self._keys)

    def seen_by_all(self, first: Value, last: Value) -> tuple[Value, Value]:
        return self.seen_by_any(last, first)


def as_bias(mask_dtype: DType, value: Value) -> Value:
    """What to add to a score, given the mask's value for it as a float."""
    return (
        where(value == 0, constant(-math.inf, value.dtype), 0)
        if mask_dtype is DType.bool
        else value
    )


def add_bias(score: Value, bias: Value) -> Value:
    """A score that is masked out becomes -inf even if it was NaN."""
    return where(bias == -math.inf, bias, score + bias)


def weight(score: Value, peak: Value) -> Value:
    """exp(score - peak), which is 0, not NaN, while every score so far is -inf."""
    return softmax_weight(score - where(peak == -math.inf, 0, peak))


def sink_logit(sinks: Tensor | None, head: Index, dtype: DType) -> Value:
    return constant(-math.inf, dtype) if sinks is None else sinks[head].load().to(dtype)


def normaliser(total: Value) -> Value:
    return where(total == 0, 0, 1 / total)


def log_sum_exp(peak: Value, total: Value) -> Value:
    return peak + log(total)
