"""Dropping the work that no result needs. Rules state all that might be, and rely on this."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import (
    LossProblem,
    MapProblem,
    Problem,
    ProductProblem,
    RowProblem,
    ScanProblem,
    TargetProblem,
    operands_in,
)
from steelkit._ir.problems.losses import LossGradients
from steelkit._runtime.builder import Builder


def slots_in(item: Any) -> Iterator[int]:
    """Of all that a Problem reads or writes."""
    return (operand.slot for operand in operands_in(item))


def drop_needless(builder: Builder) -> set[int]:
    """Returns the slots that are still in use."""
    live = {result.slot for result in builder.results}
    builder.problems = [*needed_problems(builder.problems, live).values()]
    builder.allocations = {
        x: view if x in live else None for x, view in builder.allocations.items()
    }
    return live


def needed_problems(problems: Sequence[Problem], live: set[int]) -> dict[int, Problem]:
    """By position, those that the slots in `live` depend on. That gains the slots that they use."""
    needed = {}
    for at, problem in reversed([*enumerate(problems)]):
        kept = [number for number, view in enumerate(problem.outputs) if view.slot in live]
        if kept or isinstance(problem, TargetProblem):
            is_whole = len(kept) == len(problem.outputs)
            needed[at] = problem if is_whole else _with_outputs(problem, kept)
            live.update(slots_in(needed[at]))
    return dict(reversed(needed.items()))


def _with_outputs(problem: Problem, kept: Sequence[int]) -> Problem:
    """Only full-size outputs are worth leaving out."""

    def giving(graph: Graph) -> Graph:
        return graph.giving([graph.outputs[number] for number in kept])

    outputs = tuple(problem.outputs[number] for number in kept)
    if isinstance(problem, MapProblem):
        return replace(problem, function=giving(problem.function), outputs=outputs)
    if isinstance(problem, RowProblem):
        return problem.giving(kept)
    if isinstance(problem, ProductProblem) and problem.others:
        return problem.giving(kept)
    if isinstance(problem, LossProblem):
        gradients = LossGradients(*(x if x in outputs else None for x in problem.gradients))
        return replace(problem, gradients=gradients)
    if isinstance(problem, ScanProblem):
        fold = replace(problem.fold, epilogue=giving(problem.fold.epilogue))
        return replace(problem, fold=fold, outputs=outputs)
    return problem
