"""Attention, sharded along each of its axes."""

import math

import pytest
import torch
from sharding import N, assert_matches, check, normal, on_a_line, place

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
