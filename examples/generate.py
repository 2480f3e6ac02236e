"""Generate text with a Llama- or Qwen-shaped model, as one compiled steelkit program.

    pip install ".[examples]"
    python examples/generate.py --prompt "Why is the sky blue?" --prompt "Name a bird."

`Model.forward` is the whole model. It runs on NumPy arrays and, with `--device cuda`, on PyTorch's
CUDA tensors. All the prompts share each step, and a paged cache.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import steelkit as sk

Array = Any

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
BITS = (2, 3, 4, 5, 6, 8)
BLOCK_SIZE = 32  # of the blocks that --sparsity drops
PAGE = 16  # tokens
TOP_P = 0.9


class Checkpoint:
    """A model's files, in a folder or on the Hugging Face Hub."""

    def __init__(self, name: str = REPOSITORY) -> None:
        self.name = name
        self.config = config = {"rms_norm_eps": 1e-6} | self.read("config.json")
        if config.get("model_type") == "mistral":
            config |= {"use_sliding_window": True, "max_window_layers": 0}
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.rope = {"rope_theta": config.get("rope_theta", 1e4), "type": "default"} | rope
        self.rope.setdefault("rope_type", self.rope["type"])
        for what, found, known in [
            ("model_type", config.get("model_type"), ARCHITECTURES),
            ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
            ("rope_type", self.rope["rope_type"], ("default", "linear", "llama3")),
            (
                "quantization",
                config.get("quantization_config") or config.get("quantization"),
                (None,),
            ),
        ]:
            if found not in known:
                raise ValueError(f"{name} has {what} {found!r}, but this example runs only {known}")

    def path(self, file: str, is_needed: bool = True) -> Path | None:
        try:
            is_local = Path(self.name).is_dir()
            found = Path(self.name, file) if is_local else Path(hf_hub_download(self.name, file))
            return found.resolve(strict=True)
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError, OSError) as error:
            if is_needed:
                raise ValueError(f"cannot get {file} of {self.name}: {error}") from None
            return None

    def read(self, file: str, is_needed: bool = True) -> dict[str, Any]:
        path = self.path(file, is_needed)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None

    def weights(self, device: str) -> Iterator[tuple[str, Array]]:
        shards = self.read("model.safetensors.index.json", False).get("weight_map", {})
        for file in sorted({*shards.values()}) or ["model.safetensors"]:
            with safe_open(
                self.path(file), "numpy" if device == "cpu" else "pt", device
            ) as tensors:
                for key in tensors.offset_keys():
                    yield (
                        key.removeprefix("model.").removesuffix(".weight"),
                        tensors.get_tensor(key),
                    )

    def periods(self, size: int) -> np.ndarray:
        """Of the rotary embedding's pairs, in tokens for each radian."""
        periods, rope = self.rope["rope_theta"] ** (np.arange(0, size, 2) / size), self.rope
        if rope["rope_type"] == "llama3":  # which stretches only the long ones
            turns = rope["original_max_position_embeddings"] / (2 * math.pi * periods)
            limits = rope["low_freq_factor"], rope["high_freq_factor"]
            return periods / np.interp(turns, limits, (1 / rope["factor"], 1))
        return periods * (rope["factor"] if rope["rope_type"] == "linear" else 1)

    def window(self, layer: int) -> int:
        config = self.config
        slides = config.get("use_sliding_window") and layer >= config.get("max_window_layers", 28)
        if kinds := config.get("layer_types"):
            slides = kinds[layer] == "sliding_attention"
        return (slides and config.get("sliding_window", 4096)) or -1

    def encode(self, tokenizer: Tokenizer, prompt: str) -> list[int]:
        """As a user's turn in a chat, if the model has a template for one."""
        settings = self.read("tokenizer_config.json", False)
        path = self.path("chat_template.jinja", False)
        template = path.read_text("utf-8") if path else settings.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
        if not template:
            return tokenizer.encode(prompt).ids
        special = {
            x: y["content"] if isinstance(y, dict) else y
            for x, y in settings.items()
            if x.endswith("_token")
        }
        chat = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        template = re.sub(r"(?<=[-%] )(end)?generation(?= -?%})", r"\1with", template)  # a mark
        text = chat.from_string(template, {"strftime_now": time.strftime}).render(
            messages=[{"role": "user", "content": prompt}], add_generation_prompt=True, **special
        )
        return tokenizer.encode(text, add_special_tokens=False).ids

    def last_tokens(self) -> set[int]:
        configs = self.config, self.read("generation_config.json", False)
        return {
            int(x) for each in configs for x in np.ravel(each.get("eos_token_id")) if x is not None
        }


