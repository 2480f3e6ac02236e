"""Reductions on the CPU, for any Fold.

The reduction is a pairwise tree (a Cascade). Its *leaves* are runs along the innermost reduced
axis, so short that no accumulator takes more than 16 values. An item reduces one *split* of the
leaves. There is only one split, unless the outputs are too few to give all threads work.

Vectors run along the axis that is innermost in memory: a reduced one in `reduce_rows`, a kept one
in `reduce_columns`. Both are bound by memory bandwidth, for a cheap operator.

With a `function`, as for softmax, an item then reads its elements again while they are in cache,
and stores `function(element, results)` for each.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu.elements import load_each, prefetch_along, prefetch_each, store_each
from steelkit._backends.cpu.folds.carries import (
    Carries,
    Carry,
    Cascade,
    OrderedFold,
    Running,
    VectorFold,
)
from steelkit._backends.cpu.folds.layouts import is_bound_by_loads, strip_columns
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel, vectors, when
from steelkit._backends.simd.graphs import apply
from steelkit._backends.simd.memory import Source, Tensor, scratch
from steelkit._backends.simd.values import Value, Variable, as_index, powers_of_two_below, smaller, where
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold

_ACCUMULATORS = 4  # independent chains, to hide the operator's latency
LEAF_VECTORS = 16 * _ACCUMULATORS  # in `reduce_rows`
LEAF_ROWS = 8  # in `reduce_columns`: as many streams as prefetchers follow well


class _Split:
    """The leaves that one item reduces."""

    def __init__(self, number: Value, leaves: Sequence[Any]) -> None:
        self._grid, split_leaves = leaves
        self._first = number * split_leaves
        self.count = smaller(split_leaves, math.prod(self._grid) - self._first)

    def leaves(
        self, length: Value, leaf_length: int
    ) -> Iterator[tuple[Value, list[Value], Value, Value]]:
        """Each leaf's number, its position on the outer reduced axes, and its start and stop."""
        for number in loop(0, self.count):
            *outer, inner = unravel(self._first + number, self._grid)
            start = inner * leaf_length
            yield number, outer, start, smaller(start + leaf_length, length)


@kernel
def reduce_rows(
    item: Value,
    grid: Sequence[Value],
    leaves: Sequence[Any],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    fold: Fold,
    function: Graph | None,
    width: int,
    group: int,
) -> None:
    """An item is one split of a strip of up to `width` rows, or of one group that interleaves."""
    number, *kept, strip = unravel(item, grid)
    (length, columns, strip_width), split = sizes, _Split(number, leaves)
    first = strip * strip_width
    count = smaller(strip_width, columns - first)
    ordered = OrderedFold(fold, width, group)
    folding = VectorFold(fold, width, group) if fold.commutes else ordered
    cascade, carries = Cascade(folding, width), Carries(folding, width, width)

    is_one_leaf = math.prod(leaves[0]) == 1
    with when(is_one_leaf):  # on a short row, the Cascade would take longer than the elements
        origin = [0] * (len(leaves[0]) - 1)
        for row in loop(0, count):
            lines = [source[*kept, first + row, *origin] for source in inputs]
            carries[row, 0] = _reduce_leaf(folding, lines, as_index(0), length)
    for row in loop(0, where(is_one_leaf, 0, count)):
        for leaf, outer, start, stop in split.leaves(length, width * LEAF_VECTORS):
            lines = [source[*kept, first + row, *outer] for source in inputs]
            cascade.push(leaf, 0, _reduce_leaf(folding, lines, start, stop))
        carries[row, 0] = cascade.total(split.count, 0)

    carry = VectorFold.combine(folding, folding.identity, _across_lanes(ordered, carries, count))
    if function is None:
        folding.write(outputs, (number, *kept, first), carry, Lanes(width, count * group))
        return
    results = [scratch(dtype, width) for dtype in fold.epilogue.output_dtypes]
    store_each(results, 0, apply(fold.epilogue, carry, width), Lanes(width))
    for row in loop(0, count):
        found = load_each(results, row, Lanes(1))
        for _, outer, start, stop in split.leaves(length, width * LEAF_VECTORS):
            for column, lanes in vectors(start, stop, width):
                position = (*kept, first + row, *outer, column)
                _normalise(function, inputs, found, outputs, position, lanes)


