"""The gradients of quantized_matmul, dequantize and quantize."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.backends import swept
from support.gradients import check_gradients, check_two_orders
from support.numerics import roundings, sample, wide
from support.packed import codes_of, sample_weights

import steelkit as sk

pytestmark = pytest.mark.gradients


def weights_of(words, scales, biases, bits=4):
    """Of tensors of scales and biases."""
    codes = torch.tensor(wide(codes_of(words, bits)))
    return codes * scales.repeat_interleave(64, -1) + biases.repeat_interleave(64, -1)


def check_all_gradients(backend, rng, x_shape, w_shape, transpose, dtype=np.float32, bits=4):
    words, scales, biases = sample_weights(rng, w_shape, dtype, bits=bits)

    def ours(x, scales, biases):
        return sk.quantized_matmul(x, backend.array(words), scales, biases, transpose, bits=bits)

    def formula(x, scales, biases):
        weights = weights_of(words, scales, biases, bits)
        return x @ (weights.mT if transpose else weights)

    inputs = sample(rng, x_shape, dtype), scales, biases
    check_gradients(backend, rng, ours, formula, inputs, roundings(64 * 74, dtype))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "transpose"),
    [
        ((2, 37, 128), (45, 128), True),
        ((37, 45), (45, 128), False),
        swept((128,), (45, 128), True),
        swept((2, 1, 37, 128), (3, 45, 128), True),
        ((0, 128), (45, 128), True),
    ],
)
def test_shapes(backend, rng, x_shape, w_shape, transpose):
    check_all_gradients(backend, rng, x_shape, w_shape, transpose)


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [4, 6])
def test_halves(backend, rng, bits):
    check_all_gradients(backend, rng, (37, 128), (45, 128), True, bfloat16, bits)


@pytest.mark.parametrize("dtype", [swept(np.float32), bfloat16])
def test_an_adapter_is_trained_through_frozen_weights(backend, rng, dtype):
    weights = sample_weights(rng, (45, 128), dtype)

    def epilogue(product, adapted, gain):
        return (product + adapted) * gain

    def ours(x, *operands):
        frozen = map(backend.array, weights)
        return sk.quantized_matmul(x, *frozen, epilogue=epilogue, operands=operands)

    def formula(part):
        dense = weights_of(weights[0], *(torch.tensor(part(wide(x))) for x in weights[1:]))
        return lambda x, *operands: epilogue(x @ dense.T, *operands)

    inputs = tuple(sample(rng, shape, dtype) for shape in ((37, 128), (37, 45), (45,)))
    bound = roundings(128 * 37, dtype)
    check_gradients(backend, rng, ours, formula(np.positive), inputs, bound, sizes=formula(abs))


def test_dequantize(backend, rng):
    words, scales, biases = sample_weights(rng, (5, 128))
    scales[0, 0] = 0

    def ours(scales, biases):
        return sk.dequantize(backend.array(words), scales, biases)

    def formula(scales, biases):
        return weights_of(words, scales, biases)

    check_gradients(backend, rng, ours, formula, (scales, biases), roundings(64))


@pytest.mark.large
@pytest.mark.sweep
def test_second_derivatives(backend, rng):
    words, scales, biases = sample_weights(rng, (5, 128))

    def layer(x, scales, biases):
        frozen = backend.array(words)
        return sk.quantized_matmul(x / 8, frozen, scales, biases, epilogue=sk.math.tanh)

    check_two_orders(backend, layer, sample(rng, (3, 128)), scales, biases)


@pytest.mark.large
@pytest.mark.sweep
def test_scales_and_biases_follow_the_extremes_of_their_groups(backend, rng):
    check_two_orders(backend, lambda w: sk.quantize(w)[1:], sample(rng, (3, 128)))
