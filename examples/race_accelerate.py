"""Time `steelkit.torch.accelerate` against stock PyTorch and transformers, in the same dtype.

    pip install ".[torch]" transformers
    python examples/race_accelerate.py model
    python examples/race_accelerate.py linear attention --force

The two contenders share their weights and take turns, call by call. A speed-up is the median of
the turns' ratios. `--force` times steelkit also where `accelerate` would leave a layer alone.
"""

import argparse
import copy
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.pytorch_utils import Conv1D

import steelkit as sk
import steelkit.torch
from steelkit._models import speed
from steelkit._models.transformers import stand_ins

Work = Callable[[], object]

TURNS, DECODED_TOKENS = 15, 200
LAYER_SECONDS = 2
COLD_BYTES = 64 << 20  # a model's weights are not in cache when their turn comes

# Outputs and inputs.
LINEAR_SIZES = [(64, 64), (128, 128), (256, 256), (192, 576), (576, 576), (1536, 576), (768, 3072)]
# Heads, heads of keys, and their size.
ATTENTION_SIZES = [(4, 4, 32), (9, 3, 64), (12, 12, 64), (32, 8, 128)]


def race(
    stock: Work, ours: Work, turns: int = TURNS, seconds: float = LAYER_SECONDS
) -> tuple[float, float, float]:
    """The median seconds of each, and the speed-up. No turn starts after `seconds`."""

    def timed(work: Work) -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    timed(stock), timed(ours)  # which compiles
    times, end = [], time.perf_counter() + seconds
    while len(times) < turns and time.perf_counter() < end:
        times.append((timed(stock), timed(ours)))
    theirs, mine = map(statistics.median, zip(*times, strict=True))
    return theirs, mine, statistics.median(theirs / mine for theirs, mine in times)


def contenders(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return model, steelkit.torch.accelerate(twin)


def prefill(model: Any, tokens: torch.Tensor) -> Work:
    """As in `generate`, which wants only the last token's logits."""
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1))


def decoding(model: Any, tokens: torch.Tensor) -> Work:
    @torch.no_grad()
    def steps() -> Iterator[None]:
        output = model(tokens, logits_to_keep=1)
        # The argument's name differs between versions of transformers.
        cache = {name: x for name, x in output.items() if isinstance(x, transformers.Cache)}
        while True:
            output = model(output.logits.argmax(-1), **cache)
            yield

    return functools.partial(next, steps())


def training(model: Any, tokens: torch.Tensor) -> Work:
    model.train()
    return lambda: torch.autograd.grad(model(tokens, labels=tokens).loss, [*model.parameters()])


def race_model(options: argparse.Namespace, dtype: torch.dtype) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    pair = contenders(model.to(options.device))
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), device=options.device)
    phases = {training: 5} if options.train else {prefill: TURNS, decoding: DECODED_TOKENS}
    for phase, turns in phases.items():
        theirs, mine, ratio = race(*(phase(each, tokens) for each in pair), turns, math.inf)
        print(f"{phase.__name__:9} {1e3 * theirs:8.1f} ms -> {1e3 * mine:8.1f} ms  {ratio:.2f}x")


def run_each(calls: Sequence[Callable[[], torch.Tensor]], train: bool) -> Work:
    @torch.set_grad_enabled(train)
    def work() -> None:
        for call in calls:
            out = call()
            if train:
                out.backward(out.detach())

    return work


def race_linear(options: argparse.Namespace, dtype: torch.dtype) -> None:
    counts = (2, 8, 64, 256, 1024) if options.train else (1, 2, 4, 16, 64, 256, 1024)
    for kind in (nn.Linear, Conv1D):
        print(f"{kind.__name__:>7}, rows:", *(f"{rows:6}" for rows in counts))
        for outputs, inputs in LINEAR_SIZES:
            sizes = (inputs, outputs) if kind is nn.Linear else (outputs, inputs)
            copies = min(COLD_BYTES // (outputs * inputs * dtype.itemsize), 64)
            layers = nn.ModuleList(kind(*sizes) for _ in range(copies)).to(options.device, dtype)
            pair, ratios = contenders(layers), []
            for rows in counts:
                x = torch.randn(rows, inputs).to(options.device, dtype).requires_grad_()
                count = math.ceil(copies / max(rows / 4, 1))
                calls = ([functools.partial(layer, x) for layer in each[:count]] for each in pair)
                ratios.append(race(*(run_each(each, options.train) for each in calls))[2])
            print(f"{outputs:7} x {inputs:4}", *(f"{ratio:6.2f}" for ratio in ratios))


def attend(layer: Any, *heads_and_mask: Any) -> torch.Tensor:
    """The step of an attention layer that lies between its projections."""
    function = transformers.AttentionInterface()["sdpa"]
    if type(layer) is not LlamaAttention:
        function = stand_ins.of(function)
    return function(layer, *heads_and_mask, scaling=layer.scaling)[0]


def race_attention(options: argparse.Namespace, dtype: torch.dtype) -> None:
    longest = (4096, 8192) if options.device == "cuda" else ()
    lengths = [(n, n) for n in (8, 32, 128, 512, 2048, *longest)]
    lengths = lengths if options.train else [(1, 16), (1, 128), (1, 512), (1, 4096), *lengths]
    print("queries x keys:", *(f"{f'{queries}x{keys}':>9}" for queries, keys in lengths))
    for heads, key_heads, depth in ATTENTION_SIZES:
        config = transformers.LlamaConfig(
            num_attention_heads=heads, num_key_value_heads=key_heads, hidden_size=heads * depth
        )
        config.update({"num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8})
        pair = contenders(transformers.LlamaModel(config))
        layers, ratios = [model.layers[0].self_attn for model in pair], []
        for queries, keys in lengths:
            shapes = (1, heads, queries, depth), *[(1, key_heads, keys, depth)] * 2
            inputs = [torch.randn(s).to(options.device, dtype).requires_grad_() for s in shapes]
            mask = None
            if options.window:
                mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=options.device)
                mask = mask.tril(keys - queries).triu(keys - queries - options.window + 1)
            calls = (functools.partial(attend, layer, *inputs, mask) for layer in layers)
            ratios.append(race(*(run_each([call], options.train) for call in calls))[2])
        print(f"{heads:5}/{key_heads:<3} x {depth:3}", *(f"{ratio:9.2f}" for ratio in ratios))


RACES = {"model": race_model, "linear": race_linear, "attention": race_attention}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("races", nargs="+", choices=RACES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    dtypes = ("bfloat16", "float32", "float16")
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512, help="in the prompt")
    parser.add_argument("--window", type=int, help="give attention this window, as a mask of bools")
    parser.add_argument("--train", action="store_true", help="time forward and backward together")
    parser.add_argument("--force", action="store_true", help="leave no layer alone")
    options = parser.parse_args()

    torch.set_num_threads(sk.get_num_threads())
    transformers.logging.disable_progress_bar()
    if options.force:
        speed.wins_product = speed.wins_attention = lambda *_: True
    for name, dtype in itertools.product(options.races, options.dtypes):
        print(f"\n{name}, {dtype}")
        RACES[name](options, getattr(torch, dtype))


if __name__ == "__main__":
    main()
