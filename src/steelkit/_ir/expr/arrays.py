"""Expressions whose leaves are the arrays that a Problem will read."""

from collections.abc import Sequence

from steelkit._ir.expr.expressions import Expression, leaf, meanings, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.view import Operand


def read(operand: Operand) -> Expression:
    """An element of an array. Those that meet in an Expression broadcast together."""
    return leaf(operand.dtype, operand)


def as_function(outputs: Sequence[Expression]) -> tuple[Graph, tuple[Operand, ...]]:
    """The Graph of some Expressions, and the arrays that it reads."""
    inputs = in_memory_order(meanings(outputs))
    return to_graph(outputs, inputs), inputs


def in_memory_order(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """The parts of a complex array then follow one another, and a kernel can load them as one."""
    slots = [operand.slot for operand in operands]
    return tuple(sorted(operands, key=lambda x: (slots.index(x.slot), getattr(x, "offset", 0))))
