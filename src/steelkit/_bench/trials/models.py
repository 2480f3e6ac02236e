"""Trials of whole models, as compiled programs."""

import math
from typing import Any

import steelkit as sk
from steelkit._bench import llama_cpp_peer
from steelkit._bench.arenas import Arena, CpuArena
from steelkit._bench.contenders import Contender, is_installed
from steelkit._bench.decoder import Architecture, Decoder
from steelkit._bench.trials import Trial
from steelkit._ir.dtypes import DType

CONTEXT = 512  # tokens that are cached before a step of decoding

# What a layer's roundings add, over the size of an activation. It has a dozen to bfloat16, of 2^-10
# each, or four to a 254th of a group's range, of 2^-7.5 each.
_BFLOAT16_ERROR, _INT8_ERROR = 2**-8, 2**-6.5
_DEVIATIONS = 4  # which the check multiplies by 1.4 or more


def decoding(arena: Arena, sizes: Architecture, bits: int | None, count: int = 1) -> Trial:
    what = "decoding" if count == 1 else f"decoding {count} sequences"
    return _step(arena, what, Decoder(arena, sizes, bits, count, CONTEXT, 1))


def prompt(arena: Arena, sizes: Architecture, bits: int | None, tokens: int) -> Trial:
    return _step(arena, f"a prompt of {tokens}", Decoder(arena, sizes, bits, 1, 0, tokens))


def _step(arena: Arena, what: str, decoder: Decoder) -> Trial:
    peers, error = {}, _INT8_ERROR if decoder.dtype is DType.float32 else _BFLOAT16_ERROR
    if isinstance(arena, CpuArena) and is_installed("llama_cpp") and is_installed("gguf"):
        peers = llama_cpp_peer.contenders(decoder)
    return Trial(
        f"{decoder.sizes.name}, {what}, {f'{decoder.bits} bits' if decoder.bits else 'bf16'}",
        list,
        decoder.step,
        peers,
        decoder.in_float64,
        decoder.traffic(),
        decoder.flops(),
        tolerance=_DEVIATIONS * error * math.sqrt(decoder.sizes.layers),  # they add at random
    )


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
