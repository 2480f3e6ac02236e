"""The arithmetic of masking and of the online softmax, which all attention kernels share."""

import math
from collections.abc import Callable

from steelkit._backends.simd.elementary import softmax_weight
from steelkit._backends.simd.values import Value, constant, fma, larger, where
from steelkit._ir.dtypes import DType


def as_bias(mask_dtype: DType, value: Value) -> Value:
    """What to add to a score, given the mask's value for it as a float."""
    if mask_dtype is not DType.bool:
        return value
    return where(value == 0, constant(-math.inf, value.dtype), 0)


def add_bias(score: Value, bias: Value) -> Value:
    """A score that is masked out becomes -inf even if it was NaN."""
    return where(bias == -math.inf, bias, score + bias)


def weight(score: Value, row_max: Value) -> Value:
    """exp(score - row_max). It is 0, and not NaN, while every score so far is -inf."""
    return softmax_weight(score - where(row_max == -math.inf, 0, row_max))


def correction(old_max: Value, new_max: Value) -> Value:
    """The factor that rescales sums when row_max grows. A sink may make both +inf."""
    return softmax_weight(where(old_max == new_max, 0, old_max - new_max))


def joined(row_max: Value, split_max: Value) -> tuple[Value, Callable[[Value, Value], Value]]:
    """The next row_max, and a function that adds a split's sum to that of all before it."""
    new_max = larger(split_max, row_max)
    earlier, own = correction(row_max, new_max), weight(split_max, new_max)
    return new_max, lambda total, term: fma(term, own, total * earlier)


def sink_weight(sink: Value, row_max: Value) -> Value:
    return where(sink == -math.inf, 0, correction(sink, row_max))
