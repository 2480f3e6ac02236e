"""Products that end in a reduction: split-K, and those that are only a reduction."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from steelkit._backends.cuda.plan import FoldFunctions, Plan
from steelkit._backends.cuda.planners.folds.arguments import fold_functions
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.operands import distance, largest
from steelkit._integers import ceil_div
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.problems import Fold, ProductProblem, ReduceProblem
from steelkit._ir.view import Operand, View, merge_axes, only_views


class Destination(NamedTuple):
    """Where a kernel's sums go. With a `fold`, the outputs are the carries of its tiles."""

    outputs: tuple[View, ...]  # (*batch, m, n, splits), or (*batch, m, 1, tiles of columns)
    operands: tuple[Operand, ...]
    epilogue: Graph
    fold: FoldFunctions | None = None


@contextlib.contextmanager
def destination(
    plan: Plan, problem: ProductProblem, splits: int, columns: int = 0
) -> Iterator[Destination]:
    """The results themselves; or temporaries, which a later launch reduces.

    Those hold the splits of K, or for totals the carries of each tile of so many `columns`.
    """
    if problem.totals:
        fold, (*batch, m, n) = problem.totals.fold, problem.out.shape
        shape = (*batch, ceil_div(n, columns), m)
        carries = [plan.temporary(shape, dtype).transpose() for dtype in fold.carry]
        outputs, functions = (
            tuple(x.insert_axis(-2) for x in carries),
            fold_functions(fold.to_carries(), len(carries), 0),
        )
        yield Destination(outputs, problem.operands, problem.epilogue, functions)
        plan_reduction(plan, problem.from_carries(carries))
    elif splits == 1:
        outputs = tuple(view.insert_axis(-1) for view in problem.outputs)
        yield Destination(outputs, problem.operands, problem.epilogue)
    else:
        problem = replace(problem, out=problem.out.without_repeats())  # as segments may share one
        sums = plan.temporary((splits, *problem.out.shape), problem.accumulator)
        sums = sums.permute([*range(1, sums.rank), 0])
        unchanged = identity_graph([problem.accumulator])
        yield Destination((sums,), (), unchanged)
        _plan_sum(plan, problem, unchanged, [sums])


def plan_as_reduction(plan: Plan, problem: ProductProblem) -> None:
    """A GEMV uses each element once, so it is just a sum of products, bound by memory."""
    a, b, accumulator = problem.a, problem.b, problem.accumulator
    shape = (*problem.out.shape, problem.sizes[2])
    factors = [a.insert_axis(-2), b.transpose().insert_axis(-3)]
    x, y = parameters([a.dtype, b.dtype])
    prologue = to_graph([x.to(accumulator) * y.to(accumulator)])
    _plan_sum(plan, problem, prologue, [factor.broadcast_to(shape) for factor in factors])


def _plan_sum(plan: Plan, problem: ProductProblem, prologue: Graph, inputs: list[View]) -> None:
    """The inputs have the shape of the result, and one more axis, along which they are summed."""
    rank, source = problem.out.rank, largest(inputs)
    order = [*sorted(range(rank), key=lambda axis: -distance(source, axis)), rank]
    last = [
        item.insert_axis(-1, source.shape[-1]) for item in (*problem.outputs, *problem.operands)
    ]
    merged = iter(merge_axes([item.permute(order) for item in (*inputs, *last)], 0, rank))
    given, outputs, operands = (
        tuple(islice(merged, len(x))) for x in (inputs, problem.outputs, problem.operands)
    )
    fold = replace(Fold.sum_of(prologue, problem.accumulator), epilogue=problem.epilogue)
    views = only_views(outputs)
    plan_reduction(plan, ReduceProblem(fold, given, views, views[0].rank - 1, operands))
