"""matmul of 8-bit integers, which is exact in int32."""

import itertools

import numpy as np
import pytest
import torch
from support.layouts import contiguous, flipped, stepped, transposed
from support.numerics import assert_close, assert_equal

import steelkit as sk

large = pytest.mark.large
PAIRS = [*itertools.product([np.int8, np.uint8], repeat=2)]
SIZES = [
    (67, 83, 145),
    (1, 83, 45),
    (67, 1, 45),
    (3, 83, 71),
    (19, 83, 13),
    (5, 7, 0),
    pytest.param((40, 50, 9001), marks=large),
    pytest.param((16, 4096, 2048), marks=large),
    pytest.param((1500, 2100, 1100), marks=large),
    pytest.param((2048, 2048, 1024), marks=large),
]


def factors(rng, sizes, dtypes=(np.int8, np.int8), batch=()):
    m, n, k = sizes
    shapes = (*batch, m, k), (k, n)
    return [rng.integers(256, size=x).astype(y) for x, y in zip(shapes, dtypes, strict=True)]


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("dtypes", PAIRS)
def test_products_are_exact(backend, rng, sizes, dtypes):
    a, b = factors(rng, sizes, dtypes)
    for each in (b, transposed(b)):
        assert_equal(backend.run(sk.matmul, a, each), product(a, b), np.int32)


@pytest.mark.parametrize("layout", [contiguous, transposed, stepped, flipped])
def test_batches_in_any_layout(backend, rng, layout):
    a, b = factors(rng, (35, 70, 131), batch=(2,))
    assert_equal(backend.run(sk.matmul, layout(a), layout(b)), product(a, b), np.int32)


@large
@pytest.mark.parametrize("dtypes", PAIRS)
def test_the_longest_sum_of_the_largest_bytes(backend, dtypes):
    x, y = (-128 if dtype is np.int8 else 255 for dtype in dtypes)
    most = (2**31 - 1) // abs(x * y)
    a, b = np.full((20, most + 1), x, dtypes[0]), np.full((most + 1, 40), y, dtypes[1])
    got = backend.run(sk.matmul, a[:, :most], b[:most])
    assert_equal(got, np.full((20, 40), most * x * y), np.int32)
    with pytest.raises(ValueError, match=f"could overflow int32; multiply at most {most} columns"):
        backend.run(sk.matmul, a, b)


def test_an_epilogue_gives_its_own_type(backend, rng):
    (a, b), scales = factors(rng, (67, 83, 145)), rng.random(83, np.float32)
    scaled, kept = backend.run(
        sk.matmul, a, b, epilogue=lambda x, s: (x * s, sk.math.maximum(x, 0)), operands=(scales,)
    )
    assert_close(scaled, product(a, b) * scales, 0, np.float32)
    assert_equal(kept, np.maximum(product(a, b), 0), np.int32)
    assert_equal(backend.run(sk.matmul, a, b, dtype=np.float32), product(a, b), np.float32)


def test_a_float64_result_is_computed_in_float64(rng):
    a, b = factors(rng, (9, 11, 145))
    got = sk.matmul(a, b, epilogue=lambda x: x * 0.1, dtype=np.float64)
    assert_equal(got, product(a, b) * 0.1, np.float64)


@pytest.mark.gradients
def test_scales_get_a_gradient(backend, rng):
    a, b = factors(rng, (67, 83, 5))
    scales = backend.array(rng.random(83, np.float32)).requires_grad_()
    y = sk.matmul(*map(backend.array, (a, b)), epilogue=lambda x, s: x * s, operands=(scales,))
    [gradient] = torch.autograd.grad(y.sum(), scales)
    assert_equal(backend.numpy(gradient), product(a, b).sum(0), np.float32)  # all below 2^24


def test_other_integers_and_other_products_are_refused(rng):
    a, b = factors(rng, (4, 4, 4))
    calls = [
        lambda: sk.matmul(a, b.astype(np.int16)),
        lambda: sk.addmm(a, a, b),
        lambda: sk.block_masked_mm(a, b),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="needs floats"):
            call()
