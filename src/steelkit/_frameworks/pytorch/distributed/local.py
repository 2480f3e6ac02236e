"""Calls on a rank's own tensors. Some are made of the typed Graphs that a global Problem holds."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from steelkit._frameworks.pytorch import autograd
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import flatten
from steelkit._ir.problems import Fold
from steelkit._ops import checks
from steelkit._ops.folds.reductions import lower_fold
from steelkit._ops.op import Call, Op
from steelkit._runtime.builder import Builder


def run(call: Call) -> Sequence[Tensor]:
    return flatten([autograd.run_internal(call)])


def run_lowering(
    lowering: Callable[..., None], inputs: Sequence[Any], *options: Hashable
) -> Sequence[Tensor]:
    """The results that `lowering(builder, inputs, *options)` emits, with their gradients."""
    return run(Call(_Lowering(lowering, options), (), inputs))


def apply(function: Graph, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Element by element, on inputs that broadcast."""
    return run_lowering(_lower_map, inputs, function)


def reduce(fold: Fold, inputs: Sequence[Any], axes: Sequence[int]) -> Sequence[Tensor]:
    """The reduced axes are kept."""
    return run_lowering(lower_fold, inputs, fold, fold.epilogue.output_dtypes, tuple(axes))


@dataclass(frozen=True)
class _Lowering(Op):
    function: Callable[..., None]
    arguments: tuple[Hashable, ...]

    name = "on a shard"  # which appears in no error, as the global call has been checked

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        self.function(builder, operands, *self.arguments)
        builder.structure = len(builder.results)


def _lower_map(builder: Builder, operands: Sequence[Any], function: Graph) -> None:
    shape, inputs = checks.broadcast_together("the shapes", operands)
    builder.map(function, inputs, [builder.result(shape, x) for x in function.output_dtypes])
