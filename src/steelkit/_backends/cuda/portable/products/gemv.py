"""outputs = epilogue(row @ each of the weights, *operands), where row = prologue(inputs).

It serves compiled programs, on the FMA units. A program takes a tile of a few columns, or several
in turn, and all of K. In each step a thread takes one *span* of K in each column, so threads
exchange nothing until a tile ends. Every program computes the prologue anew.

The first weights are loaded into registers while the kernel before still runs. Bound by memory
bandwidth. Loads that are in flight take room in L1, so it uses hardly any shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.hardware import WARP_THREADS
from steelkit._backends.cuda.portable.folds.carries import select, spread
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    any_of,
    at,
    below,
    digits,
    in_place,
    load,
    load_all,
    locate,
    store_all,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels, issue_loads
from steelkit._backends.cuda.portable.products import spans
from steelkit._backends.cuda.portable.products.packed import unstack

_LANES = tl.constexpr(WARP_THREADS)


class GemvTile(NamedTuple):
    n: int
    turns: int  # the tiles of a program, at most one for each lane
    threads: int
    span: int
    width: int  # of a vector of the row
    k: int
    steps: int
    ahead: int  # the steps whose weights are in registers at once
    is_ragged: bool  # whether the last program may have fewer columns
    is_packed: bool
    is_factored: bool  # see `spans.add_factored`


@triton.jit
def gemv(
    first_program,
    row,
    weights,
    inputs,
    outputs,
    places,
    outer_shape,
    columns,
    FOLDS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ENCODING,
    TILE: GemvTile,
):
    """`row` has the prologue's inputs. Each of the `weights` is a tuple of its format's arrays."""
    program = (tl.program_id(0) - first_program).to(columns.dtype)
    outer, across = digits(program, (tl.cdiv(columns, TILE.n * TILE.turns),))
    batch, start = unravel(outer, outer_shape), across * (TILE.n * TILE.turns)
    stop = tl.minimum(start + TILE.n * TILE.turns, columns)
    loaded = _first_steps(weights, (batch, start, stop), ENCODING, TILE)

    follow_earlier_kernels()
    given = ()
    for step in tl.static_range(TILE.ahead if FOLDS is None else TILE.steps):
        given = given + (_load_row(row, step, TILE),)
    column = along(start, TILE.n, 0)
    if TILE.turns > 1:
        column += along(0, _LANES, 1) * TILE.n
    groups = (Positions(batch, True), below(column, stop))
    operands = load_all(inputs, groups)
    place = None if places is None else load(places, groups)
    issue_loads()
    carries = _carries(given, (), FOLDS, TILE)

    kept = _zeros(weights, TILE)
    for turn in range(TILE.turns):
        first, now = start + turn * TILE.n, loaded
        if TILE.turns > 1:
            if turn < TILE.turns - 1:
                loaded = _first_steps(weights, (batch, first + TILE.n, stop), ENCODING, TILE)
            issue_loads()
        tile = (batch, first, stop)
        sums = _mainloop(row, given, carries, weights, now, tile, PROLOGUE, ENCODING, TILE)
        kept = _keep(kept, sums, turn, TILE)
    totals = _totals(kept, TILE)
    store_all(outputs, in_place(groups, place), EPILOGUE(*totals, *operands))

    if TILE.is_factored and _any_is_not_finite(totals):
        for again in range(TILE.turns):
            own = (batch, start + again * TILE.n, stop)
            careful = _careful_sums(row, carries, weights, own, PROLOGUE, ENCODING, TILE)
            kept = _keep(kept, careful, again, TILE)
        store_all(outputs, in_place(groups, place), EPILOGUE(*_totals(kept, TILE), *operands))


@triton.jit
def _mainloop(
    row, given, carries, weights, loaded, tile, PROLOGUE: tl.constexpr, ENCODING, TILE: GemvTile
):
    """`given` and `loaded` have the row and the weights of the first steps."""
    sums = _zeros(weights, TILE)
    for step in tl.static_range(TILE.steps):
        values = _prologue(given[step], carries, step, PROLOGUE, TILE)
        sums = spans.add(sums, loaded[step], values, ENCODING, TILE)
        if len(given) < TILE.steps:
            given = given + (_load_row(row, step + TILE.ahead, TILE),)
        if len(loaded) < TILE.steps:
            loaded = loaded + (_load_weights(weights, tile, step + TILE.ahead, ENCODING, TILE),)
            tl.debug_barrier()  # or ptxas would put off these loads to a later step
    return sums


@triton.jit
def _careful_sums(row, carries, weights, tile, PROLOGUE: tl.constexpr, ENCODING, TILE: GemvTile):
    """Without factoring. It is slow, but adds little to the time of a compile."""
    column, found = along(0, TILE.n, 0), ()
    for each in tl.static_range(len(weights)):
        starts = _starts(weights[each], tile, column)
        sums = tl.zeros((TILE.n, TILE.threads), tl.float32)
        for first in range(0, TILE.k, TILE.threads):
            k = along(first, TILE.threads, 1)
            values = PROLOGUE(*load_all(row, (below(k, TILE.k),)), *carries)[0]
            inside = (k < TILE.k) & (column < tile[2] - tile[1])
            decoded = spans.affine_weights(starts, k, inside, ENCODING.bits, ENCODING.group_size)
            sums += tl.where(inside, decoded * values, 0.0)
        found = found + (sums,)
    return found


@triton.jit
def _zeros(weights, TILE: GemvTile):
    sums = ()
    for _ in tl.static_range(len(weights)):
        sums = sums + (tl.zeros((TILE.n, TILE.threads), tl.float32),)
    return sums


@triton.jit
def _keep(kept, sums, turn, TILE: GemvTile):
    """Each warp adds up a turn's sums, and one lane keeps them. So the loop needs no barrier."""
    if TILE.turns == 1:
        return sums
    else:
        is_own, changed = tl.arange(0, _LANES)[None, None, :] == turn, ()
        for each in tl.static_range(len(sums)):
            of_warps = tl.sum(_by_lane(sums[each], TILE), 2, keep_dims=True)
            both = tl.where(is_own, of_warps, _by_lane(kept[each], TILE))
            changed = changed + (both.reshape(TILE.n, TILE.threads),)
        return changed


