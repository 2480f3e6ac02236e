"""Products with a few rows or columns on the CPU, with or without block masks.

The large operand is called `b`; if it is on the left, the problem is transposed. Each element of
it is used so few times that packing would not pay, so it is read in place, and widened in
registers. Vectors run along its contiguous axis: K in `gemv_dot`, and N in `gemv_axpy`.

Dead blocks are never read, and the bits do not depend on how the columns are shared out. Bound by
memory bandwidth: time follows the live part of `b`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._cpu import tiles
from steelkit._cpu.elementwise import prefetch_each
from steelkit._cpu.plan import MIN_TASK_WORK, Plan
from steelkit._cpu.products import Flags, LiveRanges, Product, Setting, splitting
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    constant,
    fma,
    kernel,
    loop,
    scratch,
    smaller,
    vectors,
    when,
)
from steelkit._integers import ceil_div, round_up
from steelkit._problems import ProductProblem

_MAX_ROWS = 8
_CHUNK_DEPTH = 1 << 14  # bounds a list of live blocks, and the length of one running sum
_STREAMS = 4  # rows of `b` read together, which share the loads of `a` or of the sums
_MIN_DOT_DEPTH = 8  # below this, gathering across columns beats adding across lanes
_DOT_COLUMNS = 64  # of an item, without masks
_AXPY_MAX_COLUMNS = 4096
_AXPY_COLUMN_UNIT = 128  # a whole number of mask blocks
_AXPY_MIN_DEPTH = 128
_AXPY_CHUNK_DEPTH = 1024


def suits(problem: ProductProblem) -> bool:
    return min(problem.sizes[:2]) <= _MAX_ROWS


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.sizes[0] > problem.sizes[1]:
        problem = problem.transpose()
    m, n, k = problem.sizes
    k_stride, n_stride = map(abs, problem.b.strides[-2:])
    by_dots = n == 1 or (k >= _MIN_DOT_DEPTH and k_stride <= n_stride)
    if by_dots:
        columns = problem.masks.block_size if problem.masks else _DOT_COLUMNS
        min_depth = _CHUNK_DEPTH
    else:
        # Long rows stream best, so K is split before N is.
        columns = round_up(ceil_div(n, ceil_div(n, _AXPY_MAX_COLUMNS)), _AXPY_COLUMN_UNIT)
        min_depth = max(_AXPY_MIN_DEPTH, 2 * MIN_TASK_WORK // n)

    with splitting(plan, problem, ceil_div(n, columns), min_depth) as splits:
        if not by_dots:
            share = ceil_div(n, ceil_div(plan.target.cores, math.prod(splits.batch_shape)))
            columns = min(columns, round_up(share, _AXPY_COLUMN_UNIT))
        grid = (*splits.batch_shape, 1, ceil_div(n, columns))
        items = math.prod(grid)
        launch = (gemv_dot if by_dots else gemv_axpy)(
            items,
            plan.grain(items, min(columns, n) * splits.depth),
            grid,
            (m, columns),
            splits.arguments,
            setting=splits.setting,
            rows_at_once=ceil_div(m, ceil_div(m, plan.target.vector_registers // 8)),
        )
        plan.launches.append(launch)


def _fill_with_zeros(sums: Tensor, rows: Index, columns: Value, width: int) -> None:
    for row in loop(0, rows):
        for column in loop(0, columns, width):
            sums[row, column].store(constant(0, sums.dtype, width))


def _row_groups(product: Product, size: int) -> Iterator[tuple[Value, list[Tensor]]]:
    """The rows of `a`, several at a time. The last is repeated to fill a group."""
    for top in loop(0, product.rows, size):
        yield top, [product.a[smaller(top + i, product.rows - 1)] for i in range(size)]


@kernel
def gemv_dot(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    arguments: Sequence[Any],
    *,
    setting: Setting,
    rows_at_once: int,
) -> None:
    """Each output is a dot product along a contiguous column of `b`."""
    product = Product(item, grid, rectangle, arguments, setting)
    dtype, width, block_size, _ = setting
    sums = scratch(dtype, _MAX_ROWS + rows_at_once, block_size or _DOT_COLUMNS)
    _fill_with_zeros(sums, product.rows + rows_at_once - 1, product.columns, width)
    # Each stream takes a run of neighbouring columns, which are often neighbours in memory.
    run = ceil_div(product.columns, _STREAMS)

    def flags(k: Index) -> Flags:
        return product.a_flags(0, k) + product.b_flags(k, 0)

    def add_products(
        tile: tiles.Tile, rows: Sequence[Tensor], lines: Sequence[Tensor], live: LiveRanges
    ) -> None:
        for start, stop in live:
            for k, lanes in vectors(start, stop, width):
                left = [flags(start).scale(row[k].load(lanes).to(dtype)) for row in rows]
                right = [line[0, k].load(lanes).to(dtype) for line in lines]
                if product.b.dtype.is_half:  # widening leaves too few loads in flight
                    prefetch_each(lines, (1, k), width)
                tiles.add_outer_product(tile, tiles.zeroed(left, lanes), tiles.zeroed(right, lanes))

    with when(product.out_flags(0, 0).is_live):
        for chunk in loop(0, product.depth, _CHUNK_DEPTH):
            live = LiveRanges(
                chunk, smaller(chunk + _CHUNK_DEPTH, product.depth), block_size, flags, _CHUNK_DEPTH
            )
            for step in loop(0, run):
                columns = [stream * run + step for stream in range(_STREAMS)]
                lines = [product.b.T[smaller(column, product.columns - 1) :] for column in columns]
                for top, rows in _row_groups(product, rows_at_once):
                    tile = tiles.zero_tile(rows_at_once, _STREAMS, dtype, width)
                    add_products(tile, rows, lines, live)
                    for i, cells in enumerate(tile):
                        for column, cell in zip(columns, cells, strict=True):
                            place = sums[top + i, column]
                            place.store(place.load() + cell.value.sum())

    for row in loop(0, product.rows):
        product.finish_row(row, sums[row])


@kernel
def gemv_axpy(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    arguments: Sequence[Any],
    *,
    setting: Setting,
    rows_at_once: int,
) -> None:
    """The outputs gather multiples of the contiguous rows of `b`, several rows at a time."""
    product = Product(item, grid, rectangle, arguments, setting)
    dtype, width, block_size, _ = setting
    row_length = tiles.padded(_AXPY_MAX_COLUMNS, dtype)
    sums, totals = (scratch(dtype, _MAX_ROWS + rows_at_once, row_length) for _ in range(2))
    _fill_with_zeros(totals, product.rows, product.columns, width)

    def add_rows(depths: Sequence[Value], live: LiveRanges) -> None:
        for top, rows in _row_groups(product, rows_at_once):
            weights = [[row[k].load().to(dtype) for row in rows] for k in depths]
            for start, stop in live:
                flags = product.a_flags(0, depths[0]) + product.b_flags(depths[0], start)
                for column, lanes in vectors(start, stop, width):
                    places = [sums[top + i, column] for i in range(rows_at_once)]
                    running = [place.load(Lanes(width)) for place in places]
                    for k, factors in zip(depths, weights, strict=True):
                        vector = flags.scale(product.b[k, column].load(lanes).to(dtype))
                        running = [fma(x, vector, y) for x, y in zip(factors, running, strict=True)]
                    for place, value in zip(places, running, strict=True):
                        place.store(value)

    def add_block(first: Value, depth: Value) -> None:
        def flags(column: Value) -> Flags:
            return product.b_flags(first, column) + product.out_flags(0, column)

        live, run = (
            LiveRanges(0, product.columns, block_size, flags, _AXPY_MAX_COLUMNS),
            depth // _STREAMS,
        )
        for step in loop(first, first + run):
            add_rows([step + stream * run for stream in range(_STREAMS)], live)
        for step in loop(first + _STREAMS * run, first + depth):
            add_rows([step], live)

    block_depth = block_size or _AXPY_CHUNK_DEPTH
    for chunk in loop(0, product.depth, _AXPY_CHUNK_DEPTH):
        _fill_with_zeros(sums, product.rows + rows_at_once - 1, product.columns, width)
        for first in loop(chunk, smaller(chunk + _AXPY_CHUNK_DEPTH, product.depth), block_depth):
            with when(product.a_flags(0, first).is_live):
                add_block(first, smaller(block_depth, product.depth - first))
        for row in loop(0, product.rows):
            for column in loop(0, product.columns, width):
                partial, total = (part[row, column].load(Lanes(width)) for part in (sums, totals))
                totals[row, column].store(total + partial)

    for row in loop(0, product.rows):
        product.finish_row(row, totals[row])
