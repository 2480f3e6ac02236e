"""outputs = function(inputs), element by element, on the CPU.

An item is a piece of a long row, or several short rows, and vectors run along them. Bandwidth-bound
for a cheap function.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu.complex_parts import as_complex
from steelkit._backends.cpu.elements import load_each, store_each, vector_width
from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan, work_of_element
from steelkit._backends.cpu.relayout import (
    TILE_SIDE,
    is_contiguous_across,
    needs_transposing,
    row_major,
)
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, unravel, vectors, when
from steelkit._backends.simd.graphs import apply
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import Value, smaller
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import MapProblem
from steelkit._ir.view import only_views
from steelkit._sizes import at_most


def add_to(plan: Plan, problem: MapProblem) -> None:
    inputs, outputs = as_complex(problem.inputs), as_complex(problem.outputs)
    arrays, *axes, last = [*inputs, *outputs], *range(len(problem.shape))
    placement = problem.placement
    across = [x for x in axes if any(is_contiguous_across(each, last, x) for each in arrays)][-1:]
    order = [*(axis for axis in axes if axis not in across), *across, last]

    def as_matrices(x: Any) -> Any:
        return x.permute(order) if axes else x.insert_axis(0)

    matrices = [*map(as_matrices, arrays)]
    *outer, rows, columns = only_views(matrices)[-1].shape
    if across:
        item_rows = at_most(rows, TILE_SIDE)
        item_columns = round_up(MIN_TASK_WORK // item_rows, TILE_SIDE)
    else:
        item_rows, item_columns = ceil_div(MIN_TASK_WORK, columns), MIN_TASK_WORK
    grid = (*outer, ceil_div(rows, item_rows), ceil_div(columns, item_columns))
    items = math.prod(grid)
    elements = at_most(rows, item_rows) * at_most(columns, item_columns)
    launch = elementwise(
        items,
        plan.grain(items, elements * (1 + work_of_element(problem.function))),
        grid,
        (rows, columns, item_rows, item_columns),
        tuple(matrices[: len(inputs)]),
        tuple(matrices[len(inputs) :]),
        placement and (as_matrices(placement.rows), placement.row_bytes),
        function=problem.function,
        width=vector_width(plan.hardware, problem.function.output_dtypes),
    )
    plan.launches.append(launch)


@kernel
def elementwise(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    placement: tuple[Tensor, Value] | None,
    *,
    function: Graph,
    width: int,
) -> None:
    (*outer, down, across), (rows, columns, item_rows, item_columns) = unravel(item, grid), sizes
    top, first = down * item_rows, across * item_columns
    height, stop = smaller(item_rows, rows - top), smaller(first + item_columns, columns)
    is_tiled = any(needs_transposing(x[*outer, :, :]) for x in (*inputs, *outputs))
    step = TILE_SIDE if is_tiled else item_columns
    for left in loop(first, stop, step):
        count = smaller(step, stop - left)
        tiles = [[x[*outer, top:, left:] for x in part] for part in (inputs, outputs)]
        with row_major(tiles[0], [] if placement else tiles[1], height, count) as staged:
            sources, targets = staged[0], staged[1] or tiles[1]
            for row in loop(0, height):
                with _placed(targets, placement, (*outer, top + row, 0)) as places:
                    for column, lanes in vectors(0, count, width):
                        results = apply(function, load_each(sources, (row, column), lanes), width)
                        store_each(places, (row, column), results, lanes)


@contextlib.contextmanager
def _placed(
    targets: Sequence[Tensor], placement: tuple[Tensor, Value] | None, position: Any
) -> Iterator[Sequence[Tensor]]:
    """The targets, moved to the row that is named for a position. The body is skipped for -1."""
    if placement is None:
        yield targets
        return
    rows, row_bytes = placement
    with when((row := rows[position].load()) >= 0):
        yield [
            Tensor(x.pointer.advanced(row * row_bytes, DType.uint8), x.dtype, x.strides)
            for x in targets
        ]
