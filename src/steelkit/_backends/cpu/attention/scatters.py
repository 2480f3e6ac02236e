"""The gradients of attention's operands and additive masks, where many scores add to one element.

Tasks that run together differ in batch, key head or part. Along an axis on which they provably add
to different elements, they share the target. Along any other, each task has its own float64 copy,
and the copies are summed at the end. If the copies would take too much memory, there are fewer
tasks, and each takes several batches or heads.

Bound by adding the terms one at a time, unless all of a row's terms in a tile go to one element.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.attention.strips import KeyRange, Strip
from steelkit._backends.cpu.folds import reduce_planner
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, Variable, constant, where
from steelkit._integers import clamp
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import BATCH, FIRST_OPERAND, HEAD, KEY, QUERY
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.graph import Graph, Node, identity_graph
from steelkit._ir.problems import AttentionProblem, Fold, MapProblem, ReduceProblem, Scatter
from steelkit._ir.view import Shape, View
from steelkit._sizes import at_least, at_most, recorded

_MAX_COPIES = 256
_MIN_ROOM = 1 << 20  # a target's copies may have this many elements in all, or as many as q has


class Destination:
    """Where the terms of a Scatter are added up."""

    def __init__(self, scatter: Scatter, problem: AttentionProblem) -> None:
        self._target = scatter.target
        by_batch, by_head, by_query, by_key = (
            _keeps_apart(scatter, problem, position) for position in (BATCH, HEAD, QUERY, KEY)
        )
        # Two parts have different keys and different rows, but two rows may share a position.
        self.is_shared = by_batch, by_head, by_key or (by_query and (by_head or problem.group == 1))
        self._has_short_sums = by_query and by_key
        room = at_least(_MIN_ROOM, problem.q.size)
        self._max_copies = clamp(room // self._target.size, 1, _MAX_COPIES)

    def limit(self, tasks: int, axis: int, grid: Sequence[int]) -> int:
        """`tasks`, or fewer if their copies would not fit. `grid[axis]` must still be 1."""
        if self.is_shared[axis]:
            return tasks
        return at_most(tasks, self._max_copies // self._copies(grid).size)

    def open(self, plan: Plan, grid: Shape) -> tuple[View, Shape, Shape]:
        """A flat array of zeros, its strides along the grid, and its strides along the target."""
        copies, size = self._copies(grid), self._target.size
        if copies.size == 1 and self._has_short_sums:
            sums = self._target.with_axes([(size, 1)])
        else:
            sums = plan.temporary((copies.size * size,), DType.float64)
        elementwise.add_to(plan, MapProblem.zeros(sums))
        return sums, tuple(size * step for step in copies.strides), self._target.strides

    def close(self, plan: Plan, sums: View) -> None:
        """Add up the copies, and store the result in the target."""
        if sums.slot == self._target.slot:
            return
        size = self._target.size
        copies = sums.with_axes([(sums.size // size, size), (size, 1)])
        target = self._target.with_axes([(size, 1)])
        if sums.size == size:
            elementwise.add_to(plan, MapProblem(identity_graph([sums.dtype]), (sums,), (target,)))
        else:
            fold = Fold.sum_of(identity_graph([sums.dtype]), target.dtype)
            reduce_planner.add_to(
                plan, ReduceProblem.arranged(fold, [copies], [target], copies.shape, [0])
            )

    def _copies(self, grid: Sequence[int]) -> View:
        pairs = zip(self.is_shared, grid, strict=True)
        return View.contiguous(0, DType.int64, tuple(1 if shared else n for shared, n in pairs))


def _keeps_apart(scatter: Scatter, problem: AttentionProblem, position: int) -> bool:
    """Whether some index of the target is a one-to-one function of b, h, i or j alone."""
    count = (problem.batch, *problem.q.shape[1:3], problem.most_keys)[position]
    row_input = FIRST_OPERAND + len(problem.operands) + 1
    known = (QUERY, row_input) if position == QUERY else (position,)
    offset = problem.query_offset if position == QUERY else 0
    for axis in range(scatter.target.rank):
        indices = tuple(read.giving([read.outputs[1 + axis]]) for read in scatter.reads)
        sources = (_with_sizes(index, itertools.repeat(1)).sources[-1] for index in indices)
        if not all(read and read <= {*known} for read in sources):
            continue
        if len({*indices}) == len(indices[0].nodes) == 1:  # the bare position
            return True
        if problem.sequences and position in (QUERY, KEY):  # their ranges are not known here
            continue
        sizes = [_size(x, node, problem) for x in indices for node in x.nodes if node.op == "size"]
        if _is_one_to_one(indices, known, count, offset, *sizes)[0]:
            return True
    return False


def _size(graph: Graph, node: Node, problem: AttentionProblem) -> int:
    operand = problem.operands[int(graph.nodes[node.arguments[0]].value) - FIRST_OPERAND]
    assert isinstance(operand, View)
    return operand.shape[int(node.value)]


def _with_sizes(graph: Graph, sizes: Iterator[int]) -> Graph:
    """With these constants in place of the operands' sizes."""

    def resolved(node: Node) -> Node:
        return Node("constant", node.dtype, value=next(sizes)) if node.op == "size" else node

    return Graph(tuple(map(resolved, graph.nodes)), graph.outputs).giving(graph.outputs)