def _reduce_leaf(folding: VectorFold, lines: Sequence[Source], start: Value, stop: Value) -> Carry:
    width, total = folding.width, Running(folding.identity)
    step = width * _ACCUMULATORS
    unrolled_stop = stop - (stop - start) % step
    with when(unrolled_stop > start):
        count = _ACCUMULATORS if folding.fold.commutes else 1
        chains = [Running(folding.identity) for _ in range(count)]
        for first in loop(start, unrolled_stop, step):
            if not is_bound_by_loads(folding.fold):
                prefetch_along(lines, first, step)
            positions = range(0, step, width)
            elements = [folding.read(lines, first + at, Lanes(width)) for at in positions]
            while len(elements) > len(chains):
                elements = [*map(folding.combine, elements[::2], elements[1::2])]
            _extend(folding, chains, elements, first > start)
        total.carry = functools.reduce(folding.combine, (chain.carry for chain in chains))
    for position, lanes in vectors(unrolled_stop, stop, width):
        _extend(folding, [total], [folding.read(lines, position, lanes)], position > start)
    return total.carry


def _extend(
    folding: VectorFold, chains: Sequence[Running], elements: Sequence[Carry], has_begun: Value
) -> None:
    """A chain starts from its first element: on a short row, the identity would add half again."""
    earlier = [chain.carry for chain in chains]
    for chain, element in zip(chains, elements, strict=True):
        chain.carry = element
    with when(has_begun):
        for chain, carry in zip(chains, earlier, strict=True):
            chain.carry = folding.combine(carry, chain.carry)


def _across_lanes(ordered: OrderedFold, carries: Carries, count: Value) -> Carry:
    """The vector whose step i is the total of `carries[i]`. It takes a `combine` for each."""
    left = Variable(count)
    for _ in loop(0, len(powers_of_two_below(ordered.steps))):
        for row in loop(0, left.value, 2):
            later = carries[smaller(row + 1, left.value - 1), 0]
            carries[row >> 1, 0] = ordered.combine(carries[row, 0], later)
        left.value = (left.value + 1) >> 1
    return carries[0, 0]


@kernel
def reduce_columns(
    item: Value,
    grid: Sequence[Value],
    leaves: Sequence[Any],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    fold: Fold,
    function: Graph | None,
    width: int,
) -> None:
    """An item is one split of a strip of outputs. The inputs' last axis is the last kept one."""
    number, *kept, strip = unravel(item, grid)
    (length, columns, strip_width), split = sizes, _Split(number, leaves)
    folding, capacity = VectorFold(fold, width), strip_columns(fold, width)
    first = strip * strip_width
    count = smaller(strip_width, columns - first)
    cascade = Cascade(folding, capacity)
    results = [scratch(dtype, capacity) for dtype in fold.epilogue.output_dtypes]

    for leaf, outer, start, stop in split.leaves(length, LEAF_ROWS):
        matrices = [source[*kept, *outer, :, first:] for source in inputs]
        for column, lanes in vectors(0, count, width):
            total = Running(folding.identity)
            for row in loop(start, stop):
                prefetch_each(matrices, (row + LEAF_ROWS, column), width)
                element = folding.read(matrices, (row, column), lanes)
                total.carry = folding.combine(total.carry, element)
            cascade.push(leaf, column, total.carry)

    for column, lanes in vectors(0, count, width):
        carry = cascade.total(split.count, column)
        if function is None:
            folding.write(outputs, (number, *kept, first + column), carry, lanes)
        else:
            store_each(results, column, apply(fold.epilogue, carry, width), Lanes(width))
    if function is not None:
        for _, outer, start, stop in split.leaves(length, LEAF_ROWS):
            for row in loop(start, stop):
                for column, lanes in vectors(0, count, width):
                    position = (*kept, *outer, row, first + column)
                    found = load_each(results, column, Lanes(width))
                    _normalise(function, inputs, found, outputs, position, lanes)


def _normalise(
    function: Graph,
    inputs: Sequence[Source],
    results: Sequence[Value],
    outputs: Sequence[Tensor],
    position: Any,
    lanes: Lanes,
) -> None:
    values = apply(function, [*load_each(inputs, position, lanes), *results], lanes.width)
    store_each(outputs, position, values, lanes)
