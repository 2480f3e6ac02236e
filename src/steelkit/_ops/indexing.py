"""Indexing the first axis by an array, as a compiled function's stand-ins do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.expressions import Expression, apply, constant, parameters, to_graph, where
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import Fold, ReduceProblem, TakeProblem, TargetProblem
from steelkit._ir.view import Iota, View, merge_axes
from steelkit._ops.gathered.ops import lower_groups
from steelkit._ops.op import Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder

_ROW = DType.int64
_MOST_COMPARED = 1024  # indices, each with all the others in one kernel. More are sorted.


@dataclass(frozen=True)
class Take(Op, name="x[indices]"):
    """Its arrays are x and the indices."""

    array_count = 2

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        return [*given], (), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Any]) -> None:
        x, given = arrays
        if x.rank == 0:
            raise ValueError("x has no axis to index")
        indices = _checked(builder, given, x.shape[0])
        result = builder.result((*given.shape, *x.shape[1:]), x.dtype)
        if result.size == 0:
            return
        [source] = merge_axes([x.as_real()], 1, x.as_real().rank)
        source = source if source.rank > 2 else source.insert_axis(1)
        # A Problem takes matrices, so the index also counts through any axes before those.
        shape = indices.size, math.prod(source.shape[1:-2])
        row = _row(indices.insert_axis(1).broadcast_to(shape), x.shape[0])
        each, within = (read(n).to(_ROW) for n in (Iota.constant(shape[1], shape), _along(shape)))
        matrices = builder.temporary(shape, _ROW)
        write(builder, [(matrices, row * each + within)])
        out = View.contiguous(result.slot, source.dtype, (matrices.size, *source.shape[-2:]))
        if x.dtype.is_float8:  # as bytes, for which a bad index gives 255: NaN in both formats
            source, out = (replace(view, dtype=DType.uint8) for view in (source, out))
        builder.problems.append(TakeProblem(self.name, source, builder.flattened(matrices, 2), out))

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [(*arrays[1], *arrays[0][1:])]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        first = len(arrays[1])
        return Equation([[None, *range(first, rank)], range(first)], range(rank))


@dataclass(frozen=True)
class WrittenRows(Op, name="x[indices] = y"):
    """The row that each index writes: -1 if it is out of range, or if a later one is equal."""

    count: int  # of x's rows

    dynamic_options = ("count",)

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        indices, count = given
        return [indices], (count,), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Any]) -> None:
        indices = _checked(builder, arrays[0], self.count)
        rows = builder.flattened(builder.result(arrays[0].shape, _ROW), arrays[0].rank)
        if indices.size <= 1:
            write(builder, [(rows, _row(indices, self.count))])
        elif indices.size <= _MOST_COMPARED:
            self._compare(builder, indices, rows)
        else:
            self._sort(builder, indices, rows)

    def _compare(self, builder: Builder, indices: View, rows: View) -> None:
        shape = indices.size, indices.size
        own, other = (
            _row(indices.insert_axis(at).broadcast_to(shape), self.count) for at in (1, 0)
        )
        is_later = read(_along(shape)) > read(Iota.along(shape, [0]))
        prologue, inputs = as_function([where(is_later & own.equals(other), -1, own)])
        least = to_graph([apply("minimum", *parameters([_ROW, _ROW]))])
        fold = Fold(
            prologue, least, to_graph([constant(_ROW.limits[1], _ROW)]), identity_graph([_ROW])
        )
        builder.problems.append(
            ReduceProblem.arranged(fold, inputs, [rows.insert_axis(1)], shape, [1])
        )

    def _sort(self, builder: Builder, indices: View, rows: View) -> None:
        """The sort is stable, so the last of each run of equal keys is the one that writes."""
        keys, in_order = (builder.temporary(indices.shape, _ROW) for _ in range(2))
        write(builder, [(keys, _row(indices, self.count) + 1)])
        sort, last = lower_groups(builder, self.name, keys, self.count + 1), indices.size - 1
        key, following = (read(sort.groups.keys.narrow(0, start, last)) for start in (0, 1))
        write(builder, [(in_order.narrow(0, 0, last), where(key.equals(following), 0, key) - 1)])
        write(
            builder, [(in_order.narrow(0, last, 1), read(sort.groups.keys.narrow(0, last, 1)) - 1)]
        )
        source, out = (view.insert_axis(1).insert_axis(1) for view in (in_order, rows))
        assert sort.places is not None
        builder.problems.append(TakeProblem(self.name, source, sort.places, out))

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [*arrays]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        return Equation([[None] * rank], [None] * rank)


def _checked(builder: Builder, indices: View, count: int) -> View:
    """With one axis."""
    if not indices.dtype.is_integer:
        raise ValueError(
            f"the indices have dtype {indices.dtype}, but must be integers; for a mask, use "
            "sk.math.where"
        )
    if indices.size and not count:
        raise ValueError("the first axis of x is empty, so no index is in range")
    flat = builder.flattened(indices, indices.rank)
    if flat.size:
        builder.problems.append(TargetProblem(f"{builder.name}: indices", flat, count, None))
    return flat


def _row(indices: View, count: int) -> Expression:
    """Negative indices count from the end. One that is out of range gives -1."""
    row, rows = read(indices).to(_ROW), read(Iota.constant(count, indices.shape)).to(_ROW)
    if indices.dtype.is_signed:
        row = where(row < 0, row + rows, row)
    return where((row >= 0) & (row < rows), row, -1)


def _along(shape: tuple[int, int]) -> Iota:
    return Iota.along(shape, [1])
