"""out = epilogue(a @ b) for a few rows, where `b` is contiguous along K: see `gemv`.

An item is some columns of the result, each a dot product. For each *chunk* of K it stages the rows
of `a`, then reads a few *lines*, which are columns of `b`, side by side. The lanes of each dot
product are added last.

Bound by memory bandwidth, so that time follows the live part of `b`; if that is packed, by
arithmetic.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.products import factoring, gemv
from steelkit._backends.cpu.products.factoring import FactoredDots
from steelkit._backends.cpu.products.items import Product, Setting
from steelkit._backends.cpu.products.masks import Flags, LiveBlocks
from steelkit._backends.cpu.products.streams import (
    MAX_STEP_VECTORS,
    Span,
    Step,
    Streams,
    streams_of,
)
from steelkit._backends.cpu.simd import (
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
    vectors,
    when,
    where,
)
from steelkit._backends.cpu.simd.function import current
from steelkit._backends.cpu.transposes import sum_each
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType

_CACHED_BYTES = 16384  # of `a`, which stay in L1 beside the streams
_PACKED_CACHED_BYTES = 65536  # L2 can keep up with unpacking, and long chunks start less often
_COLUMNS = 128
_PACKED_COLUMNS = 384  # more, since `a` takes longer to prepare and `b` less long to read
_RARE_STEP_VECTORS = 2  # short steps are quick to compile


def max_columns(is_packed: bool) -> int:
    """Of an item without masks. With them, it has one block."""
    return _PACKED_COLUMNS if is_packed else _COLUMNS


def chunk_elements(setting: Setting) -> int:
    """Of all the rows of `a` together."""
    return (_PACKED_CACHED_BYTES if setting.encoding else _CACHED_BYTES) // setting.dtype.itemsize


@kernel
def gemv_dot(
    item: Value,
    grid: Sequence[Value],
    rectangle: Sequence[Value],
    arguments: Sequence[Any],
    chunk_depth: Value,
    *,
    setting: Setting,
    rows_at_once: int,
    streams: int,
) -> None:
    product = Product(item, grid, rectangle, arguments, setting)
    with product.unless_empty():
        dots = _Dots(product, chunk_depth, rows_at_once, streams)
        with when(product.out_flags(0, 0).is_live):
            for start in loop(0, product.depth, chunk_depth):
                dots.add_chunk((start, smaller(start + chunk_depth, product.depth)))
        dots.finish()


class _Dots:
    """An item's dot products so far, each still a vector."""

    def __init__(
        self, product: Product, chunk_depth: Value, rows_at_once: int, streams: int
    ) -> None:
        self._product, self._setting, self._rows_at_once = product, product.setting, rows_at_once
        dtype, width, block_size, _, encoding, _ = product.setting
        self._b = streams_of(product.b.T, dtype, width)
        self._max_depth = chunk_elements(product.setting)
        self._max_columns = (block_size or max_columns(encoding is not None)) + width
        max_rows = round_up(gemv.MAX_ROWS, rows_at_once)
        self._staged_a = scratch(dtype, max_rows, padded(self._max_depth, dtype))
        self._dots = scratch(dtype, max_rows, padded(self._max_columns * width, dtype))
        rows, columns = round_up(product.rows, rows_at_once), round_up(product.columns + 1, width)
        gemv.fill_with_zeros(self._dots, rows, columns * width, width)
        # Each stream takes a run of neighbouring columns, which are often neighbours in memory.
        self._run = run = ceil_div(product.columns, streams)
        self._firsts = [smaller(stream * run, product.columns - run) for stream in range(streams)]
        self._origins = [self._b.from_row(first) for first in self._firsts]
        # What a stream reads next is further along its column, unless chunks or masks cut that up.
        self._next_line = 1 if block_size else (product.depth > chunk_depth).to(DType.int64)

    def add_chunk(self, span: tuple[Value, Value]) -> None:
        dtype, width, block_size, _, encoding, _ = self._setting
        joins = self._product.only_selects
        live = LiveBlocks(span, self._max_depth, block_size, self._flags, joins)
        if encoding and factoring.pays(current().target, encoding.bits, dtype, self._rows_at_once):
            factored = FactoredDots(encoding, dtype, width, span, self._max_depth)
            self._add_factored_chunk(span, live, factored)
            return
        self._stage_a(span[0], live)
        for tile, top, lines in self._tiles(span):
            for step in self._steps(lines, live, MAX_STEP_VECTORS):
                self._add_step(tile, self._staged_a[top:, -span[0] :], lines, step)

    def finish(self) -> None:
        product, (dtype, width, *_) = self._product, self._setting
        sums, whole = scratch(dtype, self._max_columns), Lanes(width)
        for row in loop(0, product.rows):
            for left in loop(0, product.columns, width):
                square = [self._dots[row, (left + j) * width].load(whole) for j in range(width)]
                sums[left].store(sum_each(square))
            product.finish_row(row, sums)

    def _add_factored_chunk(self, span: Span, live: LiveBlocks, factored: FactoredDots) -> None:
        product, (dtype, width, *_) = self._product, self._setting
        is_safe = factoring.is_safe(product.a, product.rows, span, dtype, width)
        with when(is_safe):
            for row, source in gemv.rows_of_a(product, self._rows_at_once):
                factored.stage(row, source)
        is_staged = Variable(constant(False, DType.bool))
        for tile, top, lines in self._tiles(span):
            with when(is_safe):
                for step in self._steps(lines, live, MAX_STEP_VECTORS):
                    factored.add_step(tile, lines, step)
            with when(~is_safe | factoring.has_overflowed(tile)):
                with when(~is_staged.value):
                    self._stage_a(span[0], live)
                    is_staged.value = constant(True, DType.bool)
                for cell in itertools.chain(*tile):
                    cell.value = constant(0, dtype, width)
                for step in self._steps(lines, live, _RARE_STEP_VECTORS):
                    self._add_step(tile, self._staged_a[top:, -span[0] :], lines, step)

    def _flags(self, k: Index) -> Flags:
        return self._product.a_flags(0, k) + self._product.b_flags(k, 0)

    def _stage_a(self, origin: Index, live: LiveBlocks) -> None:
        """Scaled by both masks, and in the order of lanes that `b` is read in."""
        dtype, width, *_ = self._setting
        for row, source in gemv.rows_of_a(self._product, self._rows_at_once):
            for start, stop in live:
                for k, lanes in vectors(start, stop, 2 * width):
                    values = self._flags(start).scale(source[k].load(lanes).to(dtype))
                    halves = self._b.pairs.split(*tiles.zeroed([values], lanes))
                    for half, vector in enumerate(halves):
                        self._staged_a[row, k - origin + half * width].store(vector)

    def _tiles(self, span: Span) -> Iterator[tuple[tiles.Tile, Value, Sequence[Streams]]]:
        """Each tile, with its first row and its lines. Once filled, it is added to the dots."""
        product, (dtype, width, *_) = self._product, self._setting
        for offset in loop(0, self._run):
            lines = [origin.from_row(offset) for origin in self._origins]
            opened = self._b.opened(lines, 1, span, (1, self._max_depth))
            # The last runs overlap those before. A column's second sum goes to a spare one.
            columns = [
                where(first + offset < stream * self._run, product.columns, first + offset)
                for stream, first in enumerate(self._firsts)
            ]
            for top in loop(0, product.rows, self._rows_at_once):
                tile = tiles.zero_tile(self._rows_at_once, len(lines), dtype, width)
                yield tile, top, opened
                for i, cells in enumerate(tile):
                    for column, cell in zip(columns, cells, strict=True):
                        place = self._dots[top + i, column * width]
                        place.store(place.load(Lanes(width)) + cell.value)

    def _steps(
        self, lines: Sequence[Streams], live: LiveBlocks, max_vectors: int
    ) -> Iterator[Step]:
        ahead = [line.ahead(self._next_line, 1 - self._next_line) for line in lines]
        for start, stop in live:
            for step in self._b.steps(start, stop, max_vectors):
                for line in ahead:
                    line.prefetch(0, step)
                yield step

    def _add_step(self, tile: tiles.Tile, a: Tensor, lines: Sequence[Streams], step: Step) -> None:
        width, by_line = self._setting.width, (line.load(0, step) for line in lines)
        for number, right in enumerate(zip(*by_line, strict=True)):
            k = step.position + number * width
            left = (a[i, k].load(Lanes(width)) for i in range(len(tile)))
            tiles.add_outer_product(tile, left, right)
            if self._setting.encoding:
                tiles.fence(tile)
