"""Each family computed the obvious way in higher precision, with a bound on a kernel's error.

A `check_` function runs one call on a back end, and compares every element of its result.
"""

import functools

import numpy as np
from ml_dtypes import finfo

import steelkit as sk
from support.numerics import (
    CUMSUM_EPSILONS,
    HALVES,
    SUM_EPSILONS,
    assert_close,
    assert_equal,
    dot_error,
    epsilon,
    is_float,
    sample,
    wide,
    widened,
)

# The error of a few exponentials and a logarithm, at a few ulps each.
APPROXIMATION_ERROR = 2e-5  # relative, of the GPU's approximate instructions
EXP_EPSILONS = 16


def check_matmul(backend, a, b, **options):
    natural = backend.promote(a.dtype, b.dtype)
    got = backend.run(sk.matmul, a, b, **options)
    assert_close(got, wide(a) @ wide(b), dot_error(a, b, natural), options.get("dtype", natural))


def masked_product(a, b, block_size, mask_out=None, mask_lhs=None, mask_rhs=None):
    """The dense product of the masked operands, masked in turn, and its error bound."""
    dtype = np.promote_types(widened(a.dtype), widened(b.dtype))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def masked(x, mask):
        if mask is None:
            return x
        *_, rows, columns = x.shape
        blocks = np.broadcast_to(mask, (*batch, -(-rows // block_size), -(-columns // block_size)))
        factors = wide(blocks).repeat(block_size, -2).repeat(block_size, -1)[..., :rows, :columns]
        return np.where(factors != 0, x, 0) * factors

    a, b = masked(wide(a), mask_lhs), masked(wide(b), mask_rhs)
    return masked(a @ b, mask_out), abs(masked(dot_error(a, b, dtype), mask_out))


def check_masked(backend, a, b, block_size, out=None, **masks):
    got = backend.run(sk.block_masked_mm, a, b, block_size, **masks, out=out)
    assert_close(got, *masked_product(a, b, block_size, **masks), backend.promote(a.dtype, b.dtype))


def qkv(
    rng, queries, keys, dtype=np.float32, batch=1, heads=2, key_heads=1, head_dim=32, width=None
):
    return (
        sample(rng, (batch, heads, queries, head_dim), dtype),
        sample(rng, (batch, key_heads, keys, head_dim), dtype),
        sample(rng, (batch, key_heads, keys, width or head_dim), dtype),
    )


class Clamped:
    """An operand as attention's functions index it."""

    def __init__(self, array):
        self.array = array if array.dtype not in HALVES else array.astype(np.float32)

    def __getitem__(self, indices):
        def clamped(index, size):
            index = np.asarray(index).astype(object)  # so that nothing wraps
            return np.asarray(np.clip(np.where(index < 0, index + size, index), 0, size - 1), int)

        indices = indices if isinstance(indices, tuple) else (indices,)
        return self.array[tuple(map(clamped, indices, self.array.shape))]


def dropout_factors(shape, dropout_p=0.0, seed=None, query_offset=None, first_batch=0, **_):
    """What each weight is multiplied by. This pins the draws, on which a saved seed relies."""
    if not dropout_p:
        return np.ones((1, 1, 1, 1))

    def scrambled(bits):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ bits >> shift) * np.uint32(factor)
        return bits

    offset = shape[3] - shape[2] if query_offset is None else query_offset
    positions = function_inputs(shape, offset, (), first_batch)
    b, h, i, j = (x.astype(np.uint32) * np.uint32(0x9E3779B9) for x in positions)
    high, low = map(np.uint32, divmod(int(np.ravel(seed)[0]) % 2**64, 2**32))
    sequence = scrambled(low + b) ^ high
    draws = (scrambled(scrambled(~sequence + h) ^ i) | 1) * (scrambled(sequence + j) | 1)
    is_spared = draws.view(np.int32) >= np.float64(round(dropout_p * 2**32) - 2**31)
    return is_spared / (1 - dropout_p or 1)


def function_inputs(shape, query_offset, operands, first_batch=0):
    """b, h, i, j and the operands, for all scores at once."""
    b, h, i, j = np.indices(shape, np.int32, sparse=True)
    return (
        b + first_batch,
        h,
        i + query_offset,
        j,
        *(Clamped(np.asarray(x)) if np.ndim(x) else x for x in operands),
    )


def attention(
    q,
    k,
    v,
    scale=None,
    mask=None,
    window_size=-1,
    sinks=None,
    query_offset=None,
    score_mod=None,
    operands=(),
    first_batch=0,
    dropout_p=0.0,
    seed=None,
):
    """The probabilities before dropout, the lse, and the magnitude of each row's summed scores.

    A score_mod must not enlarge the error of a score. b counts from `first_batch`.
    """
    queries, keys = q.shape[2], k.shape[2]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    q, k = wide(q), wide(k).repeat(q.shape[1] // k.shape[1], axis=1).swapaxes(2, 3)
    scores, magnitudes = scale * (q @ k), abs(scale) * (abs(q) @ abs(k))

    offset = keys - queries if query_offset is None else query_offset
    if score_mod is not None or callable(mask):
        inputs = function_inputs(scores.shape, offset, operands, first_batch)
    if score_mod is not None:
        changed = score_mod(scores, *inputs)
        scores = np.broadcast_to(wide(np.asarray(changed)), scores.shape)
        magnitudes = magnitudes + abs(scores)
    if callable(mask):
        mask = np.asarray(mask(*inputs), bool)

    i, j = np.arange(queries)[:, None] + offset, np.arange(keys)
    kept = scores != -np.inf
    if window_size != -1:
        kept &= abs(i - j) < window_size
    if isinstance(mask, str):
        kept &= j <= i
    elif mask is not None and mask.dtype == np.bool:
        kept &= mask
    elif mask is not None:
        kept &= wide(mask) != -np.inf
        scores, magnitudes = scores + wide(mask), magnitudes + abs(wide(mask))

    scores = np.where(kept, scores, -np.inf)
    lse = np.logaddexp.reduce(scores.astype(np.longdouble), axis=-1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, wide(sinks)[:, None])
    probabilities = np.where(kept, wide(np.exp(scores - lse[..., None])), 0)
    return probabilities, wide(lse), np.where(probabilities > 0, magnitudes, 0).max(-1, initial=0)


def _weighted_sums(probabilities, values):
    """probabilities @ values, except that 0 times a NaN or an infinity is 0."""
    sums = probabilities @ np.where(np.isfinite(values), values, 0)
    for special in (np.inf, -np.inf, np.nan):
        is_there = np.isnan(values) if np.isnan(special) else values == special
        if is_there.any():
            sums += np.where(probabilities @ is_there > 0, special, 0)
    return sums


def check_attention(backend, q, k, v, return_lse=False, **options):
    dtype = functools.reduce(backend.promote, (q.dtype, k.dtype, v.dtype))
    got = backend.run(sk.scaled_dot_product_attention, q, k, v, return_lse=return_lse, **options)
    assert_attention(backend, got if return_lse else [got], dtype, q, k, v, **options)
    return got


@np.errstate(invalid="ignore", over="ignore")
def assert_attention(backend, got, dtype, q, k, v, **options):
    """Scores that are off by d move the lse by at most d, and each probability by 2d of itself.

    `got` has the result, and perhaps the lse.
    """
    probabilities, lse, magnitudes = attention(q, k, v, **options)
    probabilities = probabilities * dropout_factors(probabilities.shape, **options)
    values = wide(v).repeat(q.shape[1] // v.shape[1], axis=1)
    score_error = (np.sqrt(q.shape[3]) + 4) * epsilon(dtype) * magnitudes
    if backend.uses_triton and dtype in HALVES and options.get("score_mod"):
        score_error += APPROXIMATION_ERROR * magnitudes
    sum_error = (np.sqrt(k.shape[2]) + EXP_EPSILONS) * epsilon(dtype)
    error = 2 * (score_error + sum_error)[..., None] * _weighted_sums(probabilities, abs(values))
    if backend.uses_triton and dtype in HALVES:  # probabilities are rounded to the half
        spacing = np.maximum(probabilities * float(finfo(dtype).eps), _subnormal(dtype))
        error += _weighted_sums(np.where(probabilities > 0, spacing / 2, 0), abs(values))

    assert_close(got[0], _weighted_sums(probabilities, values), error, dtype)
    if len(got) > 1:
        lse_error = score_error + sum_error + 2 * epsilon(dtype) * abs(lse)
        assert_close(got[1], lse, lse_error, widened(dtype))


def _subnormal(dtype):
    return float(finfo(dtype).smallest_subnormal)


def sample_for(name, rng, shape, dtype=np.float32):
    """Input on which every element matters to the reduction or scan called `name`."""
    x = sample(rng, shape, dtype)
    if name in ("prod", "cumprod") and is_float(dtype):  # neither overflows nor vanishes
        return np.asarray(np.sign(wide(x)) * np.exp(wide(sample(rng, shape)) / 64)).astype(dtype)
    if name in ("prod", "cumprod") and dtype != np.bool:  # odd numbers never wrap to 0
        return np.asarray(x | 1)
    if name in ("all", "any"):  # some rows have an exception, and some have none
        is_zero = (rng.random(shape) < 1 / max(x.shape, default=1)) == (name == "all")
        return np.where(is_zero, np.zeros_like(x), np.where(x == 0, np.ones_like(x), x))
    return x


def extended(x):
    """Floats with more precision than any kernel's, where the platform has such a type."""
    return wide(x).astype(np.longdouble) if x.dtype == np.float64 else wide(x)


def _log_sum_error(x, lse, sum_epsilons, dtype):
    """The relative error of the sum, and the roundings of `x - peak` and `peak + log(sum)`."""
    largest = abs(x[np.isfinite(x)]).max(initial=0)
    return epsilon(dtype) * (sum_epsilons + EXP_EPSILONS + 2 * largest + abs(lse))


def _float_dtype(x):
    return x.dtype if is_float(x.dtype) else np.dtype(np.float32)


def _log_sum_exp(x, axis, keepdims):
    peak = np.max(x, axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.sum(np.exp(x - peak), axis, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axis)


@np.errstate(all="ignore")
def check_reduction(backend, name, x, axis=None, keepdims=False, **options):
    got = backend.run(getattr(sk, name), x, axis, keepdims, **options)
    axes = {"axis": tuple(axis) if isinstance(axis, list) else axis, "keepdims": keepdims}
    if name == "logsumexp":
        want, dtype = _log_sum_exp(extended(x), **axes), _float_dtype(x)
        assert_close(got, want, _log_sum_error(wide(x), want, SUM_EPSILONS, dtype), dtype)
    elif name in ("all", "any"):
        assert_equal(got, getattr(np, name)(wide(x) != 0, **axes))
    elif name in ("min", "max"):
        assert_equal(got, getattr(np, name)(wide(x) if is_float(x.dtype) else x, **axes), x.dtype)
    elif not is_float(x.dtype):
        assert_equal(got, getattr(np, name)(x, dtype=backend.total_dtype(name, x.dtype), **axes))
    elif name == "sum":
        error = SUM_EPSILONS * epsilon(x.dtype) * np.sum(abs(wide(x)), **axes)
        assert_close(got, np.sum(extended(x), **axes), error, x.dtype)
    else:  # each factor of a product adds one relative rounding error
        want = np.prod(extended(x), **axes)
        assert_close(got, want, x.size / max(want.size, 1) * epsilon(x.dtype) * abs(want), x.dtype)


@np.errstate(all="ignore")
def check_softmax(backend, x, axis=None, **options):
    """The error of the lse is a relative error of the result, which may flush subnormals."""
    got = backend.run(sk.softmax, x, axis, **options)
    dtype = _float_dtype(x)
    shifted = extended(x) - np.max(extended(x), axis, keepdims=True, initial=-np.inf)
    want = np.exp(shifted - _log_sum_exp(shifted, axis, keepdims=True))
    relative = _log_sum_error(shifted, 0, SUM_EPSILONS, dtype)
    assert_close(got, want, relative * want + float(finfo(widened(dtype)).tiny), dtype)


def accumulate(ufunc, x, identity, axis=None, reverse=False, inclusive=True):
    if axis is None:
        x, axis = x.reshape(-1), 0
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if not inclusive:
        rows = np.concatenate([np.full_like(rows[:1], identity), rows[:-1]])
    return np.moveaxis(ufunc.accumulate(rows, dtype=x.dtype)[:: -1 if reverse else 1], 0, axis)


@np.errstate(all="ignore")
def check_scan(backend, name, x, axis=None, out=None, **flags):
    got = backend.run(getattr(sk, name), x, axis, out=out, **flags)
    running = functools.partial(accumulate, axis=axis, **flags)
    if name == "logcumsumexp":
        want, dtype = running(np.logaddexp, extended(x), -np.inf), _float_dtype(x)
        assert_close(got, want, _log_sum_error(wide(x), want, CUMSUM_EPSILONS, dtype), dtype)
    elif name in ("cummin", "cummax"):
        lowest, highest = _limits(x.dtype)
        ufunc, identity = (np.minimum, highest) if name == "cummin" else (np.maximum, lowest)
        exact = wide(x) if is_float(x.dtype) else x.astype(x.dtype.name)
        assert_equal(got, running(ufunc, exact, identity), x.dtype.name)
    elif not is_float(x.dtype):
        ufunc = np.add if name == "cumsum" else np.multiply
        dtype = backend.total_dtype(name, x.dtype)
        assert_equal(got, running(ufunc, x.astype(dtype), ufunc.identity))
    elif name == "cumsum":
        error = CUMSUM_EPSILONS * epsilon(x.dtype) * running(np.add, abs(wide(x)), 0)
        assert_close(got, running(np.add, extended(x), 0), error, x.dtype)
    else:
        want, factors = running(np.multiply, extended(x), 1), running(np.add, np.ones(x.shape), 0)
        assert_close(got, want, factors * epsilon(x.dtype) * abs(want), x.dtype)


def _limits(dtype):
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == np.bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
