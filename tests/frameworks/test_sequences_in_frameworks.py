"""Uneven sequences, and the layout of attention's result, under each framework's transforms."""

import jax
import numpy as np
import pytest
import torch
from support.numerics import sample

import steelkit as sk

attend = sk.scaled_dot_product_attention
BOUNDS = [0, 5, 5, 12]


def ragged(x, bounds):
    return sk.varlen_attn(x, x, x, bounds, mask="causal", dropout_p=0.2, seed=7)


def padded(x, bounds):
    x = x[None].swapaxes(1, 2)
    return attend(x, x, x, mask="causal", key_lengths=bounds[1:2], query_offset=bounds[:1])


def with_gradient(function, x, bounds):
    out = function(x := x.clone().requires_grad_(), bounds)
    return out, *torch.autograd.grad(out.square().sum(), x)


each_call = pytest.mark.parametrize("call", [ragged, padded])


@each_call
def test_one_compiled_graph_serves_any_lengths(call):
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, bounds in (("default", BOUNDS), ("fail_on_recompile", [1, 9, 20, 21, 30])):
        arguments = torch.randn(bounds[-1], 2, 8), torch.tensor(bounds)
        with torch.compiler.set_stance(stance):
            got = with_gradient(compiled, *arguments)
        torch.testing.assert_close(got, with_gradient(call, *arguments), rtol=0, atol=0)


@each_call
def test_vmap_over_the_lengths_too(call):
    xs, bounds = torch.randn(2, 12, 2, 8), torch.tensor([BOUNDS, [1, 3, 9, 10]])
    assert torch.equal(torch.vmap(call)(xs, bounds), torch.stack([*map(call, xs, bounds)]))


@each_call
def test_jax_traces_the_lengths(rng, call):
    x, bounds = sample(rng, (12, 2, 8)), np.array(BOUNDS, np.int32)
    got = jax.jit(jax.grad(lambda *arguments: (call(*arguments) ** 2).sum()))(x, bounds)
    _, want = with_gradient(call, torch.from_numpy(x), torch.from_numpy(bounds))
    np.testing.assert_array_equal(got, want)


def test_autocast_casts_the_matrices():
    x, bounds = torch.randn(12, 2, 8), torch.tensor(BOUNDS)
    with torch.autocast("cpu"):
        got = ragged(x, bounds)
    torch.testing.assert_close(got, ragged(x.bfloat16(), bounds), rtol=0, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_result_lies_like_q(compiles, order):
    """Inductor asserts that a result has the strides that tracing gave it."""

    def flat(q):
        return attend(q, q, q[..., :6]).permute(order).view(-1)

    torch.compiler.reset()
    q = torch.randn(2, 3, 5, 8)
    want = attend(q, q, q[..., :6]).permute(order).flatten()
    q = q.permute(order).contiguous().permute(*np.argsort(order))
    run = (
        torch.compile(flat, fullgraph=True, options={"cpp.vec_isa_ok": False}) if compiles else flat
    )
    assert torch.equal(run(q), want)
