"""Drawn attention."""

import operator

import numpy as np
from ml_dtypes import finfo
from support.numerics import FLOATS, HALVES, epsilon, widened
from support.references import EXP_EPSILONS, dropout_factors, function_inputs

import steelkit as sk
from fuzz.draws import (
    COMMON_FLOATS,
    FINITE_VALUES,
    Call,
    far_out,
    few_values,
    huge_values,
    normal,
    with_extremes,
)
from fuzz.estimates import (
    Estimate,
    cast,
    dot,
    exact,
    magnitude,
    open_where,
    precise,
    through,
    tiny,
)
from fuzz.functions import ARITHMETIC, Applied, Cast, Function, Grower, arguments_of

SINKS = [normal, normal, normal, far_out]
DEPTHS = [64, 128, 32, 64, 128, 1, 7, 16, 31, 80, 96, 129, 256, 576]
[ADD] = (operation for operation in ARITHMETIC if operation.function is operator.add)


def features_of(b, h, i, j, by_query, by_key, table, number):
    """What drawn functions start from. Some of the computed indices are out of range."""
    return i - j, i, j, b, h, by_query[i], by_key[j], table[h, i - j], number


class OverFeatures(Function):
    """Takes what attention passes: perhaps a score, then positions and operands."""

    def __call__(self, *values):
        return super().__call__(*values[:-8], *features_of(*values[-8:]))


class Hiding(OverFeatures):
    """A mask function as a score_mod."""

    def __str__(self):
        return f"<-inf unless {super().__str__()}>"

    def __call__(self, score, *values):
        return sk.math.where(super().__call__(*values), score, -np.inf)


def _mask_array(draws, shape):
    shape, dtype = (
        draws.broadcastable(shape),
        draws.choose([np.bool, np.bool, np.bool, *FLOATS, np.int8]),
    )
    kept = draws.rng.random(shape) < draws.vary([0.8, 0.02, 1, 0])
    if shape:  # whole tiles at one end, or single keys
        middle = shape[-1] // 2
        cuts = [slice(0), slice(middle), slice(middle, None), slice(middle, middle + 1)]
        kept[..., draws.vary([*cuts, slice(-1, None), slice(None, None, 3)])] = False
    if dtype == np.bool:
        return np.asarray(kept)
    if dtype == np.int8:  # which is added, as a float is
        return np.where(kept, few_values(draws, shape, dtype), dtype(-100))
    removed = draws.vary([-np.inf, -np.inf, -np.inf, *huge_values(dtype)])
    return np.where(kept, normal(draws, shape, dtype), dtype(removed))


def _zeros(draws, shape, dtype):
    return np.zeros(shape, dtype)


def _peaked(draws, shape, dtype):
    """Queries whose scores are huge, so that one key gets all the weight."""
    return np.asarray(normal(draws, shape, float) * min(1e9, float(finfo(dtype).max) / 8), dtype)


