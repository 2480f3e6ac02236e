"""Elementwise work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.view import Operand, Shape, View, by_falling_stride, merge_axes, only_views


@dataclass(frozen=True)
class Placement:
    """Makes a map a write by index: each result goes to the row of `target` that `rows` names.

    The map's outputs describe row 0, so they have stride 0 along the axes that `rows` spans. No two
    results have one place, and nothing is stored where a row is -1.
    """

    rows: View  # int64, shaped like the map, with stride 0 along its last axis; they are trusted
    target: View  # all that may be written, in the outputs' dtype; its first axis counts the rows

    @property
    def row_bytes(self) -> int:
        return self.target.strides[0] * self.target.dtype.itemsize


@dataclass(frozen=True)
class MapProblem:
    """outputs = function(inputs), element by element.

    All Views have one shape, of rank 1 or more, sorted so that the first output's strides fall.
    """

    function: Graph
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]
    placement: Placement | None = None

    @classmethod
    def arranged(
        cls,
        function: Graph,
        inputs: Sequence[Operand],
        outputs: Sequence[View],
        placement: Placement | None = None,
    ) -> "MapProblem":
        """From inputs that broadcast to the outputs, with the axes in any order."""
        first = outputs[0]
        order = by_falling_stride(range(first.rank), [first])
        given = *inputs, *outputs, *([placement.rows] if placement else [])
        operands = [item.broadcast_to(first.shape).permute(order) for item in given]
        merged = merge_axes(operands, 0, first.rank)
        if placement:
            if only_views(merged)[-1].strides[-1]:
                merged = [item.insert_axis(-1) for item in merged]
            placement = Placement(only_views([merged.pop()])[0], placement.target)
        views = only_views(merged[len(inputs) :])
        return cls(function, tuple(merged[: len(inputs)]), views, placement)

    @classmethod
    def zeros(cls, target: View) -> "MapProblem":
        function = Graph((Node("constant", target.dtype.component),), (0,) * len(target.parts))
        return cls.arranged(function, [], target.parts)

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    def with_each_like_out(self, change: Callable[[Any], Any]) -> "MapProblem":
        """With `change` applied to the inputs, the outputs and a placement's rows."""
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        placement = self.placement and replace(self.placement, rows=change(self.placement.rows))
        return MapProblem(self.function, inputs, outputs, placement)
