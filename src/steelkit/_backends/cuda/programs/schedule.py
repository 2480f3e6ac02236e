"""The order of a compiled program's launches: none is repeated, and independent ones are joined.

They stay in one chain. Its edges are all programmatic, and the arena can reuse memory by order.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from steelkit._backends.cuda.plan import Descriptor, Launch
from steelkit._backends.cuda.planners import AnyProblem
from steelkit._backends.cuda.portable.attention.sequences import fill_ends
from steelkit._backends.cuda.portable.side_by_side import side_by_side
from steelkit._backends.cuda.programs.accesses import Accesses, Memory
from steelkit._backends.cuda.variants import map_leaves, positional_arguments
from steelkit._ir.view import View

_MAX_PARTS = 5  # compile time and the bytes of parameters grow with them
_REACH = 4  # the launches that one may pass. It keeps its results in memory for so much longer.


class _Entry(NamedTuple):
    """One launch, or several that become one."""

    parts: tuple[Launch, ...]
    accesses: Accesses
    owners: frozenset[int]  # the numbers of their Problems

    @property
    def launch(self) -> Launch:
        if len(self.parts) == 1:
            return self.parts[0]
        arguments = {
            "parts": tuple(positional_arguments(part)[1:] for part in self.parts),
            "bounds": (0, *accumulate(part.programs for part in self.parts)),
            "KERNELS": tuple(part.kernel for part in self.parts),
        }
        names = "_".join(dict.fromkeys(part.kernel.__name__ for part in self.parts))
        return replace(
            max(self.parts, key=lambda part: not _is_light(part)),
            kernel=side_by_side,
            suffix=f"{len(self.parts)}_{names}",
            programs=sum(part.programs for part in self.parts),
            arguments=arguments,
        )


def arranged(
    problems: Sequence[AnyProblem], memory: Memory, launches: Sequence[Sequence[Launch]]
) -> list[tuple[Launch, frozenset[int]]]:
    """From each Problem's launches to those of the program, with the numbers of their Problems."""
    entries = (
        entry
        for number, (problem, own) in enumerate(zip(problems, launches, strict=True))
        for entry in _entries_of(own, Accesses.of(problem), number)
    )
    chain = _joined(_without_repeats(entries, memory), memory)
    owners = (entry.owners for entry in chain)
    return [*zip(_in_flight(chain, memory), owners, strict=True)]


def _in_flight(chain: Sequence[_Entry], memory: Memory) -> Iterator[Launch]:
    """A launch starts early only if no kernel that may still be running writes what it reads early.

    Most kernels trigger the next after their own wait, so that all earlier ones have ended. The
    first launch never starts early, since nothing is known of those before the program.
    """
    writes: list[View] | None = None
    for entry in chain:
        slots = {slot for part in entry.parts for slot in part.reads_early}
        is_safe = writes is not None and not memory.meet(entry.accesses.within(slots).reads, writes)
        launch = replace(entry.launch, starts_early=is_safe)
        earlier = writes if writes and is_safe and launch.triggers_at_start else []
        writes = [*earlier, *entry.accesses.writes]
        yield launch


def _is_light(launch: Launch) -> bool:
    """Whether it has so little work that any number of warps will do."""
    return launch.kernel is fill_ends


def _entries_of(launches: Iterable[Launch], accesses: Accesses, owner: int) -> Iterator[_Entry]:
    """For the launches of one Problem. Any of them may write the planner's temporaries."""
    parts = [part for launch in launches for part in launch.in_parts or [launch]]
    for part in parts:
        views, made = [*part.operands()], {x.makes for x in parts if x is not part}
        own = tuple(_whole(view) for view in views if view.slot < 0)
        of_own = Accesses(own, tuple(view for view in own if view.slot not in made))
        used = accesses.within({view.slot for view in views}).joined(of_own)
        yield _Entry((part,), used, frozenset([owner]))


def _whole(view: View) -> View:
    """One that meets every View of its slot."""
    return View(view.slot, view.dtype, (1,), (0,))


def _without_repeats(entries: Iterable[_Entry], memory: Memory) -> Iterator[_Entry]:
    """A launch that only makes a temporary is left out if an earlier one has made the same."""
    versions = Counter[int]()  # how often each array has been written so far
    earlier: dict[Hashable, int] = {}
    slots: dict[int, int] = {}
    for entry in entries:
        [launch] = entry.parts
        if any(view.slot in slots for view in entry.accesses.reads):
            accesses = Accesses(*_in_slots(tuple(entry.accesses), slots))
            values = _in_slots(tuple(launch.arguments.values()), slots)
            early = tuple(slots.get(slot, slot) for slot in launch.reads_early)
            arguments = dict(zip(launch.arguments, values, strict=True))
            launch = replace(launch, arguments=arguments, reads_early=early)
            entry = _Entry((launch,), accesses, entry.owners)
        if (made := launch.makes) is not None:
            state = tuple(versions[x.slot] for x in launch.operands() if x.slot != made)
            given = _in_slots(tuple(launch.arguments.values()), {made: -1})
            first = earlier.setdefault((launch.kernel, launch.programs, given, state), made)
            if first != made:
                slots[made] = first
                continue
        written = {view.slot for view in entry.accesses.writes}
        versions.update(written if written.isdisjoint(memory.aliased) else written | memory.aliased)
        yield entry


def _in_slots(tree: Any, slots: dict[int, int]) -> Any:
    def moved(x: Any) -> Any:
        if isinstance(x, Descriptor):
            return replace(x, view=moved(x.view))
        return replace(x, slot=slots[x.slot]) if isinstance(x, View) and x.slot in slots else x

    return map_leaves(moved, tree)


def _joined(entries: Iterable[_Entry], memory: Memory) -> list[_Entry]:
    """Each joins the latest of the few before it that will take it, if it can be moved there."""
    chain = list[_Entry]()
    for entry in entries:
        place = _place_for(entry, chain, memory)
        if place is not None:
            chain[place] = _together(chain[place], entry)
        elif chain and _goes_early(entry, chain[-1], memory):
            chain.insert(-1, entry)
        else:
            chain.append(entry)
    return chain


def _goes_early(entry: _Entry, last: _Entry, memory: Memory) -> bool:
    """A temporary that is made a launch ahead can be read before the next one's wait."""
    is_free = not memory.are_ordered(last.accesses, entry.accesses)
    return entry.parts[0].makes is not None and is_free


def _together(first: _Entry, second: _Entry) -> _Entry:
    accesses = first.accesses.joined(second.accesses)
    return _Entry(first.parts + second.parts, accesses, first.owners | second.owners)


def _place_for(entry: _Entry, chain: Sequence[_Entry], memory: Memory) -> int | None:
    for place in reversed(range(max(len(chain) - _REACH, 0), len(chain))):
        if memory.are_ordered(chain[place].accesses, entry.accesses):
            break
        if _can_join(chain[place], entry):
            return place
    return None


def _can_join(first: _Entry, second: _Entry) -> bool:
    """All the parts get the resources of the most demanding one, so they must be much alike."""
    parts = first.parts + second.parts
    kinds = {(x.kernel, x.warps, x.stages, x.registers) for x in parts if not _is_light(x)}
    return all(x.can_join for x in parts) and len(parts) <= _MAX_PARTS and len(kinds) <= 1
