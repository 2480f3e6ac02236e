"""What the rules work on: the values of a forward pass, and the gradients gathered so far.

Problems see a complex array as floats, and so does a Tape. Its gradient is thus that by the real
parts plus i times that by the imaginary parts, as in PyTorch and MLX.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeGuard

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.derivatives import has_gate, pull_back, zero_like
from steelkit._ir.expr.expressions import Expression, constant
from steelkit._ir.expr.graph import Graph
from steelkit._ir.layouts import are_apart, relocate
from steelkit._ir.problems import Fold, Problem, ReduceProblem, RowProblem
from steelkit._ir.view import AnyOperand, Operand, View
from steelkit._runtime.builder import Builder

Assignments: TypeAlias = Sequence[tuple[View, Expression]]


class NotDifferentiable(ValueError):
    pass


def write(builder: Builder, assignments: Iterable[tuple[View, Expression]]) -> None:
    """Store Expressions in arrays of one shape, in one pass."""
    pairs = list(assignments)
    if pairs:
        values = [value.to(target.dtype) for target, value in pairs]
        builder.map(*as_function(values), [target for target, _ in pairs])


def write_sum(builder: Builder, target: View, terms: Expression) -> None:
    """Add up an Expression along the axes over which `target` is broadcast."""
    function, inputs = as_function([terms.widened()])
    fold = Fold.sum_of(function, target.dtype)
    problem = ReduceProblem.arranged(fold, inputs, [target], target.shape, target.broadcast_axes)
    builder.problems.append(problem)


def write_rows(
    builder: Builder,
    elements: Assignments,
    totals: Assignments,
    sums: Assignments,
    reduced: Sequence[int],
) -> None:
    """The three groups of a RowProblem's outputs, which all have one shape."""
    values = [value.to(target.dtype) for target, value in (*elements, *totals)]
    values += [terms.widened() for _, terms in sums]
    if values:
        groups = [[target for target, _ in group] for group in (elements, totals, sums)]
        shape = next(view.shape for group in groups for view in group)
        builder.problems.append(RowProblem.arranged(*as_function(values), groups, shape, reduced))


class _Share(NamedTuple):
    """A term of an array's gradient: `values[i]` belongs to the element at `cover[i]`."""

    cover: View  # the whole array, with its axes in any order or merged
    values: View
    is_own: bool = False  # `values` was allocated for this array, and like it


class _Patchwork(NamedTuple):
    """A share that is filled piece by piece, as by the two parts of a complex array."""

    values: View
    pieces: list[View]
    clearing: Problem  # sets all to 0 first, and is dropped if the pieces leave no gap


def _shared_by_rows(sums: Assignments) -> Sequence[int]:
    """The axes along which all the arrays are broadcast, if those leave them the last."""
    first, *others = [view.broadcast_axes for view, _ in sums] or [[]]
    is_alike = all(axes == first for axes in others)
    return first if first and is_alike and sums[0][0].strides[-1] else ()


