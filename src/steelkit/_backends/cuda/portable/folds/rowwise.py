"""A row function: a Fold for each stage, and then a map, on rows that stay in registers.

A program holds a tile of whole rows, or one *piece* of a long row. The pieces of a row are then a
cluster, which exchanges its carries. So the inputs are read just once. A program may take several
tiles in turn, and load the next while it waits. It stores one row of partial sums for them all.

A tile of one row is a vector, and what is the same along it is a scalar. As a 1 x 1 tile, that
would have a layout of its own, which Triton may then give to the whole row.

Bound by memory bandwidth.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import (
    FoldTile,
    kept_positions,
    select,
    spread,
)
from steelkit._backends.cuda.portable.folds.exchange import combine_across, open_mailboxes
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    digits,
    load_all,
    store,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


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
    words: Any  # of all the carries


@triton.jit
def rowwise(
    first_program,
    inputs,
    outputs,
    partials,
    rows,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
    STAGES: tl.constexpr,
):
    """`outputs` has the elements, and the totals of each piece."""
    if rows.cluster > 1:
        open_mailboxes(rows.cluster, rows.words)
    follow_earlier_kernels()
    program = (tl.program_id(0) - first_program).to(rows.length.dtype)
    group, piece = digits(program, (rows.pieces,))
    start = piece * rows.piece_length
    steps = (
        start + tl.arange(0, TILE.span) if TILE.kept == 1 else along(start, TILE.span, TILE.axis)
    )
    stop = tl.minimum(start + rows.piece_length, rows.length)
    indices = unravel(steps, rows.reduced_shape)
    # With nothing to store, arithmetic is the limit, and masks would be a fifth of it.
    if len(outputs[0]) + len(partials) == 0 and stop - start == TILE.span:
        reduced = Positions(indices, tl.full(steps.shape, True, tl.int1))
        _tiles(
            inputs, outputs, partials, rows, group, piece, reduced, FOLDS, FUNCTION, TILE, STAGES
        )
    else:
        reduced = Positions(indices, steps < stop)
        _tiles(
            inputs, outputs, partials, rows, group, piece, reduced, FOLDS, FUNCTION, TILE, STAGES
        )


@triton.jit
def _tiles(
    inputs,
    outputs,
    partials,
    rows,
    group,
    piece,
    reduced,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
    STAGES: tl.constexpr,
):
    first = group if rows.turns is None else group * rows.turns
    groups = (_kept(first, rows, TILE), reduced)
    given = load_all(inputs, groups)  # in a loop, only those that all rows share are used
    if rows.turns is None:
        values = _mixed(inputs, given, given)
        _tile(values, outputs, rows, groups, piece, piece * 0, FOLDS, FUNCTION, TILE)
    else:
        like = reduced.inside & groups[0].inside
        sums = [tl.zeros(like.shape, each.base.dtype.element_ty) for each in partials]
        turns = tl.minimum(rows.turns, tl.cdiv(rows.kept_count, TILE.kept) - first)
        for turn in tl.range(0, turns, num_stages=STAGES):
            here = (_kept(first + turn, rows, TILE), reduced)
            values = _mixed(inputs, load_all(inputs, here), given)
            terms = _tile(values, outputs, rows, here, piece, turn, FOLDS, FUNCTION, TILE)
            if len(partials) > 0:
                sums = _add_terms(sums, terms, here[0].inside)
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
def _mixed(inputs, own, shared):
    """`shared` for the inputs that are the same for all rows, and `own` for the others."""
    values = ()
    for each in tl.static_range(len(own)):
        if len(inputs[each].strides) > 0 and len(inputs[each].strides[0]) > 0:
            values = values + (own[each],)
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
    values,
    outputs,
    rows,
    groups,
    piece,
    turn,
    FOLDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    TILE: FoldTile,
):
    results = FUNCTION(*_with_carries(values, rows, groups, turn, FOLDS, TILE, 0))
    store_all(outputs[0], groups, results)
    for each in tl.static_range(len(outputs[1])):
        store(outputs[1][each], (groups[0], at(piece)), results[len(outputs[0]) + each])
    return results


@triton.jit
def _with_carries(
    values, rows, groups, turn, FOLDS: tl.constexpr, TILE: FoldTile, DONE: tl.constexpr
):
    """The values, and then the carries of each Fold. DONE counts the words of earlier ones."""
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
            carry = combine_across(carry, turn, rows.cluster, DONE, FOLDS)
        LATER: tl.constexpr = FOLDS.later
        return _with_carries(values + carry, rows, groups, turn, LATER, TILE, DONE + FOLDS.words)
