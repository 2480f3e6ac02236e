"""The sm90 loader of float8, which the tensor cores read from shared memory, along K on both sides.

They keep only some 14 bits of their sums. So each step's are computed apart, in parts of 128
columns, and added to the tile's by the FMA units, times any block scales. The other consumer's
product runs meanwhile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from steelkit._backends.cuda.portable.products.block_scales import SCALED_BLOCK, locate_scales
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._backends.cuda.sm90 import pipelines
from steelkit._backends.cuda.sm90.layouts import accumulator_layout
from steelkit._backends.cuda.sm90.products.plain import same_corner
from steelkit._backends.cuda.sm90.traits import GemmTraits
from steelkit._backends.cuda.versions import reinterpret

_reinterpret = reinterpret()


@gluon.jit
def _mainloop(
    self, sums, shared, job, TILE: ProductTile, TRAITS: GemmTraits, CONSUMER: gl.constexpr
):
    ROWS: gl.constexpr = sums.shape[0]
    WIDTH: gl.constexpr = min(TILE.n, SCALED_BLOCK)
    PARTS: gl.constexpr = TILE.n // WIDTH
    LAYOUT: gl.constexpr = accumulator_layout(WIDTH, 32)
    tile, first, steps, _ = job
    a = _as_float8(shared.pipeline.buffers[1 + CONSUMER], self.a_dtype)
    b = _as_float8(shared.pipeline.buffers[0], self.b_dtype)
    rows = tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    part = gl.zeros((ROWS, WIDTH), gl.float32, LAYOUT)
    parts = (part,) * PARTS
    pending = _load_scales(self, tile, rows, 0, shared.sizes, PARTS)
    # Counted from 0 and not from `first`: see "Loop bounds" in versions.py.
    for done in range(steps):
        scales = pending
        pending = _load_scales(self, tile, rows, (done + 1) * TILE.k, shared.sizes, PARTS)
        pipelines.wait_for(shared.pipeline, first + done)
        slot = pipelines.slot_of(shared.pipeline, first + done)
        left, right = pipelines.as_matrix(a.index(slot)), pipelines.as_matrix(b.index(slot))
        added = ()
        for number in gl.static_range(PARTS):
            columns = right.slice(number * WIDTH, WIDTH, 0).permute((1, 0))
            product = hopper.warpgroup_mma(left, columns, part, use_acc=False, is_async=True)
            part = hopper.warpgroup_mma_wait(0, (product,))
            if number == PARTS - 1:
                pipelines.release(shared.pipeline, first + done, True, TRAITS.cluster_size)
            if self.scales is None:
                added = added + (parts[number] + part,)
            else:
                scale = scales[0] * scales[1 + number]
                added = added + (parts[number] + part * scale[:, None],)
        parts = added
    if PARTS == 2:
        return gl.join(parts[0], parts[1]).permute(0, 2, 1).reshape(ROWS, TILE.n)
    else:
        return parts[0]


class Float8Loader(NamedTuple):
    scales: Any  # BlockScales, in which a part's columns share one; or None
    a_dtype: Any  # this and the rest are constants
    b_dtype: Any
    corner: Any = same_corner
    mainloop: Any = _mainloop


@gluon.jit
def _as_float8(blocks, DTYPE: gl.constexpr):
    return _reinterpret(blocks, DTYPE, blocks.shape, blocks.layout)


@gluon.jit
def _load_scales(self, tile, rows, k, sizes, PARTS: gl.constexpr):
    """Those of the rows, and then that of each part."""
    found = ()
    if self.scales is not None:
        for number in gl.static_range(PARTS):
            column = tile.column + number * SCALED_BLOCK
            both = locate_scales(self.scales, tile.batch, rows, column, k, sizes, SCALED_BLOCK)
            found = found + (both if number == 0 else both[1:])
    return [gl.load(pointers) for pointers in found]
