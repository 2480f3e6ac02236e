"""The gradients of scaled_dot_product_attention."""

import attention_variants as variants
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.attention_gradients import check_gradients, run_gradients
from support.drawing import few_examples
from support.layouts import PORTABLE, padded, shifted, stepped, transposed
from support.numerics import assert_close, assert_equal, assert_same_bits, epsilon, sample
from support.references import EXP_EPSILONS, qkv

import steelkit as sk
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

pytestmark = pytest.mark.gradients
large, sweep = pytest.mark.large, pytest.mark.sweep


@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (1, 1),
        (128, 128),  # whole tiles
        (67, 131),
        (131, 67),
        (37, 1),
        (3, 259),
        pytest.param(530, 1061, marks=large),
        pytest.param(2100, 70, marks=large),
        pytest.param(1, 20011, marks=large),
    ],
)
def test_lengths(backend, rng, queries, keys, mask):
    check_gradients(backend, rng, *qkv(rng, queries, keys), mask=mask)


@pytest.mark.parametrize(
    "dtypes",
    [
        [np.float16] * 3,
        [bfloat16] * 3,
        [np.float64] * 3,
        [np.float32, bfloat16, bfloat16],
        pytest.param([np.float16, np.float32, np.float64], marks=sweep),
        pytest.param([np.float32, np.int8, np.int8], marks=sweep),
    ],
    ids=lambda dtypes: "-".join(dtype.__name__ for dtype in dtypes),
)
def test_dtypes(backend, rng, dtypes):
    inputs = map(np.ndarray.astype, qkv(rng, 70, 83), dtypes)
    check_gradients(backend, rng, *inputs, mask="causal", through="both")


@large
@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(384, 384, 64), (270, 521, 128)])
def test_the_shapes_of_real_models(backend, rng, queries, keys, head_dim, mask):
    inputs = qkv(rng, queries, keys, bfloat16, batch=2, heads=4, key_heads=2, head_dim=head_dim)
    check_gradients(backend, rng, *inputs, mask=mask)


@pytest.mark.parametrize(
    ("head_dim", "width", "dtype"),
    [
        (1, 1, np.float32),
        (80, 24, np.float16),
        pytest.param(256, 256, np.float16, marks=large),
        pytest.param(576, 512, np.float16, marks=large),
        pytest.param(7, 575, np.float32, marks=[large, sweep]),
        pytest.param(576, 576, np.float64, marks=[large, sweep]),
    ],
)
def test_head_sizes(backend, rng, head_dim, width, dtype):
    check_gradients(backend, rng, *qkv(rng, 70, 83, dtype, head_dim=head_dim, width=width))


@pytest.mark.parametrize(("queries", "keys"), [(19, 37), pytest.param(1, 140, marks=large)])
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), pytest.param(40, 1, marks=large)])
def test_batches_and_grouped_heads(backend, rng, queries, keys, heads, key_heads):
    inputs = qkv(rng, queries, keys, batch=2, heads=heads, key_heads=key_heads)
    check_gradients(backend, rng, *inputs, mask="causal", sinks=sample(rng, heads))


@pytest.mark.parametrize("scale", [-0.7, 0, 20.0])
def test_scales(backend, rng, scale):
    check_gradients(backend, rng, *qkv(rng, 35, 83), scale=scale, mask="causal")


@pytest.mark.parametrize(
    ("mask", "window_size", "query_offset"),
    [
        (None, 1, None),
        (None, 33, -20),
        ("causal", 9, None),
        ("causal", 64, 86),
        ("causal", -1, 0),  # no query sees the last keys
        ("causal", -1, -20),
        ("causal", -1, -(1 << 40)),
    ],
)
def test_bands(backend, rng, mask, window_size, query_offset):
    options = {"mask": mask, "window_size": window_size, "query_offset": query_offset}
    check_gradients(backend, rng, *qkv(rng, 70, 83), **options)


