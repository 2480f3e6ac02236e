"""Matrices picked by index on the CPU, or sums of them in a fixed order.

An item is a piece of one row of the result. The indices are checked first. Bandwidth-bound.
"""

import contextlib
import math
from collections.abc import Sequence

from steelkit._backends.cpu.elements import vector_width
from steelkit._backends.cpu.indexing.indices import add_check
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel, vectors, when
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Value, constant, smaller
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import TakeProblem
from steelkit._sizes import at_most

_PIECE = 2048  # elements, whose sums stay in L1


def add_to(plan: Plan, problem: TakeProblem) -> None:
    source, out = problem.source, problem.out
    add_check(plan, problem.what, problem.indices, math.prod(source.shape[:-2]))
    if abs(out.strides[-2]) == 1:
        source, out = source.transpose(), out.transpose()
    (matrices, rows, length), groups = out.shape, problem.groups
    grid = (groups.bounds.shape[0] if groups else matrices, rows, ceil_div(length, _PIECE))
    items, terms = math.prod(grid), ceil_div(problem.indices.size, grid[0])
    grain = plan.grain(items, at_most(length, _PIECE) * terms)
    width = vector_width(plan.hardware, [source.dtype, out.dtype])
    keys = groups.keys if groups and groups.is_sparse else None
    arrays = source, problem.indices, groups and groups.bounds, keys, out
    plan.launches.append(take(items, grain, grid, source.shape[:-2], length, *arrays, width=width))


@kernel
def take(
    item: Value,
    grid: Sequence[Value],
    batch_shape: Sequence[Value],
    length: Value,
    source: Tensor,
    indices: Tensor,
    bounds: Tensor | None,
    keys: Tensor | None,
    out: Tensor,
    *,
    width: int,
) -> None:
    """Sparse groups come with their `keys`."""
    position, row, piece = unravel(item, grid)
    left = piece * _PIECE
    columns = smaller(_PIECE, length - left)

    def picked(position: Value) -> Tensor:
        batch = unravel(indices[position].load().to(DType.int64), batch_shape)
        return source[*batch, row, left:]  # type: ignore[no-any-return]

    if bounds is None:
        line, target = picked(position), out[position, row, left:]
        for column, lanes in vectors(0, columns, width):
            target[column].store(line[column].load(lanes), lanes)
        return

    dtype = DType.float64 if out.dtype is DType.float64 else source.dtype.widened
    sums, start, stop = scratch(dtype, _PIECE), *(bounds[position, end].load() for end in (0, 1))
    for column in loop(0, columns, width):
        sums[column].store(constant(0, dtype, width))
    for term in loop(start, stop):
        line = picked(term)
        for column, lanes in vectors(0, columns, width):
            total = sums[column].load(Lanes(width)) + line[column].load(lanes).to(dtype)
            sums[column].store(total)
    with contextlib.nullcontext() if keys is None else when(start < stop):
        target = out[position if keys is None else keys[start].load(), row, left:]
        for column, lanes in vectors(0, columns, width):
            target[column].store(sums[column].load(Lanes(width)), lanes)
