"""Gradients through complex numbers, held to PyTorch's of a plain formula in complex128."""

import functools

import numpy as np
import pytest
import torch
from support.backends import swept
from support.complex_numbers import (
    EPSILON,
    assert_near,
    normal,
    recurrence,
    recurrence_in_a_loop,
    step,
    turns,
)
from support.layouts import contiguous, transposed
from support.numerics import assert_equal, sample

import steelkit as sk

pytestmark = pytest.mark.gradients


def gradients_of(formula, inputs, cotangent):
    *leaves, seed = (torch.tensor(x.astype(np.result_type(x, float))) for x in (*inputs, cotangent))
    result = formula(*(x.requires_grad_() for x in leaves))
    return [x.resolve_conj().numpy() for x in torch.autograd.grad(result, leaves, seed)]


def check(backend, rng, ours, formula, inputs, roundings, is_polynomial=True):
    """As `gradients.check_gradients`. For other formulas the largest gradient sets the scale."""
    result = backend.run(ours, *inputs)
    cotangent = normal(rng, *result.shape) if np.iscomplexobj(result) else sample(rng, result.shape)
    convention = np.conj if backend.library == "jax.numpy" else np.asarray
    found = backend.gradients(ours, inputs, np.asarray(convention(cotangent)))
    wanted = gradients_of(formula, inputs, cotangent)
    if is_polynomial:
        sizes = gradients_of(formula, [*map(abs, inputs)], abs(cotangent))
    else:
        sizes = [abs(x).max() for x in wanted]
    for got, want, size, x in zip(found, wanted, sizes, inputs, strict=True):
        assert_near(np.asarray(convention(got)), want, roundings * EPSILON * abs(size), x.dtype)


@pytest.mark.every_library
def test_the_convention_is_that_of_the_library(backend, rng):
    """Small whole numbers, so that all sums are exact."""
    *inputs, cotangent = (normal(rng, *shape).round() for shape in ((37, 35), (35, 19), (37, 19)))
    found, wanted = (
        backend.gradients(function, inputs, cotangent)
        for function in (sk.matmul, lambda a, b: a @ b)
    )
    for got, want in zip(found, wanted, strict=True):
        assert_equal(got, want)


@pytest.mark.sweep
@pytest.mark.parametrize("right", [contiguous, transposed])
@pytest.mark.parametrize("left", [contiguous, transposed])
@pytest.mark.parametrize(
    ("a", "b"),
    [((19, 35), (35, 37)), ((37, 35), (35,)), ((3, 1, 37, 35), (2, 35, 19)), ((19, 0), (0, 3))],
    ids=str,
)
def test_products(backend, rng, a, b, left, right):
    inputs = left(normal(rng, *a)), right(normal(rng, *b))
    check(backend, rng, sk.matmul, torch.matmul, inputs, 32)


@pytest.mark.parametrize("columns", [19, swept(2)])
def test_a_real_factor_gets_a_real_gradient(backend, rng, columns):
    inputs = normal(rng, columns), normal(rng, 37, 35), sample(rng, (35, columns))
    ours = functools.partial(sk.addmm, alpha=2j, beta=3)
    check(backend, rng, ours, lambda c, a, b: 2j * (a @ b.to(a.dtype)) + 3 * c, inputs, 32, False)


@pytest.mark.every_library
def test_a_linear_recurrence(backend, rng):
    inputs = turns(rng, 19), normal(rng, 40, 19), normal(rng, 19)
    check(backend, rng, recurrence, recurrence_in_a_loop, inputs, 6 * 40)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(1, 19), (2, 19), (40, 19), (150,)], ids=str)
@pytest.mark.parametrize(("reverse", "inclusive"), [(True, True), (False, False)])
def test_a_gated_recurrence_in_any_direction(backend, rng, shape, reverse, inclusive):
    ours, formula = (
        functools.partial(f, reverse=reverse, inclusive=inclusive)
        for f in (recurrence, recurrence_in_a_loop)
    )
    check(backend, rng, ours, formula, (turns(rng, *shape), sample(rng, shape)), 6 * shape[0])


def _greatest(x):
    return x.gather(1, x.real.argmax(1, keepdim=True))[:, 0]


FORMULAS = {
    "sum": lambda x: x.sum(1),
    "prod": lambda x: x.prod(1),
    "max": _greatest,
    "logsumexp": lambda x: x.exp().sum(1).log(),
    "softmax": lambda x: x.exp() / x.exp().sum(1, keepdim=True),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(1),
    "logcumsumexp": lambda x: x.exp().cumsum(1).log(),
}


@pytest.mark.parametrize("name", [x if x == "sum" else swept(x) for x in FORMULAS])
def test_built_ins(backend, rng, name):
    """With a zero for the products, and equal real parts for the exponentials."""
    x = turns(rng, 19, 20)
    x[0, 5], x[1, :2] = 0, [0.5 + 0.25j, 0.5 - 1j]
    ours = functools.partial(getattr(sk, name), axis=1)
    check(backend, rng, ours, FORMULAS[name], (x,), 6 * 20, False)


@pytest.mark.parametrize(
    "name", ["sqrt", *map(swept, ["abs", "angle", "exp", "expm1", "log", "reciprocal"])]
)
def test_operations(backend, rng, name):
    x = turns(rng, 19, 20)
    x[0, :3] = [1j, 1, 0 if name == "abs" else 1 + 1j]
    ours = functools.partial(sk.reduce, np.add, identity=0, axis=1, prologue=getattr(np, name))
    check(backend, rng, ours, lambda x: getattr(torch, name)(x).sum(1), (x,), 32, False)


@pytest.mark.tensors
def test_conjugated_and_broadcast_tensors(backend, rng):
    """The gradient that reaches the sum has the conj bit too."""

    def through(add):
        return lambda x: add(x.conj().expand(37, 45), 1).conj()

    check(backend, rng, through(sk.sum), through(torch.sum), (normal(rng, 45),), 32)


@pytest.mark.sweep
@pytest.mark.tensors
@pytest.mark.parametrize(
    ("ours", "formula"), [(sk.matmul, torch.matmul), (recurrence, recurrence_in_a_loop)]
)
def test_second_derivatives(backend, rng, ours, formula):
    def penalty(function):
        def first_order(a, b):
            return torch.func.grad(lambda a: function(a, b).abs().square().sum())(a)

        return first_order

    inputs = turns(rng, 19, 19), normal(rng, 19, 19)
    check(backend, rng, penalty(ours), penalty(formula), inputs, 256, False)


@pytest.mark.sweep
@pytest.mark.large
@pytest.mark.tensors
def test_under_the_compiler(backend, rng):
    def layer(gain, b, u):
        inputs = sk.addmm(gain, u, b.conj(), alpha=1j)
        return sk.scan(step, (gain, inputs), (1 + 0j, 0), 0, epilogue=lambda _, h: (h * 2j).real)

    inputs = turns(rng, 19), normal(rng, 35, 19), sample(rng, (40, 35))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    cotangent = sample(rng, (40, 19))
    found, wanted = (backend.gradients(f, inputs, cotangent) for f in (compiled, layer))
    for got, want in zip(found, wanted, strict=True):
        assert_equal(got, want)
