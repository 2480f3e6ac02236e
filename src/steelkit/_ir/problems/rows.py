"""Functions that reduce along a row and map over it in turn, as norms and softmax do."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.composites import add_exponentials
from steelkit._ir.expr.derivatives import gradients_of_nodes, zero_like
from steelkit._ir.expr.expressions import (
    Expression,
    apply,
    call,
    constant,
    leaf,
    meanings,
    nodes_of,
    parameters,
    parameters_of,
    to_graph,
)
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.expr.primitives import ALONG_ROWS
from steelkit._ir.expr.trace import trace
from steelkit._ir.expr.typing import Type, specialise
from steelkit._ir.problems.folds import Fold, ReduceProblem, kept_then_reduced
from steelkit._ir.problems.maps import MapProblem
from steelkit._ir.view import AnyOperand, Layout, Operand, Shape, View, first_along

Allocate: TypeAlias = Callable[[Shape, DType], View]


class Stages(NamedTuple):
    """A row function, cut at its reductions. Those that need none of one another share a Fold.

    Each Graph takes the inputs, and then the carries of the Folds before it.
    """

    folds: tuple[Fold, ...]
    function: Graph


@dataclass(frozen=True)
class RowProblem:
    """`function` holds ALONG_ROWS nodes. It gives the elements, the totals, and the sums' terms.

    The axes are those of a ReduceProblem, and a *row* is all the reduced ones. A total depends
    only on reductions and on inputs that are the same along a row. Terms are never halves.
    """

    function: Graph
    inputs: tuple[Operand, ...]
    elements: tuple[View, ...]  # which span all the axes
    totals: tuple[View, ...]  # with stride 0 along a row
    sums: tuple[View, ...]  # over all the rows, so with stride 0 along the kept axes
    kept_rank: int
    leading_shape: Shape | None = None  # if the rows are the last axes of the call's first result

    @classmethod
    def arranged(
        cls,
        function: Graph,
        inputs: Sequence[Operand],
        outputs: Sequence[Sequence[View]],
        shape: Shape,
        reduced: Sequence[int],
    ) -> "RowProblem":
        """`outputs` has the three groups. All broadcast to `shape`, with axes in any order."""
        joined = [view for group in outputs for view in group]
        inputs, arranged, kept_rank = kept_then_reduced(inputs, joined, shape, reduced)
        remaining = iter(arranged)
        elements, totals, sums = (tuple(next(remaining) for _ in group) for group in outputs)
        return cls(function, inputs, elements, totals, sums, kept_rank)

    @property
    def outputs(self) -> tuple[View, ...]:
        return *self.elements, *self.totals, *self.sums

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def kept_shape(self) -> Shape:
        return self.shape[: self.kept_rank]

    @property
    def reduced_shape(self) -> Shape:
        return self.shape[self.kept_rank :]

    @property
    def length(self) -> int:
        return math.prod(self.reduced_shape)

    def varies_along_rows(self, operand: Operand) -> bool:
        return isinstance(operand, Layout) and any(operand.strides[self.kept_rank :])

    def for_each_row(self, allocate: Allocate, dtype: DType) -> View:
        """A new array that is laid out as a total is."""
        ones = (1,) * len(self.reduced_shape)
        return allocate((*self.kept_shape, *ones), dtype).broadcast_to(self.shape)

    def split_outputs(self, values: Sequence[int]) -> list[Sequence[int]]:
        """Into those for the elements, the totals and the sums."""
        first, second = len(self.elements), len(self.elements) + len(self.totals)
        return [values[:first], values[first:second], values[second:]]

    def giving(self, numbers: Sequence[int]) -> "RowProblem":
        """With only these of its outputs."""
        groups = self.split_outputs(range(len(self.outputs)))
        elements, totals, sums = (tuple(self.outputs[x] for x in y if x in numbers) for y in groups)
        function = self.function.giving([self.function.outputs[number] for number in numbers])
        return replace(self, function=function, elements=elements, totals=totals, sums=sums)

    def pull_back(
        self, values: Sequence[Expression], gradients: Sequence[Expression], are_gated: bool
    ) -> list[Expression]:
        """The inputs' gradients, from the nodes' values and the outputs' gradients.

        For an input that is the same along a row, it is that of the whole row.
        """
        graph = self.function
        per_row = nodes_per_row(graph, [*map(self.varies_along_rows, self.inputs)])
        _, totals, _ = self.split_outputs(range(len(self.outputs)))
        of_nodes = gradients_of_nodes(graph, values, gradients, are_gated, per_row, totals)
        found = {int(x.value): of_nodes[at] for at, x in enumerate(graph.nodes) if x.op == "input"}
        return [found.get(at, zero_like(read(x))) for at, x in enumerate(self.inputs)]

    def with_partial_sums(self, allocate: Allocate, count: int) -> tuple[list[View], ReduceProblem]:
        """Arrays of `count` rows for a kernel to add terms in, and the Problem that adds those."""
        dtypes = self.function.output_dtypes[-len(self.sums) :]
        shape, rank = (count, *self.reduced_shape), self.kept_rank
        partials = [allocate(shape, dtype) for dtype in dtypes]
        targets = [view.with_axes([(count, 0), *view.axes()[rank:]]) for view in self.sums]
        return partials, summed([*map(read, partials)], targets, shape, [0])

    def in_passes(
        self, allocate: Allocate, fuses_totals: bool = True
    ) -> Iterator["ReduceProblem | MapProblem | RowProblem"]:
        """As a pass over memory for each stage. It serves rows of any length and layout.

        Elements and sums still share a pass after the last Fold: a RowProblem that has none.
        """
        (folds, function), shape = stages_of(self.function, len(self.inputs), True), self.shape
        values = [*map(read, self.inputs)]
        ends_in_fold = fuses_totals and folds and not (self.elements or self.sums)
        for number, fold in enumerate(folds, 1):
            prologue, inputs = as_function(call(fold.prologue, values))
            fold = replace(fold, prologue=prologue)
            if ends_in_fold and number == len(folds):
                yield self._ending_in(fold, inputs, function, values)
                return
            carries = tuple(self.for_each_row(allocate, dtype) for dtype in fold.carry)
            yield ReduceProblem(fold, inputs, carries, self.kept_rank)
            values += map(read, carries)
        found = call(function, values)
        groups = self.split_outputs(range(len(found)))
        elements, totals, terms = ([found[number] for number in group] for group in groups)
        if folds and elements and terms:
            graph, inputs = as_function([*elements, *terms])
            yield RowProblem(graph, inputs, self.elements, (), self.sums, self.kept_rank)
            elements, terms = [], []
        if elements:
            yield MapProblem.arranged(*as_function(elements), self.elements)
        if totals:
            graph, inputs = as_function(totals)
            targets = [*map(self.first_of_rows, self.totals)]
            yield MapProblem.arranged(graph, [*map(self.first_of_rows, inputs)], targets)
        if terms:
            yield summed(terms, self.sums, shape, range(self.kept_rank))

    def first_carry(self, allocate: Allocate) -> "RowProblem":
        """The Problem whose totals are the carry of the first Fold of `in_passes`."""
        graph = _without_pivots(self.function)
        levels, values = (
            _levels(graph, _peaks_of_totals(graph)),
            nodes_of(graph, [*map(read, self.inputs)]),
        )
        own = [
            values[at] for at, x in enumerate(graph.nodes) if x.op in ALONG_ROWS and levels[at] == 1
        ]
        totals = tuple(self.for_each_row(allocate, value.dtype) for value in own)
        return RowProblem(*as_function(own), (), totals, (), self.kept_rank)

    def first_of_rows(self, operand: AnyOperand) -> AnyOperand:
        return first_along(operand, range(self.kept_rank, len(self.shape)))

    def _ending_in(
        self, fold: Fold, inputs: tuple[Operand, ...], function: Graph, values: list[Expression]
    ) -> ReduceProblem:
        """With the totals as the Fold's epilogue."""
        parts = range(len(fold.carry))
        totals = call(function, [*values, *parameters(fold.carry)])
        operands = tuple(x for x in meanings(totals) if not isinstance(x, int))
        fold = replace(fold, epilogue=to_graph(totals, [*parts, *operands]))
        return ReduceProblem(fold, inputs, self.totals, self.kept_rank, operands)