@large
@pytest.mark.parametrize(("queries", "keys"), [(700, 900), (2, 9001)])
def test_a_window_that_leaves_out_whole_tiles(backend, rng, queries, keys):
    inputs = qkv(rng, queries, keys)
    check_gradients(backend, rng, *inputs, mask="causal", window_size=300)
    check_gradients(backend, rng, *inputs, window_size=100, query_offset=keys // 2)


def shape_along(axes, sizes):
    return [size if axis in axes else 1 for axis, size in zip("bhij", sizes, strict=True)]


@pytest.mark.parametrize("axes", ["bhij", "bj", "hi"])
@sweep(axes=["hi"])
def test_boolean_masks_broadcast(backend, rng, axes):
    mask = rng.random(shape_along(axes, (2, 2, 35, 83))) < 0.7
    check_gradients(backend, rng, *qkv(rng, 35, 83, batch=2), mask=mask)


@pytest.mark.parametrize(
    "axes",
    ["bhij", "ij", "bj", "hi", ""]
    + [pytest.param(x, marks=[large, sweep]) for x in ("hij", "bij", "bh")],
)
@sweep(axes=["hi", ""])
@large(axes=["bhij", "hi", ""])
def test_additive_masks_broadcast(backend, rng, axes):
    mask = sample(rng, shape_along(axes, (2, 4, 19, 70)))
    mask.flat[1::3] = -np.inf
    inputs = qkv(rng, 19, 70, batch=2, heads=4, key_heads=2)
    check_gradients(backend, rng, *inputs, mask=mask, scale=-0.3, window_size=60, through="both")


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [(bfloat16, bfloat16), (np.float32, np.float64)], ids=["half", "wide"]
)
@sweep(mask_dtype=[np.float64])
def test_additive_masks_of_other_dtypes_and_fewer_axes(backend, rng, dtype, mask_dtype):
    mask = transposed(sample(rng, (35, 83), mask_dtype))
    check_gradients(backend, rng, *qkv(rng, 35, 83, dtype), mask=mask)


def test_an_integer_mask(backend, rng):
    mask = rng.integers(-3, 3, (35, 83))
    check_gradients(backend, rng, *qkv(rng, 35, 83), mask=mask)


@large
def test_masks_with_whole_tiles_kept_and_dropped(backend, rng):
    kept = (rng.random((2, 4, 5)) < 0.4).repeat(150, 1).repeat(140, 2)
    for mask in (kept, np.where(kept, np.float32(0), -np.inf)):
        check_gradients(backend, rng, *qkv(rng, 600, 700), mask=mask)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("with_sinks", [False, True])
@sweep(with_sinks=[True])
def test_a_row_with_no_key_adds_nothing(backend, rng, additive, with_sinks):
    kept = np.ones((2, 35, 83), bool)
    kept[0, -1] = kept[:, :, 7] = False
    options = {"mask": np.where(kept, np.float32(0), -np.inf) if additive else kept}
    options["sinks"] = sample(rng, 2) if with_sinks else None
    got = check_gradients(backend, rng, *qkv(rng, 35, 83), **options, through="both")
    for gradient in (got["q"][0, 0, -1], got["k"][0, 0, 7], got["v"][0, 0, 7]):
        assert_equal(gradient, np.zeros(32, np.float32))


def test_a_mask_of_the_lowest_float(backend, rng):
    mask = np.where(rng.random((2, 35, 83)) < 0.5, 0, np.finfo(np.float32).min)
    check_gradients(backend, rng, *qkv(rng, 35, 83), mask=mask)


@pytest.mark.parametrize("how", ["bools", "floats", "causal"])
def test_a_masked_key_is_unseen(backend, rng, how):
    kept = np.arange(83) < 81
    options = {
        "bools": {"mask": kept},
        "floats": {"mask": np.where(kept, np.float32(0), -np.inf)},
        "causal": {"mask": "causal", "query_offset": 46},
    }[how]
    q, k, v = qkv(rng, 35, 83)
    k[:, :, 81], k[:, :, 82] = np.nan, np.inf
    got = check_gradients(backend, rng, q, k, v, **options)
    assert all(np.isfinite(gradient).all() for gradient in got.values())


