"""Dense and block-masked products."""

import functools
import math

import pytest
import torch
from support.sharding import N, assert_matches, check, normal, on_a_line, place
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import steelkit as sk


def layer(a, b, bias):
    return sk.matmul(a, b, epilogue=lambda x, c, s: sk.math.tanh(s * x + c), operands=(bias, 0.1))


def layer_formula(a, b, bias):
    return torch.tanh(0.1 * (a @ b) + bias)


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients", "sends_back"),
    [
        ("0 R R", "0", "", "0 P P", ""),
        on_a_line("R 1 0", "1", "", "P 1 0", ""),
        ("1 0 R", "R", "all_reduce", "1 0 R", ""),
        on_a_line("1 R R", "R", "all_reduce", "1 0 R", ""),
        ("1 0 0", "1", "reduce_scatter", "1 0 0", "all_gather"),
        ("0 1 R", "0", "all_gather", "0 1 P", "reduce_scatter"),  # b is the smaller
        ("P R P", "R", "all_reduce all_reduce", "R R R", ""),
    ],
)
def test_a_product_has_one_epilogue(mesh, given, result, sends, gradients, sends_back):
    arrays = normal(N + 3, N + 2), normal(N + 2, N), normal(N)
    check(mesh, layer, layer_formula, arrays, given, result, sends, gradients, sends_back)


def test_a_product_on_both_dimensions_of_a_mesh(grid):
    arrays = normal(N + 3, N + 2), normal(N + 2, N), normal(N)
    check(grid, layer, layer_formula, arrays, "0R R1 R0", "01", "", "0P P1 P0", "")
    check(grid, layer, layer_formula, arrays, "01 R0 RR", "0R", None, "01 P0 PR", "")


def test_a_strided_shard_is_redistributed(grid):
    a, b = normal(N + 1, N).requires_grad_(), normal(N, N)
    strided = (_StridedShard(0, split_factor=2), Shard(0))  # as under FSDP and tensor parallelism
    placed = distribute_tensor(a.detach(), grid, strided, src_data_rank=None).requires_grad_()
    got, cotangent = sk.matmul(placed, place(grid, b, "R")), normal(N + 1, N)
    assert_matches(got, a @ b)
    got.backward(place(grid, cotangent, "R"))
    assert placed.grad.placements == strided
    assert_matches(placed.grad, cotangent @ b.T)


@pytest.mark.parametrize(
    ("a", "b", "given", "result"),
    [
        ((2, N, N), (1, N, N), "0 R", "0"),
        ((1, N, N), (2, N, N), "0 0", "0"),  # a is broadcast along the axis that shards it
        ((N,), (N,), "0 0", "R"),
        ((N, 1), (1, N), "1 0", "R"),
        ((N, 0), (0, N), "0 R", "0"),
    ],
)
def test_batches_vectors_and_empty_shards(line, a, b, given, result):
    check(line, sk.matmul, torch.matmul, (normal(*a), normal(*b)), given, result)


@pytest.mark.parametrize("beta", [0, 3])
def test_addmm_adds_c_once(line, beta):
    arrays = normal(N, N) if beta else normal(N, N) * math.nan, normal(N, N), normal(N, N)
    ours, formula = (functools.partial(f, alpha=2, beta=beta) for f in (sk.addmm, torch.addmm))
    check(line, ours, formula, arrays, "R 1 0", "R", "all_reduce")


def test_halves_are_rounded_once(mesh):
    """Each shard's sum needs more bits than bfloat16 has, but their total is small."""
    x = torch.tensor([[256.0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, -256]], dtype=torch.bfloat16)
    placed, ones = place(mesh, x, "1"), place(mesh, torch.ones_like(x[0]), "0")
    three = torch.tensor([3.0], dtype=torch.bfloat16)
    assert_matches(sk.matmul(placed, ones), three)
    assert_matches(sk.sum(placed, 1), three)
    assert_matches(sk.cumsum(placed, 1), x.float().cumsum(1).bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(sk.matmul(placed.float(), ones.float()), three)


def masked(a, b, *masks):
    return sk.block_masked_mm(a, b, 32, *masks, epilogue=lambda x: x * x / 64)


def masked_formula(a, b, *masks):
    out, lhs, rhs = (x.repeat_interleave(32, 0).repeat_interleave(32, 1) for x in masks)
    (m, k), n = a.shape, b.shape[1]
    return (((a * lhs[:m, :k]) @ (b * rhs[:k, :n])) * out[:m, :n]) ** 2 / 64


@pytest.mark.parametrize(
    ("blocks", "given", "result", "sends"),
    [
        (3.2, "0 R R R R", "0", ""),
        on_a_line(3.2, "R 1 R R R", "1", ""),
        on_a_line(3.2, "1 0 R 1 0", "R", None),
        (12, "0 R 0 0 R", "0", ""),  # shards end at the edges of blocks
    ],
)
def test_block_masks(mesh, blocks, given, result, sends):
    size, count = int(32 * blocks), math.ceil(blocks)
    masks = [normal(count, count) * (normal(count, count) > -0.5) for _ in range(3)]
    arrays = normal(size, size) / 4, normal(size, size) / 4, *masks
    check(mesh, masked, masked_formula, arrays, given, result, sends)
