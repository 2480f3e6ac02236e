"""Attention, sharded along each of its axes."""

import functools
import math

import pytest
import torch
from support.sharding import N, assert_matches, check, normal, on_a_line, place

import steelkit as sk

attention = sk.scaled_dot_product_attention


def attention_formula(q, k, v, sinks, modify):
    """`modify(scores, b, h, i, j)` gives new scores, which are -inf where masked."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    b, h, i, j = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = modify(scores, b, h, i + k.shape[2] - q.shape[2], j)
    logits = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return logits.softmax(-1)[..., :-1] @ v, logits.logsumexp(-1)


def variant(q, k, v, sinks, slopes, document):
    return attention(
        q,
        k,
        v,
        score_mod=lambda s, b, h, i, j, slopes, _: s + slopes[h] * (j - i) + (b + h + i) * j % 5,
        mask=lambda b, h, i, j, _, document: document[b, i] == document[b, j],
        window_size=40,
        sinks=sinks,
        operands=(slopes, document),
        return_lse=True,
    )


def variant_formula(q, k, v, sinks, slopes, document):
    def modify(s, b, h, i, j):
        keeps = (document[b, i] == document[b, j]) & (abs(i - j) < 40)
        return (s + slopes[h] * (j - i) + (b + h + i) * j % 5).where(keeps, -math.inf)

    return attention_formula(q, k, v, sinks, modify)


def variant_arrays(key_heads):
    q, k, v = normal(2, 12, N, 16), *normal(2, 2, key_heads, N + 30, 16)
    return q, k, v, normal(12), normal(12) / 16, (normal(2, N + 30) > 1.5).cumsum(1)


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients", "sends_back"),
    [
        on_a_line("0 0 0 R R 0", "0", "", "0 0 0 P P", ""),
        ("1 1 1 0 0 R", "1", "", "1 1 1 0 0", ""),
        on_a_line("2 R R R R R", "2", "", "2 P P P P", ""),
        ("R 2 2 R R R", "R", "all_gather all_reduce", "P 2 2 P P", "all_gather"),
    ],
)
def test_attention_sees_global_positions(mesh, given, result, sends, gradients, sends_back):
    arrays = variant_arrays(key_heads=12)
    check(mesh, variant, variant_formula, arrays, given, result, sends, gradients, sends_back)


def test_attention_on_both_dimensions_of_a_mesh(grid):
    arrays = variant_arrays(key_heads=12)
    check(grid, variant, variant_formula, arrays, "2R R2 R2 R R R", "2R")


def causal(q, k, v, sinks):
    return attention(q, k, v, mask="causal", sinks=sinks, return_lse=True)


def causal_formula(*arrays):
    return attention_formula(*arrays, lambda s, b, h, i, j: s.where(j <= i, -math.inf))


@pytest.mark.parametrize(
    ("key_heads", "queries", "keys", "given", "result", "sends"),
    [
        (3, N, N, "1 R R R", "1", ""),  # on 2 and on 4 ranks, groups of heads are cut
        (4, N, N, "1 1 1 R", "1", None),  # and on 3
        (1, N, N, "1 1 1 R", "1", "all_gather all_gather"),
        (3, N, N, "2 2 2 R", "2", "all_gather all_gather"),  # the keys are the smaller
        (3, N, 2000, "2 2 2 R", "2", "all_gather all_gather reduce_scatter"),
        (3, N, 1, "R 2 2 R", "R", "all_gather all_reduce"),
        (3, N, 0, "R 2 2 R", "R", None),
        (3, N, N, "3 3 3 R", "R", None),
    ],
)
def test_causal_attention(line, key_heads, queries, keys, given, result, sends):
    arrays = normal(1, 12, queries, 16), *normal(2, 1, key_heads, keys, 16), normal(12)
    check(line, causal, causal_formula, arrays, given, result, sends)


def test_keys_that_are_all_masked(line):
    """Row 0 sees no key, and row 1 only the last."""
    q, k, v = normal(3, 1, 2, N, 16)
    mask = normal(N, N)
    mask[0], mask[1, :-1] = -math.inf, -math.inf

    def ours(q, k, v, mask):
        return attention(q, k, v, mask=mask)

    def formula(q, k, v, mask):
        sees = (torch.arange(N) > 0)[:, None]
        return ((q @ k.mT / 4 + mask.where(sees, 0)).softmax(-1) @ v) * sees

    check(line, ours, formula, (q, k, v, mask), "R 2 2 1", "R", "all_gather all_reduce", "P 2 2 1")
    placed = (place(line, x, words) for x, words in zip((q, k, v), "R22", strict=True))
    _, lse = attention(*placed, mask=place(line, mask, "1"), return_lse=True)
    assert_matches(lse, (q @ k.mT / 4 + mask).logsumexp(-1))


@pytest.mark.parametrize("shift", [-1e18, torch.finfo(torch.float64).min])
def test_sharded_keys_under_a_large_bias(line, shift):
    """The pieces differ in length, and the bias rounds that out of the lse of each."""
    k, v = normal(2, 1, 2, N, 16)
    arrays = torch.zeros(1, 2, N, 16, dtype=torch.float64), k, v, normal(N, N) * 0, normal(2) * 0

    def ours(q, k, v, mask, sinks):
        return attention(q, k, v, mask=mask + shift, sinks=sinks + shift)

    def formula(q, k, v, mask, sinks):
        return attention_formula(q, k, v, sinks, lambda s, *_: s + mask)[0]

    check(line, ours, formula, arrays, "R 2 2 1 R", "R")


def test_sharded_keys_under_an_infinite_sink(line):
    q, k, v = normal(3, 1, 2, N, 16)
    arrays = zip(
        (q, k, v, torch.tensor([math.inf, 1e300], dtype=torch.float64)), "R22R", strict=True
    )
    placed = [place(line, x, words).requires_grad_() for x, words in arrays]
    out, lse = causal(*placed)
    assert_matches(out, torch.zeros_like(q))
    assert_matches(lse, placed[3].full_tensor()[None, :, None].expand(1, 2, N))
    *others, d_sinks = torch.autograd.grad(out.sum() + lse.sum(), placed)
    assert_matches(d_sinks, torch.full((2,), N, dtype=torch.float64))
    for gradient in others:
        assert_matches(gradient, torch.zeros_like(q))


def test_garbage_in_a_sharded_cache_and_in_a_row_with_no_key(line):
    q, k, v, d_out = normal(4, 1, 2, N, 16)
    sinks, is_idle, is_unused = normal(2), torch.arange(N)[:, None] == 3, torch.arange(N) >= 30
    kept = ~is_idle & ~is_unused
    leaves = [x.clone().requires_grad_() for x in (q, k, v, sinks)]
    want, _ = attention_formula(*leaves, lambda s, *_: s.where(kept, -math.inf))

    q[:, :, 3] = k[:, :, 30:] = v[:, :, 30:] = math.nan
    arrays = zip((q, k, v, sinks), "R22R", strict=True)
    placed = [place(line, x, words).requires_grad_() for x, words in arrays]
    got = attention(*placed[:3], sinks=placed[3], mask=place(line, kept, "1"))
    assert_matches(got, want)
    found = torch.autograd.grad(got, placed, place(line, d_out.masked_fill(is_idle, math.nan), "R"))
    for gradient, reference in zip(found, torch.autograd.grad(want, leaves, d_out), strict=True):
        assert_matches(gradient, reference)


@pytest.mark.parametrize("given", ["1 1 1 R", "1 1 1 0", "R 2 2 R"])
def test_an_operand_must_hold_the_global_positions(line, given):
    """Each rank's own heads would fit."""
    arrays = zip((*normal(3, 1, 12, N, 16), normal(6)), given.split(), strict=True)
    q, k, v, slopes = (place(line, x, words) for x, words in arrays)
    with pytest.raises(ValueError, match="indexed by h, which runs from 0 to 11"):
        attention(q, k, v, score_mod=lambda s, b, h, i, j, x: s * x[h], operands=(slopes,))


