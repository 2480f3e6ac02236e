"""Blocks of quantized weights, unpacked in registers: `scale * code + bias`, rounded once.

Here a *line* is a row of words. Its codes are read in *units*: the fewest words that hold a whole
number of them, which is one word for 2, 4 or 8 bits, and otherwise three or five.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import Arithmetic, hide_origin, load_block
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._ir import formats

WORD_BITS = tl.constexpr(formats.WORD_BITS)
_TWO_TO_23 = tl.constexpr(0x4B000000)  # as a float32, whose last bit then counts ones


class Packed(NamedTuple):
    words: Any  # Matrices over lines and units, for each word of a unit
    scales: Any  # Matrices over lines and groups
    biases: Any


@triton.constexpr_function
def unit_words(bits):
    return bits // math.gcd(bits, WORD_BITS.value)


@triton.jit
def unpack_block(packed, batch, depth, column, TILE: ProductTile, ARITHMETIC: Arithmetic):
    """A block of `b`, whose lines are its columns if it is transposed."""
    if TILE.b_transposed:
        return tl.trans(_lines(packed, batch, column, depth, TILE.n, TILE.k, TILE, ARITHMETIC))
    else:
        return _lines(packed, batch, depth, column, TILE.k, TILE.n, TILE, ARITHMETIC)


@triton.jit
def _lines(
    packed,
    batch,
    line,
    start,
    LINES: tl.constexpr,
    LENGTH: tl.constexpr,
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
):
    CODES: tl.constexpr = len(packed.words) * WORD_BITS // TILE.bits  # in a unit
    GROUPS: tl.constexpr = (LENGTH + TILE.group_size - 1) // TILE.group_size
    WIDE: tl.constexpr = ARITHMETIC.accumulator
    unit, group = start // CODES, start // TILE.group_size
    words = [load_block(x, batch, line, unit, LINES, LENGTH // CODES, False) for x in packed.words]
    scales = load_block(packed.scales, batch, line, group, LINES, GROUPS, False)
    biases = load_block(packed.biases, batch, line, group, LINES, GROUPS, False)
    codes = _codes(words, TILE.bits, 0, 1, CODES).reshape(LINES, GROUPS, LENGTH // GROUPS)
    # Fused, since the product alone may overflow where the weight does not.
    weights = tl.fma(codes.to(WIDE), scales.to(WIDE)[:, :, None], biases.to(WIDE)[:, :, None])
    return hide_origin(weights.to(ARITHMETIC.operand).reshape(LINES, LENGTH))


@triton.jit
def _codes(words, BITS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    """Every STEP-th code of each unit, along new axes, as float32."""
    if COUNT > 1:
        evens = _codes(words, BITS, FIRST, 2 * STEP, COUNT // 2)
        return tl.join(evens, _codes(words, BITS, FIRST + STEP, 2 * STEP, COUNT // 2))
    else:
        WORD: tl.constexpr = FIRST * BITS // WORD_BITS
        SHIFT: tl.constexpr = FIRST * BITS % WORD_BITS
        code = words[WORD] >> SHIFT
        if SHIFT + BITS > WORD_BITS:
            code |= words[WORD + 1] << WORD_BITS - SHIFT
        # A conversion instruction has a quarter of the speed.
        return (code & (1 << BITS) - 1 | _TWO_TO_23).to(tl.float32, bitcast=True) - 2.0**23
