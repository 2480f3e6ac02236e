"""A typed function over scalars: the form in which user code reaches a back end."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from steelkit._ir.dtypes import DType

T = TypeVar("T")


class Node(NamedTuple):
    op: str  # one of primitives.PRIMITIVES, or of the special nodes described there
    dtype: DType
    arguments: tuple[int, ...] = ()  # positions of earlier nodes
    value: float = 0  # the number of an input, the value of a constant, or the axis of a size

    def __str__(self) -> str:
        details = [f"%{argument}" for argument in self.arguments]
        if self.op in ("input", "constant", "size"):
            details.append(repr(self.value))
        return " ".join([self.op, str(self.dtype), *details])


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can be computed. Every one contributes to an output."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @cached_property
    def text(self) -> str:
        """The graph as a string, which unlike the nodes tells -0.0 from 0.0 and equates NaNs."""
        lines = [f"%{position} = {node}" for position, node in enumerate(self.nodes)]
        return "\n".join([*lines, "return " + " ".join(f"%{output}" for output in self.outputs)])

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Graph({self.digest[:32]})"  # long enough to stand for the graph in a cache's key

    @property
    def output_dtypes(self) -> tuple[DType, ...]:
        return tuple(self.nodes[output].dtype for output in self.outputs)

    @cached_property
    def sources(self) -> tuple[frozenset[int], ...]:
        """For each node, the numbers of the inputs that it depends on."""
        found: list[frozenset[int]] = []
        for node in self.nodes:
            own = frozenset([int(node.value)] if node.op == "input" else [])
            found.append(own.union(*(found[argument] for argument in node.arguments)))
        return tuple(found)

    def reads(self, number: int) -> bool:
        return any(node.op == "input" and node.value == number for node in self.nodes)

    def giving(self, outputs: Sequence[int]) -> "Graph":
        """With these nodes as the outputs, and without those that they do not need."""
        needed = set(outputs)
        for position in reversed(range(len(self.nodes))):
            if position in needed:
                needed.update(self.nodes[position].arguments)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = [self.nodes[position] for position in moved]
        nodes = (node._replace(arguments=tuple(moved[a] for a in node.arguments)) for node in kept)
        return Graph(tuple(nodes), tuple(moved[output] for output in outputs))

    def cut(self, positions: Sequence[int], first_input: int) -> tuple["Graph", "Graph"]:
        """A graph that gives these nodes, and one that takes them, from `first_input` on."""
        nodes = list(self.nodes)
        for number, position in enumerate(positions, first_input):
            nodes[position] = Node("input", nodes[position].dtype, value=number)
        return self.giving(positions), Graph(tuple(nodes), ()).giving(self.outputs)

    def run(self, inputs: Sequence[T], compute: Callable[[Node, list[T]], T]) -> tuple[T, ...]:
        """The outputs, where `compute(node, arguments)` gives the value of all but input nodes."""
        values: list[T] = []
        for node in self.nodes:
            if node.op == "input":
                values.append(inputs[int(node.value)])
            else:
                values.append(compute(node, [values[argument] for argument in node.arguments]))
        return tuple(values[output] for output in self.outputs)

    def given(self, leading: Sequence[float]) -> "Graph":
        """This graph with its first inputs fixed to constants."""

        def bind(node: Node) -> Node:
            if node.op != "input":
                return node
            if node.value < len(leading):
                return Node("constant", node.dtype, value=leading[int(node.value)])
            return node._replace(value=node.value - len(leading))

        return Graph(tuple(map(bind, self.nodes)), self.outputs)


def identity_graph(dtypes: Sequence[DType]) -> Graph:
    """The graph that returns its arguments."""
    parts = [part for dtype in dtypes for part in dtype.parts]
    nodes = tuple(Node("input", part, value=number) for number, part in enumerate(parts))
    return Graph(nodes, tuple(range(len(nodes))))
