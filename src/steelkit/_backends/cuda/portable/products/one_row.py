"""The mainloop of one row times quantized weights, on the FMA units.

A thread takes a *span* of K in each of the tile's columns. It loads all that it needs itself, so
nothing passes between threads until the end. The loader of `a` has a row for each span.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.hardware import VECTOR_BYTES
from steelkit._backends.cuda.portable.functions import fused_multiply_add
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.operands import along, offset
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.portable.products import packed
from steelkit._backends.cuda.portable.products.packed import unit_codes, unstack
from steelkit._backends.cuda.portable.products.tiles import ProductTile
from steelkit._ir.formats import RUN

_VECTOR_BITS = tl.constexpr(8 * VECTOR_BYTES)


@triton.constexpr_function
def span_of(bits, bits_of_a):
    """A unit; or up to one vector of words and four of `a`, whose loads would conflict in L1."""
    fitting = min(_VECTOR_BITS.value // bits, 4 * _VECTOR_BITS.value // bits_of_a, RUN)
    return max(unit_codes(bits), fitting if packed.unit_words(bits) == 1 else 0)


@triton.jit
def sum_one_row(a, b, tile, steps, TILE: ProductTile, ARITHMETIC: Arithmetic):
    """This follows the earlier kernels itself, once it has worked out its addresses."""
    A_BITS: tl.constexpr = a.matrices.base.dtype.element_ty.primitive_bitwidth
    SPAN: tl.constexpr = span_of(b.bits, A_BITS)
    SPANS: tl.constexpr = TILE.k // SPAN
    WIDTH: tl.constexpr = _VECTOR_BITS // A_BITS
    batch, _, column = tile
    # One flat axis, or Triton would deal out each array's elements to the threads in its own way.
    places = along(0, TILE.n * SPANS, 0)
    rows = tl.minimum(column + places // SPANS, b.words[0].rows - 1)
    sums = tl.zeros((TILE.n, SPANS), ARITHMETIC.accumulator)
    for step in range(steps):
        follow_earlier_kernels()
        values = ()
        for first in tl.static_range(0, SPAN, WIDTH):
            vector = a.load(a, batch, step * SPANS, first, SPANS, WIDTH, ARITHMETIC)
            values = values + unstack(vector[None, :, :])
        spans = step * SPANS + places % SPANS
        spans, inside = tl.minimum(spans, a.matrices.rows - 1), spans < a.matrices.rows
        words = _load_words(b, batch, rows, spans, inside, TILE.n, SPAN // unit_codes(b.bits))
        for first in tl.static_range(0, SPAN, b.group_size):
            groups = (spans * SPAN + first) // b.group_size
            stored = [tl.load(_locate(x, batch, rows, groups)) for x in b.factors]
            factors = [packed.factor_value(b, x.reshape(sums.shape)).to(sums.dtype) for x in stored]
            for code in tl.static_range(first, min(first + b.group_size, SPAN)):
                weights = packed.weights_of(packed.codes_of(b, words, code, 1, 1), factors)
                sums = fused_multiply_add(weights, values[code].to(sums.dtype), sums)
    return tl.sum(sums, 1)[None, :]


@triton.jit
def _load_words(b, batch, rows, spans, inside, ROWS: tl.constexpr, UNITS: tl.constexpr):
    """A tuple of those in a span, which has either one unit or units of one word."""
    units = spans * UNITS + along(0, UNITS, 1)
    words = ()
    for place in tl.static_range(len(b.words)):
        vector = tl.load(_locate(b.words[place], batch, rows, units), inside, other=0)
        words = words + unstack(vector.reshape(ROWS, rows.shape[0] // ROWS, UNITS))
    return words


@triton.jit
def _locate(matrices, batch, rows, columns):
    """The offsets are summed first, so that no row holds a 64-bit address in registers."""
    within = rows * matrices.row_stride + columns * matrices.column_stride
    return matrices.base + offset(batch, matrices.batch_strides) + within
