"""Row functions, losses and products that reduce. Their formula is the call on whole tensors."""

import numpy as np
import pytest
import torch
from support.sharding import N, check, normal

import steelkit as sk


@pytest.mark.parametrize(("given", "result", "sends"), [("0 R", "0", ""), ("1 0", "R", None)])
def test_a_row_function(line, given, result, sends):
    def normed(x, gain):
        return sk.rowwise(lambda x, gain: (sk.math.max(x), x * gain - sk.math.mean(x)), x, gain)

    check(line, normed, normed, (normal(N, N), normal(N)), given, result, sends)


def test_built_ins_keep_their_tokens_sharded(line):
    def loss(x, gain, weight, targets):
        hidden = sk.rope(sk.rms_norm(x, gain, 0.1), 20, base=100.0)
        return sk.linear_cross_entropy(hidden, weight, targets, reduction="none")

    arrays = normal(N, 3, 20), normal(20), normal(30, 20), torch.randint(30, (N, 3))
    check(line, loss, loss, arrays, "0 R R 0", "0", "")


def test_a_mean_loss_counts_every_ranks_targets(line):
    targets = torch.randint(30, (N,)).masked_fill(torch.arange(N) < 20, -100)
    loss, arrays = sk.linear_cross_entropy, (normal(N, 20), normal(30, 20), targets)
    check(line, loss, loss, arrays, "0 0 0", "R")


@pytest.mark.parametrize(("given", "result"), [("0 R", "0"), ("R 1", "R"), ("1 0", "R")])
def test_products_that_reduce(line, given, result):
    def density(a, b):
        return sk.matmul_reduce(a, b, np.add, 0, prologue=sk.math.tanh)

    check(line, density, density, (normal(N, N), normal(N, N)), given, result)


@pytest.mark.parametrize(("given", "result"), [("0 R", "0"), ("1 0", "R")])
def test_an_epilogue_with_two_results(line, given, result):
    def layer(a, b):
        return sk.matmul(a, b, epilogue=lambda y: (sk.math.tanh(y), y))

    check(line, layer, layer, (normal(N, N), normal(N, N)), given, result)


@pytest.mark.parametrize(("given", "result", "sends"), [("0 R", "0", ""), ("1 0", "R", None)])
def test_a_recurrence(line, given, result, sends):
    def filtered(x, gain):
        return sk.recurrence(lambda h, x, gain: (sk.math.tanh(h * gain + x), h), (x, gain), 0, 1)

    check(line, filtered, filtered, (normal(N, N), normal(N)), given, result, sends)


def test_the_delta_rule_keeps_its_batch_sharded(line):
    def layer(x, gamma):
        return sk.gated_delta_update(x / 4, x / 4, x, gamma / 4, gamma / 4)

    check(line, layer, layer, (normal(N, 5, 2, 3), normal(N, 5, 2)), "0 0", "0", "")
