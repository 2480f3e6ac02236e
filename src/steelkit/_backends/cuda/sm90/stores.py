"""From a consumer's registers to global memory, through staging blocks in shared memory.

TMA drops what lies past the edges, and the consumer need not wait for it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from steelkit._backends.cuda.hardware import VECTOR_BYTES
from steelkit._backends.cuda.portable.operands import store
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, accumulator_positions, halves
from steelkit._backends.cuda.sm90.pipelines import allocate_blocks, as_matrix, place_of
from steelkit._backends.cuda.versions import reinterpret, tma_copies

_, _tma_store = tma_copies()
_reinterpret = reinterpret()

_VECTOR_BITS = gl.constexpr(8 * VECTOR_BYTES)
_COLUMNS_AT_ONCE = gl.constexpr(32)  # their addresses stay in registers through the mainloop


class TmaStore(NamedTuple):
    descriptor: Any
    staging: Any  # blocks that a tile's slices take in turn


@gluon.jit
def make_exit(descriptor, BLOCKS: gl.constexpr):
    return TmaStore(descriptor, allocate_blocks(descriptor, BLOCKS))


@gluon.jit
def share_exit(other, descriptor):
    """Reuse another's staging blocks. The two descriptors' blocks must have equal sizes."""
    shape: gl.constexpr = [other.staging.shape[0]] + descriptor.block_type.shape
    return TmaStore(
        descriptor, _reinterpret(other.staging, descriptor.dtype, shape, descriptor.layout)
    )


@gluon.jit
def store_tile(
    values, out, tile, stop=None, TRANSPOSED: gl.constexpr = False, FIRST: gl.constexpr = 0
):
    """If TRANSPOSED, the descriptor is that of the result's transpose.

    With a `stop`, the columns from there on are left out, and the descriptor has `window`s of them.
    """
    WIDTH: gl.constexpr = out.staging.shape[len(out.staging.shape) - 1 - TRANSPOSED]
    if values.shape[1] > WIDTH:
        left, right = halves(values)
        store_tile(left, out, tile, stop, TRANSPOSED, FIRST)
        store_tile(right, out, tile, stop, TRANSPOSED, FIRST + values.shape[1] // 2)
    elif stop is None:
        place = place_of(out.descriptor, tile.batch, tile.row, tile.column + FIRST, TRANSPOSED)
        _store_slice(values, out, place, FIRST // WIDTH, TRANSPOSED)
    elif tile.column + FIRST < stop:
        UNIT: gl.constexpr = 1 if TRANSPOSED else _VECTOR_BITS // values.dtype.primitive_bitwidth
        end, column = window(tile.column + FIRST, stop, WIDTH)
        batch = tile.batch + (end[0] // UNIT,)
        place = place_of(out.descriptor, batch, tile.row, column, TRANSPOSED)
        _store_slice(values, out, place, FIRST // WIDTH, TRANSPOSED)


@gluon.jit
def _store_slice(values, out, place, NUMBER: gl.constexpr, TRANSPOSED: gl.constexpr):
    BLOCKS: gl.constexpr = out.staging.shape[0]
    block = out.staging.index(NUMBER % BLOCKS)
    tma.store_wait(BLOCKS - 1 if NUMBER > 0 else 0)
    if TRANSPOSED:
        as_matrix(block).permute((1, 0)).store(values)
    else:
        as_matrix(block).store(values)
    fence_async_shared()
    _tma_store(out.descriptor, place, block)


@gluon.jit
def window(first, stop, SIZE: gl.constexpr):
    """The window and the place in it at which a block starts, if all from `stop` on is left out.

    Window w holds the SIZE rows or columns before w, so TMA's bounds check cuts the block short.
    """
    end = gl.minimum(first + SIZE, stop)
    return (end,), gl.minimum(first + SIZE - end, SIZE)


@gluon.jit
def store_from_registers(values, out, tile, sizes, FIRST: gl.constexpr = 0):
    """`out` is Strided. This takes no shared memory and needs no alignment, but is slower."""
    COLUMNS: gl.constexpr = values.shape[1]
    if COLUMNS > _COLUMNS_AT_ONCE:
        left, right = halves(values)
        store_from_registers(left, out, tile, sizes, FIRST)
        store_from_registers(right, out, tile, sizes, FIRST + COLUMNS // 2)
    else:
        groups = accumulator_positions(tile, sizes, values.shape[0], COLUMNS, FIRST)
        values = gl.convert_layout(values, accumulator_layout(COLUMNS), assert_trivial=True)
        store(out, groups, values)


@gluon.jit
def finish_stores():
    """Wait until the staging blocks have been read."""
    tma.store_wait(0)
