"""The kernels that follow a product over segments, to deal with bad indices and ranges.

A GPU cannot raise an error without making the caller wait. So these *poison* the results that have
no right value: they write NaN there, and only there. With nothing bad, each ends almost at once.
"""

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


@triton.jit
def poison(out, shape, elements, ranges, keys, faults, AXIS: tl.constexpr, TILE: tl.constexpr):
    """`out` has a matrix for each range of k, or for each step of m or n. A program takes TILE.

    `keys` are those of any groups. If the first flag of `faults` is set, every matrix is bad.
    """
    follow_earlier_kernels()
    matrix = below(along(tl.program_id(0).to(ranges.count.dtype) * TILE, TILE, 0), shape[0])
    if AXIS == "k":
        is_bad = read_range(ranges, matrix)[2]
    elif keys is not None:
        is_bad = is_void(read_keys(keys, matrix), keys)
    else:  # a step is bad if it lies in two ranges, or in one that leaves the axis
        claims = tl.zeros((TILE, 1), tl.int32)
        for number in range(tl.where(tl.load(faults + 1), ranges.count, 0)):
            start, stop, strays = read_range(ranges, at(number))
            covers = (start <= matrix.indices[0]) & (matrix.indices[0] < stop)
            claims += tl.where(covers, tl.where(strays, 2, 1), 0)
        is_bad = claims > 1
    if faults is not None:
        is_bad |= tl.load(faults)

    bad = Positions(matrix.indices, matrix.inside & is_bad)
    for first in range(0, tl.where(any_of(bad.inside), elements, 0), TILE):
        flat = along(first, TILE, 1)
        element = Positions(unravel(flat, shape[1:]), flat < elements)
        store(out, (bad, element), tl.full((TILE, TILE), float("nan"), tl.float32))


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
    rows = below(along(row, TILE.m, 0), shape[0])
    columns = below(along(column, TILE.n, 1), shape[1])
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
