"""The loader of Affine weights: `scale * code + bias`, computed in registers and rounded once.

Codes are read in *units*: the fewest words that hold a whole number of them. That is one word for
2, 4 or 8 bits, and otherwise three or five. A block must start at a multiple of its size.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import Arithmetic, load_block
from steelkit._backends.cuda.versions import hide_origin
from steelkit._ir import formats

WORD_BITS = tl.constexpr(formats.WORD_BITS)
_TWO_TO_23 = tl.constexpr(0x4B000000)  # as a float32, whose last bit is then worth 1


@triton.constexpr_function
def unit_words(bits):
    return bits // math.gcd(bits, WORD_BITS.value)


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
    CODES: tl.constexpr = len(self.words) * WORD_BITS // self.bits  # in a unit
    GROUPS: tl.constexpr = (COLUMNS + self.group_size - 1) // self.group_size
    WIDE: tl.constexpr = ARITHMETIC.accumulator
    unit, group = column // CODES, column // self.group_size
    words = [load_block(x, batch, row, unit, ROWS, COLUMNS // CODES, False) for x in self.words]
    scales = load_block(self.scales, batch, row, group, ROWS, GROUPS, False)
    biases = load_block(self.biases, batch, row, group, ROWS, GROUPS, False)
    codes = _codes(words, self.bits, 0, 1, CODES).reshape(ROWS, GROUPS, COLUMNS // GROUPS)
    # An FMA, because the product alone may overflow where the weight does not.
    weights = tl.fma(codes.to(WIDE), scales.to(WIDE)[:, :, None], biases.to(WIDE)[:, :, None])
    return hide_origin(weights.to(ARITHMETIC.operand).reshape(ROWS, COLUMNS))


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
        # Four times as fast as a conversion instruction.
        return (code & (1 << BITS) - 1 | _TWO_TO_23).to(tl.float32, bitcast=True) - 2.0**23


class AffineLoader(NamedTuple):
    words: Any  # for each word of a unit, Matrices over the rows and the units
    scales: Any  # Matrices over the rows and the groups
    biases: Any
    bits: Any  # this and the rest are constants
    group_size: Any
    is_transposed: Any
    load: Any = _load
