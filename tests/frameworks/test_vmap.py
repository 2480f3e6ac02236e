"""`torch.vmap` and `jax.vmap`, against a call for each member."""

import numpy as np
import pytest
import torch
from support.calls import CALLS
from support.numerics import sample

import steelkit as sk
from steelkit import _backends
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

MORE = {
    "quantized": lambda x: sk.quantized_matmul(x, *sk.quantize(x[:9])),
    "gather_mm": lambda x: sk.gather_mm(
        x[None], x.reshape(2, 64, -1), rhs_indices=sk.argmax(x[:3, :2], 1)
    ),
    "batch index": lambda x: sk.scaled_dot_product_attention(
        *[x.reshape(2, 1, -1, 32)] * 3, mask=lambda b, h, i, j: j <= i + 3 * b
    ),
    "complex": lambda x: sk.matmul(x * (1 + 1j), x.T).real,
}
ALL = CALLS | MORE
WITHOUT_GRADIENTS = {"quantized"}


def assert_near(got, want):
    """Both are float64, and differ only in the order of sums of at most 2,000 terms."""
    assert got.shape == want.shape and got.dtype == want.dtype
    assert abs(got - want).max() <= 2000 * 2**-52 * abs(want).max()


def stacked(function, *xs):
    return torch.stack([function(*members) for members in zip(*xs, strict=True)])


@pytest.fixture
def xs(backend, rng):
    return backend.array(sample(rng, (3, 20, 64), np.float64))


@pytest.mark.tensors
@pytest.mark.gradients
@pytest.mark.parametrize("name", ALL)
def test_every_kind_of_call(xs, name):
    call = ALL[name]
    assert_near(torch.vmap(call)(xs), stacked(call, xs))
    if name in WITHOUT_GRADIENTS:
        return

    def loss(x):
        return call(x).sin().sum()

    want = stacked(torch.func.grad(loss), xs)
    assert_near(torch.vmap(torch.func.grad(loss))(xs), want)
    leaves = xs.clone().requires_grad_()
    assert_near(torch.autograd.grad(torch.vmap(loss)(leaves).sum(), leaves)[0], want)


@pytest.mark.tensors
@pytest.mark.gradients
def test_each_members_gradient_of_what_they_share(xs):
    def loss(weight, gain, x):
        hidden = sk.matmul(sk.rms_norm(x, gain, 0.1), weight.T, epilogue=sk.math.tanh)
        heads = hidden.reshape(2, 1, -1, 20)
        keys = weight[:, :20].expand(2, 1, -1, -1)
        hidden = sk.scaled_dot_product_attention(heads, keys, keys).reshape(-1, 20)
        return sk.linear_cross_entropy(hidden, weight.T, [*range(20)])

    shared, gradient = (xs[0] / 8, xs[1, 0]), torch.func.grad(loss, (0, 1))
    got = torch.vmap(gradient, (None, None, 0))(*shared, xs)
    for at in range(2):
        assert_near(got[at], stacked(lambda x, at=at: gradient(*shared, x)[at], xs))
    total = torch.func.grad(lambda w: torch.vmap(loss, (None, None, 0))(w, shared[1], xs).sum())
    assert_near(total(shared[0]), got[0].sum(0))


@pytest.mark.tensors
@pytest.mark.gradients
def test_any_axis_nesting_and_jacobians(xs):
    assert_near(torch.vmap(sk.cumsum, 1, 1)(xs[0]), xs[0].cumsum(0))
    outer = torch.vmap(torch.vmap(sk.matmul, (None, 0)), (0, None))
    assert_near(outer(xs[0], xs[1]), xs[0] @ xs[1].T)
    assert torch.vmap(sk.softmax)(xs[:0]).shape == (0, 20, 64)

    def attend(function):
        return torch.func.jacrev(lambda q: function(q, q, q))(xs[None, :2, :3, :4])

    theirs = lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v  # noqa: E731
    assert_near(attend(sk.scaled_dot_product_attention), attend(theirs))


REPEATED = {"score functions", "key lengths", "ragged", "linear_cross_entropy"}


@pytest.mark.parametrize("name", sorted(CALLS.keys() - REPEATED))
def test_the_work_is_not_repeated_for_each_member(monkeypatch, name):
    counts = []

    def prepare(problems, *others):
        counts[-1] += len(problems)
        return original(problems, *others)

    original = _backends.prepare
    monkeypatch.setattr(_backends, "prepare", prepare)
    for members in (2, 5):
        monkeypatch.setattr(program, "_programs", Cache())
        counts.append(0)
        torch.vmap(CALLS[name])(torch.ones(members, 20, 64, dtype=torch.float64))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "name", ["addmm", "cumsum", "layer_norm", "prefill", "linear_cross_entropy"]
)
def test_jax(rng, name):
    jax = pytest.importorskip("jax")
    call, xs = CALLS[name], sample(rng, (3, 20, 64), np.float64)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        gradient = jax.grad(lambda x: jax.numpy.sin(call(x)).sum())
        for function in (call, jax.jit(gradient)):
            want = np.stack([function(x) for x in jax.numpy.asarray(xs)])
            assert_near(np.asarray(jax.vmap(function)(xs)), want)
            assert_near(np.asarray(jax.vmap(jax.vmap(function))(xs[None]))[0], want)
            assert str(jax.make_jaxpr(jax.vmap(function))(xs)).count("scan[") == 0
