"""Attention's score_mod, mask functions and operands."""

import attention_variants as variants
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import (
    after_guard_page,
    before_guard_page,
    byte_swapped,
    flipped,
    odd_address,
    stepped,
    transposed,
)
from support.numerics import assert_equal, assert_same_bits, sample
from support.references import check_attention, qkv

import steelkit as sk

attend = sk.scaled_dot_product_attention
large, sweep = pytest.mark.large, pytest.mark.sweep
each_phase = pytest.mark.parametrize(
    ("queries", "keys"), [(70, 83), (2, 300)], ids=["prefill", "decode"]
)
each_variant = pytest.mark.parametrize("name", variants.gallery(1, 1, 8))


@each_variant
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (1, 300)], ids=["prefill", "decode"])
def test_the_gallery(backend, rng, name, queries, keys):
    variant = variants.gallery(2, 2, keys)[name]
    check_attention(backend, *qkv(rng, queries, keys, batch=2), **variant, return_lse=True)


@large
@each_variant
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@sweep(dtype=[np.float32])
def test_the_gallery_on_many_tiles(backend, rng, name, dtype):
    inputs = qkv(rng, 600, 777, dtype, batch=2, head_dim=64)
    check_attention(backend, *inputs, **variants.gallery(2, 2, 777)[name], return_lse=True)


@pytest.mark.sweep
def test_the_gallery_is_drawn(tmp_path):
    variants.draw(tmp_path / "masks.svg")
    picture = (tmp_path / "masks.svg").read_text()
    assert [name for name in variants.gallery(1, 1, 8) if name not in picture] == []


def mask_of_all_four(b, h, i, j, reach, slopes):
    return abs(i - j) < reach * (1 + h) + 3 * b


@pytest.mark.every_library
@each_phase
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@sweep(dtype=[np.float16])
def test_both_functions_with_every_other_option(backend, rng, queries, keys, dtype):
    def bias(score, b, h, i, j, reach, slopes):
        return score + slopes[b, h] * ((i + 2 * j) % 8)

    inputs = qkv(rng, queries, keys, dtype, batch=2, heads=6, key_heads=2)
    slopes = (rng.integers(-8, 8, (2, 6)) / 16).astype(dtype)
    options = {"mask": mask_of_all_four, "score_mod": bias, "operands": (9, slopes)}
    options |= {"window_size": 40, "scale": -0.3, "sinks": sample(rng, 6), "return_lse": True}
    for offset in (None, -30, keys + 20):
        check_attention(backend, *inputs, **options, query_offset=offset)


@each_phase
@pytest.mark.parametrize("additive", [False, True])
@sweep(additive=[False])
def test_an_array_mask_comes_after_score_mod(backend, rng, queries, keys, additive):
    kept = rng.random((queries, keys)) < 0.7
    mask = np.where(kept, 3 * sample(rng, kept.shape), -np.inf) if additive else kept
    options = variants.softcap(0.5) | {"mask": mask}
    check_attention(backend, *qkv(rng, queries, keys), **options, return_lse=True)


