"""The loss over a vocabulary."""

import functools

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.backends import swept
from support.chunks import with_small_chunks
from support.gradients import check_two_orders, gradients_of
from support.numerics import assert_close, assert_equal, epsilon, sample, wide, widened
from support.rows import ROUNDINGS
from torch.nn import functional

import steelkit as sk

OPTIONS = {
    "mean": {},
    "none": {"reduction": "none", "softcap": 3.0},
    "sum": {"reduction": "sum", "label_smoothing": 0.2, "ignore_index": 1},
}


def both_ways(target, softcap=None, **options):
    def ours(x, weight, bias=None):
        given = target.tolist()
        return sk.linear_cross_entropy(
            x, weight, given, linear_bias=bias, softcap=softcap, **options
        )

    def formula(x, weight, bias=None):
        logits = functional.linear(x, weight, bias)
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        loss = functional.cross_entropy(
            logits.flatten(0, -2), torch.tensor(target).flatten(), **options
        )
        return loss.view(target.shape) if loss.ndim else loss

    return ours, formula


def problem(rng, tokens, k, n, dtype, ignored=-100):
    inputs = [sample(rng, shape, dtype) for shape in [(*tokens, k), (n, k), n]]
    inputs[1] = (wide(inputs[1]) / np.sqrt(k)).astype(dtype)
    target = rng.integers(0, n, tokens)
    target.flat[:3] = ignored, 0, n - 1
    return inputs, target


def logit_error(x, weight, bias):
    """Also of a log-probability, which is within twice that and the roundings of its row."""
    size = (abs(wide(x)) @ abs(wide(weight)).T + abs(wide(bias))).max()
    return (2 * (x.shape[-1] + 2) + ROUNDINGS) * epsilon(x.dtype) * (size + np.log(len(weight)))


def check_loss_and_gradients(backend, rng, inputs, target, options):
    (ours, formula), (x, weight, _), dtype = both_ways(target, **options), inputs, inputs[0].dtype
    error, reduction = logit_error(*inputs), options.get("reduction", "mean")
    got, want = backend.run(ours, *inputs), formula(*(torch.tensor(wide(x)) for x in inputs))
    assert_close(
        got, want.numpy(), error * (target.size if reduction == "sum" else 1), widened(dtype)
    )

    # A logit's gradient is a seed times probabilities, less a target's 1, rounded to the dtype.
    seed = sample(rng, np.shape(got), widened(dtype))
    seeds = np.broadcast_to(abs(wide(seed)), target.shape).reshape(-1, 1)
    seeds = seeds / (target.size - 1 if reduction == "mean" else 1)
    rows = wide(x).reshape(target.size, -1)
    logits = torch.tensor(rows @ wide(weight).T + wide(inputs[2]))
    cap = options.get("softcap")
    slopes = (cap * torch.tanh(logits / cap) if cap else logits).softmax(1).numpy()
    slopes = (slopes + (target.reshape(-1, 1) == np.arange(len(weight))) + 1 / len(weight)) * seeds
    sizes = (slopes @ abs(wide(weight))).reshape(x.shape), slopes.T @ abs(rows), slopes.sum(0)
    rounding = float(torch.finfo(getattr(torch, dtype.name)).eps) / 2
    relative = 2 * error + rounding + max(slopes.shape) * epsilon(dtype)
    found = backend.gradients(ours, inputs, seed), gradients_of(formula, inputs, [seed]), sizes
    for gradient, reference, size in zip(*found, strict=True):
        assert_close(gradient, reference, relative * size, dtype)


@pytest.mark.gradients
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, swept(np.float16), swept(np.float64)])
@pytest.mark.parametrize("chunk", [None, 20 * 301])
@pytest.mark.parametrize("name", OPTIONS)
def test_loss_and_gradients(backend, rng, monkeypatch, name, chunk, dtype):
    if chunk:
        with_small_chunks(monkeypatch, chunk)
    options = OPTIONS[name]
    inputs, target = problem(rng, (2, 27), 24, 301, dtype, options.get("ignore_index", -100))
    check_loss_and_gradients(backend, rng, inputs, target, options)


