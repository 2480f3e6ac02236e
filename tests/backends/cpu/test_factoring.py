"""Few rows of activations that the scales and biases cannot be factored out for."""

import numpy as np
import pytest
from support.backends import BACKENDS
from support.numerics import assert_equal, sample
from support.packed import check_product, dequantized, sample_weights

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
