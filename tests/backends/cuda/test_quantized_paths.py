"""Each way in which a GPU multiplies by quantized weights."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cuda_plans import on
from support.layouts import contiguous, padded, shifted, transposed
from support.numerics import assert_close, assert_equal, sample, wide
from support.packed import FLOAT_MODES, check_product, codes_of, product, sample_weights

import steelkit as sk


def draw(rng, m, n, k, dtype=bfloat16, batch=(), **packing):
    return sample(rng, (m, k), dtype), sample_weights(rng, (*batch, n, k), dtype, **packing)


def on_sm90(tokens, bits=4):
    """The launches for so many tokens in a tile. With many, 4 bits are decoded in order."""
    return ["sm90_gemm"] if tokens > 64 and bits == 4 else ["shuffle_k", "sm90_gemm"]


@on("sm90")
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(
    ("bits", "group_size"),
    [(1, 32), (1, 64), (2, 64), (3, 64), (4, 32), (4, 128), (5, 32), (6, 128), (8, 64)],
)
@pytest.mark.parametrize("m", [5, 100, 384])
def test_each_code_meets_its_own_element_and_scale(
    backend, rng, launched, dtype, bits, group_size, m
):
    words, scales, _ = sample_weights(rng, (131, 384), dtype, bits=bits, group_size=group_size)
    scales = rng.choice([-2, -1, 0.5, 1], scales.shape).astype(dtype)
    weights = wide(np.repeat(scales, group_size, 1)) * (wide(codes_of(words, bits)) - 2)
    x = rng.permutation(np.eye(384, dtype=dtype))[:m]
    got = backend.run(sk.quantized_matmul, x, words, scales, -2 * scales, True, group_size, bits)
    assert_equal(got, wide(x) @ weights.T, dtype)
    assert launched == on_sm90(m, bits)


@on("sm90")
@pytest.mark.parametrize("m", [2, 13, 30, 61, 100, 530])
def test_every_count_of_tokens_with_every_edge_ragged(backend, rng, launched, m):
    check_product(backend, *draw(rng, m, 1031, 1600))
    assert launched == on_sm90(m)


@on("sm90", "sm90-wide")
@pytest.mark.parametrize(("m", "bits"), [(100, 4), (530, 4), (300, 8)])
def test_many_tokens_are_stored_by_tma(backend, rng, launched, m, bits):
    check_product(backend, *draw(rng, m, 328, 704, batch=(2,), bits=bits), bits=bits)
    assert launched == on_sm90(m, bits)


@on("sm90")
@pytest.mark.parametrize(("n", "layout"), [(6200, contiguous), (72, shifted)])
def test_many_tokens_are_shuffled_for_a_wide_weight_or_if_unaligned(
    backend, rng, launched, n, layout
):
    x, weights = draw(rng, 130, n, 128)
    check_product(backend, layout(x), weights)
    assert launched == ["shuffle_k", "sm90_gemm"]


@on("sm90")
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 32), (5, 64), (6, 64), (8, 128)])
@pytest.mark.parametrize("m", [20, 40, 100])
def test_other_widths_fit_beside_more_tokens(backend, rng, launched, bits, group_size, m):
    packing = {"bits": bits, "group_size": group_size}
    check_product(backend, *draw(rng, m, 531, 1408, **packing), **packing)
    assert launched == ["shuffle_k", "sm90_gemm"]


@on("sm90", "sm90-wide", "tma")
def test_a_long_k_is_split(backend, rng, launched):
    check_product(backend, *draw(rng, 3, 37, 2368))
    assert launched[-2:] == ["sm90_gemm" if len(launched) > 2 else "gemm", "reduce"]


@on("sm90")
@pytest.mark.parametrize("layout", [contiguous, transposed, shifted, padded])
def test_a_batch_of_weights_with_any_layout_of_the_rest(backend, rng, launched, layout):
    x, (words, scales, biases) = draw(rng, 9, 70, 320, batch=(3,))
    check_product(backend, layout(x), (words, layout(scales), layout(biases)))
    assert "sm90_gemm" in launched


@on("sm90")
@pytest.mark.parametrize(("m", "shape"), [(3, (3, 200)), (300, (200,)), (300, (300, 200))])
def test_operands_meet_the_transposed_product(backend, rng, launched, m, shape):
    words, scales, _ = sample_weights(rng, (200, 128), np.float16)
    x, operand = (rng.integers(-1, 2, each).astype(np.float16) for each in ((m, 128), shape))
    arguments = x, words, scales * 0 + 1, scales * 0 - 8
    got = backend.run(sk.quantized_matmul, *arguments, epilogue=np.subtract, operands=(operand,))
    assert_equal(got, wide(x) @ (wide(codes_of(words, 4)) - 8).T - operand, np.float16)
    assert launched == on_sm90(min(m, 64) if len(shape) > 1 else m)


@on("sm90")
@pytest.mark.parametrize("mode", FLOAT_MODES)
@pytest.mark.parametrize("m", [2, 40, 100, 300])
def test_float_modes_take_the_fast_kernel(backend, rng, launched, mode, m):
    check_product(backend, *draw(rng, m, 531, 1408, mode=mode), mode=mode)
    assert launched == on_sm90(m, FLOAT_MODES[mode][0])


@on("sm90", "sm90-wide")
@pytest.mark.parametrize(
    ("m", "dtype", "bits", "group_size"),
    [
        (40, bfloat16, 4, 64),
        (300, bfloat16, 4, 128),
        (100, np.float16, 8, 64),
        (3, bfloat16, 4, 64),
    ],
)
def test_codes_that_run_across_k(backend, rng, launched, m, dtype, bits, group_size):
    packing = {"bits": bits, "group_size": group_size}
    x, weights = (
        sample(rng, (2, m, 456), dtype),
        sample_weights(rng, (2, 456, 640), dtype, **packing),
    )
    check_product(backend, x, weights, transpose=False, **packing)
    assert launched == ["elementwise", "sm90_gemm"]


@on("sm90")
def test_codes_across_a_long_k_that_is_split(backend, rng, launched):
    x, weights = sample(rng, (40, 2368), bfloat16), sample_weights(rng, (2368, 64), bfloat16)
    check_product(backend, x, weights, transpose=False)
    assert launched[-2:] == ["sm90_gemm", "reduce"]


@on("tma", "portable-wide")
@pytest.mark.parametrize(
    "packing",
    [{}, {"bits": 3, "group_size": 16}, {"bits": 8, "group_size": 16}, {"mode": "nvfp4"}],
    ids=str,
)
def test_one_row_takes_one_launch(backend, rng, launched, packing):
    check_product(backend, *draw(rng, 1, 13, 4288, np.float32, (2,), **packing), **packing)
    assert launched == ["gemm"]


def check_experts(backend, rng, indices, count, n, k, transpose=True, in_order=True, **packing):
    """The row of an index that is out of range must be NaN, and no other."""
    indices, x = np.array(indices), sample(rng, (len(indices), 1, k), bfloat16)
    shape = (count, n, k) if transpose else (count, k, n)
    weights = sample_weights(rng, shape, bfloat16, **packing)
    options = {"transpose": transpose, **packing}
    got = backend.run(sk.gather_qmm, x, *weights, None, indices, sorted_indices=in_order, **options)
    is_void = (indices < 0) | (indices >= count)
    assert np.isnan(got[is_void].astype(np.float32)).all()
    for expert in np.unique(indices[~is_void]):
        own = indices == expert
        bounded = product(
            x[own, 0], [each[expert] for each in weights], rounds_to_half=True, **options
        )
        assert_close(got[own, 0], *bounded, bfloat16)


@on("sm90", "sm90-wide")
@pytest.mark.parametrize(
    "counts",
    [[1, 0, 9, 2, 0], [40, 0, 1, 32, 7], [0, 64, 65, 3, 50], [700, 0, 1, 128, 129]],
    ids=["tiles of 8", "tiles of 32", "tiles of 64", "clusters"],
)
@pytest.mark.parametrize("n", [323, 328])
def test_quantized_experts_take_the_fast_kernel(backend, rng, launched, counts, n):
    check_experts(backend, rng, np.repeat(range(5), counts), 5, n, 704)
    expected = ["list_segments", *on_sm90(counts[0]), "poison"]
    assert launched[-len(expected) :] == expected


@on("sm90", "tma")
@pytest.mark.parametrize("count", [4, 100], ids=["dense", "sparse"])
@pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "shuffled"])
def test_a_bad_index_spoils_only_its_own_quantized_product(backend, rng, launched, count, in_order):
    indices = [-1, 0, 0, -1, 0, *[2] * 11, 3, 500]
    indices = indices if in_order else rng.permutation(indices)
    check_experts(backend, rng, indices, count, 70, 128, in_order=in_order, bits=3, group_size=32)
    assert "poison" in launched


@on("sm90", "tma")
@pytest.mark.parametrize("indices", [[1], [0, 2], [-1, 2]], ids=str)
def test_few_tokens_split_k_of_their_experts(backend, rng, launched, indices):
    check_experts(backend, rng, indices, 3, 37, 2368)
    assert launched[-2:] == ["reduce", "poison"]


@on("sm90")
def test_many_tokens_take_the_fast_kernel_across_k(backend, rng, launched):
    check_experts(backend, rng, np.repeat(range(3), [200, 0, 35]), 3, 192, 128, transpose=False)
    assert launched[-2:] == ["sm90_gemm", "poison"]


@on("sm90", "portable-wide")
def test_experts_with_a_ragged_k_across_their_codes_take_the_portable_kernel(
    backend, rng, launched
):
    check_experts(backend, rng, np.repeat(range(3), [70, 0, 5]), 3, 192, 83, transpose=False)
    assert launched[-2:] == ["gemm", "poison"]
