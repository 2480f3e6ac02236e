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
from steelkit._backends.cpu.folds.carries import Cascade, OrderedFold, Running, VectorFold
from steelkit._backends.cpu.folds.layouts import strip_columns
from steelkit._backends.cpu.simd.control import Lanes, loop, unravel, vectors
from steelkit._backends.cpu.simd.graphs import apply
from steelkit._backends.cpu.simd.launch import kernel
from steelkit._backends.cpu.simd.memory import Source, Tensor, scratch
from steelkit._backends.cpu.simd.values import Value, powers_of_two_below, smaller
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
    """An item is one split of one output, or of a group whose inputs interleave."""
    number, *kept = unravel(item, grid)
    (length, *_), split = sizes, _Split(number, leaves)
    folding = (VectorFold if fold.commutes else OrderedFold)(fold, width, group)
    cascade, step = Cascade(folding, width), width * _ACCUMULATORS

    for leaf, outer, start, stop in split.leaves(length, width * LEAF_VECTORS):
        rows = [source[*kept, *outer] for source in inputs]
        chains = [Running(folding.identity) for _ in range(_ACCUMULATORS if fold.commutes else 1)]
        unrolled_stop = stop - (stop - start) % step
        for first in loop(start, unrolled_stop, step):
            prefetch_along(rows, first, step)
            elements = [
                folding.read(rows, first + at, Lanes(width)) for at in range(0, step, width)
            ]
            while len(elements) > len(chains):
                elements = [*map(folding.combine, elements[::2], elements[1::2])]
            for chain, element in zip(chains, elements, strict=True):
                chain.carry = folding.combine(chain.carry, element)
        total = Running(functools.reduce(folding.combine, (chain.carry for chain in chains)))
        for position, lanes in vectors(unrolled_stop, stop, width):
            total.carry = folding.combine(total.carry, folding.read(rows, position, lanes))
        cascade.push(leaf, 0, total.carry)

    carry = cascade.total(split.count, 0)
    for distance in reversed(powers_of_two_below(folding.steps)):
        partners = folding.pick(carry, (at ^ distance for at in range(folding.steps)))
        carry = folding.combine(carry, partners if fold.commutes else folding.identity)
    carry = [part.first_lanes(group) for part in carry]
    if function is None:
        folding.write(outputs, (number, *kept), carry, Lanes(group))
        return
    results = apply(fold.epilogue, carry, 1)
    for _, outer, start, stop in split.leaves(length, width * LEAF_VECTORS):
        for column, lanes in vectors(start, stop, width):
            _normalise(function, inputs, results, outputs, (*kept, *outer, column), lanes)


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
