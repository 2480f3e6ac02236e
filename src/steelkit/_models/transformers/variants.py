"""Padding, softcap and dropout, as user functions of steelkit's attention."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import steelkit as sk
from steelkit._models.transformers.masks import Pattern

_DRAWS = 1 << 32


@sk.op
def _causal_and_kept(b: Any, h: Any, i: Any, j: Any, keep: Any, *_: Any) -> Any:
    return (j <= i) & keep[b, 0, 0, j]


@sk.op
def _capped(score: Any, b: Any, h: Any, i: Any, j: Any, keep: Any, cap: Any, *_: Any) -> Any:
    return cap * sk.math.tanh(score / cap)


@sk.op
def _dropped(
    score: Any, b: Any, h: Any, i: Any, j: Any, keep: Any, cap: Any, seed: Any, threshold: Any
) -> Any:
    """Each score's draw is a hash of its position, so the backward pass finds it again."""
    draw = sk.math.cast(seed[0], np.uint32)
    for position in (b, h, i, j):
        draw = _scrambled(draw + sk.math.cast(position, np.uint32) * 0x9E3779B9)
    return sk.math.where(draw >= sk.math.cast(threshold, np.uint32), score, -math.inf)


@sk.op
def _capped_and_dropped(score: Any, *others: Any) -> Any:
    return _dropped(_capped(score, *others), *others)


def _scrambled(bits: Any) -> Any:
    """MurmurHash3's finaliser, in which each bit flips each other one half of the time."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """In order: the scale, the softcap, the bias and the pattern, the softmax, and dropout."""
    if not 0 <= dropout <= 1:
        raise ValueError(f"steelkit's attention: dropout must be from 0 to 1, got {dropout}")
    mask: Any = "causal" if pattern.causal else pattern.keep
    keep: Any = False
    if bias is not None:
        if pattern.hides_keys():
            bias = torch.where(pattern.as_bools(q.device), bias, -math.inf)
        mask = bias
    elif pattern.causal and pattern.keep is not None:
        mask, keep = _causal_and_kept, pattern.keep

    def run(v: Tensor, score_mod: Any, *seed_and_threshold: Any, **options: Any) -> Any:
        has_function = score_mod is not None or mask is _causal_and_kept
        return sk.scaled_dot_product_attention(
            q,
            k,
            v,
            scale=scale,
            mask=mask,
            window_size=pattern.window_size,
            query_offset=pattern.query_offset,
            score_mod=score_mod,
            operands=(keep, softcap or 0.0, *seed_and_threshold) if has_function else (),
            **options,
        )

    capped = None if softcap is None else _capped
    if dropout == 0:
        return run(v, capped, sinks=sinks)  # type: ignore[no-any-return]

    # Dropping weights after the softmax is attending to the keys that are left, and then scaling
    # by their share of the whole denominator. That needs no values, so its pass gets few.
    seed = torch.randint(_DRAWS, (1,), device=q.device)
    threshold = min(int(dropout * _DRAWS), _DRAWS - 1)
    dropped = _dropped if softcap is None else _capped_and_dropped
    out, lse_left = run(v, dropped, seed, threshold, return_lse=True)
    _, lse = run(v.detach()[..., :16], capped, sinks=sinks, return_lse=True)
    share = (lse_left - lse.clamp(min=torch.finfo(lse.dtype).min)).exp()  # 0 in a row with no key
    gain = 1 / (1 - dropout) if dropout < 1 else 0.0
    return (out * (gain * share)[..., None]).to(out.dtype)  # type: ignore[no-any-return]
