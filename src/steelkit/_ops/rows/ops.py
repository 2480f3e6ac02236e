"""map and rowwise: a user's function of elements, and of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import Trace
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.folds.reductions import Axes, axes_option, positions, reduced_axes, result_shape
from steelkit._ops.op import Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._ops.rows.lowering import lower_rows, typed
from steelkit._runtime.builder import Builder


class _OfFunction(Op):
    """Its operands are the xs."""

    function: Trace

    array_count, promoted = 0, None

    @classmethod
    def traced(cls, function: Any, xs: Sequence[Any], dtype: Any, out: Any) -> tuple[Trace, Any]:
        if not xs:
            raise ValueError(f"{cls.name}: got no arrays; pass at least one after the function")
        if len(xs) > checks.MAX_WIDTH:
            raise checks.too_wide(f"{cls.name}: xs has", len(xs))
        found = checks.traced(cls.name, "the function", function, (None,) * len(xs))
        checks.one_result_for_out(cls.name, found, out)
        return found, checks.result_dtypes(cls.name, dtype, len(found.outputs))

    def returns_tuple(self) -> bool:
        return self.function.structure is not None


@dataclass(frozen=True)
class Map(_OfFunction, name="map"):
    function: Trace
    dtypes: tuple[DType | None, ...]
    rounds: bool = True  # whether a float32 goes back to the inputs' half

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        function, xs, dtype, out, rounds = given
        return [*xs], (*cls.traced(function, xs, dtype, out), rounds), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        shape, inputs = checks.broadcast_together("in xs, the shapes", operands)
        graph, dtypes = typed(builder, self.function, inputs, self.dtypes, rounds=self.rounds)
        builder.structure = self.function.structure
        builder.map(graph, inputs, [builder.result(shape, dtype) for dtype in dtypes])

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [tuple(broadcast(*operands))]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        return Equation([range(rank)] * len(operands), range(rank))


@dataclass(frozen=True)
class Rowwise(_OfFunction, name="rowwise"):
    function: Trace
    dtypes: tuple[DType | None, ...]
    axes: Axes
    keepdims: bool
    rounds: bool = True

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        function, xs, axis, keepdims, dtype, out, rounds = given
        options = axes_option(cls.name, axis), bool(keepdims), rounds
        return [*xs], (*cls.traced(function, xs, dtype, out), *options), out

    def totals(self, shapes: Shapes) -> Sequence[bool]:
        """For each result, whether it depends only on reductions, numbers and arrays of no axes."""

        def varies(op: str, *arguments: Any) -> Any:
            return _VARIES if not op.startswith("row_") and _VARIES in arguments else None

        found = self.function.replay([_VARIES if shape else None for shape in shapes], varies)
        return [value is not _VARIES for value in found]

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        shape, _ = checks.broadcast_together("in xs, the shapes", operands)
        reduced = reduced_axes(builder, self.axes, shape)
        are_totals = self.totals([x.shape if isinstance(x, View) else () for x in operands])
        builder.structure = self.function.structure
        results = self.dtypes, are_totals, self.keepdims, self.rounds
        lower_rows(builder, self.function, operands, shape, reduced, *results)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        shape = tuple(broadcast(*operands))
        of_total = result_shape(shape, positions(self.axes, len(shape)), self.keepdims)
        return [of_total if is_total else shape for is_total in self.totals(operands)]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        labels = range(max(map(len, operands)))
        reduced = positions(self.axes, len(labels))
        kept = [None if x in reduced else x for x in labels if self.keepdims or x not in reduced]
        first, *others = (kept if is_total else labels for is_total in self.totals(operands))
        return Equation([labels] * len(operands), first, reduced, others)


_VARIES = object()
