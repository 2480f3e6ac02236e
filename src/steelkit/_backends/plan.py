"""A Plan is data: launches in order, and the temporaries that they share in one arena.

Planners only append to it, so the Problems of a call, or of many calls, make one Plan.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from steelkit._integers import round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.view import Operand, Shape, View
from steelkit._sizes import at_least

ALIGNMENT = 256  # of each temporary within the arena

Step: TypeAlias = Callable[[list[Any]], None]  # runs a loaded Plan on a call's slots


class AnyLaunch(Protocol):
    def operands(self) -> Iterable[Operand]:
        """All that the kernel reads or writes."""


Hardware = TypeVar("Hardware")
Launch = TypeVar("Launch", bound=AnyLaunch)


class Arena(NamedTuple):
    offsets: dict[int, int]  # in bytes, by slot, of each temporary that a launch uses
    size: int


@dataclass
class Plan(Generic[Hardware, Launch]):
    hardware: Hardware
    temporaries: list[View] = field(default_factory=list)  # whole, row-major arrays
    launches: list[Launch] = field(default_factory=list)

    def temporary(self, shape: Shape, dtype: DType) -> View:
        """One for the planner's own use. Its slot is negative, to stay clear of the call's."""
        self.temporaries.append(View.contiguous(-1 - len(self.temporaries), dtype, shape))
        return self.temporaries[-1]

    def arena(self) -> Arena:
        """A temporary lives from the first launch that uses it to the last.

        It takes the lowest gap among those that are alive at its birth.
        """
        sizes = {view.slot: view.size * view.dtype.itemsize for view in self.temporaries}
        uses = [[x.slot for x in launch.operands() if x.slot in sizes] for launch in self.launches]
        last_use = {slot: number for number, slots in enumerate(uses) for slot in slots}
        offsets: dict[int, int] = {}
        alive: dict[int, tuple[int, int]] = {}  # the start and the stop of each
        size = 0
        for number, slots in enumerate(uses):
            for slot in slots:
                if slot not in offsets:
                    offsets[slot] = start = _lowest_gap(alive.values(), sizes[slot])
                    alive[slot] = start, start + sizes[slot]
                    size = at_least(size, start + sizes[slot])
            alive = {slot: place for slot, place in alive.items() if last_use[slot] > number}
        return Arena(offsets, size)

    def __str__(self) -> str:
        launches = ", then ".join(map(str, self.launches))
        return f"plan with an arena of {self.arena().size} bytes: {launches}"


def _lowest_gap(taken: Iterable[tuple[int, int]], size: int) -> int:
    free = 0
    for start, stop in sorted(taken):
        if start != free and free + size <= start:  # the first test is known without a guard
            break
        free = round_up(stop, ALIGNMENT)
    return free
