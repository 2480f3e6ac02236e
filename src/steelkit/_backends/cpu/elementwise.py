"""outputs = function(inputs), element by element, on the CPU.

An item is a piece of one row, and vectors run along it. Bandwidth-bound for a cheap function.
"""

import math
from collections.abc import Sequence

from steelkit._backends.cpu.complex_parts import as_complex
from steelkit._backends.cpu.elements import load_each, store_each, vector_width
from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan
from steelkit._backends.cpu.simd.control import unravel, vectors
from steelkit._backends.cpu.simd.graphs import apply
from steelkit._backends.cpu.simd.launch import kernel
from steelkit._backends.cpu.simd.memory import Source, Tensor
from steelkit._backends.cpu.simd.values import Value, smaller
from steelkit._integers import ceil_div
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import MapProblem
from steelkit._sizes import at_most


def add_to(plan: Plan, problem: MapProblem) -> None:
    *outer, length = problem.shape
    grid = (*outer, ceil_div(length, MIN_TASK_WORK))
    items = math.prod(grid)
    launch = elementwise(
        items,
        plan.grain(items, at_most(length, MIN_TASK_WORK)),
        grid,
        length,
        as_complex(problem.inputs),
        as_complex(problem.outputs),
        function=problem.function,
        width=vector_width(plan.hardware, problem.function.output_dtypes),
    )
    plan.launches.append(launch)


@kernel
def elementwise(
    item: Value,
    grid: Sequence[Value],
    length: Value,
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    function: Graph,
    width: int,
) -> None:
    *row, piece = unravel(item, grid)
    start = piece * MIN_TASK_WORK
    for column, lanes in vectors(start, smaller(start + MIN_TASK_WORK, length), width):
        results = apply(function, load_each(inputs, (*row, column), lanes), width)
        store_each(outputs, (*row, column), results, lanes)
