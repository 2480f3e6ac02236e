"""`gated_delta_update` against a loop in float64, and against MLX.

An error is at most a count of roundings times the sum of the terms' magnitudes. Keys are short
enough that this sum does not grow from step to step.
"""

import functools
import itertools

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.backends import swept
from support.gradients import check_gradients
from support.numerics import assert_equal, sample
from support.recurrences import (
    assert_like_the_loop,
    delta_inputs,
    delta_roundings,
    gated_delta,
    without_beta,
)

import steelkit as sk

# A CPU takes heads whose sizes are multiples of 16 in chunks.
SIZES = [
    (2, 19, 2, 4, 12, 20),
    (2, 85, 1, 2, 32, 16),
    swept((1, 16, 2, 2, 16, 80)),
    swept((1, 1, 1, 1, 1, 1)),
    swept((1, 33, 3, 3, 70, 5)),
]
VARIANTS = [(False, True), (True, False), swept(True, True), swept(False, False)]


@pytest.mark.parametrize("dtype", [np.float32, swept(bfloat16)])
@pytest.mark.parametrize(("by_column", "has_beta"), VARIANTS)
@pytest.mark.parametrize("sizes", SIZES)
def test_values(backend, rng, sizes, by_column, has_beta, dtype):
    inputs, ours, loop = (
        delta_inputs(rng, sizes, by_column, dtype),
        sk.gated_delta_update,
        gated_delta,
    )
    if not has_beta:
        inputs, ours, loop = (*inputs[:4], inputs[5]), without_beta(ours), without_beta(loop)
    count = delta_roundings(sizes)
    if dtype is bfloat16 and backend.uses_triton:  # the tensor cores' operands are rounded
        count += 2 << 16
    assert_like_the_loop(backend.run(ours, *inputs), loop, inputs, count)


@pytest.mark.gradients
@pytest.mark.parametrize(("by_column", "has_beta"), VARIANTS)
@pytest.mark.parametrize("sizes", SIZES)
def test_gradients(backend, rng, sizes, by_column, has_beta):
    inputs, ours, loop = delta_inputs(rng, sizes, by_column), sk.gated_delta_update, gated_delta
    if not has_beta:
        inputs, ours, loop = (*inputs[:4], inputs[5]), without_beta(ours), without_beta(loop)
    magnitudes = functools.partial(loop, sign=1)
    check_gradients(backend, rng, ours, loop, inputs, 2 * delta_roundings(sizes), magnitudes)


@pytest.mark.gradients
def test_logarithms_of_decays(backend, rng):
    q, k, v, gamma, beta, _ = delta_inputs(rng, (1, 18, 1, 2, 4, 3), dtype=np.float64)
    with np.errstate(divide="ignore"):
        logs = np.log(gamma)
    seeds = sample(rng, v.shape, np.float64), None
    plain = backend.gradients(sk.gated_delta_update, [q, k, v, gamma, beta], seeds)
    ours = functools.partial(sk.gated_delta_update, log_gamma=True)
    found = backend.gradients(ours, [q, k, v, logs, beta], seeds)
    for got, want in zip(found, (*plain[:3], plain[3] * gamma, plain[4]), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-13)


@pytest.mark.gradients
@pytest.mark.parametrize("size", [3, 16])
def test_masked_tokens_change_nothing_whatever_they_hold(backend, rng, size):
    *tokens, state = delta_inputs(rng, sizes := (2, 18, 1, 2, size, size))
    mask = rng.random(sizes[:2]) < 0.6
    spoilt = [np.where(mask.reshape(2, 18, *[1] * (x.ndim - 2)), x, np.nan) for x in tokens]

    def ours(*arrays):
        return sk.gated_delta_update(*arrays, backend.array(mask))

    loop = functools.partial(gated_delta, mask=torch.tensor(mask))
    assert_like_the_loop(
        backend.run(ours, *spoilt, state), loop, (*tokens, state), delta_roundings(sizes)
    )
    seeds = sample(rng, tokens[2].shape), sample(rng, state.shape)
    clean, found = (backend.gradients(ours, [*x, state], seeds) for x in (tokens, spoilt))
    for got, want in zip(found, clean, strict=True):
        assert_equal(got, want)
    check_gradients(
        backend, rng, ours, loop, (*tokens, state), 100, functools.partial(loop, sign=1)
    )


@pytest.mark.gradients
@pytest.mark.parametrize("bounds", [[2, 21, 21, 22, 60], swept([0, 65]), swept([3])])
@pytest.mark.parametrize("size", [5, 16])
def test_packed_sequences(backend, rng, bounds, size):
    sizes, count = (1, 65, 1, 2, size, 16), len(bounds) - 1
    *tokens, state = delta_inputs(rng, sizes, states=max(count, 1))
    inputs = *tokens, state[:count]

    def ours(*arrays):
        return sk.gated_delta_update(*arrays, cu_seqlens=backend.array(np.array(bounds, np.int32)))

    def loop(*arrays, sign=-1):
        out, states = 0 * sum(x.sum() for x in arrays) + 0 * arrays[2], [arrays[5][:0]]
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            own = (x[:, start:stop] for x in arrays[:5])
            out[:, start:stop], last = gated_delta(*own, arrays[5][number, None], sign=sign)
            states.append(last)
        return out, torch.cat(states)

    assert_like_the_loop(backend.run(ours, *inputs), loop, inputs, delta_roundings(sizes))
    check_gradients(backend, rng, ours, loop, inputs, 100, functools.partial(loop, sign=1))


