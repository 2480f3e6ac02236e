"""The attention and mask functions that transformers is given, called as its models call them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import swept
from support.models import assert_agree
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import steelkit.torch  # noqa: F401  (which registers them)
from steelkit._models.transformers.masks import LazyMask

attend, make_mask = AttentionInterface()["steelkit"], AttentionMaskInterface()["steelkit"]
DEPTH = 16


def heads(queries, keys, batch=2):
    torch.manual_seed(0)
    return torch.randn(batch, 4, queries, DEPTH), *torch.randn(2, batch, 4, keys, DEPTH)


def layer(**attributes):
    module = torch.nn.Module()
    vars(module).update(attributes)
    return module


def weights(q, k, keep, softcap=None, sinks=None):
    scores = q @ k.mT / math.sqrt(DEPTH)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    # A sink of no weight stands in for none, and gives zeros in a row that has no key.
    sinks = torch.full((4,), -1e30) if sinks is None else sinks
    sinks = sinks.view(4, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores.masked_fill(~keep, -math.inf), sinks], -1).softmax(-1)[..., :-1]


def reference(q, k, v, keep):
    return (weights(q, k, keep) @ v).transpose(1, 2)


@pytest.mark.parametrize(
    ("queries", "attributes", "options", "is_causal"),
    [
        (20, {"is_causal": True}, {}, True),  # a prompt in a longer static cache
        (1, {"is_causal": True}, {}, False),
        (20, {"is_causal": False}, {}, False),
        (20, {"is_causal": True}, {"is_causal": False}, False),
        (20, {}, {"is_causal": True}, True),
        (20, {}, {}, False),
    ],
)
def test_no_mask_is_causal_only_for_several_queries_of_a_causal_layer(
    queries, attributes, options, is_causal
):
    q, k, v = heads(queries, 25)
    keep = torch.ones(queries, 25, dtype=torch.bool)
    out, no_weights = attend(layer(**attributes), q, k, v, None, **options)
    assert no_weights is None
    assert out.is_contiguous()
    assert_agree(out, reference(q, k, v, keep.tril() if is_causal else keep))


def test_one_set_of_queries_serves_a_batch():
    q, k, v = heads(20, 25)
    assert_agree(attend(layer(), q[:1], k, v, None)[0], reference(q[:1], k, v, torch.tensor(True)))


@pytest.mark.parametrize(
    "options", [{"block_indices": torch.ones(2)}, {"sinks": torch.ones(4)}, {"novelty": 0.5}]
)
def test_what_is_not_understood_is_refused(options):
    with pytest.raises(ValueError, match=f"cannot honour `{next(iter(options))}`, which Module"):
        attend(layer(), *heads(2, 2), None, **options)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.booleans())
def test_packed_documents_count_through_the_batch_and_may_be_empty(ends, is_causal):
    q, k, v = heads(20, 20)
    document = sum(torch.arange(40) >= end for end in ends).view(2, 1, 20)
    keep = document[..., None] == document[..., None, :]
    bounds = torch.tensor([0, *sorted(ends)], dtype=torch.int32)
    out, _ = attend(layer(is_causal=is_causal), q, k, v, None, cu_seq_lens_q=bounds)
    assert_agree(out, reference(q, k, v, keep.tril() if is_causal else keep))


@pytest.mark.parametrize("bounds", [[0, 41], [1, 40], [0, 30, 20], [0], [[0, 40]], [0.0, 40.0]])
def test_bad_bounds_of_documents_are_refused(bounds):
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must"):
        attend(layer(), *heads(20, 20), None, cu_seq_lens_q=torch.tensor(bounds))


def test_documents_that_follow_a_cache_are_refused():
    mask = make_mask(batch_size=2, q_length=20, kv_length=25, q_offset=5)
    with pytest.raises(ValueError, match="follow a cache"):
        attend(layer(), *heads(20, 25), mask, cu_seq_lens_q=torch.tensor([0, 20, 40]))


@pytest.mark.sweep
def test_bad_bounds_of_documents_give_nan_when_compiled():
    q, k, v = heads(20, 20)
    run = torch.compile(attend, fullgraph=True, backend="eager")
    got, _ = run(layer(), q, k, v, None, cu_seq_lens_q=torch.tensor([0, 20, 40]))
    assert_agree(got, reference(q, k, v, torch.tensor(True)))
    assert run(layer(), q, k, v, None, cu_seq_lens_q=torch.tensor([0, 20, 41]))[0].isnan().all()


def test_a_mask_of_integers_is_refused():
    with pytest.raises(ValueError, match=r"bools, or floats to add, got torch\.int64"):
        attend(layer(), *heads(2, 2), torch.ones(1, 1, 2, 2, dtype=torch.int64))


def test_a_dropout_that_is_no_probability_is_refused():
    with pytest.raises(ValueError, match=r"dropout must be from 0 to 1, got 1\.5"):
        attend(layer(), *heads(2, 2), None, dropout=1.5)


FUNCTIONS = {
    "causal": (masking_utils.causal_mask_function, None, True),
    "full": (masking_utils.bidirectional_mask_function, None, True),
    "window": (masking_utils.sliding_window_causal_mask_function(3), 3, True),
    "two-sided window": (masking_utils.sliding_window_bidirectional_mask_function(3), 3, True),
    "another window": (masking_utils.sliding_window_causal_mask_function(2), 3, False),
    "chunks": (masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 1])), 3, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_mask_equals_that_of_eager_and_a_band_takes_no_array(name):
    function, size, is_band = FUNCTIONS[name]
    cases = itertools.product((1, 2, 5), (0, 1, 6), (0, 1), (0, 4), (None, 0, 1))
    for queries, past, evicted, spare, padding in cases:
        seen = evicted + past + queries
        kept = None if padding is None else torch.arange(seen) >= torch.tensor([[padding], [0]])
        request = {"batch_size": 2, "q_length": queries, "kv_length": past + queries + spare}
        request |= {"q_offset": evicted + past, "kv_offset": evicted, "attention_mask": kept}
        request |= {"mask_function": function, "local_size": size, "dtype": torch.bfloat16}
        mask, want = make_mask(**request), masking_utils.eager_mask(**request)

        assert (mask.shape, mask.dtype, mask.device) == (want.shape, want.dtype, want.device)
        assert mask.array is None
        assert not is_band or mask.pattern.keep is None or mask.pattern.keep.shape[2] == 1
        assert torch.equal(mask, want), request


def test_a_mask_is_not_moved_by_a_static_cache_that_advances_its_offset():
    offset = torch.tensor(0)
    mask = make_mask(batch_size=1, q_length=2, kv_length=4, q_offset=offset)
    offset += 2
    assert (mask == 0).flatten().tolist() == [1, 0, 0, 0, 1, 1, 0, 0]


def test_what_a_model_does_to_its_mask_counts():
    q, k, v = heads(20, 25)
    mask = make_mask(batch_size=2, q_length=20, kv_length=25, q_offset=5)
    keep = torch.ones(20, 25, dtype=torch.bool).tril(5)
    assert_agree(attend(layer(), q, k, v, mask)[0], reference(q, k, v, keep))
    assert isinstance(mask, LazyMask)
    assert mask.array is None

    last = q[:, :, -10:]
    assert_agree(
        attend(layer(), last, k, v, mask[:, :, -10:])[0], reference(last, k, v, keep[-10:])
    )
    mask[..., :8] = torch.finfo(torch.float32).min
    keep[:, :8] = False  # which leaves three rows no key
    assert_agree(attend(layer(), q, k, v, mask)[0], reference(q, k, v, keep))


def dropped_weights(q, k, mask, dropout, **options):
    """Values that are rows of the identity read the weights out, DEPTH keys at a time."""
    parts = []
    for columns in torch.eye(k.shape[2]).split(DEPTH, 1):
        torch.manual_seed(1)
        v = columns.expand(k.shape).contiguous()
        parts.append(attend(layer(), q, k, v, mask, dropout=dropout, **options)[0])
    return torch.cat(parts, -1).transpose(1, 2)


@pytest.mark.parametrize("has_extras", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_dropout_is_that_of_pytorch_for_the_same_draws_and_so_are_its_gradients(has_extras):
    q, k, v, sinks = inputs = [x.requires_grad_() for x in (*heads(32, 32), torch.randn(4))]
    extras = {"softcap": 2.0, "s_aux": sinks} if has_extras else {}
    padding = torch.arange(32) >= torch.tensor([[6 * has_extras], [0]])
    mask = make_mask(batch_size=2, q_length=32, kv_length=32, attention_mask=padding)
    keep = torch.ones(32, 32, dtype=torch.bool).tril() & padding[:, None, None]
    with torch.no_grad():
        is_left = dropped_weights(q, k, mask, 0.25, **extras) > 0
    assert (keep.any(-1) & ~is_left.any(-1)).any()  # some row loses all its keys

    torch.manual_seed(1)
    got = attend(layer(), q, k, v, mask, dropout=0.25, **extras)[0]
    want = (weights(q, k, keep, *extras.values()) * is_left / 0.75 @ v).transpose(1, 2)
    assert_agree(got, want)
    slope, wanted = torch.randn_like(want), inputs[: 3 + has_extras]
    for pair in zip(*(torch.autograd.grad(x, wanted, slope) for x in (got, want)), strict=True):
        assert_agree(*pair)


def test_dropout_keeps_its_weights_under_a_mask_of_huge_numbers():
    q, k, _ = heads(32, 32)
    got = dropped_weights(0 * q, k, torch.full((1, 1, 32, 32), -1e9), 0.25)
    assert_agree(got, (got > 0) / 32 / 0.75)
    assert 0.7 < (got > 0).float().mean() < 0.8


def test_dropout_draws_at_its_rate_and_independently_along_each_axis():
    q, k, _ = heads(256, 256, batch=4)
    draws = (dropped_weights(0 * q, k, None, 0.1) == 0).double() - 0.1
    deviation = math.sqrt(0.1 * 0.9)
    assert abs(draws.mean()) < 4 * deviation / math.sqrt(draws.numel())
    neighbours = [draws.roll(1, axis) for axis in range(4)] + [draws.roll((1, 1), (2, 3))]
    for other in neighbours:
        assert abs((draws * other).mean()) < 4 * deviation**2 / math.sqrt(draws.numel())
    assert not dropped_weights(q[:, :, :20], k[:, :, :16], None, 1.0).any()


@pytest.mark.parametrize("compiler", ["aot_eager_decomp_partition", swept("inductor")])
@pytest.mark.parametrize("budget", [0.5, *map(swept, [0.0, 0.1, 1.0])])
@pytest.mark.parametrize("is_checkpointed", [False, swept(True)])
def test_a_compiled_backward_pass_drops_the_same_weights(compiler, budget, is_checkpointed):
    """The result is linear in v, so <out, slope> equals <v, dv> only for the same draws."""
    q, k, v = (x.requires_grad_() for x in heads(32, 32))
    module = layer(is_causal=True)

    def twice(q, k, v):
        for _ in range(2):
            v = attend(module, q.sin(), k.cos(), v, None, dropout=0.25)[0].transpose(1, 2)
        return v

    def function(*inputs):
        return (
            checkpoint(twice, *inputs, use_reentrant=False) if is_checkpointed else twice(*inputs)
        )

    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(function, fullgraph=True, backend=compiler)
        out, other = compiled(q, k, v), compiled(q, k, v)
        slope = torch.randn_like(out)
        dv = torch.autograd.grad(out, (q, k, v), slope)[2]
    assert not torch.allclose(out, other)
    assert_agree((v * dv).sum((2, 3)), (out * slope).sum((2, 3)))


@pytest.mark.sweep
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_calls_on_the_same_heads_each_draw_anew(compiler):
    q, k, v = (x.requires_grad_() for x in heads(32, 32))
    module = layer(is_causal=True)

    @torch.compile(fullgraph=True, backend=compiler)
    def twice(q, k, v):
        return [attend(module, q, k, v, None, dropout=0.25)[0] for _ in range(2)]

    assert not torch.allclose(*twice(q, k, v))
    with torch.no_grad():
        assert not torch.allclose(*twice(q, k, v))
