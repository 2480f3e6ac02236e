"""Row functions in steelkit and as PyTorch's plain formulas, and how to hold one to the other."""

from types import SimpleNamespace

import numpy as np
import torch

import steelkit as sk
from support.backends import flatten
from support.gradients import gradients_of
from support.numerics import SUM_EPSILONS, assert_close, epsilon, sample, wide

# A value passes through up to three sums, and some ten other roundings. Each is relative to the
# greatest term of its row, as the functions here divide only by sums that do not cancel.
ROUNDINGS = 3 * SUM_EPSILONS + 10


def torch_math(axis=-1):
    """What stands for `sk.math` on float64 tensors."""
    names = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin", "logsumexp": "logsumexp"}
    reductions = {
        ours: lambda x, name=theirs: getattr(torch, name)(x, axis, keepdim=True)
        for ours, theirs in names.items()
    }
    others = {name: getattr(torch, name) for name in ("rsqrt", "exp", "tanh", "where")}
    return SimpleNamespace(**reductions, **others)


def add_and_norm(m, x, residual, gain):
    total = x + residual
    return total, total * m.rsqrt(m.mean(total * total) + 1e-5) * gain


def entropy(m, x, temperature):
    logs = x * temperature - m.logsumexp(x * temperature)
    return -m.sum(m.exp(logs) * logs), logs


def rescaled(m, x, shift):
    return (x - m.min(x)) / (m.max(abs(x)) + 1) + shift, m.max(x)


def standardised(m, x, gain, bias):
    centred = x - m.mean(x)
    return centred * m.rsqrt(m.mean(centred * centred) + 1.0) * gain + bias


def peak_of_a_sum_of_products(m, x, y):
    return x - m.max(x * y + x)


FUNCTIONS = [add_and_norm, entropy, rescaled, standardised, peak_of_a_sum_of_products]


def both_ways(function, axis=-1):
    """As a call of `sk.rowwise`, and as a formula. Both keep the axes."""

    def ours(*xs):
        return sk.rowwise(lambda *values: function(sk.math, *values), *xs, axis=axis, keepdims=True)

    return ours, lambda *xs: function(torch_math(axis), *torch.broadcast_tensors(*xs))


def check_rows(backend, ours, formula, inputs, dtypes=None):
    """Errors are relative to the greatest of the inputs and of the result."""
    got = flatten([backend.run(ours, *inputs)])
    want = [x.numpy() for x in flatten([formula(*(torch.tensor(wide(x)) for x in inputs))])]
    dtypes = dtypes or [inputs[0].dtype] * len(want)
    for result, reference, dtype in zip(got, want, dtypes, strict=True):
        size = max(_greatest(x) for x in (reference, *inputs))
        assert_close(result, reference, ROUNDINGS * epsilon(inputs[0].dtype) * size, dtype)


def check_row_gradients(backend, rng, ours, formula, inputs):
    """The backward pass repeats the forward's roundings. Those of n terms add as a random walk."""
    results = flatten([backend.run(ours, *inputs)])
    cotangents = tuple(sample(rng, y.shape, y.dtype) for y in results)
    got, want = (
        backend.gradients(ours, inputs, cotangents),
        gradients_of(formula, inputs, cotangents),
    )
    most, unit = max(x.size for x in (*inputs, *results)), epsilon(inputs[0].dtype)
    for gradient, reference, x in zip(got, want, inputs, strict=True):
        size = max(map(_greatest, (reference, *cotangents))) * np.sqrt(most / max(x.size, 1))
        assert_close(gradient, reference, 2 * ROUNDINGS * unit * size, x.dtype)


def _greatest(x):
    magnitudes = abs(wide(x))
    return np.max(magnitudes, initial=0, where=np.isfinite(magnitudes))
