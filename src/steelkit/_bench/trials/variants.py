"""Trials of attention with a mask function or a score_mod. The peers are given the same ones."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, as_tensors, compiled_torch, is_installed
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._ir.dtypes import DType

_CAP = 50.0
_REACH = 128
_REFERENCE_ROWS = 1024  # at a time


def _causal(b: Any, h: Any, i: Any, j: Any, *_: Any) -> Any:
    return j <= i


class Variant(NamedTuple):
    name: str
    mask: Callable[..., Any] = _causal  # the same for every head
    score_mod: Callable[..., Any] | None = None  # takes a module of functions first
    operands: Callable[[int, int, int], Sequence[Any]] = lambda batch, heads, length: ()
    is_causal: bool = False  # then steelkit is given mask="causal"


def _slopes(batch: int, heads: int, length: int) -> list[Any]:
    return [np.exp2(-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)]


def _alibi(module: Any, score: Any, b: Any, h: Any, i: Any, j: Any, slopes: Any) -> Any:
    return score + slopes[h] * (j - i)


def _biases(batch: int, heads: int, length: int) -> list[Any]:
    return [np.random.default_rng(0).standard_normal((heads, _REACH + 1), np.float32)]


def _relative(module: Any, score: Any, b: Any, h: Any, i: Any, j: Any, biases: Any) -> Any:
    return score + biases[h, module.clip(i - j, 0, _REACH)]


CAUSAL = Variant("causal as a function")
ALIBI = Variant("causal, ALiBi", score_mod=_alibi, operands=_slopes, is_causal=True)
RELATIVE = Variant("causal, relative bias", score_mod=_relative, operands=_biases, is_causal=True)
SOFTCAP = Variant(
    "causal, softcap",
    score_mod=lambda module, score, *_: _CAP * module.tanh(score / _CAP),
    is_causal=True,
)


def window(size: int) -> Variant:
    return Variant(f"window of {size}", lambda b, h, i, j, *_: (j <= i) & (i - j < size))


def alibi_window(size: int) -> Variant:
    return window(size)._replace(
        name=f"ALiBi, window of {size}", score_mod=_alibi, operands=_slopes
    )


def documents(mean_length: int) -> Variant:
    """Cut at random places."""

    def numbers(batch: int, heads: int, length: int) -> list[Any]:
        cuts = np.random.default_rng(0).integers(0, length, (batch, length // mean_length - 1, 1))
        return [(np.arange(length) >= cuts).sum(axis=1, dtype=np.int32)]

    def mask(b: Any, h: Any, i: Any, j: Any, document: Any) -> Any:
        return (j <= i) & (document[b, i] == document[b, j])

    return Variant(f"documents of about {mean_length}", mask, operands=numbers)


def _ours(variant: Variant) -> Callable[..., Any]:
    mask: Any = "causal" if variant.is_causal else variant.mask
    score_mod = variant.score_mod and functools.partial(variant.score_mod, sk.math)
    return lambda q, k, v, *operands: sk.scaled_dot_product_attention(
        q, k, v, mask=mask, score_mod=score_mod, operands=operands
    )


def _strips(module: Any, variant: Variant, q: Any, operands: Sequence[Any]) -> Iterator[Any]:
    """Some rows at a time: the batch, the rows, the keys that any of them sees, and the mask."""
    positions = module.arange(q.shape[2], device=q.device)
    for b, top in itertools.product(range(len(q)), range(0, q.shape[2], _REFERENCE_ROWS)):
        i = positions[top : top + _REFERENCE_ROWS]
        kept = variant.mask(b, 0, i[:, None], positions, *operands)
        yield b, i, positions[kept.any(0)], kept[:, kept.any(0)]


def answer(variant: Variant, module: Any, q: Any, k: Any, v: Any, *operands: Any) -> Any:
    result = module.empty_like(q)
    for b, i, j, kept in _strips(module, variant, q, operands):
        for h in range(q.shape[1]):
            scores = q[b, h, i] @ k[b, h, j].T / math.sqrt(q.shape[3])
            if variant.score_mod:
                scores = variant.score_mod(module, scores, b, h, i[:, None], j, *operands)
            scores = module.where(kept, scores, -math.inf)
            weights = module.exp(scores - module.amax(scores, 1)[:, None])
            result[b, h, i] = weights @ v[b, h, j] / weights.sum(1)[:, None]
    return result


def _flex_attention(variant: Variant, tensors_of: Callable[..., Sequence[Any]]) -> Contender:
    """Compiled, and with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def convert(*arrays: Any) -> list[Any]:
        q, k, v, *operands = tensors_of(*arrays)
        batch, _, length, _ = q.shape

        def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
            return variant.mask(b, h, i, j, *operands)

        return [q, k, v, create_block_mask(mask, batch, None, length, length, q.device), *operands]

    def formula(torch: Any, q: Any, k: Any, v: Any, block_mask: Any, *operands: Any) -> Any:
        def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            modify = variant.score_mod
            return modify(torch, score, b, h, i, j, *operands) if modify else score

        return flex_attention(q, k, v, score_mod, block_mask)

    return compiled_torch(formula)._replace(convert=convert)


