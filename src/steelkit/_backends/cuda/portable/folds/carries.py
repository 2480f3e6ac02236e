"""Carries: tuples of tiles, on which a Fold's functions work.

A tile has kept positions along one axis and folded ones along the other. Whichever are closer in
memory take the last axis, along which Triton lays out neighbouring threads.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class FoldTile(NamedTuple):
    kept: int
    span: int  # positions that are folded together
    axis: int  # of the tile, along which those lie


@triton.jit
def spread(carry, like):
    """Every part with the shape of `like`, even one that is constant or broadcast."""
    parts = ()
    for part in tl.static_range(len(carry)):
        parts = parts + (tl.broadcast_to(carry[part], like.shape),)
    return parts


@triton.jit
def select(condition, chosen, otherwise):
    carry = ()
    for part in tl.static_range(len(chosen)):
        carry = carry + (tl.where(condition, chosen[part], otherwise[part]),)
    return carry


@triton.jit
def to_bits(value):
    """The bits of any value, as uint32 or uint64."""
    WIDTH: tl.constexpr = value.dtype.primitive_bitwidth
    if WIDTH == 64:
        return value.to(tl.uint64, bitcast=True)
    elif WIDTH == 32:
        return value.to(tl.uint32, bitcast=True)
    else:
        return value.to(tl.uint32)


@triton.jit
def from_bits(bits, DTYPE: tl.constexpr):
    return bits.to(DTYPE, bitcast=DTYPE.primitive_bitwidth >= 32)


@triton.jit
def last_of(carry, AXIS: tl.constexpr):
    """The last position along AXIS, which Triton cannot index: a sum of its bits and zeros."""
    SIZE: tl.constexpr = carry[0].shape[AXIS]
    is_last = tl.expand_dims(tl.arange(0, SIZE) == SIZE - 1, 1 - AXIS)
    return [
        from_bits(tl.sum(tl.where(is_last, to_bits(part), 0), AXIS, keep_dims=True), part.dtype)
        for part in carry
    ]
