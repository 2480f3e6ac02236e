"""How a thread of `gemv` loads its span of some columns of a weight, and multiplies by it.

The sums have a row for each column, and an element for each thread.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fused_multiply_add
from steelkit._backends.cuda.portable.operands import along
from steelkit._backends.cuda.portable.products import packed
from steelkit._backends.cuda.portable.products.packed import (
    WORD_BITS,
    unit_words,
    unstack,
)

WIDEN_PAIR = tl.constexpr("""{
    .reg .b32 pair;
    mov.b32 pair, $2;
    shl.b32 $0, pair, 16;
    and.b32 $1, pair, 0xFFFF0000;
}""")

_LINEAR_BITS = tl.constexpr(24)  # as a float32, a word under 2^24 is itself times 2^-149
_ROW_EXPONENT = tl.constexpr(112)  # keeps a row finite below 2^16, and exact from 2^-105 on


@triton.jit
def load(starts, span, inside, ENCODING, TILE):
    """The values; or the words, and for each group in the span its scale and any bias."""
    if not TILE.is_packed:
        return _load_vector(starts[0] + span * TILE.span, inside, TILE.span, TILE)
    else:
        WORDS: tl.constexpr = TILE.span * ENCODING.bits // WORD_BITS
        WIDTH: tl.constexpr = WORDS if unit_words(ENCODING.bits) == 1 else 1
        words = ()
        for first in tl.static_range(0, WORDS, WIDTH):
            words = words + unstack(
                _load_vector(starts[0] + (span * WORDS + first), inside, WIDTH, TILE)
            )
        groups = ()
        for first in tl.static_range(0, TILE.span, ENCODING.group_size):
            group = (span * TILE.span + first) // ENCODING.group_size
            stored = [_load_vector(start + group, inside, 1, TILE) for start in starts[1:]]
            groups = groups + ([_in_word(unstack(each)[0]) for each in stored],)
        return words, groups


@triton.jit
def _in_word(factor):
    """The compiler would pack two bfloat16s into a register, and so wait for their loads."""
    if factor.dtype == tl.bfloat16:
        factor = factor.to(tl.uint16, bitcast=True).to(tl.uint32)
    return factor


@triton.jit
def _factor(stored, ENCODING):
    if stored.dtype == tl.uint32:
        stored = (stored << 16).to(tl.float32, bitcast=True)
    return packed.factor_value(ENCODING, stored).to(tl.float32)


@triton.jit
def _load_vector(start, inside, WIDTH: tl.constexpr, TILE):
    """Each weight is read once, so it should push nothing else out of L2."""
    vector = tl.load(start + along(0, WIDTH, 1), inside, 0, eviction_policy="evict_first")
    return vector.reshape(TILE.n, TILE.threads, WIDTH)


@triton.jit
def add(sums, loaded, values, ENCODING, TILE):
    """For each weight, its sums with one more step. `values` has each element of the span."""
    added = ()
    for each in tl.static_range(len(sums)):
        if not TILE.is_packed:
            total = _add_plain(sums[each], loaded[each], values)
        elif TILE.is_factored:
            total = add_factored(sums[each], loaded[each], values, ENCODING)
        else:
            total = _add_decoded(sums[each], loaded[each], values, ENCODING)
        added = added + (total,)
    return added


@triton.jit
def _add_plain(sums, weights, values):
    if weights.dtype == tl.bfloat16:  # a conversion takes three instructions for a pair
        weights = tl.inline_asm_elementwise(WIDEN_PAIR, "=r,=r,r", [weights], tl.float32, True, 2)
    columns = unstack(weights)
    for each in tl.static_range(len(values)):
        sums = fused_multiply_add(columns[each].to(tl.float32), values[each], sums)
    return sums


@triton.jit
def _add_decoded(sums, loaded, values, ENCODING):
    words, groups = loaded
    CODES: tl.constexpr = len(values) // len(groups)
    for group in tl.static_range(len(groups)):
        factors = [_factor(x, ENCODING) for x in groups[group]]
        for code in tl.static_range(group * CODES, (group + 1) * CODES):
            weights = packed.weights_of(packed.codes_of(ENCODING, words, code, 1, 1), factors)
            sums = fused_multiply_add(weights, values[code], sums)
    return sums


@triton.jit
def add_factored(sums, loaded, values, ENCODING):
    """scale * (codes . x) + bias * sum(x), in two instructions for each affine weight.

    A code is masked where it lies in its word, and read as a subnormal. The row is scaled up to
    match. If that overflows, or anything is not finite, the caller must start again.
    """
    words, groups = loaded
    CODES: tl.constexpr = len(values) // len(groups)
    for group in tl.static_range(len(groups)):
        dot, total = tl.zeros_like(sums), values[group * CODES]
        for code in tl.static_range(group * CODES, (group + 1) * CODES):
            dot = _add_code(dot, words, values[code], code * ENCODING.bits, ENCODING.bits)
            if code > group * CODES:
                total += values[code]
        scale, bias = [_factor(x, ENCODING) for x in groups[group]]
        sums = tl.fma(dot * 2.0 ** (149 - _ROW_EXPONENT), scale, sums)
        sums = fused_multiply_add(bias, total, sums)
    return sums


@triton.jit
def _add_code(dot, words, value, START: tl.constexpr, BITS: tl.constexpr):
    WORD: tl.constexpr = START // WORD_BITS
    SHIFT: tl.constexpr = START % WORD_BITS
    # One shift serves all the codes that lie too high.
    DOWN: tl.constexpr = 0 if SHIFT + BITS <= _LINEAR_BITS else 16
    word = words[WORD] >> DOWN
    if SHIFT + BITS > WORD_BITS:
        word |= words[WORD + 1] << WORD_BITS - DOWN
    code = (word & (1 << BITS) - 1 << SHIFT - DOWN).to(tl.float32, bitcast=True)
    return fused_multiply_add(code, value * 2.0 ** (_ROW_EXPONENT - SHIFT + DOWN), dot)


@triton.jit
def affine_weights(starts, k, inside, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr):
    """At any positions along K."""
    first, last = [
        tl.load(starts[0] + bit // WORD_BITS, inside, 0).to(tl.uint64)
        for bit in (k * BITS, k * BITS + (BITS - 1))
    ]
    codes = (last << WORD_BITS | first) >> (k * BITS % WORD_BITS).to(tl.uint64) & (1 << BITS) - 1
    factors = [tl.load(start + k // GROUP_SIZE, inside, 0).to(tl.float32) for start in starts[1:]]
    return packed.weights_of(codes.to(tl.uint32), factors)
