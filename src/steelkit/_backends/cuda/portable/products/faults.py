"""The kernels that follow a product over segments, to deal with bad indices and ranges.

A GPU cannot raise an error without making the caller wait. So these *spoil* the results that have
no right value: they write NaN there, and only there. With nothing bad, each ends almost at once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.indexing.grouping import is_void, read_keys
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    any_of,
    at,
    below,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products.gemm import add_partial_step
from steelkit._backends.cuda.portable.products.segments import read_range
from steelkit._backends.cuda.portable.products.tiles import ProductTile


class Target(NamedTuple):
    """Matrices that are each spoiled whole, or not at all. A program takes TILE of them."""

    out: Any  # Strided over the matrices, and then their two axes
    count: Any
    shape: Any
    elements: Any


@triton.jit
def spoil_void_rows(target, keys, faults, TILE: tl.constexpr):
    """The rows of each void key, or all rows if a key falls, which `faults` may tell."""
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
    """The rows in two ranges, or in one that leaves the axis. `list_segments` set `faults`."""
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
    TILE: ProductTile,
    ARITHMETIC: Arithmetic,
):
    """For groups along k whose keys were only said to be sorted.

    If a range has a hole, compute the products again without the void steps. If a key falls, write
    NaN. A program takes the same tile of every product.
    """
    follow_earlier_kernels()
    falls = tl.load(faults)
    program, across = tl.program_id(0).to(ranges.count.dtype), tl.cdiv(shape[1], TILE.n)
    row, column = program // across * TILE.m, program % across * TILE.n
    rows, columns = (
        below(along(row, TILE.m, 0), shape[0]),
        below(along(column, TILE.n, 1), shape[1]),
    )
    for number in range(tl.where(falls | tl.load(faults + 1), ranges.count, 0)):
        start, stop, _ = read_range(ranges, at(number))
        member = at(read_keys(keys, below(start, stop)) if IS_SPARSE else number)
        tile, start, stop = (member.indices, row, column), start * ranges.unit, stop * ranges.unit
        product = tl.zeros((TILE.m, TILE.n), ARITHMETIC.accumulator)
        for k in range(start // TILE.k * TILE.k, tl.where(falls, 0, stop), TILE.k):
            ks = k + tl.arange(0, TILE.k)
            steps = Positions((ks // ranges.unit,), (ks >= start) & (ks < stop))
            counts = steps.inside & ~is_void(read_keys(keys, steps), keys)
            product = add_partial_step(product, a, b, tile, k, counts, TILE, ARITHMETIC)
        if (start < stop) | (not IS_SPARSE):
            store(out, (member, rows, columns), tl.where(falls, float("nan"), product))
