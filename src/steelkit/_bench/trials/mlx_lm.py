"""mlx-lm's own generation with `steelkit.mlx.accelerate`, beside stock. Weights are random."""

import contextlib
import functools
import importlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from steelkit._bench.arenas import Arena, wait_for_idle_threads
from steelkit._bench.decoder import EPSILON, ROPE_BASE, Architecture
from steelkit._bench.trials import Trial
from steelkit._ir.dtypes import DType

_DECODED = 16  # tokens in a stint
_BFLOAT16_ERROR, _DEVIATIONS = 0.0017, 5  # as for the compiled models


def prompt(arena: Arena, sizes: Architecture, bits: int, tokens: int) -> Trial:
    """Until the first token."""
    model = _Model(sizes, bits, tokens)
    step = functools.partial(model.generate, model.tokens, 1)
    return _trial(model, f"a prompt of {tokens}", step, 1, tokens)


def decoding(arena: Arena, sizes: Architecture, bits: int, cached: int) -> Trial:
    """For each token."""
    model = _Model(sizes, bits, cached + 1)
    cache = model.layers.make_cache()
    with _accelerated():
        model.generate(model.tokens[:cached], 1, cache)

    def steps() -> Any:
        for layer in cache:
            layer.trim(layer.offset - cached)
        return model.generate(model.tokens[cached:], _DECODED, cache)

    return _trial(model, "decoding", steps, _DECODED, 1)


def _trial(model: "_Model", what: str, run: Callable[[], Any], steps: int, tokens: int) -> Trial:
    def seconds() -> float:
        wait_for_idle_threads()
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / steps

    return Trial(
        f"mlx-lm, {model.sizes.name}, {what}, {model.bits} bits",
        list,
        _accelerated()(run),
        {},
        model.logits_in_float64,
        traffic=model.weights * (model.bits + 0.5) / 8,
        flops=2 * model.weights * tokens,
        # Stock takes many seconds, so it is timed once.
        timers=(_accelerated()(seconds), {"stock": functools.cache(seconds)}),
        tolerance=_DEVIATIONS * _BFLOAT16_ERROR * math.sqrt(10 + 2 * model.sizes.layers),
        peak=(DType.float32, 1),
    )


@contextlib.contextmanager
def _accelerated() -> Iterator[None]:
    from steelkit import _mlx

    _mlx.accelerate()
    try:
        yield
    finally:
        _mlx.restore()


class _Model:
    """A Llama with tied embeddings, in bfloat16 and quantized, as `mlx_lm.convert` makes it."""

    def __init__(self, sizes: Architecture, bits: int, tokens: int) -> None:
        self._mx = mx = importlib.import_module("mlx.core")
        self._generate_step = importlib.import_module("mlx_lm.generate").generate_step
        llama = importlib.import_module("mlx_lm.models.llama")
        self.sizes, self.bits = sizes, bits
        of_layer = sum(map(math.prod, sizes.matrices().values()))
        self.weights = sizes.layers * of_layer + sizes.vocabulary * sizes.width
        config = llama.ModelArgs(
            model_type="llama",
            hidden_size=sizes.width,
            num_hidden_layers=sizes.layers,
            intermediate_size=sizes.hidden,
            num_attention_heads=sizes.heads,
            num_key_value_heads=sizes.key_heads,
            rms_norm_eps=EPSILON,
            rope_theta=ROPE_BASE,
            vocab_size=sizes.vocabulary,
        )
        self.layers, rng = llama.Model(config), np.random.default_rng(0)
        self.layers.set_dtype(mx.bfloat16)
        importlib.import_module("mlx.nn").quantize(self.layers, bits=bits)
        for name, layer in self.layers.named_modules():
            if "scales" in layer:
                # An embedding is larger than what the layers add to it, so errors do not grow.
                deviation = 1 if "embed" in name else 0.5 / math.sqrt(sizes.width)
                step = deviation * math.sqrt(12) / 2**bits
                layer.weight = mx.array(rng.integers(2**32, size=layer.weight.shape, dtype="u4"))
                layer.scales = mx.full(layer.scales.shape, step, mx.bfloat16)
                layer.biases = layer.scales * (1 - 2**bits) / 2
        self.tokens = mx.array(rng.integers(sizes.vocabulary, size=tokens))
        mx.eval(self.layers.parameters())

    def generate(self, tokens: Any, steps: int, cache: Any = None) -> np.ndarray:
        """Returns the logits of the first step."""
        mx, seen = self._mx, []

        def note(_: Any, logits: Any) -> Any:
            seen.append(logits)
            return logits

        options = {"prompt_cache": cache, "logits_processors": [note]}
        # It always runs one step ahead of the tokens that it has given.
        stream = mx.default_stream(mx.cpu)
        list(self._generate_step(tokens, self.layers, stream, max_tokens=steps - 1, **options))
        mx.synchronize(stream)
        return np.array(seen[0][0].astype(mx.float32))

    def logits_in_float64(self) -> np.ndarray:
        """Of the last token. The norms' gains are ones."""
        sizes, model = self.sizes, self.layers.model
        count, half = self.tokens.size, sizes.head_dim // 2
        turns = np.exp(1j * np.arange(count)[:, None] * ROPE_BASE ** (-np.arange(half) / half))

        def normed(x: np.ndarray) -> Any:
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)

        def heads(x: np.ndarray, layer: Any) -> Any:
            y = (x @ self._matrix(layer).T).reshape(count, -1, 2 * half).swapaxes(0, 1)
            return y.repeat(sizes.heads // len(y), 0)

        def rotated(x: np.ndarray) -> Any:
            y = (x[..., :half] + 1j * x[..., half:]) * turns
            return np.concatenate([y.real, y.imag], -1)

        embeddings = self._matrix(model.embed_tokens)
        x = embeddings[np.array(self.tokens)]
        for layer in model.layers:
            attention, mlp, y = layer.self_attn, layer.mlp, normed(x)
            q, k, v = (heads(y, attention[f"{name}_proj"]) for name in "qkv")
            weights = np.tril(np.exp(rotated(q) @ rotated(k).mT / math.sqrt(2 * half)))
            mixed = weights / weights.sum(-1, keepdims=True) @ v
            x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ self._matrix(attention.o_proj).T
            gate, up = (normed(x) @ self._matrix(each).T for each in (mlp.gate_proj, mlp.up_proj))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ self._matrix(mlp.down_proj).T
        return embeddings @ normed(x[-1])  # type: ignore[no-any-return]

    def _matrix(self, layer: Any) -> np.ndarray:
        """All its groups have one scale and one bias."""
        shifts = np.arange(0, 32, self.bits, dtype=np.uint32)
        codes = np.array(layer.weight)[..., None] >> shifts & (2**self.bits - 1)
        scale, bias = layer.scales[0, 0].item(), layer.biases[0, 0].item()
        return codes.reshape(len(codes), -1) * scale + bias  # type: ignore[no-any-return]