def test_a_nan_that_is_seen_is_not_hidden(backend, rng):
    q, k, v = qkv(rng, 35, 83)
    k[0, 0, 5, 3] = np.nan
    for gradient in run_gradients(backend, q, k, v, sample(rng, q.shape)).values():
        assert np.isnan(gradient).all()


def test_sinks_of_any_size(backend, rng):
    sinks = stepped(np.array([4, -np.inf, 60, -200], np.float32))
    inputs = qkv(rng, 19, 37, heads=4, key_heads=2)
    for through in ("both", "lse"):
        check_gradients(backend, rng, *inputs, scale=0.5, sinks=sinks, through=through)


def test_scores_far_below_zero_are_not_lost(backend, rng):
    q, k, v = qkv(rng, 35, 83)
    check_gradients(backend, rng, abs(q) + 5, -abs(k) - 5, v, mask="causal")


@pytest.mark.parametrize(
    "layout",
    [
        transposed,
        stepped,
        shifted,
        pytest.param(padded, marks=sweep),
    ],
)
def test_layouts(backend, rng, layout):
    inputs = map(layout, qkv(rng, 35, 83, head_dim=31, width=19))
    d_out, mask = layout(sample(rng, (1, 2, 35, 19))), layout(sample(rng, (35, 83)))
    check_gradients(backend, rng, *inputs, d_out=d_out, mask=mask)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_heads_inside_positions_and_the_cotangent_of_a_sum(backend, rng, dtype):
    q, k, v = sample(rng, (2, 35, 3, 2, 64), dtype).transpose(2, 0, 3, 1, 4)
    d_out = np.broadcast_to(np.ones((), dtype), q.shape)
    check_gradients(backend, rng, q, k, v, d_out=d_out, mask="causal")


@pytest.mark.parametrize("wanted", ["q", "k", "v", "mask", "sinks", 0])
@sweep(wanted=["k", "sinks"])
def test_only_one_input_needs_a_gradient(backend, rng, wanted):
    options = variants.alibi(sample(rng, 2) / 16) | {"mask": sample(rng, (19, 70))}
    check_gradients(backend, rng, *qkv(rng, 19, 70), [wanted], **options, sinks=sample(rng, 2))


