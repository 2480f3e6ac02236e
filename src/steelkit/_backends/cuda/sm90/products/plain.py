"""The sm90 loader of halves, which the tensor cores read straight from shared memory.

TMA brings the blocks of `a` as they lie in memory. A loader is a tuple of whatever else their
format needs, and of two functions, which each take the loader first:

- `corner(self, row, k)`, for the producer: the row and column of the array at which a block begins.
- `mainloop(self, sums, ...)`, for a consumer: add a tile's products, and release its stages.

If the traits have `factor_words`, a third gives the producer pointers to a step's factors:
`locate_factors(self, tile, k, sizes, TILE)`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.barriers import arrive, wait
from steelkit._backends.cuda.sm90.products.widths import narrow_next_product
from steelkit._backends.cuda.sm90.traits import GemmTraits


@gluon.jit
def same_corner(self, row, k):
    return row, k


@gluon.jit
def _mainloop(
    self, sums, shared, job, TILE: ProductTile, TRAITS: GemmTraits, CONSUMER: gl.constexpr
):
    PING_PONG: gl.constexpr = TRAITS.consumers > TRAITS.consumers_per_tile
    A_BUFFER: gl.constexpr = 1 + CONSUMER % TRAITS.consumers_per_tile
    _, first, steps, phase = job
    if PING_PONG:
        wait(shared.turns, CONSUMER, phase ^ (1 - CONSUMER))
    for step in range(first, first + steps):
        pipelines.wait_for(shared.pipeline, step)
        a_block = pipelines.block_of(shared.pipeline, step, A_BUFFER, TRAITS.a_transposed)
        b_block = pipelines.block_of(shared.pipeline, step, 0, TRAITS.b_transposed)
        if TRAITS.width_step > 0:
            narrow_next_product(shared.width, TILE.n, TRAITS.width_step)
        pending = hopper.warpgroup_mma(a_block, b_block, sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(1, (pending,))
        pipelines.release(shared.pipeline, step - 1, step > first, TRAITS.cluster_size)
    if PING_PONG:
        arrive(shared.turns, 1 - CONSUMER)
    sums = hopper.warpgroup_mma_wait(0, (sums,))
    pipelines.release(shared.pipeline, first + steps - 1, steps > 0, TRAITS.cluster_size)
    return sums


class PlainLoader(NamedTuple):
    corner: Any = same_corner
    mainloop: Any = _mainloop
