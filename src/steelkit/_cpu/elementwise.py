"""outputs = function(inputs), element by element, on the CPU.

An item is a piece of one row, and vectors run along it. Bandwidth-bound for a cheap function.
"""

import math
from collections.abc import Sequence
from typing import Any

from steelkit._cpu.complex_parts import in_pairs, join, split
from steelkit._cpu.plan import MIN_TASK_WORK, Plan
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Source,
    Tensor,
    Value,
    apply,
    kernel,
    smaller,
    unravel,
    vectors,
)
from steelkit._cpu.simd.memory import is_known
from steelkit._cpu.simd.target import PREFETCH_BYTES, Target
from steelkit._dtypes import DType
from steelkit._expr.graph import Graph
from steelkit._integers import ceil_div
from steelkit._problems import MapProblem

_MAX_LANES = 32  # wider vectors of bytes only make the code for ragged edges longer
_SINGLE_STREAM_BYTES = 4 * PREFETCH_BYTES


def add_to(plan: Plan, problem: MapProblem) -> None:
    *outer, length = problem.shape
    grid = (*outer, ceil_div(length, MIN_TASK_WORK))
    items = math.prod(grid)
    launch = elementwise(
        items,
        plan.grain(items, min(length, MIN_TASK_WORK)),
        grid,
        length,
        in_pairs(problem.inputs),
        in_pairs(problem.outputs),
        function=problem.function,
        width=vector_width(plan.target, problem.function.output_dtypes),
    )
    plan.launches.append(launch)


def vector_width(target: Target, dtypes: Sequence[DType]) -> int:
    """As many lanes as keep the widest of `dtypes` in one register."""
    return min(_MAX_LANES, *(target.lanes(dtype.widened) for dtype in dtypes))


def width_to_hold(count: int) -> int:
    """The narrowest vector with `count` lanes. A mostly masked store stalls the loads after it."""
    return 1 << (count - 1).bit_length()


def load_each(sources: Sequence[Source], position: Any, lanes: Lanes) -> list[Value]:
    return [part for source in sources for part in split(source[position].load(lanes))]


def prefetch_each(sources: Sequence[Source], position: Any, width: int) -> None:
    for source in sources:
        source[position].prefetch(level=2, width=width)


def prefetch_along(lines: Sequence[Source], position: Index, count: int) -> None:
    """Ask for the `count` elements that a single stream will soon reach."""
    for line in lines:
        if isinstance(line, Tensor) and any(is_known(line.strides[0], step) for step in (1, -1)):
            line[position + _SINGLE_STREAM_BYTES // line.dtype.itemsize].prefetch(width=count)


def store_each(
    targets: Sequence[Tensor], position: Any, values: Sequence[Value], lanes: Lanes
) -> None:
    remaining = iter(values)
    for target in targets:
        target[position].store(join([next(remaining) for _ in target.dtype.parts]), lanes)
    assert next(remaining, None) is None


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
