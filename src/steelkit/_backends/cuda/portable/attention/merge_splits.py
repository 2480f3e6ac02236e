"""Merges the Softmax of each split of the keys, in a fixed order, and stores attention's results.

A program takes some columns of a few rows, and many splits at once. They are few, and still in L2,
so its time is that of a launch.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.kv_layout import (
    FIRST_TILE,
    in_memory,
    read_field,
    rows_of_pack,
    sequence_of,
)
from steelkit._backends.cuda.portable.attention.schedule import (
    SEARCHED_AT_ONCE,
    numbered_tile,
    rows_in_slot,
    share_of,
    slot_of,
    tile_at,
)
from steelkit._backends.cuda.portable.attention.softmax import LOG2_E, Softmax, conclude, finite_max
from steelkit._backends.cuda.portable.functions import fast_exp2
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    below,
    digits,
    load,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def merge_splits(
    partial,
    out,
    extras,
    row_shape,
    row_count,
    value_dim,
    unit,
    splits,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """For a dense batch, in which each row has as many splits: at most SPLITS."""
    follow_earlier_kernels()
    program = tl.program_id(0).to(splits.dtype)
    row_tile, column_tile = digits(program, (tl.cdiv(value_dim, COLUMNS),))
    each = below(tl.arange(0, SPLITS)[:, None, None], splits)
    flat = along(row_tile * ROWS, ROWS, 0)[None, :, :]
    rows = Positions(unravel(flat, row_shape), flat < row_count)
    columns = below(along(column_tile * COLUMNS, COLUMNS, 1)[None, :, :], value_dim)
    unit = unit.to(partial.row_max.base.dtype.element_ty)
    row_maxima, row_sums, weighted = _load(partial, rows, each, columns)
    row_max = tl.max(row_maxima, 0, keep_dims=True)
    shrink = _shrink(row_maxima, row_max, unit)
    row_sum, weighted = [tl.sum(x * shrink, 0, keep_dims=True) for x in (row_sums, weighted)]
    _store(out, extras, rows, columns, column_tile == 0, Softmax(row_max, row_sum, weighted), unit)


@triton.jit
def merge_pieces(
    partial,
    out,
    extras,
    layout,
    stream,
    unit,
    row_sharers,
    BY_SHARE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """For a stream. There are programs for each tile, or if those are more, BY_SHARE.

    A share's programs merge its last tile, unless that began in an earlier one.
    """
    program = tl.program_id(0).to(row_sharers.dtype)
    radices = (layout.packs, row_sharers, tl.cdiv(layout.value_dim, COLUMNS))
    number, pack, row_sharer, column_tile = digits(program, radices)
    # The table is read before the wait. Whatever wrote it has ended: see `reads_early`.
    share, lanes = share_of(layout, stream, number), tl.arange(0, SEARCHED_AT_ONCE)
    if BY_SHARE:
        tile = tile_at(layout, tl.maximum(share.stop - 1, 0), lanes)
        exists = (share.start < share.stop) & (tile.start >= share.start)
    else:
        tile = numbered_tile(layout, number, lanes)
        exists = number < read_field(layout, FIRST_TILE, layout.table.count)
    first_share = (tile.start // share.steps).to(number.dtype)
    pieces = tl.cdiv(tile.stop, share.steps).to(number.dtype) - first_share
    first_row = tile.row_tile * TILE_ROWS
    height = tl.minimum(sequence_of(layout, tile.batch).rows - first_row, TILE_ROWS)
    height = tl.where(exists & (pieces > 1), height, 0)
    follow_earlier_kernels()

    unit = unit.to(partial.row_max.base.dtype.element_ty)
    columns = below(along(column_tile * COLUMNS, COLUMNS, 1), layout.value_dim)
    for top in range(row_sharer * ROWS, height, row_sharers * ROWS):
        row = along(top, ROWS, 0)
        in_slots = rows_in_slot(pack, row, row < height)
        row_max = tl.full((ROWS, 1), float("-inf"), unit.dtype)
        merged = Softmax(row_max, tl.zeros_like(row_max), tl.zeros((ROWS, COLUMNS), unit.dtype))
        for first in range(0, pieces, PIECES):
            loaded = ()
            for step in tl.static_range(PIECES):
                piece = first + step
                slot = Positions((slot_of(first_share + piece, piece == 0),), piece < pieces)
                loaded += (_load(partial, in_slots, slot, columns),)
            merged = _joined(merged, loaded, unit)
        rows = in_memory(layout, rows_of_pack(layout, tile.batch, pack, first_row + row))
        _store(out, extras, rows, columns, column_tile == 0, merged, unit)


@triton.jit
def _load(partial, rows, splits, columns):
    row_max = tl.where(splits.inside, load(partial.row_max, (rows, splits)), float("-inf"))
    return (
        row_max,
        load(partial.row_sum, (rows, splits)),
        load(partial.weighted, (rows, splits, columns)),
    )


@triton.jit
def _joined(merged, others, unit):
    row_max = merged.row_max
    for number in tl.static_range(len(others)):
        row_max = tl.maximum(row_max, others[number][0])
    shrink = _shrink(merged.row_max, row_max, unit)
    row_sum, weighted = merged.row_sum * shrink, merged.weighted * shrink
    for number in tl.static_range(len(others)):
        own_max, own_sum, own_weighted = others[number]
        shrink = _shrink(own_max, row_max, unit)
        row_sum, weighted = row_sum + own_sum * shrink, weighted + own_weighted * shrink
    return Softmax(row_max, row_sum, weighted)


@triton.jit
def _shrink(own_max, row_max, unit):
    return fast_exp2((own_max - finite_max(row_max)) * (unit * LOG2_E))


@triton.jit
def _store(out, extras, rows, columns, writes_extras, merged, unit):
    factor = conclude(extras, rows, writes_extras, merged.row_max, merged.row_sum, unit)
    store(out, (rows, columns), merged.weighted * factor)
