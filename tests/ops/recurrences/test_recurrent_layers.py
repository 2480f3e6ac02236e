"""The gallery, against each layer's textbook form, in float64."""

import numpy as np
import pytest
import recurrent_layers as layers
import torch
from support.backends import flatten
from support.gradients import gradients_of
from support.recurrences import on_numpy

B, T, H, D, N = 2, 18, 2, 3, 4
FILTER = (0.2, 0.3, 0.1), (1, -0.9, 0.4)
TRANSITIONS = [[0.8, 0.1, 0.1], [0.3, 0.5, 0.2], [0, 0.4, 0.6]]
ENDS = np.arange(T * B).reshape(T, B) % 7 == 0


def over_time(step, state, *xs):
    outputs = []
    for elements in zip(*(x.unbind(1) for x in xs), strict=True):
        state, output = step(state, *elements)
        outputs.append(output)
    return torch.stack(outputs, 1)


def mamba(u, dt, a, b, c):
    def step(h, u, dt, b, c):
        h = (dt[..., None] * a).exp() * h + torch.einsum("bc,bn->bcn", dt * u, b)
        return h, torch.einsum("bcn,bn->bc", h, c)

    return over_time(step, 0, u, dt, b, c)


def mamba2(x, dt, a, b, c):
    """Its dual form, as masked attention."""
    total = (dt * a).cumsum(1)
    decays = (total[:, :, None] - total[:, None]).exp() * torch.ones(T, T).tril()[..., None]
    return torch.einsum("bign,bjgn,bijh,bjh,bjhp->bihp", c, b, decays, dt, x)


def gla(q, k, v, log_decay):
    total = log_decay.cumsum(1)
    scores = torch.einsum("bihd,bjhd->bhij", q * total.exp(), k * (-total).exp()).tril()
    return torch.einsum("bhij,bjhd->bihd", scores, v)


def rwkv7(*xs):
    def step(s, r, w, k, v, a, b):
        s = (
            s @ (torch.diag_embed(w) + a[..., None] * b[..., None, :])
            + v[..., None] * k[..., None, :]
        )
        return s, (s @ r[..., None])[..., 0]

    return over_time(step, torch.zeros(D, D, dtype=float), *xs)


def gru(*xs):
    inputs, weights = torch.cat(xs[:3], -1), torch.cat([torch.diag(w) for w in xs[3:]])

    def step(h, x):
        h = torch.gru_cell(x, h, torch.eye(3 * N, dtype=float), weights)
        return h, h

    return over_time(step, torch.zeros(B, N, dtype=float), inputs)


def kalman(measured, drift, noise):
    """The mean of a Gaussian process, given the measurements so far."""
    times = torch.arange(1, T + 1, dtype=float)
    prior = 1 + drift * torch.minimum(times[:, None], times)
    given = prior + noise * torch.eye(T, dtype=float)
    gains = (torch.linalg.solve(given[:n, :n], prior[n - 1, :n]) for n in range(1, T + 1))
    return torch.stack([measured[:, : len(gain)] @ gain for gain in gains], 1)


def biquad(x):
    feed, back = (
        sum(c * torch.ones(T - n, dtype=float).diag(-n) for n, c in enumerate(cs)) for cs in FILTER
    )
    return torch.linalg.solve(back, feed @ x.T).T


def gae(errors):
    episodes = torch.tensor(ENDS.cumsum(0) - ENDS)
    later = torch.arange(T, dtype=float) - torch.arange(T)[:, None]
    return ((0.9**later).triu()[..., None] * (episodes[:, None] == episodes) * errors).sum(1)


def hmm(likelihoods):
    def step(alpha, likelihood):
        new = alpha @ torch.tensor(TRANSITIONS, dtype=float) * likelihood
        return new, new.sum(-1).log() - alpha.sum(-1).log()

    return over_time(step, torch.full((B, 3), 1 / 3, dtype=float), likelihoods)


HEADS = B, T, H, D
LAYERS = {
    "mamba": (layers.mamba, mamba, [(B, T, D), (B, T, D), (D, N), (B, T, N), (B, T, N)]),
    "mamba2": (layers.mamba2, mamba2, [HEADS, (B, T, H), (H,), (B, T, 1, N), (B, T, 1, N)]),
    "gla": (layers.gated_linear_attention, gla, [HEADS] * 4),
    "rwkv7": (layers.rwkv7, rwkv7, [HEADS] * 6),
    "gru": (lambda *x: layers.diagonal_gru(x[:3], x[3:]), gru, [(B, T, N)] * 3 + [(N,)] * 3),
    "kalman": (layers.kalman_filter, kalman, [(B, T), (), ()]),
    "biquad": (lambda x: layers.biquad(x, *FILTER), biquad, [(B, T)]),
    "gae": (lambda x: layers.advantages(x, ENDS.tolist(), 0.9), gae, [(T, B)]),
    "hmm": (lambda x: layers.hidden_markov(x, TRANSITIONS), hmm, [(B, T, 3)]),
}


@pytest.mark.gradients
@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients(backend, rng, name):
    """Values stay below 1e4, and meet some thousand roundings."""
    layer, formula, shapes = LAYERS[name]
    inputs = [np.asarray(rng.uniform(0.05, 0.4, shape)) for shape in shapes]

    def ours(*arrays):
        return flatten(layer(*arrays))[0]

    [want] = on_numpy(lambda *arrays: [formula(*arrays)], *inputs)
    seed = rng.standard_normal(want.shape)
    found = backend.run(ours, *inputs), *backend.gradients(ours, inputs, seed)
    for got, wanted in zip(found, (want, *gradients_of(formula, inputs, [seed])), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-9)


def test_the_kalman_filter_only_drifts_over_a_gap():
    (means, variances), _ = layers.kalman_filter(np.array([[3, np.nan]]), 1.0, 2.0)
    assert (means.tolist(), variances.tolist()) == ([[1.5, 1.5]], [[1, 2]])