def nodes_per_row(graph: Graph, varies: Sequence[bool]) -> set[int]:
    """Those that are the same along a row, given for each input whether it varies."""
    found = set[int]()
    for at, node in enumerate(graph.nodes):
        is_varying = node.op == "input" and varies[int(node.value)]
        if node.op in ALONG_ROWS or (not is_varying and found.issuperset(node.arguments)):
            found.add(at)
    return found


def summed(
    terms: Sequence[Expression], targets: Sequence[View], shape: Shape, axes: Sequence[int]
) -> ReduceProblem:
    prologue, inputs = as_function(terms)
    fold = _fold(["row_sum"] * len(terms), prologue)
    stored = [x.to(view.dtype) for x, view in zip(parameters(fold.carry), targets, strict=True)]
    return ReduceProblem.arranged(
        replace(fold, epilogue=to_graph(stored)), inputs, targets, shape, axes
    )


def identity_of(op: str, dtype: DType) -> Expression:
    lowest, highest = dtype.limits
    return constant({"add": 0, "maximum": lowest, "minimum": highest}[ALONG_ROWS[op]], dtype)


def _fold(ops: Sequence[str], prologue: Graph, pairs: Sequence[tuple[int, int]] = ()) -> Fold:
    """Each of `pairs` is a peak and its total of exponentials, which are combined together."""
    carry = prologue.output_dtypes
    earlier, later = parameters(carry), parameters(carry, len(carry))
    combined = [apply(ALONG_ROWS[op], *pair) for op, *pair in zip(ops, earlier, later, strict=True)]
    for peak, total in pairs:
        both = specialise(
            trace(add_exponentials, (2, 2)), [Type(carry[peak])] * 4, [carry[peak]] * 2
        )
        arguments = [side[part] for side in (earlier, later) for part in (peak, total)]
        combined[peak], combined[total] = call(both, arguments)
    identity = to_graph([*map(identity_of, ops, carry)])
    return Fold(prologue, to_graph(combined), identity, identity_graph(carry))


