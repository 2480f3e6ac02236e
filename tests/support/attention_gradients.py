"""Attention's gradients computed the obvious way in float64, with a bound on a kernel's error."""

import functools
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo

import steelkit as sk
from support.numerics import (
    HALVES,
    SUM_EPSILONS,
    assert_close,
    epsilon,
    is_float,
    sample,
    wide,
    widened,
)
from support.references import (
    APPROXIMATION_ERROR,
    EXP_EPSILONS,
    Clamped,
    attention,
    dropout_factors,
    function_inputs,
)

_STEP = 1e-40  # f(x + ih) has the imaginary part h f'(x), with none of a difference's cancellation


class Bounded(NamedTuple):
    """Exact values, and how far a kernel's may lie from them."""

    value: np.ndarray
    error: np.ndarray | float = 0.0

    @property
    def most(self):
        return abs(self.value) + self.error

    def times(self, other):
        error = self.error * other.most + abs(self.value) * other.error
        return Bounded(self.value * other.value, error)

    def dot(self, matrix, eps):
        """As in `dot_error`."""
        rounding = (np.sqrt(matrix.shape[-2]) + 4) * eps * self.most
        return Bounded(self.value @ matrix, (self.error + rounding) @ abs(matrix))

    def rounded(self, dtype):
        info = finfo(dtype)
        spacing = np.maximum(self.most * float(info.eps), float(info.smallest_subnormal))
        return Bounded(self.value, self.error + np.where(self.most > 0, spacing / 2, 0))

    def summed(self, add_up, eps):
        return Bounded(add_up(self.value), add_up(self.error + SUM_EPSILONS * eps * self.most))

    def map(self, function):
        return Bounded(*map(function, np.broadcast_arrays(*self)))


class _Watched:
    """An operand that lists where each of its readings falls, and can nudge one of them."""

    def __init__(self, array, nudged=None):
        self.array, self.nudged, self.places = array, nudged, []

    def __getitem__(self, indices):
        places = Clamped(np.arange(self.array.size).reshape(self.array.shape))[indices]
        nudge = 1j * _STEP if len(self.places) == self.nudged else 0
        self.places.append(places)
        return wide(self.array).ravel()[places] + nudge


def _derivatives(scores, score_mod, inputs, operands, numbers):
    """The slope, and for each operand in `numbers` the places and weights of its readings."""

    def derivative(scores, number=None, operand=None):
        arguments = (operand if at - 4 == number else x for at, x in enumerate(inputs))
        return np.imag(score_mod(scores, *arguments)) / _STEP

    def readings(number):
        operand = operands[number]
        if operand.ndim == 0:
            return [(0, derivative(scores, number, wide(operand) + 1j * _STEP))]
        derivative(scores, number, watched := _Watched(operand))
        return [
            (places, derivative(scores, number, _Watched(operand, turn)))
            for turn, places in enumerate(watched.places)
        ]

    return derivative(scores + 1j * _STEP), {number: readings(number) for number in numbers}


def _scattered(like, readings, eps):
    """The sum of terms at their flat places in an array."""
    total = np.zeros((2, like.size))
    for places, terms in readings:
        flat = np.broadcast_to(places, terms.value.shape).ravel()
        total += terms.summed(lambda x, at=flat: np.bincount(at, x.ravel(), like.size), eps)
    return Bounded(*total.reshape(2, *like.shape))


