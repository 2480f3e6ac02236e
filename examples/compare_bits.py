"""The size and perplexity of generate.py's model, in bfloat16 and quantized, on the CPU.

    pip install ".[examples]"
    python examples/compare_bits.py

The text, alice.txt, is the first chapter of Lewis Carroll's "Alice's Adventures in Wonderland"
(1865), which is in the public domain. It is from the Canterbury corpus, with its lines joined.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import generate
import numpy as np
from tokenizers import Tokenizer

import steelkit as sk

TEXT = Path(__file__).with_name("alice.txt")
PIECE = 512  # tokens whose logits are held at once


def read_tokens(checkpoint: generate.Checkpoint) -> list[int]:
    tokenizer = Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
    return tokenizer.encode(TEXT.read_text("utf-8")).ids


def perplexity(model: generate.Model, tokens: Sequence[int]) -> float:
    """Of each token but the first, given all those before it."""
    model.start([len(tokens)])
    losses = []
    for start in range(0, len(tokens) - 1, PIECE):
        targets = tokens[start + 1 : start + 1 + PIECE]
        piece = model.array(tokens[start : start + len(targets)])
        losses.append(sk.cross_entropy(model(piece, [len(piece)], every=True), targets))
    return float(np.exp(np.concatenate(losses).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bits", type=int, nargs="+", choices=generate.BITS, default=[8, 4])
    every_bits, checkpoint = [None, *parser.parse_args().bits], generate.Checkpoint()
    tokens = read_tokens(checkpoint)
    print(f"Weights       MB  Perplexity of {len(tokens)} tokens")
    for bits in every_bits:
        model = generate.Model(checkpoint, bits=bits)
        name, size = f"{bits} bits" if bits else "bfloat16", model.weight_bytes() / 1e6
        print(f"{name:10} {size:5.1f} {perplexity(model, tokens):11.2f}")


if __name__ == "__main__":
    main()
