"""A Program is what is kept of a first call, so that a repeated one only allocates and launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from steelkit import _backends
from steelkit._backends.plan import Step
from steelkit._ir.expr.trace import restructure
from steelkit._ir.library import Array, Device, Library
from steelkit._ir.view import Shape, View
from steelkit._runtime.builder import Builder
from steelkit._runtime.cache import Cache
from steelkit._sizes import deferred

# By a call's signature: its Program, or another object with a method `run` in the Program's place.
_programs = Cache()


@dataclass(slots=True)
class Program:
    library: Library
    allocators: tuple[Callable[[], Array], ...]  # for each slot after the arguments
    launch: Step
    results: Any  # the slot of the one result, or a tuple of slots
    spans: tuple[tuple[int, int, int], ...]  # with an `out`: each array's slot, start and stop

    def run(self, slots: list[Any]) -> Any:
        """`slots` holds the arguments, and is extended with the results."""
        try:
            for allocate in self.allocators:
                slots.append(allocate())
            self.launch(slots)
        except RuntimeError as error:
            self.library.raise_if_out_of_memory(error)
            raise
        results = self.results
        return slots[results] if type(results) is int else tuple(map(slots.__getitem__, results))

    def out_may_overlap(self, arguments: Sequence[Any]) -> bool:
        """Whether the last argument's memory meets that of another."""
        address = self.library.address
        *inputs, (out_slot, out_start, out_stop) = self.spans
        out_address = address(arguments[out_slot])
        for slot, start, stop in inputs:
            distance = address(arguments[slot]) - out_address
            if distance + start < out_stop and out_start < distance + stop:
                return True
        return False


def build(builder: Builder, arguments: Sequence[View], device: Device) -> Program:
    """Deferred, if the Builder has Sizes. `arguments` may be empty unless the last is `out`."""
    library = builder.library

    def allocator(view: View) -> Callable[[], Array]:
        allocate = deferred(library.allocator, view.shape, view.dtype, device)
        order = builder.axis_order(view.slot)
        return allocate if order is None else deferred(_permuting, library, allocate, order)

    # A temporary lies in the back end's arena, so its slot gets None.
    results = {view.slot: allocator(view) for view in builder.allocated_results}
    return deferred(
        Program,
        library,
        tuple(results.get(slot, NoneType) for slot in builder.allocations),
        _backends.prepare(builder.problems, builder.temporaries, library, device),
        restructure([result.slot for result in builder.results], builder.structure),
        tuple((view.slot, *view.ends) for view in arguments),
    )


def _permuting(
    library: Library, allocate: Callable[[], Array], order: Shape
) -> Callable[[], Array]:
    return lambda: library.permute(allocate(), order)
