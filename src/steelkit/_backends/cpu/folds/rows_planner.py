"""Plans for a RowProblem: one kernel, or passes over memory if the rows are few and long."""

import math

from steelkit import _invariance
from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.complex_parts import as_complex
from steelkit._backends.cpu.elements import vector_width
from steelkit._backends.cpu.folds import reduce_planner
from steelkit._backends.cpu.folds.layouts import (
    columns_last,
    runs_along_rows,
    strip_columns,
    strip_for_cores,
)
from steelkit._backends.cpu.folds.reduce import LEAF_ROWS, LEAF_VECTORS
from steelkit._backends.cpu.folds.rows import Traits, rowwise_columns, rowwise_rows
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan, work_of_element
from steelkit._integers import ceil_div, clamp
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import MapProblem, RowProblem
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import View, by_falling_stride, in_parts, only_views
from steelkit._sizes import at_most

_STRIP_ELEMENTS = 4096  # of short rows, which later stages read again from L1
_MAX_CACHED_LENGTH = 1 << 19  # of a row that is read again from L2 or L3
_LONG_ROW = 1 << 16  # of which fewer than a few are better shared among the cores
_FEW_ROWS = 8
_HOISTING_LENGTH = 64

# The rows whose terms an item adds one after another. More would cost accuracy, and fewer memory.
_SUMMED_ROWS = range(16, 129)


def add_to(plan: Plan, problem: RowProblem) -> None:
    folds, function = stages_of(problem.function, len(problem.inputs))
    rank, length = problem.kept_rank, problem.length
    rows, columns = math.prod(problem.kept_shape), problem.kept_shape[-1]
    streams = [x for x in only_views(problem.inputs) if problem.varies_along_rows(x)]
    by_rows = runs_along_rows(streams, problem.shape[-1], columns, rank - 1)
    # A map would compute what is the same along a row again for each vector.
    hoists = by_rows and not folds and length >= _HOISTING_LENGTH and any(problem.elements)
    is_one_pass = not (problem.sums or hoists) and len(folds) + bool(problem.elements) <= 1
    are_few = not _invariance.is_on() and rows < _FEW_ROWS
    is_long = length >= _MAX_CACHED_LENGTH or (length >= _LONG_ROW and are_few)
    if not by_rows:
        is_long = length * at_most(columns, 64) >= _MAX_CACHED_LENGTH
    if is_one_pass or is_long or (problem.sums and not by_rows):
        for each in problem.in_passes(plan.temporary):
            match each:
                case MapProblem():
                    elementwise.add_to(plan, each)
                case RowProblem():
                    add_to(plan, each)
                case _:
                    reduce_planner.add_to(plan, each)
        return
    if _stores_across(problem, streams):
        _add_with_copy(plan, problem)
        return
    elements, totals, terms = problem.split_outputs(function.outputs)
    traits = Traits(
        folds,
        function.giving([*elements, *terms]),
        function.giving(totals),
        tuple(map(problem.varies_along_rows, problem.inputs)),
        vector_width(
            plan.hardware, [*(x for fold in folds for x in fold.carry), *function.output_dtypes]
        ),
    )
    work = length * (len(folds) + work_of_element(function, *(fold.prologue for fold in folds)))
    (_add_by_rows if by_rows else _add_by_columns)(plan, problem, traits, work)


def _stores_across(problem: RowProblem, streams: list[View]) -> bool:
    """Whether the elements' innermost axis is another than the inputs'."""
    axes = range(len(problem.shape))
    ours, theirs = (by_falling_stride(axes, x) for x in (problem.elements, streams))
    return bool(problem.elements and streams) and ours[-1] != theirs[-1]


def _add_with_copy(plan: Plan, problem: RowProblem) -> None:
    """The elements are made in the inputs' layout, and then transposed."""
    streams = [x for x in only_views(problem.inputs) if problem.varies_along_rows(x)]
    axes = range(len(problem.shape))
    order, targets = by_falling_stride(axes, streams), as_complex(problem.elements)
    inverse = [*map(order.index, axes)]
    made = [plan.temporary(x.permute(order).shape, x.dtype).permute(inverse) for x in targets]
    groups = in_parts(made), problem.totals, problem.sums
    arranged = RowProblem.arranged(
        problem.function, problem.inputs, groups, problem.shape, axes[problem.kept_rank :]
    )
    add_to(plan, arranged)
    elementwise.add_to(
        plan, MapProblem.arranged(identity_graph([x.dtype for x in made]), made, targets)
    )


def _add_by_rows(plan: Plan, problem: RowProblem, traits: Traits, work: int) -> None:
    rows, (*outer, length) = math.prod(problem.kept_shape), problem.reduced_shape
    block = strip = clamp(_STRIP_ELEMENTS // problem.length, 1, traits.width)
    partials, last_pass = list[View](), None
    if problem.sums:  # the blocks fix their order, so they do not depend on the cores
        block = clamp(ceil_div(rows, ENOUGH_ITEMS), _SUMMED_ROWS[0], _SUMMED_ROWS[-1])
        partials, last_pass = problem.with_partial_sums(plan.temporary, ceil_div(rows, block))
    leaf_grid, items = (
        (*outer, ceil_div(length, traits.width * LEAF_VECTORS)),
        ceil_div(rows, block),
    )
    launch = rowwise_rows(
        items,
        plan.grain(items, at_most(block, rows) * work),
        problem.kept_shape,
        (leaf_grid, math.prod(leaf_grid)),
        (rows, length, block, strip),
        as_complex(problem.inputs),
        (as_complex(problem.elements), as_complex(problem.totals), tuple(partials)),
        traits=traits,
    )
    plan.launches.append(launch)
    if last_pass:
        reduce_planner.add_to(plan, last_pass)


def _add_by_columns(plan: Plan, problem: RowProblem, traits: Traits, work: int) -> None:
    (*kept, columns), (*outer, length) = problem.kept_shape, problem.reduced_shape
    widest = max(traits.folds, key=lambda fold: sum(x.itemsize for x in fold.carry))
    cores = ceil_div(plan.hardware.cores, math.prod(kept))
    strip = strip_for_cores(widest, traits.width, columns, cores)
    grid, leaf_grid = (*kept, ceil_div(columns, strip)), (*outer, ceil_div(length, LEAF_ROWS))
    inputs, elements, totals = (
        columns_last(as_complex(x), problem.kept_rank, len(problem.shape))
        for x in (problem.inputs, problem.elements, problem.totals)
    )
    launch = rowwise_columns(
        math.prod(grid),
        plan.grain(math.prod(grid), strip * work),
        grid,
        (leaf_grid, math.prod(leaf_grid)),
        (length, columns, strip),
        inputs,
        (elements, totals),
        traits=traits,
        capacity=strip_columns(widest, traits.width),
    )
    plan.launches.append(launch)