# Each with the shapes of its operands, for 2 batches, 4 heads, 19 queries and 70 keys.
SCORE_MODS = {
    "by head": (lambda s, b, h, i, j, t: s + t[h] * (j - i) / 16, [4]),
    "by query": (lambda s, b, h, i, j, t: s * np.tanh(t[b, i]), [(2, 70)]),
    "by key": (lambda s, b, h, i, j, t: s + t[j], [70]),
    "by distance": (lambda s, b, h, i, j, t: s + t[h, j - i + 69], [(4, 139)]),
    "bucketed": (lambda s, b, h, i, j, t: s + t[abs(i - j) // 8, h], [(5, 4)]),
    "full": (lambda s, b, h, i, j, t: s + t[b, h, i, j], [(2, 4, 70, 70)]),
    "shared and transposed": (lambda s, b, h, i, j, t: s + t[j, i], [(70, 70)]),
    "without axes": (lambda s, b, h, i, j, t: np.tanh(s * np.tanh(t)), [()]),
    "read twice": (lambda s, b, h, i, j, t: s + t[i] * t[j], [70]),
    "crossed": (lambda s, b, h, i, j, t: s + t[h, b] - t[b, h] * (j % 3), [(4, 4)]),
    "negative and clamped": (lambda s, b, h, i, j, t: s + t[h - 1, i - j], [(2, 9)]),
    "clamped positions": (lambda s, b, h, i, j, t: s + t[b, h + 1, i - 3, j + 3], [(1, 3, 60, 40)]),
    "two, one unread": (lambda s, b, h, i, j, t, u, _: s * np.tanh(t[h]) + u[j // 2], [4, 35, 3]),
    "no score": (lambda s, b, h, i, j, t: t[j % 5], [5]),
}


def _for_any_shape(name, rng):
    """Positions that are computed may lie past the end of an operand."""
    score_mod, shapes = SCORE_MODS[name]
    return {
        "score_mod": lambda s, b, h, i, j, *rest: score_mod(s, b + 0, h + 0, i + 0, j + 0, *rest),
        "operands": tuple(sample(rng, shape) for shape in shapes),
    }


@pytest.mark.parametrize("name", SCORE_MODS)
@sweep(name=["crossed", "clamped positions", "no score", "shared and transposed"])
@large(name=[x for x in SCORE_MODS if x not in ("by query", "by distance", "read twice", "full")])
def test_the_operands_of_a_score_mod(backend, rng, name):
    score_mod, shapes = SCORE_MODS[name]
    options = {"score_mod": score_mod, "operands": tuple(sample(rng, shape) for shape in shapes)}
    inputs = qkv(rng, 19, 70, batch=2, heads=4, key_heads=2)
    check_gradients(backend, rng, *inputs, **options, mask="causal", through="both")


@large
@pytest.mark.parametrize("name", SCORE_MODS)
@sweep(name=list(SCORE_MODS)[5:])
def test_operands_that_many_tiles_add_to(backend, rng, name):
    """Rows start before position 0 and end past the tables, so that they meet at both ends."""
    options = _for_any_shape(name, rng)
    inputs = qkv(rng, 110, 270, batch=2, heads=4, key_heads=2)
    check_gradients(backend, rng, *inputs, **options, query_offset=-40, through="both")


@pytest.mark.parametrize("dtype", [bfloat16, pytest.param(np.float64, marks=sweep)])
def test_an_operand_looked_up_through_another(backend, rng, dtype):
    def look_up(score, b, h, i, j, table, places, factor):
        return score * factor + table[places[i], places[j]]

    operands = (transposed(sample(rng, (5, 7), dtype)), rng.integers(-9, 9, 83), 0.5)
    check_gradients(backend, rng, *qkv(rng, 35, 83, dtype), score_mod=look_up, operands=operands)


def test_a_masked_score_may_be_anything(backend, rng):
    def decay(score, b, h, i, j, rate):
        return score / np.sqrt(1.0 + i - j) - rate[h] * np.log(1.0 + i - j)  # not for later keys

    options = {"score_mod": decay, "operands": (sample(rng, 2),)}
    for mask in ("causal", lambda b, h, i, j, rate: j <= i):
        got = check_gradients(backend, rng, *qkv(rng, 35, 83), **options, mask=mask)
        assert all(np.isfinite(gradient).all() for gradient in got.values())


def test_a_score_of_minus_infinity_adds_nothing(backend, rng):
    def thin_out(score, b, h, i, j, rate):
        return score + rate[h] * sk.math.where((i + j) % 3 == 0, -np.inf, 1.0)

    options = {"score_mod": thin_out, "operands": (np.float32([0.5, 2]),)}
    check_gradients(backend, rng, *qkv(rng, 35, 83), **options, through="both")


def _softcap(score, b, h, i, j, cap):
    return cap * np.tanh(score / cap)


def _gallery(batch, heads, length, name):
    """NumPy's tanh takes the complex numbers of the reference."""
    variant = variants.gallery(batch, heads, length)[name]
    return variant | {"score_mod": _softcap} if name == "Softcap" else variant


@large
@pytest.mark.parametrize("name", variants.gallery(1, 1, 8))
def test_the_gallery_on_many_tiles(backend, rng, name):
    dtype, head_dim = (
        (bfloat16, 64) if backend.uses_triton else (np.float32, 32)
    )  # a GPU's fast path
    inputs = qkv(rng, 300, 470, dtype, batch=2, head_dim=head_dim)
    check_gradients(backend, rng, *inputs, **_gallery(2, 2, 470, name))


def test_empty_tiles_are_not_read(backend, rng):
    def mask(b, h, i, j):
        return (j < 50) | (j >= 600)

    (q, k, v), d_out = qkv(rng, 19, 640, heads=1), sample(rng, (1, 1, 19, 32))
    want = check_gradients(backend, rng, q, k, v, d_out=d_out, mask=mask)
    k[:, :, 256:512] = v[:, :, 256:512] = np.nan  # a product with these, even by zeros, would show
    for name, gradient in run_gradients(backend, q, k, v, d_out, mask=mask).items():
        assert_equal(gradient, want[name])


@large
def test_millions_of_terms_add_up_in_one_element(backend):
    """A constant added to every score moves each row's lse by as much."""
    queries, keys = 4099, 4111
    q, k = (np.zeros((1, 1, length, 32), np.float32) for length in (queries, keys))
    options = {"score_mod": lambda s, b, h, i, j, t: s + t[(i + j) // 100_000]}
    cotangents = (None, np.ones(q.shape[:3], np.float32))
    got = run_gradients(
        backend, q, k, k, cotangents, [0], **options, operands=(np.float32([0, 0]),)
    )
    relative = (2 * EXP_EPSILONS + 2 * np.log(keys)) * epsilon(np.float32)
    assert_close(got[0], [queries, 0], relative * np.array([queries, 0]), np.float32)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_axes(backend, rng, batch, queries, keys):
    options = variants.alibi(sample(rng, 2)) | {"sinks": sample(rng, 2)}
    check_gradients(backend, rng, *qkv(rng, queries, keys, batch=batch), **options, through="both")


@large
@sweep
@pytest.mark.tensors
def test_gradcheck(backend, rng):
    def attend(q, k, v, mask, sinks, table):
        def score_mod(score, b, h, i, j, table):
            return table[h, 0] * sk.math.tanh(score) + sk.math.softplus(table[h, j - i])

        options = {"mask": mask, "sinks": sinks, "score_mod": score_mod, "operands": (table,)}
        return sk.scaled_dot_product_attention(q, k, v, **options, window_size=4, return_lse=True)

    arrays = [*qkv(rng, 4, 6, np.float64, head_dim=3, width=2)]
    arrays += [sample(rng, shape, np.float64) for shape in [(4, 6), 2, (2, 5)]]
    assert torch.autograd.gradcheck(attend, [backend.array(x).requires_grad_() for x in arrays])


@large
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 1100, 1300), (6, 200, 300)])
def test_the_same_bits_run_after_run_and_for_any_number_of_threads(
    backend, rng, heads, queries, keys
):
    inputs, d_out = qkv(rng, queries, keys, heads=heads), sample(rng, (1, heads, queries, 32))
    options = variants.relative_bias(sample(rng, (heads, 41))) | {"mask": sample(rng, keys)}
    before, results = sk.get_num_threads(), []
    try:
        for threads in (1, 2, 2, 3, 8):
            sk.set_num_threads(threads)
            program._programs = Cache()  # so that each count has a plan of its own
            results.append(run_gradients(backend, *inputs, d_out, **options))
    finally:
        sk.set_num_threads(before)
    for result in results[1:]:
        for name, gradient in result.items():
            assert_same_bits(gradient, results[0][name])


def test_drawn_calls(backend, pytestconfig):
    sizes = st.sampled_from([1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 129]) | st.integers(1, 100)

    @few_examples(backend, pytestconfig, 8)
    @given(st.data())
    def check(data):
        def one_of(*choices):
            return data.draw(st.sampled_from(choices))

        rng = np.random.default_rng(0)
        batch, key_heads, group = data.draw(st.tuples(*[st.integers(1, 3)] * 3))
        shape = (batch, key_heads * group, data.draw(sizes), data.draw(sizes))
        inputs = qkv(rng, *shape[2:], np.float32, *shape[:2], key_heads, *one_of((32, 32), (20, 7)))
        kept = rng.random([one_of(size, size, 1) for size in shape]) < 0.8
        masks = {"none": None, "causal": "causal", "bools": kept}
        masks["floats"] = np.where(kept, sample(rng, kept.shape), -np.inf)
        options = _for_any_shape(one_of(*SCORE_MODS), rng)
        check_gradients(
            backend,
            rng,
            *map(one_of(*PORTABLE), inputs),
            **one_of({}, options),
            mask=masks[one_of(*masks)],
            window_size=data.draw(st.just(-1) | st.integers(1, 100)),
            query_offset=data.draw(st.none() | st.integers(-40, 140)),
            through=one_of("out", "both"),
        )

    check()
