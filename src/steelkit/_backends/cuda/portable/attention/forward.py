"""out = softmax(mask(score_mod(scale * q @ k.T))) @ v, online: no score leaves the registers.

A program takes a tile of rows through one split of the keys that its band reaches. Tiles that the
band or the mask removes are never loaded, and those that neither touches skip all masking. With
several splits, as in decoding, each stores its Softmax for `merge_splits`. A tile whose sums
are not finite is computed again, as `unseen` describes.

A head too deep for shared memory is multiplied a slice at a time, and a value too wide for the
registers is shared among programs, each of which computes the scores anew.

With many rows, bound by the tensor cores and the exponentials, which take turns; with few, by
reading the keys and values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.key_tiles import reach_of_band, sweep
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions, hide_unseen, modified
from steelkit._backends.cuda.portable.attention.softmax import (
    LOG2_E,
    Softmax,
    conclude,
    finite_peak,
    rows_of_stack,
)
from steelkit._backends.cuda.portable.attention.unseen import (
    add_non_finite,
    finite_part,
    is_seen,
    is_spoilt,
)
from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.matrices import (
    Arithmetic,
    banded,
    hide_origin,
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
    store,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    depth: int
    value_depth: int
    whole_depth: bool  # else the depth is taken in slices
    k_transposed: bool
    v_transposed: bool
    hides_keys: bool = True  # else no tile needs the careful path


class _Work(NamedTuple):
    """What stays the same while a program sweeps its keys."""

    queries: object  # a block, or the whole array if the depth is sliced
    k: object
    v: object
    rows: object
    head: object  # the batch indices of k and v
    first_column: object
    lengths: object
    rules: object
    unit: object


@triton.jit
def attention(
    q,
    k,
    v,
    survey,
    out,
    extras,
    partial,
    lengths,
    rules,
    unit,
    stacks,
    stacks_together,
    splits,
    column_tiles,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
):
    # The last rows go first: under a causal band they have the most keys.
    row_tiles = tl.cdiv(lengths.rows, TILE.rows)
    program = tl.program_id(0).to(stacks.dtype)
    number, split, column_tile = digits(program, (splits, column_tiles))
    flat_stack, tiles_from_end = banded(number, stacks, row_tiles, stacks_together)
    batch, stack = digits(flat_stack, (lengths.stacks,))
    row_tile = row_tiles - 1 - tiles_from_end
    first_row = row_tile * TILE.rows
    rows = rows_of_stack(batch, stack, along(first_row, TILE.rows, 0), lengths)
    key_head = stack // lengths.stacks_per_key_head
    reach = reach_of_band(row_tile, lengths, rules.band, TILE.rows, TILE.keys)
    # Always true. It keeps ptxas from hoisting the wait, so that the divisions above run while the
    # kernel before this one ends. That is a microsecond, which shows in decoding.
    if (batch | key_head | reach.stop) >= 0:
        follow_earlier_kernels()

    if isinstance(q, tl.tensor_descriptor):
        queries = load_block(q, (batch, stack), first_row, 0, TILE.rows, TILE.depth, False)
    elif TILE.whole_depth:
        queries = _load_queries(q, rows, 0, lengths, TILE)
    else:
        queries = q
    first_column = column_tile * TILE.value_depth
    unit = unit.to(ARITHMETIC.accumulator)
    work = _Work(queries, k, v, rows, (batch, key_head), first_column, lengths, rules, unit)
    route = ((batch, stack, row_tile), reach, (split, splits))
    softmax = _sweep(work, survey, route, TILE, ARITHMETIC, FUNCTIONS, False)

    columns = below(along(first_column, TILE.value_depth, 1), lengths.value_depth)
    peak, total = softmax.peak[:, None], softmax.total[:, None]
    if partial is None:
        factor = conclude(extras, rows, column_tile == 0, peak, total, unit)
        target, place = out, (rows, columns)
    else:
        once = Positions((split,), column_tile == 0)
        store(partial.peak, (rows, once), peak)
        store(partial.total, (rows, once), total)
        factor = 1.0
        target, place = partial.weighted, (rows, at(split), columns)
    store(target, place, softmax.weighted * factor)
    # This comes last, so that the usual path need not jump over it to uncached instructions.
    if TILE.hides_keys and is_spoilt(softmax.weighted, rows):
        softmax = _sweep(work, survey, route, TILE, ARITHMETIC, FUNCTIONS, True)
        store(target, place, softmax.weighted * factor)


@triton.jit
def _sweep(
    work,
    survey,
    route,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    FUNCTIONS: ScoreFunctions,
    CAREFUL: tl.constexpr,
):
    empty = Softmax(
        tl.full((TILE.rows,), float("-inf"), ARITHMETIC.accumulator),
        tl.zeros((TILE.rows,), ARITHMETIC.accumulator),
        tl.zeros((TILE.rows, TILE.value_depth), ARITHMETIC.accumulator),
    )
    MASKS_ALL: tl.constexpr = CAREFUL and FUNCTIONS.score_mod is not None  # it may give -inf
    return sweep(
        _attend, empty, (work, TILE, ARITHMETIC, FUNCTIONS), survey, *route, CAREFUL, MASKS_ALL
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
    scores = _scores(work, first_key, TILE, ARITHMETIC)
    scores = modified(scores, work.rules, work.rows, key, (), FUNCTIONS)[0]
    if MASKED:
        scores = hide_unseen(scores, work.rules, work.rows, key, work.lengths, FUNCTIONS)
    scores = hide_origin(scores)

    peak = tl.maximum(softmax.peak, tl.max(scores, 1))
    origin = finite_peak(peak)
    # The peak is subtracted before scaling, so that its weight is 1 however large it is.
    weights = fast_exp2((scores - origin[:, None]) * (work.unit * LOG2_E))
    shrink = fast_exp2((softmax.peak - origin) * (work.unit * LOG2_E))
    values = _values(work, (first_key, work.first_column), TILE)
    if CAREFUL:
        values = finite_part(values)
    weighted = scale_and_add(softmax.weighted, shrink[:, None], weights, values, ARITHMETIC)
    if CAREFUL:
        weighted = add_non_finite(
            weighted, is_seen(scores), _values, (work, (first_key, work.first_column), TILE)
        )
    return Softmax(peak, softmax.total * shrink + tl.sum(weights, 1), weighted)


@triton.jit
def _scores(work, first_key, TILE: AttentionTile, ARITHMETIC: Arithmetic):
    scores = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
    if TILE.whole_depth:
        keys = load_block(work.k, work.head, 0, first_key, TILE.depth, TILE.keys, TILE.k_transposed)
        scores = multiply_add(work.queries, keys, scores, ARITHMETIC)
    else:
        for first in range(0, work.lengths.depth, TILE.depth):
            queries = _load_queries(work.queries, work.rows, first, work.lengths, TILE)
            keys = load_block(
                work.k, work.head, first, first_key, TILE.depth, TILE.keys, TILE.k_transposed
            )
            scores = multiply_add(queries, keys, scores, ARITHMETIC)
    return scores


@triton.jit
def _values(work, corner, TILE: AttentionTile):
    return load_block(work.v, work.head, *corner, TILE.keys, TILE.value_depth, TILE.v_transposed)


@triton.jit
def _load_queries(q, rows, first, lengths, TILE: AttentionTile):
    depths = below(along(first, TILE.depth, 1), lengths.depth)
    return tl.where(rows.inside & depths.inside, load(q, (rows, depths)), 0)