@each_phase
@pytest.mark.parametrize(
    "options",
    [
        {"mask": lambda b, h, i, j: True},
        {"mask": lambda b, h, i, j: False},
        {"mask": lambda b, h, i, j: h == 1},
        {"mask": lambda b, h, i, j: i % 2 == 0},
        {"mask": lambda b, h, i, j: j % 3},
        {"mask": lambda b, h, i, j: (j - 64) // 4 % 2 == 0},
        {"score_mod": lambda s, b, h, i, j: 1},
        {"score_mod": lambda s, b, h, i, j: j % 4},
        {"score_mod": lambda s, b, h, i, j: sk.math.where((i + j) % 3 == 0, -np.inf, s)},
    ],
    ids=["true", "false", "h", "i", "j", "negative", "constant", "j-score", "minus-infinity"],
)
@sweep(queries=[2])
def test_functions_that_ignore_some_arguments(backend, rng, queries, keys, options):
    check_attention(backend, *qkv(rng, queries, keys), **options, return_lse=True)


@each_phase
def test_a_masked_score_may_be_anything(backend, rng, queries, keys):
    def decay(score, b, h, i, j):
        return score - sk.math.log(1.0 + i - j)  # NaN or infinite for later keys

    q, k, v = qkv(rng, queries, keys)
    k[:, :, 5] = np.nan
    with np.errstate(divide="ignore"):
        options = {"mask": lambda b, h, i, j: (j <= i) & (j != 5), "score_mod": decay}
        assert np.isfinite(check_attention(backend, q, k, v, **options)).all()


def look_up(score, b, h, i, j, table, places):
    return score + table[places[i], places[j]]


@each_phase
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.int8, np.uint64])
@pytest.mark.parametrize("layout", [before_guard_page, after_guard_page])
@sweep(dtype=[np.int32, np.int8])
def test_indices_count_from_the_end_and_are_clamped(backend, rng, queries, keys, dtype, layout):
    limits = np.iinfo(dtype)
    choices = [*range(-12, 12), limits.min, limits.max, (1 << 32) + 1, -(1 << 32)]
    choices = np.array([x for x in choices if limits.min <= x <= limits.max], dtype)
    places = layout(rng.choice(choices, keys))
    operands = (layout(sample(rng, (5, 7))), places)
    inputs = qkv(rng, queries, keys)
    for offset in (None, -keys):
        check_attention(backend, *inputs, score_mod=look_up, operands=operands, query_offset=offset)


