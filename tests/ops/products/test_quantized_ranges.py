"""Weights up to the largest floats, whose range or `scale * code` overflows their dtype."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from support.backends import swept
from support.numerics import assert_equal, assert_same_bits, wide
from support.packed import BITS, codes_of, dequantized, quantized

import steelkit as sk

each_format = pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (dtype, bits) if (dtype, bits) in [(np.float16, 4), (bfloat16, 8)] else swept(dtype, bits)
        for dtype in (np.float16, bfloat16, np.float32)
        for bits in BITS
    ],
)


def huge_weights(rng, dtype):
    """Groups that are symmetric, lopsided, of one sign, constant, and zeros with an outlier."""
    info = finfo(dtype)
    largest = float(info.max) * (1 - np.arange(32) * float(info.eps) / 2)
    edges = np.concatenate([largest, float(info.max) * rng.uniform(0.3, 1, 32)])[:, None]
    shapes = [np.linspace(end, 1, 64) for end in (-1, -0.9, 0, 0.5, 1)] + [np.arange(64) == 5]
    return np.concatenate([sign * edges * x for x in shapes for sign in (1, -1)]).astype(dtype)


def exact_weights(words, scales, biases, bits):
    return dequantized(words, wide(scales), wide(biases), 64, bits)


@each_format
def test_finite_weights_come_back_within_a_step(backend, rng, dtype, bits):
    w = huge_weights(rng, dtype)
    parts = backend.run(sk.quantize, w, 64, bits)
    got = wide(backend.run(sk.dequantize, *parts, 64, bits))
    spread, edge = np.ptp(wide(w), axis=1, keepdims=True), abs(wide(w)).max(1, keepdims=True)
    # The scale and the product each round a term as large as the spread, and the sum the weight.
    rounding = float(finfo(dtype).eps) * (spread + edge / 2)
    assert (abs(got - wide(w)) <= spread / (2**bits - 1) + rounding).all()
    assert (abs(exact_weights(*parts, bits)) <= float(finfo(dtype).max)).all()


@each_format
def test_groups_that_mlx_restores_keep_its_bits(backend, rng, dtype, bits):
    w = huge_weights(rng, dtype)
    with np.errstate(all="ignore"):
        want = quantized(w, 64, bits)
        restored = dequantized(*want, 64, bits)
    kept = np.isfinite(wide(restored)).all(1) & wide(want[1]).all(1)
    assert 100 < kept.sum() < len(w)
    for part, wanted in zip(backend.run(sk.quantize, w, 64, bits), want, strict=True):
        assert_same_bits(part[kept], wanted[kept])
    assert_same_bits(backend.run(sk.dequantize, *want, 64, bits)[kept], restored[kept])


def test_mlxs_arrays_for_a_wide_float16_range_are_restored(backend):
    w = np.linspace(-40000, 40000, 64).astype(np.float16)[None]
    parts = quantized(w)
    got = backend.run(sk.dequantize, *parts)
    assert abs(wide(got) - wide(w)).max() <= 80000 / 15


@pytest.mark.sweep
def test_float64_too(backend):
    w = np.linspace(-1, 1, 64)[None] * finfo(np.float64).max
    got = backend.run(sk.dequantize, *backend.run(sk.quantize, w))
    assert abs(got / 2 - w / 2).max() <= w.max() / 15


@each_format
@pytest.mark.parametrize(
    ("rows", "transpose"), [(1, True), (20, True), swept(1, False), swept(20, False)]
)
def test_products(backend, rng, dtype, bits, rows, transpose):
    parts = backend.run(sk.quantize, huge_weights(rng, dtype), 64, bits)
    weights = exact_weights(*parts, bits).T if transpose else exact_weights(*parts, bits)
    # Only the outliers' sums fit if all of a row is large, so the others are not looked at.
    for x in (np.ones((rows, len(weights))), np.eye(rows, len(weights), 63 - rows)):
        got = backend.run(sk.quantized_matmul, x.astype(dtype), *parts, transpose, 64, bits)
        sizes = x @ abs(weights)
        fits = sizes * (1 + float(finfo(dtype).eps)) < float(finfo(dtype).max)
        # A kernel may add `scale * code` and `bias` apart, and round each weight to the half.
        error = 2 * float(finfo(dtype).eps) * sizes + 2**-20 * x.sum(1)[0] * abs(weights).max()
        assert (abs(wide(got) - x @ weights) <= error)[fits].all()
    assert fits.mean() > 0.9


@pytest.mark.gradients
@pytest.mark.parametrize("dtype", [np.float16, swept(bfloat16), swept(np.float32)])
def test_gradients(backend, dtype):
    w = (np.linspace(-1, 1, 64)[None] * float(finfo(dtype).max) * 0.9).astype(dtype)
    words, scales, biases = backend.run(sk.quantize, w)
    packed, codes = backend.array(words), codes_of(words, 4)

    found = backend.gradients(
        lambda *factors: sk.dequantize(packed, *factors), (scales, biases), np.ones_like(w)
    )
    for got, want in zip(found, (codes.sum(), 64), strict=True):
        assert_equal(got, np.full((1, 1), want).astype(dtype))

    of_x, *_ = backend.gradients(
        lambda x, *factors: sk.quantized_matmul(x, packed, *factors),
        (np.zeros_like(w), scales, biases),
        np.ones_like(scales),
    )
    error = float(finfo(dtype).eps) * float(finfo(dtype).max)
    assert abs(wide(of_x) - exact_weights(words, scales, biases, 4)).max() <= error

    def round_trip(w):
        return sk.dequantize(*sk.quantize(w))

    [of_w] = backend.gradients(round_trip, (w,), np.ones_like(w))
    [of_small] = backend.gradients(round_trip, ((wide(w) / 16).astype(dtype),), np.ones_like(w))
    assert_same_bits(of_w, of_small)


@pytest.mark.gradients
def test_the_gradient_of_a_scale_does_not_depend_on_it(backend):
    words, nan = backend.array(np.full((1, 8), 0x22222222, np.uint32)), np.float32([[np.nan]])
    found = backend.gradients(
        lambda *factors: sk.dequantize(words, *factors), (nan, nan), np.ones((1, 64), np.float32)
    )
    assert [x.item() for x in found] == [128, 64]
