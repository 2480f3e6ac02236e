"""What a Problem or a launch reads and writes, and so which must keep their order."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from steelkit._backends.cuda.planners import AnyProblem
from steelkit._backends.cuda.planners.products.gemv import GemvProblem
from steelkit._ir.problems import MapProblem, operands_in
from steelkit._ir.view import View, only_views


class Accesses(NamedTuple):
    reads: tuple[View, ...]  # with those that it writes
    writes: tuple[View, ...]

    @classmethod
    def of(cls, problem: AnyProblem) -> "Accesses":
        last = problem.epilogue if isinstance(problem, GemvProblem) else problem
        is_placed = isinstance(last, MapProblem) and last.placement
        writes = (is_placed.target,) if is_placed else problem.outputs
        return cls(only_views([*operands_in(problem)]), writes)

    def within(self, slots: Collection[int]) -> "Accesses":
        return Accesses(*(tuple(x for x in views if x.slot in slots) for views in self))

    def joined(self, other: "Accesses") -> "Accesses":
        return Accesses(self.reads + other.reads, self.writes + other.writes)


class Memory(NamedTuple):
    aliased: frozenset[int]  # the slots that may overlap one another

    def meet(self, first: Iterable[View], second: Collection[View]) -> bool:
        return any(self._overlap(x, y) for x in first for y in second)

    def are_ordered(self, first: Accesses, second: Accesses) -> bool:
        return self.meet(first.writes, second.reads) or self.meet(second.writes, first.reads)

    def _overlap(self, x: View, y: View) -> bool:
        if x.slot != y.slot:
            return x.slot in self.aliased and y.slot in self.aliased
        (start, stop), (other_start, other_stop) = x.ends, y.ends
        distance = x.offset_bytes - y.offset_bytes
        return distance + start < other_stop and other_start < distance + stop
