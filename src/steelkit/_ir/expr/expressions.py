"""Typed expressions, for putting Graphs together from other Graphs.

Unlike a traced Symbol, an Expression has a dtype, never promotes, and belongs to no function: its
leaves stand for anything, such as the Views that a kernel will read. Only what an output needs
reaches the Graph, so it costs nothing to state more.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import convert
from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.expr.primitives import COMPARISONS

Value: TypeAlias = "Expression | float"


def _operator(op: str, swapped: bool = False) -> Callable[["Expression", Value], "Expression"]:
    if swapped:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


class Expression:
    """A Node with its arguments. The value of an "input" is whatever the leaf stands for."""

    def __init__(
        self, op: str, dtype: DType, arguments: Sequence["Expression"] = (), value: Any = 0
    ) -> None:
        self.op, self.dtype, self.arguments, self.value = op, dtype, arguments, value

    def is_constant(self, number: float) -> bool:
        return self.op == "constant" and self.value == number

    def to(self, dtype: DType) -> "Expression":
        if dtype is self.dtype:
            return self
        if self.op == "constant":
            return constant(self.value, dtype)
        if self.op == "cast" and self.arguments[0].dtype is dtype and dtype.widened is self.dtype:
            return self.arguments[0]  # a half that was only widened
        return Expression("cast", dtype, (self,))

    def bits_as(self, dtype: DType) -> "Expression":
        return Expression("reinterpret", dtype, (self,))

    def widened(self) -> "Expression":
        return self.to(self.dtype.widened)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")
    equals = _operator("equal")

    def __neg__(self) -> "Expression":
        return apply("negative", self)

    def __invert__(self) -> "Expression":
        return apply("invert", self)

    def __abs__(self) -> "Expression":
        return apply("absolute", self)


def leaf(dtype: DType, meaning: Hashable) -> Expression:
    """Leaves with equal meanings are one input."""
    return Expression("input", dtype, value=meaning)


def parameters(dtypes: Sequence[DType], first: int = 0) -> list[Expression]:
    """Leaves that stand for a function's own arguments."""
    return [leaf(dtype, number) for number, dtype in enumerate(dtypes, first)]


def parameters_of(graph: Graph) -> list[Expression]:
    """Up to the last that it reads. The dtype of one that it does not read is arbitrary."""
    dtypes = {int(node.value): node.dtype for node in graph.nodes if node.op == "input"}
    return parameters([dtypes.get(at, DType.bool) for at in range(max(dtypes, default=-1) + 1)])


def constant(number: float, dtype: DType) -> Expression:
    return Expression("constant", dtype, value=convert(number, dtype))


def apply(op: str, *values: Value) -> Expression:
    """A primitive. An exact 0 or 1 drops out of a sum or product, even if it meets a NaN."""
    arguments = _of_one_dtype(values)
    if op in ("add", "multiply", "times"):
        for one, other in (arguments, reversed(arguments)):
            if one.is_constant(op != "add"):
                return other
            if op != "add" and one.is_constant(0):
                return one
            if op == "times" and one.op == "constant" and math.isfinite(one.value):
                return apply("multiply", *arguments)
    if op in ("negative", "divide") and arguments[0].is_constant(0):
        return arguments[0]
    return Expression(op, DType.bool if op in COMPARISONS else arguments[0].dtype, arguments)


def where(condition: Expression, chosen: Value, otherwise: Value) -> Expression:
    branches = _of_one_dtype([chosen, otherwise])
    return Expression("where", branches[0].dtype, (condition, *branches))


def times(x: Value, y: Value) -> Expression:
    """Their product, in which 0 beats an infinity or NaN."""
    return apply("times", x, y)


def _of_one_dtype(values: Sequence[Value]) -> list[Expression]:
    [dtype] = {value.dtype for value in values if isinstance(value, Expression)}
    return [x if isinstance(x, Expression) else constant(x, dtype) for x in values]


def nodes_of(
    graph: Graph, arguments: Sequence[Expression], known: Mapping[int, Expression] = {}
) -> list[Expression]:
    """The value of each node, with these arguments. Those that are `known` go by position."""
    values: list[Expression] = []
    for at, (op, dtype, earlier, value) in enumerate(graph.nodes):
        if at in known or op == "input":
            values.append(known[at] if at in known else arguments[int(value)])
        else:
            values.append(Expression(op, dtype, [values[each] for each in earlier], value))
    return values


def call(graph: Graph, arguments: Sequence[Expression]) -> list[Expression]:
    values = nodes_of(graph, arguments)
    return [values[output] for output in graph.outputs]


def meanings(outputs: Sequence[Expression]) -> list[Any]:
    """What the leaves under these Expressions stand for, each once."""
    return list(dict.fromkeys(x.value for x in _in_order(outputs) if x.op == "input"))


def to_graph(outputs: Sequence[Expression], inputs: Sequence[Hashable] = ()) -> Graph:
    """`inputs` gives the meaning of each of the Graph's. By default they are `parameters`."""
    nodes: dict[str, tuple[int, Node]] = {}
    positions: dict[Expression, int] = {}
    for each in _in_order(outputs):
        value = inputs.index(each.value) if inputs and each.op == "input" else each.value
        node = Node(each.op, each.dtype, tuple(positions[x] for x in each.arguments), value)
        positions[each], _ = nodes.setdefault(str(node), (len(nodes), node))
    return Graph(tuple(node for _, node in nodes.values()), tuple(positions[x] for x in outputs))


def _in_order(outputs: Sequence[Expression]) -> Iterator[Expression]:
    """Each after its arguments. A chain may be too long for recursion."""
    done: set[Expression] = set()
    waiting = list(reversed(outputs))
    while waiting:
        if missing := [x for x in waiting[-1].arguments if x not in done]:
            waiting.extend(reversed(missing))
        elif (ready := waiting.pop()) not in done:
            done.add(ready)
            yield ready
