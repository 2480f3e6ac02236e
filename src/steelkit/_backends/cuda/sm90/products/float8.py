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
from steelkit._backends.cuda.sm90.hints import pinned
from steelkit._backends.cuda.sm90.layouts import accumulator_layout
from steelkit._backends.cuda.sm90.products import factors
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
    _, first, steps, _ = job
    a = _as_float8(shared.pipeline.buffers[1 + CONSUMER], self.a_dtype)
    b = _as_float8(shared.pipeline.buffers[0], self.b_dtype)
    part = gl.zeros((ROWS, WIDTH), gl.float32, LAYOUT)
    parts = (part,) * PARTS
    # Counted from 0 and not from `first`: see "Loop bounds" in versions.py.
    for done in range(steps):
        pipelines.wait_for(shared.pipeline, first + done)
        slot = pipelines.slot_of(shared.pipeline, first + done)
        left, right = pipelines.as_matrix(a.index(slot)), pipelines.as_matrix(b.index(slot))
        if self.scales is not None:
            scales = _read_scales(shared.pipeline, first + done, CONSUMER * ROWS, part, PARTS)
        added = ()
        for number in gl.static_range(PARTS):
            columns = right.slice(number * WIDTH, WIDTH, 0).permute((1, 0))
            product = hopper.warpgroup_mma(left, columns, part, use_acc=False, is_async=True)
            part = hopper.warpgroup_mma_wait(0, (product,))
            if number == PARTS - 1:
                pipelines.release(shared.pipeline, first + done, True, TRAITS.cluster_size)
            term = part if self.scales is None else part * scales[number]
            added = added + (pinned(parts[number] + term),)  # or two parts would take registers
        parts = added
    if PARTS == 2:
        return gl.join(parts[0], parts[1]).permute(0, 2, 1).reshape(ROWS, TILE.n)
    else:
        return parts[0]


@gluon.jit
def _locate_factors(self, tile, k, sizes, TILE: ProductTile):
    """The scales of the tile's rows, and those of its parts."""
    rows = tile.row + factors.places(TILE.m)
    columns = tile.column + factors.places(max(TILE.n // SCALED_BLOCK, 1)) * SCALED_BLOCK
    return locate_scales(self.scales, tile.batch, rows, columns, k, sizes, SCALED_BLOCK)


class Float8Loader(NamedTuple):
    scales: Any  # BlockScales, in which a part's columns share one; or None
    a_dtype: Any  # this and the rest are constants
    b_dtype: Any
    corner: Any = same_corner
    mainloop: Any = _mainloop
    locate_factors: Any = _locate_factors


@gluon.jit
def _as_float8(blocks, DTYPE: gl.constexpr):
    return _reinterpret(blocks, DTYPE, blocks.shape, blocks.layout)


@gluon.jit
def _read_scales(pipeline, step, TOP: gl.constexpr, like, PARTS: gl.constexpr):
    """For each part, those of its rows. They are read at once, so the stage can be released."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    of_rows = factors.words_of(pipeline, step, 0, TOP, like.shape[0]).load(LAYOUT)
    found = ()
    for number in gl.static_range(PARTS):
        of_part = factors.words_of(pipeline, step, 1, number, 1).load(LAYOUT)
        scales = of_rows.to(gl.float32, bitcast=True) * of_part.to(gl.float32, bitcast=True)
        found = found + (pinned(scales)[:, None],)
    return found
