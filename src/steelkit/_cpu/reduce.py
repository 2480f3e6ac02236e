"""Reductions on the CPU, for any Fold.

The reduced elements are cut into *leaves*, runs along the innermost reduced axis in which no
accumulator takes more than 16 values, and a Cascade combines the leaves pairwise. If there are
few outputs, the leaves are shared out in *segments*, whose carries a second pass reduces. The
problem alone decides these cuts, so the bits do not depend on the number of threads.

Vectors run along the axis that is innermost in memory: a reduced one in `reduce_rows`, a kept one
in `reduce_columns`. Both are bound by memory bandwidth, for a cheap operator.

With a `function`, as for softmax, an item then walks its elements again while they are cached,
and stores the function of each and of the results.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from steelkit._arrays.view import Operand, View, only_views
from steelkit._cpu import elementwise
from steelkit._cpu.carries import (
    Cascade,
    Running,
    VectorFold,
    interleaves,
    run_together,
    runs_along_rows,
    strip_columns,
    width_for_groups,
)
from steelkit._cpu.elementwise import (
    load_each,
    prefetch_along,
    prefetch_each,
    store_each,
    vector_width,
    width_to_hold,
)
from steelkit._cpu.plan import Plan
from steelkit._cpu.simd import (
    Lanes,
    Source,
    Tensor,
    Value,
    apply,
    kernel,
    loop,
    scratch,
    smaller,
    unravel,
    vectors,
)
from steelkit._cpu.simd.target import CACHE_LINE_BYTES
from steelkit._cpu.simd.values import powers_of_two_below
from steelkit._expr.graph import Graph
from steelkit._integers import ceil_div
from steelkit._problems import Fold, NormaliseProblem, ReduceProblem

_ACCUMULATORS = 4  # independent chains, to hide the operator's latency
_LEAF_STEPS = 16
_LEAF_ROWS = 8  # as many streams as prefetchers follow well
_WHOLE_ROW_VECTORS = 4  # a row this short is taken as one vector, to read memory in order
_ENOUGH_ITEMS = 64
_MIN_SEGMENT_WORK = 1 << 16
_MIN_SEGMENT_ROWS = 256  # which keeps the partial results under 1% of the input


def add_to(plan: Plan, problem: ReduceProblem | NormaliseProblem) -> None:
    fold, rank, shape = problem.fold, problem.kept_rank, problem.outputs[0].shape
    kept, (*outer, length) = shape[:rank], shape[rank:]
    function = problem.function if isinstance(problem, NormaliseProblem) else None
    inputs, width = problem.inputs, vector_width(plan.target, fold.carry)
    constants: dict[str, Any] = {"function": function}

    group = kept[-1] if function is None and interleaves(inputs, -1, rank - 1) else 1
    if group > 1 or runs_along_rows(inputs, length, kept[-1], rank - 1):
        launch, strip, min_leaves = reduce_rows, group, 1
        width = width_for_groups(_row_width(fold, inputs, width), group)
        inputs = run_together(inputs, rank - 1) if group > 1 else inputs
        leaf_length = width // group * _ACCUMULATORS * _LEAF_STEPS
        constants["group"] = group
    else:
        launch, inputs = reduce_columns, _columns_last(inputs, rank)
        width = width_to_hold(kept[-1]) if kept[-1] <= _WHOLE_ROW_VECTORS * width else width
        strip, leaf_length = min(kept[-1], strip_columns(fold, width)), _LEAF_ROWS
        min_leaves = _MIN_SEGMENT_ROWS // _LEAF_ROWS
    leaf_grid = (*outer, ceil_div(length, leaf_length))
    grid = (*kept[:-1], ceil_div(kept[-1], strip))
    leaves, leaf_work = math.prod(leaf_grid), strip * min(length, leaf_length)
    even_share = ceil_div(leaves, ceil_div(_ENOUGH_ITEMS, math.prod(grid)))
    segment_leaves = max(even_share, ceil_div(_MIN_SEGMENT_WORK, leaf_work), min_leaves)
    segments = ceil_div(leaves, segment_leaves)

    outputs: Sequence[Operand]
    if isinstance(problem, NormaliseProblem):
        if segments > 1:
            reduction, elements = problem.in_two_passes(plan.temporary)
            add_to(plan, reduction)
            elementwise.add_to(plan, elements)
            return
        outputs = problem.outputs if launch is reduce_rows else _columns_last(problem.outputs, rank)
    elif segments > 1:
        outputs = partials = tuple(plan.temporary((segments, *kept), part) for part in fold.carry)
        fold = fold.to_carries()
    else:
        outputs = tuple(view.with_axes([(1, 0), *view.axes()[:rank]]) for view in problem.outputs)

    items = segments * math.prod(grid)
    grain = plan.grain(items, leaf_work * min(leaves, segment_leaves))
    cuts = (segments, *grid), leaf_grid, segment_leaves, (length * group, kept[-1])
    plan.launches.append(
        launch(items, grain, *cuts, inputs, outputs, fold=fold, width=width, **constants)
    )
    if segments > 1:
        assert isinstance(problem, ReduceProblem)
        add_to(plan, _second_pass(problem, partials))


def _row_width(fold: Fold, inputs: Sequence[Operand], width: int) -> int:
    if sum(node.op != "input" for node in (*fold.prologue.nodes, *fold.combine.nodes)) > 1:
        return width
    # The loads alone set the pace, and each wider one of an unaligned row would touch two lines.
    return min(width, CACHE_LINE_BYTES // 2 // inputs[0].dtype.itemsize)


def _columns_last(operands: Sequence[Operand], kept_rank: int) -> tuple[Operand, ...]:
    order = list(range(max((view.rank for view in only_views(operands)), default=kept_rank)))
    order.append(order.pop(kept_rank - 1))
    return tuple(operand.permute(order) for operand in operands)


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
    function: Graph | None,
    width: int,
    group: int,
) -> None:
    """An item is one segment of one output, or of a group whose inputs interleave."""
    number, *kept = unravel(item, grid)
    length, _ = sizes
    segment = _Segment(number, leaf_grid, segment_leaves)
    folding, step = VectorFold(fold, width, group), width * _ACCUMULATORS
    cascade = Cascade(folding, width)

    for leaf, outer, start, stop in segment.leaves(length, step * _LEAF_STEPS):
        rows = [source[*kept, *outer] for source in inputs]
        chains = [Running(folding.identity) for _ in range(_ACCUMULATORS)]
        unrolled_stop = stop - (stop - start) % step
        for first in loop(start, unrolled_stop, step):
            prefetch_along(rows, first, step)
            for offset, chain in zip(range(0, step, width), chains, strict=True):
                element = folding.read(rows, first + offset, Lanes(width))
                chain.carry = folding.combine(chain.carry, element)
        total = Running(functools.reduce(folding.combine, (chain.carry for chain in chains)))
        for position, lanes in vectors(unrolled_stop, stop, width):
            total.carry = folding.combine(total.carry, folding.read(rows, position, lanes))
        cascade.push(leaf, 0, total.carry)

    carry = cascade.total(segment.count, 0)
    for distance in reversed(powers_of_two_below(folding.steps)):
        partners = folding.pick(carry, (at ^ distance for at in range(folding.steps)))
        carry = folding.combine(carry, partners)
    carry = [part.first_lanes(group) for part in carry]
    if function is None:
        folding.write(outputs, (number, *kept), carry, Lanes(group))
        return
    results = apply(fold.epilogue, carry, 1)
    for _, outer, start, stop in segment.leaves(length, step * _LEAF_STEPS):
        for column, lanes in vectors(start, stop, width):
            _normalise(function, inputs, results, outputs, (*kept, *outer, column), lanes)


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
    function: Graph | None,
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
    results = [scratch(dtype, strip_width) for dtype in fold.epilogue.output_dtypes]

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
        carry = cascade.total(segment.count, column)
        if function is None:
            folding.write(outputs, (number, *kept, first + column), carry, lanes)
        else:
            store_each(results, column, apply(fold.epilogue, carry, width), Lanes(width))
    if function is not None:
        for _, outer, start, stop in segment.leaves(length, _LEAF_ROWS):
            for row in loop(start, stop):
                for column, lanes in vectors(0, count, width):
                    position = (*kept, *outer, row, first + column)
                    found = load_each(results, column, Lanes(width))
                    _normalise(function, inputs, found, outputs, position, lanes)


def _normalise(
    function: Graph,
    inputs: Sequence[Source],
    results: Sequence[Value],
    outputs: Sequence[Tensor],
    position: Any,
    lanes: Lanes,
) -> None:
    values = apply(function, [*load_each(inputs, position, lanes), *results], lanes.width)
    store_each(outputs, position, values, lanes)
