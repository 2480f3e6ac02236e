"""Recurrent layers and filters, each a few lines of `sk.recurrence` or `sk.gated_delta_update`.

They run on any library's arrays, on a CPU or a GPU, and have gradients. Each returns its outputs
and its last state. B is the batch, T time, C channels, H heads and N the size of a state.
"""

from typing import Any

import steelkit as sk

Array = Any


def mamba(u: Array, dt: Array, a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The selective scan. u and dt are (B, T, C), a is (C, N), and b and c are (B, T, N)."""

    def step(h, u, dt, a, b, c):
        h = sk.math.exp(dt * a) * h + dt * u * b
        return h, sk.math.sum(h * c)

    xs = u[..., None], dt[..., None], a, b[:, :, None], c[:, :, None]
    return sk.recurrence(step, xs, 0, axis=1, row_axis=3)


def mamba2(x: Array, dt: Array, a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """x is (B, T, H, P), dt (B, T, H), a (H,), and b and c (B, T, groups, N)."""
    return sk.gated_delta_update(c, b, x * dt[..., None], dt * a, None, log_gamma=True)


def gated_linear_attention(q: Array, k: Array, v: Array, log_decay: Array) -> tuple[Array, Array]:
    """GLA. All are (B, T, H, D), and each column of a key has its own decay."""
    return sk.gated_delta_update(q, k, v, log_decay, None, log_gamma=True)


def rwkv7(r: Array, w: Array, k: Array, v: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """S = S * w + outer(S @ a, b) + outer(v, k), and then S @ r. All are (B, T, H, D)."""

    def step(s, v, r, w, k, a, b):
        s = s * w + sk.math.sum(s * a) * b + v * k
        return s, sk.math.sum(s * r)

    xs = v[..., None], *(x[..., None, :] for x in (r, w, k, a, b))
    return sk.recurrence(step, xs, 0, axis=1, row_axis=4)


def diagonal_gru(gates: tuple[Array, ...], weights: tuple[Array, ...]) -> tuple[Array, Array]:
    """A GRU with diagonal recurrent weights. Three `gates` are (B, T, C), and `weights` (C,)."""

    def step(h, reset, update, new, w_reset, w_update, w_new):
        candidate = sk.math.tanh(new + sk.math.sigmoid(reset + w_reset * h) * w_new * h)
        h = candidate + sk.math.sigmoid(update + w_update * h) * (h - candidate)
        return h, h

    return sk.recurrence(step, (*gates, *weights), 0, axis=1)


def kalman_filter(measured: Array, drift: Array, noise: Array) -> tuple[Any, Any]:
    """The mean and variance of a random walk, from (B, T) measurements. A NaN is a missing one."""

    def step(belief, measured, drift, noise):
        mean, variance = belief[0], belief[1] + drift
        is_missing = sk.math.isnan(measured)
        gain = sk.math.where(is_missing, 0, variance / (variance + noise))
        belief = mean + gain * sk.math.where(is_missing, 0, measured - mean), (1 - gain) * variance
        return belief, belief

    return sk.recurrence(step, (measured, drift, noise), (0, 1), axis=1)


def biquad(x: Array, b: tuple[float, ...], a: tuple[float, ...]) -> tuple[Array, Any]:
    """A second-order IIR filter along the last axis, as `scipy.signal.lfilter` with a[0] = 1."""

    def step(z, x, b0, b1, b2, a1, a2):
        y = z[0] + b0 * x
        return (z[1] + b1 * x - a1 * y, b2 * x - a2 * y), y

    return sk.recurrence(step, (x, *b, *a[1:]), (0, 0), axis=-1)


def advantages(errors: Array, ends: Array, discount: float) -> tuple[Array, Array]:
    """GAE, from (T, B) temporal-difference errors. `discount` is gamma times lambda."""

    def step(later, error, ends, discount):
        advantage = error + sk.math.where(ends, 0, discount * later)
        return advantage, advantage

    return sk.recurrence(step, (errors, ends, discount), 0, axis=0, reverse=True)


def hidden_markov(likelihoods: Array, transitions: list[list[float]]) -> tuple[Array, Any]:
    """Each step's log-likelihood, from those of (B, T, N) states. Row i is for leaving state i."""
    states = range(len(transitions))

    def step(belief, *likelihoods):
        joint = [
            likelihoods[j] * sum(belief[i] * transitions[i][j] for i in states) for j in states
        ]
        total = sum(joint)
        return tuple(x * (1 / total) for x in joint), sk.math.log(total)

    xs = tuple(likelihoods[..., j] for j in states)
    return sk.recurrence(step, xs, (1 / len(states),) * len(states), axis=1)
