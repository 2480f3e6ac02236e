"""Padding, softcap and dropout, as user functions of steelkit's attention."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import steelkit as sk
from steelkit._models.transformers.masks import Pattern

_DRAWS = 1 << 32


class Variant(NamedTuple):
    """In order: the scale, the softcap, the bias and the pattern, the softmax, and dropout."""

    pattern: Pattern
    bias: Tensor | None
    sinks: Tensor | None
    scale: float | None
    softcap: float | None
    dropout: float = 0.0
    seed: Tensor | None = None

    def threshold(self) -> int:
        """A weight is dropped if its draw is below this."""
        return min(int(self.dropout * _DRAWS), _DRAWS - 1)

    def gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


def with_dropout(variant: Variant, dropout: float, device: torch.device) -> Variant:
    if not 0 <= dropout <= 1:
        raise ValueError(f"steelkit's attention: dropout must be from 0 to 1, got {dropout}")
    if dropout == 0:
        return variant

    def draw() -> Tensor:
        blank = torch.empty(1, dtype=torch.int64, device=device)
        return torch.ops.aten.random.to(blank, _DRAWS)  # type: ignore[no-any-return]

    # To save memory, the compiler may draw again in the backward pass. It restores the generator
    # first only for a draw in a checkpoint, and not for `randint`, which Inductor replaces.
    seed = checkpoint(draw, use_reentrant=False) if torch.compiler.is_compiling() else draw()
    bias = variant.bias
    if bias is not None and variant.sinks is None:
        # `attend` subtracts two lses, which a row of -1e9 would round to the same number.
        bias = bias - bias.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return variant._replace(bias=bias, dropout=dropout, seed=seed)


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
    is_left = _draw(seed[0], b, h, i, j) >= sk.math.cast(threshold, np.uint32)
    return sk.math.where(is_left, score, -math.inf)


@sk.op
def _capped_and_dropped(score: Any, *others: Any) -> Any:
    return _dropped(_capped(score, *others), *others)


def _draw(seed: Any, *positions: Any) -> Any:
    """Each score's draw is a hash of its position, so the backward pass finds it again."""
    draw = sk.math.cast(seed, np.uint32)
    for position in positions:
        draw = _scrambled(draw + sk.math.cast(position, np.uint32) * 0x9E3779B9)
    return draw


def _scrambled(bits: Any) -> Any:
    """MurmurHash3's finaliser, in which each bit flips each other one half of the time."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def attend(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    pattern, bias, sinks, scale, softcap, _, seed = variant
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
    if seed is None:
        return run(v, capped, sinks=sinks)  # type: ignore[no-any-return]

    # Dropping weights after the softmax is attending to the keys that are left, and then scaling
    # by their share of the whole denominator. That needs no values, so its pass gets few.
    dropped = _dropped if softcap is None else _capped_and_dropped
    out, lse_left = run(v, dropped, seed, variant.threshold(), return_lse=True)
    _, lse = run(v.detach()[..., :16], capped, sinks=sinks, return_lse=True)
    share = (lse_left - lse.clamp(min=torch.finfo(lse.dtype).min)).exp()  # 0 in a row with no key
    return (out * (variant.gain() * share)[..., None]).to(out.dtype)  # type: ignore[no-any-return]


def reference(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    """`attend` in PyTorch's operations, with the same draws, in at least float32."""
    pattern, bias, sinks, scale, softcap, _, seed = variant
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
        b, h, i, j = np.indices(tuple(weights.shape), sparse=True)
        draws = _draw(np.array([int(seed)]), b, h, i + pattern.query_offset, j)
        is_left = torch.as_tensor(draws >= variant.threshold(), device=q.device)
        weights = weights * is_left * variant.gain()
    return weights @ v
