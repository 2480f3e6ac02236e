"""Keeps a NaN or an infinity away from the rows that do not see it.

A hidden score has a weight of 0, but the tensor cores still multiply that by the key's values, and
0 times NaN is NaN. Checking every block would slow every call. So a kernel checks only a tile's
finished sums, and if one is not finite computes the tile again, *carefully*:

- each block's non-finite elements are replaced by zeros, which gives the bits of finite data;
- the rows that do see them get them back from two more products, one for each sign. Each counts the
  seen elements that are NaN or that infinity. A sum with a count gains the infinity, so one with
  both counts becomes NaN.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import any_of
from steelkit._backends.cuda.versions import hide_origin


@triton.jit
def is_finite(values):
    return tl.abs(values) < float("inf")


@triton.jit
def needs_redo(sums, rows):
    """Whether any sum is not finite. Its barrier also orders the stores before and after it."""
    return any_of(rows.inside & ~is_finite(sums))


@triton.jit
def is_seen(scores):
    return scores != float("-inf")


@triton.jit
def finite_part(block):
    if block.dtype.is_floating():
        block = tl.where(is_finite(block), block, 0)
    return block


@triton.jit
def reaches_infinity(block, sign):
    """Whether an element is the infinity of this sign, or NaN."""
    return ~(block * sign < float("inf"))


@triton.jit
def with_infinity(sums, counts, sign):
    return tl.where(counts == 0, sums, sums + sign * float("inf"))


@triton.jit
def add_non_finite(sums, seen, LOAD: tl.constexpr, arguments):
    """Adds the non-finite elements of the block LOAD(*arguments) to the rows that have seen them.

    The block is loaded for each product: to keep it would take registers from the whole kernel.
    """
    DTYPE: tl.constexpr = tl.float64 if sums.dtype == tl.float64 else tl.bfloat16
    left = hide_origin(tl.where(seen, 1.0, 0.0).to(DTYPE))
    for side in tl.range(2, num_stages=1, disable_licm=True):
        sign = tl.cast(1 - 2 * side, sums.dtype)
        is_marked = reaches_infinity(LOAD(*arguments).to(sums.dtype), sign)
        marks = hide_origin(tl.where(is_marked, 1.0, 0.0).to(DTYPE))
        sums = with_infinity(sums, tl.dot(left, marks, None, "ieee", out_dtype=sums.dtype), sign)
    return sums
