"""The keywords that users bring from other libraries."""

import inspect
import re

import numpy as np
import pytest
import torch

import steelkit as sk

NOT_ON_ARRAYS = {"math", "op", "compile", "batch_invariant", "get_num_threads", "set_num_threads"}
ON_ARRAYS = sorted(set(sk.__all__) - NOT_ON_ARRAYS)


def call_with(name, **keywords):
    """Keywords are refused before any argument is looked at."""
    parameters = inspect.signature(getattr(sk, name)).parameters.values()
    return getattr(sk, name)(*(None for x in parameters if x.default is x.empty), **keywords)


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_every_function_names_its_own_keywords(name):
    parameters = inspect.signature(getattr(sk, name)).parameters
    with pytest.raises(TypeError, match=f"^{name}: .* colour=; its .*{[*parameters][-1]}$"):
        call_with(name, colour=1)
    with pytest.raises(TypeError, match=f"^{name}: .* stream=; leave it out"):
        call_with(name, stream=None)
    for theirs, ours in (("dim", "axis"), ("keepdim", "keepdims"), ("out_dtype", "dtype")):
        with pytest.raises(TypeError, match=f" {theirs}=") as caught:
            call_with(name, **{theirs: 0})
        assert (f"use {ours}=" in str(caught.value)) == (ours in parameters)


@pytest.mark.parametrize(
    "name, keyword, advice",
    [
        ("scaled_dot_product_attention", "is_causal", 'mask="causal".*last key.*query_offset=0'),
        ("scaled_dot_product_attention", "attn_mask", "use mask="),
        ("scaled_dot_product_attention", "bias", "use mask="),
        ("scaled_dot_product_attention", "local_window_size", "use window_size="),
        ("scaled_dot_product_attention", "enable_gqa", "leave it out"),
        ("scaled_dot_product_attention", "dropout", "use dropout_p="),
        ("scaled_dot_product_attention", "cache_seqlens", "use key_lengths="),
        ("varlen_attn", "cache_seqlens", "use seqused_k="),
        ("varlen_attn", "is_causal", 'use mask="causal"'),
        ("matmul", "bias", "epilogue="),
        ("matmul", "preferred_element_type", "use dtype="),
        ("cumsum", "include_initial", "inclusive=False"),
        ("sum", "where", "prologue="),
        ("var", "correction", "ddof="),
    ],
)
def test_a_peers_keyword_is_answered_with_ours(name, keyword, advice):
    with pytest.raises(TypeError, match=f"{keyword}=; .*{advice}"):
        call_with(name, **{keyword: True})


def test_all_wrong_keywords_are_answered_at_once():
    with pytest.raises(TypeError, match=r"dim=; use axis=.*keepdim=; use keepdims="):
        sk.sum(np.ones(3), dim=0, keepdim=True)


def test_the_compiler_takes_right_keywords_and_shows_the_advice_for_wrong_ones():
    total, x = torch.compile(sk.sum, fullgraph=True, backend="eager"), torch.ones(2, 3)
    assert total(x, axis=1).tolist() == [3, 3]
    with pytest.raises(Exception, match="use axis="):
        total(x, dim=1)


NOT_IN_MLX = [
    "reduce",
    "scan",
    "map",
    "rowwise",
    "log_softmax",
    "matmul_reduce",
    "scaled_mm",
    "linear_cross_entropy",
    "varlen_attn",
    "recurrence",
]


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_mlxs_arguments_have_their_names_and_places(name):
    mx = pytest.importorskip("mlx.core")
    if name in NOT_IN_MLX:
        assert not hasattr(mx, name)
        return
    header = (getattr(mx, name, None) or getattr(mx.fast, name)).__doc__.partition("\n")[0]
    by_position, _, by_name = (re.findall(r"(\w+): ", part) for part in header.partition("*"))
    ours = inspect.signature(getattr(sk, name)).parameters
    assert [x.name for x in ours.values() if x.kind < x.KEYWORD_ONLY] == [
        x for x in by_position if x != "stream"
    ]
    assert set(by_name) - {"stream", "correction"} <= ours.keys()


def test_affine_has_no_global_scale():
    w = np.arange(64, dtype=np.float32).reshape(1, 64) % 16
    weights = sk.quantize(w, global_scale=None)
    restored = sk.dequantize(*weights, 64, 4, "affine", None, np.float16)
    np.testing.assert_array_equal(restored, w.astype(np.float16), strict=True)
    with pytest.raises(ValueError, match=r"^quantize: .* no global_scale"):
        sk.quantize(w, global_scale=np.float32(15))
    with pytest.raises(ValueError, match=r"^dequantize: .* no global_scale"):
        sk.dequantize(*weights, global_scale=np.float32(15))