class Tape:
    def __init__(
        self,
        builder: Builder,
        arrays: Mapping[int, View],
        saved: Mapping[int, View],
        active: set[int],
    ) -> None:
        """All go by slot. `arrays` has every whole array, `saved` the arguments that hold the
        values of results, and `active` those that depend on an input whose gradient is wanted.
        """
        self.builder = builder
        self.gradient_dtypes: dict[int, DType] = {}  # where they differ from the arrays' own
        self.is_gated = False  # the gradients have passed a gate, as `derivatives` calls it
        self._arrays = {slot: whole.as_real() for slot, whole in arrays.items()}
        self._complex = {slot: whole for slot, whole in arrays.items() if whole.dtype.is_complex}
        self._saved, self._active = saved, active
        self._patchworks: dict[int, _Patchwork] = {}
        self._shares: dict[int, list[_Share]] = defaultdict(list)
        self._unsummed: list[tuple[View, View]] = []

    def emit(self, problem: Problem) -> None:
        self.builder.problems.append(problem)

    def wants(self, operand: Operand | None) -> TypeGuard[View]:
        return isinstance(operand, View) and operand.slot in self._active

    def value(self, operand: AnyOperand) -> AnyOperand:
        """Where the backward pass reads it. What was not saved is computed again."""
        if not isinstance(operand, View) or operand.slot not in self._saved:
            return operand
        saved = self._saved[operand.slot]
        return replace(operand, slot=saved.slot, aligned=operand.aligned and saved.aligned)

    def read(self, operands: Iterable[Operand]) -> list[Expression]:
        return [read(self.value(operand)) for operand in operands]

    def pull_back(
        self, graph: Graph, arguments: Sequence[Expression], gradients: Sequence[Expression]
    ) -> list[Expression]:
        """Through a Graph, whose gates then hold for all that came before it."""
        found = pull_back(graph, arguments, gradients, self.is_gated)
        self.is_gated |= has_gate(graph)
        return found

    def is_reached(self, view: View) -> bool:
        return bool(self._shares[view.slot])

    def gradient(self, view: View) -> View:
        """Of an array that `is_reached`, once the rules of all its readers have run."""
        first, *others = self._shares[view.slot]
        if not others and (found := relocate(view, first.cover, first.values)):
            return found
        return self._within(view, self._total(self._arrays[view.slot]))

    def read_gradients(self, views: Iterable[View]) -> list[Expression]:
        return [
            read(self.gradient(view)).widened() if self.is_reached(view) else zero_like(read(view))
            for view in views
        ]

    def total(self, whole: View) -> View:
        """The gradient of a whole array, as a new array with its axes in the same order."""
        found = self._total(whole.as_real())
        if whole.dtype.is_float8 and whole.slot not in self.gradient_dtypes:
            wide, found = found, self.builder.temporary_like(found, whole.dtype)
            self.builder.copy(wide, found)
        if not whole.dtype.is_complex:
            return found
        halved = [(size, stride // 2) for size, stride in found.axes()[:-1]]
        return replace(found.with_axes(halved), dtype=whole.dtype)

    def _total(self, whole: View) -> View:
        shares = self._shares.pop(whole.slot, [])
        self._patchworks.pop(whole.slot, None)
        if len(shares) == 1 and shares[0].is_own:
            self._shares[whole.slot] = shares
            return shares[0].values
        terms = (read(self._aligned(share)).widened() for share in shares)
        total, wide = self._new_share(whole), whole.dtype.widened
        write(self.builder, [(total, sum((x.to(wide) for x in terms), constant(0, wide)))])
        return total

    def seed(self, whole: View, gradient: View) -> None:
        self._shares[whole.slot].append(_Share(whole.as_real(), gradient.as_real()))

    def target(self, view: View, like: View | None = None) -> View:
        """An array, all of which the rule must fill with its share of the gradient of `view`.

        If `view` is broadcast, it is laid out `like` another, and summed when the rule is done.
        """
        if view.broadcast_axes:
            terms = self.builder.temporary_like(like or view, view.dtype.widened)
            self._unsummed.append((view, terms))
            return terms
        return self._distinct_target(view)

    def sum_targets(self) -> None:
        while self._unsummed:
            view, terms = self._unsummed.pop()
            self.add([view], [read(terms)])

    def add(self, operands: Sequence[Operand | None], gradients: Sequence[Expression]) -> None:
        """Give each operand a share of its gradient. All have one shape."""
        stored: dict[Expression, View] = {}
        assignments, sums = [], []
        for view, gradient in zip(operands, gradients, strict=True):
            if not self.wants(view) or gradient.is_constant(0):
                continue
            if view.broadcast_axes:
                sums.append((view, gradient))
            elif at_hand := self._at_hand(view, gradient):
                self._shares[view.slot].append(_Share(view, at_hand))
            else:
                stored[gradient] = self._distinct_target(view)
                assignments.append((stored[gradient], gradient))
        if assignments and (shared := _shared_by_rows(sums)):  # such as a bias
            terms_of = [(self._distinct_target(view), gradient) for view, gradient in sums]
            along = [axis for axis in range(sums[0][0].rank) if axis not in shared]
            write_rows(self.builder, assignments, (), terms_of, along)
            return
        write(self.builder, assignments)
        for view, gradient in sums:
            copy = stored.get(gradient)  # which saves computing it again, if it is precise enough
            terms = read(copy) if copy and copy.dtype in (view.dtype, gradient.dtype) else gradient
            write_sum(self.builder, self._distinct_target(view), terms)

    def _at_hand(self, view: View, gradient: Expression) -> View | None:
        """The array that holds a whole gradient already, as that of x in x + bias does."""
        rounded = gradient.to(self._gradient_dtype(view))
        is_whole = view.size == self._arrays[view.slot].size
        is_array = rounded.op == "input" and rounded.value.shape == view.shape
        return rounded.value if is_whole and is_array else None

    def _distinct_target(self, view: View) -> View:
        whole = self._arrays[view.slot]
        piece = view.without_repeats()
        if piece.size == whole.size:
            return self._within(view, self._new_share(whole))
        patchwork = self._patchworks.get(view.slot)
        if not patchwork or not all(are_apart(piece, other) for other in patchwork.pieces):
            share = self._new_share(whole)
            self.builder.clear(share)
            patchwork = _Patchwork(share, [], self.builder.problems[-1])
            self._patchworks[view.slot] = patchwork
        patchwork.pieces.append(piece)
        if len(patchwork.pieces) * piece.size == whole.size:
            self.builder.problems.remove(patchwork.clearing)
        return self._within(view, patchwork.values)

    def _gradient_dtype(self, view: View) -> DType:
        """That of a float8 is rounded only once it is complete."""
        own = view.dtype.widened if view.dtype.is_float8 else view.dtype
        return self.gradient_dtypes.get(view.slot, own)

    def _new_share(self, whole: View) -> View:
        if model := self._complex.get(whole.slot):  # since it may become a result
            values = self.builder.temporary_like(model, model.dtype).as_real()
        else:
            values = self.builder.temporary_like(whole, self._gradient_dtype(whole))
        self._shares[whole.slot].append(_Share(whole, values, is_own=True))
        return values

    def _aligned(self, share: _Share) -> View:
        """Its values, in the shape of the whole array."""
        whole = self._arrays[share.cover.slot]
        if found := relocate(whole, share.cover, share.values):
            return found
        copy = self.builder.temporary_like(whole, share.values.dtype)
        self.builder.copy(share.values, self._within(share.cover, copy))
        return copy

    def _within(self, view: View, like_whole: View) -> View:
        """Axes merge in an array that was made like the whole one wherever they did in that."""
        found = relocate(view, self._arrays[view.slot], like_whole)
        assert found is not None
        return found
