"""What the warpgroups share, and the pieces of work that the producer tells the others of."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.hardware import VECTOR_BYTES, WARPGROUP_ROWS
from steelkit._backends.cuda.portable.attention.key_tiles import (
    PARTIAL,
    Reach,
    kinds_in_reach,
    kinds_of,
    place_in_block_mask,
)
from steelkit._backends.cuda.portable.attention.kv_layout import rows_of_pack
from steelkit._backends.cuda.portable.attention.schedule import Piece
from steelkit._backends.cuda.portable.attention.scores import ScoreFunctions
from steelkit._backends.cuda.sm90.tile_scheduler import post_work, read_work
from steelkit._backends.cuda.sm90.traits import SLAB_COLUMNS

ROWS = gl.constexpr(WARPGROUP_ROWS)
PIECE_FIELDS = gl.constexpr(8)
PIPELINES = gl.constexpr(5)  # the first fields of Work

_VECTOR_BYTES = gl.constexpr(VECTOR_BYTES)


class Work(NamedTuple):
    queue: Any
    q: Any
    copies: Any  # what the producer fills: the blocks, or their float8 bytes
    blocks: Any  # a step has keys, values, or both
    weights: Any  # with a factor for each row's sums so far; a piece's last step has only that
    steps_for_block: Any
    arrays: Any  # q, k and v
    out: Any
    extras: Any
    partial: Any
    layout: Any
    rules: Any
    unit: Any


@gluon.jit
def post_piece(work, iteration, piece):
    post_work(
        work.queue, iteration, (piece.batch, piece.pack, piece.row_tile, piece.slot) + piece.reach
    )


@gluon.jit
def post_end(work, iteration):
    post_work(work.queue, iteration, (-1,))


@gluon.jit
def read_piece(work, iteration):
    """After the last, its batch is negative."""
    fields = [field.to(work.layout.packs.dtype) for field in read_work(work.queue, iteration)]
    return Piece(fields[0], fields[1], fields[2], Reach(*fields[4:]), fields[3], ())


@gluon.jit
def rows_of(work, piece, row):
    return rows_of_pack(work.layout, piece.batch, piece.pack, piece.row_tile * ROWS + row)


@gluon.jit
def kind_of(work, block_mask, piece, block):
    if block_mask is None:
        return kinds_in_reach(None, None, block, piece.reach)
    else:
        place = place_in_block_mask(work.layout, piece.batch, piece.pack, piece.row_tile)
        return kinds_in_reach(block_mask, kinds_of(block_mask, place), block, piece.reach)


@gluon.jit
def may_hide(kind, FUNCTIONS: ScoreFunctions):
    """A score_mod may give -inf anywhere."""
    return (kind == PARTIAL) | (FUNCTIONS.score_mod is not None)


@gluon.jit
def first_slab(starts, inside):
    """Pointers from the starts of rows. Triton does not tell a warpgroup that those are aligned."""
    column = gl.arange(0, SLAB_COLUMNS, gl.SliceLayout(0, inside.type.layout))[None, :]
    pointers = gl.broadcast(starts + column, inside)[0]  # a stride of 0 leaves out the rows
    return gl.max_contiguous(gl.multiple_of(pointers, [1, _VECTOR_BYTES]), [1, SLAB_COLUMNS])
