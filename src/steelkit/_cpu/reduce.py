"""Reductions on the CPU, for any Fold.

The reduced elements are cut into *leaves*, runs along the innermost reduced axis in which no
accumulator takes more than 16 values, and a Cascade combines the leaves pairwise. If there are
few outputs, the leaves are shared out in *segments*, whose carries a second pass reduces. The
problem alone decides these cuts, so the bits do not depend on the number of threads.

Vectors run along the axis that is innermost in memory: a reduced one in `reduce_rows`, a kept one
in `reduce_columns`. Both are bound by memory bandwidth, for a cheap operator.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from steelkit._arrays.view import Operand, View
from steelkit._cpu.carries import Cascade, Running, VectorFold, runs_along_rows, strip_columns
from steelkit._cpu.elementwise import prefetch_each, vector_width, width_to_hold
from steelkit._cpu.plan import Plan
from steelkit._cpu.simd import Lanes, Source, Tensor, Value, kernel, loop, smaller, unravel, vectors
from steelkit._cpu.simd.target import CACHE_LINE_BYTES, Target
from steelkit._cpu.simd.values import powers_of_two_below
from steelkit._integers import ceil_div
from steelkit._problems import Fold, ReduceProblem

_ACCUMULATORS = 4  # independent chains, to hide the operator's latency
_LEAF_STEPS = 16
_LEAF_ROWS = 8  # as many streams as prefetchers follow well
_WHOLE_ROW_VECTORS = 4  # a row this short is taken as one vector, to read memory in order
_ENOUGH_ITEMS = 64
_MIN_SEGMENT_WORK = 1 << 16
_MIN_SEGMENT_ROWS = 256  # which keeps the partial results under 1% of the input


def add_to(plan: Plan, problem: ReduceProblem) -> None:
    fold, kept, (*outer, length) = problem.fold, problem.kept_shape, problem.reduced_shape
    by_rows = runs_along_rows(problem.inputs, length, kept[-1], len(kept) - 1)
    if by_rows:
        launch, inputs, width = reduce_rows, problem.inputs, _row_width(plan.target, problem)
        strip, leaf_length, min_leaves = 1, width * _ACCUMULATORS * _LEAF_STEPS, 1
    else:
        launch, inputs, width = (
            reduce_columns,
            _columns_last(problem),
            _column_width(plan.target, problem),
        )
        strip, leaf_length = min(kept[-1], strip_columns(fold, width)), _LEAF_ROWS
        min_leaves = _MIN_SEGMENT_ROWS // _LEAF_ROWS
    leaf_grid, grid = (
        (*outer, ceil_div(length, leaf_length)),
        (*kept[:-1], ceil_div(kept[-1], strip)),
    )
    leaves, leaf_work = math.prod(leaf_grid), strip * min(length, leaf_length)

    even_share = ceil_div(leaves, ceil_div(_ENOUGH_ITEMS, math.prod(grid)))
    segment_leaves = max(even_share, ceil_div(_MIN_SEGMENT_WORK, leaf_work), min_leaves)
    segments = ceil_div(leaves, segment_leaves)
    if segments > 1:
        outputs = tuple(plan.temporary((segments, *kept), dtype) for dtype in fold.carry)
        fold = fold.to_carries()
    else:
        outputs = tuple(
            view.with_axes([(1, 0), *view.axes()[: len(kept)]]) for view in problem.outputs
        )

    items = segments * math.prod(grid)
    grain = plan.grain(items, leaf_work * min(leaves, segment_leaves))
    cuts = (segments, *grid), leaf_grid, segment_leaves, (length, kept[-1])
    plan.launches.append(launch(items, grain, *cuts, inputs, outputs, fold=fold, width=width))
    if segments > 1:
        add_to(plan, _second_pass(problem, outputs))


def _row_width(target: Target, problem: ReduceProblem) -> int:
    fold = problem.fold
    width = vector_width(target, fold.carry)
    if sum(node.op != "input" for node in (*fold.prologue.nodes, *fold.combine.nodes)) > 1:
        return width
    # The loads alone set the pace, and each wider one of an unaligned row would touch two lines.
    return min(width, CACHE_LINE_BYTES // 2 // problem.inputs[0].dtype.itemsize)


def _column_width(target: Target, problem: ReduceProblem) -> int:
    width, columns = vector_width(target, problem.fold.carry), problem.kept_shape[-1]
    return width_to_hold(columns) if columns <= _WHOLE_ROW_VECTORS * width else width


def _columns_last(problem: ReduceProblem) -> tuple[Operand, ...]:
    order = list(range(problem.outputs[0].rank))
    order.append(order.pop(problem.kept_rank - 1))
    return tuple(operand.permute(order) for operand in problem.inputs)


def _second_pass(problem: ReduceProblem, partials: Sequence[View]) -> ReduceProblem:
    rank, segments = problem.kept_rank, partials[0].shape[0]
    return replace(
        problem,
        fold=problem.fold.from_carries(),
        inputs=tuple(view.permute([*range(1, rank + 1), 0]) for view in partials),
        outputs=tuple(
            view.with_axes([*view.axes()[:rank], (segments, 0)]) for view in problem.outputs
        ),
    )


class _Segment:
    """The leaves that one item reduces."""

    def __init__(self, number: Value, leaf_grid: Sequence[Value], segment_leaves: Value) -> None:
        self._grid = leaf_grid
        self._first = number * segment_leaves
        self.count = smaller(segment_leaves, math.prod(leaf_grid) - self._first)

    def leaves(
        self, length: Value, leaf_length: int
    ) -> Iterator[tuple[Value, list[Value], Value, Value]]:
        """Each leaf's number, its position on the outer reduced axes, and its start and stop."""
        for number in loop(0, self.count):
            *outer, inner = unravel(self._first + number, self._grid)
            start = inner * leaf_length
            yield number, outer, start, smaller(start + leaf_length, length)


