"""scaled_dot_product_attention."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import (
    flipped,
    padded,
    shifted,
    stepped,
    transposed,
)
from support.numerics import assert_close, assert_equal, assert_same_bits, epsilon, sample
from support.references import check_attention, qkv

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

# Many queries, and few against enough keys to be split: the two kinds of kernel.
each_phase = pytest.mark.parametrize(
    ("queries", "keys"), [(70, 83), (1, 300)], ids=["prefill", "decode"]
)


@pytest.mark.every_library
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
        pytest.param(1, 20011, marks=large),
        pytest.param(5, 9001, marks=large),
    ],
)
def test_lengths(backend, rng, queries, keys, mask):
    check_attention(backend, *qkv(rng, queries, keys), mask=mask, return_lse=True)


@sweep
@large
def test_each_count_of_few_queries(backend, rng):
    for queries in range(1, 35):
        check_attention(backend, *qkv(rng, queries, 7 * queries + 100), mask="causal")


@each_phase
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
@sweep(dtype=[np.float16])
def test_dtypes(backend, rng, queries, keys, dtype):
    check_attention(backend, *qkv(rng, queries, keys, dtype), mask="causal", return_lse=True)


@large
@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim"), [(512, 512, 64), (650, 777, 128), (1, 4099, 128)]
)
def test_the_shapes_of_real_models(backend, rng, queries, keys, head_dim, mask):
    inputs = qkv(rng, queries, keys, bfloat16, batch=2, heads=4, key_heads=2, head_dim=head_dim)
    check_attention(backend, *inputs, mask=mask)


@each_phase
@pytest.mark.parametrize(
    "dtypes",
    [
        (np.float32, bfloat16, bfloat16),
        pytest.param((np.float16, bfloat16, np.float16), marks=sweep),
        pytest.param((np.float16, np.float32, np.float64), marks=sweep),
        pytest.param((np.float32, np.int8, np.int8), marks=sweep),
    ],
    ids=lambda dtypes: "-".join(dtype.__name__ for dtype in dtypes),
)
def test_mixed_dtypes(backend, rng, queries, keys, dtypes):
    q, k, v = map(np.ndarray.astype, qkv(rng, queries, keys), dtypes)
    check_attention(backend, q, k, v, return_lse=True)


@each_phase
@pytest.mark.parametrize(
    ("head_dim", "width", "dtype"),
    [
        (1, 1, np.float32),
        (80, 24, np.float16),
        (256, 256, np.float16),
        (576, 512, np.float16),
        (7, 576, np.float32),
        *(pytest.param(d, w, np.float32, marks=sweep) for d, w in [(17, 3), (192, 128), (575, 65)]),
        pytest.param(576, 576, np.float64, marks=[sweep, large]),
    ],
)
@sweep(head_dim=[7, 256])
def test_head_sizes(backend, rng, queries, keys, head_dim, width, dtype):
    check_attention(backend, *qkv(rng, queries, keys, dtype, head_dim=head_dim, width=width))


@pytest.mark.parametrize(("queries", "keys"), [(19, 37), (1, 140), (2, 140)])
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), pytest.param(40, 1, marks=large)])
def test_batches_and_grouped_heads(backend, rng, queries, keys, heads, key_heads):
    inputs = qkv(rng, queries, keys, batch=2, heads=heads, key_heads=key_heads)
    check_attention(backend, *inputs, mask="causal", sinks=sample(rng, heads), return_lse=True)


@each_phase
@pytest.mark.parametrize("scale", [1.0, -0.7, 0, 20.0])
def test_scales(backend, rng, queries, keys, scale):
    check_attention(backend, *qkv(rng, queries, keys), scale=scale, mask="causal", return_lse=True)


@each_phase
@pytest.mark.parametrize("mask", [None, "causal"])
def test_windows(backend, rng, queries, keys, mask):
    inputs = qkv(rng, queries, keys)
    for window_size in [1, 2, 33, 64, 1 << 40]:
        check_attention(backend, *inputs, mask=mask, window_size=window_size, return_lse=True)


@each_phase
@pytest.mark.parametrize(("mask", "window_size"), [("causal", -1), ("causal", 9), (None, 9)])
def test_query_offsets(backend, rng, queries, keys, mask, window_size):
    inputs = qkv(rng, queries, keys)
    for offset in [0, 5, -20, keys - 1, keys + 3, 1 << 40, -(1 << 40)]:
        options = {"mask": mask, "window_size": window_size, "query_offset": offset}
        check_attention(backend, *inputs, **options, return_lse=True)


@large
@pytest.mark.parametrize(("queries", "keys"), [(700, 900), (2, 9001)])
def test_a_window_that_leaves_out_whole_tiles(backend, rng, queries, keys):
    inputs = qkv(rng, queries, keys)
    check_attention(backend, *inputs, mask="causal", window_size=300, return_lse=True)
    check_attention(backend, *inputs, window_size=300, query_offset=keys // 2, return_lse=True)


def test_causal_masks_align_to_the_lower_right(backend):
    def mean_position(queries, keys):
        q, k = np.zeros((1, 1, queries, 1), np.float32), np.zeros((1, 1, keys, 1), np.float32)
        v = np.arange(1, keys + 1, dtype=np.float32).reshape(k.shape)
        return backend.run(sk.scaled_dot_product_attention, q, k, v, mask="causal").ravel()

    assert_close(mean_position(2, 5), [2.5, 3], 12 * epsilon(np.float32), np.float32)
    assert_equal(mean_position(5, 2), [0, 0, 0, 1, 1.5], np.float32)


@each_phase
@pytest.mark.parametrize("axes", ["bhij", "ij", "bj", "hi", ""])
@sweep(axes=["ij", "hi", ""])
def test_boolean_masks_broadcast(backend, rng, queries, keys, axes):
    sizes = dict(zip("bhij", (2, 2, queries, keys), strict=True))
    mask = rng.random([size if axis in axes else 1 for axis, size in sizes.items()]) < 0.7
    check_attention(backend, *qkv(rng, queries, keys, batch=2), mask=mask, return_lse=True)


@each_phase
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [
        (np.float32, np.float32),
        (np.float16, np.float32),
        (np.float32, np.float64),
        pytest.param(np.float32, bfloat16, marks=sweep),
        pytest.param(np.float64, np.float16, marks=sweep),
    ],
)
@sweep(mask_dtype=[np.float64])
def test_float_masks_are_added_after_scaling(backend, rng, queries, keys, dtype, mask_dtype):
    mask = sample(rng, (2, queries, keys), mask_dtype)
    mask[rng.random(mask.shape) < 0.3] = -np.inf
    inputs = qkv(rng, queries, keys, dtype)
    check_attention(backend, *inputs, mask=mask, scale=-0.3, window_size=60, return_lse=True)


@pytest.mark.every_library
@each_phase
@pytest.mark.parametrize("mask_dtype", [np.int32, np.uint8, pytest.param(np.int64, marks=sweep)])
@sweep(queries=[1])
def test_integer_masks_are_added(backend, rng, queries, keys, mask_dtype):
    """As in MLX."""
    for shape in [(queries, keys), (2, 1, keys)]:
        mask = rng.integers(0, 4, shape).astype(mask_dtype)
        check_attention(backend, *qkv(rng, queries, keys), mask=mask, return_lse=True)


@each_phase
@sweep(queries=[1])
def test_the_lowest_float_in_a_mask_is_a_number_like_any_other(backend, rng, queries, keys):
    """Models mask with it. A row of nothing else has equal scores, since it swamps them."""
    q, k, v = qkv(rng, queries, keys)
    mask = np.where(rng.random((queries, keys)) < 0.5, 0, np.finfo(np.float32).min)
    check_attention(backend, q, k, v, mask=mask)
    check_attention(backend, q, k, v, mask=np.where(mask, np.finfo(np.float64).min, 0))

    mask[...] = np.finfo(np.float32).min
    got = backend.run(sk.scaled_dot_product_attention, q, k, v, mask=mask)
    want = np.broadcast_to(v.mean(2, np.float64, keepdims=True), got.shape)
    assert_close(got, want, np.sqrt(keys) * epsilon(np.float32), np.float32)


@large
@pytest.mark.parametrize(("queries", "keys"), [(600, 700), (1, 9001)])
@sweep(queries=[1])
def test_masks_with_whole_tiles_kept_and_dropped(backend, rng, queries, keys):
    blocks = rng.random((2, -(-queries // 150), -(-keys // 150))) < 0.4
    kept = blocks.repeat(150, 1).repeat(150, 2)[:, :queries, :keys]
    for mask in (kept, np.where(kept, np.float32(0), -np.inf)):
        check_attention(backend, *qkv(rng, queries, keys), mask=mask, return_lse=True)


@each_phase
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("with_sinks", [False, True])
@sweep(with_sinks=[True])
def test_a_row_with_no_key_gives_zeros(backend, rng, queries, keys, additive, with_sinks):
    kept = np.ones((2, queries, keys), bool)
    kept[0, -1] = False
    mask = np.where(kept, np.float32(0), -np.inf) if additive else kept
    sinks = sample(rng, 2) if with_sinks else None
    inputs = qkv(rng, queries, keys)
    out, _ = check_attention(backend, *inputs, mask=mask, sinks=sinks, return_lse=True)
    assert_equal(out[0, 0, -1], np.zeros(32, np.float32))


def test_rows_that_begin_with_masked_keys(backend, rng):
    distance = np.arange(128)[:, None] - np.arange(128)
    inputs = qkv(rng, 128, 128)
    check_attention(backend, *inputs, mask=(distance >= 0) & (distance <= 111), return_lse=True)
    check_attention(backend, *inputs, mask="causal", window_size=112, return_lse=True)


@each_phase
@pytest.mark.parametrize("how", ["bools", "floats", "causal", "window"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_masked_key_is_unseen(backend, rng, queries, keys, how, bad):
    kept = np.arange(keys) != keys - 2
    options = {
        "bools": {"mask": kept},
        "floats": {"mask": np.where(kept, np.float32(0), -np.inf)},
        "causal": {"mask": "causal", "query_offset": keys - queries - 2},
        "window": {"window_size": 3, "query_offset": keys - queries - 4},
    }[how]
    q, k, v = qkv(rng, queries, keys)
    k[:, :, ~kept] = bad
    out, _ = check_attention(backend, q, k, v, **options, return_lse=True)
    assert np.isfinite(out).all()


@each_phase
def test_a_mask_that_rounds_to_minus_infinity_hides_a_key(backend, rng, queries, keys):
    (q, k, v), kept = qkv(rng, queries, keys), np.arange(keys) > 0
    want = backend.run(sk.scaled_dot_product_attention, q, k, v, mask=np.where(kept, 0, -np.inf))
    k[:, :, 0], mask = np.nan, np.where(kept, 0, np.finfo(np.float64).min)
    assert_equal(backend.run(sk.scaled_dot_product_attention, q, k, v, mask=mask), want)


@each_phase
def test_a_nan_that_is_seen_spoils_just_the_rows_that_see_it(backend, rng, queries, keys):
    q, k, v = qkv(rng, queries, keys, batch=2)
    k[0, 0, -1, 3] = q[1, 1, 0, 5] = np.nan
    check_attention(backend, q, k, v, mask="causal", return_lse=True)


@each_phase
@pytest.mark.parametrize("sinks_dtype", [np.float32, pytest.param(np.float16, marks=sweep)])
def test_sinks_of_any_size(backend, rng, queries, keys, sinks_dtype):
    sinks = stepped(np.array([4, -np.inf, 60, -200], sinks_dtype))
    inputs = qkv(rng, queries, keys, heads=4, key_heads=2)
    check_attention(backend, *inputs, scale=0.5, sinks=sinks, return_lse=True)


@each_phase
def test_float16_scores_may_pass_its_largest_value(backend, rng, queries, keys):
    q, k, v = qkv(rng, queries, keys, np.float16)
    q, k = np.full_like(q, 200), np.full_like(k, 100)
    k[:, :, 5] = 200
    got = backend.run(sk.scaled_dot_product_attention, q, k, v, scale=1.0)
    assert_equal(got, np.broadcast_to(v[:, :, 5:6], q.shape))


@each_phase
def test_scores_far_below_zero_are_not_lost(backend, rng, queries, keys):
    q, k, v = qkv(rng, queries, keys)
    check_attention(backend, abs(q) + 5, -abs(k) - 5, v, mask="causal", return_lse=True)


@each_phase
@pytest.mark.parametrize(
    "layout",
    [
        transposed,
        stepped,
        flipped,
        pytest.param(padded, marks=sweep),
    ],
)
@sweep(layout=[transposed])
def test_layouts(backend, rng, queries, keys, layout):
    inputs = map(layout, qkv(rng, queries, keys, head_dim=31, width=19))
    mask = layout(rng.random((queries, keys)) < 0.7)
    check_attention(backend, *inputs, mask=mask, sinks=layout(sample(rng, 2)))


@each_phase
def test_heads_inside_positions_and_a_shared_cache(backend, rng, queries, keys):
    q = sample(rng, (2, queries, 4, 32)).swapaxes(1, 2)
    cache = np.full((2, 1, keys + 50, 2, 32), np.nan, np.float32)
    cache[:, :, :keys] = sample(rng, (2, 1, keys, 2, 32))
    k, v = (np.broadcast_to(part[:, :keys].swapaxes(1, 2), (2, 2, keys, 32)) for part in cache)
    check_attention(backend, q, k, v, mask="causal")


@each_phase
@pytest.mark.parametrize("head_dim", [31, 96])
@sweep(head_dim=[31])
def test_inputs_that_start_off_a_vector_boundary(backend, rng, queries, keys, head_dim):
    q, k, v = qkv(rng, queries, keys, np.float16, head_dim=head_dim)
    check_attention(backend, q, k, v)
    check_attention(backend, shifted(q, 1), shifted(k, 2), shifted(v, 3))


@large
@pytest.mark.parametrize(("batch", "heads"), [(65536, 8), (1, 65536)])
def test_more_batches_or_heads_than_a_grid_axis_holds(backend, rng, batch, heads):
    """With equal keys the result is the mean of the values, here the number of the head."""
    shape = (batch, heads, 4, 64)
    q = np.broadcast_to(sample(rng, shape[2:], np.float16), shape)
    k = np.broadcast_to(np.zeros(shape[2:], np.float16), shape)
    numbers = (np.arange(batch * heads) % 251).astype(np.float16).reshape(batch, heads, 1, 1)
    v = np.broadcast_to(numbers.repeat(64, axis=3), shape)
    assert_same_bits(backend.run(sk.scaled_dot_product_attention, q, k, v), v)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_axes(backend, rng, batch, queries, keys):
    inputs = qkv(rng, queries, keys, batch=batch)
    check_attention(backend, *inputs, return_lse=True)
    check_attention(backend, *inputs, sinks=sample(rng, 2), return_lse=True)


def test_force_fused_changes_nothing(backend, rng):
    inputs = qkv(rng, 70, 83)
    forced = backend.run(sk.scaled_dot_product_attention, *inputs, force_fused=True)
    assert_same_bits(forced, backend.run(sk.scaled_dot_product_attention, *inputs))


@pytest.mark.parametrize(
    ("of_q", "of_keys"), [((), ()), ((), (2,)), ((2, 3), (3,)), ((2, 1, 2), (3, 1))], ids=str
)
@pytest.mark.sweep(of_keys=[(2,), (3, 1)])
def test_leading_axes_broadcast_and_b_counts_through_them(backend, rng, of_q, of_keys):
    batch = np.broadcast_shapes(of_q, of_keys)
    inputs = [sample(rng, (*of_q, 2, 5, 8)), *sample(rng, (2, *of_keys, 1, 20, 8))]
    options = {"mask": lambda b, h, i, j: j <= i - b, "return_lse": True}
    got = backend.run(sk.scaled_dot_product_attention, *inputs, **options)
    flat = (np.broadcast_to(x, batch + x.shape[-3:]).reshape(-1, *x.shape[-3:]) for x in inputs)
    for own, want in zip(got, check_attention(backend, *flat, **options), strict=True):
        assert_equal(own, want.reshape(*batch, *want.shape[1:]))
