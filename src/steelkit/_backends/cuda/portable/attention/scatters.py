"""Adds a tile's terms into the gradient of an operand or a mask, with the same bits in any order.

Scores that are known to fall on one element are first summed within the tile. A first pass then
finds each element's *unit*: the power of two in its largest term. A second adds the terms, as
fixed-point numbers of that unit, in a few int64 *limbs*. Maxima and sums of integers are exact, so
the order of the atomics leaves no trace. A term that is not finite makes the unit infinite, and the
first limb then has a bit for each sign of infinity that was met. NaN sets both.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.scores import positions_of
from steelkit._backends.cuda.portable.attention.unseen import reaches_infinity
from steelkit._backends.cuda.portable.operands import Positions, along

PLUS, MINUS = tl.constexpr(1), tl.constexpr(2)


class Totals(NamedTuple):
    """Arrays shaped like the gradient, which begin as zeros."""

    units: Any
    limbs: Any  # from the highest; none in the first pass
    strides: Any


class Read(NamedTuple):
    function: Any  # as in a Scatter
    by_distance: bool  # its indices are the same along each diagonal
    limb_bits: int  # the rest of a limb is room for the sum


@triton.jit
def scatter_tile(work, rows, first_key, products, weights, excess, READS: tl.constexpr):
    key = along(first_key, products.shape[1], 1)
    scores = products * work.scale
    arguments = (
        positions_of(work.layout, rows, key)
        + work.rules.operands
        + (scores, rows.indices[2].to(tl.int32))
    )
    counts = rows.inside & (weights != 0)
    for number in tl.static_range(len(READS)):
        found = READS[number].function(*arguments)
        terms = tl.where(counts, weights * excess * found[0], 0.0)
        if READS[number].by_distance:
            _add_diagonals(work, rows, work.scatters[number], terms, first_key, READS[number])
        else:
            _add(work.scatters[number], terms, found[1:], READS[number].limb_bits)


@triton.jit
def _add_diagonals(work, rows, totals, terms, first_key, READ: Read):
    """Each row is rotated by its number, so that a column holds diagonals that lie KEYS apart."""
    ROWS: tl.constexpr = terms.shape[0]
    KEYS: tl.constexpr = terms.shape[1]
    reached = along(0, ROWS, 0) + along(0, KEYS, 1)
    rotated = tl.gather(terms, reached % KEYS, 1)
    batch, head, _ = rows.indices
    top = Positions((batch, head, work.first_row), True)
    for wrap in tl.static_range((ROWS + KEYS - 2) // KEYS + 1):
        key = along(first_key - wrap * KEYS, KEYS, 1)  # where the diagonals meet the top row
        unread = (terms, key.to(tl.int32))
        found = READ.function(*positions_of(work.layout, top, key), *work.rules.operands, *unread)
        _add(totals, tl.where(reached // KEYS == wrap, rotated, 0.0), found[1:], READ.limb_bits)


@triton.jit
def _add(totals, terms, indices, LIMB_BITS: tl.constexpr):
    """A position that does not exist has a term of 0, and its indices may be out of range."""
    place = tl.zeros((1, 1), tl.int32)
    for axis in tl.static_range(len(indices)):
        place = place + indices[axis] * totals.strides[axis]
    for axis in tl.static_range(2):
        if place.shape[axis] == 1:
            terms = tl.sum(terms, axis, keep_dims=True)

    if len(totals.limbs) == 0:
        bits = _unit_bits(terms)
        units = totals.units.to(tl.pointer_type(bits.dtype))
        tl.atomic_max(units + place, bits, terms != 0, sem="relaxed")
    else:
        unit = tl.load(totals.units + place, terms != 0, other=1)
        signs = tl.where(reaches_infinity(terms, 1), PLUS, 0)
        signs |= tl.where(reaches_infinity(terms, -1), MINUS, 0)
        tl.atomic_or(totals.limbs[0] + place, signs.to(tl.int64), signs != 0, sem="relaxed")
        rest = tl.where(unit < float("inf"), terms / unit, 0.0)
        for limb in tl.static_range(len(totals.limbs)):
            rest *= 2.0**LIMB_BITS
            digit = rest.to(tl.int64)
            tl.atomic_add(totals.limbs[limb] + place, digit, digit != 0, sem="relaxed")
            rest -= digit.to(rest.dtype)


@triton.jit
def _unit_bits(terms):
    """A float's exponent field alone, and that of the least normal number if it is subnormal."""
    if terms.dtype == tl.float64:
        return tl.maximum(terms.to(tl.int64, bitcast=True) & (0x7FF << 52), 1 << 52)
    else:
        return tl.maximum(terms.to(tl.int32, bitcast=True) & (0xFF << 23), 1 << 23)
