"""A recorded function, run on the arrays of a call."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steelkit import _backends, _invariance
from steelkit._backends.plan import Step
from steelkit._frameworks.compiler.recorder import Recorder, Result
from steelkit._frameworks.compiler.trees import map_leaves
from steelkit._frameworks.signatures import signer
from steelkit._ir.library import Array, Library
from steelkit._runtime.fusion import Memory, Node, fuse
from steelkit._runtime.liveness import needed_problems

_MAX_OVERLAPS = 8  # patterns of overlap among the arrays, each with its own Step
_WRITTEN = "compile: an array that the function writes to"
_COPY_OVERLAPS = (
    "compile: two arrays overlap, one is written, and one is byte-swapped, packed, or lazily "
    "negated or conjugated; pass a plain copy of that one"
)
_APART = frozenset[int]()


@dataclass(frozen=True)
class Returned:
    """In the tree of results, the place of an array."""

    slot: int


class Replay:
    """It holds the captured arrays, but no argument."""

    def __init__(
        self,
        recorder: Recorder,
        count: int,
        returned: Callable[[list[Any]], Any],
        sources: list[Array],
    ) -> None:
        """There are `count` arguments. `returned` picks the results from the slots.

        The `sources` are the arrays from which their own library made captured ones.
        """
        self._library, self._device = recorder.library, recorder.device
        self._returned, self._rest = returned, recorder.slots[count:]
        self._given, self._temporaries = frozenset(recorder.given), recorder.temporaries
        self._captured_slots = frozenset(slot for slot in self._given if slot >= count)
        self._sources = sources
        self._captured = [*(recorder.slots[x] for x in sorted(self._captured_slots)), *sources]
        self._signature = self._sign()
        self._allocators = [(x.slot, self._allocator(x)) for x in recorder.results]
        self._results = frozenset(result.slot for result in recorder.results)

        live = {*self._given, *self._results}
        problems = needed_problems([node.problem for node in recorder.nodes], live)
        self._nodes = [Node(x, recorder.nodes[at].calls) for at, x in problems.items()]
        self._written = sorted(self._given & {x for node in self._nodes for x in node.writes})
        self._not_plain, self._is_invariant = recorder.not_plain, recorder.is_invariant
        self.watchers: list[Any] = []  # weak references, whose callbacks drop it
        self._steps: dict[frozenset[int], Step] = {}
        if self._written:
            from steelkit._frameworks.compiler.overlaps import finder  # which loads LLVM

            self._overlapping = finder(recorder.given, self._written, self._library)

    def is_current(self, arguments: list[Array]) -> bool:
        """Whether the captured arrays are still as they were traced, and none is being watched."""
        if self._library.hides_watching and self._library.is_watched(*arguments, *self._captured):
            return False
        return not self._captured or self._sign() == self._signature

    def __call__(self, arguments: list[Array]) -> Any:
        slots, library, aliased = arguments + self._rest, self._library, _APART
        if self._written:
            library.begin_write(_WRITTEN, *map(slots.__getitem__, self._written))
        originals = self._make_plain(slots) if self._not_plain else ()
        if self._written:
            aliased = self._overlapping(slots)
        if (step := self._steps.get(aliased)) is None:
            with _invariance.as_it_was(self._is_invariant):
                step = self._prepare(aliased)
        try:
            for slot, allocate in self._allocators:
                slots[slot] = allocate()
            step(slots)
        except RuntimeError as error:
            library.raise_if_out_of_memory(error)
            raise
        for slot, original in originals:
            library.assign(original, slots[slot])
        return self._returned(slots)

    def _sign(self) -> Any:
        addresses = [*map(self._library.address, self._sources)] if self._sources else None
        return signer()(None, None, None, (), self._captured), addresses

    def _make_plain(self, slots: list[Any]) -> list[tuple[int, Array]]:
        """Returns the arrays that their copies must be written back to."""
        written = [(slot, slots[slot]) for slot in self._not_plain if slot in self._written]
        for slot in self._not_plain if self._written else ():
            others = self._given if slot in self._written else self._written
            if any(_overlap(slots[slot], slots[x], self._library) for x in others if x != slot):
                raise ValueError(_COPY_OVERLAPS)
        for slot in self._not_plain:
            slots[slot] = self._library.plain_copy(slots[slot])
        return written

    def _prepare(self, aliased: frozenset[int]) -> Step:
        nodes = fuse(self._nodes, Memory(self._given, aliased, self._results))
        used = {slot for node in nodes for slot in node.reads | node.writes} - self._results
        temporaries = [view for slot, view in self._temporaries.items() if slot in used]
        step = _backends.prepare_program(
            [node.problem for node in nodes],
            temporaries,
            self._library,
            self._device,
            self._captured_slots,
            aliased,
        )
        if len(self._steps) >= _MAX_OVERLAPS:
            self._steps.clear()
        self._steps[aliased] = step
        return step

    def _allocator(self, result: Result) -> Callable[[], Array]:
        library, dtype = self._library, self._temporaries[result.slot].dtype
        allocate, order = library.allocator(result.shape, dtype, self._device), result.order
        return allocate if order is None else lambda: library.permute(allocate(), order)


def _overlap(first: Array, second: Array, library: Library) -> bool:
    def span(array: Array) -> tuple[int, int]:
        axes = zip(array.shape, library.byte_strides(array), strict=True)
        reaches, start = [(size - 1) * step for size, step in axes], library.address(array)
        low, high = (start + sum(end(x, 0) for x in reaches) for end in (min, max))
        return (low, high + array.itemsize) if 0 not in array.shape else (0, 0)

    (low, high), (other_low, other_high) = span(first), span(second)
    return low < other_high and other_low < high


def picker(tree: Any) -> Callable[[list[Any]], Any]:
    """A function from a call's slots to a tree of results, whose arrays are Returned."""
    if isinstance(tree, Returned):
        return operator.itemgetter(tree.slot)
    return lambda slots: map_leaves(lambda x: slots[x.slot] if type(x) is Returned else x, tree)
