"""A key has no effect on the queries that do not see it, whatever its rows of k and v hold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo
from support.attention_gradients import gradients, run_gradients
from support.drawing import few_examples
from support.layouts import stepped, transposed
from support.numerics import assert_close, assert_equal, sample, widened
from support.references import check_attention, qkv

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

each_phase = pytest.mark.parametrize(
    ("queries", "keys"), [(40, 150), (2, 300)], ids=["prefill", "decode"]
)
each_way = pytest.mark.parametrize(
    "how", ["bools", "floats", "function", "score_mod", "causal", "window"]
)


def _with_garbage(rng, x, is_unused):
    """As in memory that was never written. `is_unused` broadcasts to the rows of x."""
    limits = finfo(x.dtype)
    kinds = [np.nan, np.inf, -np.inf, limits.max, limits.min, limits.smallest_subnormal, 1]
    garbage = np.array(kinds, x.dtype)[rng.integers(len(kinds), size=x.shape)]
    whole_rows = rng.random((*x.shape[:3], 1)) < 0.5  # since one NaN would hide what the rest do
    return np.where(is_unused[..., None], np.where(whole_rows, garbage[..., :1], garbage), x)


def _hiding(how, queries, keys):
    """Options that hide some keys from every query, and which keys those are."""
    j = np.arange(keys)
    if how == "causal":
        return {"mask": "causal", "query_offset": 100 - queries}, j >= 100
    if how == "window":
        return {"window_size": 9, "query_offset": 30}, (j < 22) | (j > 37 + queries)
    kept = (j > 2) & (j != 50) & (j < 100) | (j == keys - 9)
    return _keeping(how, kept[None, None, None]), ~kept


def _keeping(how, kept):
    def keeps(b, h, i, j, kept):
        return kept[b, h, i, j]

    def hide(score, b, h, i, j, kept):
        where = np.where if isinstance(score, np.ndarray) else sk.math.where  # it may be complex
        return where(kept[b, h, i, j], score, -np.inf)

    return {
        "bools": {"mask": kept},
        "floats": {"mask": np.where(kept, np.float32(0.5), -np.inf)},
        "function": {"mask": keeps, "operands": (kept,), "query_offset": 0},
        "score_mod": {"score_mod": hide, "operands": (kept,), "query_offset": 0},
    }[how]


def _check_gradients(backend, rng, q, k, v, unused_keys, unused_rows=np.False_, **options):
    """With garbage in the unused rows, against a reference that has none."""
    d_out = sample(rng, (*q.shape[:3], v.shape[3]), v.dtype)
    d_lse = sample(rng, q.shape[:3], widened(v.dtype))
    want = gradients(q, k, v, d_out, d_lse, backend.uses_triton, **options)
    k, v = (_with_garbage(rng, x, unused_keys) for x in (k, v))
    q, d_out = (_with_garbage(rng, x, unused_rows) for x in (q, d_out))
    if "sinks" not in options:  # whose gradient is that of such a row's lse
        d_lse = np.where(unused_rows, np.nan, d_lse)

    got = run_gradients(backend, q, k, v, (d_out, d_lse), **options)
    for name, gradient in got.items():
        assert_close(gradient, *want[name], gradient.dtype)
    for name, is_unused in (("q", unused_rows), ("k", unused_keys), ("v", unused_keys)):
        assert not got[name][np.broadcast_to(is_unused, got[name].shape[:3])].any()


@each_phase
@each_way
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16, np.float64])
@sweep(dtype=[bfloat16, np.float16, np.float64])
def test_unseen_keys_reach_no_result(backend, rng, queries, keys, how, dtype):
    options, is_unused = _hiding(how, queries, keys)
    q, *cache = qkv(rng, queries, keys, dtype)
    k, v = (_with_garbage(rng, x, is_unused) for x in cache)
    out, lse = check_attention(backend, q, k, v, **options, return_lse=True)
    clean = backend.run(sk.scaled_dot_product_attention, q, *cache, **options, return_lse=True)
    assert_equal(out, clean[0])
    assert_equal(lse, clean[1])


@pytest.mark.gradients
@each_phase
@each_way
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@sweep(dtype=[bfloat16])
@sweep(queries=[2])
def test_unseen_keys_reach_no_gradient(backend, rng, queries, keys, how, dtype):
    options, is_unused = _hiding(how, queries, keys)
    _check_gradients(backend, rng, *qkv(rng, queries, keys, dtype), is_unused, **options)


@each_phase
@pytest.mark.parametrize("layout", [transposed, stepped])
@sweep(layout=[stepped])
def test_garbage_in_any_layout(backend, rng, queries, keys, layout):
    options, is_unused = _hiding("bools", queries, keys)
    q, *cache = qkv(rng, queries, keys, head_dim=31, width=83)
    k, v = (_with_garbage(rng, x, is_unused) for x in cache)
    v[0, 0, 60, -1] = np.inf  # which is seen
    check_attention(backend, q, layout(k), layout(v), **options)


@large
@pytest.mark.gradients
@pytest.mark.parametrize(("queries", "keys"), [(384, 700), (1, 4099)])
@pytest.mark.parametrize("how", ["bools", "causal"])
@sweep(how=["causal"])
def test_a_partly_filled_cache_of_a_real_model(backend, rng, queries, keys, how):
    q, k, v = qkv(rng, queries, keys, bfloat16, batch=2, heads=4, key_heads=2, head_dim=128)
    is_unused = np.arange(keys) >= np.array([500, 500 if how == "causal" else 133])[:, None, None]
    options = {"mask": ~is_unused[:, None]}
    if how == "causal":
        options = {"mask": "causal", "query_offset": 500 - queries}
    check_attention(backend, q, *(_with_garbage(rng, x, is_unused) for x in (k, v)), **options)
    _check_gradients(backend, rng, q, k, v, is_unused, **options)


@pytest.mark.gradients
@each_phase
@pytest.mark.parametrize("with_sinks", [False, True])
@sweep(queries=[2])
def test_a_query_that_sees_no_key_reaches_nothing(backend, rng, queries, keys, with_sinks):
    def stretch(score, b, h, i, j, factor, table):
        return np.tanh(score * np.tanh(factor[h])) + table[j]

    kept = np.ones((2, queries, keys), bool)
    kept[0, -1] = kept[1, 0] = kept[:, :, 7] = False
    options = {"mask": np.where(kept, sample(rng, kept.shape), -np.inf), "score_mod": stretch}
    options["operands"] = (sample(rng, 2), sample(rng, keys))
    options |= {"sinks": sample(rng, 2)} if with_sinks else {}
    (q, k, v), is_idle = qkv(rng, queries, keys), ~kept.any(2)
    out = check_attention(backend, _with_garbage(rng, q, is_idle), k, v, **options)
    assert not out[0, is_idle].any()
    _check_gradients(backend, rng, q, k, v, ~kept.any((0, 1)), is_idle, **options)


@each_phase
@pytest.mark.parametrize("how", ["causal", "bools"])
def test_a_value_reaches_just_the_queries_that_see_it(backend, rng, queries, keys, how):
    q, k, v = qkv(rng, queries, keys)
    v[0, 0, -1, :4] = np.nan, np.inf, -np.inf, np.inf
    v[0, 0, -2, 3:5] = -np.inf
    mask = "causal" if how == "causal" else np.tri(queries, keys, keys - queries, dtype=bool)
    out = check_attention(backend, q, k, v, mask=mask)
    assert_equal(out[0, 0, -1, :5], [np.nan, np.inf, -np.inf, np.nan, -np.inf], np.float32)
    assert np.isfinite(out[:, :, :-1, :3]).all()


@each_phase
def test_a_value_is_seen_however_small_its_weight(backend, rng, queries, keys):
    q, k, v = qkv(rng, queries, keys)
    v[0, 0, 70, 0] = np.nan
    mask = np.where(np.arange(keys) == 70, np.float32(-500), 0)
    out = backend.run(sk.scaled_dot_product_attention, q, k, v, mask=mask)
    assert np.isnan(out[..., 0]).all() and np.isfinite(out[..., 1:]).all()


@pytest.mark.gradients
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "d_out"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_spoiled_document_keeps_to_its_own_gradients(backend, rng, spoiled, bad):
    """Two documents share a tile, and the last key is in neither."""
    q, k, v = qkv(rng, 40, 41)
    d_out, d_lse = sample(rng, q.shape), np.zeros(q.shape[:3], np.float32)
    mask = np.arange(40)[:, None] // 20 == np.arange(41) // 20
    want = gradients(q, k, v, d_out, d_lse, backend.uses_triton, mask=mask)
    {"q": q, "k": k, "v": v, "d_out": d_out}[spoiled][0, 0, 5, 3] = bad

    got = run_gradients(backend, q, k, v, d_out, mask=mask)
    for name, gradient in got.items():
        assert_close(gradient[:, :, 20:], *want[name].map(lambda x: x[:, :, 20:]), np.float32)
        is_reached = name != "v" or spoiled != "v"  # dv does not depend on v
        assert np.isfinite(gradient[:, :, :20]).all() != is_reached


@pytest.mark.gradients
def test_drawn_masks(backend, pytestconfig):
    @few_examples(backend, pytestconfig, 20)
    @given(
        shape=st.tuples(*(st.integers(1, most) for most in (2, 2, 3, 40, 300))),
        how=st.sampled_from(["bools", "floats", "function", "score_mod"]),
        run=st.sampled_from([1, 7, 64]),
        seed=st.integers(0, 1000),
    )
    def check(shape, how, run, seed):
        rng, (batch, key_heads, group, queries, keys) = np.random.default_rng(seed), shape
        kept = rng.random(shape) < 0.8
        kept &= (rng.random((batch, key_heads, 1, 1, keys)) < 0.6).repeat(run, 4)[..., :keys]
        kept &= rng.random((*shape[:4], 1)) < 0.8
        unused_keys, kept = ~kept.any((2, 3)), kept.reshape(batch, -1, queries, keys)
        q, k, v = qkv(rng, queries, keys, np.float32, batch, key_heads * group, key_heads)
        options = _keeping(how, kept)
        check_attention(
            backend, q, *(_with_garbage(rng, x, unused_keys) for x in (k, v)), **options
        )
        _check_gradients(backend, rng, q, k, v, unused_keys, ~kept.any(3), **options)

    check()