@np.errstate(all="ignore")
def gradients(q, k, v, d_out, d_lse, uses_triton, **options):
    """By name, or by number for an operand.

    A score_mod must take complex numbers, and neither it nor its derivatives may enlarge the error
    of a score.
    """
    (_, heads, queries, head_dim), (batch, key_heads, keys, _) = q.shape, k.shape
    dtype, eps, group = d_out.dtype, epsilon(d_out.dtype), heads // key_heads
    score_mod, operands = options.get("score_mod"), options.get("operands", ())
    scale = head_dim**-0.5 if options.get("scale") is None else options["scale"]
    exact, lse, magnitudes = attention(q, k, v, **options)
    is_seen = exact != 0
    q, k, v = wide(q), wide(k).repeat(group, 1), wide(v).repeat(group, 1)
    q, k = (np.where(np.isfinite(x), x, 0) for x in (q, k))  # where seen, `exact` is NaN

    def as_factor(x):
        return x.rounded(dtype) if uses_triton and dtype in HALVES else x

    def by_key_head(x):
        grouped = x.map(lambda part: part.reshape(batch, key_heads, group, keys, part.shape[-1]))
        return grouped.summed(functools.partial(np.sum, axis=2), eps)

    # As in `check_attention`; and log_sum, at most that of all the keys and a sink, is rounded.
    score_error = (np.sqrt(head_dim) + 4) * eps * magnitudes[..., None]
    function_error = score_error + EXP_EPSILONS * eps
    if uses_triton and dtype in HALVES and score_mod:
        score_error = score_error + APPROXIMATION_ERROR * magnitudes[..., None]
        function_error = score_error + np.sqrt(APPROXIMATION_ERROR * float(finfo(dtype).eps))
    relative = 2 * score_error + (np.sqrt(keys) + 2 * EXP_EPSILONS + 2 * np.log1p(keys)) * eps
    p = Bounded(exact, relative * exact + np.where(is_seen, eps**3, 0))  # less may count as 0

    factors = dropout_factors(exact.shape, **options)
    factors = Bounded(factors, 2 * eps * factors * (factors != 1))
    spared = as_factor(p).times(factors)
    out = spared.dot(v, eps).rounded(dtype)
    delta = out.map(lambda x: x[..., None, :]).dot(wide(d_out)[..., None], eps)
    delta = delta.map(lambda x: x[..., 0])
    delta = Bounded(delta.value - d_lse[..., None], delta.error).rounded(widened(dtype))
    d_p = Bounded(wide(d_out)).dot(v.swapaxes(2, 3), eps).times(factors)
    d_score = p.times(Bounded(d_p.value - delta.value, d_p.error + delta.error))

    def weighted(weight):
        weight = np.where(is_seen, weight, 0)
        return d_score.times(Bounded(weight, function_error * (1 + abs(weight))))

    d_product, found = d_score, {}
    if score_mod is not None:
        offset = keys - queries if options.get("query_offset") is None else options["query_offset"]
        numbers = [number for number, x in enumerate(operands) if _is_float_array(x)]
        scores = scale * q @ k.swapaxes(2, 3)
        inputs = function_inputs(scores.shape, offset, operands, options.get("first_batch", 0))
        slope, readings = _derivatives(scores, score_mod, inputs, operands, numbers)
        d_product = weighted(slope)
        for number in numbers:
            terms = [(places, weighted(weight)) for places, weight in readings[number]]
            found[number] = _scattered(operands[number], terms, eps)
    if _is_float_array(mask := options.get("mask")):
        found["mask"] = _scattered(mask, [(np.arange(mask.size).reshape(mask.shape), d_score)], eps)
    if (sinks := options.get("sinks")) is not None:
        sink, lse = wide(sinks)[:, None, None], lse[..., None]
        below = np.where(sink == -np.inf, sink, np.where(sink == lse, 0, sink - lse))
        share = np.exp(below)
        error = (relative + 2 * eps * abs(np.nan_to_num(below))) * share
        terms = Bounded(-share, error + float(finfo(widened(dtype)).tiny))
        places = np.arange(heads)[:, None, None]
        found["sinks"] = _scattered(sinks, [(places, terms.times(delta))], eps)

    d_product, flip = as_factor(d_product), functools.partial(np.swapaxes, axis1=2, axis2=3)
    return found | {
        "q": d_product.dot(scale * k, eps),
        "k": by_key_head(d_product.map(flip).dot(scale * q, eps)),
        "v": by_key_head(spared.map(flip).dot(wide(d_out), eps)),
    }


def _is_float_array(x):
    return isinstance(x, np.ndarray) and is_float(x.dtype)


def run_gradients(backend, q, k, v, cotangents, wanted=None, **options):
    """The gradients of the inputs in `wanted`, or else of all float arrays, named as above."""
    operands = options.get("operands", ())
    given = {"q": q, "k": k, "v": v, **options, **dict(enumerate(operands))}
    wanted = wanted or [name for name, x in given.items() if _is_float_array(x)]

    def attend(*tensors):
        placed = {
            name: backend.array(x) if isinstance(x, np.ndarray) else x for name, x in given.items()
        }
        placed |= zip(wanted, tensors, strict=True)
        placed["operands"] = tuple(placed.pop(number) for number in range(len(operands)))
        return sk.scaled_dot_product_attention(**placed, return_lse=isinstance(cotangents, tuple))

    results = backend.gradients(attend, tuple(given[name] for name in wanted), cotangents)
    for name, result in zip(wanted, results, strict=True):
        assert result.dtype == given[name].dtype
    return dict(zip(wanted, results, strict=True))


def check_gradients(backend, rng, q, k, v, wanted=None, d_out=None, through="out", **options):
    """`through` names the results that the loss depends on: "out", "lse" or "both"."""
    dtype = functools.reduce(backend.promote, (q.dtype, k.dtype, v.dtype))
    d_out = sample(rng, (*q.shape[:3], v.shape[3]), dtype) if d_out is None else d_out
    d_lse = sample(rng, q.shape[:3], widened(dtype))
    cotangents = {"out": d_out, "lse": (None, d_lse), "both": (d_out, d_lse)}[through]
    got = run_gradients(backend, q, k, v, cotangents, wanted, **options)

    d_out = np.zeros_like(d_out) if through == "lse" else d_out
    d_lse = np.zeros_like(d_lse) if through == "out" else d_lse
    want = gradients(q, k, v, d_out, d_lse, backend.uses_triton, **options)
    for name, gradient in got.items():
        try:
            assert_close(gradient, *want[name], gradient.dtype)
        except AssertionError as error:
            error.add_note(f"in the gradient of {name!r}")
            raise
    return got
