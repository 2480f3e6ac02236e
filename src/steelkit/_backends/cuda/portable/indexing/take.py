"""out[p] = source[indices[p]], or the sum of several such matrices, in order.

A program takes some elements of a few matrices. An index out of range is never followed: it gives
NaN, or -1. Bound by memory bandwidth.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, along, below, load, store, unravel
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


@triton.jit
def take(
    source,
    indices,
    out,
    bounds,
    keys,
    batch_shape,
    matrix_shape,
    sizes,
    SUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`sizes` counts the source's matrices, those to write, and the elements of each.

    `bounds` are those of the groups, or None. `keys` is None unless the groups are sparse.
    """
    follow_earlier_kernels()
    sources, matrices, elements = sizes
    program, across = tl.program_id(0).to(matrices.dtype), tl.cdiv(elements, COLUMNS)
    matrix = below(along(program // across * ROWS, ROWS, 0), matrices)
    flat = along(program % across * COLUMNS, COLUMNS, 1)
    element = Positions(unravel(flat, matrix_shape), flat < elements)
    if bounds is not None:
        start = tl.load(bounds + 2 * matrix.indices[0], matrix.inside, other=0)
        stop = tl.load(bounds + 2 * matrix.indices[0] + 1, matrix.inside, other=0)
        values = tl.zeros((ROWS, COLUMNS), SUM)
        for term in range(tl.max(stop - start)):
            position = below(start + term, stop)
            terms = _pick(source, indices, position, element, batch_shape, sources, SUM)
            values += tl.where(position.inside, terms, 0)
        if keys is not None:
            matrix = Positions((tl.load(keys + start, start < stop),), start < stop)
    else:
        DTYPE: tl.constexpr = out.base.dtype.element_ty
        values = _pick(source, indices, matrix, element, batch_shape, sources, DTYPE)
    store(out, (matrix, element), values)


@triton.jit
def _pick(source, indices, position, element, batch_shape, sources, DTYPE: tl.constexpr):
    index = load(indices, (position,)).to(tl.int64)
    exists = (index >= 0) & (index < sources)
    batch = Positions(unravel(index.to(sources.dtype), batch_shape), position.inside & exists)
    values = load(source, (batch, element)).to(DTYPE)
    missing = tl.full((), float("nan") if values.dtype.is_floating() else -1, tl.float32)
    return tl.where(exists, values, missing.to(values.dtype))
