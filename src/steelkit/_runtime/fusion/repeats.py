"""Work that is repeated is done once: every layer's `rope` makes the same table of angles."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from steelkit._ir.problems import Problem, with_operands
from steelkit._runtime.fusion.nodes import Memory, Node


def without_repeats(nodes: list[Node], memory: Memory) -> list[Node]:
    writers, visible = Counter(slot for node in nodes for slot in node.writes), memory.visible
    versions = Counter[int]()  # how often each array has been written so far
    earlier: dict[Hashable, list[int]] = {}  # the slots that each piece of work has written
    renamed: dict[int, int] = {}
    kept = []
    for node in nodes:
        if not node.reads.isdisjoint(renamed):
            node = Node(_in_slots(node.problem, renamed), node.calls)
        # An array that is written again later cannot stand for another.
        if all(writers[slot] == 1 and slot not in visible for slot in node.writes):
            state = frozenset((slot, versions[slot]) for slot in node.reads)
            own = [view.slot for view in node.problem.outputs]
            work = _in_slots(node.problem, {slot: ~own.index(slot) for slot in own})
            if (first := earlier.setdefault((work, state), own)) is not own:
                renamed.update(zip(own, first, strict=True))
                continue
        versions.update(node.writes)
        if not memory.aliased.isdisjoint(node.writes):
            versions.update(memory.aliased)
        kept.append(node)
    return kept


def _in_slots(problem: Problem, slots: dict[int, int]) -> Any:
    return with_operands(problem, lambda x: x.in_slot(slots[x.slot]) if x.slot in slots else x)
