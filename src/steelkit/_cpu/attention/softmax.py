"""The arithmetic of attention's masks and of its online softmax, which its kernels share."""

import math

from steelkit._cpu.simd import Index, Tensor, Value, constant, where
from steelkit._cpu.simd.elementary import log, softmax_weight
from steelkit._dtypes import DType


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


def sink_logit(sinks: Tensor | None, head: Index, dtype: DType) -> Value:
    return constant(-math.inf, dtype) if sinks is None else sinks[head].load().to(dtype)


def normaliser(total: Value) -> Value:
    return where(total == 0, 0, 1 / total)


def log_sum_exp(peak: Value, total: Value) -> Value:
    return peak + log(total)
