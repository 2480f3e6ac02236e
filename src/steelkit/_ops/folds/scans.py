"""scan and the built-in scans, as ScanProblems."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import flatten, structure_of
from steelkit._ir.problems import ScanProblem
from steelkit._ir.view import Operand, Shape, View, in_parts
from steelkit._ops import checks
from steelkit._ops.folds import monoids
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.tracing import Monoid, check_structure, trace_monoid
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import call


def built_in(
    name: str,
    monoid: monoids.BuiltIn,
    a: Any,
    axis: Any,
    reverse: bool,
    inclusive: bool,
    dtype: Any,
    out: Any,
) -> Any:
    named = None if dtype is None else checks.optional_dtype(name, dtype)
    axis = axis if axis is None or type(axis) is int else _axis(name, axis)
    options = (monoid, named, axis, bool(reverse), bool(inclusive))
    return call(name, state_built_in, (a,), (), options, out)


def scan(
    combine: Callable[..., Any],
    xs: Any,
    identity: Any,
    axis: Any,
    reverse: bool,
    inclusive: bool,
    initial: Any,
    prologue: Callable[..., Any] | None,
    epilogue: Callable[..., Any] | None,
    dtype: Any,
) -> Any:
    monoid = trace_monoid("scan", structure_of(xs), combine, identity, prologue, epilogue, dtype)
    operands = flatten([xs])
    options = (monoid, len(operands), _axis("scan", axis), bool(reverse), bool(inclusive))
    if initial is not None:
        check_structure("scan", "initial is", structure_of(initial), monoid.prologue.structure)
        operands += flatten([initial])
    return call("scan", state_scan, (), operands, options)


def _axis(name: str, axis: Any) -> int | None:
    return None if axis is None else checks.integer(name, "axis", axis)


def state_built_in(
    builder: Builder,
    arrays: Sequence[View],
    operands: Sequence[Operand],
    monoid: monoids.BuiltIn,
    dtype: DType | None,
    axis: int | None,
    reverse: bool,
    inclusive: bool,
) -> None:
    library, given = builder.library, arrays[0].dtype
    rules = {monoids.add: library.cumsum_dtype, monoids.multiply: library.cumprod_dtype}
    if dtype is None and monoid in rules:
        dtype = rules[monoid](given)
    state_scan(builder, (), arrays, monoid(library, given, dtype), 1, axis, reverse, inclusive)


def state_scan(
    builder: Builder,
    arrays: Sequence[View],
    operands: Sequence[Operand],
    monoid: Monoid,
    input_count: int,
    axis: int | None,
    reverse: bool,
    inclusive: bool,
) -> None:
    shape, inputs = checks.broadcast_together("in xs, the shapes", operands[:input_count])
    if axis is None:
        inputs = [builder.flattened(x, x.rank) if isinstance(x, View) else x for x in inputs]
        shape, axis = (math.prod(shape),), 0
    axis = checks.axis_index(builder, axis, shape)
    initial = [_initial(part, shape, axis) for part in operands[input_count:]]
    fold, seed, dtypes = type_monoid(monoid, inputs, builder.library, initial)
    outputs = [builder.result(shape, dtype) for dtype in dtypes]
    builder.structure = monoid.epilogue.structure
    if 0 in shape:
        return

    problem = ScanProblem(
        fold, in_parts(inputs), in_parts(outputs), seed, in_parts(initial), reverse, inclusive
    )
    builder.problems.append(problem.arranged(axis))


def _initial(part: Operand, shape: Shape, axis: int) -> Operand:
    kept_shape = shape[:axis] + shape[axis + 1 :]
    part = checks.broadcast("initial", part, kept_shape, "the shape of xs without the axis")
    return part.insert_axis(axis, shape[axis])