@pytest.mark.parametrize(
    ("look_up", "shape", "query_offset", "words"),
    [
        (lambda b, h, i, j, x: x[h], (2,), None, "axis 0 is indexed by h, which runs from 0 to 3"),
        (lambda b, h, i, j, x: x[b, j], (2, 9), None, "axis 0 is indexed by b"),
        (lambda b, h, i, j, x: x[b][j], (3, 8), None, "axis 1 is indexed by j"),
        (lambda b, h, i, j, x: x[j // 2] + x[j], (5,), None, "at least 9 elements"),
        (lambda b, h, i, j, x: x[i, j], (5, 9), None, "subtract query_offset, which is 4"),
        (lambda b, h, i, j, x: x[i], (9,), 5, "by i, which runs from 5 to 9"),
        (lambda b, h, i, j, x: x[i], (9,), -10, "by i, which runs from -10 to -6"),
    ],
)
@pytest.mark.parametrize("role", ["mask", "score_mod"])
def test_a_bare_position_past_the_end_is_refused(rng, role, look_up, shape, query_offset, words):
    functions = {
        "mask": lambda b, h, i, j, _, x: look_up(b, h, i, j, x) > 0,
        "score_mod": lambda s, b, h, i, j, _, x: s + sk.op(look_up)(b, h, i, j, x),
    }
    options = {role: functions[role], "operands": (1, np.ones(shape)), "query_offset": query_offset}
    with pytest.raises(ValueError, match=rf"attention: operands\[1\] has shape .*{words}"):
        attend(*qkv(rng, 5, 9, batch=3, heads=4), **options)


@pytest.mark.parametrize(
    ("shape", "query_offset"),
    [((3, 4, 9, 9), None), ((1, 1, 1, 1), 100), ((4, 5, 5, 10), 0), ((1, 4, 9, 1), -9)],
    ids=["exact", "shared", "longer", "negative"],
)
def test_bare_positions_that_fit(backend, rng, shape, query_offset):
    options = {
        "score_mod": lambda s, b, h, i, j, x: s * x[b, h, i, j],
        "query_offset": query_offset,
    }
    operands = (rng.random(shape, np.float32),)
    check_attention(backend, *qkv(rng, 5, 9, batch=3, heads=4), **options, operands=operands)


@each_phase
@pytest.mark.parametrize("dtype", [np.bool, np.uint8, np.int64, bfloat16, np.float64])
@sweep(dtype=[np.uint8, np.int64, np.float64])
def test_operands_of_any_dtype(backend, rng, queries, keys, dtype):
    def mask(b, h, i, j, table):
        return table[i, j] != 0

    def bias(score, b, h, i, j, table):
        return score + table[j, i]

    table = rng.integers(0, 3, (keys, keys)).astype(dtype)
    inputs = qkv(rng, queries, keys)
    check_attention(backend, *inputs, mask=mask, score_mod=bias, operands=(table,))


@pytest.mark.parametrize("layout", [transposed, stepped, flipped, byte_swapped, odd_address])
@sweep(layout=[stepped])
def test_operands_in_any_layout(backend, rng, layout):
    table, places = sample(rng, (5, 7)), rng.integers(0, 7, 83)
    inputs = qkv(rng, 70, 83)
    want = check_attention(backend, *inputs, score_mod=look_up, operands=(table, places))
    operands = (layout(table), layout(places))
    assert_same_bits(backend.run(attend, *inputs, score_mod=look_up, operands=operands), want)


@pytest.mark.every_library
def test_operands_of_every_kind(backend, rng):
    def bias(score, b, h, i, j, listed, number, flag, without_axes, repeated, unread):
        return sk.math.where(flag, score * number, 0) + (listed[h] + without_axes) * repeated[i, j]

    repeated = np.broadcast_to(sample(rng, 83), (83, 83))
    operands = ([0.5, -1.0], np.float32(0.75), True, np.array(0.25), repeated, np.ones((0, 3)))
    check_attention(backend, *qkv(rng, 70, 83), score_mod=bias, operands=operands)


def test_indices_may_be_chained_and_functions_frozen(backend, rng):
    inner = sk.op(lambda row, place: row[place])
    chained = sk.op(lambda s, b, h, i, j, table, places: s + inner(table[places[i]], places[j]))
    inputs, operands = qkv(rng, 70, 83), (sample(rng, (5, 7)), rng.integers(0, 7, 83))
    want = check_attention(backend, *inputs, score_mod=look_up, operands=operands)
    assert_same_bits(backend.run(attend, *inputs, score_mod=chained, operands=operands), want)


def test_changed_operands_and_closures_are_seen(backend, rng):
    inputs, lengths = qkv(rng, 70, 200), np.zeros(1, np.int32)
    for step in (2, 3):

        def mask(b, h, i, j, lengths):
            return (j < lengths[b]) & (j % step == 0)  # noqa: B023

        for lengths[0] in (200, 7):
            check_attention(backend, *inputs, mask=mask, operands=(lengths,))


@pytest.mark.parametrize(
    ("mask", "operand"),
    [
        (lambda b, h, i, j, edge: (j < edge) | (j >= 1024 - edge), 128),  # by its bounds
        (lambda b, h, i, j, kept: kept[j], abs(np.arange(1024) - 511.5) > 384),
        (lambda b, h, i, j, edge: ((j + edge) % 1024 < 256) & ((i ^ j) != 7), 128),
        (lambda b, h, i, j, edge: (j + edge + 1024 * i) % 1024 < 256, 128),  # only score by score
    ],
    ids=["bounded", "looked-up", "no-rule", "modular"],
)
@pytest.mark.parametrize("queries", [130, 1])
@sweep(queries=[1])
def test_empty_tiles_are_not_read(backend, rng, mask, operand, queries):
    q, k, v = qkv(rng, queries, 1024, np.float16, head_dim=64)
    want = check_attention(backend, q, k, v, mask=mask, operands=(operand,))
    v[:, :, 256:768] = np.nan  # a product with these, even by zeros, would show
    assert_equal(backend.run(attend, q, k, v, mask=mask, operands=(operand,)), want)


@large
def test_a_long_narrow_mask(backend, rng):
    """With equal keys, the result is the mean of the values that are kept."""
    length = 40_000
    q = np.broadcast_to(np.zeros(64, np.float16), (1, 1, length, 64))
    v = sample(rng, (1, 1, length, 64), np.float16)
    got = backend.run(attend, q, q, v, mask=lambda b, h, i, j: j == (length - 1 - i) // 2 * 2)
    assert_equal(got, v[:, :, np.arange(length)[::-1] // 2 * 2])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_axes(backend, rng, batch, queries, keys):
    options = variants.padded_batch(np.ones(batch, np.int32))
    check_attention(backend, *qkv(rng, queries, keys, batch=batch), **options, return_lse=True)
