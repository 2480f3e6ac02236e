"""out = softmax(mask(score_mod(scale * q @ k.T))) @ v, online: no score leaves the registers.

A program takes a tile of rows through one split of the keys in its diagonal range, or takes the
pieces of a share of a stream: see `schedule`. Empty tiles are never loaded, and full tiles skip all
masking. With several splits, as in decoding, each stores its Softmax for `merge_splits`. A tile
whose sums are not finite is computed again: see `unseen`.

A head too large for shared memory is multiplied a slice at a time. Values too wide for the
registers are shared among programs, each of which computes the scores anew.

With many rows it is bound by the tensor cores and the exponentials, which take turns. With few it
is bound by reading the keys and values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import place_in_block_mask, sweep
from steelkit._backends.cuda.portable.attention.kv_layout import (
    in_memory,
    load_rows,
    locate_keys,
    rows_of_pack,
)
from steelkit._backends.cuda.portable.attention.schedule import (
    SEARCHED_AT_ONCE,
    WHOLE,
    piece_at,
    rows_in_slot,
    span_of_program,
)
from steelkit._backends.cuda.portable.attention.scores import (
    ScoreFunctions,
    dropped,
    hide_unseen,
    is_spared,
    modified,
)
from steelkit._backends.cuda.portable.attention.softmax import (
    LOG2_E,
    Softmax,
    conclude,
    finite_max,
)
from steelkit._backends.cuda.portable.attention.unseen import (
    add_non_finite,
    finite_part,
    is_seen,
    needs_redo,
)
from steelkit._backends.cuda.portable.float8 import as_numbers
from steelkit._backends.cuda.portable.functions import fast_exp2, together
from steelkit._backends.cuda.portable.matrices import (
    Arithmetic,
    load_block,
    multiply_add,
    scale_and_add,
)
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    load,
    locate,
    store,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.versions import hide_origin


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    head_dim: int
    value_dim: int
    whole_head: bool  # else the head dimension is taken in slices
    k_transposed: bool
    v_transposed: bool
    hides_keys: bool = True  # else no tile needs the careful path
    # For a stream of halves with few keys, which is bound by latency. It finds its rows before it
    # waits for the kernel before, and then loads the queries, keys and values of a step together.
    waits_late: bool = False
    k_float8: object = None  # its dtype, if it is one: those are loaded as bytes
    v_float8: object = None


class _Call(NamedTuple):
    q: object
    k: object
    v: object
    block_mask: object
    out: object
    extras: object
    partial: object
    layout: object
    rules: object
    unit: object


class _Work(NamedTuple):
    """What stays the same while a program sweeps its keys."""

    queries: object  # a block; its pointers and mask if the tile waits late; or a sliced array
    k: object
    v: object
    rows: object
    pack: object  # its batch, and its number there
    first_column: object
    layout: object
    rules: object
    unit: object


@triton.jit
def attention(
    q,
    k,
    v,
    block_mask,
    out,
    extras,
    partial,
    layout,
    rules,
    unit,
    order,
    stream,
    splits,
    column_tiles,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
):
    program = tl.program_id(0).to(layout.packs.dtype)
    number, split, column_tile = digits(program, (splits, column_tiles))
    lanes = tl.arange(0, SEARCHED_AT_ONCE)
    call = _Call(q, k, v, block_mask, out, extras, partial, layout, rules, unit)
    if layout.table is None:
        piece = piece_at(layout, order, stream, number, number, lanes, TILE.rows, TILE.keys)
        # Always true. It keeps ptxas from hoisting the wait, so that the divisions above run while
        # the kernel before this one ends. That is a microsecond, which shows in decoding.
        if (piece.batch | piece.pack | piece.reach.stop) >= 0:
            follow_earlier_kernels()
        _take_piece(call, piece, (split, splits), column_tile, TILE, ARITHMETIC, FUNCTIONS)
    else:
        if not TILE.waits_late:
            follow_earlier_kernels()
        position, stop = span_of_program(layout, order, stream, number)
        while position < stop:
            piece = piece_at(layout, order, stream, number, position, lanes, TILE.rows, TILE.keys)
            _take_piece(call, piece, (split, splits), column_tile, TILE, ARITHMETIC, FUNCTIONS)
            position = piece.stop
        if TILE.waits_late and program == 0:  # in case no program has any work
            follow_earlier_kernels()


@triton.jit
def _take_piece(
    call,
    piece,
    share,
    column_tile,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
):
    layout, pack, first_row = call.layout, (piece.batch, piece.pack), piece.row_tile * TILE.rows
    rows = rows_of_pack(layout, *pack, along(first_row, TILE.rows, 0))
    if isinstance(call.q, tl.tensor_descriptor):
        queries = load_block(call.q, pack, first_row, 0, TILE.rows, TILE.head_dim, False)
    elif TILE.waits_late:
        queries = _locate_queries(call.q, rows, layout, TILE)
    elif TILE.whole_head:
        queries = _load_queries(call.q, rows, 0, layout, TILE)
    else:
        queries = call.q
    first_column, unit = column_tile * TILE.value_dim, call.unit.to(ARITHMETIC.accumulator)
    work = _Work(queries, call.k, call.v, rows, pack, first_column, layout, call.rules, unit)
    route = (place_in_block_mask(layout, *pack, piece.row_tile), piece.reach, share)
    softmax = _sweep(work, call.block_mask, route, TILE, ARITHMETIC, FUNCTIONS, False)
    if TILE.waits_late:  # in case the piece has no keys
        follow_earlier_kernels()
    _store(call, work, softmax, piece.slot, share[0], TILE)
    # This comes last, so that the usual path need not jump over it to uncached instructions.
    if TILE.hides_keys and needs_redo(softmax.weighted, rows):
        # The first sweep's row sums are right, and this one may add them in another order.
        weighted = _sweep(work, call.block_mask, route, TILE, ARITHMETIC, FUNCTIONS, True).weighted
        mended = Softmax(softmax.row_max, softmax.row_sum, weighted)
        _store(call, work, mended, piece.slot, share[0], TILE)


@triton.jit
def _store(call, work, softmax, slot, split, TILE: AttentionTile):
    """A dense batch has partial results for all its splits or none, and a stream in some slots."""
    columns = below(along(work.first_column, TILE.value_dim, 1), call.layout.value_dim)
    softmax = Softmax(softmax.row_max[:, None], softmax.row_sum[:, None], softmax.weighted)
    is_first = work.first_column == 0
    if call.out is None:
        _store_partial(call.partial, work.rows, split, columns, is_first, softmax)
    elif call.partial is None or slot == WHOLE:
        rows = in_memory(call.layout, work.rows)
        factor = conclude(call.extras, rows, is_first, softmax.row_max, softmax.row_sum, work.unit)
        store(call.out, (rows, columns), softmax.weighted * factor)
    else:
        in_slot = rows_in_slot(work.pack[1], along(0, TILE.rows, 0), work.rows.inside)
        _store_partial(call.partial, in_slot, slot, columns, is_first, softmax)


@triton.jit
def _store_partial(partial, rows, split, columns, is_first, softmax):
    once = Positions((split,), is_first)
    store(partial.row_max, (rows, once), softmax.row_max)
    store(partial.row_sum, (rows, once), softmax.row_sum)
    store(partial.weighted, (rows, at(split), columns), softmax.weighted)


@triton.jit
def _sweep(
    work,
    block_mask,
    route,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    CAREFUL: tl.constexpr,
):
    empty = Softmax(
        tl.full((TILE.rows,), float("-inf"), ARITHMETIC.accumulator),
        tl.zeros((TILE.rows,), ARITHMETIC.accumulator),
        tl.zeros((TILE.rows, TILE.value_dim), ARITHMETIC.accumulator),
    )
    # A score_mod may give -inf. And for a single step, one loop is less code to fetch than two.
    MASKS_ALL: tl.constexpr = (CAREFUL and FUNCTIONS.score_mod is not None) or TILE.waits_late
    return sweep(
        _attend, empty, (work, TILE, ARITHMETIC, FUNCTIONS), block_mask, *route, CAREFUL, MASKS_ALL
    )


@triton.jit
def _attend(
    softmax,
    work,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    tile,
    MASKED: tl.constexpr,
    CAREFUL: tl.constexpr,
):
    """Take one more tile of keys into the softmax."""
    first_key = tile * TILE.keys
    key = along(first_key, TILE.keys, 1)
    place = locate_keys(work.layout, *work.pack, first_key, TILE.keys)
    if TILE.waits_late:
        zeros = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
        seen = is_seen(hide_unseen(zeros, work.rules, work.rows, key, work.layout, FUNCTIONS))
        queries, keys, values = _load_step(work, place, TILE)
        scores = multiply_add(queries, tl.trans(keys), zeros, ARITHMETIC)
    else:
        scores = _scores(work, place, TILE, ARITHMETIC)
    scores = modified(scores, work.rules, work.layout, work.rows, key, (), FUNCTIONS)[0]
    if TILE.waits_late:
        scores = tl.where(seen, scores, float("-inf"))
    elif MASKED:
        scores = hide_unseen(scores, work.rules, work.rows, key, work.layout, FUNCTIONS)
    scores = hide_origin(scores)

    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1))
    origin = finite_max(row_max)
    # The maximum is subtracted before scaling, so that its weight is 1 however large it is.
    weights = fast_exp2((scores - origin[:, None]) * (work.unit * LOG2_E))
    shrink = fast_exp2((softmax.row_max - origin) * (work.unit * LOG2_E))
    if not TILE.waits_late:
        values = _values(work, place, TILE)
    if CAREFUL:
        values = finite_part(values)
    left = dropped(weights, is_spared(work.rules, work.layout, work.rows, key, (), FUNCTIONS))
    weighted = scale_and_add(softmax.weighted, shrink[:, None], left, values, ARITHMETIC)
    if CAREFUL:
        weighted = add_non_finite(weighted, is_seen(scores), _values, (work, place, TILE))
    return Softmax(row_max, softmax.row_sum * shrink + tl.sum(weights, 1), weighted)


@triton.jit
def _scores(work, place, TILE: AttentionTile, ARITHMETIC: Arithmetic):
    scores = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
    if TILE.whole_head:
        scores = multiply_add(work.queries, _keys(work, place, 0, TILE), scores, ARITHMETIC)
    else:
        for first in range(0, work.layout.head_dim, TILE.head_dim):
            queries = _load_queries(work.queries, work.rows, first, work.layout, TILE)
            scores = multiply_add(queries, _keys(work, place, first, TILE), scores, ARITHMETIC)
    return scores


@triton.jit
def _load_step(work, place, TILE: AttentionTile):
    follow_earlier_kernels()
    queries = tl.load(*work.queries, 0)
    keys = load_rows(work.layout, work.k, place, 0, TILE.keys, TILE.head_dim)
    values = _values(work, place, TILE)
    if TILE.head_dim == TILE.value_dim:  # or Triton would load the values only after a barrier
        keys, values = together(keys, values)
    return queries, keys, values


@triton.jit
def _locate_queries(q, rows, layout, TILE: AttentionTile):
    dims = below(along(0, TILE.head_dim, 1), layout.head_dim)
    return tl.broadcast(locate(q, (in_memory(layout, rows), dims)), rows.inside & dims.inside)


@triton.jit
def _keys(work, place, first, TILE: AttentionTile):
    """Transposed."""
    block = load_rows(
        work.layout, work.k, place, first, TILE.keys, TILE.head_dim, not TILE.k_transposed
    )
    return tl.trans(as_numbers(block, TILE.k_float8))


@triton.jit
def _values(work, place, TILE: AttentionTile):
    block = load_rows(
        work.layout, work.v, place, work.first_column, TILE.keys, TILE.value_dim, TILE.v_transposed
    )
    return as_numbers(block, TILE.v_float8)


@triton.jit
def _load_queries(q, rows, first, layout, TILE: AttentionTile):
    dims = below(along(first, TILE.head_dim, 1), layout.head_dim)
    return tl.where(rows.inside & dims.inside, load(q, (in_memory(layout, rows), dims)), 0)