class Model:
    """On the CPU the activations are float32, whatever the weights are stored in."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "cpu",
        sparsity: float = 0,
        bits: int | None = None,
    ) -> None:
        self.checkpoint, self.device, config = checkpoint, device, checkpoint.config
        self.xp = np if device == "cpu" else importlib.import_module("torch")
        self.weights, self.bits, self.masks = {}, {}, {}
        widths = (config.get(name, 0) for name in ("hidden_size", "intermediate_size"))
        self.group = 32 if any(width % 64 for width in widths) else 64
        for name, weight in checkpoint.weights(device):
            if name == "norm":
                self.dtype = np.float32 if device == "cpu" else weight.dtype
            if weight.ndim == 2 and bits:
                self.bits[name] = bits if name.startswith("layers") else 8
                weight = sk.quantize(weight, self.group, self.bits[name])
            elif weight.ndim == 2 and sparsity and ".mlp." in name:
                self.masks[name] = self.strongest_blocks(weight, sparsity)
            self.weights[name] = weight
        self.head = "lm_head" if "lm_head" in self.weights else "embed_tokens"
        if self.head != "lm_head" and not config.get("tie_word_embeddings"):
            raise KeyError("lm_head")
        self.size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.periods = self.array(checkpoint.periods(self.size))
        self.step = sk.compile(self.forward)

    def forward(
        self,
        embeddings: Array,
        keys: Array,
        values: Array,
        table: Array,
        tokens: Array,
        batch: Array,
        every: bool,
    ) -> Array:
        """The logits after each sequence's last token, or after `every` one."""
        count, sequences = len(tokens), len(table)
        positions, slots = batch[: 2 * count].reshape(2, count)
        lengths, bounds = batch[2 * count : -sequences - 1], batch[-sequences - 1 :]
        if self.bits:
            words, *factors = (part[tokens] for part in embeddings)
            scales, biases = (y.astype("float32") for y in factors)
            x = sk.dequantize(words, scales, biases, self.group, 8, dtype=self.dtype)
        else:
            x = embeddings[tokens].astype(self.dtype)
        for number, (k, v) in enumerate(zip(keys, values, strict=True)):
            layer = f"layers.{number}"
            h = self.norm(f"{layer}.input_layernorm", x)
            q, new_k, new_v = (self.heads(f"{layer}.self_attn.{y}", h, positions) for y in "qkv")
            k.reshape(-1, *k.shape[2:])[slots] = new_k
            v.reshape(-1, *v.shape[2:])[slots] = new_v
            h = sk.varlen_attn(
                q, k, v, bounds, seqused_k=lengths, block_table=table,
                mask="causal", window_size=self.checkpoint.window(number),
            )  # fmt: skip
            x = x + self.linear(f"{layer}.self_attn.o_proj", h.reshape(count, -1))
            if number == len(keys) - 1 and count > sequences and not every:
                x = x[bounds[1:] - 1]
            h = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self.linear(f"{layer}.mlp.{y}_proj", h) for y in ("gate", "up"))
            x = x + self.linear(f"{layer}.mlp.down_proj", sk.math.silu(gate) * up)
        return self.linear(self.head, self.norm("norm", x))

    def heads(self, name: str, x: Array, positions: Array) -> Array:
        x = self.linear(f"{name}_proj", x).reshape(len(x), -1, 1, self.size)
        if f"{name}_norm" in self.weights:
            x = self.norm(f"{name}_norm", x)
        if not name.endswith("v"):
            x = sk.rope(x, self.size, freqs=self.periods, offset=positions)
        return x[:, :, 0]

    def norm(self, name: str, x: Array) -> Array:
        return sk.rms_norm(x, self.weights[name], self.checkpoint.config["rms_norm_eps"])

    def linear(self, name: str, x: Array) -> Array:
        weight, bias = self.weights[name], self.weights.get(f"{name}.bias")
        if name in self.bits:
            bits = self.bits[name]
            y = sk.quantized_matmul(x, *weight, group_size=self.group, bits=bits, precision="int8")
        elif name in self.masks:
            y = sk.block_masked_mm(x, weight.T, BLOCK_SIZE, mask_rhs=self.masks[name])
        else:
            y = x @ weight.T
        return y if bias is None else y + bias

    def strongest_blocks(self, weight: Array, sparsity: float) -> Array:
        """A block mask for `weight.T` that drops the blocks of least norm."""
        if (weight.shape[0] | weight.shape[1]) % BLOCK_SIZE:
            raise ValueError(f"--sparsity needs widths that {BLOCK_SIZE} divides")
        blocks = weight.reshape(len(weight) // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE)
        norms = sk.reduce(np.add, blocks, 0, axis=(1, 3), prologue=np.square, dtype=np.float32)
        return (norms > self.xp.quantile(norms, sparsity)).T

    def array(self, values: Any) -> Array:
        array = self.xp.asarray(values)
        return array if self.device == "cpu" else array.to(self.device, non_blocking=True)

    def start(self, capacities: Sequence[int]) -> None:
        """Begin a sequence for each of `capacities`, with pages for that many tokens."""
        config, counts = self.checkpoint.config, [math.ceil(x / PAGE) for x in capacities]
        free, self.lengths = itertools.count(), [0] * len(counts)
        self.pages = [[next(free) for _ in range(count)] for count in counts]
        self.table = self.array([own + [0] * (max(counts) - len(own)) for own in self.pages])
        heads = config.get("num_key_value_heads") or config["num_attention_heads"]
        shape = config["num_hidden_layers"], sum(counts), PAGE, heads, self.size
        dtype = np.float16 if self.bits and self.device == "cpu" else self.dtype
        self.cache = [self.xp.empty(shape, dtype=dtype, device=self.device) for _ in "kv"]

    def __call__(self, tokens: Array, counts: Sequence[int], every: bool = False) -> Array:
        """Append `counts[n]` of the tokens to sequence n, and give the logits of the next."""
        places = [(n, self.lengths[n] + at) for n, new in enumerate(counts) for at in range(new)]
        slots = [self.pages[n][at // PAGE] * PAGE + at % PAGE for n, at in places]
        self.lengths = [old + new for old, new in zip(self.lengths, counts, strict=True)]
        batch = [*(at for _, at in places), *slots, *self.lengths, 0, *itertools.accumulate(counts)]
        embeddings = self.weights["embed_tokens"]
        return self.step(embeddings, *self.cache, self.table, tokens, self.array(batch), every)

    def weight_bytes(self) -> int:
        groups = (x if isinstance(x, tuple) else (x,) for x in self.weights.values())
        return sum(array.nbytes for group in groups for array in group)


def sample(xp: Any, logits: Array, temperature: float, rng: np.random.Generator) -> int:
    """A draw from the likeliest tokens that together hold TOP_P of the probability."""
    logits = xp.asarray(logits, dtype=xp.float32)
    chances = xp.exp((logits - logits.max()) / max(temperature, 1e-30))
    chances /= chances.sum()
    # Rarer tokens cannot hold 1 - TOP_P between them, so they need not be sorted.
    [candidates] = xp.where(chances >= (1 - TOP_P) / len(chances))
    ranked = candidates[xp.argsort(-chances[candidates])]
    mass = chances[ranked].cumsum(0)
    kept_mass = mass[int((mass < TOP_P).sum())]
    return int(ranked[int((mass < kept_mass * rng.random()).sum())])


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    steps: int,
    temperature: float,
    seed: int | None = None,
) -> Iterator[list[int]]:
    """At each step, a token for each prompt."""
    rng, counts, queued = np.random.default_rng(seed), [*map(len, prompts)], []
    model.start([count + steps for count in counts])
    tokens = model.array([token for prompt in prompts for token in prompt])
    for step in range(steps):
        logits, counts = model(tokens, counts), [1] * len(prompts)
        if temperature:
            tokens = model.array([sample(model.xp, row, temperature, rng) for row in logits])
        else:
            tokens = logits.argmax(-1)
        queued.append(tokens)
        # Reading a token waits for the GPU, so it is given a few steps at a time.
        if model.device == "cpu" or step % 16 == 0 or step == steps - 1:
            yield from (each.tolist() for each in queued)
            queued.clear()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--prompt", required=True, action="extend", nargs="+", help="may be repeated"
    )
    parser.add_argument("--model", default=REPOSITORY, help="a name on the Hub, or a folder")
    parser.add_argument(
        "--temperature", type=float, default=0.2, help="0 picks the likeliest token"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    smaller = parser.add_mutually_exclusive_group()
    smaller.add_argument("--sparsity", type=float, default=0, help="share of MLP blocks to drop")
    smaller.add_argument("--bits", type=int, choices=BITS, help="quantize the layers to this many")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--batch-invariant", action="store_true", help="a prompt's logits ignore the other prompts"
    )
    options = parser.parse_args()
    if not 0 <= options.sparsity < 1:
        parser.error("--sparsity must be at least 0 and below 1")
    if not options.temperature >= 0:
        parser.error("--temperature must not be negative")
    if options.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")
    if (options.seed or 0) < 0:
        parser.error("--seed must not be negative")
    if options.device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        parser.error("--device cuda needs an NVIDIA GPU, and PyTorch sees none")
    return options


def main(options: argparse.Namespace) -> None:
    checkpoint = Checkpoint(options.model)
    tokenizer, last_tokens = (
        Tokenizer.from_file(str(checkpoint.path("tokenizer.json"))),
        checkpoint.last_tokens(),
    )
    prompts = [checkpoint.encode(tokenizer, prompt) for prompt in options.prompt]
    capacity = max(map(len, prompts)) + options.max_tokens
    if capacity > (limit := checkpoint.config.get("max_position_embeddings", capacity)):
        raise ValueError(f"a prompt and --max-tokens make {capacity} tokens, but {limit} fit")
    if not all(prompts):
        raise ValueError("a prompt has no tokens")
    model = Model(checkpoint, options.device, options.sparsity, options.bits)

    # The first answer is shown as it comes, and the others at the end.
    answers, unfinished = [[] for _ in prompts], set(range(len(prompts)))
    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for tokens in generate(model, prompts, options.max_tokens, options.temperature, options.seed):
        times.append(time.perf_counter())
        unfinished -= {number for number in unfinished if tokens[number] in last_tokens}
        for number in unfinished:
            answers[number].append(tokens[number])
        if 0 in unfinished:
            print(stream.step(tokenizer, tokens[0]) or "", end="", flush=True)
        if not unfinished:
            break
    print(*(f"\n\n{tokenizer.decode(answer)}" for answer in answers[1:]), sep="")

    print(f"\n{model.weight_bytes() / 1e6:.0f} MB of weights")
    print(f"{sum(map(len, prompts))} prompt tokens in {times[1] - times[0]:.2f} s, with compiling")
    if len(times) > 3:  # the second step compiles too
        rate = len(prompts) * (len(times) - 3) / (times[-1] - times[2])
        print(f"{len(times) - 2} more steps at {rate:.1f} tokens a second")


if __name__ == "__main__":
    try:
        given = parse_arguments()
        with sk.batch_invariant() if given.batch_invariant else contextlib.nullcontext():
            main(given)
    except KeyError as error:
        raise SystemExit(f"the checkpoint has no {error}") from None
    except (ValueError, SafetensorError, TemplateError) as error:
        raise SystemExit(str(error)) from None
