"""A single-pass scan with look-back and a program for each tile, for scans that are few or long.

The tiles of an axis are the leaves of a tree in which a node has RADIX children. Each program
publishes its tile's total, and a node's last child also publishes the node's. A tile's prefix is
the fold of its earlier siblings, its parent's earlier siblings, and so on up. That order is fixed,
so the bits do not depend on which program finishes first, and rounding errors grow only with the
height of the tree. Publishing a total never waits for a higher level, so the waits form no chain.

Bound by memory bandwidth, while enough programs are resident to hide the waits.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import (
    FoldTile,
    from_bits,
    kept_positions,
    last_of,
    select,
    spread,
    to_bits,
)
from steelkit._backends.cuda.portable.folds.scan_tile import ScanMode, scan_tile, store_tile
from steelkit._backends.cuda.portable.operands import along, digits, load_all
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

# A status word holds 32 bits of a carry under this flag, so the two arrive together.
_READY = tl.constexpr(1 << 32)


@triton.jit
def chained_scan(
    inputs,
    initial,
    operands,
    outputs,
    status,
    plane,
    levels,
    kept_shape,
    kept_count,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    RADIX: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """`status` starts as zeros: a counter, then `plane` words for every 32 bits of the carry."""
    follow_earlier_kernels()
    # Programs take tiles in the order in which they start, so none waits for an unstarted one.
    work_tile = tl.atomic_add(status, 1, sem="relaxed").to(length.dtype)
    kept_tiles = tl.cdiv(kept_count, TILE.kept)
    number, kept_tile = digits(work_tile, (kept_tiles,))
    kept = kept_positions(kept_tile, kept_shape, kept_count, TILE)
    seed = MODE.seed(*load_all(initial, (kept,)))
    words = status + 1 + kept_tile * (plane // kept_tiles) + along(0, TILE.kept, 1 - TILE.axis)
    streams, tree = (inputs, operands, outputs), (words, plane, levels)
    # A bounds check that may fall inside a vector narrows every load, so whole tiles skip it.
    if RAGGED and (number + 1) * TILE.span <= length:
        _scan(*streams, seed, tree, kept, number, length, FOLD, TILE, MODE, RADIX, False)
    else:
        _scan(*streams, seed, tree, kept, number, length, FOLD, TILE, MODE, RADIX, True)


@triton.jit
def _scan(
    inputs,
    operands,
    outputs,
    seed,
    tree,
    kept,
    number,
    length,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    MODE: ScanMode,
    RADIX: tl.constexpr,
    BOUNDED: tl.constexpr,
):
    first = number * TILE.span
    tile = scan_tile(inputs, operands, kept, first, length, FOLD, TILE, MODE, BOUNDED)
    earlier = _look_back(*tree, tile.total, number, tl.cdiv(length, TILE.span), FOLD, TILE, RADIX)
    if TILE.kept == 1:
        # As scalars, since Triton would impose a tensor's layout on the whole tile.
        earlier = [from_bits(tl.sum(to_bits(part)), part.dtype) for part in earlier]
    before = FOLD.combine(*seed, *earlier)
    store_tile(outputs, before, tile, kept, first, length, FOLD, TILE, MODE, BOUNDED)


@triton.jit
def _look_back(
    words,
    plane,
    levels,
    total,
    node,
    nodes,
    FOLD: tl.constexpr,
    TILE: FoldTile,
    RADIX: tl.constexpr,
):
    """Publish the `total` of leaf `node`, and return the fold of the leaves before it."""
    child = along(0, RADIX, TILE.axis)
    earlier = spread(FOLD.identity(), words)
    completes_node = True
    for _ in range(levels):
        if completes_node:
            _publish(words + node * TILE.kept, plane, spread(FOLD.combine(*earlier, *total), words))
        place = node % RADIX
        siblings = _await(words + (node - place + child) * TILE.kept, plane, child < place, total)
        siblings = select(child < place, siblings, FOLD.identity())
        folded = last_of(tl.associative_scan(siblings, TILE.axis, FOLD.combine), TILE.axis)
        earlier = spread(FOLD.combine(*folded, *earlier), words)

        completes_node = completes_node & (place == RADIX - 1)
        words += nodes * TILE.kept
        node = node // RADIX
        nodes = tl.cdiv(nodes, RADIX)
    return earlier


@triton.jit
def _publish(words, plane, carry):
    for part in tl.static_range(len(carry)):
        bits = to_bits(carry[part])
        for piece in tl.static_range(bits.dtype.primitive_bitwidth // 32):
            word = (bits >> 32 * piece).to(tl.uint32).to(tl.int64) | _READY
            tl.atomic_xchg(words, word, sem="relaxed")
            words += plane


@triton.jit
def _await(words, plane, wanted, like):
    """The carries at `words`, with the dtypes of `like`, once the wanted ones are published."""
    found = _read(words, plane, wanted, like)
    while not _are_ready(found):
        found = _read(words, plane, wanted, like)
    carry = ()
    for part in tl.static_range(len(like)):
        bits = found[part][0].to(tl.uint32)
        if len(found[part]) == 2:
            bits = bits.to(tl.uint64) | found[part][1].to(tl.uint64) << 32
        carry = carry + (from_bits(bits, like[part].dtype),)
    return carry


@triton.jit
def _read(words, plane, wanted, like):
    """The one or two words of each part. All the loads are issued before any is used."""
    found = ()
    for part in tl.static_range(len(like)):
        pieces = ()
        for _ in tl.static_range((like[part].dtype.primitive_bitwidth + 31) // 32):
            pieces = pieces + (tl.load(words, wanted, other=_READY, volatile=True),)
            words += plane
        found = found + (pieces,)
    return found


@triton.jit
def _are_ready(found):
    flags = found[0][0]
    for part in tl.static_range(len(found)):
        for piece in tl.static_range(len(found[part])):
            flags &= found[part][piece]
    return tl.min((flags >> 32).to(tl.int32)) != 0
