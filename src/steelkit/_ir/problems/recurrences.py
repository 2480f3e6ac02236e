"""A step that is run in order along an axis, on a state that stays on the chip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems.folds import ReduceProblem
from steelkit._ir.problems.maps import MapProblem
from steelkit._ir.problems.rows import Allocate, summed
from steelkit._ir.view import Layout, Operand, Shape, View, merge_axes, only_views
from steelkit._sizes import at_most

CHUNK = 16  # steps, from one checkpoint to the next
COLUMNS, TIME, ROW = -3, -2, -1

_ENOUGH_COLUMNS = 16  # to fill a vector
_STRIDED_COST = 4  # of reading the columns of an array one by one


class Partials(NamedTuple):
    """The Problems around a kernel that stores partial sums."""

    before: list[MapProblem]
    after: list[ReduceProblem]


@dataclass(frozen=True)
class DeltaRule:
    """Says that a step is the gated delta rule's, so that a back end may take a chunk at once.

    These are the Problem's own arrays, or None. Checkpoints may then be kept in any way, or none.
    """

    inputs: tuple[View | None, ...]  # q, k, v, gamma, beta and the mask
    out: View | None  # in a backward pass, its gradient
    gradients: tuple[View | None, ...] = ()  # in a backward pass: of the first five inputs


@dataclass(frozen=True)
class RecurrenceProblem:
    """state, results[t], terms[t] = step(state, inputs[t]), for each t in turn.

    All operands have one shape: some kept axes, of which the last counts the *columns*, and then
    time and a row. `step` may hold ALONG_ROWS nodes. An output with stride 0 along the row is given
    a value that is the same along it, and so is a part of the state whose `final` has.

    With `forward` it is the backward pass of that recurrence, which runs the other way and stores
    only checkpoints. A back end runs it first. Its states are computed again from the checkpoints,
    and `step` takes them before the inputs.
    """

    step: Graph
    seed: Graph  # from `initial` to the state, which is never of halves
    initial: tuple[Operand, ...]  # with stride 0 along time
    inputs: tuple[Operand, ...]
    results: tuple[View, ...]
    final: tuple[View, ...]  # the last state, with stride 0 along time
    reverse: bool = False
    sums: tuple[View, ...] = ()  # of the terms, along the kept axes on which they have stride 0
    # The state before each CHUNK of steps, in the order that they are taken. Their time axis counts
    # the chunks, from the start of a sequence.
    checkpoints: tuple[View, ...] = ()
    forward: "RecurrenceProblem | None" = None
    # Nothing, or trusted int64s: each sequence's first step, its end, and its first checkpoint. The
    # sequences are a kept axis other than the columns, along which only the state's arrays differ.
    sequences: tuple[View, ...] = ()
    delta_rule: DeltaRule | None = None

    @property
    def shape(self) -> Shape:
        return self.final[0].shape

    @property
    def outputs(self) -> tuple[View, ...]:
        kept = self.forward.outputs if self.forward else self.checkpoints
        return *self.results, *self.sums, *self.final, *kept

    @property
    def replay(self) -> Graph | None:
        return self.forward.step if self.forward else None

    @property
    def state_dtypes(self) -> tuple[DType, ...]:
        return self.seed.output_dtypes

    @property
    def sequence_axes(self) -> list[int]:
        return (
            [at for at, step in enumerate(self.sequences[0].strides) if step]
            if self.sequences
            else []
        )

    def with_each(self, change: Callable[[Any], Any]) -> "RecurrenceProblem":
        """With `change` applied to all that has the Problem's shape, in a fixed order."""
        names = "initial", "inputs", "results", "final", "sums", "sequences"
        changed: Any = {name: tuple(map(change, getattr(self, name))) for name in names}
        if rule := self.delta_rule:
            groups = rule.inputs, (rule.out,), rule.gradients
            inputs, [out], gradients = (tuple(x and change(x) for x in group) for group in groups)
            changed["delta_rule"] = DeltaRule(inputs, out, gradients)
        return replace(self, **changed)

    def arranged(self) -> "RecurrenceProblem":
        """From any number of kept axes, in any order. It has no checkpoints."""
        operands: list[Any] = []
        self.with_each(operands.append)
        merged = merge_axes(operands, 0, len(self.shape) - 2)
        problem = self.with_each(lambda _: merged.pop(0))
        kept = range(len(problem.shape) - 2)
        if not (free := [axis for axis in kept if axis not in problem.sequence_axes]):
            return problem.with_each(lambda x: x.insert_axis(COLUMNS))
        columns = min(reversed(free), key=problem._cost_as_columns)
        order = [*(axis for axis in kept if axis != columns), columns, TIME, ROW]
        return problem.with_each(lambda x: x.permute(order))

    def _cost_as_columns(self, axis: int) -> int:
        """Of a step, if vectors run along an axis. Arrays that are the same along it cost least."""
        cost = 1
        for view in only_views([*self.inputs, *self.results, *self.sums]):
            if view.strides[TIME] and view.strides[axis]:
                weight = _ENOUGH_COLUMNS if view.strides[ROW] else 1
                cost += weight * (1 if view.strides[axis] == 1 else _STRIDED_COST)
        state = _ENOUGH_COLUMNS if self.shape[ROW] > 1 else 1
        return (cost + state) * _ENOUGH_COLUMNS // at_most(self.shape[axis], _ENOUGH_COLUMNS)

    def new_checkpoints(self, allocate: Allocate) -> tuple[View, ...]:
        """Sequences share their chunk axis, on which each may end in a short chunk."""
        *outer, columns, steps, row = self.shape
        spare = sum(outer[axis] for axis in self.sequence_axes) or 1
        chunks = steps // CHUNK + spare if self.sequences else ceil_div(steps, CHUNK)
        own = [1 if axis in self.sequence_axes else size for axis, size in enumerate(outer)]
        order = [*range(1, len(outer) + 1), -1, 0, -2]
        made = (allocate((chunks, *own, row, columns), dtype) for dtype in self.state_dtypes)
        return tuple(x.permute(order).broadcast_to((*outer, columns, chunks, row)) for x in made)

    def with_partials(self, allocate: Allocate, tile: int) -> tuple["RecurrenceProblem", Partials]:
        """For a kernel that adds up only the terms of a `tile` of columns. The columns of the sums
        that are left count those tiles, and their other axes are whole.
        """
        first, found = len(self.final) + len(self.results), Partials([], [])
        results, sums = [], []
        for target, node in zip(self.sums, self.step.outputs[first:], strict=True):
            *outer, columns, steps, row = self.shape
            own = [1 if axis in self.sequence_axes else size for axis, size in enumerate(outer)]
            row, dtype = row if target.strides[ROW] else 1, self.step.nodes[node].dtype
            if target.strides[COLUMNS]:  # which are then innermost, as in a kernel's vectors
                partial = with_columns_innermost(allocate, (*own, columns, steps, row), dtype)
                results.append((partial.broadcast_to(self.shape), node))
            else:
                shape = *own, ceil_div(columns, tile), steps, row
                direct = target.with_axes([*zip(shape, target.strides, strict=True)])
                is_whole = direct.dtype is dtype and not direct.broadcast_axes
                partial = direct if is_whole else allocate(shape, dtype)
                sums.append((partial.broadcast_to((*outer, *shape[COLUMNS:])), node))
            if self.sequences:  # they may leave out some steps
                found.before.append(MapProblem.zeros(partial))
            whole = target.with_axes([*zip(partial.shape, target.strides, strict=True)])
            if partial != whole:
                axes = whole.broadcast_axes
                found.after.append(summed([read(partial)], [whole], whole.shape, axes))
        step = self.step.giving([*self.step.outputs[:first], *(x for _, x in (*results, *sums))])
        stored = *self.results, *(view for view, _ in results)
        return replace(self, step=step, results=stored, sums=tuple(x for x, _ in sums)), found


def varies_along_row(operand: Operand) -> bool:
    return isinstance(operand, Layout) and operand.strides[ROW] != 0


def in_order(operands: Sequence[Operand], *last: int) -> tuple[Any, ...]:
    """With COLUMNS, TIME and ROW in another order."""
    return tuple(
        x.permute([*range(x.rank - 3), *last]) if isinstance(x, Layout) else x for x in operands
    )


def with_columns_innermost(allocate: Allocate, shape: Shape, dtype: DType) -> View:
    *outer, columns, steps, row = shape
    stored = allocate((*outer, steps, row, columns), dtype)
    return stored.permute([*range(len(outer)), ROW, COLUMNS, TIME])
