"""GEMM on the CPU: out = epilogue(a @ b), with or without block masks.

An item is a rectangle of the result. For each *chunk* of K it stages its part of `b` into panels
that stay in L2, widening halves, unpacking codes and undoing any layout on the way. Then each
*strip* of the rows of `a` meets all the panels, in a tile of registers, while the next strips are
fetched. The sums wait in scratch memory, so a half result is rounded only once.

Dead blocks are neither staged nor multiplied. K is always summed in the same order, so the bits
do not depend on the rectangles. Bound by the FMA units; staging `b` costs about 24 / rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.panels import Panels, padded, runs_down_columns, stage
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.items import Product, Setting
from steelkit._backends.cpu.products.lookahead import Lookahead
from steelkit._backends.cpu.products.masks import Flags, LiveBlocks
from steelkit._backends.cpu.products.unpacking import unpack
from steelkit._backends.cpu.products.weights import Weights
from steelkit._backends.cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    checkpoint,
    constant,
    kernel,
    larger,
    loop,
    scratch,
    smaller,
    when,
    where,
)
from steelkit._backends.cpu.simd.memory import Pointer, is_known
from steelkit._backends.cpu.simd.target import CACHE_LINE_BYTES
from steelkit._backends.cpu.simd.values import as_index
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

_UNROLL = 4
_PANEL_ROWS_AHEAD = 4  # as many steps as L2 takes to answer
_TRANSPOSED_BAND_ROWS = 64  # a few cache lines from each column of `a`
_CACHED_ELEMENTS = 1 << 16  # an `a` as small as this is not worth fetching ahead


@kernel
def gemm(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    chunk_depth: Value,
    arguments: Sequence[Any],
    *,
    setting: Setting,
    tiling: Tiling,
) -> None:
    product = Product(item, grid, rectangle, arguments, setting)
    with product.unless_empty():
        _multiply(product, chunk_depth, tiling)


def _multiply(product: Product, chunk_depth: Value, tiling: Tiling) -> None:
    setting = product.setting
    row_length = padded(tiling.max_columns + setting.width, setting.dtype)
    sums = scratch(setting.dtype, tiling.max_rows, row_length)
    # A *band* is the strips that are staged, and fetched ahead, together.
    band_rows = tiling.strip_rows
    if runs_down_columns(product.a):
        band_rows = min(_TRANSPOSED_BAND_ROWS, setting.block_size or _TRANSPOSED_BAND_ROWS)

    # An empty range of K still has a chunk, which stores its zeros.
    for start in loop(0, larger(product.depth, 1), chunk_depth):
        with when(start > 0):
            checkpoint()
        chunk = _Chunk(product, tiling, start, chunk_depth, band_rows)
        for top in loop(0, product.rows, band_rows):
            height = smaller(band_rows, product.rows - top)
            live = chunk.live_blocks(top)
            strip_at = chunk.strips_of_a(top, height, live)
            for row in loop(0, height, tiling.strip_rows):
                chunk.look_ahead(top, row, sums)
                # With one chunk no sums have to wait, so all strips use the same, cached, rows.
                strip_sums = sums[where(chunk.is_only, 0, top + row) :]
                target, is_stored = chunk.target_of_strip(top + row, strip_sums)
                chunk.multiply_strip(top, strip_at(row), live, strip_sums, target)
                with when(chunk.is_last & ~is_stored):
                    for line in loop(0, smaller(tiling.strip_rows, height - row)):
                        product.finish_row(top + row + line, strip_sums[line])


class _Chunk:
    """The work on one range of K, which begins with staging `b`."""

    def __init__(
        self, product: Product, tiling: Tiling, start: Value, depth: Value, band_rows: int
    ) -> None:
        self._product, self._setting, self._tiling = product, product.setting, tiling
        self._start, self._depth = start, smaller(depth, product.depth - start)
        self._band_rows = band_rows
        self.is_last = start + depth >= product.depth
        self.is_only = product.depth <= depth
        self._lookahead = Lookahead(tiling.max_depth // _UNROLL)
        self._panels = self._stage_b()

    def live_blocks(self, top: Value) -> LiveBlocks:
        """The blocks of K that the mask of `a` keeps for a band."""
        product = self._product

        def flags(k: Value) -> Flags:
            return product.a_flags(top, self._start + k)

        size = self._setting.block_size if product.a_is_masked or product.b_is_masked else 0
        joins = not (product.a_is_scaled or product.b_is_masked)
        return LiveBlocks((0, self._depth), self._tiling.max_depth, size, flags, joins)

    def strips_of_a(
        self, top: Value, height: Value, live: LiveBlocks
    ) -> Callable[[Value], list[Tensor]]:
        """From the first row of a strip in the band, to its rows. Only some `a` need staging."""
        product, (dtype, width, *_) = self._product, self._setting
        rows, depth = self._tiling.strip_rows, self._tiling.max_depth
        a = product.a[top:, self._start :]
        if a.dtype is dtype and is_known(a.strides[1], 1) and not product.a_is_scaled:
            return lambda row: [a[smaller(row + i, height - 1)].settled() for i in range(rows)]

        if runs_down_columns(a):
            panels = Panels.allocate(dtype, depth, self._band_rows, rows)
            for k, stop in live:
                scale = product.a_flags(top, self._start + k).scale
                stage(panels.starting_at(k, 0), a.T[k:], stop - k, height, rows, scale)
            return lambda row: tiles.first_rows(panels.panel(row).T, rows)

        band = scratch(dtype, self._band_rows, padded(depth, dtype))
        for k, stop in live:
            scale = product.a_flags(top, self._start + k).scale
            stage(band[:, k:], a[:, k:], height, stop - k, width, scale)
        return lambda row: tiles.first_rows(band[row:], rows)

    def look_ahead(self, top: Value, row: Value, sums: Tensor) -> None:
        """List the next strip's sums and results, and this strip's share of the next band."""
        product, lookahead, rows = self._product, self._lookahead, self._tiling.strip_rows
        next_band, next_strip = top + self._band_rows, top + row + rows
        lookahead.clear()
        with when(product.rows * product.depth > _CACHED_ELEMENTS):
            with when(next_band < product.rows):
                height = smaller(self._band_rows, product.rows - next_band)
                for start, stop in self.live_blocks(next_band):
                    share = ceil_div(stop - start, self._band_rows // rows)
                    k = self._start + start + row // rows * share
                    lookahead.add(product.a[next_band:, k:], height, share)
            height = smaller(rows, product.rows - next_strip)
            with when(~self.is_only):
                lookahead.add(sums[next_strip:], height, product.columns)
            with when(self.is_last):
                lookahead.add(product.out[next_strip:], height, product.columns)
        lookahead.close(self._depth // _UNROLL)

    def target_of_strip(self, top: Value, sums: Tensor) -> tuple[Tensor, Value]:
        """Where a strip's sums go, and whether that is the result: it can be, for whole tiles."""
        product, tiling, width = self._product, self._tiling, self._setting.width
        if not (product.stores_plain_sums and is_known(product.out.strides[1], 1)):
            return sums, constant(False, DType.bool)
        unit = width if tiling.tile_vectors > tiling.edge_vectors else width * tiling.edge_vectors
        fits = (product.columns % unit == 0) & (product.columns >= width * tiling.edge_vectors)
        is_stored = self.is_last & fits & (top + tiling.strip_rows <= product.rows)
        out = product.out[top:]
        address = where(is_stored, out.pointer.address(), sums.pointer.address())
        stride = where(is_stored, as_index(out.strides[0]), sums.strides[0])
        return Tensor(Pointer.from_address(address), sums.dtype, (stride, 1)), is_stored

    def multiply_strip(
        self, top: Value, strip: Sequence[Tensor], live: LiveBlocks, sums: Tensor, target: Tensor
    ) -> None:
        product = self._product
        for left, count in self._blocks(product.columns, product.masks_columns):
            for column, vectors in self._tiles_across(left, count):
                tile = self._multiply_tile(top, strip, live, column, vectors)
                self._add_to_sums(tile, sums[:, column:], target[:, column:])

    def _tiles_across(self, left: Index, count: Value) -> Iterator[tuple[Value, int]]:
        """The first column and the vectors of each tile: wide ones, then at most two narrow."""
        wide, narrow = self._tiling.tile_vectors, self._tiling.edge_vectors
        width, middle = self._setting.width, left
        if wide > narrow:
            vectors = ceil_div(count, width)
            middle += larger(vectors - (wide - vectors % wide) % wide * narrow, 0) * width
            for column in loop(left, middle, wide * width):
                yield column, wide
        for column in loop(middle, left + count, narrow * width):
            yield column, narrow

    def _stage_b(self) -> Panels:
        product, tiling, (dtype, width, *_) = self._product, self._tiling, self._setting
        panels = Panels.allocate(dtype, tiling.max_depth, tiling.max_columns + width, width)
        if isinstance(product.b, Weights):
            size, room = (self._depth, product.columns), (tiling.max_depth, tiling.max_columns)
            unpack(panels, product.b[self._start :, :], size, room, width)
            return panels
        for k, depth in self._blocks(self._depth, product.b_is_masked):
            for left, count in self._blocks(product.columns, product.b_is_masked):
                flags = product.b_flags(self._start + k, left)
                with when(flags.is_live):
                    source = product.b[self._start + k :, left:]
                    target = panels.starting_at(k, left)
                    stage(target, source, depth, count, width, flags.scale)
        return panels

    def _multiply_tile(
        self, top: Value, strip: Sequence[Tensor], live: LiveBlocks, column: Value, vectors: int
    ) -> tiles.Tile:
        product, (dtype, width, *_) = self._product, self._setting
        tile = tiles.zero_tile(len(strip), vectors, dtype, width)
        panels = self._panels.starting_at(0, column)
        self._lookahead.begin_steps()
        for start, stop in live:
            flags = product.b_flags(self._start + start, column) + product.out_flags(top, column)
            with when(flags.is_live):
                whole = stop - ((stop - start) & (_UNROLL - 1))
                for k in loop(start, whole, _UNROLL):
                    self._lookahead.step()
                    _add_unrolled(tile, [row[k:] for row in strip], panels.starting_at(k, 0))
                for k in loop(whole, stop):
                    tiles.add_step(tile, strip, panels, k)
        return tile

    def _add_to_sums(self, tile: tiles.Tile, sums: Tensor, target: Tensor) -> None:
        with when(self._start > 0):
            for place, cell in tiles.cells(tile, sums):
                cell.value += place.load(Lanes(cell.width))
        for place, cell in tiles.cells(tile, target):
            place.store(cell.value)

    def _blocks(self, extent: Value, is_masked: bool) -> Iterator[tuple[Index, Value]]:
        """The start and size of each mask block in a range; without a mask, of the whole range."""
        size = self._setting.block_size
        if is_masked:
            for start in loop(0, extent, size):
                yield start, smaller(size, extent - start)
        else:
            yield 0, extent


def _add_unrolled(tile: tiles.Tile, strip: Sequence[Tensor], panels: Panels) -> None:
    for k in range(_UNROLL):
        tiles.add_step(tile, strip, panels, k)
        if k * tile[0][0].width * panels.dtype.itemsize % CACHE_LINE_BYTES == 0:
            panels.prefetch(k + _PANEL_ROWS_AHEAD, len(tile[0]))
        tiles.fence(tile)
