"""The gated delta rule in chunks of 64 tokens, against a loop in float64.

Keys have unit length and most decays are near 1, so that a state lasts through several chunks. The
sum of the terms' magnitudes then grows without limit, and is no bound. Errors are independent
roundings, so each is held to a few of those of its own size plus that of a typical element.
"""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, finfo
from support.backends import swept
from support.cuda_plans import on
from support.gradients import gradients_of
from support.numerics import assert_close, assert_equal, epsilon, sample, wide
from support.recurrences import gated_delta, on_numpy, without_beta

import steelkit as sk
from steelkit._backends.cuda.planners.recurrences import delta_tiles

FORWARD = ["delta_solve", "delta_sweep", "recurrence"]
BACKWARD = ["delta_solve", "delta_sweep_both_ways", "delta_gradients"]


def lasting_inputs(rng, sizes, dtype=np.float32, states=None, by_column=False):
    """q, k, v, gamma, beta and the initial state. A few decays are 0, 1 or tiny."""
    batch, steps, key_heads, heads, size, value_size = sizes
    q, k = (sample(rng, (batch, steps, key_heads, size)) for _ in range(2))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    tokens = batch, steps, heads
    shape = (*tokens, size) if by_column else tokens
    gamma = rng.choice([1, 0.99, 0.9, 0.5], shape, p=[0.5, 0.4, 0.09, 0.01]).astype(np.float32)
    gamma[:, 3, ..., ::2], gamma[:, 9, ..., ::3] = 0, 1e-30
    q, k, v, beta = (
        x.astype(dtype) for x in (q, k, sample(rng, (*tokens, value_size)), rng.random(tokens))
    )
    return q, k, v, gamma, beta, sample(rng, (states or batch, heads, value_size, size))


def assert_near(found, wanted, dtypes, unit):
    for got, want, dtype in zip(found, wanted, dtypes, strict=True):
        assert_close(got, want, unit * (abs(want) + np.sqrt(np.mean(want**2))), dtype)


def check_both_passes(backend, rng, ours, loop, inputs):
    """Halves are rounded about five times on the way to an element, and float32 about a hundred."""
    dtype = inputs[2].dtype
    unit = float(finfo(dtype).eps) * (48 if dtype == np.float32 else 3)
    results = backend.run(ours, *inputs)
    assert_near(results, on_numpy(loop, *inputs), (dtype, np.float32), unit)
    seeds = [sample(rng, x.shape, x.dtype) for x in results]
    found = backend.gradients(ours, inputs, tuple(seeds))
    assert_near(found, gradients_of(loop, inputs, seeds), [x.dtype for x in inputs], 2 * unit)


