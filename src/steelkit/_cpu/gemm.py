"""GEMM on the CPU: out = epilogue(a @ b), with or without block masks.

An item is a rectangle of the result. For each *chunk* of K it packs its part of `b` into *panels*
that stay in L2, widening halves and undoing any layout on the way. Then it packs `a`, a *band* of
rows at a time, and multiplies each *strip* of the band, which stays in L1, by every panel, in a
tile of registers. The sums wait in scratch memory, so a half result is rounded only once.

Dead blocks are neither packed nor multiplied. K is always summed in the same order, so the bits
do not depend on the rectangles. Bound by the FMA units; packing costs about 1 / rows + 1 / columns.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._cpu import tiles
from steelkit._cpu.plan import Plan
from steelkit._cpu.products import Product, Setting, arrays_of
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    Variable,
    constant,
    kernel,
    loop,
    scratch,
    smaller,
    unravel,
    when,
    where,
)
from steelkit._cpu.simd.target import Target
from steelkit._dtypes import DType
from steelkit._integers import ceil_div, round_up
from steelkit._problems import ProductProblem

_TILE_VECTORS = 2
_FMAS_FOR_EACH_READ = 8  # of a task's work, which is counted in elements read
_MIN_SIDE = 64  # of a rectangle that is cut to feed more cores


class Tiling(NamedTuple):
    strip_rows: int  # of the register tile
    panel_columns: int
    chunk_depth: int
    band_rows: int
    max_rows: int  # of an item
    max_columns: int

    @staticmethod
    def choose(target: Target, setting: Setting) -> "Tiling":
        # Three quarters of the registers accumulate; the rest hold a row of b and elements of a.
        strip_rows = target.vector_registers * 3 // 4 // _TILE_VECTORS
        chunk_bytes = 2048 if setting.block_size else 1024
        return Tiling(
            strip_rows=strip_rows,
            panel_columns=_TILE_VECTORS * setting.width,
            chunk_depth=chunk_bytes // setting.dtype.itemsize,
            band_rows=setting.block_size or 48,
            max_rows=1152,
            max_columns=256,
        )

    @property
    def edge_rows(self) -> int:
        """The height of a second, smaller tile, which finishes a band with little waste."""
        return self.strip_rows // 3


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if problem.out.strides[-2] == 1:
        problem = problem.transpose()
    m, n, k = problem.sizes
    setting = Setting.of(problem, plan.target.lanes(problem.accumulator))
    tiling = Tiling.choose(plan.target, setting)
    rows, columns = _rectangle(problem, tiling, setting.block_size, plan.target.cores)
    grid = (*problem.batch_shape, ceil_div(m, rows), ceil_div(n, columns))
    items = math.prod(grid)
    grain = plan.grain(items, ceil_div(min(rows, m) * min(columns, n) * k, _FMAS_FOR_EACH_READ))
    sizes = (m, n, k), (rows, columns)
    plan.launches.append(
        gemm(items, grain, grid, *sizes, arrays_of(problem), setting=setting, tiling=tiling)
    )


def _rectangle(
    problem: ProductProblem, tiling: Tiling, block_size: int, cores: int
) -> tuple[int, int]:
    """The item size that should finish soonest: large to pack little, small to share evenly."""
    m, n, _ = problem.sizes
    batch = math.prod(problem.batch_shape)

    def sides(size: int, unit: int, limit: int) -> set[int]:
        fewest = ceil_div(size, limit)
        counts = range(fewest, max(fewest, min(size // _MIN_SIDE, fewest + 2 * cores)) + 1)
        return {round_up(ceil_div(size, count), unit) for count in counts}

    def time(rectangle: tuple[int, int]) -> int:
        rows, columns = rectangle
        rounds = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), cores)
        return rounds * (rows * columns + _FMAS_FOR_EACH_READ * (rows + columns))

    heights = sides(m, block_size or tiling.strip_rows, tiling.max_rows)
    widths = sides(n, block_size or tiling.panel_columns, tiling.max_columns)
    return min(
        ((rows, columns) for rows in sorted(heights) for columns in sorted(widths)), key=time
    )


@kernel
def gemm(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    rectangle: Sequence[Value],
    arrays: Sequence[Any],
    *,
    setting: Setting,
    tiling: Tiling,
) -> None:
    *batch, down, across = unravel(item, grid)
    (m, n, k), (top, left) = sizes, (down * rectangle[0], across * rectangle[1])
    rows, columns = smaller(rectangle[0], m - top), smaller(rectangle[1], n - left)
    product = Product(arrays, setting, batch, top, left)
    sums = scratch(
        setting.dtype,
        tiling.max_rows + tiling.strip_rows,
        tiles.padded(tiling.max_columns, setting.dtype),
    )

    for start in loop(0, k, tiling.chunk_depth):
        chunk = _Chunk(product, setting, tiling, start, smaller(tiling.chunk_depth, k - start))
        chunk.pack_b(columns)
        for band in loop(0, rows, tiling.band_rows):
            height = smaller(tiling.band_rows, rows - band)
            # With one chunk no sums have to wait, so all bands use the same, cached, rows.
            band_sums = sums[where(k > tiling.chunk_depth, band, 0) :]
            chunk.pack_a(band, height)
            chunk.multiply_band(band, height, columns, band_sums)
            with when(start + tiling.chunk_depth >= k):
                for row in loop(0, height):
                    product.finish_row(band + row, band_sums[row], columns)


class _Chunk:
    """The work on one range of K."""

    def __init__(
        self, product: Product, setting: Setting, tiling: Tiling, start: Value, depth: Value
    ) -> None:
        self._product, self._setting, self._tiling = product, setting, tiling
        self._start, self._depth = start, depth
        dtype, panel_columns = setting.dtype, tiling.panel_columns
        self._band = scratch(
            dtype, tiling.band_rows + tiling.strip_rows, tiles.padded(tiling.chunk_depth, dtype)
        )
        # One spare row keeps the panels' starts in different cache sets.
        self._panels = scratch(
            dtype, tiling.max_columns // panel_columns, tiling.chunk_depth + 1, panel_columns
        )

    def pack_b(self, columns: Value) -> None:
        product, (dtype, width, *_) = self._product, self._setting
        panel_columns = self._tiling.panel_columns
        for k, depth in self._blocks(self._depth):
            for left, count in self._blocks(columns):
                flags = product.b_flags(self._start + k, left)

                def place(row: Index, column: Index) -> Any:
                    column = left + column
                    return self._panels[column // panel_columns, k + row, column % panel_columns]

                with flags.when_live():
                    source = product.b[self._start + k :, left:]
                    tiles.pack(
                        place, source, depth, count, width, lambda x: flags.scale(x.to(dtype))
                    )

    def pack_a(self, top: Value, height: Value) -> None:
        product, (dtype, width, *_) = self._product, self._setting
        for k, depth in self._blocks(self._depth):
            flags = product.a_flags(top, self._start + k)
            with flags.when_live():
                source, target = product.a[top:, self._start + k :], self._band[:, k:]
                tiles.pack(
                    lambda *at: target[at],
                    source,
                    height,
                    depth,
                    width,
                    lambda x: flags.scale(x.to(dtype)),
                )

    def multiply_band(self, top: Value, height: Value, columns: Value, sums: Tensor) -> None:
        tiling = self._tiling
        whole = round_up(height, tiling.edge_rows) // tiling.strip_rows * tiling.strip_rows
        for first, stop, rows in ((0, whole, tiling.strip_rows), (whole, height, tiling.edge_rows)):
            for row in loop(first, stop, rows):
                for column in loop(0, columns, tiling.panel_columns):
                    self._multiply_tile(top, row, rows, column, sums[row:, column:])

    def _multiply_tile(
        self, top: Value, row: Value, rows: int, column: Value, sums: Tensor
    ) -> None:
        product, (dtype, width, *_) = self._product, self._setting
        tile = tiles.zero_tile(rows, _TILE_VECTORS, dtype, width)
        cells = tiles.cells(tile, sums, width)
        panel = self._panels[column // self._tiling.panel_columns]
        has_sums = Variable(self._start == 0)
        for k, depth in self._blocks(self._depth):
            flags = product.a_flags(top, self._start + k) + product.b_flags(self._start + k, column)
            with (flags + product.out_flags(top, column)).when_live():
                for place, _ in cells:
                    place.prefetch()
                tiles.multiply(tile, self._band[row:], panel, k, k + depth, width)
                has_sums.value = constant(True, DType.bool)
        with when(has_sums.value):
            with when(self._start > 0):
                for place, cell in cells:
                    cell.value += place.load(Lanes(width))
            for place, cell in cells:
                place.store(cell.value)

    def _blocks(self, extent: Value) -> Iterator[tuple[Index, Value]]:
        """The start and size of each mask block in a range; without masks, of the whole range."""
        size = self._setting.block_size
        if size:
            for start in loop(0, extent, size):
                yield start, smaller(size, extent - start)
        else:
            yield 0, extent
