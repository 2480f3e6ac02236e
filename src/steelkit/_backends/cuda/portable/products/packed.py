"""The loader of quantized weights: `scale * code + bias`, computed in registers and rounded once.

Codes are read in *units*: the fewest words that hold a whole number of them. That is one word for
1, 2, 4 or 8 bits, and otherwise three or five. A block must start at a multiple of its size.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.float8 import from_float8
from steelkit._backends.cuda.portable.matrices import Arithmetic, load_block
from steelkit._backends.cuda.versions import hide_origin
from steelkit._ir import formats

WORD_BITS = tl.constexpr(formats.WORD_BITS)


@triton.constexpr_function
def unit_words(bits):
    return bits // math.gcd(bits, WORD_BITS.value)


@triton.constexpr_function
def unit_codes(bits):
    return WORD_BITS.value // math.gcd(bits, WORD_BITS.value)


@triton.jit
def _load(
    self, batch, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ARITHMETIC: Arithmetic
):
    if self.is_transposed:
        return tl.trans(_decode(self, batch, column, row, COLUMNS, ROWS, ARITHMETIC))
    else:
        return _decode(self, batch, row, column, ROWS, COLUMNS, ARITHMETIC)


@triton.jit
def _decode(
    self, batch, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ARITHMETIC: Arithmetic
):
    """A block in which the codes run along the rows."""
    CODES: tl.constexpr = unit_codes(self.bits)
    GROUPS: tl.constexpr = (COLUMNS + self.group_size - 1) // self.group_size
    unit, group = column // CODES, column // self.group_size
    words = [load_block(x, batch, row, unit, ROWS, COLUMNS // CODES, False) for x in self.words]
    stored = [load_block(x, batch, row, group, ROWS, GROUPS, False) for x in self.factors]
    factors = [factor_value(self, x).to(ARITHMETIC.accumulator)[:, :, None] for x in stored]
    codes = codes_of(self, words, 0, 1, CODES)
    weights = weights_of(codes.reshape(ROWS, GROUPS, COLUMNS // GROUPS), factors)
    return hide_origin(weights.to(ARITHMETIC.operand).reshape(ROWS, COLUMNS))


@triton.jit
def unstack(block):
    """A tuple of the slices along the last of three axes."""
    if block.shape[2] == 1:
        return (block.reshape(block.shape[0], block.shape[1]),)
    else:
        by_half = block.reshape(block.shape[0], block.shape[1], 2, block.shape[2] // 2)
        first, second = by_half.permute(0, 1, 3, 2).split()
        return unstack(first) + unstack(second)


@triton.jit
def factor_value(self, stored):
    if self.scales == "float":
        return stored
    elif self.scales == "e4m3":
        return from_float8(stored, tl.float8e4nv)
    else:  # the mantissa's top bit makes 2^-127 of the lowest exponent, and NaN of the highest
        bits = stored.to(tl.uint32) << 23
        bits = tl.where((stored == 0) | (stored == 255), bits | 1 << 22, bits)
        return bits.to(tl.float32, bitcast=True)


@triton.jit
def weights_of(codes, factors):
    """With an FMA, because the product alone may overflow where the weight does not."""
    if len(factors) == 2:
        return tl.fma(codes.to(factors[0].dtype), factors[0], factors[1])
    else:
        return codes.to(factors[0].dtype) * factors[0]


@triton.jit
def codes_of(self, words, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    """Every STEP-th code of each unit, along new axes, as float32."""
    WORD: tl.constexpr = FIRST * self.bits // WORD_BITS
    SHIFT: tl.constexpr = FIRST * self.bits % WORD_BITS
    if COUNT > 1:
        evens = codes_of(self, words, FIRST, 2 * STEP, COUNT // 2)
        return tl.join(evens, codes_of(self, words, FIRST + STEP, 2 * STEP, COUNT // 2))
    elif self.codes == "e4m3":
        return from_float8((words[WORD] >> SHIFT).to(tl.uint8), tl.float8e4nv).to(tl.float32)
    elif self.codes == "e2m1":  # one product moves the sign to the top, and the rest below 2^-124
        field = words[WORD] >> SHIFT // 16 * 16 & 15 << SHIFT % 16
        bits = field * (0x10400000 >> SHIFT % 16) & 0x81C00000
        return bits.to(tl.float32, bitcast=True) * 2.0**126
    elif SHIFT + self.bits > WORD_BITS:
        return _in_place(words[WORD] >> SHIFT | words[WORD + 1] << WORD_BITS - SHIFT, 0, self.bits)
    else:  # one shift serves all the codes that lie above a mantissa
        DOWN: tl.constexpr = 0 if SHIFT + self.bits <= 23 else 12
        return _in_place(words[WORD] >> DOWN, SHIFT - DOWN, self.bits)


@triton.jit
def _in_place(word, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """The code becomes part of a float's mantissa, where its last bit is worth 1.

    That is four times as fast as a conversion instruction, and needs no shift.
    """
    # An instruction takes one constant. A 1 that the compiler cannot see puts this in a register.
    exponent = tl.num_programs(2).to(tl.uint32) * (150 - SHIFT << 23)
    bits = word & (1 << BITS) - 1 << SHIFT | exponent
    return bits.to(tl.float32, bitcast=True) - 2.0 ** (23 - SHIFT)


class PackedLoader(NamedTuple):
    words: Any  # for each word of a unit, Matrices over the rows and the units
    factors: Any  # for the scales and any biases, Matrices over the rows and the groups
    codes: Any  # this and the rest are constants, and four are an Encoding's
    bits: Any
    group_size: Any
    scales: Any
    is_transposed: Any
    load: Any = _load
