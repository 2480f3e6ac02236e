"""Calls on a rank's own tensors. Some are made of the typed Graphs that a global Problem holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from steelkit._frameworks.pytorch import autograd
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import flatten
from steelkit._ir.problems import Fold
from steelkit._ops import checks
from steelkit._ops.folds.reductions import lower_fold, result_shape
from steelkit._ops.op import Call, Op
from steelkit._runtime.builder import Builder


class ShardOp(Op):
    """The global call has been checked, so this name appears in no error."""

    name = "on a shard"


def run(call: Call) -> Sequence[Tensor]:
    return flatten([autograd.run_internal(call)])


def apply(function: Graph, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Element by element, on inputs that broadcast."""
    return run(Call(_Map(function), (), inputs))


def reduce(fold: Fold, inputs: Sequence[Any], axes: Sequence[int]) -> Sequence[Tensor]:
    """The reduced axes are kept."""
    return run(Call(_Reduce(fold, tuple(axes)), (), inputs))


@dataclass(frozen=True)
class _Map(ShardOp):
    function: Graph

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        shape, inputs = checks.broadcast_together("the shapes", operands)
        outputs = [builder.result(shape, dtype) for dtype in self.function.output_dtypes]
        builder.map(self.function, inputs, outputs)
        builder.structure = len(outputs)


@dataclass(frozen=True)
class _Reduce(ShardOp):
    fold: Fold
    axes: tuple[int, ...]

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        shape, inputs = checks.broadcast_together("the shapes", operands)
        kept = result_shape(shape, self.axes, keepdims=True)
        outputs = [builder.result(kept, dtype) for dtype in self.fold.epilogue.output_dtypes]
        lower_fold(builder, self.fold, inputs, outputs, shape, self.axes)
        builder.structure = len(outputs)
