"""Tiles of strided arrays of any rank.

A kernel sorts the axes into a few *groups*, such as kept and reduced, or batch, rows and columns.
One flat index runs through each group. It is a scalar, or one side of a tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Strided(NamedTuple):
    """That of an Iota has its offset as the base, and its dtype at the end of `nesting`."""

    base: Any  # a pointer, or the value of a scalar operand
    strides: Any  # a tuple for each group; empty, or missing at the end, if the group is broadcast
    nesting: Any  # the lengths of those tuples, as constants: see "Nesting" in versions.py


class Table(NamedTuple):
    """A whole array, for a user's function to index."""

    base: Any
    shape: Any
    strides: Any


class Positions(NamedTuple):
    """Where a program is in one group of axes."""

    indices: Any  # one for each axis
    inside: Any  # false past the end


@triton.jit
def digits(number, radices):
    """`number` in a mixed radix: the quotient that is left, and then a digit for each radix."""
    found = ()
    for place in tl.static_range(len(radices) - 1, -1, -1):
        found = (number % radices[place],) + found
        number = number // radices[place]
    return (number,) + found


@triton.jit
def unravel(flat, shape):
    return digits(flat, shape[1:])


@triton.jit
def along(start, SIZE: tl.constexpr, AXIS: tl.constexpr):
    """SIZE indices from `start`, along one axis of a two-dimensional tile."""
    return tl.expand_dims(start + tl.arange(0, SIZE), 1 - AXIS)


@triton.jit
def at(index):
    """One position, known to be inside, in a group of one axis."""
    return Positions((index,), True)


@triton.jit
def below(indices, size):
    """Positions in a group of one axis."""
    return Positions((indices,), indices < size)


@triton.jit
def any_of(flags):
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def clamp(value, least, greatest):
    return tl.minimum(tl.maximum(value, least), greatest)


@triton.jit
def offset(indices, strides):
    total = indices[0] * strides[0]
    for axis in tl.static_range(1, len(strides)):
        total = total + indices[axis] * strides[axis]
    return total


@triton.jit
def locate(operand, groups):
    pointer = operand.base
    for group in tl.static_range(len(operand.strides)):
        if len(operand.strides[group]) > 0:
            pointer = pointer + offset(groups[group].indices, operand.strides[group])
    return pointer


@triton.jit
def load(operand, groups):
    """Zero past the ends. A broadcast side of the tile has size 1, and so is read only once."""
    if operand.base.dtype.is_ptr():
        inside = True
        for group in tl.static_range(len(operand.strides)):
            if len(operand.strides[group]) > 0:
                inside = inside & groups[group].inside
        return tl.load(locate(operand, groups), inside, other=0)
    elif len(operand.nesting) > 0:
        return locate(operand, groups).to(operand.nesting[len(operand.nesting) - 1])
    else:
        return operand.base


@triton.jit
def load_all(operands, groups):
    return [load(operand, groups) for operand in operands]


@triton.jit
def in_place(groups, row):
    """For a write by index, there is one more group: the rows of the target. Row -1 is skipped."""
    if row is None:
        return groups
    else:
        return groups[0], groups[1], Positions((row,), row >= 0)


@triton.jit
def store(output, groups, value):
    inside = True
    for group in tl.static_range(len(groups)):
        inside = inside & groups[group].inside
    pointer, inside = tl.broadcast(locate(output, groups), inside)
    tl.store(pointer, value, inside)


@triton.jit
def store_all(outputs, groups, values):
    for number in tl.static_range(len(outputs)):
        store(outputs[number], groups, values[number])
