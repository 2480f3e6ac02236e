"""A row function: a Fold for each stage, and then a map, on rows that stay in registers.

A program holds a tile of whole rows, or one *piece* of a long row. The pieces of a row are then a
cluster, which exchanges its carries through L2. So the inputs are read just once. With sums over
the rows, a program takes several tiles in turn, and stores one row of partial sums for them.

A tile of one row is a vector, and what is the same along it is a scalar. As a 1 x 1 tile, that
would have a layout of its own, which Triton may then give to the whole row.

Bound by memory bandwidth.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.portable.folds.carries import (
    FoldTile,
    from_bits,
    kept_positions,
    select,
    spread,
    to_bits,
)
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    digits,
    load,
    load_all,
    store,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

_CLUSTER_SIZE = ptx.CLUSTER_SIZE


class Rows(NamedTuple):
    """Their sizes, and how programs share them."""

    kept_shape: Any
    kept_count: Any
    reduced_shape: Any
    length: Any
    pieces: Any
    piece_length: Any
    turns: Any  # the tiles that a program takes; None for one
    cluster: Any  # the pieces, if they exchange carries; else 1
    exchange: Any  # uint64 (parts of all carries, rows, pieces)


@triton.jit
def rowwise(
    inputs,
    outputs,
    partials,
    rows,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
    STAGES: tl.constexpr,
):
    """`outputs` has the elements and the totals."""
    follow_earlier_kernels()
    group, piece = digits(tl.program_id(0).to(rows.length.dtype), (rows.pieces,))
    start = piece * rows.piece_length
    steps = (
        start + tl.arange(0, TILE.span) if TILE.kept == 1 else along(start, TILE.span, TILE.axis)
    )
    stop = tl.minimum(start + rows.piece_length, rows.length)
    reduced = Positions(unravel(steps, rows.reduced_shape), steps < stop)
    if rows.turns is None:
        groups = (_kept(group, rows, TILE), reduced)
        _tile(load_all(inputs, groups), outputs, rows, groups, group, piece, FOLDS, FUNCTION, TILE)
    else:
        first = _kept(group * rows.turns, rows, TILE)
        shared = load_all(inputs, (first, reduced))  # only those that all rows share are used
        like = reduced.inside & first.inside
        sums = [tl.zeros(like.shape, each.base.dtype.element_ty) for each in partials]
        last = tl.minimum((group + 1) * rows.turns, tl.cdiv(rows.kept_count, TILE.kept))
        for tile in tl.range(group * rows.turns, last, num_stages=STAGES):
            groups = (_kept(tile, rows, TILE), reduced)
            values = _load_others(inputs, groups, shared)
            terms = _tile(values, outputs, rows, groups, tile, piece, FOLDS, FUNCTION, TILE)
            sums = _add_terms(sums, terms, groups[0].inside)
        for each in tl.static_range(len(partials)):
            total = sums[each] if TILE.kept == 1 else tl.sum(sums[each], 1 - TILE.axis, True)
            store(partials[each], (at(group), reduced), total)


@triton.jit
def _kept(tile, rows, TILE: FoldTile):
    if TILE.kept == 1:
        return Positions(unravel(tile, rows.kept_shape), True)
    else:
        return kept_positions(tile, rows.kept_shape, rows.kept_count, TILE)


@triton.jit
def _load_others(inputs, groups, shared):
    values = ()
    for each in tl.static_range(len(inputs)):
        if len(inputs[each].strides) > 0 and len(inputs[each].strides[0]) > 0:
            values = values + (load(inputs[each], groups),)
        else:
            values = values + (shared[each],)
    return values


@triton.jit
def _add_terms(sums, values, inside):
    """The terms are the last of the values."""
    added = ()
    for each in tl.static_range(len(sums)):
        added = added + (sums[each] + tl.where(inside, values[len(values) - len(sums) + each], 0),)
    return added


@triton.jit
def _tile(
    given,
    outputs,
    rows,
    groups,
    tile,
    piece,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
):
    values = ()
    for each in tl.static_range(len(given)):
        values = values + (given[each],)
    values = FUNCTION(*_with_carries(values, rows, groups, tile, piece, FOLDS, TILE, 0))
    store_all(outputs[0], groups, values)
    first = Positions((0,), piece == 0)
    for each in tl.static_range(len(outputs[1])):
        store(outputs[1][each], (groups[0], first), values[len(outputs[0]) + each])
    return values


@triton.jit
def _with_carries(
    values, rows, groups, tile, piece, FOLDS: tl.constexpr, TILE: FoldTile, DONE: tl.constexpr
):
    """The values, and then the carries of each Fold. DONE counts the parts of earlier ones."""
    if FOLDS is None:
        return values
    else:
        carry = select(groups[1].inside, FOLDS.prologue(*values), FOLDS.identity())
        carry = spread(carry, groups[0].inside & groups[1].inside)
        if TILE.kept == 1:
            carry = tl.reduce(carry, 0, FOLDS.combine)
        else:
            carry = tl.reduce(carry, TILE.axis, FOLDS.combine, keep_dims=True)
        if rows.cluster > 1:
            words = rows.exchange + (DONE * rows.kept_count + tile) * rows.cluster
            carry = _across_cluster(carry, words, rows, piece, FOLDS)
        LATER: tl.constexpr = FOLDS.later
        return _with_carries(
            values + carry, rows, groups, tile, piece, LATER, TILE, DONE + len(carry)
        )


@triton.jit
def _across_cluster(carry, words, rows, piece, FOLDS: tl.constexpr):
    """Each piece combines those of all in the same order, so all get the same bits."""
    stride = rows.kept_count * rows.cluster
    for part in tl.static_range(len(carry)):
        tl.store(words + part * stride + piece, to_bits(carry[part]).to(tl.uint64))
    tl.inline_asm_elementwise(_cluster_barrier(rows.cluster), "=r", [], tl.int32, False, 1)
    total = _published(words, stride, carry)
    for other in tl.static_range(1, rows.cluster):
        total = FOLDS.combine(*total, *_published(words + other, stride, carry))
    return total


@triton.jit
def _published(words, stride, like):
    """In assembly, because Triton's pipeliner would move a load ahead of the barrier."""
    LOAD: tl.constexpr = "ld.relaxed.cluster.global.b64 $0, [$1];"
    carry = ()
    for part in tl.static_range(len(like)):
        word = tl.inline_asm_elementwise(LOAD, "=l,l", [words + part * stride], tl.uint64, False, 1)
        carry = carry + (from_bits(word.to(to_bits(like[part]).dtype), like[part].dtype),)
    return carry


@triton.constexpr_function
def _cluster_barrier(size):
    """By default, it orders the stores before it and the loads after it throughout the cluster."""
    return f"barrier.cluster.arrive; barrier.cluster.wait; mov.u32 $0, 0; {_CLUSTER_SIZE} {size}"
