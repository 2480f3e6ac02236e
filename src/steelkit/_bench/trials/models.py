"""Trials of whole models, as compiled programs."""

import math
from collections.abc import Callable
from typing import Any

import steelkit as sk
from steelkit._bench import llama_cpp_peer
from steelkit._bench.arenas import Arena, CpuArena
from steelkit._bench.contenders import Contender, is_installed
from steelkit._bench.decoder import Architecture, Decoder
from steelkit._bench.trials import Trial
from steelkit._ir.dtypes import DType

CONTEXT = 512  # tokens that are cached before a step of decoding

_BFLOAT16_ERROR, _INT8_ERROR = 0.0017, 0.006  # of one rounding, over a value's typical size
_DEVIATIONS = 5  # which some of a million logits reach


def decoding(arena: Arena, sizes: Architecture, bits: int | None, count: int = 1) -> Trial:
    what = "decoding" if count == 1 else f"decoding {count} sequences"
    return _step(arena, what, Decoder(arena, sizes, bits, count, CONTEXT, 1))


def prompt(arena: Arena, sizes: Architecture, bits: int | None, tokens: int) -> Trial:
    return _step(arena, f"a prompt of {tokens}", Decoder(arena, sizes, bits, 1, 0, tokens))


def invariant(arena: Arena, trial: Callable[..., Trial], *arguments: Any) -> Trial:
    """Another trial under batch invariance, beside itself without."""
    usual = trial(arena, *arguments)

    def ours(*arrays: Any) -> Any:
        with sk.batch_invariant():
            return usual.ours(*arrays)

    peers = {"the default": Contender(usual.ours, usual.convert)}
    return usual._replace(label=f"{usual.label}, invariant", ours=ours, peers=peers)


def _step(arena: Arena, what: str, decoder: Decoder) -> Trial:
    peers = {}
    if isinstance(arena, CpuArena) and is_installed("llama_cpp") and is_installed("gguf"):
        peers = llama_cpp_peer.contenders(decoder)
    elif not (isinstance(arena, CpuArena) or decoder.bits):
        from steelkit._bench import torch_decoder_peer

        peers = torch_decoder_peer.contenders(decoder)
    return Trial(
        f"{decoder.sizes.name}, {what}, {f'{decoder.bits} bits' if decoder.bits else 'bf16'}",
        list,
        decoder.step,
        peers,
        decoder.in_float64,
        decoder.traffic(),
        decoder.flops(),
        tolerance=_DEVIATIONS * _error_of_logits(decoder),
    )


def _error_of_logits(decoder: Decoder) -> float:
    """Roundings add at random. In bfloat16, each layer rounds the residual stream twice."""
    if decoder.dtype is DType.float32:
        return _INT8_ERROR * math.sqrt(3)
    return _BFLOAT16_ERROR * math.sqrt(10 + 2 * decoder.sizes.layers)


def overhead(arena: Arena, count: int) -> Trial:
    """Of a compiled call on `count` small arrays, beside one plain call that adds them."""

    def total(*arrays: Any) -> Any:
        return sk.map(add_all, *arrays)

    add_all = sk.op(lambda *values: sum(values[1:], values[0]))
    return Trial(
        f"a compiled call of {count} arrays",
        lambda: [arena.normal(DType.float32, 16) for _ in range(count)],
        sk.compile(total),
        {"not compiled": Contender(total)},
        lambda *arrays: sum(arena.cast(x, DType.float64) for x in arrays),
        traffic=64 * (count + 1),
    )
