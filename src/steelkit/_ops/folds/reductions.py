"""reduce, the built-in reductions and softmax, as Problems."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from steelkit._frameworks.numpy import NUMPY
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import flatten, structure_of, trace
from steelkit._ir.expr.typing import Type, specialise, type_of
from steelkit._ir.problems import Fold, NormaliseProblem, ReduceProblem
from steelkit._ir.view import Operand, Shape, View, in_parts
from steelkit._ops import checks
from steelkit._ops.folds import monoids
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.tracing import Monoid, trace_monoid
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import call

Axes: TypeAlias = tuple[int, ...] | None


def built_in(
    name: str, monoid: monoids.BuiltIn, a: Any, axis: Any, keepdims: bool, dtype: Any, out: Any
) -> Any:
    axes = None if axis is None else _axes(name, axis)
    named = None if dtype is None else checks.optional_dtype(name, dtype)
    return call(name, state_built_in, (a,), (), (monoid, axes, bool(keepdims), named), out)


def reduce(
    combine: Callable[..., Any],
    xs: Any,
    identity: Any,
    axis: Any,
    keepdims: bool,
    prologue: Callable[..., Any] | None,
    epilogue: Callable[..., Any] | None,
    dtype: Any,
) -> Any:
    monoid = trace_monoid("reduce", structure_of(xs), combine, identity, prologue, epilogue, dtype)
    options = (monoid, _axes("reduce", axis), bool(keepdims))
    return call("reduce", state_reduction, (), flatten([xs]), options)


def softmax(a: Any, axis: Any, out: Any) -> Any:
    return call("softmax", state_softmax, (a,), (), (_axes("softmax", axis), None), out)


def _axes(name: str, axis: Any) -> Axes:
    if axis is None:
        return None
    if type(axis) is int:
        return (axis,)
    if isinstance(axis, (tuple, list)):
        return tuple(checks.integer(name, "each axis", each) for each in axis)
    return (checks.integer(name, "axis", axis),)


def reduced_axes(builder: Builder, axes: Axes, shape: Shape) -> list[int]:
    if axes is None:
        return list(range(len(shape)))
    reduced = sorted(checks.axis_index(builder, axis, shape) for axis in axes)
    if len(set(reduced)) < len(reduced):
        raise ValueError(f"axis={axes} names an axis of shape {shape} twice; give each once")
    return reduced


def state_built_in(
    builder: Builder,
    arrays: Sequence[View],
    operands: Sequence[Operand],
    monoid: monoids.BuiltIn,
    axes: Axes,
    keepdims: bool,
    dtype: DType | None,
) -> None:
    [a] = arrays
    is_empty = any(a.shape[axis] == 0 for axis in reduced_axes(builder, axes, a.shape))
    if is_empty and monoid in (monoids.least, monoids.greatest):
        raise ValueError(f"a reduced axis of shape {a.shape} is empty, but needs an element")
    state_reduction(builder, (), arrays, monoid(builder.library, a.dtype, dtype), axes, keepdims)


def state_reduction(
    builder: Builder,
    arrays: Sequence[View],
    inputs: Sequence[Operand],
    monoid: Monoid,
    axes: Axes,
    keepdims: bool,
) -> None:
    shape, inputs = checks.broadcast_together("in xs, the shapes", inputs)
    reduced = reduced_axes(builder, axes, shape)
    fold, _, dtypes = type_monoid(monoid, inputs, builder.library)
    outputs = [builder.result(result_shape(shape, reduced, keepdims), dtype) for dtype in dtypes]
    builder.structure = monoid.epilogue.structure
    if not keepdims:
        for axis in reduced:
            outputs = [output.insert_axis(axis) for output in outputs]
    state_fold(builder, fold, inputs, outputs, shape, reduced)


def state_softmax(
    builder: Builder,
    arrays: Sequence[View],
    operands: Sequence[Operand],
    axes: Axes,
    dtype: DType | None,  # which only autocast names
) -> None:
    [a] = arrays
    reduced = reduced_axes(builder, axes, a.shape)
    natural = a.dtype if a.dtype.is_float or a.dtype.is_complex else DType.float32
    out = builder.result(a.shape, dtype or natural)
    if out.size == 0:
        return
    fold, element = softmax_functions(a, out.dtype)
    axes_of = ReduceProblem.arranged(fold, a.parts, out.parts, a.shape, reduced)
    builder.problems.append(
        NormaliseProblem(fold, element, axes_of.inputs, axes_of.outputs, axes_of.kept_rank)
    )


def softmax_functions(a: Operand, stored: DType) -> tuple[Fold, Graph]:
    """The fold and the function of its NormaliseProblem."""
    fold, _, dtypes = type_monoid(monoids.softmax_normaliser(a.dtype), [a], NUMPY)
    types = [type_of(a), *map(Type, dtypes)]
    return fold, specialise(trace(monoids.softmax_element, (None,) * 3), types, [stored])


def result_shape(shape: Shape, reduced: Sequence[int], keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in reduced)


def state_fold(
    builder: Builder,
    fold: Fold,
    inputs: Sequence[Operand],
    outputs: Sequence[View],
    shape: Shape,
    reduced: Sequence[int],
) -> None:
    """Reduce inputs of `shape` into outputs whose reduced axes have size 1."""
    if 0 in shape:
        identity = [part.item() for part in evaluate(fold.identity, [])]
        builder.map(fold.epilogue.given(identity), [], outputs)
        return
    problem = ReduceProblem.arranged(fold, in_parts(inputs), in_parts(outputs), shape, reduced)
    builder.problems.append(problem)
