"""scan and the built-in scans, as ScanProblems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import flatten, structure_of
from steelkit._ir.problems import ScanProblem
from steelkit._ir.view import Operand, Shape, View, in_parts
from steelkit._ops import checks
from steelkit._ops.folds import monoids
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.tracing import Monoid, check_structure, trace_monoid
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._runtime.builder import Builder


class Scanning(Op):
    """Its first inputs broadcast together, and are scanned. Any others are the initial carry."""

    axis: int | None  # None flattens the inputs
    input_count: int

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        shape = tuple(broadcast(*[*arrays, *operands][: self.input_count]))
        return [(math.prod(shape),) if self.axis is None else shape]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """If the inputs are flattened, the labels are those of the flat arrays."""
        axis, labels = (self.axis or 0) % rank, range(rank)
        kept, others = [x for x in labels if x != axis], [*arrays, *operands][self.input_count :]
        return Equation([*[labels] * self.input_count, *[kept] * len(others)], labels, [axis])


@dataclass(frozen=True)
class Scan(Scanning, name="scan"):
    monoid: Monoid
    input_count: int
    axis: int | None
    reverse: bool
    inclusive: bool

    array_count = 0

    @property
    def promoted(self) -> int:  # type: ignore[override]
        return self.input_count

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        combine, xs, identity, axis, reverse, inclusive, initial, *stages = given
        name, operands = cls.name, flatten([xs])
        monoid = trace_monoid(name, structure_of(xs), combine, identity, *stages)
        options = (monoid, len(operands), _axis(name, axis), bool(reverse), bool(inclusive))
        if initial is not None:
            check_structure(name, "initial is", structure_of(initial), monoid.prologue.structure)
            operands += flatten([initial])
        return operands, options, None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        shape, inputs = checks.broadcast_together("in xs, the shapes", operands[: self.input_count])
        if self.axis is None:
            inputs = [builder.flattened(x, x.rank) if isinstance(x, View) else x for x in inputs]
            shape = (math.prod(shape),)
        axis = checks.axis_index(builder, self.axis or 0, shape)
        initial = [along_scan(part, shape, axis) for part in operands[self.input_count :]]
        fold, seed, dtypes = type_monoid(self.monoid, inputs, builder.library, initial)
        outputs = in_parts([builder.result(shape, dtype) for dtype in dtypes])
        builder.structure = self.monoid.epilogue.structure
        if 0 in shape:
            return

        problem = ScanProblem(
            fold, in_parts(inputs), outputs, seed, in_parts(initial), self.reverse, self.inclusive
        )
        builder.problems.append(problem.arranged(axis))

    def returns_tuple(self) -> bool:
        return self.monoid.epilogue.structure is not None


@dataclass(frozen=True)
class BuiltInScan(Scanning):
    dtype: DType | None
    axis: int | None
    reverse: bool
    inclusive: bool

    monoid: ClassVar[monoids.BuiltIn]
    input_count = 1

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, axis, reverse, inclusive, dtype, out = given
        named = None if dtype is None else checks.optional_dtype(cls.name, dtype)
        axis = axis if axis is None or type(axis) is int else _axis(cls.name, axis)
        return [a], (named, axis, bool(reverse), bool(inclusive)), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        library, given, built_in = builder.library, arrays[0].dtype.as_result, type(self).monoid
        rules = {monoids.add: library.cumsum_dtype, monoids.multiply: library.cumprod_dtype}
        dtype = self.dtype or (rules[built_in](given) if built_in in rules else None)
        scan = Scan(built_in(library, given, dtype), 1, self.axis, self.reverse, self.inclusive)
        scan.lower(builder, (), arrays)


class CumSum(BuiltInScan, name="cumsum"):
    monoid, autocast = monoids.add, Autocast.FLOAT32_ON_CUDA


class CumProd(BuiltInScan, name="cumprod"):
    monoid, autocast = monoids.multiply, Autocast.FLOAT32_ON_CUDA


class CumMin(BuiltInScan, name="cummin"):
    monoid = monoids.least


class CumMax(BuiltInScan, name="cummax"):
    monoid = monoids.greatest


class LogCumSumExp(BuiltInScan, name="logcumsumexp"):
    monoid = monoids.log_add_exp


def _axis(name: str, axis: Any) -> int | None:
    return None if axis is None else checks.integer(name, "axis", axis)


def along_scan(part: Operand, shape: Shape, axis: int) -> Operand:
    """A part of `initial`, in the shape of the inputs."""
    kept_shape = shape[:axis] + shape[axis + 1 :]
    part = checks.broadcast("initial", part, kept_shape, "the shape of xs without the axis")
    return part.insert_axis(axis, shape[axis])
