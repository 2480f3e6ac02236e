"""Attention on sequences of uneven lengths: padded, packed and in pages."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from support.layouts import stepped, transposed
from support.numerics import assert_equal, assert_same_bits, sample
from support.sequences import (
    check_sequence_gradients,
    check_sequences,
    draw,
    packed,
    padded,
    paged,
)

import steelkit as sk
from steelkit._ir.problems import attention as problems

large, sweep, gradients = pytest.mark.large, pytest.mark.sweep, pytest.mark.gradients

# Prompts, a chunk of one, decoding steps, and sequences that lack queries, keys or both.
MIXED = [(70, 70), (1, 300), (0, 0), (3, 65), (0, 9), (2, 0), (40, 133), (1, 1), (20, 5)]
DECODING = [(1, keys) for keys in (700, 1, 0, 64, 130)]
LAYOUTS = {
    "packed": packed,
    "with gaps": functools.partial(packed, lead=3, trail=5, gap=2),
    "paged": functools.partial(paged, lead=2, trail=1),
}


def in_stripes(b, h, i, j, stripe, slopes):
    return ((i - j) // 70 % 2 == 0) & (stripe[b, j % 4] | (j <= i))


def sloped(score, b, h, i, j, stripe, slopes):
    return score + slopes[b, h] * (j - i) / 64


def functions(rng, sequences):
    count, heads = len(sequences), sequences[0][0].shape[1]
    operands = rng.random((count, 4)) < 0.5, sample(rng, (count, heads))
    return {"mask": in_stripes, "score_mod": sloped, "operands": operands}


@pytest.mark.every_library
@pytest.mark.parametrize("layout", LAYOUTS)
def test_prompts_and_decoding_in_one_call(backend, rng, layout):
    sequences = draw(rng, MIXED, heads=4, key_heads=2)
    check_sequences(backend, sequences, LAYOUTS[layout](sequences), mask="causal")


@pytest.mark.parametrize("page_size", [1, 3, 16, 200])
@sweep(page_size=[3, 200])
def test_page_sizes(backend, rng, page_size):
    sequences = draw(rng, MIXED, bfloat16)
    check_sequences(backend, sequences, paged(sequences, page_size), mask="causal")


@pytest.mark.parametrize("layout", [packed, paged, padded])
def test_decoding_splits_the_long_sequences(backend, rng, layout):
    sequences = draw(rng, DECODING, heads=6, key_heads=2, width=24)
    check_sequences(backend, sequences, layout(sequences), sinks=sample(rng, 6))


@large
@pytest.mark.parametrize("layout", [packed, paged])
@pytest.mark.parametrize("head_dim", [64, 128])
@sweep(head_dim=[64])
def test_the_shapes_of_real_models(backend, rng, layout, head_dim):
    lengths = [(300, 300), (1, 9000), (129, 700), (5, 1111), (1, 17), (512, 512), (17, 64)]
    sequences = draw(rng, lengths, bfloat16, heads=8, key_heads=2, head_dim=head_dim)
    check_sequences(backend, sequences, layout(sequences), mask="causal")


@large
@pytest.mark.parametrize(("heads", "key_heads"), [(12, 12), (33, 3)])
def test_decoding_many_heads_that_lie_side_by_side(backend, rng, heads, key_heads):
    lengths = [*DECODING, (2, 77), (13, 300), (40, 40)]
    sequences = draw(rng, lengths, heads=heads, key_heads=key_heads, head_dim=128)
    options = functions(rng, sequences) | {"window_size": 500}
    check_sequences(backend, sequences, paged(sequences, 7), **options)


@large
def test_very_many_short_sequences(backend, rng):
    lengths = rng.integers(0, 4, (1100, 2)) * rng.choice([1, 1, 1, 9], (1100, 1))
    sequences = draw(rng, lengths, bfloat16)
    check_sequences(backend, sequences, packed(sequences), mask="causal")


@pytest.mark.parametrize("layout", ["with gaps", "paged"])
def test_functions_count_within_each_sequence(backend, rng, layout):
    sequences = draw(rng, MIXED, bfloat16)
    options = functions(rng, sequences) | {"sinks": sample(rng, 2)}
    check_sequences(backend, sequences, LAYOUTS[layout](sequences), **options)


@large
def test_tiles_past_the_block_masks_last_column(backend, rng, monkeypatch):
    monkeypatch.setattr(problems, "_BLOCK_MASK_BYTES", 1)
    sequences = draw(rng, [(130, 2500), (1, 2300), (7, 7)], bfloat16, heads=3)
    check_sequences(backend, sequences, packed(sequences), **functions(rng, sequences))


@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize("window_size", [1, 30, (0, 0), (-1, 0), (66, 3), (2, -1), (10**30, 10**9)])
def test_windows(backend, rng, window_size, mask):
    sequences = draw(rng, MIXED, heads=4, key_heads=2)
    check_sequences(backend, sequences, packed(sequences), window_size=window_size, mask=mask)


@pytest.mark.parametrize("kv_dtype", [float8_e4m3fn, float8_e5m2])
@sweep(kv_dtype=[float8_e5m2])
def test_float8_pages(backend, rng, kv_dtype):
    if backend.library == "mlx":
        pytest.skip("MLX has no float8")
    sequences = draw(rng, MIXED, bfloat16, kv_dtype)
    check_sequences(backend, sequences, paged(sequences), mask="causal")


@pytest.mark.parametrize("heads", [2, pytest.param(72, marks=large)])
def test_latent_attention_whose_values_are_part_of_its_keys(backend, rng, heads):
    drawn = draw(rng, [(1, 150), (2, 67)], bfloat16, heads=heads, head_dim=576)
    sequences = [(q, k, k[..., :512]) for q, k, _ in drawn]
    layout = paged(sequences, 5)
    q, k, _ = layout.matrices
    check_sequences(
        backend, sequences, layout._replace(matrices=(q, k, k[..., :512])), mask="causal"
    )


@sweep
@pytest.mark.parametrize("relaid", [stepped, transposed])
@pytest.mark.parametrize("layout", [packed, paged])
def test_any_layout_of_any_array(backend, rng, layout, relaid):
    sequences = draw(rng, MIXED, bfloat16)
    layout = layout(sequences)
    options = {name: stepped(x) for name, x in layout.options.items()}
    layout = layout._replace(matrices=tuple(map(relaid, layout.matrices)), options=options)
    check_sequences(backend, sequences, layout, mask="causal")


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.int16, np.uint32])
@sweep(dtype=[np.int16, np.uint32])
def test_lengths_of_any_integer_dtype(backend, rng, dtype):
    sequences = draw(rng, [(3, 40), (1, 20)])
    layout = paged(sequences)
    options = {name: x.astype(dtype) for name, x in layout.options.items()}
    check_sequences(backend, sequences, layout._replace(options=options))


def test_sequences_may_share_pages(backend, rng):
    [(q, k, v)] = draw(rng, [(2, 40)])
    sequences = [(q[:, :, :1], k, v), (q[:, :, 1:], k[:, :, :20], v[:, :, :20])]
    layout = paged(sequences)
    layout.options["block_table"][1] = layout.options["block_table"][0]
    check_sequences(backend, sequences, layout)


def test_keys_are_cut_like_the_queries_by_default_and_hints_change_nothing(backend, rng):
    sequences = draw(rng, [(70, 70), (0, 0), (9, 9)], heads=4, key_heads=2)
    layout = packed(sequences)
    want = check_sequences(backend, sequences, layout, mask="causal")[0]
    for hints in [(), (None, 1, 10**9), (None, np.int32(0), None)]:
        bounds = layout.options["cu_seq_q"]
        got = backend.run(sk.varlen_attn, *layout.matrices, bounds, *hints, mask="causal")
        assert_same_bits(got, want)


@pytest.mark.parametrize("layout", [packed, paged])
@pytest.mark.parametrize("lengths", [[(0, 5)], [(2, 0), (1, 0)], [(0, 0)]])
def test_no_queries_or_no_keys_at_all(backend, rng, layout, lengths):
    sequences = draw(rng, lengths)
    check_sequences(backend, sequences, layout(sequences), sinks=sample(rng, 2))


def test_no_sequence_and_no_page(backend):
    q, bounds = np.ones((2, 1, 4), np.float32), np.array([0, 2], np.int32)
    empty = {"seqused_k": bounds[:1], "block_table": np.zeros((1, 0), np.int32)}
    for out, lse in (
        backend.run(sk.varlen_attn, q, q, q, bounds[:1], sinks=q[0, 0, :1], return_lse=True),
        backend.run(sk.varlen_attn, q, q[None][:0], q[None][:0], bounds, **empty, return_lse=True),
    ):
        assert_equal(out, np.zeros_like(q))
        assert_equal(lse, np.full((1, 2), -np.inf, np.float32))


@pytest.mark.parametrize("queries", [2, 100])
@pytest.mark.parametrize("offsets", [None, 0, np.array([5, -3, 0, 1000], np.int32)], ids=str)
def test_key_lengths_and_query_offsets(backend, rng, queries, offsets):
    sequences = draw(rng, [(queries, keys) for keys in (150, 64, 0, 7)], bfloat16)
    options = {"mask": "causal", "window_size": 90, "query_offset": offsets}
    check_sequences(backend, sequences, padded(sequences), **options)


def test_query_offsets_alone(backend, rng):
    sequences = draw(rng, [(3, 80)] * 2)
    layout = padded(sequences, spare=0)._replace(options={})
    check_sequences(backend, sequences, layout, mask="causal", query_offset=np.array([70, 2]))


@pytest.mark.parametrize("queries", [1, 100])
def test_key_lengths_under_a_mask_array(backend, rng, queries):
    sequences = draw(rng, [(queries, 140), (queries, 30)], bfloat16)
    mask = (rng.random((1, 2, queries, 143)) < 0.8) & (np.arange(143) // 64 != 1)
    check_sequences(backend, sequences, padded(sequences), mask=mask)


@gradients
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients(backend, rng, layout):
    sequences = draw(rng, MIXED, heads=4, key_heads=2)
    options = {"mask": "causal", "sinks": sample(rng, 4)}
    check_sequence_gradients(backend, rng, sequences, LAYOUTS[layout](sequences), **options)


@gradients
@large
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (8, 1)])
def test_gradients_of_halves_have_the_same_bits_every_run(backend, heads, key_heads):
    def run():
        rng = np.random.default_rng(0)
        lengths = [(300, 300), (1, 900), (129, 700), (0, 3), (1300, 1300), (17, 64)]
        sequences = draw(rng, lengths, bfloat16, heads=heads, key_heads=key_heads, head_dim=128)
        layout = packed(sequences, lead=5, trail=200)
        return check_sequence_gradients(backend, rng, sequences, layout, mask="causal")

    for first, second in zip(run().values(), run().values(), strict=True):
        assert_same_bits(first, second)


@gradients
def test_gradients_through_functions(backend, rng):
    sequences = draw(rng, MIXED, bfloat16)
    options = functions(rng, sequences)
    check_sequence_gradients(backend, rng, sequences, packed(sequences, gap=1), **options)


@gradients
@pytest.mark.parametrize("queries", [1, 70])
@sweep(queries=[1])
def test_gradients_with_key_lengths(backend, rng, queries):
    sequences = draw(rng, [(queries, keys) for keys in (150, 0, 64)], bfloat16)
    check_sequence_gradients(backend, rng, sequences, padded(sequences), mask="causal")


@gradients
def test_pages_get_no_gradients(backend, rng):
    layout = paged(draw(rng, [(1, 5)]))
    attend = functools.partial(sk.varlen_attn, **{x: y.tolist() for x, y in layout.options.items()})
    with pytest.raises(ValueError, match="pages get no gradients; detach"):
        backend.gradients(attend, layout.matrices, layout.matrices[0])