@pytest.mark.parametrize(("bounds", "bad"), [([0, 3, 9], 9), ([0, 3, 2], 2), ([0, 3, -1], -1)])
def test_bad_bounds(backend, rng, bounds, bad):
    inputs = *delta_inputs(rng, (1, 8, 1, 1, 2, 2))[:5], np.array(bounds)

    def ours(*arrays):
        return sk.gated_delta_update(*arrays[:5], cu_seqlens=arrays[5])

    if not backend.uses_triton:
        error = Exception if backend.library == "jax.numpy" else ValueError
        with pytest.raises(error, match=f"cu_seqlens has {bad} at position 2, but must rise"):
            backend.run(ours, *inputs)
        return
    out, states = backend.run(ours, *inputs)
    assert np.isfinite(out[:, :3]).all() and np.isfinite(states[0]).all()
    assert np.isnan(states[1]).all() and np.isnan(out[:, 3:]).all()


def test_the_threads_keep_their_subnormals(rng):
    """The CPU's chunks flush them."""
    sk.gated_delta_update(*delta_inputs(rng, (1, 64, 2, 2, 16, 16))[:5])
    least = np.full(1 << 20, 1e-45, np.float32)
    assert (least * np.float32(2)).view(np.int32).min() == 2
    assert sk.map(np.add, least, least).view(np.int32).min() == 2


def test_a_later_nan_spoils_no_earlier_output(backend, rng):
    inputs = delta_inputs(rng, (1, 20, 1, 1, 16, 16))
    clean, _ = backend.run(sk.gated_delta_update, *inputs)
    for array in inputs[:5]:
        array[:, 9] = np.nan
    out, _ = backend.run(sk.gated_delta_update, *inputs)
    # A GPU then takes the sequence step by step, and so rounds otherwise.
    np.testing.assert_allclose(out[:, :9], clean[:, :9], rtol=0, atol=1e-6 * backend.uses_triton)
    assert np.isnan(out[:, 9:]).all()


@pytest.mark.gradients
@pytest.mark.parametrize("wanted", [0, swept(1), swept(2), 3, swept(4), swept(5)])
def test_the_gradient_of_one_input_is_that_of_all(backend, rng, wanted):
    inputs = delta_inputs(rng, (1, 20, 1, 2, 16, 16), dtype=np.float64)
    seeds = [sample(rng, inputs[at].shape, np.float64) for at in (2, 5)]

    def ours(x):
        arrays = [x if at == wanted else backend.array(y) for at, y in enumerate(inputs)]
        return sk.gated_delta_update(*arrays)

    for given in ((seeds[0], None), (None, seeds[1]))[: 1 + (wanted > 0)]:
        every = backend.gradients(sk.gated_delta_update, inputs, given)
        [found] = backend.gradients(ours, [inputs[wanted]], given)
        np.testing.assert_allclose(found, every[wanted], rtol=1e-6, atol=1e-12)


def test_no_steps_keep_the_state(backend, rng):
    inputs = delta_inputs(rng, (2, 0, 1, 2, 3, 4))
    out, state = backend.run(sk.gated_delta_update, *inputs)
    assert out.shape == (2, 0, 2, 4)
    assert_equal(state, inputs[5])


def test_mlx_agrees(rng):
    mx = pytest.importorskip("mlx.core")
    inputs = [
        *map(mx.array, delta_inputs(rng, (2, 9, 2, 4, 32, 32))),
        mx.array(rng.random((2, 9)) < 0.8),
    ]
    wanted = mx.fast.gated_delta_update(*inputs)
    for got, want in zip(sk.gated_delta_update(*inputs), wanted, strict=True):
        np.testing.assert_allclose(np.array(got), np.array(want), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("place", "shape", "message"),
    [
        (1, (1, 5, 2, 4), r"needs \(B, T, Hk, Dk\) for q and k"),
        (2, (1, 5, 3, 4), "Hv is a multiple of Hk"),
        (3, (1, 5, 2), r"gamma has shape \(1, 5, 2\), but needs \(1, 5, 4\) or \(1, 5, 4, 3\)"),
        (5, (1, 4, 3, 6), r"initial_state has shape \(1, 4, 3, 6\), but needs \(1, 4, 6, 3\)"),
        (6, (1, 5), "mask has dtype float64, but must be bool"),
    ],
)
def test_refusals(rng, place, shape, message):
    inputs = [*delta_inputs(rng, (1, 5, 2, 4, 3, 6)), None]
    inputs[place] = np.ones(shape)
    with pytest.raises(ValueError, match=f"gated_delta_update: .*{message}"):
        sk.gated_delta_update(*inputs)
