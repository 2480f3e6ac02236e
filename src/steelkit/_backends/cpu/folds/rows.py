"""Row functions on the CPU: a Fold for each stage, and then a map, while a row stays in cache.

Vectors run along the row in `rowwise_rows`, and across rows in `rowwise_columns`. What is the same
along a row is computed outside its loops. Terms are added to the item's own partial sums, row after
row. Bound by memory bandwidth, unless the function is costly.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.elements import load_each, prefetch_each, store_each
from steelkit._backends.cpu.folds.carries import OrderedFold, VectorFold
from steelkit._backends.cpu.folds.reduce import (
    LEAF_ROWS,
    LEAF_VECTORS,
    Split,
    fold_columns,
    fold_rows,
)
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel, vectors
from steelkit._backends.simd.graphs import Partial
from steelkit._backends.simd.memory import Source, Tensor, scratch
from steelkit._backends.simd.values import Index, Value, as_index, smaller, where
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold


class Traits(NamedTuple):
    folds: tuple[Fold, ...]
    function: Graph  # which gives the elements, and then the terms
    totals: Graph
    varies: tuple[bool, ...]  # for each value of the inputs: whether it does along a row
    width: int


def _row_values(
    traits: Traits, inputs: Sequence[Value], carries: Sequence[Value]
) -> dict[int, Value]:
    """By their numbers as arguments."""
    varies = [*traits.varies, *[False] * len(carries)]
    return {at: x for at, x in enumerate([*inputs, *carries]) if not varies[at]}


@kernel
def rowwise_rows(
    item: Value,
    kept_shape: Sequence[Value],
    leaves: Sequence[Any],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    outputs: Sequence[Sequence[Tensor]],
    *,
    traits: Traits,
) -> None:
    """An item is a block of rows. Strips of up to `width` share the last steps of a Fold."""
    (rows, length, block, strip), (elements, totals, partials) = sizes, outputs
    split, width, origin = Split(as_index(0), leaves), traits.width, [0] * len(leaves[0])
    start, carries = item * block, list[Tensor]()
    stop = smaller(start + block, rows)
    for first in loop(start, stop, strip):
        count = smaller(strip, stop - first)

        def prepare(row: Value, first: Value = first) -> tuple[list[Source], dict[int, Value]]:
            kept = unravel(first + row, kept_shape)
            lines = [source[kept] for source in inputs]
            scalars = load_each(lines, (*origin,), Lanes(1)), load_each(carries, row, Lanes(1))
            return lines, _row_values(traits, *scalars)

        for fold in traits.folds:
            carry = fold_rows(OrderedFold(fold, width), split, length, count, prepare)
            stored = [scratch(dtype, width) for dtype in fold.carry]
            store_each(stored, 0, carry, Lanes(width))
            carries += stored

        for row in loop(0, count):
            (lines, values), kept = prepare(row), unravel(first + row, kept_shape)
            found = Partial(traits.totals).results(values, 1)
            store_each(totals, (*kept, *origin), found, Lanes(1))
            if not traits.function.outputs:
                continue
            function = Partial(traits.function).given(values)
            # The first stage of the next strip would otherwise wait for memory with nothing to do.
            following = unravel(smaller(first + row + strip, rows - 1), kept_shape)
            streams = [x[following] for x in inputs if isinstance(x, Tensor)]
            for _, outer, left, right in split.leaves(length, width * LEAF_VECTORS):
                for column, lanes in vectors(left, right, width):
                    place = (*outer, column)
                    if traits.folds:
                        prefetch_each(streams, place, width)
                    found = function.results(dict(enumerate(load_each(lines, place, lanes))), width)
                    count_of_elements = len(found) - len(partials)
                    store_each(elements, (*kept, *place), found[:count_of_elements], lanes)
                    for target, term in zip(partials, found[count_of_elements:], strict=True):
                        cell = target[item, *place]
                        cell.store(
                            where(first + row == start, term, cell.load(lanes) + term), lanes
                        )


@kernel
def rowwise_columns(
    item: Value,
    grid: Sequence[Value],
    leaves: Sequence[Any],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    outputs: Sequence[Sequence[Tensor]],
    *,
    traits: Traits,
    capacity: int,
) -> None:
    """An item is a strip of up to `capacity` rows. The arrays' last axis is the last kept one."""
    *kept, strip = unravel(item, grid)
    (length, columns, strip_width), split = sizes, Split(as_index(0), leaves)
    first, width, origin = strip * strip_width, traits.width, [0] * len(leaves[0])
    count, carries = smaller(strip_width, columns - first), list[Tensor]()

    def own(arrays: Sequence[Any], outer: Sequence[Any]) -> list[Any]:
        return [array[*kept, *outer, :, first:] for array in arrays]

    def values_at(column: Index, lanes: Lanes) -> dict[int, Value]:
        given = load_each(own(inputs, origin[1:]), (0, column), lanes)
        return _row_values(traits, given, load_each(carries, column, Lanes(width)))

    matrices: Callable[..., Any] = functools.partial(own, inputs)
    for fold in traits.folds:
        total = fold_columns(
            VectorFold(fold, width), split, length, count, capacity, matrices, values_at
        )
        stored = [scratch(dtype, capacity + width) for dtype in fold.carry]
        for left in loop(0, count, width):
            store_each(stored, left, total(left), Lanes(width))
        carries += stored

    elements, totals = outputs
    for column, lanes in vectors(0, count, width) if totals else ():
        found = Partial(traits.totals).results(values_at(column, lanes), width)
        store_each(own(totals, origin[1:]), (0, column), found, lanes)
    for _, outer, start, stop in split.leaves(length, LEAF_ROWS) if elements else ():
        sources, targets = own(inputs, outer), own(elements, outer)
        for column, lanes in vectors(0, count, width):
            function = Partial(traits.function).given(values_at(column, lanes))
            for row in loop(start, stop):
                given = dict(enumerate(load_each(sources, (row, column), lanes)))
                store_each(targets, (row, column), function.results(given, width), lanes)
