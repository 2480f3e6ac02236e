"""The quantized and gathered functions under the transforms of PyTorch, JAX and MLX.

Each is held to the bits of the eager call on tensors, which the other tests hold to float64.
"""

import numpy as np
import pytest
import torch
from support.backends import BACKENDS, flatten, swept
from support.compiling import assert_same, compiled, without_recompiling
from support.numerics import assert_same_bits, sample
from support.other_backends import OTHER_BACKENDS, is_at_hand
from support.packed import sample_weights

import steelkit as sk

TORCH = BACKENDS["torch"]


def quantize(rng, rows):
    return sk.quantize, sample(rng, (rows, 128))


def dequantize(rng, rows):
    words, scales, biases = sample_weights(rng, (rows, 128))
    return lambda scales, words, biases: sk.dequantize(words, scales, biases), scales, words, biases


def transposed_product(rng, rows):
    def layer(x, gain, *weights):
        return sk.quantized_matmul(x, *weights, epilogue=np.multiply, operands=(gain,))

    return layer, sample(rng, (rows, 128)), sample(rng, 45), *sample_weights(rng, (45, 128))


def plain_product(rng, rows):
    def layer(x, *weights):
        return sk.quantized_matmul(x, *weights, transpose=False)

    return layer, sample(rng, (rows, 45)), *sample_weights(rng, (45, 128))


def experts(rng, rows):
    def layer(tokens, weights, indices):
        return sk.gather_mm(tokens, weights, rhs_indices=indices)

    indices = rng.integers(4, size=(rows, 2), dtype=np.int32)
    return layer, sample(rng, (rows, 1, 1, 21)), sample(rng, (4, 21, 45)), indices


def quantized_experts(rng, rows):
    def layer(tokens, indices, *weights):
        return sk.gather_qmm(tokens, *weights, rhs_indices=indices)

    indices = rng.integers(4, size=(rows, 2), dtype=np.int32)
    return layer, sample(rng, (rows, 1, 1, 128)), indices, *sample_weights(rng, (4, 45, 128))


def small_floats(rng, rows):
    def layer(x, *weights):
        return sk.quantized_matmul(x, *weights, mode="mxfp4")

    return layer, sample(rng, (rows, 128)), *sample_weights(rng, (45, 128), mode="mxfp4")


def rounded_factors(rng, rows):
    return sk.qqmm, sample(rng, (rows, 128)), *sample_weights(rng, (45, 128), mode="nvfp4")


def scaled_bytes(rng, rows):
    def layer(gain, *arrays):
        return sk.scaled_mm(*arrays, epilogue=np.multiply, operands=(gain,), dtype="float32")

    factors = sample(rng, (rows, 256), np.int8), sample(rng, (256, 45), np.int8)
    return layer, sample(rng, (rows, 1)), *factors, sample(rng, (rows, 2)), sample(rng, (2, 1))


def segments(rng, rows):
    bounds = np.array([[0, 3], [3, 3], [5, 70]], np.int32)
    return sk.segmented_mm, sample(rng, (rows, 70)), sample(rng, (70, 45)), bounds


# Each gives a function and its arguments, of which the first is a float with so many rows.
CALLS = [quantize, dequantize, transposed_product, plain_product]
CALLS += [experts, quantized_experts, small_floats, rounded_factors, scaled_bytes, segments]


def on_tensors(test):
    return pytest.mark.gradients(pytest.mark.tensors(pytest.mark.large(test)))


@on_tensors
@pytest.mark.parametrize("make", CALLS)
@pytest.mark.sweep(make=[dequantize, transposed_product, plain_product, small_floats, segments])
def test_one_graph_serves_all_lengths(backend, rng, make):
    def tensors(rows):
        x, *others = map(backend.array, make(rng, rows)[1:])
        return x.requires_grad_(make is not quantize), *others

    torch.compiler.reset()
    function, *_ = make(rng, 20)
    graph = compiled(function, dynamic=True)
    assert_same(graph, function, *tensors(20))
    with without_recompiling():
        assert_same(graph, function, *tensors(67))


@on_tensors
@pytest.mark.parametrize("make", [plain_product, experts, quantized_experts, swept(segments)])
def test_autocast_lowers_products(backend, rng, make):
    function, *arrays = make(rng, 20)
    tensors = [*map(backend.array, arrays)]
    with torch.autocast(backend.device, torch.bfloat16):
        got = function(*tensors)
    want = function(*(x.bfloat16() if x.is_floating_point() else x for x in tensors))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@on_tensors
def test_autocast_leaves_the_format_alone(backend, rng):
    w = backend.array(sample(rng, (20, 128)))
    with torch.autocast(backend.device, torch.bfloat16):
        got = sk.dequantize(*sk.quantize(w))
    torch.testing.assert_close(got, sk.dequantize(*sk.quantize(w)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["jax", "mlx"])
@pytest.mark.parametrize("make", [swept(quantize), *CALLS[1:]])
def test_jax_and_mlx_give_what_pytorch_does(rng, name, make):
    if not is_at_hand(name):
        pytest.skip(f"needs {name}")
    other, (function, x, *rest) = OTHER_BACKENDS[name], make(rng, 20)
    transformed = other.jax.jit(function) if name == "jax" else function
    wanted = flatten([TORCH.run(function, x, *rest)])
    for got, want in zip(flatten([other.run(transformed, x, *rest)]), wanted, strict=True):
        assert_same_bits(got, want)

    def gradient(backend, function):
        def last_result(x):
            return flatten([function(x, *map(backend.array, rest))])[-1]

        return backend.gradients(last_result, (x,), np.cos(wanted[-1]))[0]

    assert_same_bits(gradient(other, transformed), gradient(TORCH, function))
