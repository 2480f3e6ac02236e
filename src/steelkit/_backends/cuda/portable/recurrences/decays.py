"""Products of a chunk's decays, for any decays from 0 to 1.

A product of 64 may underflow, and logarithms of tiny decays swamp those near 1. So each prefix is
kept as a significand, from 1 to 2, and a whole exponent. The product over any range is then a ratio
of significands times a power of two. A decay of 0 has an exponent too low for any float.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.recurrences.chunks import CHUNK

# A chunk's *gates* are these rows, with a float32 for each token.
PREFIXES, REMAINING, BETA, SIGNIFICANDS, RECIPROCALS, EXPONENTS, GATES = map(tl.constexpr, range(7))
WHOLE = SIGNIFICANDS  # with vector decays, from here on: each key column's product of them all

_EXPONENT_OF_ZERO = tl.constexpr(-512.0)
_LEAST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def store_decays(gates, chunk, gamma):
    """All the gates but beta."""
    significands, exponents = tl.associative_scan(_split(gamma), 0, _times)
    significands, carries = _split(significands)
    exponents += carries
    reciprocals = tl.div_rn(tl.full((CHUNK,), 1, tl.float32), significands)
    own = tl.arange(0, CHUNK)
    last = [tl.sum(tl.where(own == CHUNK - 1, x, 0.0)) for x in (significands, exponents)]
    tl.store(gate(gates, chunk, PREFIXES, own), significands * fast_exp2(exponents))
    tl.store(
        gate(gates, chunk, REMAINING, own), last[0] * reciprocals * fast_exp2(last[1] - exponents)
    )
    tl.store(gate(gates, chunk, SIGNIFICANDS, own), significands)
    tl.store(gate(gates, chunk, RECIPROCALS, own), reciprocals)
    tl.store(gate(gates, chunk, EXPONENTS, own), exponents)


@triton.jit
def between(gates, chunk, i, j):
    """G[i, j], which is 0 if i < j. Either may be a row of indices, and the other a column."""
    later = tl.maximum(i, 0)
    ratio = tl.load(gate(gates, chunk, SIGNIFICANDS, later)) * tl.load(
        gate(gates, chunk, RECIPROCALS, j)
    )
    exponent = tl.load(gate(gates, chunk, EXPONENTS, later)) - tl.load(
        gate(gates, chunk, EXPONENTS, j)
    )
    return tl.where(i >= j, ratio * fast_exp2(exponent), 0.0)


@triton.jit
def gate(gates, chunk, ROW: tl.constexpr, tokens):
    """The addresses of a row's floats for these tokens."""
    return gates + (chunk.place * GATES + ROW) * CHUNK + tokens


@triton.jit
def _split(x):
    """An infinity or a NaN stays in the significand."""
    biased = tl.minimum((x.to(tl.int32, bitcast=True) >> 23) & 0xFF, 253)
    scale = ((254 - biased) << 23).to(tl.float32, bitcast=True)
    is_zero = tl.abs(x) < _LEAST_NORMAL
    exponent = tl.where(is_zero, _EXPONENT_OF_ZERO, (biased - 127).to(tl.float32))
    return tl.where(is_zero, 1.0, x * scale), exponent


@triton.jit
def _times(significand, exponent, other_significand, other_exponent):
    return significand * other_significand, exponent + other_exponent
