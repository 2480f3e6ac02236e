"""Products with a few rows or columns on the CPU, with or without block masks.

The large operand is called `b`; if it is on the left, the problem is transposed. Each element of
it is used so few times that packing would not pay, so it is read in place, and widened in
registers. Vectors run along its contiguous axis: K in `gemv_dot`, and N in `gemv_axpy`.

Dead blocks are never read. An item owns its outputs for all of K, so the bits do not depend on the
items. Bound by memory bandwidth: time follows the live part of `b`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steelkit._cpu import tiles
from steelkit._cpu.plan import MIN_TASK_WORK, Plan
from steelkit._cpu.products import Flags, Product, Setting, arrays_of
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    Variable,
    constant,
    fma,
    kernel,
    loop,
    scratch,
    smaller,
    unravel,
    vectors,
)
from steelkit._dtypes import DType
from steelkit._integers import ceil_div, round_up
from steelkit._problems import ProductProblem

_MAX_ROWS = 8
_DOT_COLUMNS = 64  # of an item, without masks
_DOT_STREAMS = 4  # one core needs several to draw its share of the bandwidth
_DOT_CHUNK = 1 << 14  # of K: bounds the list of live blocks, and the rounding error
_AXPY_STREAMS = 8
_AXPY_MAX_COLUMNS = 4096
_AXPY_MIN_COLUMNS = 128
_AXPY_CHUNK = 1024


def suits(problem: ProductProblem) -> bool:
    return min(problem.sizes[:2]) <= _MAX_ROWS


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.sizes[0] > problem.sizes[1]:
        problem = problem.transpose()
    m, n, k = problem.sizes
    setting = Setting.of(problem, plan.target.lanes(problem.accumulator))
    rows_at_once = ceil_div(m, ceil_div(m, plan.target.vector_registers // 8))
    k_stride, n_stride = map(abs, problem.b.strides[-2:])
    if n == 1 or (k > 1 and k_stride <= n_stride):
        launch, columns = gemv_dot, setting.block_size or _DOT_COLUMNS
    else:
        share = ceil_div(n, ceil_div(plan.target.cores, math.prod(problem.batch_shape)))
        worth_a_task = ceil_div(MIN_TASK_WORK, k)
        columns = min(round_up(max(share, worth_a_task), _AXPY_MIN_COLUMNS), _AXPY_MAX_COLUMNS)
        launch = gemv_axpy
    grid = (*problem.batch_shape, ceil_div(n, columns))
    items = math.prod(grid)
    grain = plan.grain(items, min(columns, n) * k)
    arguments = grid, (m, n, k), columns, arrays_of(problem)
    plan.launches.append(
        launch(items, grain, *arguments, setting=setting, rows_at_once=rows_at_once)
    )


class _LiveRanges:
    """The live blocks of a range, listed once so that walking them mispredicts no branch."""

    def __init__(
        self, start: Index, stop: Value, capacity: int, size: int, flags: Callable[[Value], Flags]
    ) -> None:
        self._start, self._stop, self._size = start, stop, size
        if size:
            self._starts, count = scratch(DType.int64, capacity // size + 1), Variable(0)
            for block in loop(start, stop, size):
                self._starts[count.value].store(block)
                count.value += flags(block).is_live.to(DType.int64)
            self._count = count.value

    def __iter__(self) -> Iterator[tuple[Index, Value]]:
        if self._size:
            for number in loop(0, self._count):
                start = self._starts[number].load()
                yield start, smaller(start + self._size, self._stop)
        else:
            yield self._start, self._stop


def _fill_with_zeros(sums: Tensor, rows: Index, columns: Value, width: int) -> None:
    for row in loop(0, rows):
        for column in loop(0, columns, width):
            sums[row, column].store(constant(0, sums.dtype, width))


@kernel
def gemv_dot(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    item_columns: Value,
    arrays: Sequence[Any],
    *,
    setting: Setting,
    rows_at_once: int,
) -> None:
    """Each output is a dot product along a contiguous column of `b`."""
    *batch, across = unravel(item, grid)
    (m, n, k), (dtype, width, block_size, _) = sizes, setting
    columns = smaller(item_columns, n - across * item_columns)
    product = Product(arrays, setting, batch, 0, across * item_columns)
    sums = scratch(dtype, _MAX_ROWS + rows_at_once, block_size or _DOT_COLUMNS)
    _fill_with_zeros(sums, m + rows_at_once - 1, columns, width)
    # Each stream takes a run of neighbouring columns, which are often neighbours in memory.
    run = ceil_div(columns, _DOT_STREAMS)

    def flags(start: Index) -> Flags:
        return product.a_flags(0, start) + product.b_flags(start, 0)

    with product.out_flags(0, 0).when_live():
        for chunk in loop(0, k, _DOT_CHUNK):
            live = _LiveRanges(chunk, smaller(chunk + _DOT_CHUNK, k), _DOT_CHUNK, block_size, flags)
            for step in loop(0, run):
                picked = [stream * run + step for stream in range(_DOT_STREAMS)]
                lines = [product.b.T[smaller(column, columns - 1)] for column in picked]
                for top in loop(0, m, rows_at_once):
                    rows = [product.a[smaller(top + i, m - 1)] for i in range(rows_at_once)]
                    tile = tiles.zero_tile(rows_at_once, _DOT_STREAMS, dtype, width)
                    for start, stop in live:
                        for at, lanes in vectors(start, stop, width):
                            left = [
                                flags(start).scale(row[at].load(lanes).to(dtype)) for row in rows
                            ]
                            right = [line[at].load(lanes).to(dtype) for line in lines]
                            tiles.add_outer_product(
                                tile, tiles.zeroed(left, lanes), tiles.zeroed(right, lanes)
                            )
                    for i, cells in enumerate(tile):
                        for column, cell in zip(picked, cells, strict=True):
                            place = sums[top + i, column]
                            place.store(place.load() + cell.value.sum())

    for row in loop(0, m):
        product.finish_row(row, sums[row], columns)


@kernel
def gemv_axpy(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    item_columns: Value,
    arrays: Sequence[Any],
    *,
    setting: Setting,
    rows_at_once: int,
) -> None:
    """The outputs gather multiples of the contiguous rows of `b`, several rows at a time."""
    *batch, across = unravel(item, grid)
    (m, n, k), (dtype, width, block_size, _) = sizes, setting
    columns = smaller(item_columns, n - across * item_columns)
    product = Product(arrays, setting, batch, 0, across * item_columns)
    row_length = tiles.padded(_AXPY_MAX_COLUMNS, dtype)
    sums, totals = (scratch(dtype, _MAX_ROWS + rows_at_once, row_length) for _ in range(2))
    streams = _AXPY_STREAMS if rows_at_once <= 2 else _AXPY_STREAMS // 2
    _fill_with_zeros(totals, m, columns, width)

    def add_rows(depths: Sequence[Value], live: _LiveRanges) -> None:
        for top in loop(0, m, rows_at_once):
            rows = [product.a[smaller(top + i, m - 1)] for i in range(rows_at_once)]
            weights = [[row[depth].load().to(dtype) for row in rows] for depth in depths]
            for start, stop in live:
                flags = product.a_flags(0, depths[0]) + product.b_flags(depths[0], start)
                for column, lanes in vectors(start, stop, width):
                    places = [sums[top + i, column] for i in range(rows_at_once)]
                    running = [place.load(Lanes(width)) for place in places]
                    for depth, factors in zip(depths, weights, strict=True):
                        vector = flags.scale(product.b[depth, column].load(lanes).to(dtype))
                        running = [fma(x, vector, y) for x, y in zip(factors, running, strict=True)]
                    for place, value in zip(places, running, strict=True):
                        place.store(value)

    for chunk in loop(0, k, _AXPY_CHUNK):
        _fill_with_zeros(sums, m + rows_at_once - 1, columns, width)
        block_depth = block_size or _AXPY_CHUNK
        for first in loop(chunk, smaller(chunk + _AXPY_CHUNK, k), block_depth):
            depth = smaller(block_depth, k - first)

            def flags(column: Value) -> Flags:
                return product.b_flags(first, column) + product.out_flags(0, column)

            with product.a_flags(0, first).when_live():
                live = _LiveRanges(0, columns, _AXPY_MAX_COLUMNS, block_size, flags)
                run = depth // streams
                for step in loop(first, first + run):
                    add_rows([step + stream * run for stream in range(streams)], live)
                for step in loop(first + streams * run, first + depth):
                    add_rows([step], live)
        for row in loop(0, m):
            for column in loop(0, columns, width):
                partial, total = (part[row, column].load(Lanes(width)) for part in (sums, totals))
                totals[row, column].store(total + partial)

    for row in loop(0, m):
        product.finish_row(row, totals[row], columns)
