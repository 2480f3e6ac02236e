"""The types of a carry: wide enough for what a Python loop would compute."""

import itertools
import operator
import statistics

import numpy as np
import pytest
from support.monoids import decay, variance
from support.numerics import assert_close, assert_equal, epsilon, sample

import steelkit as sk


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool])
@pytest.mark.sweep(dtype=[np.uint8, np.bool])
def test_integer_rewards_are_discounted(backend, dtype):
    _, got = backend.run(sk.scan, decay, (0.99, np.ones(5, dtype)), (1, 0), axis=0)
    want = np.cumsum(0.99 ** np.arange(5))
    assert_close(got, want, 10 * epsilon(np.float32) * want, np.float32)


@pytest.mark.parametrize(
    ("dtype", "stored"), [(np.uint8, np.float32), (np.bool, np.float32), (np.float64, np.float64)]
)
def test_the_variance_of_the_manual(backend, dtype, stored):
    x = (np.arange(300) % 256).astype(dtype)
    want = statistics.pvariance(x.tolist())
    # Each of the 9 levels of a pairwise merge rounds a few times.
    assert_close(backend.run(variance, x), want, 36 * epsilon(stored) * want, stored)


def test_integers_divide_into_the_widest_float_of_the_call(backend):
    ones, one = np.ones((1, 1)), np.int32([[1]])
    got = backend.run(sk.matmul, ones, ones, epilogue=lambda y, n: y * (n / 3), operands=(one,))
    assert_equal(got, [[1 / 3]], np.float64)
    got = backend.run(sk.reduce, np.add, (ones, one), 0, prologue=lambda y, n: y * (n * 0.1))
    assert_equal(got, 0.1, np.float64)
    options = {"prologue": lambda n: n / 3, "initial": np.array(1e9)}
    assert_equal(backend.run(sk.scan, np.add, one, 0, 0, **options), [[1e9 + 1 / 3]], np.float64)


def test_bools_count(backend):
    x = np.arange(300.0)
    for combine in (np.add, operator.add):
        assert_equal(backend.run(sk.reduce, combine, x, 0, prologue=lambda x: x > 2), 297, np.int64)
    got = backend.run(sk.reduce, np.maximum, x, 0, prologue=lambda x: (x > 2) + (x > 5))
    assert_equal(got, 2, np.int64)


@pytest.mark.parametrize(
    ("combine", "identity", "dtype", "want"),
    [
        (operator.add, 0, np.int64, 200_000),
        (operator.add, 0, np.float32, 200_000),
        (operator.add, 0, np.int16, 200_000 % 65_536),
        (operator.or_, 0, np.float32, 200),  # which cannot be done in the stored type
    ],
)
def test_dtype_widens_the_carry(backend, combine, identity, dtype, want):
    x = np.full(1000, 200, np.uint8)
    assert_equal(backend.run(sk.reduce, combine, x, identity, dtype=dtype), want, dtype)


def test_dtype_leaves_modular_arithmetic_exact(backend):
    x, prime = np.full(3, 1_000_000_006), 1_000_000_007
    got = backend.run(sk.reduce, lambda a, b: a * b % prime, x, 1, dtype=np.float64)
    assert_equal(got, prime - 1, np.float64)


@pytest.mark.every_library
def test_numpys_add_and_multiply_widen_as_sum_does(backend):
    x = np.full(3, 200, np.uint8)
    dtype = backend.total_dtype("sum", np.uint8)
    assert_equal(backend.run(sk.reduce, np.add, x, 0), 600, dtype)
    assert_equal(backend.run(sk.scan, np.multiply, x, 1, 0), [200, 40_000, 8_000_000], dtype)


@pytest.mark.parametrize("initial", [0.5, np.array(0.5, np.float32), np.array(1000)])
def test_initial_is_not_cut_down(backend, rng, initial):
    x = sample(rng, 3, np.int8) // 4
    got = backend.run(sk.scan, operator.add, x, 0, 0, initial=initial)
    assert got.tolist() == [*itertools.accumulate(x.tolist(), initial=float(initial))][1:]


def test_the_identity_is_not_cut_down(backend):
    x = np.uint8([250, 240])
    assert_equal(backend.run(sk.scan, np.minimum, x, 255, 0, initial=1000), x)
    assert_equal(backend.run(sk.reduce, np.minimum, x, 1000), 240, np.uint8)
    assert_equal(backend.run(sk.reduce, np.maximum, x, -1), 250, np.uint8)
    got = backend.run(sk.scan, np.maximum, x, 0.5, 0, inclusive=False)
    assert_equal(got, [0.5, 250], np.float32)


@pytest.mark.parametrize("identity", [-1, -np.inf])
def test_a_bound_below_the_bools_is_false(backend, identity):
    x = np.array([False, True])
    assert_equal(backend.run(sk.scan, np.maximum, x, identity, 0, initial=-1), x)


def test_an_integer_is_compared_exactly_with_a_whole_float(backend):
    x = 10**9 + np.arange(-1, 2)
    assert_equal(backend.run(sk.reduce, np.add, x, 0, prologue=lambda x: x > 1e9), 1, np.int64)