def _dense_bias(variant: Variant) -> Contender:
    """For a score_mod that only adds. The bias is made beforehand."""
    import torch

    def convert(*arrays: Any) -> list[Any]:
        q, k, v, *operands = as_tensors(*arrays)
        positions = [*map(torch.from_numpy, np.indices((*q.shape[:3], k.shape[2]), sparse=True))]
        bias = variant.score_mod(torch, 0.0, *positions, *operands) if variant.score_mod else 0.0
        return [q, k, v, torch.where(variant.mask(*positions, *operands), bias, -math.inf)]

    return Contender(torch.nn.functional.scaled_dot_product_attention, convert)


def _without_peers(arena: Arena, dtype: DType, shape: Sequence[int], variant: Variant) -> Trial:
    def make_inputs() -> list[Any]:
        q, k, v = (arena.normal(dtype, *shape) for _ in range(3))
        operands = variant.operands(*shape[:3])
        return [q, k, v, *(arena.module.asarray(x, device=q.device) for x in operands)]

    q, _, _, *operands = make_inputs()
    kept_scores = sum(int(kept.sum()) for *_, kept in _strips(arena.module, variant, q, operands))
    return Trial(
        label(f"{variant.name},", dtype, *shape),
        make_inputs,
        _ours(variant),
        {},
        in_float64(arena, functools.partial(answer, variant)),
        traffic=4 * math.prod(shape) * dtype.itemsize,
        flops=4 * kept_scores * shape[1] * shape[3],
    )


def against_pytorch(arena: Arena, dtype: DType, shape: Sequence[int], variant: Variant) -> Trial:
    """The shape is (batch, heads, length, head_dim). Only kept scores count as work."""
    peers = {}
    if isinstance(arena, CudaArena):
        peers["FlexAttention"] = _flex_attention(variant, lambda *tensors: tensors)
    elif is_installed("torch"):
        peers["FlexAttention"] = _flex_attention(variant, as_tensors)
        if variant is not SOFTCAP:
            peers["PyTorch, dense bias"] = _dense_bias(variant)
    return _without_peers(arena, dtype, shape, variant)._replace(peers=peers)


def against_causal(arena: Arena, dtype: DType, shape: Sequence[int]) -> Trial:
    peers = {'mask="causal"': Contender(_ours(CAUSAL._replace(is_causal=True)))}
    return _without_peers(arena, dtype, shape, CAUSAL)._replace(peers=peers)


def against_tenths(arena: Arena, dtype: DType, shape: Sequence[int], variant: Variant) -> Trial:
    """Against ten calls, each on a tenth of the length."""
    attend, tenth = _ours(variant), shape[2] // 10

    def in_tenths(*arrays: Any) -> list[Any]:
        starts = range(0, 10 * tenth, tenth)
        return [attend(*(x[:, :, start : start + tenth] for x in arrays)) for start in starts]

    peers = {"ten calls on a tenth": Contender(in_tenths)}
    return _without_peers(arena, dtype, shape, variant)._replace(peers=peers)
