"""recurrence: a user's step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import call
from steelkit._ir.expr.trace import UNCHANGED, Carried, Trace, flatten, structure_of, trace
from steelkit._ir.expr.typing import GraphBuilder, Type, promote_all, specialise, type_of
from steelkit._ir.view import Iota, Operand, in_parts
from steelkit._ops import checks
from steelkit._ops.folds.carries import least_float_of, settled, stored_dtype
from steelkit._ops.op import Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._ops.recurrences.lowering import emit_recurrence, state_leaves
from steelkit._runtime.builder import Builder

_VARIES = object()


@dataclass(frozen=True)
class Recurrence(Op, name="recurrence"):
    """Its operands are the xs, and then the initial state. It gives the outputs, and the state."""

    step: Trace  # it gives the state first, and its structure is that of the output
    input_count: int
    axis: int
    row_axis: int | None
    reverse: bool
    dtypes: tuple[DType | None, ...]

    array_count = 0

    @property
    def promoted(self) -> int:  # type: ignore[override]
        return self.input_count

    @classmethod
    def traced(cls, step: Any, xs: Any, initial: Any) -> Trace:
        for what, given in (("xs", xs), ("initial", initial)):
            if (count := structure_of(given)) == 0:
                raise ValueError(f"{cls.name}: {what} is an empty tuple; pass at least one value")
            if count and count > checks.MAX_WIDTH:
                raise checks.too_wide(f"{cls.name}: {what} has", count)
        elements = [None] * len(flatten([xs]))
        return checks.traced(cls.name, "step", step, (Carried(structure_of(initial)), *elements))

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        step, xs, initial, axis, row_axis, reverse, dtype = given
        xs, initial = flatten([xs]), flatten([initial])
        axis = checks.integer(cls.name, "axis", axis)
        row_axis = None if row_axis is None else checks.integer(cls.name, "row_axis", row_axis)
        dtypes = checks.result_dtypes(cls.name, dtype, len(step.outputs) - len(initial))
        return [*xs, *initial], (step, len(xs), axis, row_axis, bool(reverse), dtypes), None

    def returns_tuple(self) -> bool:
        return True

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        shape, xs = checks.broadcast_together("in xs, the shapes", operands[: self.input_count])
        axis = checks.axis_index(builder, self.axis, shape)
        row = None if self.row_axis is None else checks.axis_index(builder, self.row_axis, shape)
        if row == axis:
            raise ValueError(f"axis and row_axis are both {axis}, but must differ")
        state_shape = shape[:axis] + shape[axis + 1 :]
        initial = [
            checks.broadcast("initial", x, state_shape, "the shape of xs without the axis")
            for x in operands[self.input_count :]
        ]
        length = Iota.constant(1 if row is None else shape[row], shape)
        graph, dtypes, state = self._typed(builder, xs, initial, None if row is None else length)

        def arranged(x: Any) -> Any:
            order = [at for at in range(len(shape)) if at not in (axis, row)]
            return (
                x.permute([*order, axis]).insert_axis(-1)
                if row is None
                else x.permute([*order, axis, row])
            )

        shapes = [getattr(x, "shape", ()) for x in operands[: self.input_count]]
        results = []
        for dtype, is_total in zip(dtypes, self._totals(shapes), strict=True):
            view = builder.result(_without(shape, row) if is_total else shape, dtype)
            results.append(
                arranged(view.insert_axis(row) if is_total and row is not None else view)
            )
        final = [arranged(builder.result(state_shape, x).insert_axis(axis)) for x in state]
        builder.structure = len(builder.results)

        parts = [part for dtype in state for part in dtype.parts]
        values = call(
            graph, [*state_leaves(parts), *map(read, in_parts(map(arranged, [*xs, length])))]
        )
        seed = specialise(trace(UNCHANGED, (len(state),)), [*map(type_of, initial)], state)
        starts = in_parts(arranged(x.insert_axis(axis)) for x in initial)
        stores = [*zip(in_parts([*final, *results]), values, strict=True)]
        emit_recurrence(
            builder,
            arranged(length).shape,
            call(seed, [*map(read, starts)]),
            stores[: len(parts)],
            stores[len(parts) :],
            self.reverse,
        )

    def _typed(
        self,
        builder: Builder,
        xs: Sequence[Operand],
        initial: Sequence[Operand],
        length: Iota | None,
    ) -> tuple[Any, list[DType], list[DType]]:
        """The Graph, which takes a row's length last; the outputs' dtypes; and the state's."""
        types, state = [*map(type_of, xs)], [*map(type_of, initial)]
        least_float = least_float_of([*xs, *initial], self.dtypes)

        def run(state: list[Type], is_trial: bool) -> tuple[GraphBuilder, list[Any]]:
            graph = GraphBuilder(least_float, is_trial)
            *values, last = graph.inputs(
                [*state, *types, Type(length.dtype if length else DType.int32)]
            )
            graph.row_length = last if length else None
            return graph, graph.call(self.step, values)

        def closed(state: list[Type]) -> list[Type]:
            """Under the step. A type only ever widens, so this ends."""
            graph, found = run(state, is_trial=True)
            pairs = zip(state, found, strict=False)
            joined = [promote_all([old, graph.common_type([x])], least_float) for old, x in pairs]
            return state if joined == state else closed(joined)

        state = [Type(kind.dtype.widened, kind.weak) for kind in state]
        state = closed([settled(kind, least_float) for kind in closed(state)])
        state = [Type(builder.library.storable(kind.dtype)) for kind in state]
        graph, found = run(state, is_trial=False)
        dtypes = [
            dtype or stored_dtype(graph.common_type([value]), types, builder.library, least_float)
            for value, dtype in zip(found[len(state) :], self.dtypes, strict=True)
        ]
        kinds = [kind.dtype for kind in state]
        return graph.finish(found, [*kinds, *dtypes]), dtypes, kinds

    def _totals(self, shapes: Shapes) -> list[bool]:
        """For each output, whether it depends only on reductions, numbers and arrays of no axes."""

        def varies(op: str, *arguments: Any) -> Any:
            return _VARIES if not op.startswith("row_") and _VARIES in arguments else None

        count = len(self.step.outputs) - len(self.dtypes)
        inputs = [*[_VARIES] * count, *[_VARIES if shape else None for shape in shapes]]
        found = self.step.replay(inputs, varies)[count:]
        return [self.row_axis is not None and value is not _VARIES for value in found]

    def _kept(self, items: Sizes, shapes: Shapes) -> list[Sizes]:
        """For each result, the items for those of the xs' axes that it has."""
        row = None if self.row_axis is None else self.row_axis % len(items)
        outputs = [_without(items, row) if is_total else items for is_total in self._totals(shapes)]
        count = len(self.step.outputs) - len(self.dtypes)
        return [*outputs, *[_without(items, self.axis % len(items))] * count]

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        xs = operands[: self.input_count]
        return self._kept(tuple(broadcast(*xs)), xs)

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        xs = operands[: self.input_count]
        labels = tuple(range(max(map(len, xs))))
        first, *others = self._kept(labels, xs)
        across = [x % len(labels) for x in (self.axis, self.row_axis) if x is not None]
        inputs = [*[labels] * len(xs), *[others[-1]] * (len(operands) - len(xs))]
        return Equation(inputs, first, across, others)


def _without(items: Sizes, axis: int | None) -> Sizes:
    return tuple([item for at, item in enumerate(items) if at != axis])
