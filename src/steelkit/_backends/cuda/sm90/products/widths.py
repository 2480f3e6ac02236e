"""Tiles whose width is not a power of two, which all of Gluon's shapes must be.

Blocks and accumulators get the next power of two, and `narrow_products` makes the tensor cores skip
the extra columns. Loads and stores are cut into *parts*: powers of two, side by side.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda import ptx
from steelkit._backends.cuda.sm90.barriers import assembly
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, halves


@gluon.constexpr_function
def part_widths(width):
    """The powers of two that add up to it, widest first."""
    return tuple(1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1)


@gluon.constexpr_function
def part_start(width, part):
    return sum(part_widths(width)[:part])


@gluon.jit
def narrow_products(WIDTH: gl.constexpr):
    if len(part_widths(WIDTH)) > 1:
        assembly(_columns_mark(WIDTH), ())


@gluon.jit
def parts_of(sums, WIDTH: gl.constexpr):
    """The parts of an accumulator's first WIDTH columns."""
    COLUMNS: gl.constexpr = sums.shape[1]
    if WIDTH == COLUMNS:
        LAYOUT: gl.constexpr = accumulator_layout(COLUMNS)
        return (gl.convert_layout(sums, LAYOUT, assert_trivial=True),)
    else:
        left, right = halves(sums)
        if WIDTH <= COLUMNS // 2:
            return parts_of(left, WIDTH)
        else:
            return parts_of(left, COLUMNS // 2) + parts_of(right, WIDTH - COLUMNS // 2)


@gluon.constexpr_function
def _columns_mark(width):
    return f"{ptx.PRODUCT_COLUMNS} {width}"
