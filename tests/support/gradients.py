"""Holding gradients to those that PyTorch finds for a plain formula, in float64."""

import numpy as np
import torch

from support.numerics import assert_close, epsilon, sample, wide


def gradients_of(formula, inputs, cotangents):
    leaves = [torch.tensor(wide(x)).requires_grad_() for x in inputs]
    pairs = zip(_as_tuple(formula(*leaves)), cotangents, strict=True)
    loss = sum((y * torch.tensor(wide(g))).sum() for y, g in pairs if g is not None)
    found = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [gradient.numpy() for gradient in found]


def check_gradients(backend, rng, ours, formula, inputs, roundings, sizes=None, cotangents=None):
    """A gradient is a sum of products, each of which meets at most `roundings` epsilons of error.

    So its error is at most that many epsilons of the sum of their magnitudes, which is the gradient
    of `sizes` at the magnitudes of the inputs. For a polynomial that is the formula itself.
    """
    if cotangents is None:
        results = _as_tuple(backend.run(ours, *inputs))
        cotangents = tuple(sample(rng, y.shape, y.dtype) for y in results)
    got = backend.gradients(ours, inputs, cotangents)
    want = gradients_of(formula, inputs, cotangents)
    magnitudes = ([x if x is None else abs(wide(x)) for x in xs] for xs in (inputs, cotangents))
    totals = gradients_of(sizes or formula, *magnitudes)
    unit = max(epsilon(x.dtype) for x in inputs)
    for gradient, reference, total, x in zip(got, want, totals, inputs, strict=True):
        assert_close(gradient, reference, roundings * unit * abs(total), x.dtype)


def check_two_orders(backend, function, *inputs):
    """Against finite differences."""
    backend.check_two_orders(function, [np.array(x, np.float64) for x in inputs])


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
