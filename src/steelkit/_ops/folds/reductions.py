"""reduce and the built-in reductions, as Problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.trace import flatten, structure_of
from steelkit._ir.problems import Fold, ReduceProblem
from steelkit._ir.view import Operand, Shape, View, in_parts
from steelkit._ops import checks
from steelkit._ops.folds import monoids
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.tracing import Monoid, trace_monoid
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._runtime.builder import Builder

Axes: TypeAlias = tuple[int, ...] | None


class Reduction(Op):
    """Its inputs broadcast together, and are reduced along `axes`."""

    axes: Axes
    keepdims: bool

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        shape = tuple(broadcast(*arrays, *operands))
        return [result_shape(shape, positions(self.axes, len(shape)), self.keepdims)]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        inputs = [*arrays, *operands]
        labels = range(max(map(len, inputs)))
        reduced = positions(self.axes, len(labels))
        kept = [None if x in reduced else x for x in labels if self.keepdims or x not in reduced]
        return Equation([labels] * len(inputs), kept, reduced)


@dataclass(frozen=True)
class Reduce(Reduction, name="reduce"):
    """Its operands are the xs."""

    monoid: Monoid
    axes: Axes
    keepdims: bool

    array_count, promoted = 0, None

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        combine, xs, identity, axis, keepdims, *stages = given
        monoid = trace_monoid(cls.name, structure_of(xs), combine, identity, *stages)
        return flatten([xs]), (monoid, axes_option(cls.name, axis), bool(keepdims)), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        shape, inputs = checks.broadcast_together("in xs, the shapes", operands)
        reduced = reduced_axes(builder, self.axes, shape)
        fold, _, dtypes = type_monoid(self.monoid, inputs, builder.library)
        builder.structure = self.monoid.epilogue.structure
        lower_fold(builder, inputs, fold, dtypes, reduced, self.keepdims)

    def returns_tuple(self) -> bool:
        return self.monoid.epilogue.structure is not None


@dataclass(frozen=True)
class BuiltInReduction(Reduction):
    axes: Axes
    keepdims: bool
    dtype: DType | None

    monoid: ClassVar[monoids.BuiltIn]
    needs_an_element: ClassVar[bool] = False

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, axis, keepdims, dtype, out = given
        axes = (
            None if axis is None else (axis,) if type(axis) is int else axes_option(cls.name, axis)
        )
        named = None if dtype is None else checks.optional_dtype(cls.name, dtype)
        return [a], (axes, bool(keepdims), named), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [a] = arrays
        if self.needs_an_element:
            check_has_elements(builder, self.axes, a.shape)
        monoid = type(self).monoid(builder.library, a.dtype.as_result, self.dtype)
        Reduce(monoid, self.axes, self.keepdims).lower(builder, (), arrays)


class Sum(BuiltInReduction, name="sum"):
    monoid, autocast = monoids.add, Autocast.FLOAT32_ON_CUDA


class Prod(BuiltInReduction, name="prod"):
    monoid, autocast = monoids.multiply, Autocast.FLOAT32


class Min(BuiltInReduction, name="min"):
    monoid, needs_an_element = monoids.least, True


class Max(BuiltInReduction, name="max"):
    monoid, needs_an_element = monoids.greatest, True


class All(BuiltInReduction, name="all"):
    monoid = monoids.every


class Some(BuiltInReduction, name="any"):
    monoid = monoids.some


class LogSumExp(BuiltInReduction, name="logsumexp"):
    monoid, autocast = monoids.log_add_exp, Autocast.FLOAT32_ON_CUDA


def axes_option(name: str, axis: Any) -> Axes:
    if axis is None:
        return None
    if type(axis) is int:
        return (axis,)
    if isinstance(axis, (tuple, list)):
        return tuple(checks.integer(name, "each axis", each) for each in axis)
    return (checks.integer(name, "axis", axis),)


def positions(axes: Axes, rank: int) -> list[int]:
    return [*range(rank)] if axes is None else sorted(axis % rank for axis in axes)


def reduced_axes(builder: Builder, axes: Axes, shape: Shape) -> list[int]:
    if axes and len({checks.axis_index(builder, axis, shape) for axis in axes}) < len(axes):
        raise ValueError(f"axis={axes} names an axis of shape {shape} twice; give each once")
    return positions(axes, len(shape))


def check_has_elements(builder: Builder, axes: Axes, shape: Shape) -> None:
    if any(shape[axis] == 0 for axis in reduced_axes(builder, axes, shape)):
        raise ValueError(f"a reduced axis of shape {shape} is empty, but needs an element")


def result_shape(shape: Shape, reduced: Sequence[int], keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in reduced)


def lower_fold(
    builder: Builder,
    inputs: Sequence[Operand],
    fold: Fold,
    dtypes: Sequence[DType],
    reduced: Sequence[int],
    keepdims: bool = True,
) -> None:
    """Reduce inputs that broadcast together, into new results of these dtypes."""
    shape, inputs = checks.broadcast_together("the shapes", inputs)
    outputs = [builder.result(result_shape(shape, reduced, keepdims), x) for x in dtypes]
    for axis in () if keepdims else reduced:
        outputs = [output.insert_axis(axis) for output in outputs]
    if 0 in shape:
        identity = [part.item() for part in evaluate(fold.identity, [])]
        builder.map(fold.epilogue.given(identity), [], outputs)
        return
    problem = ReduceProblem.arranged(fold, in_parts(inputs), in_parts(outputs), shape, reduced)
    builder.problems.append(problem)
