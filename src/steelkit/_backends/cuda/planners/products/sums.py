"""Products that end in a reduction: split-K, and those that are only a reduction."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.operands import distance, largest
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.problems import Fold, ProductProblem, ReduceProblem
from steelkit._ir.view import Operand, View, merge_axes


class Destination(NamedTuple):
    """Where a kernel's sums go."""

    out: View  # (*batch, m, n, splits)
    operands: tuple[Operand, ...]
    epilogue: Graph


@contextlib.contextmanager
def destination(plan: Plan, problem: ProductProblem, splits: int) -> Iterator[Destination]:
    """The result itself; or with split-K a temporary, whose splits a later launch adds up."""
    if splits == 1:
        yield Destination(problem.out.insert_axis(-1), problem.operands, problem.epilogue)
        return
    problem = replace(problem, out=problem.out.without_repeats())  # segments of m or n share one
    sums = plan.temporary((splits, *problem.out.shape), problem.accumulator)
    sums = sums.permute([*range(1, sums.rank), 0])
    unchanged = identity_graph([problem.accumulator])
    yield Destination(sums, (), unchanged)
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
    last = [item.insert_axis(-1, source.shape[-1]) for item in (problem.out, *problem.operands)]
    merged: list[Any] = merge_axes([item.permute(order) for item in (*inputs, *last)], 0, rank)
    out, *operands = merged[len(inputs) :]
    fold = replace(Fold.sum_of(prologue, problem.accumulator), epilogue=problem.epilogue)
    summed = ReduceProblem(
        fold, tuple(merged[: len(inputs)]), (out,), out.rank - 1, tuple(operands)
    )
    plan_reduction(plan, summed)
