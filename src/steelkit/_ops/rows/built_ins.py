"""softmax, the norms, cross_entropy and the moments. Each is one of the row `functions`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.composites import row_mean
from steelkit._ir.problems import TargetProblem
from steelkit._ir.view import Iota, Operand, Scalar, View, only_views
from steelkit._ops import checks
from steelkit._ops.folds.reductions import Axes, Reduction, axes_option, positions, reduced_axes
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.rows import functions
from steelkit._ops.rows.functions import traced
from steelkit._ops.rows.lowering import lower_rows
from steelkit._runtime.builder import Builder, refuse_complex


def _inexact(dtype: DType) -> DType:
    return dtype.as_result if dtype.is_inexact else DType.float32


@dataclass(frozen=True)
class Softmax(Op, name="softmax"):
    axes: Axes
    dtype: DType | None = None  # which only autocast names

    autocast = Autocast.FLOAT32_ON_CUDA

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, axis, out = given
        return [a], ((axis,) if type(axis) is int else axes_option(cls.name, axis), None), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [a] = arrays
        reduced, dtype = reduced_axes(builder, self.axes, a.shape), self.dtype or _inexact(a.dtype)
        lower_rows(builder, self._function(a, dtype), arrays, a.shape, reduced, [dtype], [False])

    def _function(self, a: View, dtype: DType) -> Any:
        return traced(functions.softmax, 1, dtype)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [*arrays]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        return Equation([range(rank)], range(rank), positions(self.axes, rank))


class LogSoftmax(Softmax, name="log_softmax"):
    def _function(self, a: View, dtype: DType) -> Any:
        refuse_complex([a])
        return traced(functions.log_softmax, 1)


@dataclass(frozen=True)
class Norm(Op):
    """Its arrays are x, the weight and the bias. Its operand is eps."""

    dtype: DType | None = None  # which only autocast names

    centres: ClassVar[bool]
    array_count, autocast = 3, Autocast.FLOAT32_ON_CUDA

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        x, weight, bias, eps = given
        return (
            [x, optional(weight), optional(bias), checks.real(cls.name, "eps", eps)],
            (None,),
            None,
        )

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        x, weight, bias = arrays
        refuse_complex(arrays)
        if not x.dtype.is_float or x.rank == 0:
            raise ValueError(
                f"x has dtype {x.dtype} and shape {x.shape}, but needs floats and an axis"
            )
        for what, given in (("weight", weight), ("bias", bias)):
            if given and not (given.shape[-1:] == x.shape[-1:] and given.broadcasts_to(x.shape)):
                raise ValueError(
                    f"{what} has shape {given.shape}, but x of shape {x.shape} needs {x.shape[-1:]}"
                )
        inputs = [x, *operands, *only_views([weight, bias])]
        function = traced(functions.norm, len(inputs), self.centres, bool(weight), bool(bias))
        dtype = self.dtype or x.dtype.as_result
        lower_rows(builder, function, inputs, x.shape, [x.rank - 1], [dtype], [False])

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [arrays[0]]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        return Equation([range(rank)] * 4, range(rank), [rank - 1])


class RmsNorm(Norm, name="rms_norm"):
    centres = False


class LayerNorm(Norm, name="layer_norm"):
    centres = True


@dataclass(frozen=True)
class CrossEntropy(Op, name="cross_entropy"):
    """Its arrays are the logits and the targets. Its operand is the ignored index."""

    array_count = 2

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        logits, targets, ignore_index = given
        return [logits, targets, checks.integer(cls.name, "ignore_index", ignore_index)], (), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Any]) -> None:
        (logits, targets), [ignored] = arrays, operands
        refuse_complex([logits])
        check_targets(builder, "targets", targets, logits.shape, ignored)
        shape, last = logits.shape, logits.rank - 1
        position, count = Iota.along(shape, [last]), Iota.constant(shape[-1], shape)
        inputs: list[Operand] = [logits, position, targets.insert_axis(-1), ignored, count]
        function = traced(functions.cross_entropy, 5, position.dtype)
        dtype = _inexact(logits.dtype).widened
        lower_rows(builder, function, inputs, shape, [last], [dtype], [True])

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [arrays[1]]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        return Equation([range(rank + 1), range(rank), ()], range(rank), [rank])


def check_targets(
    builder: Builder, what: str, targets: View, shape: Sizes, ignored: Scalar
) -> None:
    """For logits of this shape."""
    if not shape or shape[-1] == 0:
        raise ValueError(f"the logits have shape {shape}, but need a last axis with some classes")
    if not targets.dtype.is_integer or targets.shape != shape[:-1]:
        raise ValueError(
            f"{what} has dtype {targets.dtype} and shape {targets.shape}, but logits of shape "
            f"{shape} need integers of shape {shape[:-1]}: the number of each row's class"
        )
    if targets.size:
        flat = builder.flattened(targets.insert_axis(0), targets.rank + 1)
        builder.problems.append(TargetProblem(f"{builder.name}: {what}", flat, shape[-1], ignored))


@dataclass(frozen=True)
class Moment(Reduction):
    """Its operand is ddof, if it has one."""

    axes: Axes
    keepdims: bool

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, axis, keepdims, *ddof = given
        inputs = [a, *[checks.real(cls.name, "ddof", each) for each in ddof]]
        return inputs, (axes_option(cls.name, axis), bool(keepdims)), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [a] = arrays
        reduced = reduced_axes(builder, self.axes, a.shape)
        dtype = builder.library.mean_dtype(a.dtype.as_result)
        function, inputs = traced(row_mean, 1), [*arrays, *operands]
        if operands:
            function = traced(functions.variance, 3, dtype.is_complex, self.name == "std")
            inputs.insert(1, Iota.constant(math.prod(a.shape[axis] for axis in reduced), a.shape))
            dtype = dtype.component
        lower_rows(builder, function, inputs, a.shape, reduced, [dtype], [True], self.keepdims)


class Mean(Moment, name="mean"):
    pass


class Variance(Moment, name="var"):
    pass


class Deviation(Moment, name="std"):
    pass
