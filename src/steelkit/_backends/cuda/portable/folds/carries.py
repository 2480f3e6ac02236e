"""Carries: tuples of tiles, on which a Fold's functions work.

A tile has kept positions along one axis and folded ones along the other. Triton puts neighbouring
threads along the last axis, so that axis gets the positions with the smaller stride in memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, along, unravel


class FoldTile(NamedTuple):
    kept: int  # positions that are independent
    span: int  # positions that are folded together
    axis: int  # the tile's folded axis


@triton.jit
def kept_positions(kept_tile, kept_shape, kept_count, TILE: FoldTile):
    flat = along(kept_tile * TILE.kept, TILE.kept, 1 - TILE.axis)
    return Positions(unravel(flat, kept_shape), flat < kept_count)


@triton.jit
def spread(carry, like):
    """The carry, with every part broadcast to the shape of `like`."""
    parts = ()
    for part in tl.static_range(len(carry)):
        parts = parts + (tl.broadcast(carry[part], like)[0],)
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
    """The last position along AXIS. Triton cannot index a tile, so this sums the masked bits."""
    SIZE: tl.constexpr = carry[0].shape[AXIS]
    is_last = tl.expand_dims(tl.arange(0, SIZE) == SIZE - 1, 1 - AXIS)
    return [
        from_bits(tl.sum(tl.where(is_last, to_bits(part), 0), AXIS, keep_dims=True), part.dtype)
        for part in carry
    ]
