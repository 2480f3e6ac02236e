"""A row function: a Fold for each stage, and then a map, on rows that stay in registers.

A program holds a tile of whole rows, or one *piece* of a long row. The pieces of a row are then a
cluster, which exchanges its carries through L2. So the inputs are read just once. With sums over
the rows, a program takes several tiles in turn, and stores one row of partial sums for them.

Bound by memory bandwidth.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.portable.folds.carries import FoldTile, kept_positions, select, spread
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    digits,
    load,
    store,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

_CLUSTER_SIZE = ptx.CLUSTER_SIZE


@triton.jit
def rowwise(
    inputs,
    outputs,
    partials,
    exchange,
    kept_shape,
    kept_count,
    reduced_shape,
    length,
    pieces,
    piece_length,
    turns,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
    CLUSTER: tl.constexpr,
    STAGES: tl.constexpr,
):
    """`outputs` has the elements and the totals. `turns` is None if a program takes one tile."""
    follow_earlier_kernels()
    group, piece = digits(tl.program_id(0).to(length.dtype), (pieces,))
    steps = along(piece * piece_length, TILE.span, TILE.axis)
    stop = tl.minimum((piece + 1) * piece_length, length)
    reduced = Positions(unravel(steps, reduced_shape), steps < stop)
    if turns is None:
        kept = kept_positions(group, kept_shape, kept_count, TILE)
        _tile(
            inputs, outputs, exchange, (kept, reduced), group, piece, FOLDS, FUNCTION, TILE, CLUSTER
        )
    else:
        like = (along(0, TILE.kept, 1 - TILE.axis) >= 0) & reduced.inside
        sums = [tl.zeros(like.shape, each.base.dtype.element_ty) for each in partials]
        last = tl.minimum((group + 1) * turns, tl.cdiv(kept_count, TILE.kept))
        for tile in tl.range(group * turns, last, num_stages=STAGES):
            kept = kept_positions(tile, kept_shape, kept_count, TILE)
            terms = _tile(
                inputs,
                outputs,
                exchange,
                (kept, reduced),
                tile,
                piece,
                FOLDS,
                FUNCTION,
                TILE,
                CLUSTER,
            )
            sums = _add_terms(sums, terms, kept.inside, TILE)
        for each in tl.static_range(len(partials)):
            total = tl.sum(sums[each], 1 - TILE.axis, keep_dims=True)
            store(partials[each], (at(group), reduced), total)


@triton.jit
def _add_terms(sums, values, inside, TILE: FoldTile):
    """The terms are the last of the values."""
    added = ()
    for each in tl.static_range(len(sums)):
        term = values[len(values) - len(sums) + each]
        added = added + (sums[each] + (term if TILE.kept == 1 else tl.where(inside, term, 0)),)
    return added


@triton.jit
def _tile(
    inputs,
    outputs,
    exchange,
    groups,
    tile,
    piece,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
    CLUSTER: tl.constexpr,
):
    place = (exchange, tile, piece)
    values = ()
    for each in tl.static_range(len(inputs)):
        values = values + (load(inputs[each], groups),)
    values = FUNCTION(*_with_carries(values, groups, place, FOLDS, TILE, CLUSTER, 0))
    store_all(outputs[0], groups, values)
    first = Positions((0,), piece == 0)
    for each in tl.static_range(len(outputs[1])):
        store(outputs[1][each], (groups[0], first), values[len(outputs[0]) + each])
    return values


@triton.jit
def _with_carries(
    values,
    groups,
    place,
    FOLDS: tl.constexpr,
    TILE: FoldTile,
    CLUSTER: tl.constexpr,
    DONE: tl.constexpr,
):
    """The values, and then the carries of each Fold. DONE counts the parts of earlier ones."""
    if FOLDS is None:
        return values
    else:
        carry = select(groups[1].inside, FOLDS.prologue(*values), FOLDS.identity())
        carry = spread(carry, groups[0].inside & groups[1].inside)
        carry = tl.reduce(carry, TILE.axis, FOLDS.combine, keep_dims=True)
        if CLUSTER > 1:
            carry = _across_cluster(carry, place, FOLDS, TILE, CLUSTER, DONE)
        LATER: tl.constexpr = FOLDS.later
        return _with_carries(values + carry, groups, place, LATER, TILE, CLUSTER, DONE + len(carry))


@triton.jit
def _across_cluster(
    carry, place, FOLDS: tl.constexpr, TILE: FoldTile, CLUSTER: tl.constexpr, DONE: tl.constexpr
):
    """Each piece combines those of all in the same order, so all get the same bits."""
    exchange, tile, piece = place
    rows = along(tile * TILE.kept, TILE.kept, 1 - TILE.axis) * CLUSTER
    for part in tl.static_range(len(carry)):
        tl.store(exchange[DONE + part] + rows + piece, carry[part])
    tl.inline_asm_elementwise(_cluster_barrier(CLUSTER), "=r", [], tl.int32, False, 1)
    found = ()
    for part in tl.static_range(len(carry)):
        pointers = exchange[DONE + part] + rows + along(0, CLUSTER, TILE.axis)
        found = found + (tl.load(pointers, volatile=True),)
    return tl.reduce(found, TILE.axis, FOLDS.combine, keep_dims=True)


@triton.constexpr_function
def _cluster_barrier(size):
    """By default, it orders the stores before it and the loads after it throughout the cluster."""
    return f"barrier.cluster.arrive; barrier.cluster.wait; mov.u32 $0, 0; {_CLUSTER_SIZE} {size}"
