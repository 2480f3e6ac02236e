"""The arithmetic of attention's masks and of its online softmax, which its kernels share."""

import math
from collections.abc import Sequence

from steelkit._backends.cpu.simd import Index, Tensor, Value, constant, where
from steelkit._backends.cpu.simd.elementary import log, softmax_weight
from steelkit._ir.dtypes import DType


def as_bias(mask_dtype: DType, value: Value) -> Value:
    """What to add to a score, given the mask's value for it as a float."""
    if mask_dtype is not DType.bool:
        return value
    return where(value == 0, constant(-math.inf, value.dtype), 0)


def add_bias(score: Value, bias: Value) -> Value:
    """A score that is masked out becomes -inf even if it was NaN."""
    return where(bias == -math.inf, bias, score + bias)


def weight(score: Value, peak: Value) -> Value:
    """exp(score - peak), which is 0, not NaN, while every score so far is -inf."""
    return softmax_weight(score - where(peak == -math.inf, 0, peak))


def fade(old_peak: Value, peak: Value) -> Value:
    """What brings a sum of weights from one peak to a later one. A sink may make both +inf."""
    return softmax_weight(where(old_peak == peak, 0, old_peak - peak))


def sink_weight(sink: Value, peak: Value) -> Value:
    return where(sink == -math.inf, 0, fade(sink, peak))


def sink_logit(sinks: Tensor | None, head: Index, dtype: DType) -> Value:
    return constant(-math.inf, dtype) if sinks is None else sinks[head].load().to(dtype)


def normaliser(total: Value) -> Value:
    return where(total == 0, 0, 1 / total)


def store_statistics(
    targets: Sequence[Tensor | None], index: tuple[Value, ...], peak: Value, total: Value
) -> None:
    """Store a row's lse, if that is not None, and then its statistics, if there are any."""
    if any(target is not None for target in targets):
        log_sum = log(total)
        for target, value in zip(targets, (peak + log_sum, peak, log_sum, peak), strict=False):
            if target is not None:
                target[index].store(value)
