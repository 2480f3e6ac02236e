"""One tile of a scan: the part that `sequential_scan` and `chained_scan` share.

A *step* counts along the scanned axis in the scan's own direction. Carries are only ever combined
earlier with later, so the operator need not commute.

Triton's scan is cheap only if each thread holds consecutive steps, and only a vector load along the
axis gives it those. So a tile can also be loaded as n strided *slices*, where slice s has the steps
`s::n`. Each thread then holds n consecutive steps (CUB's blocked arrangement) and scans them
serially. Only the threads' totals go through Triton's scan.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import FoldTile, last_of, select, spread
from steelkit._backends.cuda.portable.operands import Positions, along, load_all, store


class ScanMode(NamedTuple):
    seed: Any  # the function from `initial` to the first carry
    reverse: bool
    inclusive: bool
    slices: int


class Scanned(NamedTuple):
    """A tile's scan, as if nothing came before it. A result is `offsets` combined with a slice."""

    offsets: Any
    slices: Any
    total: Any
    operands: Any  # of the epilogue, for each slice; loaded first, to arrive during the scan


@triton.jit
def scan_tile(
    inputs,
    operands,
    kept,
    first,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    BOUNDED: tl.constexpr,
):
    """Steps past the end need no identity, since they affect only steps that are not stored."""
    steps = first + along(0, TILE.span // MODE.slices, TILE.axis) * MODE.slices
    loaded = ()
    for s in tl.static_range(MODE.slices):
        positions = _positions(steps + s, length, MODE, BOUNDED)
        loaded = loaded + (load_all(operands, (kept, positions)),)
    carry = _load(inputs, kept, steps, length, FOLD, MODE, BOUNDED)
    slices = (carry,)
    for s in tl.static_range(1, MODE.slices):
        later = _load(inputs, kept, steps + s, length, FOLD, MODE, BOUNDED)
        carry = spread(FOLD.combine(*carry, *later), later[0])
        slices = slices + (carry,)

    if MODE.slices == 1:
        inclusive = tl.associative_scan(carry, TILE.axis, FOLD.combine)
        return Scanned(FOLD.identity(), (inclusive,), last_of(inclusive, TILE.axis), loaded)
    else:
        PARTS: tl.constexpr = len(carry)
        pairs = carry + spread(FOLD.identity(), carry[0])
        pairs = tl.associative_scan(pairs, TILE.axis, FOLD.combine_pairs)
        return Scanned(pairs[PARTS:], slices, last_of(pairs[:PARTS], TILE.axis), loaded)


@triton.jit
def store_tile(
    outputs,
    before,
    scanned,
    kept,
    first,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    BOUNDED: tl.constexpr,
):
    """Store a Scanned, given the fold of all that came `before` it."""
    start = FOLD.combine(*before, *scanned.offsets)
    results = ()
    for s in tl.static_range(MODE.slices):
        carry = FOLD.combine(*start, *scanned.slices[s])
        values = FOLD.epilogue(*carry, *scanned.operands[s])
        results = results + (spread(values, scanned.slices[s][0]),)
    positions = _positions(along(first, TILE.span, TILE.axis), length, MODE, BOUNDED)
    for number in tl.static_range(len(outputs)):
        tile = _interleave([result[number] for result in results], 0, 1, TILE.axis)
        store(outputs[number], (kept, positions), tile)


@triton.jit
def _load(inputs, kept, steps, length, FOLD: tl.constexpr, MODE: ScanMode, BOUNDED: tl.constexpr):
    """An exclusive scan is the inclusive scan of the inputs, shifted by one step."""
    positions = _positions(steps, length, MODE, BOUNDED)
    if MODE.inclusive:
        carry = FOLD.prologue(*load_all(inputs, (kept, positions)))
    else:
        positions = Positions((_index(steps - 1, length, MODE),), positions.inside & (steps > 0))
        carry = FOLD.prologue(*load_all(inputs, (kept, positions)))
        carry = select(steps > 0, carry, FOLD.identity())
    return spread(carry, kept.inside & (steps >= 0))


@triton.jit
def _interleave(slices, FIRST: tl.constexpr, STRIDE: tl.constexpr, AXIS: tl.constexpr):
    """Every STRIDE-th slice from FIRST, as one tile, so that the store covers whole lines."""
    if len(slices) == STRIDE:
        return slices[FIRST]
    else:
        even = _interleave(slices, FIRST, 2 * STRIDE, AXIS)
        pairs = tl.join(even, _interleave(slices, FIRST + STRIDE, 2 * STRIDE, AXIS))
        if AXIS == 1:
            return pairs.reshape(even.shape[0], 2 * even.shape[1])
        else:
            return pairs.permute(0, 2, 1).reshape(2 * even.shape[0], even.shape[1])


@triton.jit
def _positions(steps, length, MODE: ScanMode, BOUNDED: tl.constexpr):
    return Positions((_index(steps, length, MODE),), steps < length if BOUNDED else True)


@triton.jit
def _index(steps, length, MODE: ScanMode):
    return length - 1 - steps if MODE.reverse else steps
