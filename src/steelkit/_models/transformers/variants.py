"""Padding, softcap, biases and dropout, as arguments of steelkit's attention."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import steelkit as sk
from steelkit._frameworks.pytorch.seeds import draw_seed
from steelkit._models.transformers.masks import Pattern
from steelkit._ops.attention.dropout import dropout_factors


class Variant(NamedTuple):
    """In order: the scale, the softcap, the bias and the pattern, the softmax, and dropout."""

    pattern: Pattern
    bias: Tensor | None
    sinks: Tensor | None
    scale: float | None
    softcap: float | None
    dropout: float = 0.0
    seed: Tensor | None = None


def with_dropout(variant: Variant, dropout: float, q: Tensor, k: Tensor, v: Tensor) -> Variant:
    """The seed is drawn here, so that `reference` can drop the same weights."""
    if not 0 <= dropout <= 1:
        raise ValueError(f"steelkit's attention: dropout must be from 0 to 1, got {dropout}")
    if dropout == 0:
        return variant
    return variant._replace(dropout=dropout, seed=draw_seed(q, k, v, variant.bias, variant.sinks))


@sk.op
def _causal_and_kept(b: Any, h: Any, i: Any, j: Any, keep: Any, *_: Any) -> Any:
    return (j <= i) & keep[b, 0, 0, j]


@sk.op
def _capped(score: Any, b: Any, h: Any, i: Any, j: Any, keep: Any, cap: Any, *_: Any) -> Any:
    return cap * sk.math.tanh(score / cap)


def attend(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    pattern, bias, sinks, scale, softcap, dropout, seed = variant
    mask: Any = "causal" if pattern.causal else pattern.keep
    keep: Any = False
    if bias is not None:
        if pattern.hides_keys():
            bias = torch.where(pattern.as_bools(q.device), bias, -math.inf)
        mask = bias
    elif pattern.causal and pattern.keep is not None:
        mask, keep = _causal_and_kept, pattern.keep

    has_function = softcap is not None or mask is _causal_and_kept
    return sk.scaled_dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        mask=mask,
        window_size=pattern.window_size,
        sinks=sinks,
        query_offset=pattern.query_offset,
        score_mod=None if softcap is None else _capped,
        operands=(keep, softcap or 0.0) if has_function else (),
        dropout_p=dropout,
        seed=seed,
    )


def reference(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    """`attend` in PyTorch's operations, with the same draws, in at least float32."""
    pattern, bias, sinks, scale, softcap, dropout, seed = variant
    groups, dtype = q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(dtype).repeat_interleave(groups, 1) for x in (k, v))
    scores = q.to(dtype) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    scores = torch.where(pattern.as_bools(q.device), scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    has_key = (scores != -math.inf).any(-1, keepdim=True)
    weights = (torch.where(has_key, scores, 0).softmax(-1) * has_key)[..., : pattern.keys]
    if seed is not None:
        b, h, i, j = np.indices(tuple(weights.shape), np.int32, sparse=True)
        factors = dropout_factors(dropout, int(seed), (b, h, i + pattern.query_offset, j))
        weights = weights * torch.as_tensor(factors, dtype=dtype, device=q.device)
    return weights @ v