@triton.jit
def _by_lane(sums, TILE: GemvTile):
    return sums.reshape(TILE.n, TILE.threads // _LANES, _LANES)


@triton.jit
def _totals(kept, TILE: GemvTile):
    """By column and turn. Two weights are added at a time, since each sum ends in barriers."""
    if len(kept) > 2:
        return _totals(kept[:2], TILE) + _totals(kept[2:], TILE)
    else:
        parts = kept[0][:, :, None] if len(kept) == 1 else tl.join(kept[0], kept[1])
        TURNS: tl.constexpr = 1 if TILE.turns == 1 else _LANES
        return unstack(tl.sum(parts.reshape(TILE.n, TILE.threads // TURNS, TURNS, len(kept)), 1))


@triton.jit
def _any_is_not_finite(totals):
    size = tl.abs(totals[0])
    for each in tl.static_range(1, len(totals)):
        size += tl.abs(totals[each])
    return any_of(~(size < float("inf")))


@triton.jit
def _is_inside(thread, step, TILE: GemvTile):
    """Whether a thread's span is within K."""
    if TILE.k % (TILE.threads * TILE.span) == 0:
        return thread >= 0
    else:
        return thread < TILE.k // TILE.span - step * TILE.threads


@triton.jit
def _first_steps(weights, tile, ENCODING, TILE: GemvTile):
    loaded = ()
    for step in tl.static_range(TILE.ahead):
        loaded = loaded + (_load_weights(weights, tile, step, ENCODING, TILE),)
    return loaded


@triton.jit
def _load_weights(weights, tile, step, ENCODING, TILE: GemvTile):
    """A tile is its outer indices, its first column, and where its program's columns stop."""
    # One flat axis, or Triton would deal out each array's elements to the threads in its own way.
    places = along(0, TILE.n * TILE.threads, 0)
    column, thread = places // TILE.threads, places % TILE.threads
    inside = _is_inside(thread, step, TILE)
    if TILE.is_ragged:
        inside &= column < tile[2] - tile[1]
    loaded = ()
    for each in tl.static_range(len(weights)):
        starts, span = _starts(weights[each], tile, column), step * TILE.threads + thread
        loaded = loaded + (spans.load(starts, span, inside, ENCODING, TILE),)
    return loaded


@triton.jit
def _starts(weight, tile, column):
    """Where each of its arrays has the start of K, for some columns of the tile."""
    starts = ()
    for part in tl.static_range(len(weight)):
        corner = locate(weight[part], (Positions(tile[0], True), at(tile[1])))
        starts = starts + (corner + column.to(tile[1].dtype) * weight[part].strides[1][0],)
    return starts


@triton.jit
def _load_row(row, step, TILE: GemvTile):
    """For each vector of a span, the prologue's inputs."""
    thread = along(0, TILE.threads, 0)
    inside = _is_inside(thread, step, TILE)
    vectors = ()
    for first in tl.static_range(0, TILE.span, TILE.width):
        k = (step * TILE.threads + thread) * TILE.span + along(first, TILE.width, 1)
        vectors = vectors + (load_all(row, (Positions((k,), inside),)),)
    return vectors


@triton.jit
def _carries(given, earlier, FOLDS: tl.constexpr, TILE: GemvTile):
    """Those of each of the prologue's Folds, as scalars."""
    if FOLDS is None:
        return earlier
    else:
        like = tl.zeros((TILE.threads, TILE.width), tl.int1)
        carry = spread(FOLDS.identity(), like)
        for step in tl.static_range(TILE.steps):
            inside = _is_inside(along(0, TILE.threads, 0), step, TILE)
            for vector in tl.static_range(len(given[step])):
                terms = FOLDS.prologue(*given[step][vector], *earlier)
                terms = select(inside, terms, FOLDS.identity())
                carry = spread(FOLDS.combine(*carry, *terms), like)
        carry = tl.reduce(tl.reduce(carry, 1, FOLDS.combine), 0, FOLDS.combine)
        LATER: tl.constexpr = FOLDS.later
        return _carries(given, earlier + carry, LATER, TILE)


@triton.jit
def _prologue(vectors, carries, step, PROLOGUE: tl.constexpr, TILE: GemvTile):
    """Each element of a span of the row, in float32, and with zeros past K."""
    inside = _is_inside(along(0, TILE.threads, 0), step, TILE)
    zeros = tl.zeros((TILE.threads, TILE.width), tl.float32)
    values = ()
    for each in tl.static_range(len(vectors)):
        vector = PROLOGUE(*vectors[each], *carries)[0]
        values = values + unstack(tl.where(inside, vector, zeros)[None, :, :])
    return values
