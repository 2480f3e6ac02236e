"""Dropout inside attention."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.attention_gradients import check_gradients
from support.numerics import assert_equal, assert_same_bits, sample
from support.references import check_attention, qkv
from support.refusals import assert_refused, ones
from support.sequences import check_sequence_gradients, check_sequences, draw, packed, paged

import steelkit as sk

attend, sweep = sk.scaled_dot_product_attention, pytest.mark.sweep


@pytest.mark.every_library
@pytest.mark.parametrize(("queries", "keys"), [(130, 150), (1, 300)], ids=["prefill", "decode"])
def test_weights_are_dropped_and_the_lse_is_left_alone(backend, rng, queries, keys):
    inputs = qkv(rng, queries, keys, bfloat16, batch=2)
    options = {"mask": "causal", "sinks": sample(rng, 2), "return_lse": True}
    _, lse = check_attention(backend, *inputs, **options, dropout_p=0.3, seed=2**64 - 5)
    assert_same_bits(lse, backend.run(attend, *inputs, **options)[1])


@pytest.mark.parametrize(
    "seed", [-1, np.int64(7), np.array([9], np.int32), np.array(2**31, np.uint32), [[3]]], ids=repr
)
def test_a_seed_is_an_integer_or_an_array_of_one(backend, rng, seed):
    check_attention(backend, *qkv(rng, 3, 40), dropout_p=0.5, seed=seed)


def test_all_may_be_dropped(backend, rng):
    q, k, v = qkv(rng, 3, 40)
    assert_equal(backend.run(attend, q, k, v, dropout_p=1, seed=1), np.zeros_like(q))


@pytest.mark.parametrize("layout", [packed, paged])
@sweep(layout=[packed])
def test_in_uneven_sequences(backend, rng, layout):
    sequences = draw(rng, [(70, 70), (1, 300), (3, 65)], bfloat16)
    check_sequences(backend, sequences, layout(sequences), dropout_p=0.2, seed=11)


@pytest.mark.gradients
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_the_backward_pass_drops_the_same_weights(backend, rng, dtype):
    inputs = qkv(rng, 130, 150, dtype, batch=2, head_dim=64)
    options = {"mask": "causal", "dropout_p": 0.25, "seed": np.array([12345], np.int32)}
    check_gradients(backend, rng, *inputs, through="both", **options)


@pytest.mark.gradients
def test_gradients_through_functions_in_packed_sequences(backend, rng):
    sequences = draw(rng, [(70, 70), (1, 90), (66, 130)], bfloat16)
    options = {
        "score_mod": lambda score, b, h, i, j, gain: score * gain[h],
        "operands": (np.array([0.5, 0.25], np.float32),),
    }
    layout = packed(sequences)
    check_sequence_gradients(backend, rng, sequences, layout, **options, dropout_p=0.4, seed=3)


def spared(seed, dropout_p, side=256):
    q, v = np.zeros((2, 2, side, 1), np.float32), np.eye(side, dtype=np.float32)[None]
    return attend(q, q[0, :1], v, dropout_p=dropout_p, seed=seed) != 0


@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5])
def test_the_draws_look_independent(dropout_p):
    """Each statistic is a mean of n independent terms of variance 1, scaled by sqrt(n)."""
    kept = np.stack([spared(seed, dropout_p) for seed in (0, 1, 1 << 32)])
    x = (kept - (1 - dropout_p)) / np.sqrt(dropout_p * (1 - dropout_p))
    neighbours = [x.swapaxes(0, axis)[1:] * x.swapaxes(0, axis)[:-1] for axis in range(x.ndim)]
    squares = neighbours[-1][..., 1:, :] * neighbours[-1][..., :-1, :]
    for terms in (x, *neighbours, *([squares] if dropout_p > 0.01 else [])):
        assert abs(terms.mean()) * np.sqrt(terms.size) < 4.5
    for matrix in (x[0, 0, 0], x[0, 0, 0].T):  # between all pairs of queries, and of keys
        pairs = (matrix @ matrix.T)[np.triu_indices(len(matrix), 1)] / np.sqrt(len(matrix))
        assert pairs.var() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("compiles", [False, True])
def test_pytorchs_generator_gives_the_seed(compiles):
    def run(q):
        return attend(q, q, q, dropout_p=0.5), sk.varlen_attn(q, q, q, [0, 2], dropout_p=0.5)

    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiles else run
    q, results = torch.randn(2, 9, 4), []
    for seed in (1, None, 1):
        seed and torch.manual_seed(seed)
        results.append(run(q))
    for first, second, again in zip(*results, strict=True):
        assert torch.equal(first, again)
        assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"dropout_p": 0.1}, ["needs seed="]),
        ({"dropout_p": 1.5, "seed": 0}, ["from 0 to 1", "1.5"]),
        ({"dropout_p": np.nan, "seed": 0}, ["from 0 to 1"]),
        ({"dropout_p": "half", "seed": 0}, ["dropout_p must be a real number"]),
        ({"dropout_p": 0.1, "seed": 1.5}, ["seed must be an integer"]),
        ({"dropout_p": 0.1, "seed": 2**64}, ["64 bits"]),
        ({"dropout_p": 0.1, "seed": [1, 2]}, ["shape (2,)"]),
        ({"dropout_p": 0.1, "seed": ones(1)}, ["dtype float32"]),
    ],
)
def test_refusals(options, phrases):
    assert_refused(ValueError, phrases, attend, *[ones(1, 2, 4)] * 3, **options)
