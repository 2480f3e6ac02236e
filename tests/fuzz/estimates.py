"""What a result must be: a value of higher precision, and how far rounding may take it from that.

The error is infinite where the contract leaves an element *open*, as when a sum overflows in one
order and not in another. Everywhere else, NaNs and infinities must be the reference's.
"""

import itertools
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16, finfo
from support.numerics import HALVES, epsilon, is_float, widened

TF32_SPACING = 2.0**-136  # of its subnormals


class Estimate(NamedTuple):
    value: np.ndarray  # integers and bools are exact, and keep their dtype
    error: np.ndarray
    dtype: np.dtype

    def map(self, rearrange):
        value, error = np.broadcast_arrays(self.value, self.error)
        return Estimate(rearrange(value), rearrange(error), self.dtype)


def precise(x, dtype):
    """`x` with more digits and range than any kernel has for a result of `dtype`."""
    if np.iscomplexobj(x):
        return np.asarray(x, np.complex128)
    if x.dtype in HALVES:
        x = x.astype(np.float32)
    return np.asarray(x, np.longdouble if dtype == np.float64 else np.float64)


def exact(x):
    x = np.asarray(x)
    return Estimate(precise(x, x.dtype) if is_float(x.dtype) else x, np.zeros(()), x.dtype)


def magnitude(x):
    """Of the finite elements. The others bring no rounding error."""
    return np.where(np.isfinite(x), abs(x), 0)


def tiny(dtype):
    return float(finfo(widened(dtype)).tiny)


def may_overflow(size, dtype):
    return size > float(finfo(widened(dtype)).max) / 2


def open_where(condition, error):
    return np.where(condition, np.inf, error)


def rounded(x, dtype):
    return (np.asarray(x, np.float64) if dtype in HALVES else np.asarray(x)).astype(dtype)


def through(function, arguments, dtype, epsilons=0):
    """`function` of Estimates. It must be monotonic in each, within that one's error."""
    value, error = np.asarray(function(*(x.value for x in arguments))), np.zeros(())
    ends = [
        (x.value - x.error, x.value + x.error) if is_float(x.dtype) and x.error.any() else [x.value]
        for x in arguments
    ]
    for corner in itertools.product(*ends) if any(len(pair) == 2 for pair in ends) else ():
        error = np.maximum(error, _distance(function(*corner), value))
    for x in arguments:
        error = open_where(np.isinf(x.error), error)
    if is_float(dtype) and epsilons:
        size = magnitude(value) + error
        error = error + epsilons * epsilon(dtype) * size + tiny(dtype)
        error = open_where(may_overflow(size, dtype), error)
    return Estimate(value, error, np.dtype(dtype))


def _distance(moved, value):
    is_same = (moved == value) | ((moved != moved) & (value != value))
    gap = abs(moved - value) if is_float(value.dtype) else np.inf
    return np.where(is_same, 0, open_where(np.isnan(gap), gap))


def cast(x, dtype):
    """Floats round, or truncate and saturate with NaN as 0. Integers wrap."""
    dtype = np.dtype(dtype)
    if dtype == x.dtype or dtype.kind == "c":
        return x._replace(dtype=dtype)
    if dtype == np.bool:
        is_doubtful = (x.error > 0) & ~(abs(x.value) > x.error) if x.error.any() else False
        return Estimate(x.value != 0, open_where(is_doubtful, 0), dtype)
    if not is_float(dtype):
        return through(lambda value: _to_integer(value, dtype), [x], dtype)
    if dtype in HALVES and (x.dtype == np.float64 or x.dtype.kind in "iu"):
        # NumPy rounds these twice, by way of float32.
        value = precise(x.value, np.float64)
        x = Estimate(value, x.error + epsilon(dtype) * magnitude(value), np.dtype(np.float64))
    return through(lambda value: precise(rounded(value, dtype), dtype), [x], dtype)


