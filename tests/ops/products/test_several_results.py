"""Epilogues that return a tuple."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.gradients import check_gradients
from support.layouts import transposed
from support.numerics import assert_equal, sample, wide

import steelkit as sk


def three(product, bias):
    return product + bias, bias, sk.math.relu(product)


def integers(rng, shape, dtype):
    """Their products are exact."""
    return rng.integers(-3, 4, shape).astype(dtype)


def check_three(got, product, bias, dtypes):
    want = product + wide(bias), np.broadcast_to(wide(bias), product.shape), np.maximum(product, 0)
    assert isinstance(got, tuple)
    for result, reference, dtype in zip(got, want, dtypes, strict=True):
        assert_equal(result + dtype(0), reference.astype(dtype) + dtype(0))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 200, 90),
        (9, 1, 70),
        (5, 7, 3),
        (20, 24, 5000),
        (131, 77, 80),
        (3, 4, 0),
        (1200, 1096, 72),
    ],
)
def test_every_kernel(backend, rng, m, n, k, dtype):
    a, b, bias = (integers(rng, shape, dtype) for shape in [(m, k), (k, n), n])
    dtypes = np.float32, dtype, dtype
    for factor in (b, transposed(b)):
        got = backend.run(
            sk.matmul, a, factor, epilogue=three, operands=(bias,), dtype=(np.float32, None, None)
        )
        check_three(got, wide(a) @ wide(b), bias, dtypes)


@pytest.mark.parametrize("m", [1, 130])
def test_masks_and_formats(backend, rng, m):
    x, bias = integers(rng, (m, 128), bfloat16), integers(rng, 192, bfloat16)
    w = rng.integers(0, 16, (192, 128)).astype(bfloat16)
    w[:, ::64], w[:, 1::64] = 0, 15  # so that it is quantized exactly
    options, product = {"epilogue": three, "operands": (bias,)}, wide(x) @ wide(w).T
    got = backend.run(sk.quantized_matmul, x, *sk.quantize(w), **options)
    check_three(got, product, bias, [bfloat16] * 3)
    got = backend.run(
        sk.block_masked_mm, x, w.T, mask_rhs=np.array([[True, False, True]]), **options
    )
    check_three(got, product * np.repeat([1, 0, 1], 64), bias, [bfloat16] * 3)


def test_complex_parts(backend, rng):
    a, b = (
        integers(rng, (5, 6), np.complex64) * np.complex64(1 + 2j),
        integers(rng, (6, 7), np.float32),
    )
    same, real = backend.run(
        sk.matmul, a, b, epilogue=lambda y: (y, y.real), dtype=(None, np.float32)
    )
    assert (same == a @ b).all() and (real == (a @ b).real).all() and real.dtype == np.float32


@pytest.mark.gradients
def test_gradients(backend, rng):
    def ours(a, b, c):
        return sk.matmul(a, b, epilogue=lambda y, c: (y * y, y * c), operands=(c,))

    inputs = [sample(rng, shape) for shape in [(33, 20), (20, 40), 40]]
    check_gradients(backend, rng, ours, lambda a, b, c: ((a @ b) ** 2, a @ b * c), inputs, 90)


def test_refusals():
    x, pair = np.ones((2, 2)), lambda y: (y, y)
    with pytest.raises(ValueError, match="out= takes one result"):
        sk.matmul(x, x, epilogue=pair, out=x.copy())
    with pytest.raises(ValueError, match="dtype names 3 types for 2 results"):
        sk.matmul(x, x, epilogue=pair, dtype=(None,) * 3)
