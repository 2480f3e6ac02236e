"""Attention's gradients use the weights of its forward pass, however large the scores are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo
from support.attention_gradients import check_gradients, gradients, run_gradients
from support.drawing import few_examples
from support.numerics import assert_close, assert_equal, epsilon, sample, wide, widened
from support.references import EXP_EPSILONS, check_attention, qkv

import steelkit as sk

pytestmark = pytest.mark.gradients
large, sweep = pytest.mark.large, pytest.mark.sweep

# Many queries, and few against enough keys to be split: the two kinds of forward kernel.
each_phase = pytest.mark.parametrize(
    ("queries", "keys"), [(70, 83), (1, 300)], ids=["prefill", "decode"]
)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16, np.float64])


def _shifted(score, b, h, i, j, shift):
    return score + shift[h]


@pytest.mark.parametrize("bias", [-1e9, np.finfo(np.float32).min])
def test_keys_under_one_large_bias_share_the_gradient(backend, rng, bias):
    q, k, v = qkv(rng, 1, 64, heads=1)
    mask = np.full(64, bias, np.float32)
    got = run_gradients(backend, np.zeros_like(q), k, v, np.ones_like(q), ["v"], mask=mask)
    error = EXP_EPSILONS * epsilon(np.float32) / 64
    assert_close(got["v"], np.full(v.shape, 1 / 64), error, np.float32)


@each_phase
@each_dtype
@pytest.mark.parametrize("how", ["mask", "score_mod"])
@sweep(dtype=[np.float16, np.float64])
@sweep(how=["score_mod"])
def test_a_shift_of_equal_scores_changes_no_gradient(backend, rng, queries, keys, dtype, how):
    """The sink is shifted too. With q = 0 the scores are equal, however they are rounded."""
    _, k, v = qkv(rng, queries, keys, dtype)
    q, d_out = np.zeros((1, 2, queries, 32), dtype), sample(rng, (1, 2, queries, 32), dtype)
    d_lse, limits = sample(rng, q.shape[:3], widened(dtype)), finfo(widened(dtype))

    def options(shift):
        shifts = np.full(2, shift, widened(dtype))
        if how == "mask":
            return {"mask": shifts[:, None, None].repeat(keys, 2), "sinks": shifts}
        return {"score_mod": _shifted, "operands": (shifts,), "sinks": shifts}

    want = gradients(q, k, v, d_out, d_lse, backend.uses_triton, **options(0))
    for shift in (-1e4, -1e9, 1e9, 1e30, limits.min, limits.max):
        got = run_gradients(backend, q, k, v, (d_out, d_lse), **options(shift))
        for name, gradient in got.items():
            assert_close(gradient, *want[name], gradient.dtype)


def _check_same_weights(backend, q, k, v, d_out, **options):
    """With weights p, out = p @ v and dv = p.T @ d_out. So dv.T @ v = d_out.T @ out.

    No reference can say what the weights are, since the rounding of the scores decides them.
    """
    results = []

    def attend(v):
        placed = {
            n: backend.array(x) if isinstance(x, np.ndarray) else x for n, x in options.items()
        }
        out = sk.scaled_dot_product_attention(backend.array(q), backend.array(k), v, **placed)
        results.append(backend.numpy(out.detach()))
        return out

    # Positive numbers do not cancel, so errors are relative ones.
    v, d_out = abs(v), abs(d_out)
    [dv] = backend.gradients(attend, (v,), d_out)
    by_key_head = (*k.shape[:2], -1, v.shape[3])
    d_out, out = (wide(x).reshape(by_key_head) for x in (d_out, results[-1]))
    want = d_out.swapaxes(2, 3) @ out
    assert np.isfinite(want).all() and want.all()
    sums = np.sqrt(out.shape[2]) + np.sqrt(k.shape[2]) + 2 * EXP_EPSILONS
    relative = sums * epsilon(v.dtype) + 2 * float(finfo(v.dtype).eps)  # p, out and dv are rounded
    assert_close(wide(dv).swapaxes(2, 3) @ wide(v), want, relative * want, np.float64)


def _nearly_tied(rng, inputs, size):
    """With scores near `size`, which differ by about their rounding errors."""
    q, k, v = inputs
    noise = float(finfo(k.dtype).eps) * sample(rng, k.shape) * (rng.random(k.shape) < 0.05)
    k = wide(k[:, :, :1]) * (1 + noise)
    return (wide(q) * size**0.5).astype(q.dtype), (k * size**0.5).astype(v.dtype), v


@each_phase
@each_dtype
@pytest.mark.parametrize("mask", [None, "causal"])
@sweep(dtype=[np.float16, np.float64])
def test_large_products_are_rounded_alike_in_both_passes(backend, rng, queries, keys, dtype, mask):
    sizes = {np.float16: [1e4, 1e7], np.float64: [1e9, 1e16, 1e200]}
    for size in sizes.get(dtype, [1e4, 1e7, 1e9, 1e30]):
        inputs = _nearly_tied(rng, qkv(rng, queries, keys, dtype), size)
        _check_same_weights(backend, *inputs, sample(rng, inputs[0].shape, dtype), mask=mask)


@large
@pytest.mark.parametrize(("queries", "keys"), [(384, 640), (1, 4099), (4, 1500)])
@pytest.mark.parametrize("head_dim", [64, 128])
@sweep(head_dim=[64])
def test_large_products_at_the_shapes_of_real_models(backend, rng, queries, keys, head_dim):
    for size in (1e4, 1e9):
        inputs = qkv(rng, queries, keys, bfloat16, heads=4, key_heads=2, head_dim=head_dim)
        d_out = sample(rng, inputs[0].shape, bfloat16)
        _check_same_weights(backend, *_nearly_tied(rng, inputs, size), d_out, mask="causal")


@each_phase
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(bfloat16, marks=sweep)])
def test_large_biases_are_rounded_alike_in_both_passes(backend, rng, queries, keys, dtype):
    def stretch(score, b, h, i, j, size):
        return score * 1.7 + size * (1 + sk.math.tanh(score) * 1e-7)

    inputs, d_out = qkv(rng, queries, keys, dtype), sample(rng, (1, 2, queries, 32), dtype)
    for size in (1e5, -1e7, -1e9, float(np.finfo(np.float32).min) / 2):
        _check_same_weights(backend, *inputs, d_out, mask=np.full(keys, size, np.float32))
        _check_same_weights(backend, *inputs, d_out, score_mod=stretch, operands=(size,))


def test_drawn_shapes_with_large_products(backend, pytestconfig):
    @few_examples(backend, pytestconfig, 12)
    @given(
        queries=st.integers(1, 20),
        keys=st.integers(1, 600),
        heads=st.integers(1, 4),
        head_dim=st.sampled_from([3, 20, 32, 72]),
        scale=st.sampled_from([None, 1.0, -0.37]),
        power=st.integers(3, 12),
    )
    def check(queries, keys, heads, head_dim, scale, power):
        rng = np.random.default_rng(0)
        inputs = _nearly_tied(
            rng, qkv(rng, queries, keys, heads=heads, head_dim=head_dim), 10.0**power
        )
        _check_same_weights(backend, *inputs, sample(rng, inputs[0].shape), scale=scale)

    check()


@each_phase
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(bfloat16, marks=sweep)])
def test_a_huge_sink_takes_all_the_weight(backend, rng, queries, keys, dtype):
    sinks = np.array([np.inf, 1e9, finfo(dtype).max, -np.inf], dtype)
    q, k, v = qkv(rng, queries, keys, dtype, heads=4, key_heads=4)
    out, lse = check_attention(backend, q, k, v, sinks=sinks, return_lse=True)
    assert_equal(out[:, :3], np.zeros_like(out[:, :3]))
    assert (lse[0, :3] == wide(sinks[:3, None])).all()

    d_out, d_lse = sample(rng, q.shape, dtype), np.ones(lse.shape, lse.dtype)
    got = run_gradients(backend, q, k, v, (d_out, d_lse), sinks=sinks)
    error = EXP_EPSILONS * epsilon(dtype) * queries
    assert_close(got.pop("sinks"), [queries, queries, queries, 0], error, dtype)
    for gradient in got.values():
        assert_equal(gradient[:, :3], np.zeros_like(gradient[:, :3]))
    check_gradients(backend, rng, q, k, v, sinks=sinks, through="both")
