"""Plans for a ReduceProblem.

If there are few outputs, the leaves are divided into *splits*, and a second pass reduces their
carries. The splits depend on the Problem alone, so the bits do not depend on the number of threads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit import _invariance
from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.complex_parts import as_complex
from steelkit._backends.cpu.elements import vector_width
from steelkit._backends.cpu.folds.layouts import (
    columns_last,
    interleaves,
    is_bound_by_loads,
    merge_interleaved,
    runs_along_rows,
    strip_columns,
    strip_for_cores,
    width_for_groups,
)
from steelkit._backends.cpu.folds.reduce import LEAF_ROWS, LEAF_VECTORS, reduce_columns, reduce_rows
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan, work_of_element
from steelkit._backends.simd.target import CACHE_LINE_BYTES, Target
from steelkit._integers import ceil_div, clamp, power_of_two_above
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import Fold, MapProblem, ReduceProblem
from steelkit._ir.view import Layout, Operand, Shape, by_falling_stride, merge_axes, only_views
from steelkit._sizes import at_least, at_most

_WHOLE_ROW_VECTORS = 4  # a row this short is taken as one vector, to read memory in order
_NARROW_COLUMNS = 64
_STRIP_ELEMENTS = 4096  # in a strip of short rows
_MIN_SPLIT_WORK = 1 << 16
_MIN_SPLIT_ROWS = 256  # which keeps the partial results under 1% of the input


class _Layout(NamedTuple):
    """How a reduction's elements are read, and cut into leaves and splits."""

    by_rows: bool
    width: int
    group: int  # of rows that interleave
    leaf_grid: Shape
    split_leaves: int

    @staticmethod
    def choose(problem: ReduceProblem, target: Target) -> "_Layout":
        fold, inputs, rank = problem.fold, problem.inputs, problem.kept_rank
        shape, width = problem.outputs[0].shape, vector_width(target, fold.carry)
        (*kept, columns), (*outer, length) = shape[:rank], shape[rank:]
        can_group = not _invariance.is_on() and interleaves(inputs, -1, rank - 1)
        group = int(columns) if can_group else 1
        by_rows = can_group or runs_along_rows(inputs, length, columns, rank - 1)
        if by_rows:
            width, strip = width_for_groups(_row_width(fold, inputs, width), group), group
            leaf_length, min_leaves = width // group * LEAF_VECTORS, 1
        else:
            width = power_of_two_above(columns) if columns <= _WHOLE_ROW_VECTORS * width else width
            strip = at_most(columns, strip_columns(fold, width))
            leaf_length, min_leaves = LEAF_ROWS, _MIN_SPLIT_ROWS // LEAF_ROWS
        leaf_grid = (*outer, ceil_div(length, leaf_length))
        strips = 1 if _invariance.is_on() else math.prod(kept) * ceil_div(columns, strip)
        wanted = ceil_div(ENOUGH_ITEMS, strips)
        worthwhile = ceil_div(_MIN_SPLIT_WORK, strip * at_most(length, leaf_length))
        split_leaves = at_least(
            ceil_div(math.prod(leaf_grid), wanted), at_least(worthwhile, min_leaves)
        )
        return _Layout(by_rows, width, group, leaf_grid, split_leaves)

    @property
    def splits(self) -> int:
        return ceil_div(math.prod(self.leaf_grid), self.split_leaves)


def add_to(plan: Plan, problem: ReduceProblem) -> None:
    problem = replace(
        problem, inputs=as_complex(problem.inputs), outputs=as_complex(problem.outputs)
    )
    if problem.operands or not _outputs_hinder(problem):
        _add_passes(plan, problem)
        return
    # So the results are made in the inputs' layout, and then copied.
    shape, targets = problem.outputs[0].shape, [x.without_repeats() for x in problem.outputs]
    order = by_falling_stride(range(len(shape)), problem.inputs)
    inverse = [*map(order.index, range(len(shape)))]
    results = [plan.temporary(x.permute(order).shape, x.dtype).permute(inverse) for x in targets]
    reduced = range(problem.kept_rank, len(shape))
    axes = ReduceProblem.arranged(problem.fold, problem.inputs, results, shape, reduced)
    _add_passes(
        plan, replace(problem, inputs=axes.inputs, outputs=axes.outputs, kept_rank=axes.kept_rank)
    )
    copy = identity_graph([x.dtype for x in results])
    elementwise.add_to(plan, MapProblem.arranged(copy, results, targets))


def _outputs_hinder(problem: ReduceProblem) -> bool:
    """Whether only the outputs keep a short axis short."""
    rank, shape, views = problem.kept_rank, problem.outputs[0].shape, only_views(problem.inputs)
    if rank == 1 or not views or shape[rank - 1] >= _NARROW_COLUMNS:
        return False
    return merge_axes(views, rank - 2, rank)[0].rank < len(shape)


def _add_passes(plan: Plan, problem: ReduceProblem) -> None:
    layout, rank = _Layout.choose(problem, plan.hardware), problem.kept_rank
    if layout.splits == 1:
        _add_pass(plan, problem, layout, _by_splits(problem.outputs, rank))
    else:
        shape = (layout.splits, *problem.kept_shape)
        partials = tuple(plan.temporary(shape, dtype) for dtype in problem.fold.carry)
        _add_pass(plan, problem.first_pass(), layout, partials)
        splits_last = tuple(view.permute([*range(1, rank + 1), 0]) for view in partials)
        _add_passes(plan, problem.second_pass(splits_last))


def _by_splits(operands: Sequence[Any], rank: int) -> tuple[Any, ...]:
    """With an axis for one split, and then the kept ones."""
    return tuple(
        x.with_axes([(1, 0), *x.axes()[:rank]]) if isinstance(x, Layout) else x for x in operands
    )


def _add_pass(
    plan: Plan, problem: ReduceProblem, layout: _Layout, outputs: tuple[Operand, ...]
) -> None:
    """The outputs have an axis for the splits, and then the kept ones."""
    rank, shape, inputs = problem.kept_rank, problem.outputs[0].shape, problem.inputs
    (*kept, columns), row_length = shape[:rank], ceil_div(math.prod(shape[rank:]), layout.splits)
    constants: dict[str, Any] = {"fold": problem.fold, "width": layout.width}
    if layout.by_rows:
        launch, constants["group"] = reduce_rows, layout.group
        strip = clamp(_STRIP_ELEMENTS // row_length, 1, layout.width)
        if layout.group > 1:
            inputs, columns, strip = merge_interleaved(inputs, rank - 1), 1, 1
    else:
        cores = ceil_div(plan.hardware.cores, layout.splits * math.prod(kept))
        strip = strip_for_cores(problem.fold, layout.width, columns, cores)
        launch, inputs = reduce_columns, columns_last(inputs, rank, len(shape))
    grid = (layout.splits, *kept, ceil_div(columns, strip))
    items = math.prod(grid)
    work = work_of_element(problem.fold.prologue, problem.fold.combine)
    grain = plan.grain(items, at_most(strip, columns) * layout.group * row_length * work)
    leaves = layout.leaf_grid, layout.split_leaves
    sizes = shape[-1] * layout.group, columns, strip
    arrays = inputs, outputs, _by_splits(problem.operands, rank)
    plan.launches.append(launch(items, grain, grid, leaves, sizes, *arrays, **constants))


def _row_width(fold: Fold, inputs: Sequence[Operand], width: int) -> int:
    if not (is_bound_by_loads(fold) and inputs):
        return width
    # On an unaligned row, every wider load would span two lines.
    return min(width, CACHE_LINE_BYTES // 2 // inputs[0].dtype.itemsize)