@pytest.mark.large
@pytest.mark.gradients
@pytest.mark.parametrize("name", ["mean", "none"])
def test_enough_tokens_for_two_chunks(backend, rng, name):
    inputs, target = problem(rng, (1100,), 128, 16_392, bfloat16)
    check_loss_and_gradients(backend, rng, inputs, target, OPTIONS[name])


@pytest.mark.gradients
@pytest.mark.parametrize("name", OPTIONS)
def test_two_orders(backend, rng, name):
    inputs, target = problem(rng, (5,), 3, 4, np.float64, OPTIONS[name].get("ignore_index", -100))
    check_two_orders(backend, both_ways(target, **OPTIONS[name])[0], *inputs)


@pytest.mark.gradients
@pytest.mark.parametrize(("tokens", "k", "n"), [(1, 3, 4), (4, 1, 3), (3, 4, 1)])
def test_sizes_of_one(backend, rng, tokens, k, n):
    inputs = [sample(rng, shape) for shape in [(tokens, k), (n, k), n]]
    check_two_orders(backend, both_ways(rng.integers(0, n, tokens))[0], *inputs)


@pytest.mark.gradients
def test_float16_keeps_small_probabilities(backend):
    """Of 2e-8, which float16 would round to 0."""
    x, weight = np.float16([[1024, 1]]), np.float16([[0, 17.75], [0, 0]])
    ours, _ = both_ways(np.array([0]))
    _, gradient = backend.gradients(ours, [x, weight], np.ones((), np.float32))
    assert_close(gradient[1, :1], [1024 * np.exp(-17.75)], 1e-7, np.float16)


@pytest.mark.gradients
@pytest.mark.parametrize("tokens", [0, 2])
def test_no_target_counts(backend, tokens):
    inputs = [np.ones((tokens, 3), np.float32), np.ones((4, 3), np.float32)]

    def loss(x, weight, **options):
        return sk.linear_cross_entropy(x, weight, backend.array(np.full(tokens, -100)), **options)

    assert np.isnan(backend.run(loss, *inputs))
    assert_equal(backend.run(loss, *inputs, reduction="sum"), np.float32(0))
    assert not any(x.any() for x in backend.gradients(loss, inputs, np.ones((), np.float32)))


def test_a_target_out_of_range(backend):
    ours, _ = both_ways(np.array([1, 4]))
    inputs = np.ones((2, 3), np.float32), np.ones((4, 3), np.float32)
    if backend.uses_triton:
        assert np.isnan(backend.run(ours, *inputs))
    else:
        with pytest.raises(ValueError, match="linear_cross_entropy: target has 4 at position 1"):
            backend.run(ours, *inputs)


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("name", ["mean", "none"])
def test_compiled_with_a_frozen_input(rng, name, frozen):
    arrays, target = problem(rng, (2, 7), 5, 9, np.float32)
    inputs = [torch.tensor(x, requires_grad=at != frozen) for at, x in enumerate(arrays)]

    def loss(x, weight, bias, target):
        return sk.linear_cross_entropy(x, weight, target, linear_bias=bias, **OPTIONS[name]).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    wanted = [x for x in inputs if x.requires_grad]
    got, want = (
        torch.autograd.grad(f(*inputs, torch.tensor(target)), wanted) for f in (compiled, loss)
    )
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_weight": np.ones((3, 4))}, r"\(classes, features\)"),
        ({"linear_bias": np.ones(3)}, r"linear_bias has shape \(3,\), but needs \(4,\)"),
        ({"target": [0.0, 1.0]}, "need integers"),
        ({"reduction": "batchmean"}, "reduction must be"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"softcap": 0}, "positive and finite"),
    ],
)
def test_refusals(changes, message):
    call = functools.partial(
        sk.linear_cross_entropy, input=np.ones((2, 3)), linear_weight=np.ones((4, 3)), target=[0, 1]
    )
    with pytest.raises(ValueError, match=message):
        call(**changes)
