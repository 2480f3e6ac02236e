"""A Program is a call with all its checking and planning done: it only allocates and launches."""

import functools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

from steelkit import _backends
from steelkit._backends.plan import Step
from steelkit._ir.expr.trace import restructure
from steelkit._ir.library import Array, Device, Library
from steelkit._ir.view import Shape, View
from steelkit._runtime.builder import Builder
from steelkit._runtime.cache import Cache
from steelkit._sizes import deferred

# They give a call's Program, or another object with a method `run` in the Program's place.
_programs = Cache()


class Program(NamedTuple):
    library: Library
    allocators: tuple[Callable[[], Array], ...]  # for each slot after the arguments
    launch: Step
    results: Any  # the slot of the one result, or a tuple of slots
    spans: tuple[tuple[int, int, int], ...]  # with an `out`: each array's slot, start and stop

    def run(self, slots: list[Any]) -> Any:
        """`slots` holds the arguments, and is extended with the results."""
        library, allocators, launch, results, _ = self
        try:
            for allocate in allocators:
                slots.append(allocate())
            launch(slots)
        except RuntimeError as error:
            library.raise_if_out_of_memory(error)
            raise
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
        allocate = library.allocator(view.shape, view.dtype, device)
        order = builder.axis_order(view.slot)
        if order is None:
            return allocate
        return deferred(functools.partial, _permuted, library, allocate, order)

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


def _permuted(library: Library, allocate: Callable[[], Array], order: Shape) -> Array:
    return library.permute(allocate(), order)
