"""Generate text with SmolLM2-135M-Instruct, on steelkit's kernels.

    pip install ".[examples]"
    python examples/generate.py --prompt "Why is the sky blue?"

The bfloat16 weights are multiplied as they are stored, with float32 activations. With `--bits 4`,
each matrix is quantized as it is loaded. The same code runs on NumPy arrays and, with
`--device cuda`, on PyTorch's CUDA tensors.
"""

import argparse
import importlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import steelkit as sk

Array = Any

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
)
BITS = (2, 3, 4, 5, 6, 8)
BLOCK_SIZE = 32
TOP_P = 0.9

add = sk.op(lambda x, y: x + y)
square = sk.op(lambda x: x * x)
gated = sk.op(lambda up, gate: up * sk.math.silu(gate))


def load_config() -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())


def read_weights(xp: Any, device: str) -> Iterator[tuple[str, Array]]:
    path = hf_hub_download(REPOSITORY, "model.safetensors")
    with safe_open(path, "numpy" if xp is np else "pt", device) as file:
        for key in file.offset_keys():
            name = key.removeprefix("model.").removesuffix(".weight")
            # Small products are mostly overhead, so the three that read the same input become one.
            if name.endswith("q_proj"):
                parts = [file.get_tensor(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
                yield name.replace("q_proj", "qkv_proj"), xp.concatenate(parts)
            elif not name.endswith(("k_proj", "v_proj")):
                yield name, file.get_tensor(key)


class Model:
    """A Llama-style decoder, with a cache of keys and values for `capacity` tokens."""

    def __init__(
        self,
        config: dict[str, Any],
        capacity: int,
        device: str = "cpu",
        sparsity: float = 0,
        bits: int | None = None,
    ) -> None:
        self.xp = xp = np if device == "cpu" else importlib.import_module("torch")
        self.float32, self.bits = {"dtype": xp.float32, "device": device}, bits
        self.weights = {name: self.stored(weight) for name, weight in read_weights(xp, device)}
        self.masks = {
            name: self.strongest_blocks(weight, sparsity)
            for name, weight in self.weights.items()
            if sparsity and ".mlp." in name
        }

        width, epsilon = config["hidden_size"], config["rms_norm_eps"]
        self.inverse_rms = sk.op(lambda squares: sk.math.rsqrt(squares / width + epsilon))
        self.head_size = width // config["num_attention_heads"]

        frequencies = config["rope_theta"] ** -np.linspace(
            0, 1, self.head_size // 2, endpoint=False
        )
        angles = np.arange(capacity)[:, None, None] * np.tile(frequencies, 2)
        signs = np.repeat([-1, 1], self.head_size // 2)
        self.cos = xp.asarray(np.cos(angles), **self.float32)
        self.sin = xp.asarray(np.sin(angles) * signs, **self.float32)

        shape = (
            config["num_hidden_layers"],
            capacity,
            config["num_key_value_heads"],
            self.head_size,
        )
        self.keys, self.values = (xp.empty(shape, **self.float32) for _ in range(2))
        self.length = 0

    def stored(self, weight: Array) -> Array | tuple[Array, Array, Array]:
        if weight.ndim == 1:
            return self.xp.asarray(weight, **self.float32)
        return sk.quantize(weight, bits=self.bits) if self.bits else weight

    def weight_bytes(self) -> int:
        groups = (x if isinstance(x, tuple) else (x,) for x in self.weights.values())
        return sum(array.nbytes for group in groups for array in group)

    def strongest_blocks(self, weight: Array, sparsity: float) -> Array:
        """A block mask for `weight.T` that drops the blocks of least norm."""
        blocks = weight.reshape(len(weight) // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE)
        norms = sk.reduce(add, blocks, 0, axis=(1, 3), prologue=square, dtype=np.float32)
        return (norms > self.xp.quantile(norms, sparsity)).T

    def __call__(self, tokens: Sequence[int]) -> Array:
        """Append tokens to the sequence, and return the logits of the next one."""
        return self.logits(self.append(tokens)[-1])

    def append(self, tokens: Sequence[int]) -> Array:
        """The last layer's output for each of the new tokens."""
        x = self.xp.asarray(self.embed(list(tokens)), **self.float32)
        for layer in range(len(self.keys)):
            x = self.mlp(layer, self.attention(layer, x))
        self.length += len(tokens)
        return x

    def embed(self, tokens: list[int]) -> Array:
        if not self.bits:
            return self.weights["embed_tokens"][tokens]
        words, scales, biases = self.weights["embed_tokens"]
        rows = words.view(self.xp.int32)[tokens].view(words.dtype)  # PyTorch does little on uint32
        return sk.dequantize(rows, scales[tokens], biases[tokens], bits=self.bits)

    def logits(self, x: Array) -> Array:
        return self.linear("embed_tokens", self.normalise("norm", x))

    def normalise(self, name: str, x: Array) -> Array:
        scale = sk.reduce(add, x, 0, -1, keepdims=True, prologue=square, epilogue=self.inverse_rms)
        return x * scale * self.weights[name]

    def linear(self, name: str, x: Array, **options: Any) -> Array:
        if self.bits:
            return sk.quantized_matmul(x, *self.weights[name], bits=self.bits, **options)
        weight = self.weights[name].T
        if name in self.masks:
            return sk.block_masked_mm(x, weight, BLOCK_SIZE, mask_rhs=self.masks[name], **options)
        return sk.matmul(x, weight, **options)

    def attention(self, layer: int, x: Array) -> Array:
        name, count = f"layers.{layer}", len(x)
        new, seen = slice(self.length, self.length + count), slice(self.length + count)
        normalised = self.normalise(f"{name}.input_layernorm", x)
        heads = self.linear(f"{name}.self_attn.qkv_proj", normalised)
        heads, key_heads = heads.reshape(count, -1, self.head_size), self.keys.shape[2]
        rotated = self.rotate(heads[:, :-key_heads], new)
        self.keys[layer, new] = rotated[:, -key_heads:]
        self.values[layer, new] = heads[:, -key_heads:]

        by_position = (rotated[:, :-key_heads], self.keys[layer, seen], self.values[layer, seen])
        by_head = (array.swapaxes(0, 1)[None] for array in by_position)
        mixed = sk.scaled_dot_product_attention(*by_head, mask="causal")
        mixed = mixed[0].swapaxes(0, 1).reshape(count, -1)
        return self.linear(f"{name}.self_attn.o_proj", mixed, epilogue=add, operands=(x,))

    def rotate(self, x: Array, positions: slice) -> Array:
        """The rotary position embedding."""
        half = self.head_size // 2
        swapped = self.xp.concatenate((x[..., half:], x[..., :half]), -1)
        return x * self.cos[positions] + swapped * self.sin[positions]

    def mlp(self, layer: int, x: Array) -> Array:
        name = f"layers.{layer}"
        normalised = self.normalise(f"{name}.post_attention_layernorm", x)
        gate = self.linear(f"{name}.mlp.gate_proj", normalised)
        hidden = self.linear(f"{name}.mlp.up_proj", normalised, epilogue=gated, operands=(gate,))
        return self.linear(f"{name}.mlp.down_proj", hidden, epilogue=add, operands=(x,))


def sample(xp: Any, logits: Array, temperature: float, rng: np.random.Generator) -> int:
    """A draw from the likeliest tokens that together hold TOP_P of the probability."""
    if temperature == 0:
        return int(logits.argmax())
    chances = sk.softmax((logits - sk.max(logits)) / temperature)
    # Rarer tokens cannot hold 1 - TOP_P between them, so they need not be sorted.
    [candidates] = xp.where(chances >= (1 - TOP_P) / len(chances))
    ranked = candidates[xp.argsort(-chances[candidates])]
    mass = sk.cumsum(chances[ranked])
    kept_mass = mass[int(sk.sum(mass < TOP_P))]
    return int(ranked[int(sk.sum(mass < kept_mass * rng.random()))])


def generate(
    model: Model, prompt: Sequence[int], steps: int, temperature: float, seed: int | None = None
) -> Iterator[int]:
    rng = np.random.default_rng(seed)
    tokens = prompt
    for _ in range(steps):
        tokens = [sample(model.xp, model(tokens), temperature, rng)]
        yield tokens[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompt", required=True)
    parser.add_argument(
        "--temperature", type=float, default=0.2, help="0 picks the likeliest token"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    smaller = parser.add_mutually_exclusive_group()
    smaller.add_argument("--sparsity", type=float, default=0, help="share of MLP blocks to drop")
    smaller.add_argument("--bits", type=int, choices=BITS, help="quantize the weights to this many")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    if not 0 <= options.sparsity < 1:
        parser.error("--sparsity must be at least 0 and below 1")
    if not options.temperature >= 0:
        parser.error("--temperature must not be negative")
    if options.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    config = load_config()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    prompt = tokenizer.encode(CHAT.format(prompt=options.prompt)).ids
    capacity, limit = len(prompt) + options.max_tokens, config["max_position_embeddings"]
    if capacity > limit:
        raise SystemExit(f"the prompt and --max-tokens make {capacity} tokens, but {limit} fit")
    model = Model(config, capacity, options.device, options.sparsity, options.bits)

    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in generate(model, prompt, options.max_tokens, options.temperature, options.seed):
        times.append(time.perf_counter())
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        if token == config["eos_token_id"]:
            break

    first, *later = np.diff(times)
    print(f"\n\n{model.weight_bytes() / 1e6:.0f} MB of weights")
    print(f"{len(prompt)} prompt tokens in {first:.2f} s, with any compiling")
    if later:
        print(f"{len(later)} more at {1 / np.median(later):.1f} tokens a second (median)")


if __name__ == "__main__":
    main()
