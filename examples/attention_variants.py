"""Eight kinds of attention, each in a few lines.

A variant gives the keywords for `sk.scaled_dot_product_attention(q, k, v, **variant)`. Its arrays
must be of the same kind as q, k and v, and its numbers can change without anything being compiled.

    python examples/attention_variants.py                     # times each, beside plain attention
    python examples/attention_variants.py --picture masks.svg # draws them; needs matplotlib
"""

import argparse
import functools
import timeit
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import steelkit as sk

Array: TypeAlias = Any
Variant: TypeAlias = dict[str, Any]


def alibi(slopes: Array) -> Variant:
    """Each head discounts distant keys at a slope of its own."""

    def score_mod(score, b, h, i, j, slopes):
        return score + slopes[h] * (j - i)

    return {"mask": "causal", "score_mod": score_mod, "operands": (slopes,)}


def softcap(cap: float) -> Variant:
    """Scores are squeezed to between -cap and cap, as in Gemma 2."""

    def score_mod(score, b, h, i, j, cap):
        return cap * sk.math.tanh(score / cap)

    return {"mask": "causal", "score_mod": score_mod, "operands": (cap,)}


def relative_bias(table: Array) -> Variant:
    """A learned bias for each head and each distance from -reach to reach, in that order."""

    def score_mod(score, b, h, i, j, table, reach):
        return score + table[h, sk.math.clip(j - i, -reach, reach) + reach]

    return {"score_mod": score_mod, "operands": (table, table.shape[1] // 2)}


def window_with_global_tokens(window: int, tokens: int) -> Variant:
    """Near keys, except that the first tokens see and are seen by all, as in Longformer."""

    def mask(b, h, i, j, window, tokens):
        return (abs(i - j) < window) | (i < tokens) | (j < tokens)

    return {"mask": mask, "operands": (window, tokens)}


def prefix_lm(prefixes: Array) -> Variant:
    """Causal, except that a sequence's prompt is seen whole."""

    def mask(b, h, i, j, prefixes):
        return (j <= i) | (j < prefixes[b])

    return {"mask": mask, "operands": (prefixes,)}


def packed_documents(documents: Array) -> Variant:
    """Causal within each document, given the number of each token's document."""

    def mask(b, h, i, j, documents):
        return (j <= i) & (documents[b, i] == documents[b, j])

    return {"mask": mask, "operands": (documents,)}


def padded_batch(lengths: Array) -> Variant:
    """Padding sees nothing, and is not seen. Its rows come out as zeros."""

    def mask(b, h, i, j, lengths):
        return (i < lengths[b]) & (j < lengths[b])

    return {"mask": mask, "operands": (lengths,)}


def neighbourhood(width: int, reach: int) -> Variant:
    """The tokens are the pixels of an image, row by row, and each sees a square around itself."""

    def mask(b, h, i, j, width, reach):
        return (abs(i // width - j // width) <= reach) & (abs(i % width - j % width) <= reach)

    return {"mask": mask, "operands": (width, reach)}


def gallery(batch: int, heads: int, length: int) -> dict[str, Variant]:
    """Every variant, with made-up NumPy operands."""
    rng = np.random.default_rng(0)
    slopes = np.exp2(-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)
    table = rng.standard_normal((heads, length // 8 * 2 + 1), np.float32)
    cuts = length * rng.uniform(0.25, 0.75, batch)
    starts = length * rng.random((batch, 4, 1))
    documents = (np.arange(length) >= starts).sum(axis=1, dtype=np.int32)
    return {
        "ALiBi": alibi(slopes),
        "Softcap": softcap(2.0),
        "Relative position bias": relative_bias(table),
        "Window with global tokens": window_with_global_tokens(length // 8, 4),
        "Prefix-LM": prefix_lm(cuts.astype(np.int32)),
        "Packed documents": packed_documents(documents),
        "Padded batch": padded_batch(cuts.astype(np.int32)),
        "2-D neighbourhood": neighbourhood(round(length**0.5), 2),
    }


def print_times(heads: int = 8, length: int = 2048, depth: int = 64) -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, heads, length, depth), np.float32)
    for name, variant in {"Plain": {}, **gallery(1, heads, length)}.items():
        call = functools.partial(sk.scaled_dot_product_attention, q, k, v, **variant)
        print(f"{name:26}{1e3 * min(timeit.repeat(call, number=1)):7.1f} ms")


def draw(path: Path, heads: int = 8, length: int = 64) -> None:
    """With the identity matrix as its values, attention returns its weights."""
    from matplotlib.figure import Figure

    q, k = np.random.default_rng(0).standard_normal((2, 1, heads, length, 16), np.float32) * 0.6
    v = np.broadcast_to(np.eye(length, dtype=np.float32), (1, heads, length, length))
    figure = Figure((10, 5.6), layout="constrained")
    panels = figure.subplots(2, 4).flat
    for panel, (name, variant) in zip(panels, gallery(1, heads, length).items(), strict=True):
        weights = sk.scaled_dot_product_attention(q, k, v, **variant)[0, 3]
        kept = np.ma.masked_equal(weights, 0)
        panel.imshow(kept / kept.max(1, keepdims=True), "Blues", vmin=-0.3, interpolation="none")
        panel.set(title=name, xticks=[], yticks=[])
    figure.supxlabel("key j →")
    figure.supylabel("← query i")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time or draw eight kinds of attention.")
    parser.add_argument("--picture", type=Path, help="draw the weights of each into this file")
    if picture := parser.parse_args().picture:
        draw(picture)
    else:
        print_times()
