"""Attention with an online softmax: no score leaves the registers.

A program takes a tile of rows through one split of the keys that its band reaches. Tiles that the
band or the mask removes are never loaded, and those that neither touches skip all masking. With
several splits, as in decoding, each stores its Softmax for `merge_splits`.

A head too deep for shared memory is multiplied a slice at a time, and a value too wide for the
registers is shared among programs, each of which computes the scores anew.

With many rows, bound by the tensor cores and the exponentials, which take turns; with few, by
reading the keys and values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._cuda.kernels.functions import fast_exp2
from steelkit._cuda.kernels.mask_tiles import CLEAR, MIXED
from steelkit._cuda.kernels.matrices import (
    Arithmetic,
    banded,
    hide_origin,
    load_block,
    multiply_add,
)
from steelkit._cuda.kernels.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    load,
    locate,
    store,
)
from steelkit._cuda.kernels.overlap import follow_earlier_kernels
from steelkit._cuda.kernels.softmax import (
    LOG2_E,
    Softmax,
    conclude,
    finite_peak,
    fold_rows,
)

_LOOKAHEAD = tl.constexpr(128)  # the longest run of like tiles that is taken in one sweep


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    depth: int
    value_depth: int
    whole_depth: bool  # else the depth is taken in slices
    k_transposed: bool
    v_transposed: bool
    scales_scores: bool  # else the scale is positive, and is left to the exponent


class _Work(NamedTuple):
    """What stays the same while a program sweeps its keys."""

    queries: object  # a block, or the whole array if the depth is sliced
    rows: object
    head: object  # the batch indices of k and v
    first_column: object
    lengths: object
    band: object
    scale: object
    unit: object


@triton.jit
def attention(
    q,
    k,
    v,
    mask,
    kinds,
    out,
    extras,
    partial,
    lengths,
    band,
    scale,
    unit,
    stacks,
    stacks_together,
    splits,
    column_tiles,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
):
    follow_earlier_kernels()
    # The last rows go first: under a causal band they have the most keys.
    row_tiles = tl.cdiv(lengths.rows, TILE.rows)
    program = tl.program_id(0).to(stacks.dtype)
    number, split, column_tile = digits(program, (splits, column_tiles))
    flat_stack, tiles_from_end = banded(number, stacks, row_tiles, stacks_together)
    batch, stack = digits(flat_stack, (lengths.stacks,))
    row_tile = row_tiles - 1 - tiles_from_end
    first_row = row_tile * TILE.rows
    rows = fold_rows(batch, stack, first_row, lengths, TILE.rows)

    if isinstance(q, tl.tensor_descriptor):
        queries = load_block(q, (batch, stack), first_row, 0, TILE.rows, TILE.depth, False)
    elif TILE.whole_depth:
        queries = _load_queries(q, rows, 0, lengths, TILE)
    else:
        queries = q
    key_head = stack // lengths.stacks_per_key_head
    first_column = column_tile * TILE.value_depth
    scale = scale.to(ARITHMETIC.accumulator)
    unit = unit.to(ARITHMETIC.accumulator)
    work = _Work(queries, rows, (batch, key_head), first_column, lengths, band, scale, unit)
    softmax = Softmax(
        tl.full((TILE.rows,), float("-inf"), ARITHMETIC.accumulator),
        tl.zeros((TILE.rows,), ARITHMETIC.accumulator),
        tl.zeros((TILE.rows, TILE.value_depth), ARITHMETIC.accumulator),
    )

    first, first_clear, stop_clear, stop = key_tiles(row_tile, split, splits, lengths, band, TILE)
    if mask is None:
        for tile in range(first_clear, stop_clear):
            softmax = _attend(softmax, work, k, v, mask, tile, TILE, ARITHMETIC, False)
        clear_count = stop_clear - first_clear
        for edge in range(first, stop - clear_count):
            tile = tl.where(edge < first_clear, edge, edge + clear_count)
            softmax = _attend(softmax, work, k, v, mask, tile, TILE, ARITHMETIC, True)
    else:
        own_kinds = locate(kinds, (Positions((batch, stack, row_tile), True),))
        while first < stop:
            kind, end = _run_of_tiles(own_kinds, first, first_clear, stop_clear, stop)
            for tile in range(first, tl.where(kind == CLEAR, end, first)):
                softmax = _attend(softmax, work, k, v, mask, tile, TILE, ARITHMETIC, False)
            for tile in range(first, tl.where(kind == MIXED, end, first)):
                softmax = _attend(softmax, work, k, v, mask, tile, TILE, ARITHMETIC, True)
            first = end

    columns = below(along(first_column, TILE.value_depth, 1), lengths.value_depth)
    softmax = Softmax(softmax.peak[:, None], softmax.total[:, None], softmax.weighted)
    if partial is None:
        factor = conclude(extras, rows, column_tile == 0, softmax.peak, softmax.total, unit)
        store(out, (rows, columns), softmax.weighted * factor)
    else:
        once = Positions((split,), column_tile == 0)
        store(partial.peak, (rows, once), softmax.peak)
        store(partial.total, (rows, once), softmax.total)
        store(partial.weighted, (rows, at(split), columns), softmax.weighted)


@triton.jit
def key_tiles(row_tile, split, splits, lengths, band, TILE: AttentionTile):
    """The range of key tiles that the band lets some row see, and inside it those that all see."""
    first_query = row_tile * TILE.rows // lengths.fold
    last_query = (tl.minimum((row_tile + 1) * TILE.rows, lengths.rows) - 1) // lengths.fold
    lowest, highest = band
    first = _clamp(first_query + lowest, 0, lengths.keys) // TILE.keys
    stop = tl.cdiv(_clamp(last_query + highest + 1, 0, lengths.keys), TILE.keys)
    share = tl.cdiv(tl.maximum(stop - first, 0), splits)
    first += split * share
    stop = _clamp(stop, first, first + share)

    first_clear = tl.cdiv(_clamp(last_query + lowest, 0, lengths.keys), TILE.keys)
    first_clear = _clamp(first_clear, first, stop)
    stop_clear = _clamp(first_query + highest + 1, 0, lengths.keys) // TILE.keys
    return first, first_clear, _clamp(stop_clear, first_clear, stop), stop


@triton.jit
def _run_of_tiles(kinds, first, first_clear, stop_clear, stop):
    """The kind of tile `first`, and where the run of that kind ends."""
    tile = first + tl.arange(0, _LOOKAHEAD)
    found = tl.load(kinds + tile, tile < stop, other=-1).to(tl.int32)
    found = tl.minimum(found, tl.where((tile >= first_clear) & (tile < stop_clear), CLEAR, MIXED))
    kind = tl.sum(tl.where(tile == first, found, 0))
    return kind, tl.min(tl.where(found == kind, first + _LOOKAHEAD, tile))


@triton.jit
def _attend(
    softmax,
    work,
    k,
    v,
    mask,
    tile,
    TILE: AttentionTile,
    ARITHMETIC: Arithmetic,
    MASKED: tl.constexpr,
):
    """Take one more tile of keys into the softmax."""
    first_key = tile * TILE.keys
    scores = _scores(work, k, first_key, TILE, ARITHMETIC)
    if MASKED:
        scores = _mask_scores(scores, work, mask, first_key)

    peak = tl.maximum(softmax.peak, tl.max(scores, 1))
    origin = finite_peak(peak)
    # The peak is subtracted before scaling, so that its weight is 1 however large it is.
    weights = fast_exp2((scores - origin[:, None]) * (work.unit * LOG2_E))
    shrink = fast_exp2((softmax.peak - origin) * (work.unit * LOG2_E))
    values = load_block(
        v, work.head, first_key, work.first_column, TILE.keys, TILE.value_depth, TILE.v_transposed
    )
    weighted = multiply_add(weights, values, softmax.weighted * shrink[:, None], ARITHMETIC)
    return Softmax(peak, softmax.total * shrink + tl.sum(weights, 1), weighted)


@triton.jit
def _scores(work, k, first_key, TILE: AttentionTile, ARITHMETIC: Arithmetic):
    scores = tl.zeros((TILE.rows, TILE.keys), ARITHMETIC.accumulator)
    if TILE.whole_depth:
        keys = load_block(k, work.head, 0, first_key, TILE.depth, TILE.keys, TILE.k_transposed)
        scores = multiply_add(work.queries, keys, scores, ARITHMETIC)
    else:
        for first in range(0, work.lengths.depth, TILE.depth):
            queries = _load_queries(work.queries, work.rows, first, work.lengths, TILE)
            keys = load_block(
                k, work.head, first, first_key, TILE.depth, TILE.keys, TILE.k_transposed
            )
            scores = multiply_add(queries, keys, scores, ARITHMETIC)
    return scores * work.scale if TILE.scales_scores else scores


@triton.jit
def _load_queries(q, rows, first, lengths, TILE: AttentionTile):
    depths = below(along(first, TILE.depth, 1), lengths.depth)
    return tl.where(rows.inside & depths.inside, load(q, (rows, depths)), 0)


@triton.jit
def _mask_scores(scores, work, mask, first_key):
    """-inf where a key is unseen, by selection and not addition, which would keep a NaN."""
    key = along(first_key, scores.shape[1], 1)
    query = work.rows.indices[2]
    lowest, highest = work.band
    seen = (key >= query + lowest) & (key <= tl.minimum(query + highest, work.lengths.keys - 1))
    if mask is not None:
        values = load(mask, (work.rows, below(key, work.lengths.keys)))
        if values.dtype.is_floating():
            scores += values.to(scores.dtype)
            seen &= values != float("-inf")
        else:
            seen &= values
    return hide_origin(tl.where(seen, scores, float("-inf")))


@triton.jit
def _clamp(value, least, greatest):
    return tl.minimum(tl.maximum(value, least), greatest)
