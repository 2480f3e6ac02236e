"""A program's Problems, with the memory that orders them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from steelkit._ir.problems import MapProblem, Problem, operands_in
from steelkit._ir.view import View


@dataclass(frozen=True, eq=False)
class Node:
    problem: Problem
    calls: tuple[str, ...]  # the names of those whose work it does

    @cached_property
    def writes(self) -> frozenset[int]:
        return frozenset(view.slot for view in self.problem.outputs)

    @cached_property
    def reads(self) -> frozenset[int]:
        """The slots of the arrays that it only reads."""
        views = (x for x in operands_in(self.problem) if isinstance(x, View))
        return frozenset(view.slot for view in views) - self.writes

    def __str__(self) -> str:
        kind = type(self.problem).__name__.removesuffix("Problem").lower()
        is_placed = isinstance(self.problem, MapProblem) and self.problem.placement
        return f"{'write by index' if is_placed else kind}: {', '.join(self.calls)}"


class Memory(NamedTuple):
    """Slots that are not plain temporaries."""

    given: frozenset[int]  # the caller's arrays: arguments, and those that were captured
    aliased: frozenset[int]  # those of them that may overlap one another
    results: frozenset[int]

    @property
    def visible(self) -> frozenset[int]:
        return self.given | self.results

    def meet(self, first: frozenset[int], second: frozenset[int]) -> bool:
        """Whether two sets of arrays may share memory."""
        are_apart = self.aliased.isdisjoint(first) or self.aliased.isdisjoint(second)
        return not (are_apart and first.isdisjoint(second))

    def are_ordered(self, first: Node, second: Node) -> bool:
        """Whether it matters which runs first."""
        return (
            self.meet(first.writes, second.reads)
            or self.meet(first.reads, second.writes)
            or self.meet(first.writes, second.writes)
        )
