"""A map joins the Problem beside it, if it can be moved there."""

from collections import Counter

from steelkit._runtime.fusion.joins import joined
from steelkit._runtime.fusion.nodes import Memory, Node

_REACH = 64  # of a move, in Problems. A longer one would keep its arrays in memory for long.


def join_maps(nodes: list[Node], memory: Memory) -> list[Node]:
    program = _Program(nodes, memory)
    for node in nodes:
        program.append(node)
    return program.nodes


class _Program:
    def __init__(self, nodes: list[Node], memory: Memory) -> None:
        self.nodes: list[Node] = []
        self._memory, self._visible = memory, memory.visible
        # Whoever writes a part of an array later needs the rest, as a reader does.
        self._users = Counter(slot for node in nodes for slot in node.reads | node.writes)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        place: int | None = len(self.nodes) - 1
        while place is not None:
            place = self._join_producer(place)

    def _join_producer(self, late: int) -> int | None:
        """With the latest that it can join. Returns the place of the two together."""
        nodes, consumer = self.nodes, self.nodes[late]
        for early in reversed(range(max(late - _REACH, 0), late)):
            producer, between = nodes[early], nodes[early + 1 : late]
            if producer.writes.isdisjoint(consumer.reads):
                continue
            moves_up = self._can_pass(consumer, between)
            if (moves_up or self._can_pass(producer, between)) and (
                both := self._joined(producer, consumer)
            ):
                nodes[early : late + 1] = [both, *between] if moves_up else [*between, both]
                for node in (producer, consumer):
                    self._users.subtract(node.reads | node.writes)
                self._users.update(both.reads | both.writes)
                return early if moves_up else late - 1
        return None

    def _can_pass(self, node: Node, others: list[Node]) -> bool:
        """A write to the caller's array stays in its place, since a call before it may raise."""
        if others and not node.writes.isdisjoint(self._memory.given):
            return False
        return not any(self._memory.are_ordered(node, other) for other in others)

    def _joined(self, producer: Node, consumer: Node) -> Node | None:
        memory, linked = self._memory, producer.writes & consumer.reads
        touched = producer.reads | producer.writes
        if memory.meet(touched, consumer.writes) or memory.meet(
            producer.writes, consumer.reads - linked
        ):
            return None
        dead = {slot for slot in linked - self._visible if self._users[slot] == 2}
        problem = joined(producer.problem, consumer.problem, dead)
        return Node(problem, producer.calls + consumer.calls) if problem else None