def force_sweep(monkeypatch, columns, is_transposed):
    choose = delta_tiles.choose_tiles

    def forced(*given):
        tiles = choose(*given)
        sweep = tiles.sweep._replace(columns=columns, is_transposed=is_transposed)
        return dataclasses.replace(tiles, sweep=sweep, sweep_warps=max(4, columns // 16))

    monkeypatch.setattr(delta_tiles, "choose_tiles", forced)


@pytest.mark.gradients
@pytest.mark.parametrize(
    ("launched", "sizes", "dtype"),
    [
        ("tma", (1, 135, 1, 1, 24, 20), np.float32),
        ("tma", (1, 70, 1, 2, 80, 72), bfloat16),
        swept("portable", (2, 129, 1, 1, 72, 40), bfloat16),
        swept("tma", (1, 128, 1, 1, 256, 16), bfloat16),
        swept("tma-wide", (2, 65, 2, 2, 16, 136), np.float16),
        swept("tma", (1, 16, 1, 1, 19, 17), bfloat16),
    ],
    indirect=["launched"],
)
@pytest.mark.parametrize("has_beta", [True, swept(False)])
def test_both_passes(backend, rng, launched, sizes, dtype, has_beta):
    inputs, ours, loop = lasting_inputs(rng, sizes, dtype), sk.gated_delta_update, gated_delta
    if not has_beta:
        inputs, ours, loop = (*inputs[:4], inputs[5]), without_beta(ours), without_beta(loop)
    check_both_passes(backend, rng, ours, loop, inputs)
    assert {*FORWARD, *BACKWARD} <= {*launched}


@pytest.mark.gradients
@pytest.mark.parametrize(
    ("launched", "sizes", "has_beta"),
    [
        ("tma", (1, 135, 1, 1, 24, 16), True),
        swept("tma", (1, 70, 1, 2, 80, 72), False),
        swept("portable", (2, 129, 1, 1, 128, 40), True),
    ],
    indirect=["launched"],
)
def test_vector_decays(backend, rng, launched, sizes, has_beta):
    inputs = lasting_inputs(rng, sizes, bfloat16, by_column=True)
    ours, loop = sk.gated_delta_update, gated_delta
    if not has_beta:
        inputs, ours, loop = (*inputs[:4], inputs[5]), without_beta(ours), without_beta(loop)
    check_both_passes(backend, rng, ours, loop, inputs)
    assert {*FORWARD, *BACKWARD[:2], "delta_vector_gradients"} <= {*launched}


@pytest.mark.gradients
@on("tma")
@pytest.mark.parametrize(("dtype", "by_column"), [(np.float32, False), swept(bfloat16, True)])
def test_packed_and_masked_tokens(backend, rng, launched, dtype, by_column):
    """Tokens that are masked, or of no sequence, hold NaN."""
    bounds, mask = [2, 72, 72, 75, 131], rng.random((1, 133)) < 0.9
    inputs = lasting_inputs(rng, (1, 133, 1, 1, 16, 16), dtype, 4, by_column)
    is_dead = ~mask | (np.arange(133) < 2) | (np.arange(133) >= 131)

    def ours(*arrays):
        nans = backend.array(np.where(is_dead, np.nan, 0).astype(dtype))
        spoilt = (x + nans.reshape(1, -1, *[1] * (x.ndim - 2)) for x in arrays[:5])
        flags, cu_seqlens = backend.array(mask), backend.array(np.array(bounds, np.int32))
        return sk.gated_delta_update(*spoilt, arrays[5], flags, cu_seqlens=cu_seqlens)

    def loop(*arrays):
        out, states = 0 * arrays[2], []
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            *own, flags = (x[:, start:stop] for x in (*arrays[:5], torch.tensor(mask)))
            out[:, start:stop], last = gated_delta(*own, arrays[5][number, None], flags)
            states.append(last)
        return out, torch.cat(states)

    check_both_passes(backend, rng, ours, loop, inputs)


@on("tma")
@pytest.mark.parametrize("dtype", [bfloat16, swept(np.float32)])
def test_bits_depend_on_the_sequence_alone(backend, rng, launched, monkeypatch, dtype):
    """Not on its place, its neighbours or the tile, nor on a cut at a multiple of 64 tokens."""
    *tokens, states = lasting_inputs(rng, (1, 93, 1, 1, 16, 40), dtype, states=2)

    def alone(start, stop, state):
        return backend.run(sk.gated_delta_update, *(x[:, start:stop] for x in tokens), state)

    def packed(*arrays):
        return sk.gated_delta_update(*arrays[:-1], cu_seqlens=arrays[-1])

    (short, after_short), (first, between) = alone(0, 5, states[:1]), alone(5, 69, states[1:])
    second, after_long = alone(69, 93, between)
    force_sweep(monkeypatch, *((32, False) if dtype is bfloat16 else (16, False)))
    out, final = backend.run(packed, *tokens, states, np.array([0, 5, 93]))
    assert_equal(out, np.concatenate([short, first, second], 1))
    assert_equal(final, np.concatenate([after_short, after_long]))


@pytest.mark.gradients
@on("tma")
def test_a_loss_on_the_last_state_alone(backend, rng, launched):
    q, *inputs = lasting_inputs(rng, (1, 70, 1, 1, 16, 16))
    seeds = None, sample(rng, inputs[-1].shape)
    ours = functools.partial(sk.gated_delta_update, backend.array(q))
    wanted = gradients_of(functools.partial(gated_delta, torch.tensor(wide(q))), inputs, seeds)
    assert_near(backend.gradients(ours, inputs, seeds), wanted, "fffff", 96 * epsilon(np.float32))


@on("tma")
def test_keys_that_are_alike_keep_their_accuracy(backend, rng, launched):
    """A power series for the inverse would have terms of 1e17."""
    q, k, v, gamma, beta, state = lasting_inputs(rng, (1, 64, 1, 1, 16, 16))
    inputs = q, k[:, :1] + k / 100, v, np.ones_like(gamma), np.ones_like(beta), state
    found, wanted = backend.run(sk.gated_delta_update, *inputs), on_numpy(gated_delta, *inputs)
    assert_near(found, wanted, "ff", 200 * epsilon(np.float32))


@on("tma")
def test_tiny_decays_leave_later_ones_exact(backend, rng, launched):
    """Their logarithms would add up to 3,000, where a float32 has an ulp of 2e-4."""
    *inputs, state = lasting_inputs(rng, (1, 64, 1, 1, 16, 16))
    inputs[3][:, :32] = 1e-30
    found = backend.run(sk.gated_delta_update, *inputs, state)
    assert_near(found, on_numpy(gated_delta, *inputs, state), "ff", 48 * epsilon(np.float32))


@on("tma")
def test_a_state_beyond_float16_is_taken_in_steps(backend, rng, launched):
    q, k, v, gamma, _, state = lasting_inputs(rng, (1, 16, 1, 1, 16, 16), np.float16)
    inputs = q / 100, k, v, np.ones_like(gamma), state * 1e5
    found = backend.run(without_beta(sk.gated_delta_update), *inputs)
    wanted = on_numpy(without_beta(gated_delta), *inputs)
    assert_near(found, wanted, (np.float16, np.float32), 48 * epsilon(np.float32))


@pytest.mark.gradients
@on("tma")
def test_layouts_of_a_model_give_the_same_bits(backend, rng, launched):
    """A convolution leaves time innermost, and RetNet's decays are the same at each token."""
    *qkv, gamma, beta, _ = lasting_inputs(rng, (1, 20, 2, 2, 16, 16), bfloat16)
    ours = functools.partial(sk.gated_delta_update, log_gamma=True)
    logs = np.broadcast_to(np.float32([-0.1, -np.inf]), gamma.shape)
    by_time = [np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) for x in qkv]
    seeds = np.broadcast_to(bfloat16(1), qkv[2].shape), None
    found = backend.gradients(ours, [*by_time, logs, beta], seeds)
    wanted = backend.gradients(ours, [*qkv, logs.copy(), beta], (seeds[0].copy(), None))
    for got, want in zip(found, wanted, strict=True):
        assert np.isfinite(wide(want)).all()
        assert_equal(got, want)
