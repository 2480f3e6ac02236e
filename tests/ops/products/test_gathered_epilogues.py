"""The epilogues of gather_mm and gather_qmm, whose operands follow the result's own order."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.packed import product, rounds_weights, sample_weights
from support.picked import picked

import steelkit as sk


def biased(y, bias, weight):
    return sk.math.relu(y + bias) * weight


@pytest.mark.parametrize("order", ["any", "sorted", "none"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_operands_belong_to_the_tokens(backend, rng, order, is_quantized):
    indices = {"any": rng.integers(5, size=30), "sorted": np.arange(30) // 7, "none": None}[order]
    tokens = 5 if indices is None else 30
    x, bias = sample(rng, (tokens, 2, 64), bfloat16), sample(rng, (tokens, 1, 40))
    options = {"rhs_indices": indices, "sorted_indices": order == "sorted"}
    options |= {"epilogue": biased, "operands": (bias, 0.5)}
    if is_quantized:
        weights = sample_weights(rng, (5, 40, 64), bfloat16)
        got, rounds = (
            backend.run(sk.gather_qmm, x, *weights, **options),
            rounds_weights(backend, x, weights),
        )
        want, error = product(x, [picked(y, indices) for y in weights], rounds_to_half=rounds)
    else:
        w = sample(rng, (5, 64, 40), bfloat16)
        got, w = backend.run(sk.gather_mm, x, w, **options), picked(w, indices)
        want, error = wide(x) @ wide(w), dot_error(x, w, bfloat16)
    assert_close(got, np.maximum(want + bias, 0) / 2, error, bfloat16)


def test_several_results_and_an_empty_k(backend):
    a, b = np.ones((3, 1, 0), np.float32), np.ones((2, 0, 4), np.float32)
    got = backend.run(sk.gather_mm, a, b, None, [1, 0, 1], epilogue=lambda y: (y + 1, y - 1))
    assert_equal(np.stack(got), np.multiply.outer([1, -1], np.ones((3, 1, 4))), np.float32)


@pytest.mark.gradients
def test_gradients_of_two_orders(backend, rng):
    def function(x, w, gate):
        epilogue = {"epilogue": lambda y, gate: sk.math.tanh(y) * gate, "operands": (gate,)}
        return sk.gather_mm(x, w, rhs_indices=[1, 0, 1], **epilogue)

    shapes = (3, 1, 4), (2, 4, 5), (3, 1, 1)
    backend.check_two_orders(function, [sample(rng, shape, np.float64) for shape in shapes])
