"""Elementwise work."""

from collections.abc import Sequence
from dataclasses import dataclass

from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.view import Operand, Shape, View, by_falling_stride, merge_axes, only_views


@dataclass(frozen=True)
class MapProblem:
    """outputs = function(inputs), element by element.

    All Views have one shape, of rank 1 or more, sorted so that the first output's strides fall.
    """

    function: Graph
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]

    @classmethod
    def arranged(
        cls, function: Graph, inputs: Sequence[Operand], outputs: Sequence[View]
    ) -> "MapProblem":
        """From inputs that broadcast to the outputs, with the axes in any order."""
        first = outputs[0]
        order = by_falling_stride(range(first.rank), [first])
        operands = [item.broadcast_to(first.shape).permute(order) for item in (*inputs, *outputs)]
        merged = merge_axes(operands, 0, first.rank)
        return cls(function, tuple(merged[: len(inputs)]), only_views(merged[len(inputs) :]))

    @classmethod
    def zeros(cls, target: View) -> "MapProblem":
        function = Graph((Node("constant", target.dtype.component),), (0,) * len(target.parts))
        return cls.arranged(function, [], target.parts)

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape
