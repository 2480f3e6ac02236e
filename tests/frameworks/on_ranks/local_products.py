"""Quantized and gathered products. Their formula is the same call on whole tensors."""

import operator

import pytest
import torch
from support.sharding import N, assert_matches, check, collectives, normal, place, placements

import steelkit as sk


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients"),
    [
        ("0 R R R R", "0", "", "0 P P P"),
        ("R 0 0 0 0", "1", "", "P 0 0 0"),
        ("1 R 1 1 1", "R", None, None),  # shards of words need not hold whole groups
    ],
)
def test_quantized_products(line, given, result, sends, gradients):
    def layer(x, gain, *weights):
        return sk.quantized_matmul(x, *weights, epilogue=operator.mul, operands=(gain,))

    arrays = normal(N + 1, 128), normal(N), *sk.quantize(normal(N, 128))
    check(line, layer, layer, arrays, given, result, sends, gradients)


@pytest.mark.parametrize(("given", "result"), [("0 R", "0"), ("R 0", "1"), ("1 1", "R")])
def test_both_factors_are_rounded_in_whole_groups(line, given, result):
    check(line, sk.qqmm, sk.qqmm, (normal(N + 1, 96), normal(N, 96)), given, result, None, None)


@pytest.mark.parametrize(("given", "result"), [("0 R 0 R", "0"), ("1 1 R R", "R")])
def test_no_block_of_scales_is_split(line, given, result):
    a, b = (normal(*shape).mul(9).to(torch.int8) for shape in [(N, 256), (256, 256)])
    arrays = a, b, normal(N, 2), normal(2, 2)
    got = sk.scaled_mm(*map(place, [line] * 4, arrays, given.split()), dtype=torch.float32)
    assert got.placements == placements(line, result)
    assert_matches(got, sk.scaled_mm(*arrays, dtype=torch.float32))


@pytest.mark.parametrize(("given", "result", "sends"), [("0", "0", ""), ("1", "R", None)])
def test_weights_are_quantized_row_by_row(line, given, result, sends):
    w = normal(N, 128)
    with collectives(line, sends):
        got = sk.dequantize(*sk.quantize(place(line, w, given)))
    assert got.placements == placements(line, result)
    assert_matches(got, sk.dequantize(*sk.quantize(w)))


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients"),
    [("0 R 0", "0", "", "0 P"), ("R 2 R", "2", "", "P 2"), ("R 0 R", "R", "all_gather", "R 0")],
)
def test_experts(line, given, result, sends, gradients):
    def layer(tokens, experts, indices):
        return sk.gather_mm(tokens, experts, rhs_indices=indices, sorted_indices=True)

    arrays = normal(N, 1, 21), normal(4, 21, N), torch.randint(4, (N,)).sort().values
    check(line, layer, layer, arrays, given, result, sends, gradients)


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients"),
    [
        ("0 0 R R R", "0", "", "0 P P"),
        ("R R 1 1 1", "2", "", "P 1 1"),
        ("R R 0 0 0", "R", None, "R 0 0"),
    ],
)
def test_quantized_experts(line, given, result, sends, gradients):
    def layer(tokens, indices, *weights):
        return sk.gather_qmm(tokens, *weights, rhs_indices=indices)

    arrays = normal(N, 1, 64), torch.randint(4, (N,)), *sk.quantize(normal(4, N, 64))
    check(line, layer, layer, arrays, given, result, sends, gradients)


@pytest.mark.parametrize(("given", "result"), [("R R 0", "0"), ("0 R R", "1"), ("1 0 1", "R")])
def test_segments(line, given, result):
    arrays = normal(N, N), normal(N, N), torch.tensor([[0, 30], [40, N]])
    check(line, sk.segmented_mm, sk.segmented_mm, arrays, given, result)
