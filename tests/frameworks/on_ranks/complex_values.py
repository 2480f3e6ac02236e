"""Complex numbers, which travel as their parts."""

import pytest
import torch
from support import complex_numbers
from support.sharding import N, check, normal

import steelkit as sk


def turns(*shape):
    return torch.exp(0.1j * normal(*shape)).to(torch.complex64)


def test_complex_reductions(line):
    if line.size() > 2:
        pytest.skip("its gradients take long to compile, so it is left to the sweep's mesh")

    def formula(x):
        return x.sum(0), x.exp().sum(0).log()

    check(line, lambda x: (sk.sum(x, 0), sk.logsumexp(x, 0)), formula, [turns(N, 20)], "0", "R")
    check(line, sk.softmax, lambda x: x.exp() / x.exp().sum(), [turns(N)], "0", "0")


def test_a_complex_recurrence(line):
    ours, formula = complex_numbers.recurrence, complex_numbers.recurrence_in_a_loop
    check(line, ours, formula, (turns(20), turns(N, 20), turns(20)), "R 0 R", "0")


def test_a_complex_product(line):
    check(line, sk.matmul, torch.matmul, (turns(N, 20), turns(20, 19)), "0 R", "0")


def test_a_complex_product_whose_k_is_sharded(line):
    check(line, sk.matmul, torch.matmul, (turns(19, N), turns(N, 20)), "1 0", "R")
    with torch.no_grad():  # real matrices, whose product alone could be summed over the ranks
        c, a, b = turns(20), normal(19, N).float(), normal(N, 20).float()
        check(line, sk.addmm, lambda c, a, b: c + a @ b, (c, a, b), "R 1 0", "R")
