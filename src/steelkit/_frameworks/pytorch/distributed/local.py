"""Calls on a rank's own tensors, made of the typed Graphs that a global Problem holds."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.folds.reductions import result_shape, state_fold
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import State, call


def run(state: State, inputs: Sequence[Any], *options: Hashable) -> Sequence[Tensor]:
    """The arguments have been checked, so the name appears in no error."""
    return call("on a shard", state, (), inputs, options)  # type: ignore[no-any-return]


def apply(function: Graph, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Element by element, on inputs that broadcast."""
    return run(_state_map, inputs, function)


def reduce(fold: Fold, inputs: Sequence[Any], axes: Sequence[int]) -> Sequence[Tensor]:
    """The reduced axes are kept."""
    return run(_state_reduction, inputs, fold, tuple(axes))


def _state_map(
    builder: Builder, _: Sequence[View], inputs: Sequence[Operand], function: Graph
) -> None:
    shape, inputs = checks.broadcast_together("the shapes", inputs)
    builder.map(
        function, inputs, [builder.result(shape, dtype) for dtype in function.output_dtypes]
    )
    builder.structure = len(builder.results)


def _state_reduction(
    builder: Builder, _: Sequence[View], inputs: Sequence[Operand], fold: Fold, axes: Sequence[int]
) -> None:
    shape, inputs = checks.broadcast_together("the shapes", inputs)
    kept = result_shape(shape, axes, keepdims=True)
    outputs = [builder.result(kept, dtype) for dtype in fold.epilogue.output_dtypes]
    state_fold(builder, fold, inputs, outputs, shape, axes)
    builder.structure = len(outputs)
