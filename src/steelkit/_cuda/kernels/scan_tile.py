"""One tile of a scan: the part that `walking_scan` and `chained_scan` share.

A *step* counts along the scanned axis in the scan's own direction. Carries are only ever combined
earlier with later, so the operator need not commute.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._cuda.kernels.folds import FoldTile, select, spread
from steelkit._cuda.kernels.operands import Positions, along, load_all, store_all


class ScanMode(NamedTuple):
    seed: Any  # the function from `initial` to the first carry
    reverse: bool
    inclusive: bool


@triton.jit
def scan_tile(
    inputs,
    kept,
    first,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    BOUNDED: tl.constexpr,
):
    """The scan of the tile from step `first`, as if nothing came before it.

    What lies past the end is left as it comes: it can only reach positions that are not stored.
    """
    step = along(first, TILE.span, TILE.axis)
    inside = step < length if BOUNDED else True
    if MODE.inclusive:
        scanned = Positions((_index(step, length, MODE),), inside)
        carry = FOLD.prologue(*load_all(inputs, (kept, scanned)))
    else:
        scanned = Positions((_index(step - 1, length, MODE),), inside & (step > 0))
        carry = select(step > 0, FOLD.prologue(*load_all(inputs, (kept, scanned))), FOLD.identity())
    carry = spread(carry, kept.inside & (step >= 0))
    return tl.associative_scan(carry, TILE.axis, FOLD.combine)


@triton.jit
def store_tile(
    outputs,
    before,
    tile,
    kept,
    first,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    BOUNDED: tl.constexpr,
):
    """Store a scanned tile, given the fold of all that came `before` it."""
    step = along(first, TILE.span, TILE.axis)
    scanned = Positions((_index(step, length, MODE),), step < length if BOUNDED else True)
    store_all(outputs, (kept, scanned), FOLD.epilogue(*FOLD.combine(*before, *tile)))


@triton.jit
def _index(step, length, MODE: ScanMode):
    return length - 1 - step if MODE.reverse else step
