"""From a team's registers to memory, through one or two blocks of shared memory.

TMA drops what lies past the edges, and the team need not wait for it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from steelkit._cuda.hopper.rings import allocate_blocks, as_matrix
from steelkit._cuda.kernels.matrices import corner
from steelkit._cuda.versions import tma_copies

_, _tma_store = tma_copies()


class Exit(NamedTuple):
    descriptor: Any
    staging: Any  # blocks that a tile's slices take in turn


@gluon.jit
def make_exit(descriptor, BLOCKS: gl.constexpr):
    return Exit(descriptor, allocate_blocks(descriptor, BLOCKS))


@gluon.constexpr_function
def accumulator_layout(warps, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def store_tile(values, out, batch, row, column, FIRST: gl.constexpr = 0):
    """Store the part of the tile at (row, column) that begins with its column FIRST."""
    BLOCKS: gl.constexpr = out.staging.shape[0]
    WIDTH: gl.constexpr = out.staging.shape[len(out.staging.shape) - 1]
    HALF: gl.constexpr = values.shape[1] // 2
    if HALF >= WIDTH:
        left, right = values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1).split()
        store_tile(left, out, batch, row, column, FIRST)
        store_tile(right, out, batch, row, column, FIRST + HALF)
    else:
        block = out.staging.index(FIRST // WIDTH % BLOCKS)
        tma.store_wait(BLOCKS - 1 if FIRST > 0 else 0)
        as_matrix(block).store(values)
        fence_async_shared()
        _tma_store(out.descriptor, corner(out.descriptor, batch, row, column + FIRST), block)


@gluon.jit
def finish_stores():
    """Wait until the staging blocks have been read."""
    tma.store_wait(0)