def _to_integer(value, dtype):
    if not is_float(value.dtype):
        return value.astype(dtype)
    info = np.iinfo(dtype)
    is_too_high = value >= float(info.max + 1)
    inside = np.where(is_too_high | np.isnan(value), 0, np.maximum(value, float(info.min)))
    return np.where(is_too_high, dtype.type(info.max), inside.astype(dtype))


def traced(x):
    """As a user function sees it: a half is a float32."""
    return x._replace(dtype=np.dtype(np.float32)) if x.dtype in HALVES else x


def dot(backend, a, b, dtype, sizes=None):
    """`a @ b`, accumulated for `dtype`. `sizes` stands for `abs(b)` where its terms may cancel.

    Roundings add like a random walk, but those of equal terms may all go one way. Each term may
    underflow.
    """
    if a.ndim == 1:
        return dot(backend, a[None], b, dtype).map(lambda x: x[..., 0, :] if b.ndim > 1 else x[0])
    if b.ndim == 1:
        return dot(backend, a, b[:, None], dtype).map(lambda x: x[..., 0])
    may_flush = a.dtype == b.dtype == bfloat16 and not backend.uses_triton
    a, b, terms = precise(a, dtype), precise(b, dtype), a.shape[-1]
    size = magnitude(a) @ magnitude(b if sizes is None else sizes)
    epsilons = terms / 2 if (a == a[..., :1]).all() else 2 * np.sqrt(terms)
    error = (epsilons + 4) * epsilon(dtype) * size + terms * tiny(dtype)
    if backend.uses_triton and widened(dtype) == np.float32:
        error = error + _lost_below_tf32(a, b) + _lost_below_tf32(b.mT, a.mT).mT
    if may_flush:
        error = error + _flushed(a, b) + _flushed(b.mT, a.mT).mT
    return traced(Estimate(a @ b, open_where(may_overflow(size, dtype), error), np.dtype(dtype)))


def _lost_below_tf32(a, b):
    """What `a` makes of the bits of `b` that TF32 lacks. An infinity may meet 0 for them."""
    lost = np.fmod(magnitude(b), TF32_SPACING) != 0
    vanishes = np.isinf(a).any(-1, keepdims=True) & lost.any(-2, keepdims=True)
    return open_where(vanishes, TF32_SPACING * (magnitude(a) @ lost))


def _flushed(a, b):
    """What `a` makes of the subnormals of `b`, which a bfloat16 dot instruction takes for 0."""
    lost = np.where(abs(b) < tiny(bfloat16), abs(b), 0)
    return open_where(np.isinf(a).astype(float) @ lost > 0, magnitude(a) @ lost)


def assert_within(got, want):
    """Returns how many elements were not open."""
    __tracebackhide__ = True
    value, error = np.broadcast_arrays(want.value, want.error)
    assert (got.shape, got.dtype) == (value.shape, want.dtype)
    if got.dtype.kind == "c":
        parts = (part(got) for part in (np.real, np.imag))
        values = (Estimate(part(value), error, np.dtype(np.float32)) for part in (np.real, np.imag))
        return min(map(assert_within, parts, values))
    assert not np.isnan(error).any()
    if is_float(got.dtype):
        if got.dtype in HALVES:  # the reference rounds twice
            error = error + epsilon(got.dtype) * magnitude(value)
        low, high = (rounded(value + side * error, got.dtype) for side in (-1, 1))
        right = ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(value))
    else:
        right = (got.view(np.uint8) if got.dtype == np.bool else got) == value
    wrong = np.argwhere(~(right | np.isinf(error)))
    lines = [
        f"  at {index}: got {got[index]!s}, want {value[index]!s} within {error[index]:.3g}"
        for index in map(tuple, wrong[:5].tolist())
    ]
    assert not lines, "\n".join([f"{len(wrong)} of {got.size} elements are wrong", *lines])
    return int(np.isfinite(error).sum())
