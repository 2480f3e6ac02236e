"""Trials of attention."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, is_torch
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._ir.dtypes import DType

_MOST_FUSED_HEAD_DIM = 256  # of cuDNN and FlashAttention


def plain_attention(module: Any, q: Any, k: Any, v: Any, causal: bool) -> Any:
    result = module.empty_like(q)
    if causal:
        hidden = ~module.tril(module.ones((q.shape[2], k.shape[2]), dtype=bool, device=q.device))
    for head in itertools.product(*map(range, q.shape[:2])):
        scores = (q[head] / math.sqrt(q.shape[3])) @ k[head].T
        if causal:
            scores = module.where(hidden, -math.inf, scores)
        weights = module.exp(scores - module.amax(scores, 1)[:, None])
        result[head] = weights @ v[head] / weights.sum(1)[:, None]
    return result


def _peers(
    arena: Arena, dtype: DType, size: int, causal: bool, fold: int = 1
) -> dict[str, Contender]:
    """With `fold` heads as the queries of one."""

    def formula(module: Any, q: Any, k: Any, v: Any) -> Any:
        if fold > 1:
            q = q.reshape(q.shape[0], -1, fold, q.shape[3])
        if not is_torch(module):
            return plain_attention(module, q, k, v, causal)
        return module.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )

    if not isinstance(arena, CudaArena):
        return arena.peers(formula, dtype)
    if not dtype.is_half or size > _MOST_FUSED_HEAD_DIM:
        return arena.vendors(formula, "PyTorch")
    from torch.nn.attention import SDPBackend, sdpa_kernel

    function = functools.partial(formula, arena.module)
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    return {name: Contender(sdpa_kernel(backend)(function)) for name, backend in backends.items()}


def prefill(arena: Arena, dtype: DType, shape: Sequence[int], causal: bool) -> Trial:
    """The shape is (batch, heads, length, head_dim)."""
    return Trial(
        label("causal" if causal else "full", dtype, *shape),
        lambda: [arena.normal(dtype, *shape) for _ in range(3)],
        functools.partial(sk.scaled_dot_product_attention, mask="causal" if causal else None),
        _peers(arena, dtype, shape[3], causal),
        in_float64(arena, functools.partial(plain_attention, causal=causal)),
        traffic=4 * math.prod(shape) * dtype.itemsize,
        flops=(2 if causal else 4) * math.prod(shape) * shape[2],
    )


def decoding(arena: Arena, dtype: DType, key_shape: Sequence[int], group: int) -> Trial:
    """One query in each of `group` heads for each key head."""
    batch, key_heads, _, head_dim = key_shape
    query_shape = (batch, key_heads * group, 1, head_dim)

    def answer(module: Any, q: Any, k: Any, v: Any) -> Any:
        folded = q.reshape(batch, key_heads, group, head_dim)
        return plain_attention(module, folded, k, v, causal=False).reshape(query_shape)

    # A CPU's peers read each key once only if the heads are folded. A GPU's see to that themselves.
    return Trial(
        label(f"decoding, groups of {group},", dtype, *key_shape),
        lambda: [arena.normal(dtype, *shape) for shape in (query_shape, key_shape, key_shape)],
        sk.scaled_dot_product_attention,
        _peers(arena, dtype, head_dim, False, fold=1 if isinstance(arena, CudaArena) else group),
        in_float64(arena, answer),
        traffic=2 * math.prod(key_shape) * dtype.itemsize,
    )
