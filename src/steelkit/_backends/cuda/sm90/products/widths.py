"""Tiles whose width is a run-time argument, so that one kernel can fill the waves of any shape.

Blocks and accumulators have room for the widest tile. The tensor cores skip the extra columns, and
TMA neither loads nor stores them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.sm90.barriers import assembly
from steelkit._backends.cuda.sm90.traits import tile_widths


@gluon.jit
def narrow_next_product(width, WIDEST: gl.constexpr, STEP: gl.constexpr):
    assembly(_mark(WIDEST, STEP), ((WIDEST - width) // STEP,))


@gluon.constexpr_function
def _mark(widest, step):
    return f"{ptx.PRODUCT_WIDTHS} $1 {' '.join(map(str, tile_widths(widest, step)))}"
