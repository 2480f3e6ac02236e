"""prod and cumprod, where groups of their factors leave the floats' range."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.numerics import assert_close, assert_equal, epsilon

import steelkit as sk


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.complex64])
@pytest.mark.sweep(dtype=[bfloat16])
def test_a_zero_beats_an_overflow(backend, dtype):
    x = np.arange(1000).astype(dtype)
    for factors in (x, x[::-1].copy()):
        assert backend.run(sk.prod, factors) == 0
        assert backend.run(sk.cumprod, factors)[-1] == 0
    assert (backend.run(sk.cumprod, x) == 0).all()


def test_a_users_product_is_as_safe(backend):
    x = np.arange(100, dtype=np.float32)
    assert backend.run(sk.reduce, np.multiply, x, 1) == 0
    _, products = backend.run(
        sk.scan, lambda a, b: (a[0] + b[0], b[1] * a[1]), (x, x + 1), (0, 1), 0, initial=(0, 0.0)
    )
    assert (products == 0).all()


@pytest.mark.parametrize(
    "shape", [(6000,), (6000, 20), pytest.param((600_000,), marks=pytest.mark.large)], ids=str
)
def test_factors_that_cancel(backend, shape):
    x = np.full(shape, 2.0**100, np.float32)
    x[1::2] = 2.0**-100
    assert_equal(backend.run(sk.prod, x, 0), np.ones(shape[1:]), np.float32)
    assert_equal(backend.run(sk.cumprod, x, 0), np.maximum(x, 1))


def test_infinities_and_nans_still_spoil_a_zero(backend):
    x = np.float32([[0, np.inf], [np.nan, 0], [-np.inf, 1e-40], [-0.0, 3e38], [1e-45, 1]])
    got = backend.run(sk.prod, x, 1)
    assert_equal(got, [np.nan, np.nan, -np.inf, 0, 1e-45], np.float32)
    assert np.signbit(got[3])


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=20, max_size=20)
)
def test_each_product_is_the_exact_one_rounded(backend, factors):
    exact = itertools.accumulate(map(Fraction, factors), operator.mul)
    want = np.array([float(max(-(10**100), min(x, 10**100))) for x in exact])
    got = backend.run(sk.cumprod, np.float32(factors))
    assert_close(got, want, len(factors) * epsilon(np.float32) * abs(want), np.float32)


@pytest.mark.gradients
@pytest.mark.parametrize(
    "function", [sk.prod, lambda x: sk.cumprod(x)[-1]], ids=["prod", "cumprod"]
)
@pytest.mark.parametrize(
    ("x", "want"),
    [
        (range(400), [np.inf] + [0] * 399),
        (range(399, -1, -1), [0] * 399 + [np.inf]),
        ([2.0**-100, 2.0**-100, 2.0**100, 2.0**100], [2.0**100] * 2 + [2.0**-100] * 2),
        ([0] + [2, 0.5] * 300, [1] + [0] * 600),
    ],
)
def test_gradients_are_the_products_of_the_others(backend, function, x, want):
    [got] = backend.gradients(function, (np.float32(x),), np.ones((), np.float32))
    assert_equal(got, want, np.float32)
