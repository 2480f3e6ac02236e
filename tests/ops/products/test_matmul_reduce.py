"""Products that end in a fold."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.backends import swept
from support.chunks import with_small_chunks
from support.gradients import check_gradients, check_two_orders
from support.layouts import transposed
from support.numerics import SUM_EPSILONS, assert_close, assert_equal, epsilon, sample, wide

import steelkit as sk

SHAPES = [
    ((70, 9), (9, 45)),
    ((650, 72), (72, 1003)),  # enough tiles to be fused, with ragged edges
    ((3, 1, 200, 24), (2, 24, 600)),
    ((3, 40), (40, 5000)),
    ((40,), (2, 40, 7)),
    ((2, 30, 40), (40,)),
    ((0, 4), (4, 5)),
    ((3, 0), (0, 5)),
    ((3, 4), (4, 0)),
]


def weighted_squares(a, b, weights):
    return sk.matmul_reduce(a, b, np.add, 0, prologue=lambda y, w: y * y * w, operands=(weights,))


def formula(a, b, weights):
    return ((a @ b) ** 2 * weights).sum(-1)


def inputs_for(rng, shapes, dtype):
    a, b = (sample(rng, shape, dtype) for shape in shapes)
    return a, b, sample(rng, (wide(a) @ wide(b)).shape[-1], dtype)


def roundings(a):
    """Two products of k terms, two multiplications, and a sum with a second pass."""
    return 2 * (a.shape[-1] + 1) + 2 * SUM_EPSILONS


def check_squares(backend, inputs):
    sizes = formula(*(abs(wide(x)) for x in inputs))
    bound = roundings(inputs[0]) * epsilon(inputs[0].dtype) * sizes
    got = backend.run(weighted_squares, *inputs)
    assert_close(got, formula(*map(wide, inputs)), bound, inputs[0].dtype)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, swept(np.float64)])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_a_sum(backend, rng, shapes, dtype):
    check_squares(backend, inputs_for(rng, shapes, dtype))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 400), st.integers(1, 1500), st.integers(1, 40), st.booleans())
@pytest.mark.large
def test_drawn_sizes(backend, m, n, k, by_columns):
    a, b, weights = inputs_for(np.random.default_rng(m), [(m, k), (k, n)], np.float32)
    check_squares(backend, (a, transposed(b) if by_columns else b, weights))


@pytest.mark.gradients
@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("shapes", [SHAPES[0], ((5, 1, 4, 6), (3, 6, 9)), *SHAPES[4:]], ids=str)
def test_gradients(backend, rng, monkeypatch, shapes, in_chunks):
    if in_chunks:
        with_small_chunks(monkeypatch, 64 if len(shapes[0]) != 2 else 1000)
    inputs = inputs_for(rng, shapes, np.float32)
    check_squares(backend, inputs)
    terms = max(max(x.shape) for x in inputs) * 15
    check_gradients(backend, rng, weighted_squares, formula, inputs, roundings(inputs[0]) + terms)


@pytest.mark.gradients
@pytest.mark.parametrize(
    ("combine", "identity"),
    [(sk.math.maximum, -np.inf), (sk.math.logaddexp, -np.inf), (np.multiply, 1)],
)
def test_two_orders_in_chunks(backend, rng, monkeypatch, combine, identity):
    with_small_chunks(monkeypatch, 10)

    def function(a, b, c):
        return sk.matmul_reduce(a, b, combine, identity, prologue=np.subtract, operands=(c,))

    check_two_orders(backend, function, *(sample(rng, x) for x in [(5, 3), (3, 4), (5, 1)]))


def first_of_equals(x, y):
    return sk.math.minimum(x[0], y[0]), sk.math.where(y[0] < x[0], y[1], x[1])


def lowest_of_equals(x, y):
    is_later = (y[0] < x[0]) | ((y[0] == x[0]) & (y[1] < x[1]))
    return sk.math.minimum(x[0], y[0]), sk.math.where(is_later, y[1], x[1])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("combine", [first_of_equals, lowest_of_equals])
def test_the_place_of_a_minimum_among_ties(backend, rng, combine, dtype):
    """Small integers make the products exact. Only the second operator commutes."""
    a, b = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(600, 16), (16, 1100)])

    def nearest(a, b, places):
        return sk.matmul_reduce(a, b, combine, (np.inf, 2**31 - 1), operands=(places,))

    least, place = backend.run(nearest, a, b, np.arange(1100, dtype=np.int32))
    assert_equal(least, (wide(a) @ wide(b)).min(1).astype(dtype))
    assert_equal(place, (wide(a) @ wide(b)).argmin(1).astype(np.int32))


def test_the_product_is_not_rounded(backend):
    a, b = np.ones((1, 2), bfloat16), np.array([[256], [1]], bfloat16)
    got = backend.run(sk.matmul_reduce, a, b, np.add, 0, prologue=lambda y: y - 256)
    assert_equal(got, np.ones(1, bfloat16))


def test_a_product_of_the_elements_overflows_only_if_the_exact_one_does(backend):
    b = np.float32([[2.0**100] * 300 + [2.0**-100] * 300])
    got = backend.run(sk.matmul_reduce, np.ones((1000, 1), np.float32), b, np.multiply, 1)
    assert_equal(got, np.ones(1000, np.float32))


def test_complex_factors_and_carries(backend, rng):
    a, b = sample(rng, (300, 3)), sample(rng, (3, 400))
    want, bound = np.exp(1j * (wide(a) @ wide(b))).sum(1), 400 * 64 * epsilon(np.float32)
    for factor, phase in ((a, 1j), (a * np.complex64(1j), 1)):
        got = backend.run(
            sk.matmul_reduce, factor, b, np.add, 0, prologue=lambda y, z=phase: np.exp(y * z)
        )
        assert got.dtype == np.complex64 and abs(got - want).max() < bound


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sk.matmul_reduce(x[0], x[0], np.add, 0), "axis -1 is out of bounds"),
        (lambda x: sk.matmul_reduce(x, x, np.add, 0), "matmul_reduce: cannot multiply"),
        (
            lambda x: sk.matmul_reduce(x, x.T, lambda p, q: p, 0, operands=(x[:, 0],)),
            "a tuple of 2",
        ),
        (
            lambda x: sk.matmul_reduce(x, x.T, np.add, 0, operands=(x,), prologue=np.add),
            "broadcast",
        ),
        (lambda x: sk.matmul_reduce(x, x.T, np.subtract, 0), "associative"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))


def test_compiled(rng):
    inputs = [torch.tensor(x, requires_grad=True) for x in inputs_for(rng, SHAPES[0], np.float32)]
    compiled = torch.compile(weighted_squares, backend="aot_eager", fullgraph=True, dynamic=True)
    got, want = (
        torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, weighted_squares)
    )
    assert all(map(torch.equal, got, want))
