"""GEMM on the CPU: out = epilogue(a @ b), with or without block masks.

An item is a rectangle of the result. For each *chunk* of K it packs its part of `b` into *panels*
that stay in L2, widening halves and undoing any layout on the way. Then it packs `a`, a *band* of
rows at a time, and multiplies each *strip* of the band, which stays in L1, by every panel, in a
tile of registers. The sums wait in scratch memory, so a half result is rounded only once.

Dead blocks are neither packed nor multiplied. K is always summed in the same order, so the bits
do not depend on the rectangles. Bound by the FMA units; packing costs about 1 / rows + 1 / columns.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._cpu import tiles
from steelkit._cpu.plan import FMAS_FOR_EACH_READ, Plan
from steelkit._cpu.products import Product, Setting, Splits, splitting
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
    when,
    where,
)
from steelkit._cpu.simd.target import Target
from steelkit._dtypes import DType
from steelkit._integers import ceil_div, round_up
from steelkit._problems import ProductProblem

_TILE_VECTORS = 2
_MIN_SPLIT_DEPTH = 1024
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
        # Panels take half of L2: 1 MB or more beside AVX-512, and 512 kB elsewhere. Masks leave
        # less work to pay for packing `a`, so there it is spread over more columns.
        dense_columns = 512 if target.vector_bytes == 64 else 256
        return Tiling(
            strip_rows=strip_rows,
            panel_columns=_TILE_VECTORS * setting.width,
            chunk_depth=1024 // setting.dtype.itemsize,  # a strip then takes a third of L1
            band_rows=setting.block_size or 48,
            max_rows=9 * 128,  # a whole number of strips, and of blocks
            max_columns=1024 if setting.block_size else dense_columns,
        )

    @property
    def edge_rows(self) -> int:
        """The height of a second, smaller tile, which finishes a band with little waste."""
        return self.strip_rows // 3


def add_to(plan: Plan, problem: ProductProblem) -> None:
    if _is_better_transposed(problem, plan.target):
        problem = problem.transpose()
    m, n, _ = problem.sizes
    squares = ceil_div(m, _MIN_SIDE) * ceil_div(n, _MIN_SIDE)
    with splitting(plan, problem, squares, _MIN_SPLIT_DEPTH) as splits:
        tiling = Tiling.choose(plan.target, splits.setting)
        rows, columns = _rectangle(m, n, splits, tiling, plan.target.cores)
        grid = (*splits.batch_shape, ceil_div(m, rows), ceil_div(n, columns))
        items, work = math.prod(grid), min(rows, m) * min(columns, n) * splits.depth
        grain = plan.grain(items, ceil_div(work, FMAS_FOR_EACH_READ))
        arguments = grid, (rows, columns), splits.arguments
        plan.launches.append(gemm(items, grain, *arguments, setting=splits.setting, tiling=tiling))


def _is_better_transposed(problem: ProductProblem, target: Target) -> bool:
    """Vectors should run along the result's rows in memory, unless that leaves half a tile idle."""
    m, n, _ = problem.sizes
    if min(m, n) < target.lanes(problem.accumulator):
        return n < m
    return problem.out.strides[-2] == 1


