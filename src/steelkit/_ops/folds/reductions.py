"""reduce, the built-in reductions and softmax, as Problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import flatten, structure_of, trace
from steelkit._ir.expr.typing import Type, specialise, type_of
from steelkit._ir.library import Library
from steelkit._ir.problems import Fold, NormaliseProblem, ReduceProblem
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
        return [_result_shape(shape, _positions(self.axes, len(shape)), self.keepdims)]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        inputs = [*arrays, *operands]
        labels = range(max(map(len, inputs)))
        reduced = _positions(self.axes, len(labels))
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
        return flatten([xs]), (monoid, _axes(cls.name, axis), bool(keepdims)), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        shape, inputs = checks.broadcast_together("in xs, the shapes", operands)
        reduced = _reduced_axes(builder, self.axes, shape)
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
        axes = None if axis is None else (axis,) if type(axis) is int else _axes(cls.name, axis)
        named = None if dtype is None else checks.optional_dtype(cls.name, dtype)
        return [a], (axes, bool(keepdims), named), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [a] = arrays
        is_empty = any(a.shape[axis] == 0 for axis in _reduced_axes(builder, self.axes, a.shape))
        if is_empty and self.needs_an_element:
            raise ValueError(f"a reduced axis of shape {a.shape} is empty, but needs an element")
        monoid = type(self).monoid(builder.library, a.dtype, self.dtype)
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


@dataclass(frozen=True)
class Softmax(Op, name="softmax"):
    axes: Axes
    dtype: DType | None = None  # which only autocast names

    autocast = Autocast.FLOAT32_ON_CUDA

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, axis, out = given
        return [a], (_axes(cls.name, axis), None), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [a] = arrays
        reduced = _reduced_axes(builder, self.axes, a.shape)
        natural = a.dtype if a.dtype.is_inexact else DType.float32
        out = builder.result(a.shape, self.dtype or natural)
        if out.size == 0:
            return
        fold, element = softmax_functions(builder.library, a, out.dtype)
        axes_of = ReduceProblem.arranged(fold, a.parts, out.parts, a.shape, reduced)
        builder.problems.append(
            NormaliseProblem(fold, element, axes_of.inputs, axes_of.outputs, axes_of.kept_rank)
        )

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [*arrays]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        return Equation([range(rank)], range(rank), _positions(self.axes, rank))


def _axes(name: str, axis: Any) -> Axes:
    if axis is None:
        return None
    if type(axis) is int:
        return (axis,)
    if isinstance(axis, (tuple, list)):
        return tuple(checks.integer(name, "each axis", each) for each in axis)
    return (checks.integer(name, "axis", axis),)


def _positions(axes: Axes, rank: int) -> list[int]:
    return [*range(rank)] if axes is None else sorted(axis % rank for axis in axes)


def _reduced_axes(builder: Builder, axes: Axes, shape: Shape) -> list[int]:
    if axes and len({checks.axis_index(builder, axis, shape) for axis in axes}) < len(axes):
        raise ValueError(f"axis={axes} names an axis of shape {shape} twice; give each once")
    return _positions(axes, len(shape))


def softmax_functions(library: Library, a: Operand, stored: DType) -> tuple[Fold, Graph]:
    """The fold and the function of its NormaliseProblem."""
    fold, _, dtypes = type_monoid(monoids.softmax_normaliser(a.dtype), [a], library)
    types = [type_of(a), *map(Type, dtypes)]
    return fold, specialise(trace(monoids.softmax_element, (None,) * 3), types, [stored])


def _result_shape(shape: Shape, reduced: Sequence[int], keepdims: bool) -> Shape:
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
    outputs = [builder.result(_result_shape(shape, reduced, keepdims), x) for x in dtypes]
    for axis in () if keepdims else reduced:
        outputs = [output.insert_axis(axis) for output in outputs]
    if 0 in shape:
        identity = [part.item() for part in evaluate(fold.identity, [])]
        builder.map(fold.epilogue.given(identity), [], outputs)
        return
    problem = ReduceProblem.arranged(fold, in_parts(inputs), in_parts(outputs), shape, reduced)
    builder.problems.append(problem)