@functools.lru_cache(maxsize=256)
def stages_of(function: Graph, input_count: int, is_online: bool = False) -> Stages:
    """If `is_online`, a total of exponentials is found with its peak, for more arithmetic."""
    function = _without_pivots(function)
    nodes, peaks = function.nodes, _peaks_of_totals(function) if is_online else {}
    levels = _levels(function, peaks)
    order = sorted((at for at, x in enumerate(nodes) if x.op in ALONG_ROWS), key=levels.__getitem__)
    carries = {at: leaf(nodes[at].dtype, number) for number, at in enumerate(order, input_count)}
    values = nodes_of(function, parameters_of(function), carries)

    def element(at: int) -> Expression:
        return constant(1, nodes[at].dtype) if at in peaks else values[nodes[at].arguments[0]]

    folds = []
    for level in range(1, max(levels) + 1):
        own = [at for at in order if levels[at] == level]
        pairs = [(own.index(peaks[at]), own.index(at)) for at in own if at in peaks]
        folds.append(_fold([nodes[at].op for at in own], to_graph([*map(element, own)]), pairs))
    return Stages(tuple(folds), to_graph([values[output] for output in function.outputs]))


def _without_pivots(function: Graph) -> Graph:
    """Only derivatives tell a pivot from a sum, so one that is also summed is found once."""
    nodes = (x._replace(op="row_sum") if x.op == "row_pivot" else x for x in function.nodes)
    graph = Graph(tuple(nodes), function.outputs)
    return to_graph(call(graph, parameters_of(graph)))


def _levels(function: Graph, peaks: dict[int, int]) -> list[int]:
    """For each node, how many Folds it needs one after another."""
    levels = list[int]()
    for at, node in enumerate(function.nodes):
        deepest = max((levels[argument] for argument in node.arguments), default=0)
        levels.append(levels[peaks[at]] if at in peaks else deepest + (node.op in ALONG_ROWS))
    return levels


def _peaks_of_totals(function: Graph) -> dict[int, int]:
    """For each sum of what `composites.exponentials` makes, the position of its peak."""
    nodes, found = function.nodes, dict[int, int]()

    def below(at: int, *ops: str) -> int:
        """Down through the first arguments. -1 if the nodes are others."""
        for op in ops:
            at = nodes[at].arguments[0] if at >= 0 and nodes[at].op == op else -1
        return at

    for at in range(len(nodes)):
        gap = max(below(at, "row_sum", "exp"), below(at, "row_sum", "exp2", "multiply"))
        x = below(gap, "subtract")
        if x >= 0 and (shift := nodes[nodes[gap].arguments[1]]).op == "where":
            peak = shift.arguments[2]
            found |= {at: peak} if below(peak, "row_peak") == x else {}
    return found
