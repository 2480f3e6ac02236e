"""Few rows of activations that the scales and biases cannot be factored out for."""

import numpy as np
import pytest
from support.backends import BACKENDS
from support.numerics import assert_equal, sample
from support.packed import check_product, codes_of, dequantized, sample_weights, words_of

import steelkit as sk

NUMPY = BACKENDS["numpy"]


@pytest.mark.parametrize("rows", [1, 2])
def test_an_infinite_activation_gives_infinities(rng, rows):
    x, weights = sample(rng, (rows, 384)), sample_weights(rng, (83, 384))
    x[-1, 200] = np.inf
    signs = np.sign(dequantized(*weights)[:, 200])
    assert_equal(sk.quantized_matmul(x, *weights)[-1], signs * np.inf, np.float32)


@pytest.mark.parametrize("exponent", [-120, -85, 85, 124])
def test_extreme_activations_neither_underflow_nor_overflow(rng, exponent):
    x, (words, scales, biases) = sample(rng, (1, 384)), sample_weights(rng, (83, 384))
    factors = (np.ldexp(part, -exponent // 2) for part in (scales, biases))
    check_product(NUMPY, np.ldexp(x, exponent), (words, *factors))


def test_a_row_may_have_chunks_of_both_kinds(rng):
    x, weights = sample(rng, (2, 20032)), sample_weights(rng, (83, 20032))
    x[0, 9000] = 1e-36
    check_product(NUMPY, x, weights)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
@pytest.mark.parametrize(("outliers", "size"), [(1, 1e4), (16, 1e4), (1, 1e20), (31, 1e8)])
def test_outliers_that_meet_zeros_do_not_blur_their_neighbours(rng, mode, outliers, size):
    x, (words, *factors) = sample(rng, (1, 512)), sample_weights(rng, (83, 512), mode=mode)
    codes = codes_of(words, 4)
    codes[:, :outliers], x[0, :outliers] = 0, size
    weights = words_of(codes, 4), factors[0], *(0 * biases for biases in factors[1:])
    check_product(NUMPY, x, weights, mode=mode)


def test_a_few_small_values_are_rounded_to_a_float32_step_of_their_neighbours():
    x, codes = np.full((1, 512), 1e4, np.float32), np.zeros((1, 512), int)
    x[0, 31], codes[0, 31] = 1 / 3, 2
    got = sk.quantized_matmul(x, words_of(codes, 4), np.full((1, 16), 127, np.uint8), mode="mxfp4")
    assert abs(got.item() - 1 / 3) <= 2**-23 * 1e4
