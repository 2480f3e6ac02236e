"""Random inputs, and comparisons of every element with a reference of higher precision."""

import numpy as np
from ml_dtypes import bfloat16, finfo, float8_e4m3fn, float8_e5m2

FLOAT8 = [float8_e4m3fn, float8_e5m2]
HALVES = [np.float16, bfloat16]
FLOATS = [*HALVES, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
DTYPES = [np.bool, *INTEGERS, *FLOATS]

# The promised errors of float32 sums, 1e-6 and 1e-5 of the sum of magnitudes, as multiples of
# epsilon, so that float64 is held to the same standard.
SUM_EPSILONS = 1e-6 / 2**-23
CUMSUM_EPSILONS = 1e-5 / 2**-23


def is_float(dtype):
    return np.dtype(dtype).kind not in "biu"


def widened(dtype):
    """The type in which floats of `dtype` are computed."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def epsilon(dtype):
    """The relative spacing of the type in which `dtype` is computed: two rounding errors."""
    return float(finfo(widened(dtype)).eps)


def wide(x):
    return np.asarray(x, np.float64)


def sample(rng, shape, dtype=np.float32):
    """Standard normal floats, integers from their whole range, or fair bools."""
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    lowest, highest = (0, 1) if dtype == np.bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(rng.integers(lowest, highest, shape, dtype, endpoint=True))


def dot_error(a, b, dtype):
    """A bound on the rounding error of `a @ b`, accumulated for a result of `dtype`.

    Each of k additions is off by at most half an epsilon of the sum of magnitudes. With random
    signs those errors add like a random walk, to sqrt(k). The 4 covers products and conversions.
    """
    return (np.sqrt(a.shape[-1]) + 4) * epsilon(dtype) * (abs(wide(a)) @ abs(wide(b)))


def assert_close(got, want, error, dtype):
    """`got` is of `dtype`, and is the rounding of a value within `error` of `want`.

    NaNs and infinities must be where they are in `want`.
    """
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, np.dtype(dtype))
    info = finfo(dtype)
    with np.errstate(all="ignore"):
        rounding = np.maximum((abs(want) + error) * float(info.eps), float(info.smallest_subnormal))
        bound = error + rounding / 2
        right = np.isfinite(want) & (abs(wide(got) - want) <= bound)
        right |= _same(wide(got), wide(wide(want).astype(dtype)))
    _report(right, got, want, np.broadcast_to(bound, want.shape))


def assert_equal(got, want, dtype=None):
    """`got` has the shape and values of `want`, and its dtype unless `dtype` names another."""
    want = np.asarray(want, dtype)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.dtype == np.bool:
        got, want = got.view(np.uint8), want.view(np.uint8)
    _report(_same(got, want), got, want, np.zeros(want.shape))


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    bits = f"u{got.itemsize}"
    _report(got.view(bits) == want.view(bits), got, want, np.zeros(want.shape))


def _same(x, y):
    with np.errstate(invalid="ignore"):
        return (x == y) | ((x != x) & (y != y))


def _report(right, got, want, bound):
    __tracebackhide__ = True
    if not np.all(right):
        wrong = np.argwhere(~right)
        lines = [
            f"  at {index}: got {got[index]!s}, want {want[index]!s} within {bound[index]:.3g}"
            for index in map(tuple, wrong[:8].tolist())
        ]
        raise AssertionError("\n".join([f"{len(wrong)} of {got.size} elements are wrong", *lines]))


def roundings(terms, dtype=np.float32):
    """Those of `dot_error`. The gradient of an epilogue is also rounded to the matrices' type."""
    return np.sqrt(terms) + 8 + float(finfo(dtype).eps) / epsilon(dtype)