def _rectangle(m: int, n: int, splits: Splits, tiling: Tiling, cores: int) -> tuple[int, int]:
    """The item size that should finish soonest: large to pack little, small to share evenly."""
    batch, block_size = math.prod(splits.batch_shape), splits.setting.block_size

    def sides(size: int, unit: int, limit: int) -> list[int]:
        fewest = ceil_div(size, limit)
        counts = range(fewest, max(fewest, min(size // _MIN_SIDE, fewest + 2 * cores)) + 1)
        return sorted({round_up(ceil_div(size, count), unit) for count in counts})

    def time(rectangle: tuple[int, int]) -> int:
        rows, columns = rectangle
        rounds = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), cores)
        return rounds * (rows * columns + FMAS_FOR_EACH_READ * (rows + columns))

    heights = sides(m, block_size or tiling.strip_rows, tiling.max_rows)
    widths = sides(n, block_size or tiling.panel_columns, tiling.max_columns)
    return min(itertools.product(heights, widths), key=time)


@kernel
def gemm(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    arguments: Sequence[Any],
    *,
    setting: Setting,
    tiling: Tiling,
) -> None:
    product = Product(item, grid, rectangle, arguments, setting)
    row_length = tiles.padded(tiling.max_columns, setting.dtype)
    sums = scratch(setting.dtype, tiling.max_rows + tiling.strip_rows, row_length)

    for start in loop(0, product.depth, tiling.chunk_depth):
        chunk = _Chunk(product, setting, tiling, start)
        chunk.pack_b()
        for top in loop(0, product.rows, tiling.band_rows):
            height = smaller(tiling.band_rows, product.rows - top)
            # With one chunk no sums have to wait, so all bands use the same, cached, rows.
            band_sums = sums[where(product.depth > tiling.chunk_depth, top, 0) :]
            chunk.pack_a(top, height)
            chunk.multiply_band(top, height, band_sums)
            with when(start + tiling.chunk_depth >= product.depth):
                for row in loop(0, height):
                    product.finish_row(top + row, band_sums[row])


class _Panels:
    """Panels (number, k, column), seen as one matrix from row `top` and column `left` on."""

    def __init__(self, panels: Tensor, panel_columns: int, top: Index, left: Index) -> None:
        self.dtype = panels.dtype
        self._panels, self._panel_columns, self._left = panels[:, top:], panel_columns, left

    def __getitem__(self, position: tuple[Index, Index]) -> Any:
        row, column = position[0], self._left + position[1]
        return self._panels[column // self._panel_columns, row, column % self._panel_columns]


class _Chunk:
    """The work on one range of K."""

    def __init__(self, product: Product, setting: Setting, tiling: Tiling, start: Value) -> None:
        self._product, self._setting, self._tiling = product, setting, tiling
        self._start, self._depth = start, smaller(tiling.chunk_depth, product.depth - start)
        dtype, depth, columns = setting.dtype, tiling.chunk_depth, tiling.panel_columns
        self._band = scratch(
            dtype, tiling.band_rows + tiling.strip_rows, tiles.padded(depth, dtype)
        )
        # One spare row keeps the panels' starts in different cache sets.
        self._panels = scratch(dtype, tiling.max_columns // columns, depth + 1, columns)

    def pack_b(self) -> None:
        product = self._product
        for k, depth in self._blocks(self._depth, product.b_is_masked):
            for left, count in self._blocks(product.columns, product.b_is_masked):
                flags = product.b_flags(self._start + k, left)
                with when(flags.is_live):
                    source = product.b[self._start + k :, left:]
                    target = _Panels(self._panels, self._tiling.panel_columns, k, left)
                    tiles.pack(target, source, depth, count, self._setting.width, flags.scale)

    def pack_a(self, top: Value, height: Value) -> None:
        product = self._product
        for k, depth in self._blocks(self._depth, product.a_is_masked):
            flags = product.a_flags(top, self._start + k)
            with when(flags.is_live):
                source, target = product.a[top:, self._start + k :], self._band[:, k:]
                tiles.pack(target, source, height, depth, self._setting.width, flags.scale)

    def multiply_band(self, top: Value, height: Value, sums: Tensor) -> None:
        tiling = self._tiling
        whole = round_up(height, tiling.edge_rows) // tiling.strip_rows * tiling.strip_rows
        for first, stop, rows in ((0, whole, tiling.strip_rows), (whole, height, tiling.edge_rows)):
            for row in loop(first, stop, rows):
                for column in loop(0, self._product.columns, tiling.panel_columns):
                    self._multiply_tile(top, row, rows, column, sums[row:, column:])

    def _multiply_tile(
        self, top: Value, row: Value, rows: int, column: Value, sums: Tensor
    ) -> None:
        product, (dtype, width, *_) = self._product, self._setting
        tile = tiles.zero_tile(rows, _TILE_VECTORS, dtype, width)
        cells = tiles.cells(tile, sums, width)
        panel = self._panels[column // self._tiling.panel_columns]
        has_sums = Variable(self._start == 0)
        for k, depth in self._blocks(self._depth, product.a_is_masked or product.b_is_masked):
            flags = product.a_flags(top, self._start + k) + product.b_flags(self._start + k, column)
            with when((flags + product.out_flags(top, column)).is_live):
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

    def _blocks(self, extent: Value, is_masked: bool) -> Iterator[tuple[Index, Value]]:
        """The start and size of each mask block in a range; without a mask, of the whole range."""
        size = self._setting.block_size
        if is_masked:
            for start in loop(0, extent, size):
                yield start, smaller(size, extent - start)
        else:
            yield 0, extent
