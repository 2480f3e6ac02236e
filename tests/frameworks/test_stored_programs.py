"""Programs that a release has exported still run, and train.

A saved program holds calls of our registered ops. `exported-0.1.0.json` has the arguments that
0.1.0 wrote for each of CALLS. Unlike the whole archive, they do not depend on PyTorch's version.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support.monoids import decay

import steelkit as sk

CALLS = {
    "epilogue": lambda x, w: sk.matmul(x, w, epilogue=lambda y, x: np.tanh(y) * x, operands=(x,)),
    "addmm": lambda x, w: sk.addmm(x, x, w, 2.0, 0.5),
    "quantize": lambda x, w: sk.quantize(w, 32)[1],
    "attention": lambda x, w: sk.scaled_dot_product_attention(
        x, x, w, mask="causal", score_mod=lambda score, b, h, i, j: score + (j - i) / 8
    ),
    "prod": lambda x, w: sk.prod(x, -1),
    "logcumsumexp": lambda x, w: sk.logcumsumexp(x, -1),
    "softmax": lambda x, w: sk.softmax(x, -1),
    "reduce": lambda x, w: sk.reduce(np.maximum, x, 0, -1, prologue=np.square),
    "scan": lambda x, w: sk.scan(decay, (0.5, x), (1, 0), -1, epilogue=lambda gain, h: h),
}


def inputs():
    values = torch.randn(2, 1, 2, 32, 32, generator=torch.Generator().manual_seed(0))
    return tuple(x.clone().requires_grad_() for x in values)


@pytest.mark.parametrize("name", CALLS)
def test_a_program_of_the_first_release(name):
    stored = json.loads(Path(__file__).with_name("exported-0.1.0.json").read_text())[name]
    xs = inputs()
    want = CALLS[name](*xs)  # which also registers the ops
    arguments = stored["text"], [xs[at] for at in stored["tensors"]], [], []
    place = int(name == "quantize")

    got = torch.ops.steelkit.call(*arguments)[place]
    with torch.no_grad():  # as run_decompositions() leaves it
        decomposed = torch.ops.steelkit.forward(*arguments, stored["manifest"])[place]

    gradients = [
        torch.autograd.grad(y, xs, want.detach(), materialize_grads=True) for y in (got, want)
    ]
    torch.testing.assert_close(
        (got, decomposed, gradients[0]), (want, want, gradients[1]), rtol=0, atol=0
    )