def with_a_bad_row(draws, shape, dtype):
    """Values, of which one row spoils just the queries that see its key."""
    x = normal(draws, shape, dtype)
    row = draws.vary([slice(-1, None), slice(shape[2] // 2, shape[2] // 2 + 1), slice(1)])
    x[:, :, row, :: draws.vary([1, 1000])] = draws.vary([np.nan, np.inf])
    return x


def _with_garbage(draws, x, is_unseen):
    """As a cache from `torch.empty` may hold. What is broadcast stays as it is."""
    info = finfo(x.dtype)
    kinds = draws.vary([[np.nan], [], [np.inf, -np.inf], [info.max], [np.nan, np.inf, info.min]])
    if not kinds or 0 in x.strides:
        return x
    is_spoiled = is_unseen[..., None] & (draws.rng.random(x.shape) < draws.vary([1, 0.1, 0.002]))
    return np.where(is_spoiled, draws.rng.choice(np.array(kinds, x.dtype), x.shape), x)


def attention(draws):
    batch, key_heads, group = (draws.choose(sizes) for sizes in ([1, 2, 3], [1, 2], [1, 1, 2, 7]))
    heads, head_dim = key_heads * group, draws.choose(DEPTHS)
    queries, keys = draws.sizes(2, (1 << 18) // (batch * heads), longest=1031)
    queries = draws.choose([queries, queries, queries, 1])
    width = draws.choose([head_dim, head_dim, head_dim, draws.choose(DEPTHS)])
    dtype = draws.choose(COMMON_FLOATS)
    key_dtype = draws.choose([dtype] * 5 + [draws.choose(FLOATS)])
    mostly_finite = [normal, *FINITE_VALUES, with_extremes]
    q = draws.array((batch, heads, queries, head_dim), dtype, [*mostly_finite, _zeros, _peaked])
    k = draws.array((batch, key_heads, keys, head_dim), key_dtype, mostly_finite)
    v = draws.array(
        (batch, key_heads, keys, width), key_dtype, [*FINITE_VALUES * 2, with_a_bad_row]
    )
    dtype, shape = draws.backend.promote(dtype, key_dtype), (batch, heads, queries, keys)

    options = {"return_lse": draws.chance()}
    if draws.chance(3):
        options["scale"] = draws.vary([0.25, 1.0, -0.125, 0.0])
    if draws.chance(4):
        options["window_size"] = draws.vary([40, 1, 2, 16, 64, 129, 1 << 20])
    if draws.chance(3):
        options["query_offset"] = draws.vary([0, 5, -3, 64, -200, 2000])
    if draws.chance(4):
        options["sinks"] = draws.array((heads,), draws.choose([dtype, np.float32]), SINKS)
    mask = draws.choose([None, "causal", "causal", _mask_array, _mask_array, Function])
    if mask in ("causal", _mask_array):
        options["mask"] = mask(draws, shape) if callable(mask) else mask
    modifies_scores = draws.chance(4)
    if modifies_scores or mask is Function:
        add_functions(draws, shape, dtype, options, modifies_scores, mask is Function)
    elif draws.chance(20) and heads > 2 and queries * keys:
        return _with_too_few_slopes(draws, q, k, v, options)

    expected = expected_of(draws.backend, q, k, v, dtype, **options)
    is_unseen = unseen_keys(shape, key_heads, dtype, options)
    k, v = (_with_garbage(draws, x, is_unseen) for x in (k, v))
    return Call("scaled_dot_product_attention", (q, k, v), options, expected)


def _with_too_few_slopes(draws, q, k, v, options):
    options["operands"] = (draws.array((draws.choose([2, q.shape[1] - 1]),), np.float32),)
    options["score_mod"] = lambda score, b, h, i, j, slopes: score + slopes[h] * (j - i)
    return Call("scaled_dot_product_attention", (q, k, v), options, ValueError)


def add_functions(draws, shape, dtype, options, modifies_scores, masks):
    _, heads, queries, keys = shape
    offset = options.get("query_offset", keys - queries)
    shapes = (abs(offset) + queries + 17,), (keys + 1,), (heads, 37)
    tables = [draws.array(each, draws.dtype()) for each in shapes]
    if draws.chance():  # so that whole tiles agree
        tables[:2] = (np.sort(table.astype(float)).astype(table.dtype) for table in tables[:2])
    options["operands"] = (*tables, draws.vary([20, 3, 100]))
    features = features_of(*function_inputs((1,) * 4, 0, options["operands"]))
    if modifies_scores:
        score, *others = arguments_of([np.zeros((), dtype), *features])
        grower = Grower(draws, [score, *others])
        if draws.chance():
            changed = Cast(grower.expression(score, 3), score.dtype)
        else:
            bias = Cast(grower.expression(draws.choose(others[:-1]), 3), score.dtype)
            changed = Applied(ADD, (score, bias), score.dtype)
        options["score_mod"] = OverFeatures([changed])
    if masks:
        arguments = arguments_of(features)
        grower = Grower(draws, arguments, [np.zeros((), dtype)])
        start = draws.choose(arguments[:1] * 4 + arguments[:-1])
        value = grower.expression(start, 2) if draws.chance() else start
        if draws.chance(3) and not modifies_scores:
            options["score_mod"] = Hiding([grower.condition(value)])
        else:
            options["mask"] = OverFeatures([grower.condition(value)])


def positions(shape, options):
    """b, h, i, j and the operands."""
    offset = options.get("query_offset", shape[3] - shape[2])
    return function_inputs(
        shape, offset, options.get("operands", ()), options.get("first_batch", 0)
    )


def kept_scores(shape, dtype, options):
    _, _, i, j, *_ = inputs = positions(shape, options)
    mask, kept = options.get("mask"), abs(i - j) < options.get("window_size", np.inf)
    if isinstance(options.get("score_mod"), Hiding):
        mask = options["score_mod"]
    if callable(mask):
        return through(np.logical_and, [exact(kept), *mask.estimate(*features_of(*inputs))], bool)
    if isinstance(mask, str):
        return exact(kept & (j <= i))
    if mask is None or mask.dtype == np.bool:
        return exact(kept if mask is None else kept & mask)
    return exact(kept & (cast(exact(mask), widened(dtype)).value != -np.inf))


def unseen_keys(shape, key_heads, dtype, options):
    """By batch, key head and key: whether no query sees it."""
    kept, (batch, heads, queries, keys) = kept_scores(shape, dtype, options), shape
    may_be_kept = np.broadcast_to(kept.value | (kept.error > 0), shape)
    return ~may_be_kept.reshape(batch, key_heads, heads // key_heads * queries, keys).any(2)


def _scores(backend, q, k, dtype, in_halves, **options):
    """With -inf where a key is masked."""
    _, heads, _, head_dim = q.shape
    scores = dot(backend, q, k.repeat(heads // k.shape[1], axis=1).mT, dtype)
    scale, shape = options.get("scale", head_dim**-0.5), scores.value.shape
    scores = through(lambda x: scale * x, [scores], scores.dtype, epsilons=2)
    mask, score_mod = options.get("mask"), options.get("score_mod")
    if score_mod is not None and not isinstance(score_mod, Hiding):
        features = features_of(*positions(shape, options))
        [scores] = score_mod.estimate(scores, *features, approximates=in_halves)
    if isinstance(mask, np.ndarray) and mask.dtype != np.bool:
        added = cast(exact(mask), scores.dtype)
        scores = through(np.add, [scores, added], scores.dtype, epsilons=1)
    kept = kept_scores(shape, dtype, options)
    value = np.broadcast_to(np.where(kept.value, scores.value, -np.inf), shape)
    return Estimate(value, np.where(kept.value, scores.error, 0) + kept.error, scores.dtype)


def expected_of(backend, q, k, v, dtype, return_lse, sinks=None, **options):
    """Each probability lies between what the least and the greatest scores would give it."""
    in_halves = backend.uses_triton and dtype in HALVES
    scores = _scores(backend, q, k, dtype, in_halves, **options)
    sinks = -np.inf if sinks is None else precise(sinks, dtype)[:, None, None]
    is_open = np.isinf(np.broadcast_to(scores.error, scores.value.shape)).any(-1, keepdims=True)
    spread = magnitude(scores.error) + 4 * epsilon(dtype) * magnitude(scores.value)

    def lse_of(x):
        peak = np.maximum(x.max(-1, keepdims=True, initial=-np.inf), sinks)
        peak = np.where(np.isfinite(peak), peak, 0)
        return peak + np.log(np.exp(x - peak).sum(-1, keepdims=True) + np.exp(sinks - peak))

    def weights(x, lse):
        return np.where(x == -np.inf, 0, np.minimum(np.exp(x - lse), 1))

    low, high = scores.value - spread, scores.value + spread
    least_lse, lse, greatest_lse = map(lse_of, (low, scores.value, high))
    probabilities = weights(scores.value, lse)
    greatest = weights(high, least_lse)
    rounding = (2 * np.sqrt(k.shape[2]) + EXP_EPSILONS) * epsilon(dtype)
    doubt = greatest - weights(low, greatest_lse) + 2 * rounding * greatest + tiny(dtype)
    if in_halves:  # the probabilities are rounded to the half
        doubt += np.maximum(greatest, float(finfo(dtype).tiny)) * float(finfo(dtype).eps) / 2

    factors = dropout_factors(probabilities.shape, **options)
    probabilities, doubt = probabilities * factors, doubt * factors
    values = precise(v, dtype).repeat(q.shape[1] // v.shape[1], axis=1)
    error = magnitude(doubt) @ magnitude(values) + k.shape[2] * tiny(dtype)
    is_spoiled = (scores.value != -np.inf).astype(np.float32) @ ~np.isfinite(values) > 0
    values = np.where(np.isfinite(values), values, 0)
    out = Estimate(probabilities @ values, open_where(is_open | is_spoiled, error), dtype)
    if not return_lse:
        return out
    error = magnitude(greatest_lse - least_lse) + rounding + 4 * epsilon(dtype) * magnitude(lse)
    error = open_where(is_open | (lse == np.inf), error)  # that or NaN
    return out, Estimate(lse, error, widened(dtype)).map(lambda x: x[..., 0])
