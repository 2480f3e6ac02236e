"""Uneven sequences and wide heads in each kernel that takes them. "sm90" needs a Hopper GPU."""

import attention_variants as variants
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from support.cuda_plans import on
from support.numerics import assert_equal, sample
from support.references import check_attention, qkv
from support.sequences import check_sequence_gradients, check_sequences, draw, packed, paged

import steelkit as sk

pytestmark = pytest.mark.large
attend = sk.scaled_dot_product_attention

GATHER = "sm90_gather_attention"
STEPS = [(1, 900), (3, 1), (0, 5), (1, 0), (16, 257), (1, 128), (2, 1500)]
MIXED = [(300, 300), *STEPS, (129, 700), (17, 64)]


@on("sm90", "sm90-wide", "portable")
@pytest.mark.parametrize(("head_dim", "page_size"), [(64, 16), (128, 48), (256, 256), (192, 7)])
def test_a_mixed_batch_in_pages(backend, rng, launched, head_dim, page_size):
    sequences = draw(rng, MIXED, np.float16, heads=10, key_heads=2, head_dim=head_dim)
    layout = paged(sequences, page_size, lead=3, trail=2)
    check_sequences(backend, sequences, layout, mask="causal", sinks=sample(rng, 10))
    assert "merge_pieces" in launched


@on("sm90")
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "head_dim"),
    [
        (bfloat16, float8_e4m3fn, 128),
        (np.float16, float8_e5m2, 64),
        (np.float16, float8_e4m3fn, 256),
    ],
)
def test_every_float8_is_widened_exactly(backend, rng, launched, dtype, kv_dtype, head_dim):
    sequences = draw(rng, [*STEPS, *[(1, 1)] * 4], dtype, kv_dtype, heads=4, head_dim=head_dim)
    check_sequences(backend, sequences, paged(sequences), window_size=600)
    every = np.arange(256, dtype=np.uint8).view(kv_dtype).reshape(-1, 1, head_dim)
    zeros, bounds = np.zeros_like(every), np.arange(len(every) + 1)
    got = backend.run(sk.varlen_attn, zeros.astype(dtype), zeros, every, bounds)
    assert_equal(got, every.astype(dtype))
    assert GATHER in launched


@on("sm90", "sm90-wide")
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.gradients
def test_ragged_gradients_with_dropout(backend, rng, launched, head_dim):
    sequences = draw(rng, MIXED, bfloat16, heads=4, key_heads=2, head_dim=head_dim)
    options = {"window_size": (200, 9), "dropout_p": 0.2, "seed": 5}
    check_sequence_gradients(backend, rng, sequences, packed(sequences, 3, 70, 1), **options)
    assert {"sm90_attention", "sm90_attention_gradients"} <= set(launched)


@on("sm90")
@pytest.mark.parametrize(("queries", "keys"), [(1, 1500), (300, 333)])
@pytest.mark.parametrize(("head_dim", "width"), [(512, 512), (320, 64), (64, 448)])
def test_wide_heads(backend, rng, launched, queries, keys, head_dim, width):
    inputs = qkv(rng, queries, keys, bfloat16, 2, 6, 2, head_dim, width)
    check_attention(backend, *inputs, mask="causal", sinks=sample(rng, 6), return_lse=True)
    assert GATHER in launched


@on("sm90")
@pytest.mark.parametrize("name", variants.gallery(1, 1, 8))
def test_wide_heads_in_every_variant(backend, rng, launched, name):
    inputs = qkv(rng, 131, 700, bfloat16, 2, 4, 2, 320)
    check_attention(backend, *inputs, **variants.gallery(2, 4, 700)[name], return_lse=True)
    assert GATHER in launched


@on("sm90")
def test_values_in_the_keys_memory_may_be_infinite(backend, rng, launched):
    """The adders clear such values from the block that the scorer has read as keys."""
    q, k, _ = qkv(rng, 40, 200, bfloat16, heads=2, head_dim=576)
    want = check_attention(backend, q, k, k[..., :512], mask="causal")
    k[0, 0, 190, 300] = want[0, :, 30:] = np.nan
    got = backend.run(lambda q, k: attend(q, k, k[..., :512], mask="causal"), q, k)
    assert_equal(got, want)
    assert GATHER in launched


@on("sm90")
@pytest.mark.parametrize("head_dim", [128, 512])
def test_an_infinity_reaches_just_the_rows_that_see_it(backend, rng, launched, head_dim):
    q, k, v = qkv(rng, 9, 200, bfloat16, heads=1, head_dim=head_dim)
    options = {"mask": "causal", "key_lengths": np.array([200])}
    out = backend.run(attend, q, k, v, **options)
    columns, values = np.s_[3 :: head_dim // 4], [np.nan, np.inf, -np.inf, np.inf]
    v[0, 0, 194, columns] = out[0, 0, 3:, columns] = values
    last = 3 + 3 * head_dim // 4
    v[0, 0, 197, last], out[0, 0, 6:, last] = -np.inf, np.nan
    assert_equal(backend.run(attend, q, k, v, **options), out)
    assert GATHER in launched
