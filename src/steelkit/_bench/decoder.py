"""A Llama-shaped decoder with random weights, written in plain calls as a user would."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena, CpuArena
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

PAGE, ROPE_BASE, EPSILON = 16, 5e5, 1e-5
_OUTER_BITS = 8  # of the embeddings and the output layer, whenever the layers are quantized


class Architecture(NamedTuple):
    name: str
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    is_tied: bool  # whether the embeddings are also the output layer

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of a layer, under GGUF's names."""
        width, hidden, keys = self.width, self.hidden, self.key_heads * self.head_dim
        rows = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width}
        rows |= {"ffn_gate": hidden, "ffn_up": hidden}
        return {name: (n, width) for name, n in rows.items()} | {"ffn_down": (width, hidden)}


SMOLLM2 = Architecture("SmolLM2-135M", 30, 576, 1536, 9, 3, 49152, True)
LLAMA_1B = Architecture("Llama-3.2-1B", 16, 2048, 8192, 32, 8, 128256, True)
LLAMA_8B = Architecture("Llama-3-8B", 32, 4096, 14336, 32, 8, 128256, False)


class Decoder:
    """Each step appends `new` tokens to `count` sequences, at the same place after `cached` ones.

    Weights are bfloat16, or have `bits`. On a CPU those meet float32 activations that are rounded
    to 8 bits, and the cache is float16, as in llama.cpp.
    """

    def __init__(
        self, arena: Arena, sizes: Architecture, bits: int | None, count: int, cached: int, new: int
    ) -> None:
        self._arena, self.sizes, self.bits = arena, sizes, bits
        self.count, self.cached, self.new = count, cached, new
        is_wide = bits and isinstance(arena, CpuArena)
        self.dtype = DType.float32 if is_wide else DType.bfloat16
        # Together the layers add about as much as an embedding holds, so errors do not grow.
        gains = dict.fromkeys(("attn_output", "ffn_down"), (sizes.width * sizes.layers) ** -0.5)
        self.layers = [
            {x: self._matrix(shape, bits, gains.get(x, 1)) for x, shape in sizes.matrices().items()}
            | {name: self._gain() for name in ("attn_norm", "ffn_norm")}
            for _ in range(sizes.layers)
        ]
        outer = functools.partial(
            self._matrix, (sizes.vocabulary, sizes.width), bits and _OUTER_BITS
        )
        self.embeddings, self.gain = outer(), self._gain()
        self.output = self.embeddings if sizes.is_tied else outer()

        pages = ceil_div(cached + new, PAGE)
        shape = sizes.layers, count * pages, PAGE, sizes.key_heads, sizes.head_dim
        self.cache = [arena.normal(DType.float16 if is_wide else self.dtype, *shape) for _ in "kv"]
        table, positions = np.arange(count * pages).reshape(count, -1), cached + np.arange(new)
        slots = table[:, positions // PAGE] * PAGE + positions % PAGE
        tokens = np.random.default_rng(0).integers(sizes.vocabulary, size=count * new)
        bounds, lengths = new * np.arange(count + 1), np.full(count, cached + new)
        batch = tokens, np.tile(positions, count), slots.ravel(), bounds, lengths, table
        self.batch = [arena.from_numpy(x.astype(np.int32)) for x in batch]
        self._step = sk.compile(self._forward)

    def step(self) -> Any:
        """The logits after each sequence's last token."""
        return self._step(self.embeddings, *self.cache, *self.batch)

    def _forward(self, embeddings: Any, keys: Any, values: Any, *batch: Any) -> Any:
        tokens, positions, slots, bounds, lengths, table = batch
        size = self.sizes.head_dim
        if self.bits:
            x = _dequantized(*(part[tokens] for part in embeddings)).astype(self.dtype)
        else:
            x = embeddings[tokens]

        def rotated(x: Any) -> Any:
            return sk.rope(x[:, :, None], size, base=ROPE_BASE, offset=positions)[:, :, 0]

        for w, k, v in zip(self.layers, keys, values, strict=True):
            h = sk.rms_norm(x, w["attn_norm"], EPSILON)
            q, new_k, new_v = (_linear(h, w[f"attn_{y}"]).reshape(len(x), -1, size) for y in "qkv")
            k.reshape(-1, *k.shape[2:])[slots] = rotated(new_k)
            v.reshape(-1, *v.shape[2:])[slots] = new_v
            h = sk.varlen_attn(
                rotated(q), k, v, bounds, seqused_k=lengths, block_table=table, mask="causal"
            )
            x = x + _linear(h.reshape(len(x), -1), w["attn_output"])
            if w is self.layers[-1]:
                x = x[self.new - 1 :: self.new]
            h = sk.rms_norm(x, w["ffn_norm"], EPSILON)
            gate = sk.math.silu(_linear(h, w["ffn_gate"])).astype(x.dtype)
            x = x + _linear(gate * _linear(h, w["ffn_up"]), w["ffn_down"])
        return _linear(sk.rms_norm(x, self.gain, EPSILON), self.output)

    def in_float64(self) -> Any:
        """The same step, in the arena's own library."""
        xp, sizes, count, new = self._arena.module, self.sizes, self.count, self.new
        half, wide = sizes.head_dim // 2, functools.partial(self._arena.cast, dtype=DType.float64)
        places = self.cached + np.arange(new)[:, None]
        angles = (places * ROPE_BASE ** (-np.arange(half) / half))[:, None]
        cos, sin = (self._arena.from_numpy(function(angles)) for function in (np.cos, np.sin))
        is_seen = self._arena.from_numpy(np.arange(self.cached + new) <= places)

        def dense(w: Any) -> Any:
            return wide(_dequantized(*w) if isinstance(w, tuple) else w)

        def norm(x: Any, gain: Any) -> Any:
            return x / xp.sqrt((x * x).mean(-1)[..., None] + EPSILON) * wide(gain)

        def rotated(x: Any) -> Any:
            x, y = x[..., :half], x[..., half:]
            return xp.concatenate([x * cos - y * sin, x * sin + y * cos], -1)

        def with_past(cache: Any, x: Any) -> Any:
            past = wide(cache).reshape(count, -1, *x.shape[2:])[:, : self.cached]
            return xp.concatenate([past, x], 1).swapaxes(1, 2)[:, :, None]

        x = dense(self.embeddings)[self.batch[0]].reshape(count, new, -1)
        for w, keys, values in zip(self.layers, *self.cache, strict=True):
            h = norm(x, w["attn_norm"])
            q, k, v = (
                (h @ dense(w[f"attn_{y}"]).T).reshape(count, new, -1, 2 * half) for y in "qkv"
            )
            q = rotated(q).swapaxes(1, 2).reshape(count, sizes.key_heads, -1, new, 2 * half)
            scores = q @ with_past(keys, rotated(k)).mT / math.sqrt(2 * half)
            weights = xp.exp(scores) * is_seen
            h = weights @ with_past(values, v) / weights.sum(-1)[..., None]
            h = h.reshape(count, sizes.heads, new, -1).swapaxes(1, 2).reshape(x.shape)
            x = x + h @ dense(w["attn_output"]).T
            h = norm(x, w["ffn_norm"])
            gate, up = (h @ dense(w[f"ffn_{y}"]).T for y in ("gate", "up"))
            x = x + (gate / (1 + xp.exp(-gate)) * up) @ dense(w["ffn_down"]).T
        return norm(x[:, -1], self.gain) @ dense(self.output).T

    def traffic(self) -> int:
        """The bytes of the weights that a step reads, and of the cache."""
        weights = [self.output, *(w for layer in self.layers for w in layer.values())]
        arrays = [x for w in weights for x in (w if isinstance(w, tuple) else [w])]
        return sum(x.nbytes for x in (*arrays, *self.cache))

    def flops(self) -> int:
        """All but the last layer's MLP and the output layer take every token."""
        sizes, tokens = self.sizes, self.count * self.new
        every = sizes.layers * sum(map(math.prod, sizes.matrices().values()))
        last = 3 * sizes.width * sizes.hidden
        scores = sizes.layers * sizes.width * (2 * self.cached + self.new)
        per_sequence = last + sizes.vocabulary * sizes.width
        return 2 * (tokens * (every - last + scores) + self.count * per_sequence)

    def _matrix(self, shape: tuple[int, int], bits: int | None, gain: float = 1) -> Any:
        values = self._arena.normal(DType.float32, *shape) * (gain / math.sqrt(shape[1]))
        weight = self._arena.cast(values, DType.bfloat16)
        return sk.quantize(weight, bits=bits) if bits else weight

    def _gain(self) -> Any:
        values = 1 + self._arena.normal(DType.float32, self.sizes.width) / 10
        return self._arena.cast(values, DType.bfloat16)


def _bits_of(words: Any, scales: Any) -> int:
    """Groups have 64 codes, and words 32 bits."""
    return int(words.shape[-1] // scales.shape[-1] // 2)


def _linear(x: Any, w: Any) -> Any:
    if not isinstance(w, tuple):
        return x @ w.T
    words, scales, biases = w
    return sk.quantized_matmul(
        x, words, scales, biases, bits=_bits_of(words, scales), precision="int8"
    )


def _dequantized(words: Any, *factors: Any) -> Any:
    """With none of the roundings to bfloat16 that `dequantize` would make."""
    scales, biases = (sk.map(lambda x: x, each, dtype="float32") for each in factors)
    return sk.dequantize(words, scales, biases, bits=_bits_of(words, scales))
