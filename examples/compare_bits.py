"""The speed, size and perplexity of generate.py's model, in bfloat16 and quantized, on the CPU.

    pip install ".[examples]"
    python examples/compare_bits.py

The text, alice.txt, is the first chapter of Lewis Carroll's "Alice's Adventures in Wonderland"
(1865), which is in the public domain. It is from the Canterbury corpus, with its lines joined.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import generate
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import steelkit as sk

TEXT = Path(__file__).with_name("alice.txt")
PROMPT_TOKENS, ROUNDS, TOKENS = 32, 15, 16
PIECE = 512  # tokens whose logits are held at once


def read_tokens() -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(generate.REPOSITORY, "tokenizer.json"))
    return tokenizer.encode(TEXT.read_text("utf-8")).ids


def perplexity(model: generate.Model, tokens: Sequence[int]) -> float:
    """Of each token but the first, given all those before it."""
    model.length, losses = 0, []
    for start in range(0, len(tokens) - 1, PIECE):
        targets = tokens[start + 1 : start + 1 + PIECE]
        logits = model.logits(model.append(tokens[start : start + len(targets)]))
        losses.append(sk.logsumexp(logits, axis=1) - logits[np.arange(len(targets)), targets])
    return float(np.exp(np.concatenate(losses).mean()))


def tokens_a_second(stream: Iterator[int]) -> float:
    times = [time.perf_counter() for _ in zip(range(TOKENS), stream, strict=False)]
    return float(1 / np.median(np.diff(times)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bits", type=int, nargs="+", choices=generate.BITS, default=[8, 4])
    every_bits = [None, *parser.parse_args().bits]
    config, tokens = generate.load_config(), read_tokens()
    models = [generate.Model(config, len(tokens), bits=bits) for bits in every_bits]

    # The models take turns, so that a busy spell slows them all.
    prompt = tokens[:PROMPT_TOKENS]
    streams = [generate.generate(model, prompt, ROUNDS * TOKENS, 0) for model in models]
    rates = np.array([[*map(tokens_a_second, streams)] for _ in range(ROUNDS)])
    speed_ups = np.median(rates / rates[:, :1], 0)

    print(f"Weights       MB  Tokens/s  Speed-up  Perplexity of {len(tokens)} tokens")
    for model, rate, speed_up in zip(models, np.median(rates, 0), speed_ups, strict=True):
        name, size = f"{model.bits} bits" if model.bits else "bfloat16", model.weight_bytes() / 1e6
        print(
            f"{name:10} {size:5.0f} {rate:9.1f} {speed_up:9.2f} {perplexity(model, tokens):11.2f}"
        )


if __name__ == "__main__":
    main()
