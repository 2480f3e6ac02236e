"""Each way in which a GPU multiplies by quantized weights."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cuda_plans import on
from support.layouts import contiguous, padded, shifted, transposed
from support.numerics import assert_equal, sample, wide
from support.packed import check_product, codes_of, sample_weights

import steelkit as sk


def draw(rng, m, n, k, dtype=bfloat16, batch=(), **packing):
    return sample(rng, (m, k), dtype), sample_weights(rng, (*batch, n, k), dtype, **packing)


@on("hopper")
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(
    ("bits", "group_size"), [(2, 64), (3, 64), (4, 32), (4, 128), (5, 32), (6, 128), (8, 64)]
)
@pytest.mark.parametrize("m", [5, 384])
def test_each_code_meets_its_own_element_and_scale(
    backend, rng, launched, dtype, bits, group_size, m
):
    words, scales, _ = sample_weights(rng, (131, 384), dtype, bits=bits, group_size=group_size)
    scales = rng.choice([-2, -1, 0.5, 1], scales.shape).astype(dtype)
    weights = wide(np.repeat(scales, group_size, 1)) * (wide(codes_of(words, bits)) - 2)
    x = rng.permutation(np.eye(384, dtype=dtype))[:m]
    got = backend.run(sk.quantized_matmul, x, words, scales, -2 * scales, True, group_size, bits)
    assert_equal(got, wide(x) @ weights.T, dtype)
    assert launched == ["shuffle_k", "sm90_gemm"]


@on("hopper")
@pytest.mark.parametrize("m", [1, 13, 30, 61, 100, 530])
def test_every_count_of_tokens_with_every_edge_ragged(backend, rng, launched, m):
    check_product(backend, *draw(rng, m, 1031, 1600))
    assert launched == ["shuffle_k", "sm90_gemm"]


@on("hopper")
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 32), (5, 64), (6, 64), (8, 128)])
@pytest.mark.parametrize("m", [20, 40, 100])
def test_other_widths_fit_beside_more_tokens(backend, rng, launched, bits, group_size, m):
    packing = {"bits": bits, "group_size": group_size}
    check_product(backend, *draw(rng, m, 531, 1408, **packing), **packing)
    assert launched == ["shuffle_k", "sm90_gemm"]


@on("hopper", "hopper-wide", "tma")
def test_a_deep_product_is_split(backend, rng, launched):
    check_product(backend, *draw(rng, 3, 37, 2368))
    assert launched[-2:] == ["sm90_gemm" if len(launched) > 2 else "gemm", "reduce"]


@on("hopper")
@pytest.mark.parametrize("layout", [contiguous, transposed, shifted, padded])
def test_a_batch_of_weights_with_any_layout_of_the_rest(backend, rng, launched, layout):
    x, (words, scales, biases) = draw(rng, 9, 70, 320, batch=(3,))
    check_product(backend, layout(x), (words, layout(scales), layout(biases)))
    assert "sm90_gemm" in launched


@on("hopper")
@pytest.mark.parametrize(("m", "shape"), [(3, (3, 200)), (300, (200,)), (300, (300, 200))])
def test_operands_meet_the_transposed_product(backend, rng, launched, m, shape):
    words, scales, _ = sample_weights(rng, (200, 128), np.float16)
    x, operand = (rng.integers(-1, 2, each).astype(np.float16) for each in ((m, 128), shape))
    arguments = x, words, scales * 0 + 1, scales * 0 - 8
    got = backend.run(sk.quantized_matmul, *arguments, epilogue=np.subtract, operands=(operand,))
    assert_equal(got, wide(x) @ (wide(codes_of(words, 4)) - 8).T - operand, np.float16)
    assert launched == ["shuffle_k", "sm90_gemm"]
