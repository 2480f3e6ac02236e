"""Products of decays that differ from one key column to the next, for bfloat16.

They no longer leave the sum over a key's columns, so they must scale q and k. A pair of tokens
j < i first parts at one of six *levels*, where j is in the early half of a block of 2 to 64 tokens,
and i in the late half. The decays between them are j's up to the middle, times i's from there on.
So each level is one product of matrices, and no factor is over 1. Its left operand has q for late
tokens and k for early ones, so it gives Q @ K.T below the diagonal, and K @ K.T above.

A factor is a power of a sum of logarithms, which the tensor cores add up. No sum is subtracted.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fast_exp2, fast_log2
from steelkit._backends.cuda.portable.operands import along
from steelkit._backends.cuda.portable.recurrences.chunks import CHUNK, load_tokens

LEVELS = tl.constexpr(6)

# where(abs(x - middle) < radius, value, 0), for two halves at once. Integers would take five times
# as many instructions, and most of a level's.
WITHIN = tl.constexpr("""{
    .reg .b32 bits;
    sub.f16x2 bits, $2, $3;
    abs.f16x2 bits, bits;
    set.lt.u32.f16x2 bits, bits, $4;
    and.b32 $0, $1, bits;
}""")


@triton.jit
def load_logarithms(gamma, chunk, live, left, sizes, COLUMNS: tl.constexpr, LEAST: tl.constexpr):
    """To base 2. In float16, they make a factor off by under 2^-12."""
    logarithms = fast_log2(load_tokens(gamma, chunk, live, left, COLUMNS).to(tl.float32))
    is_inside = live[1].inside[:, None] & (along(left, COLUMNS, 1) < sizes.keys)
    return tl.where(is_inside, tl.maximum(logarithms, LEAST, tl.PropagateNan.ALL), 0.0)


@triton.jit
def only_from(first, count, square):
    """Row i of a square of halves keeps `count[i]` places, from `first[i]` on."""
    radius = count.to(tl.float32) * 0.5
    x, middle = along(0, CHUNK, 1).to(tl.float16), (first + radius - 0.5).to(tl.float16)
    arguments = (square, x, middle, radius.to(tl.float16))
    return tl.inline_asm_elementwise(WITHIN, "=r,r,r,r,r", arguments, square.dtype, True, 2)


@triton.jit
def spans(first, count, square, DTYPE: tl.constexpr):
    """Ones in those places, laid out as `square`, which comes from a product.

    Triton would make them in a layout of its own, and move them through shared memory. So they
    depend on `square`, by a zero that only LLVM can see.
    """
    zeros = square.to(tl.float32).to(tl.uint32, bitcast=True) >> 31 >> 1
    return only_from(first, count, (zeros + 1).to(tl.float32).to(DTYPE))


@triton.jit
def factors(first, count, logarithms, square):
    """For each token, the product of `count` decays from the `first` on."""
    return fast_exp2(tl.dot(spans(first, count, square, tl.float16), logarithms))


@triton.jit
def to_middle(i, level):
    """The first and the count of the decays between token i and the middle of its block."""
    start, stop = i >> level << level, (i >> level) + 1 << level
    first = tl.where(is_late(i, level), start, i + 1)
    return first, tl.where(is_late(i, level), i + 1, stop) - first


@triton.jit
def with_decay(m, level):
    """The first and the count of the tokens whose way to the middle has decay m."""
    start, stop = m >> level << level, (m >> level) + 1 << level
    first = tl.where(is_late(m, level), m, start)
    return first, tl.where(is_late(m, level), stop, m) - first


@triton.jit
def is_late(i, level):
    return (i >> level) & 1 == 1


@triton.jit
def other_half(i, level):
    """The first and the count of the tokens that part from token i at a level."""
    return (i >> level ^ 1) << level, tl.full((), 1, tl.int32) << level
