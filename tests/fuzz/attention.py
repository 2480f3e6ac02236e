"""Drawn attention."""

import functools
import operator

import numpy as np
from ml_dtypes import finfo
from numerics import FLOATS, HALVES, epsilon, widened
from references import EXP_EPSILONS, function_inputs

from fuzz.draws import ANY_DTYPE, COMMON_FLOATS, FINITE_VALUES, Call, normal, with_extremes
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

DEPTHS = [64, 128, 32, 64, 128, 1, 7, 16, 31, 80, 96, 129, 256, 576]
[ADD] = (operation for operation in ARITHMETIC if operation.function is operator.add)


def _features(b, h, i, j, by_query, by_key, table, number):
    """What drawn functions start from. Some of the indices are out of range."""
    return i - j, i, j, b, h, by_query[i], by_key[j], table[h, i - j], number


class OverFeatures(Function):
    """Takes what attention passes: perhaps a score, then positions and operands."""

    def __call__(self, *values):
        return super().__call__(*values[:-8], *_features(*values[-8:]))


def _mask_array(draws, shape):
    shape, dtype = draws.broadcastable(shape), draws.choose([np.bool, np.bool, *FLOATS])
    kept = draws.rng.random(shape) < draws.vary([0.8, 0.02, 1, 0])
    if shape:  # whole tiles at one end
        kept[..., : draws.vary([0, shape[-1] // 2])] = False
    if dtype == np.bool:
        return np.asarray(kept)
    removed = draws.vary([-np.inf, -np.inf, -1e4, finfo(dtype).min])
    return np.where(kept, normal(draws, shape, dtype), dtype(removed))


def attention(draws):
    batch, key_heads, group = (draws.choose(sizes) for sizes in ([1, 2, 3], [1, 2], [1, 1, 2, 7]))
    heads, depth = key_heads * group, draws.choose(DEPTHS)
    queries, keys = draws.sizes(2, (1 << 18) // (batch * heads), longest=1031)
    queries = draws.choose([queries, queries, queries, 1])
    width = draws.choose([depth, depth, depth, draws.choose(DEPTHS)])
    dtype = draws.choose(COMMON_FLOATS)
    key_dtype = draws.choose([dtype] * 5 + [draws.choose(FLOATS)])
    mostly_finite = [normal, *FINITE_VALUES, with_extremes]
    q = draws.array((batch, heads, queries, depth), dtype, mostly_finite)
    k = draws.array((batch, key_heads, keys, depth), key_dtype, mostly_finite)
    v = draws.array((batch, key_heads, keys, width), key_dtype, FINITE_VALUES)
    dtype, shape = draws.backend.promote(dtype, key_dtype), (batch, heads, queries, keys)

    options = {"return_lse": draws.chance()}
    if draws.chance(3):
        options["scale"] = draws.vary([0.25, 1.0, -0.125, 0.0])
    if draws.chance(4):
        options["window_size"] = draws.vary([40, 1, 2, 16, 64, 129, 1 << 20])
    if draws.chance(3):
        options["query_offset"] = draws.vary([0, 5, -3, 64, -200, 2000])
    if draws.chance(4):
        options["sinks"] = draws.array((heads,), draws.choose([dtype, np.float32]), [normal])
    mask = draws.choose([None, "causal", "causal", _mask_array, Function])
    if mask in ("causal", _mask_array):
        options["mask"] = mask(draws, shape) if callable(mask) else mask
    modifies_scores = draws.chance(4)
    if modifies_scores or mask is Function:
        _add_functions(draws, shape, dtype, options, modifies_scores, mask is Function)

    expected = _expected(draws.backend, q, k, v, dtype, **options)
    return Call("scaled_dot_product_attention", (q, k, v), options, expected)


def _add_functions(draws, shape, dtype, options, modifies_scores, masks):
    _, heads, queries, keys = shape
    shapes = (queries + 1,), (keys + 1,), (heads, 37)
    tables = [draws.array(each, draws.choose(ANY_DTYPE)) for each in shapes]
    if draws.chance():  # so that whole tiles agree
        tables[:2] = (np.sort(table.astype(float)).astype(table.dtype) for table in tables[:2])
    options["operands"] = (*tables, draws.vary([20, 3, 100]))
    features = _features(*function_inputs((1,) * 4, 0, options["operands"]))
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
        grower, start = Grower(draws, arguments), draws.choose(arguments[:1] * 4 + arguments[:-1])
        value = grower.expression(start, 2) if draws.chance() else start
        options["mask"] = OverFeatures([grower.condition(value)])


def _scores(backend, q, k, dtype, in_halves, **options):
    """With -inf where a key is masked."""
    (_, heads, queries, depth), keys = q.shape, k.shape[2]
    scores = dot(backend, q, k.repeat(heads // k.shape[1], axis=1).mT, dtype)
    scale, shape = options.get("scale", depth**-0.5), scores.value.shape
    scores = through(lambda x: scale * x, [scores], scores.dtype, epsilons=2)
    offset = options.get("query_offset", keys - queries)
    _, _, i, j, *_ = inputs = function_inputs(shape, offset, options.get("operands", ()))
    if "score_mod" in options:
        estimate = functools.partial(options["score_mod"].estimate, approximates=in_halves)
        [scores] = estimate(scores, *_features(*inputs))

    mask, kept = options.get("mask"), exact(abs(i - j) < options.get("window_size", np.inf))
    if isinstance(mask, str):
        kept = exact(kept.value & (j <= i))
    elif callable(mask):
        kept = through(np.logical_and, [kept, *mask.estimate(*_features(*inputs))], np.bool)
    elif mask is not None and mask.dtype == np.bool:
        kept = exact(kept.value & mask)
    elif mask is not None:
        added = cast(exact(mask), scores.dtype)
        kept = exact(kept.value & (added.value != -np.inf))
        scores = through(np.add, [scores, added], scores.dtype, epsilons=1)
    value = np.broadcast_to(np.where(kept.value, scores.value, -np.inf), shape)
    return Estimate(value, np.where(kept.value, scores.error, 0) + kept.error, scores.dtype)


def _expected(backend, q, k, v, dtype, return_lse, sinks=None, **options):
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

    values = precise(v, dtype).repeat(q.shape[1] // v.shape[1], axis=1)
    error = magnitude(doubt) @ abs(values) + k.shape[2] * tiny(dtype)
    out = Estimate(probabilities @ values, open_where(is_open, error), dtype)
    if not return_lse:
        return out
    error = magnitude(greatest_lse - least_lse) + rounding + 4 * epsilon(dtype) * magnitude(lse)
    error = open_where(is_open | (lse == np.inf), error)  # that or NaN
    return out, Estimate(lse, error, widened(dtype)).map(lambda x: x[..., 0])
