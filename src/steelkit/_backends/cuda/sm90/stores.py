"""From a consumer's registers to global memory, through staging blocks in shared memory.

TMA drops what lies past the edges, and the consumer need not wait for it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from steelkit._backends.cuda.portable.operands import store
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, accumulator_positions, halves
from steelkit._backends.cuda.sm90.pipelines import (
    allocate_wide_blocks,
    as_matrix,
    columns_of,
    place_of,
)
from steelkit._backends.cuda.versions import reinterpret, tma_copies

_, _tma_store = tma_copies()
_reinterpret = reinterpret()

_COLUMNS_AT_ONCE = gl.constexpr(32)  # their addresses stay in registers through the mainloop


class TmaStore(NamedTuple):
    descriptor: Any
    staging: Any  # blocks that a tile's slices take in turn


@gluon.jit
def make_exit(
    descriptor, BLOCKS: gl.constexpr, COLUMNS: gl.constexpr, TRANSPOSED: gl.constexpr = False
):
    return TmaStore(descriptor, allocate_wide_blocks(descriptor, BLOCKS, COLUMNS, TRANSPOSED))


@gluon.jit
def share_exit(other, descriptor):
    """Reuse another's staging blocks. The two descriptors' blocks must have equal sizes."""
    shape: gl.constexpr = [other.staging.shape[0]] + descriptor.block_type.shape
    return TmaStore(
        descriptor, _reinterpret(other.staging, descriptor.dtype, shape, descriptor.layout)
    )


@gluon.jit
def store_tile(values, out, tile, FIRST: gl.constexpr = 0, TRANSPOSED: gl.constexpr = False):
    """Store the part of a tile that begins with its column FIRST.

    If TRANSPOSED, the descriptor is that of the result's transpose, and a slice may take several
    copies. Its columns are then rows in memory, so any number of them are stored at full speed.
    """
    BLOCKS: gl.constexpr = out.staging.shape[0]
    WIDTH: gl.constexpr = out.staging.shape[len(out.staging.shape) - 1 - TRANSPOSED]
    COPIED: gl.constexpr = out.descriptor.block_shape[len(out.staging.shape) - 2 - TRANSPOSED]
    COLUMNS: gl.constexpr = values.shape[1]
    if COLUMNS > WIDTH:
        left, right = halves(values)
        store_tile(left, out, tile, FIRST, TRANSPOSED)
        store_tile(right, out, tile, FIRST + COLUMNS // 2, TRANSPOSED)
    else:
        block = out.staging.index(FIRST // WIDTH % BLOCKS)
        if FIRST % WIDTH == 0:
            tma.store_wait((BLOCKS - 1) * WIDTH // COPIED if FIRST > 0 else 0)
        if TRANSPOSED:
            as_matrix(block).slice(FIRST % WIDTH, COLUMNS, 0).permute((1, 0)).store(values)
        else:
            as_matrix(block).store(values)
        fence_async_shared()
        for column in gl.static_range(FIRST, FIRST + COLUMNS, COPIED):
            place = place_of(out.descriptor, tile.batch, tile.row, tile.column + column, TRANSPOSED)
            source = columns_of(block, column % WIDTH, out.descriptor, TRANSPOSED)
            _tma_store(out.descriptor, place, source)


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
