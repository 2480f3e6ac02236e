"""Attention's slow paths: tiles that are computed again with care, and rows of huge scores.

The shared tests of both are too small for the Hopper kernels. Those on "sm90" need such a GPU.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from support.attention_gradients import run_gradients
from support.cuda_plans import on
from support.layouts import transposed
from support.numerics import assert_close, assert_equal, sample, wide
from support.references import check_attention, qkv

import steelkit as sk

pytestmark = pytest.mark.gradients
large, sweep = pytest.mark.large, pytest.mark.sweep
attend = sk.scaled_dot_product_attention


def spoilt(rng, x, rows):
    limits, x = finfo(x.dtype), x.copy()
    garbage = np.array([np.nan, np.inf, -np.inf, limits.max, limits.min], x.dtype)
    x[rows] = rng.choice(garbage, x[rows].shape)
    return x


def check_unchanged(backend, rng, inputs, unused_keys, unused_rows=np.s_[:0], **options):
    """Garbage in the unused rows changes no digit of the results or of the gradients."""
    q, k, v = inputs
    d_out = sample(rng, (*q.shape[:3], v.shape[3]), v.dtype)

    def results(q, k, v, d_out):
        gradients = run_gradients(backend, q, k, v, d_out, ["q", "k", "v"], **options)
        return [*backend.run(attend, q, k, v, return_lse=True, **options), *gradients.values()]

    clean = results(q, k, v, d_out)
    q, d_out = (spoilt(rng, x, unused_rows) for x in (q, d_out))
    k, v = (spoilt(rng, x, unused_keys) for x in (k, v))
    for got, want in zip(results(q, k, v, d_out), clean, strict=True):
        assert not np.isnan(want).any()
        assert_equal(got, want)


def hide(score, b, h, i, j, kept):
    return sk.math.where(kept[i, j], 3 * sk.math.tanh(score), -np.inf)


@large
@on("sm90", "tma")
@pytest.mark.parametrize(
    ("how", "dtype", "head_dim"),
    [
        ("band", bfloat16, 128),
        ("band", np.float16, 64),
        ("bools", np.float16, 128),
        ("floats", bfloat16, 256),
        ("function", bfloat16, 64),
        ("score_mod", bfloat16, 128),
    ],
)
def test_garbage_changes_no_digit(backend, rng, launched, how, dtype, head_dim):
    i, j = np.ogrid[:300, :500]
    kept = (j <= i - 70) if how == "band" else (i >= 70) & (j % 131 > 5) & (j < 400)
    options = {
        "band": {"mask": "causal", "query_offset": -70},
        "bools": {"mask": kept},
        "floats": {"mask": np.where(kept, sample(rng, kept.shape), -np.inf)},
        "function": {"mask": lambda b, h, i, j, kept: kept[i, j], "operands": (kept,)},
        "score_mod": {"score_mod": hide, "operands": (kept,)},
    }[how]
    inputs = qkv(rng, 300, 500, dtype, 2, 4, 2, head_dim)
    unused = np.s_[:, :, ~kept.any(0)], np.s_[:, :, :70]
    check_unchanged(backend, rng, inputs, *unused, **{"query_offset": 0} | options)


@on("tma", "portable-wide")
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@sweep(dtype=[np.float32])
def test_garbage_changes_no_digit_in_decoding(backend, rng, launched, dtype):
    inputs = qkv(rng, 2, 1400, dtype, head_dim=64)
    check_unchanged(backend, rng, inputs, np.s_[:, :, 1300:], mask="causal", query_offset=1298)
    assert "merge_splits" in launched


@on("sm90", "sm90-wide")
@pytest.mark.parametrize("how", ["drawn", "dealt"])
def test_a_few_non_finite_tiles_among_more_than_a_word_has_bits(backend, rng, launched, how):
    """Under a mask tiles are drawn from a counter, and under a score_mod they are dealt out."""
    kept = np.tile(np.arange(128) < 100, (128, 1))
    options = {"mask": kept} if how == "drawn" else {"score_mod": hide, "operands": (kept,)}
    inputs = qkv(rng, 128, 128, bfloat16, 75, 2, 1, 64)
    check_unchanged(backend, rng, inputs, np.s_[[0, 37, 70, 74], :, 100:], **options)
    assert {"sm90_attention", "sm90_attention_gradients"} <= set(launched)


@on("sm90", "tma")
@pytest.mark.parametrize(
    ("dtype", "layout", "head_dim"),
    [(bfloat16, np.asarray, 128), (np.float16, transposed, 64), (np.float16, transposed, 256)],
)
def test_an_infinity_reaches_just_the_rows_that_see_it(
    backend, rng, launched, dtype, layout, head_dim
):
    q, k, v = qkv(rng, 200, 200, dtype, heads=1, head_dim=head_dim)
    d_out = sample(rng, q.shape, dtype)
    out = backend.run(attend, q, layout(k), layout(v), mask="causal")
    dv = run_gradients(backend, q, k, v, d_out, mask="causal")["v"]

    columns, values = np.s_[3 :: head_dim // 4], [np.nan, np.inf, -np.inf, np.inf]
    d_out[0, 0, 150, columns] = dv[0, 0, :151, columns] = values
    assert_equal(run_gradients(backend, q, k, v, d_out, mask="causal")["v"], dv)
    v[0, 0, 150, columns] = out[0, 0, 150:, columns] = values
    last = 3 + 3 * head_dim // 4
    v[0, 0, 170, last], out[0, 0, 170:, last] = -np.inf, np.nan
    assert_equal(backend.run(attend, q, layout(k), layout(v), mask="causal"), out)


@on("sm90", "tma")
@pytest.mark.parametrize("size", [2.0**8, 2.0**12, 2.0**14, 2.0**40])
def test_huge_products_have_exact_weights(backend, rng, launched, size):
    """Each product is size**2 plus one of a few multiples of its ulp, with no rounding."""
    q, k, v = qkv(rng, 130, 400, bfloat16, heads=1, head_dim=64)
    steps = rng.integers(-3, 1, 400) * max(size * 2.0**-22, 1 / size)
    q[:], k[:] = 0, 0
    q[..., :2], k[..., 0], k[..., 1] = size, size, steps
    scale, d_out = 0.11, abs(sample(rng, q.shape, bfloat16))
    weights = np.exp(steps * size * scale)
    weights /= weights.sum()

    v, relative = abs(v), 2 * float(finfo(bfloat16).eps)  # weights and results are rounded
    want = np.broadcast_to(weights @ wide(v[0, 0]), q.shape)
    assert_close(backend.run(attend, q, k, v, scale=scale), want, relative * want, bfloat16)
    want = weights[:, None] * wide(d_out).sum(2, keepdims=True)
    got = run_gradients(backend, q, k, v, d_out, ["v"], scale=scale)["v"]
    assert_close(got, want, relative * want, bfloat16)


@on("sm90")
@pytest.mark.parametrize("shift", [-1e4, 3e6, -1e9, float(np.finfo(np.float32).min)])
def test_a_sink_keeps_its_share_beside_huge_scores(backend, rng, launched, shift):
    q, k, v = qkv(rng, 130, 300, bfloat16, head_dim=64)
    q, d_out = np.zeros_like(q), sample(rng, q.shape, bfloat16)

    def options(shift):
        return {"mask": np.full(300, shift, np.float32), "sinks": np.full(2, shift, np.float32)}

    relative = 2 * float(finfo(bfloat16).eps)
    v, d_out = abs(v), abs(d_out)
    want = wide(check_attention(backend, q, k, v, **options(0)))
    assert_close(backend.run(attend, q, k, v, **options(shift)), want, relative * want, bfloat16)
    want = np.broadcast_to(wide(d_out).sum((1, 2), keepdims=True) / 301, v.shape)
    got = run_gradients(backend, q, k, v, d_out, ["v"], **options(shift))["v"]
    assert_close(got, want, relative * want, bfloat16)


@large
@on("sm90", "tma")
@pytest.mark.parametrize("queries", [3, 70, 200])
@pytest.mark.parametrize(("dtype", "head_dim"), [(bfloat16, 128), (np.float32, 128)])
def test_every_kernel_rounds_a_score_alike(backend, rng, launched, queries, dtype, head_dim):
    """Else a key's weight would be far from what it was, and no row's would add up to 1."""

    def stretch(score, b, h, i, j, slopes):
        return (score * 3.3 + sk.math.exp(slopes[j]) * 1.7 + abs(sk.math.tanh(score / 7))) * 1e9

    inputs = qkv(rng, queries, 300, dtype, heads=1, head_dim=head_dim)
    d_out = np.ones(inputs[0].shape, dtype)
    for options in ({"scale": 1e9}, {"score_mod": stretch, "operands": (sample(rng, 300),)}):
        dv = run_gradients(backend, *inputs, d_out, ["v"], **options)["v"]
        total = wide(dv).sum(2)
        assert_close(total, np.full(total.shape, queries), queries * 2.0**-7, np.float64)
