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
from typing import Any, NamedTuple

from steelkit._arrays.view import Operand, Shape, View, only_views
from steelkit._cpu import elementwise
from steelkit._cpu.complex_parts import as_complex
from steelkit._cpu.elements import (
    load_each,
    prefetch_along,
    prefetch_each,
    store_each,
    vector_width,
    width_to_hold,
)
from steelkit._cpu.folds.carries import (
    Cascade,
    Running,
    VectorFold,
    count_operations,
    interleaves,
    run_together,
    runs_along_rows,
    strip_columns,
    strip_for_cores,
    width_for_groups,
)
from steelkit._cpu.plan import ENOUGH_ITEMS, Plan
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
from steelkit._cpu.simd.target import CACHE_LINE_BYTES, Target
from steelkit._cpu.simd.values import powers_of_two_below
from steelkit._expr.graph import Graph
from steelkit._integers import ceil_div
from steelkit._problems import Fold, NormaliseProblem, ReduceProblem

_ACCUMULATORS = 4  # independent chains, to hide the operator's latency
_LEAF_STEPS = 16
_LEAF_ROWS = 8  # as many streams as prefetchers follow well
_WHOLE_ROW_VECTORS = 4  # a row this short is taken as one vector, to read memory in order
_MIN_SEGMENT_WORK = 1 << 16
_MIN_SEGMENT_ROWS = 256  # which keeps the partial results under 1% of the input


class _Layout(NamedTuple):
    """How a reduction's elements are walked, and cut into leaves and segments."""

    by_rows: bool
    width: int
    group: int  # of rows that interleave
    leaf_grid: Shape
    segment_leaves: int

    @staticmethod
    def choose(problem: ReduceProblem | NormaliseProblem, target: Target) -> "_Layout":
        fold, inputs, rank = problem.fold, problem.inputs, problem.kept_rank
        shape, width = problem.outputs[0].shape, vector_width(target, fold.carry)
        (*kept, columns), (*outer, length) = shape[:rank], shape[rank:]
        can_group = isinstance(problem, ReduceProblem) and interleaves(inputs, -1, rank - 1)
        group = columns if can_group else 1
        by_rows = can_group or runs_along_rows(inputs, length, columns, rank - 1)
        if by_rows:
            width, strip = width_for_groups(_row_width(fold, inputs, width), group), group
            leaf_length, min_leaves = width // group * _ACCUMULATORS * _LEAF_STEPS, 1
        else:
            width = width_to_hold(columns) if columns <= _WHOLE_ROW_VECTORS * width else width
            strip = min(columns, strip_columns(fold, width))
            leaf_length, min_leaves = _LEAF_ROWS, _MIN_SEGMENT_ROWS // _LEAF_ROWS
        leaf_grid = (*outer, ceil_div(length, leaf_length))
        wanted = ceil_div(ENOUGH_ITEMS, math.prod(kept) * ceil_div(columns, strip))
        worthwhile = ceil_div(_MIN_SEGMENT_WORK, strip * min(length, leaf_length))
        segment_leaves = max(ceil_div(math.prod(leaf_grid), wanted), worthwhile, min_leaves)
        return _Layout(by_rows, width, group, leaf_grid, segment_leaves)

    @property
    def segments(self) -> int:
        return ceil_div(math.prod(self.leaf_grid), self.segment_leaves)


def add_to(plan: Plan, problem: ReduceProblem | NormaliseProblem) -> None:
    problem = replace(
        problem, inputs=as_complex(problem.inputs), outputs=as_complex(problem.outputs)
    )
    layout, rank = _Layout.choose(problem, plan.target), problem.kept_rank
    if isinstance(problem, NormaliseProblem) and layout.segments == 1:
        outputs = problem.outputs if layout.by_rows else _columns_last(problem.outputs, rank)
        _add_pass(plan, problem, layout, outputs, problem.function)
    elif isinstance(problem, NormaliseProblem):
        reduction, elements = problem.in_two_passes(plan.temporary)
        add_to(plan, reduction)
        elementwise.add_to(plan, elements)
    elif layout.segments == 1:
        outputs = tuple(view.with_axes([(1, 0), *view.axes()[:rank]]) for view in problem.outputs)
        _add_pass(plan, problem, layout, outputs)
    else:
        shape = (layout.segments, *problem.kept_shape)
        partials = tuple(plan.temporary(shape, dtype) for dtype in problem.fold.carry)
        _add_pass(plan, replace(problem, fold=problem.fold.to_carries()), layout, partials)
        add_to(plan, _second_pass(problem, partials))


def _add_pass(
    plan: Plan,
    problem: ReduceProblem | NormaliseProblem,
    layout: _Layout,
    outputs: tuple[Operand, ...],
    function: Graph | None = None,
) -> None:
    rank, shape, inputs = problem.kept_rank, problem.outputs[0].shape, problem.inputs
    *kept, columns = shape[:rank]
    constants: dict[str, Any] = {"fold": problem.fold, "function": function, "width": layout.width}
    if layout.by_rows:
        launch, strip, constants["group"] = reduce_rows, layout.group, layout.group
        inputs = run_together(inputs, rank - 1) if layout.group > 1 else inputs
    else:
        cores = ceil_div(plan.target.cores, layout.segments * math.prod(kept))
        strip = strip_for_cores(problem.fold, layout.width, columns, cores)
        launch, inputs = reduce_columns, _columns_last(inputs, rank)
    grid = (layout.segments, *kept, ceil_div(columns, strip))
    items = math.prod(grid)
    grain = plan.grain(items, strip * ceil_div(math.prod(shape[rank:]), layout.segments))
    cuts = grid, layout.leaf_grid, layout.segment_leaves, (shape[-1] * layout.group, columns, strip)
    plan.launches.append(launch(items, grain, *cuts, inputs, outputs, **constants))


def _row_width(fold: Fold, inputs: Sequence[Operand], width: int) -> int:
    if count_operations(fold.prologue, fold.combine) > 1:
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
    sizes: Sequence[Value],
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
    length, *_ = sizes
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
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    fold: Fold,
    function: Graph | None,
    width: int,
) -> None:
    """An item is one segment of a strip of outputs. The inputs' last axis is the last kept one."""
    number, *kept, strip = unravel(item, grid)
    length, columns, strip_width = sizes
    segment = _Segment(number, leaf_grid, segment_leaves)
    folding, capacity = VectorFold(fold, width), strip_columns(fold, width)
    first = strip * strip_width
    count = smaller(strip_width, columns - first)
    cascade = Cascade(folding, capacity)
    results = [scratch(dtype, capacity) for dtype in fold.epilogue.output_dtypes]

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
