"""Reductions on the CPU, for any Fold.

The reduction is a pairwise tree (a Cascade). Its *leaves* are runs along the innermost reduced
axis, so short that no accumulator takes more than 16 values. An item reduces one *split* of the
leaves. There is only one split, unless the outputs are too few to give all threads work.

Vectors run along the axis that is innermost in memory: a reduced one in `reduce_rows`, a kept one
in `reduce_columns`. Both are bound by memory bandwidth, for a cheap operator.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from steelkit._backends.cpu.elements import prefetch_along, prefetch_each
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
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    as_index,
    powers_of_two_below,
    smaller,
    where,
)
from steelkit._ir.problems import Fold

Known: TypeAlias = Mapping[int, Value]  # inputs of a prologue that are the same along a row

_ACCUMULATORS = 4  # independent chains, to hide the operator's latency
LEAF_VECTORS = 16 * _ACCUMULATORS  # in `reduce_rows`
LEAF_ROWS = 8  # in `reduce_columns`: as many streams as prefetchers follow well


class Split:
    """The leaves that one item reduces."""

    def __init__(self, number: Value, leaves: Sequence[Any]) -> None:
        self._grid, split_leaves = leaves
        self.outer_rank, self.is_one_leaf = (
            len(self._grid) - 1,
            as_index(math.prod(self._grid)) == 1,
        )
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
    operands: Sequence[Source],
    *,
    fold: Fold,
    width: int,
    group: int,
) -> None:
    """An item is one split of a strip of up to `width` rows, or of one group that interleaves."""
    number, *kept, strip = unravel(item, grid)
    (length, columns, strip_width), split = sizes, Split(number, leaves)
    first, ordered = strip * strip_width, OrderedFold(fold, width, group)
    count = smaller(strip_width, columns - first)

    def prepare(row: Value) -> tuple[list[Source], Known]:
        return [source[*kept, first + row] for source in inputs], {}

    carry = fold_rows(ordered, split, length, count, prepare)
    ordered.write(outputs, (number, *kept, first), carry, Lanes(width, count * group), operands)


def fold_rows(
    ordered: OrderedFold,
    split: Split,
    length: Value,
    count: Value,
    prepare: Callable[[Value], tuple[Sequence[Source], Known]],
) -> Carry:
    """The carry whose step i is that of row i. `prepare` gives a row's part of the inputs."""
    fold, width = ordered.fold, ordered.width
    folding = VectorFold(fold, width, ordered.group) if fold.commutes else ordered
    cascade, carries = Cascade(folding, width), Carries(folding, width, width)

    def leaf_of(lines: Sequence[Source], outer: Sequence[Any]) -> Sequence[Source]:
        return [line[*outer, :] for line in lines]

    with when(split.is_one_leaf):  # on a short row, the Cascade would take longer than the elements
        for row in loop(0, count):
            lines, known = prepare(row)
            lines = leaf_of(lines, [0] * split.outer_rank)
            carries[row, 0] = _reduce_leaf(folding.given(known), lines, as_index(0), length)
    for row in loop(0, where(split.is_one_leaf, 0, count)):
        lines, known = prepare(row)
        of_row = folding.given(known)
        for leaf, outer, start, stop in split.leaves(length, width * LEAF_VECTORS):
            cascade.push(leaf, 0, _reduce_leaf(of_row, leaf_of(lines, outer), start, stop))
        carries[row, 0] = cascade.total(split.count, 0)
    return VectorFold.combine(folding, folding.identity, _across_lanes(ordered, carries, count))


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
    operands: Sequence[Source],
    *,
    fold: Fold,
    width: int,
) -> None:
    """An item is one split of a strip of outputs. The inputs' last axis is the last kept one."""
    number, *kept, strip = unravel(item, grid)
    (length, columns, strip_width), split = sizes, Split(number, leaves)
    folding, first = VectorFold(fold, width), strip * strip_width
    count = smaller(strip_width, columns - first)

    def matrices(outer: Sequence[Value]) -> list[Source]:
        return [source[*kept, *outer, :, first:] for source in inputs]

    total = fold_columns(folding, split, length, count, strip_columns(fold, width), matrices)
    for column, lanes in vectors(0, count, width):
        folding.write(outputs, (number, *kept, first + column), total(column), lanes, operands)


def fold_columns(
    folding: VectorFold,
    split: Split,
    length: Value,
    count: Value,
    capacity: int,
    matrices_at: Callable[[Sequence[Value]], Sequence[Source]],
    known_at: Callable[[Any, Lanes], Known] = lambda column, lanes: {},
) -> Callable[[Index], Carry]:
    """Reduces `count` columns, and gives a function that finds the carries from a column on."""
    cascade, width = Cascade(folding, capacity), folding.width
    for leaf, outer, start, stop in split.leaves(length, LEAF_ROWS):
        matrices = matrices_at(outer)
        for column, lanes in vectors(0, count, width):
            total, of_columns = Running(folding.identity), folding.given(known_at(column, lanes))
            for row in loop(start, stop):
                prefetch_each(matrices, (row + LEAF_ROWS, column), width)
                element = of_columns.read(matrices, (row, column), lanes)
                total.carry = folding.combine(total.carry, element)
            cascade.push(leaf, column, total.carry)
    return functools.partial(cascade.total, split.count)
