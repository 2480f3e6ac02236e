"""The scales of a product's blocks of K, by which each step's sums are multiplied."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, at, locate
from steelkit._ir.problems import products

SCALED_BLOCK = tl.constexpr(products.SCALED_BLOCK)


class BlockScales(NamedTuple):
    a: Any  # Strided over the batch, the rows and the blocks
    b: Any  # likewise, with columns or blocks of them for rows
    blocks: Any
    columns: Any  # that share a scale: a constant


@triton.jit
def locate_scales(scales, batch, rows, columns, k, sizes, COLUMNS: tl.constexpr):
    """Pointers to those of `a` and of `b`. Any position past an end has the last one's.

    COLUMNS is the scales' own: see "Lost constants" in versions.py.
    """
    block = tl.minimum(k // SCALED_BLOCK, scales.blocks - 1)
    rows, columns = tl.minimum(rows, sizes.m - 1), tl.minimum(columns, sizes.n - 1)
    of_a = locate(scales.a, (Positions(batch, True), at(rows), at(block)))
    return of_a, locate(scales.b, (Positions(batch, True), at(columns // COLUMNS), at(block)))
