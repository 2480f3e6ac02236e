"""What follows a product over segments, for the indices and ranges that are bad.

A GPU cannot raise without making the caller wait, so it writes NaN where there is no right value,
and only there. With nothing bad, each kernel ends after a load or two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.indexing.grouping import is_void, read_keys
from steelkit._backends.cuda.portable.matrices import Arithmetic, multiply_add
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    any_of,
    at,
    below,
    load,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.segments import read_range

_MEND_DEPTH = tl.constexpr(32)


class Target(NamedTuple):
    """Matrices that are each spoiled whole, or not at all. A program looks after TILE of them."""

    out: Any  # Strided over the matrices, and then their two axes
    count: Any
    shape: Any
    elements: Any


@triton.jit
def spoil_void_rows(target, keys, faults, TILE: tl.constexpr):
    """The rows of each void key, or all rows if a key falls. `faults` holds those of the groups."""
    follow_earlier_kernels()
    step = _own_matrices(target, TILE)
    is_bad = is_void(read_keys(keys, step), keys)
    if len(faults) > 0:
        is_bad |= tl.load(faults[0])
    _spoil(target, step, is_bad, TILE)


@triton.jit
def spoil_members(target, ranges, TILE: tl.constexpr):
    """The product over each range of k that leaves the axis."""
    follow_earlier_kernels()
    member = _own_matrices(target, TILE)
    _spoil(target, member, read_range(ranges, member)[2], TILE)


@triton.jit
def spoil_rows(target, ranges, faults, TILE: tl.constexpr):
    """The rows in two ranges, or in one that leaves the axis. `faults` are `list_segments`'s."""
    follow_earlier_kernels()
    step = _own_matrices(target, TILE)
    claims = tl.zeros((TILE, 1), tl.int32)
    for number in range(tl.where(tl.load(faults + 1), ranges.count, 0)):
        start, stop, strays = read_range(ranges, at(number))
        covers = (start <= step.indices[0]) & (step.indices[0] < stop)
        claims += tl.where(covers, tl.where(strays, 2, 1), 0)
    _spoil(target, step, (claims > 1) | tl.load(faults), TILE)


@triton.jit
def _own_matrices(target, TILE: tl.constexpr):
    return below(along(tl.program_id(0).to(target.count.dtype) * TILE, TILE, 0), target.count)


@triton.jit
def _spoil(target, matrix, is_bad, TILE: tl.constexpr):
    bad = Positions(matrix.indices, matrix.inside & is_bad)
    for first in range(0, tl.where(any_of(bad.inside), target.elements, 0), TILE):
        flat = along(first, TILE, 1)
        element = Positions(unravel(flat, target.shape), flat < target.elements)
        store(target.out, (bad, element), tl.full((TILE, TILE), float("nan"), tl.float32))


@triton.jit
def mend_holes(
    a,
    b,
    out,
    shape,
    ranges,
    keys,
    faults,
    IS_SPARSE: tl.constexpr,
    TILE: tl.constexpr,
    ARITHMETIC: Arithmetic,
):
    """For groups along k whose keys were only said to be sorted: if one had a hole, the products
    again without the void steps; or NaN, if a key falls. A program takes one tile of each.
    """
    follow_earlier_kernels()
    falls = tl.load(faults)
    program, across = tl.program_id(0).to(ranges.count.dtype), tl.cdiv(shape[1], TILE)
    rows = below(along(program // across * TILE, TILE, 0), shape[0])
    columns = below(along(program % across * TILE, TILE, 1), shape[1])
    for number in range(tl.where(falls | tl.load(faults + 1), ranges.count, 0)):
        start, stop, _ = read_range(ranges, at(number))
        member = at(read_keys(keys, below(start, stop)) if IS_SPARSE else number)
        start, stop = start * ranges.unit, stop * ranges.unit
        product = tl.zeros((TILE, TILE), ARITHMETIC.accumulator)
        for first in range(start, tl.where(falls, start, stop), _MEND_DEPTH):
            across_a = _live_depth(along(first, _MEND_DEPTH, 1), stop, ranges.unit, keys)
            down_b = _live_depth(along(first, _MEND_DEPTH, 0), stop, ranges.unit, keys)
            a_block, b_block = load(a, (member, rows, across_a)), load(b, (member, down_b, columns))
            product = multiply_add(a_block, b_block, product, ARITHMETIC)
        if (start < stop) | (not IS_SPARSE):
            store(out, (member, rows, columns), tl.where(falls, float("nan"), product))


@triton.jit
def _live_depth(depth, stop, unit, keys):
    key = read_keys(keys, Positions((depth // unit,), depth < stop))
    return Positions((depth,), (depth < stop) & ~is_void(key, keys))