@kernel
def reduce_rows(
    item: Value,
    grid: Sequence[Value],
    leaf_grid: Sequence[Value],
    segment_leaves: Value,
    sizes: tuple[Value, Value],
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    fold: Fold,
    width: int,
) -> None:
    """An item is one segment of one output."""
    number, *kept = unravel(item, grid)
    length, _ = sizes
    segment = _Segment(number, leaf_grid, segment_leaves)
    folding, step = VectorFold(fold, width), width * _ACCUMULATORS
    cascade = Cascade(folding, width)

    for leaf, outer, start, stop in segment.leaves(length, step * _LEAF_STEPS):
        rows = [source[*kept, *outer] for source in inputs]
        chains = [Running(folding.identity) for _ in range(_ACCUMULATORS)]
        unrolled_stop = stop - (stop - start) % step
        for first in loop(start, unrolled_stop, step):
            for offset, chain in zip(range(0, step, width), chains, strict=True):
                element = folding.read(rows, first + offset, Lanes(width))
                chain.carry = folding.combine(chain.carry, element)
        total = Running(functools.reduce(folding.combine, (chain.carry for chain in chains)))
        for position, lanes in vectors(unrolled_stop, stop, width):
            total.carry = folding.combine(total.carry, folding.read(rows, position, lanes))
        cascade.push(leaf, 0, total.carry)

    carry = cascade.total(segment.count, 0)
    for distance in reversed(powers_of_two_below(width)):
        carry = folding.combine(carry, [part.partners(distance) for part in carry])
    folding.write(outputs, (number, *kept), [part.lane(0) for part in carry], Lanes(1))


@kernel
def reduce_columns(
    item: Value,
    grid: Sequence[Value],
    leaf_grid: Sequence[Value],
    segment_leaves: Value,
    sizes: tuple[Value, Value],
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    fold: Fold,
    width: int,
) -> None:
    """An item is one segment of a strip of outputs. The inputs' last axis is the last kept one."""
    number, *kept, strip = unravel(item, grid)
    length, columns = sizes
    segment = _Segment(number, leaf_grid, segment_leaves)
    folding, strip_width = VectorFold(fold, width), strip_columns(fold, width)
    first = strip * strip_width
    count = smaller(strip_width, columns - first)
    cascade = Cascade(folding, strip_width)

    for leaf, outer, start, stop in segment.leaves(length, _LEAF_ROWS):
        matrices = [source[*kept, *outer, :, first:] for source in inputs]
        for column, lanes in vectors(0, count, width):
            total = Running(folding.identity)
            for row in loop(start, stop):
                prefetch_each(matrices, (row + _LEAF_ROWS, column), width)
                element = folding.read(matrices, (row, column), lanes)
                total.carry = folding.combine(total.carry, element)
            cascade.push(leaf, column, total.carry)

    for column, lanes in vectors(0, count, width):
        position = (number, *kept, first + column)
        folding.write(outputs, position, cascade.total(segment.count, column), lanes)
