"""Reductions and softmax."""

import math

import pytest
import torch
from support.sharding import N, assert_matches, check, normal, on_a_line, place

import steelkit as sk

REDUCTIONS = {
    sk.sum: torch.sum,
    sk.prod: torch.prod,
    sk.min: torch.amin,
    sk.max: torch.amax,
    sk.logsumexp: torch.logsumexp,
}


@pytest.mark.parametrize("ours", [sk.sum, sk.max, *map(on_a_line, (sk.prod, sk.min, sk.logsumexp))])
@pytest.mark.parametrize("rows", [N, 1])
def test_reductions_over_a_sharded_axis(mesh, ours, rows):
    """The values have ties, in unequal numbers on the ranks."""
    x, formula = normal(rows, N).round().clamp(-1, 1) / 4 + 1, REDUCTIONS[ours]
    sends = "all_reduce" if ours is sk.sum else "all_gather"
    check(mesh, lambda x: ours(x, 0), lambda x: formula(x, 0), [x], "0", "R", sends, "0", "")


def test_reductions_over_other_axes(mesh):
    x = normal(N, N)
    check(mesh, lambda x: sk.max(x, 0), lambda x: x.amax(0), [x], "1", "0", "", "1", "")
    check(mesh, lambda x: sk.sum(x, 0, True), lambda x: x.sum(0, True), [x], "1", "1", "", "1", "")
    check(mesh, lambda x: sk.max(x, 0), lambda x: x.amax(0), [x], "P", "R", "all_reduce")


def test_reductions_on_both_dimensions_of_a_mesh(grid):
    x = normal(N, N).round().clamp(-1, 1)
    check(grid, sk.max, torch.amax, [x], "10", "R", gradients="10")
    check(grid, lambda x: sk.sum(x, 0), lambda x: x.sum(0), [x], "01", "R0", gradients="01")


def test_reductions_of_integers_and_special_values(line):
    counts = torch.randint(-100, 100, (N,), dtype=torch.int8)
    for ours, formula in ((sk.sum, torch.sum), (sk.min, torch.min), (sk.all, torch.all)):
        check(line, ours, formula, [counts], "0", "R")
    wrapped = sk.sum(place(line, counts, "0"), dtype=torch.uint16)  # which gloo cannot send
    assert wrapped.to_local().item() == counts.sum().item() % 65536

    x = normal(N, N)
    x[-1, 0], x[:, 1], x[:-1, 2], x[0, 3] = math.nan, -math.inf, -math.inf, math.inf
    assert_matches(sk.max(place(line, x, "0"), 0), x.amax(0))
    assert_matches(sk.logsumexp(place(line, x, "0"), 0), x.logsumexp(0))
    assert_matches(sk.softmax(place(line, x, "0"), 0), x.softmax(0))


def test_the_weights_of_huge_scores(line):
    x = torch.full((N,), -1e300, dtype=torch.float64)
    check(line, sk.logsumexp, lambda x: x.mean(), [x], "0", "R")


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_zero_beats_a_shard_that_overflows(line, is_trained):
    x = torch.full((N,), 1e100, dtype=torch.float64)
    x[N // 2] = 0
    placed = place(line, x, "0").requires_grad_(is_trained)
    assert sk.prod(placed).full_tensor() == 0
    assert not sk.cumprod(placed, 0).full_tensor()[N // 2 :].any()


@pytest.mark.parametrize("given", ["0", "1"])
def test_order_is_kept_over_several_axes(line, given):
    x = torch.zeros(N, N)
    x[3, -1], x[4, 0] = 1, 2
    last = sk.reduce(lambda a, b: sk.math.where(b != 0, b, a), place(line, x, given), 0)
    assert last.full_tensor() == 2


def test_a_user_reduction_exchanges_carries(mesh):
    def ours(x, weight):
        return sk.reduce(
            lambda p, q: (p[0] + q[0], sk.math.maximum(p[1], q[1]), p[2] + q[2]),
            (x, weight),
            (0, -math.inf, 0),
            axis=0,
            prologue=lambda x, weight: (x * weight, x, 1),
            epilogue=lambda total, peak, count: (total / count, peak * peak),
        )

    def formula(x, weight):
        return (x * weight).mean(0), x.amax(0) ** 2

    check(mesh, ours, formula, (normal(N, N), normal(N)), "0 R", "R", gradients="0 P")


@pytest.mark.parametrize(
    ("given", "sends", "sends_back"), [("0", "all_gather", "all_reduce"), ("1", "", "")]
)
def test_softmax(mesh, given, sends, sends_back):
    x = normal(N, N)
    x[:, 0] = -1e300  # where the lse has lost the number of elements
    ours, formula = (lambda x: sk.softmax(x, 0)), (lambda x: x.softmax(0))
    check(mesh, ours, formula, [x], given, given, sends, given, sends_back)
