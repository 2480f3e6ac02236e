"""One step of a recurrence, for a vector of columns.

A row is a loop, so a reduction along it is a plain running combination in each lane. There is a
pass over the row for each stage of reductions, and the stores join the last if they can.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.folds.carries import Running
from steelkit._backends.cpu.transposes import sum_each
from steelkit._backends.simd.control import Lanes, loop, vectors
from steelkit._backends.simd.function import current
from steelkit._backends.simd.graphs import Partial, apply, contracted
from steelkit._backends.simd.memory import Tensor, is_known, scratch
from steelkit._backends.simd.values import Index, Value, where
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import call, parameters, parameters_of, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold
from steelkit._ir.problems.rows import stages_of


class Line(NamedTuple):
    """An array's row at one step: a matrix of the row's positions and the columns."""

    matrix: Any
    varies: bool  # along the row
    lanes: Lanes

    def load(self, position: Index) -> Value:
        return self.matrix[position, 0].load(self.lanes)  # type: ignore[no-any-return]

    def store(self, position: Index, value: Value) -> None:
        self.matrix[position, 0].store(value, self.lanes)


def line_of(matrix: Any, varies: bool, lanes: Lanes) -> Line:
    """For an input. What is the same for all the columns is worked on as a scalar."""
    is_shared = isinstance(matrix, Tensor) and is_known(matrix.strides[-1], 0)
    return Line(matrix, varies, Lanes(1) if is_shared else lanes)


class ColumnSum:
    """A target that adds up the columns of a step's terms. A square of them shares its shuffles."""

    def __init__(self, dtype: DType, capacity: int, lanes: Lanes) -> None:
        self.varies, self._lanes = capacity > 1, lanes
        self._side = min(lanes.width, current().target.lanes(dtype))
        self._terms = scratch(dtype, capacity + self._side, self._side)

    def store(self, position: Index, value: Value) -> None:
        value = value if self._lanes.valid is None else where(self._lanes.mask(), value, 0)
        while (half := value.width // 2) >= self._side:
            value = value.first_lanes(half) + value.shuffle(range(half, value.width))
        self._terms[position, 0].store(value)

    def finish(self, target: Tensor, length: Index) -> None:
        whole = Lanes(self._side)
        if not self.varies:
            target[0].store(self._terms[0, 0].load(whole).sum())
            return
        for top, lanes in vectors(0, length, self._side):
            square = [self._terms[top + at, 0].load(whole) for at in range(self._side)]
            target[top].store(sum_each(square), lanes)


def run_step(
    graph: Graph, sources: Sequence[Line], targets: Sequence[Any], length: Index, width: int
) -> None:
    """A target has `varies` and `store`, as a Line has. It may be the same memory as a source."""
    folds, function = stages_of(contracted(graph), len(sources))
    known = {at: source.load(0) for at, source in enumerate(sources) if not source.varies}
    along = [at for at, target in enumerate(targets) if target.varies]
    elements = function.giving([function.outputs[at] for at in along])

    def loaded(position: Value) -> dict[int, Value]:
        return {at: source.load(position) for at, source in enumerate(sources) if source.varies}

    def store(values: Sequence[Value], position: Value) -> None:
        for at, value in zip(along, values, strict=True):
            targets[at].store(position, value)

    first, is_stored = len(sources), not along
    for fold in folds:
        carries = range(first, first + len(fold.carry))
        joins = fold is folds[-1] and not is_stored and not any(map(elements.reads, carries))
        folding, joined = (Partial(x).given(known) for x in (_folding(fold, first), elements))
        total = Running(apply(fold.identity, [], width))
        for position in loop(0, length):
            given = loaded(position)
            total.carry = folding.results(given | dict(enumerate(total.carry, first)), width)
            if joins:
                store(joined.results(given, width), position)
        known |= dict(zip(carries, total.carry, strict=True))
        first, is_stored = carries.stop, is_stored or joins
    if not is_stored:
        hoisted = Partial(elements).given(known)
        for position in loop(0, length):
            store(hoisted.results(loaded(position), width), position)

    others = [at for at in range(len(targets)) if at not in along]
    totals = Partial(function.giving([function.outputs[at] for at in others]))
    for at, value in zip(others, totals.results(known, width), strict=True):
        targets[at].store(0, value)


def _folding(fold: Fold, first: int) -> Graph:
    """From the prologue's inputs and a carry, whose numbers start at `first`, to the next carry."""
    elements = call(fold.prologue, parameters_of(fold.prologue))
    return contracted(to_graph(call(fold.combine, [*parameters(fold.carry, first), *elements])))
