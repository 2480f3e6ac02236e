"""out = softmax(mask(score_mod(scale * q @ k.T))) @ v, online: no score leaves the registers.

A program takes a tile of rows through one split of the keys in its diagonal range. Empty tiles are
never loaded, and full tiles skip all masking. With several splits, as in decoding, each stores its
Softmax for `merge_splits`. A tile whose sums are not finite is computed again: see `unseen`.

A head too large for shared memory is multiplied a slice at a time. Values too wide for the
registers are shared among programs, each of which computes the scores anew.

With many rows it is bound by the tensor cores and the exponentials, which take turns. With few it
is bound by reading the keys and values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import reach_of_rows, sweep
from steelkit._backends.cuda.portable.attention.kv_layout import locate_keys, rows_of_pack
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions, hide_unseen, modified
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
from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.matrices import (
    Arithmetic,
    load_block,
    multiply_add,
    scale_and_add,
    swizzled,
)
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    load,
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


class _Work(NamedTuple):
    """What stays the same while a program sweeps its keys."""

    queries: object  # a block, or the whole array if the head dimension is sliced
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
    packs,
    packs_in_l2,
    splits,
    column_tiles,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
):
    # The last rows go first, because in causal attention they have the most keys.
    row_tiles = tl.cdiv(layout.max_rows, TILE.rows)
    program = tl.program_id(0).to(packs.dtype)
    number, split, column_tile = digits(program, (splits, column_tiles))
    flat_pack, tiles_from_end = swizzled(number, packs, row_tiles, packs_in_l2)
    batch, pack = digits(flat_pack, (layout.packs,))
    row_tile = row_tiles - 1 - tiles_from_end
    first_row = row_tile * TILE.rows
    rows = rows_of_pack(layout, batch, pack, along(first_row, TILE.rows, 0))
    reach = reach_of_rows(layout, batch, row_tile, TILE.rows, TILE.keys)
    # Always true. It keeps ptxas from hoisting the wait, so that the divisions above run while the
    # kernel before this one ends. That is a microsecond, which shows in decoding.
    if (batch | pack | reach.stop) >= 0:
        follow_earlier_kernels()

    if isinstance(q, tl.tensor_descriptor):
        queries = load_block(q, (batch, pack), first_row, 0, TILE.rows, TILE.head_dim, False)
    elif TILE.whole_head:
        queries = _load_queries(q, rows, 0, layout, TILE)
    else:
        queries = q
    first_column = column_tile * TILE.value_dim
    unit = unit.to(ARITHMETIC.accumulator)
    work = _Work(queries, k, v, rows, (batch, pack), first_column, layout, rules, unit)
    route = ((batch, pack, row_tile), reach, (split, splits))
    softmax = _sweep(work, block_mask, route, TILE, ARITHMETIC, FUNCTIONS, False)

    columns = below(along(first_column, TILE.value_dim, 1), layout.value_dim)
    row_max, row_sum = softmax.row_max[:, None], softmax.row_sum[:, None]
    if partial is None:
        factor = conclude(extras, rows, column_tile == 0, row_max, row_sum, unit)
        target, place = out, (rows, columns)
    else:
        once = Positions((split,), column_tile == 0)
        store(partial.row_max, (rows, once), row_max)
        store(partial.row_sum, (rows, once), row_sum)
        factor = 1.0
        target, place = partial.weighted, (rows, at(split), columns)
    store(target, place, softmax.weighted * factor)
    # This comes last, so that the usual path need not jump over it to uncached instructions.
    if TILE.hides_keys and needs_redo(softmax.weighted, rows):
        softmax = _sweep(work, block_mask, route, TILE, ARITHMETIC, FUNCTIONS, True)
        store(target, place, softmax.weighted * factor)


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
    MASKS_ALL: tl.constexpr = CAREFUL and FUNCTIONS.score_mod is not None  # it may give -inf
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
    place = locate_keys(work.layout, *work.pack, first_key)
    scores = _scores(work, place, TILE, ARITHMETIC)
    scores = modified(scores, work.rules, work.layout, work.rows, key, (), FUNCTIONS)[0]
    if MASKED:
        scores = hide_unseen(scores, work.rules, work.rows, key, work.layout, FUNCTIONS)
    scores = hide_origin(scores)

    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1))
    origin = finite_max(row_max)
    # The maximum is subtracted before scaling, so that its weight is 1 however large it is.
    weights = fast_exp2((scores - origin[:, None]) * (work.unit * LOG2_E))
    shrink = fast_exp2((softmax.row_max - origin) * (work.unit * LOG2_E))
    values = _values(work, place, TILE)
    if CAREFUL:
        values = finite_part(values)
    weighted = scale_and_add(softmax.weighted, shrink[:, None], weights, values, ARITHMETIC)
    if CAREFUL:
        weighted = add_non_finite(weighted, is_seen(scores), _values, (work, place, TILE))
    return Softmax(row_max, softmax.row_sum * shrink + tl.sum(weights, 1), weighted)


@triton.jit
def _scores(work, place, TILE: AttentionTile, ARITHMETIC: Arithmetic):
    matrix, first_key = place
    scores = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
    if TILE.whole_head:
        keys = load_block(work.k, matrix, 0, first_key, TILE.head_dim, TILE.keys, TILE.k_transposed)
        scores = multiply_add(work.queries, keys, scores, ARITHMETIC)
    else:
        for first in range(0, work.layout.head_dim, TILE.head_dim):
            queries = _load_queries(work.queries, work.rows, first, work.layout, TILE)
            keys = load_block(
                work.k, matrix, first, first_key, TILE.head_dim, TILE.keys, TILE.k_transposed
            )
            scores = multiply_add(queries, keys, scores, ARITHMETIC)
    return scores


@triton.jit
def _values(work, place, TILE: AttentionTile):
    return load_block(
        work.v, *place, work.first_column, TILE.keys, TILE.value_dim, TILE.v_transposed
    )


@triton.jit
def _load_queries(q, rows, first, layout, TILE: AttentionTile):
    dims = below(along(first, TILE.head_dim, 1), layout.head_dim)
    return tl.where(rows.inside & dims.inside, load(q, (rows, dims)), 0)