@recorded
def _is_one_to_one(
    indices: Sequence[Graph], known: Sequence[int], count: int, offset: int, *sizes: int
) -> tuple[int]:
    """The first `known` input counts from `offset`. `sizes` are the values of the "size" nodes."""
    numbers, remaining = np.arange(count, dtype=np.int32), iter(sizes)
    values = dict(zip(known, (numbers + offset, numbers), strict=False))
    inputs = [values.get(number, 0) for number in range(max(known) + 1)]
    first, *others = (evaluate(_with_sizes(index, remaining), inputs)[0] for index in indices)
    return (int(np.diff(np.sort(first)).all() and all((first == x).all() for x in others)),)


class Accumulator(NamedTuple):
    """A task's own view of the array from `Destination.open`."""

    flat: Tensor
    strides: Sequence[Value]
    reads: Sequence[Graph]

    @staticmethod
    def of_task(
        task: Sequence[Value], array: Sequence[Any], reads: Sequence[Graph]
    ) -> "Accumulator":
        flat, steps, strides = array
        start = sum(number * step for number, step in zip(task, steps, strict=True))
        return Accumulator(flat[start:], strides, reads)

    def add(self, strip: Strip, keys: KeyRange, products: Tensor, d_scores: Tensor) -> None:
        """Terms are computed in vectors, but added one at a time, as their indices may collide."""
        terms, places = strip.new_tile(), strip.new_tile(DType.int64)
        for read in self.reads:
            stop = self._list_terms(read, strip, keys, products, d_scores, terms, places)
            for lane in loop(0, strip.height):
                for key in loop(keys.start, stop):
                    total = self.flat[places[key, lane].load()]
                    total.store(total.load() + terms[key, lane].load().to(total.dtype))

    def _list_terms(
        self,
        read: Graph,
        strip: Strip,
        keys: KeyRange,
        products: Tensor,
        d_scores: Tensor,
        terms: Tensor,
        places: Tensor,
    ) -> Value:
        """Returns the list's end. If each row's terms share an index, it lists just their sum."""
        lanes, width = strip.lanes, strip.lanes.width
        totals = {offset: Variable(constant(0, terms.dtype, width)) for offset in strip.offsets}
        varies = Variable(constant(False, DType.bool, width))
        for key, offset, (weight, *indices) in strip.evaluate(read, products, keys):
            d_score = d_scores[key, offset].load(lanes)
            term, place = where(d_score == 0, 0, d_score * weight), constant(0, DType.int64, width)
            for index, stride in zip(indices, self.strides, strict=True):
                place += index.to(DType.int64) * stride
            terms[key, offset].store(term)
            places[key, offset].store(place)
            totals[offset].value += term
            varies.value |= place != places[keys.start, offset].load(lanes)

        with when(~varies.value.any()):
            for offset, total in totals.items():
                terms[keys.start, offset].store(total.value)
        return where(varies.value.any(), keys.stop, keys.start + 1)
