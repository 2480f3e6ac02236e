"""A Decoder's step in PyTorch, with each layer under `torch.compile` and coordinate descent tuning.

It is written for PyTorch's speed: q, k and v share a matrix, as do gate and up, the angles come
from a table, and the cache is not paged. Each head's keys lie together.
"""

from typing import Any

import torch
from torch.nn import functional

from steelkit._bench.contenders import Contender
from steelkit._bench.decoder import EPSILON, ROPE_BASE, Decoder


def contenders(decoder: Decoder) -> dict[str, Contender]:
    torch.compiler.reset()
    return {"torch.compile": Contender(_Model(decoder).step)}


class _Model:
    def __init__(self, decoder: Decoder) -> None:
        sizes, self._decoder, device = decoder.sizes, decoder, decoder.gain.device
        self._layers = []
        for w, *pages in zip(decoder.layers, *decoder.cache, strict=True):
            qkv = torch.cat([w[f"attn_{x}"] for x in "qkv"])
            gate_up = torch.cat([w["ffn_gate"], w["ffn_up"]])
            cache = [x.reshape(decoder.count, -1, *x.shape[2:]).transpose(1, 2) for x in pages]
            attention = w["attn_norm"], qkv, w["attn_output"], *(x.contiguous() for x in cache)
            self._layers.append((*attention, w["ffn_norm"], gate_up, w["ffn_down"]))
        half, positions = sizes.head_dim // 2, torch.arange(cache[0].shape[2], device=device)
        angles = positions[:, None] * ROPE_BASE ** (-torch.arange(half, device=device) / half)
        self._table = torch.stack([angles.cos(), angles.sin()])
        self._positions = positions[decoder.cached :][: decoder.new].clone()
        options: Any = {"coordinate_descent_tuning": True}
        self._layer, self._head = (
            torch.compile(x, dynamic=False, options=options) for x in (_layer, _head)
        )

    @torch.no_grad()
    def step(self) -> Any:
        decoder = self._decoder
        x = decoder.embeddings[decoder.batch[0]].view(decoder.count, decoder.new, -1)
        for weights in self._layers:
            is_last = decoder.new > 1 and weights is self._layers[-1]
            x = self._layer(x, self._positions, self._table, is_last, *weights)
        return self._head(x[:, 0], decoder.gain, decoder.output)


def _layer(x: Any, positions: Any, table: Any, is_last: bool, *weights: Any) -> Any:
    """Several new tokens are a whole prompt. After the last layer only its last one matters."""
    first_gain, qkv, out, keys, values, second_gain, gate_up, down = weights
    (count, new, width), (_, key_heads, capacity, size) = x.shape, keys.shape
    heads: Any = (
        functional.linear(_norm(x, first_gain), qkv).view(count, new, -1, size).transpose(1, 2)
    )
    q, k, v = heads.split([width // size, key_heads, key_heads], 1)
    q, k = (_rotated(each, *table[:, positions]) for each in (q, k))
    keys.index_copy_(2, positions, k)
    values.index_copy_(2, positions, v)
    if new > 1:
        h = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h = h.transpose(1, 2)
    else:  # the heads of a group are the queries of one head, so its keys are read once
        is_seen = torch.arange(capacity, device=x.device) <= positions
        q = q.reshape(count, key_heads, -1, size)
        h = functional.scaled_dot_product_attention(q, keys, values, is_seen.view(1, 1, 1, -1))
    x = x + functional.linear(h.reshape(x.shape), out)
    x = x[:, -1:] if is_last else x
    gate, up = functional.linear(_norm(x, second_gain), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _head(x: Any, gain: Any, output: Any) -> Any:
    return functional.linear(_norm(x, gain), output)


def _norm(x: Any, gain: Any) -> Any:
    return functional.rms_norm(x, gain.shape, gain, EPSILON)


def _rotated(heads: Any, cos: Any, sin: Any) -> Any:
    x, y = heads.chunk(2, -1)
    return torch.cat([x * cos - y * sin, x * sin + y * cos], -1).to(heads.dtype)
