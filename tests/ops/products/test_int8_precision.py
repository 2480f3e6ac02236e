"""`precision="int8"`, which lets a product round `x` to 8 bits in groups."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.backends import swept
from support.layouts import column_major, stepped
from support.numerics import assert_close, assert_same_bits, sample, wide
from support.packed import check_product, product, rounding_error, sample_weights
from support.picked import picked

import steelkit as sk

FORMATS = [{}, {"bits": 8}, {"mode": "mxfp4"}, {"mode": "nvfp4"}, {"bits": 3, "group_size": 32}]
FORMATS += map(
    swept,
    [
        {"bits": 1},
        {"bits": 2, "group_size": 16},
        {"bits": 6},
        {"group_size": 256},
        {"mode": "mxfp8"},
    ],
)


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("rows", [1, 7, 37])
def test_each_element_is_within_half_a_step(backend, rng, options, rows):
    weights, x = sample_weights(rng, (83, 2304), **options), sample(rng, (rows, 2304))
    check_product(backend, x * np.exp(sample(rng, (rows, 2304))), weights, "int8", **options)


@pytest.mark.parametrize("layout", [column_major, stepped])
@pytest.mark.parametrize("rows", [3, 37])
def test_any_layout_and_dtype(backend, rng, layout, rows):
    weights, x = sample_weights(rng, (2, 83, 576), bfloat16), sample(rng, (2, rows, 576), bfloat16)
    check_product(backend, layout(x), tuple(map(layout, weights)), "int8")


@pytest.mark.parametrize("rows", [3, 37])
@pytest.mark.parametrize("exponent", [-120, -95, 100])
def test_activations_of_any_size(backend, rng, rows, exponent):
    x = np.ldexp(sample(rng, (rows, 512)), exponent)
    x[0, :64] = 0
    words, *factors = sample_weights(rng, (83, 512))
    check_product(backend, x, (words, *(np.ldexp(y, -exponent // 4) for y in factors)), "int8")


@pytest.mark.parametrize("rows", [3, 37])
@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
def test_a_row_that_is_not_finite_stays_so(backend, rng, rows, odd):
    x, weights = sample(rng, (rows, 512)), sample_weights(rng, (83, 512))
    want, error = product(x, weights)
    error += rounding_error(x, weights)
    x[1, 300] = odd
    got = backend.run(sk.quantized_matmul, x, *weights, precision="int8")
    assert not np.isfinite(got[1]).any()
    assert_close(*(np.delete(y, 1, 0) for y in (got, want, error)), np.float32)


def test_experts_with_any_number_of_tokens(backend, rng):
    weights, indices = sample_weights(rng, (5, 83, 512)), np.repeat([3, 0, 4, 1], [1, 2, 6, 40])
    x, chosen = sample(rng, (49, 1, 512)), [picked(y, indices) for y in weights]
    got = backend.run(sk.gather_qmm, x, *weights, rhs_indices=indices, precision="int8")
    want, error = product(x, chosen)
    assert_close(got, want, error + rounding_error(x, chosen), np.float32)


@pytest.mark.parametrize("rows", [2, 37])
def test_its_error_is_no_larger_than_that_of_127_steps(backend, rng, rows):
    x, weights = sample(rng, (rows, 4096)), sample_weights(rng, (256, 4096))
    groups = wide(x).reshape(rows, -1, 64)
    steps = abs(groups).max(-1, keepdims=True) / 127
    usual, _ = product((np.rint(groups / steps) * steps).reshape(x.shape), weights)
    got, (want, _) = (
        backend.run(sk.quantized_matmul, x, *weights, precision="int8"),
        product(x, weights),
    )
    assert np.linalg.norm(got - want) < 1.02 * np.linalg.norm(usual - want)  # 2% is the noise


@pytest.mark.gradients
def test_gradients_are_not_rounded(backend, rng):
    words, *factors = map(backend.array, sample_weights(rng, (128, 128)))
    x, seed = sample(rng, (2, 20, 128))
    for transpose in (True, False):
        got, want = (
            backend.gradients(
                lambda x, way=way, how=(transpose,): sk.quantized_matmul(
                    x, words, *factors, *how, precision=way
                ),
                [x],
                seed,
            )
            for way in ("int8", "full")
        )
        assert_same_bits(*got, *want)
