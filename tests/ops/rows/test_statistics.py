"""mean, var, std, argmax, argmin and minmax."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.backends import swept
from support.layouts import column_major, contiguous, flipped
from support.numerics import SUM_EPSILONS, assert_close, assert_equal, epsilon, sample, wide
from support.rows import check_row_gradients

import steelkit as sk

each_axis = pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((7, 300), 1),
        ((300, 70), 0),
        ((90, 3), 0),
        ((5, 6, 40), (0, 2)),
        ((11, 13), None),
        pytest.param((3, 200_000), 1, marks=pytest.mark.large),
    ],
    ids=str,
)


@each_axis
@pytest.mark.parametrize("dtype", [np.float32, swept(bfloat16), swept(np.float64)])
def test_moments(backend, rng, shape, axis, dtype):
    x, unit = sample(rng, shape, dtype), (SUM_EPSILONS + 4) * epsilon(dtype)
    assert_close(
        backend.run(sk.mean, x, axis), wide(x).mean(axis), unit * abs(wide(x)).mean(axis), dtype
    )
    for name, ddof in (("var", 0), ("std", 1)):
        want = getattr(np, name)(wide(x), axis, keepdims=True, ddof=ddof)
        assert_close(backend.run(getattr(sk, name), x, axis, True, ddof), want, unit * want, dtype)


def test_var_is_as_accurate_far_from_zero(backend, rng):
    x = sample(rng, (3, 5000)) + np.float32(1e6)
    want = wide(x).var(1)
    assert_close(
        backend.run(sk.var, x, 1), want, 2 * SUM_EPSILONS * epsilon(np.float32), np.float32
    )


@pytest.mark.every_library
def test_the_librarys_dtypes(backend):
    x = np.array([[1, 2, 6], [100, 100, 100]], np.int8)
    mean, place = backend.run(sk.mean, x, 1), backend.run(sk.argmax, x, 1)
    assert mean.tolist() == [3, 100] and place.tolist() == [2, 0]
    assert mean.dtype == (
        np.float64 if backend.library in ("numpy", "cupy", "dlpack") else np.float32
    )
    assert place.dtype.name == ("uint32" if backend.name == "mlx" else "int64")


def test_moments_of_complex_numbers_and_of_too_few(backend):
    x = np.complex64([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) + np.complex64(3j)
    assert_equal(backend.run(sk.mean, x), np.complex64(3j))
    assert_equal(backend.run(sk.var, x), np.float32(2))
    for function in (sk.mean, sk.var):
        assert np.isnan(backend.run(function, np.ones((0, 2), np.float32), 0)).all()
    assert np.isnan(backend.run(sk.std, np.ones(1, np.float32), ddof=1))
    assert np.isposinf(backend.run(sk.var, np.float32([1, 2]), ddof=3))


@pytest.mark.gradients
@pytest.mark.parametrize("axis", [0, 1, None])
def test_gradients(backend, rng, axis):
    def ours(x):
        return sk.mean(x, axis), sk.var(x, axis), sk.std(x, axis, ddof=1), *sk.minmax(x, axis)

    def formula(x):
        dims = (0, 1) if axis is None else axis
        return x.mean(dims), x.var(dims, correction=0), x.std(dims), x.amin(dims), x.amax(dims)

    check_row_gradients(backend, rng, ours, formula, [sample(rng, (20, 70))])


@pytest.mark.gradients
def test_std_of_equal_values_has_no_slope(backend):
    x = np.full((1, 9), 3, np.float32)
    [gradient] = backend.gradients(lambda x: sk.std(x, 1), [x], np.ones(1, np.float32))
    assert_equal(gradient, torch.zeros(1, 9).numpy())


@each_axis
@pytest.mark.parametrize("layout", [contiguous, swept(column_major), swept(flipped)])
@pytest.mark.parametrize("dtype", [np.float32, swept(np.uint8), swept(np.bool), swept(bfloat16)])
def test_the_first_of_equal_extrema(backend, rng, shape, axis, layout, dtype):
    x = layout(rng.integers(0, 50, shape).astype(dtype))
    flat = wide(x)
    if isinstance(axis, tuple):
        flat = np.moveaxis(flat, 1, 0).reshape(shape[1], -1)
    for name in ("argmax", "argmin"):
        want = getattr(flat, name)(-1 if isinstance(axis, tuple) else axis)
        assert backend.run(getattr(sk, name), x, axis).tolist() == want.tolist()
    for got, want in zip(backend.run(sk.minmax, x, axis), (x.min(axis), x.max(axis)), strict=True):
        assert_equal(got, want)


def test_the_first_nan_wins_and_infinities_count(backend):
    x = np.zeros((4, 500), np.float32)
    x[0, [300, 77, 499]], x[0, 3], x[1], x[2], x[3, 9] = np.nan, np.inf, -np.inf, np.inf, -0.0
    for function in (sk.argmax, sk.argmin):
        assert backend.run(function, x, 1).tolist() == [77, 0, 0, 0]


@pytest.mark.parametrize("function", [sk.argmax, sk.argmin, sk.minmax])
def test_an_extremum_needs_an_element(function):
    with pytest.raises(ValueError, match=f"{function.__name__}: a reduced axis .* is empty"):
        function(np.ones((2, 0)), 1)