def assert_sharding_changes_nothing(line, function, arrays, given):
    placed = [
        place(line, x, words).requires_grad_(x.is_floating_point())
        for x, words in zip(arrays, given.split(), strict=True)
    ]
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in arrays]
    got, want = function(*placed), function(*leaves)
    assert_matches(got, want)
    found, wanted = (
        torch.autograd.grad(out.square().sum(), inputs[:3])
        for out, inputs in ((got, placed), (want, leaves))
    )
    for pair in zip(found, wanted, strict=True):
        assert_matches(*pair)


@pytest.mark.parametrize("given", ["1 1 1 R R", "0 0 0 R R"])
def test_packed_sequences_with_dropout(line, given):
    def ragged(q, k, v, bounds, seed):
        return sk.varlen_attn(q, k, v, bounds, mask="causal", dropout_p=0.3, seed=seed)

    arrays = normal(N, 12, 16), *normal(2, N, 3, 16), torch.tensor([0, 9, N]), torch.tensor([5])
    assert_sharding_changes_nothing(line, ragged, arrays, given)


@pytest.mark.parametrize("given", ["0 0 0 0", "2 2 2 R"])
def test_key_lengths_with_dropout(line, given):
    def padded(q, k, v, lengths):
        return attention(q, k, v, mask="causal", key_lengths=lengths, dropout_p=0.3, seed=5)

    arrays = *normal(3, 3, 2, N, 16), torch.tensor([N, 0, 11])
    assert_sharding_changes_nothing(line, padded, arrays, given)


@pytest.mark.parametrize("given", ["R 2 2", "2 R R"])
def test_dropout_sees_global_positions(line, given):
    dropping = functools.partial(attention, dropout_p=0.3, seed=5)
    assert_sharding_changes_nothing(line, dropping, normal(3, 1, 2, N, 16), given)


@pytest.mark.parametrize(("batch", "given"), [((), "0 0 0"), ((), "1 1 1"), ((2, 3), "1 2 3")])
def test_any_number_of_batch_axes(line, batch, given):
    causal = functools.partial(attention, mask="causal")
    assert_sharding_changes_nothing(line, causal, normal(3, *batch, 4, N, 16), given)
