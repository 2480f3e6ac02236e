"""Holding a function under torch.compile to the same function without it."""

import torch

from support.backends import flatten


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def without_recompiling():
    return torch.compiler.set_stance("fail_on_recompile")


def with_gradients(function, x, *others):
    """The results, and the gradient of each. A sum of those would depend on the graph's order."""
    results, found = function(x, *others), []
    for number in range(len(flatten([results]))):
        result = flatten([function(x, *others)])[number]  # a compiled backward pass runs only once
        if result.requires_grad:
            weights = torch.arange(result.numel()).cos().reshape(result.shape).to(result)
            found += torch.autograd.grad(result, x, weights)
    return results, found


def assert_same(function, reference, *arguments):
    (got, gradients), (want, expected) = (
        with_gradients(each, *arguments) for each in (function, reference)
    )
    assert type(got) is type(want)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    # PyTorch adds up the shares of an argument that is used more than once, in any order.
    for gradient, wanted in zip(gradients, expected, strict=True):
        bound = 8 * torch.finfo(wanted.dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(gradient, wanted, rtol=0, atol=bound)
