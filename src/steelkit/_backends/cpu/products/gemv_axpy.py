"""out = epilogue(a @ b) for a few rows, where `b` is contiguous along N: see `gemv`.

An item is some columns of the result, which gather multiples of the rows of `b`, several rows at a
time. Each *chunk* of K is summed apart and then added to the totals, which keeps the sums short.

Bound by memory bandwidth, so that time follows the live part of `b`; if that is packed, by
arithmetic.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.products import gemv
from steelkit._backends.cpu.products.items import Product, Setting
from steelkit._backends.cpu.products.masks import Flags, LiveBlocks
from steelkit._backends.cpu.products.streams import Streams, streams_of
from steelkit._backends.cpu.simd import (
    Lanes,
    Tensor,
    Value,
    kernel,
    loop,
    scratch,
    smaller,
    vectors,
    when,
)
from steelkit._backends.cpu.simd.function import current
from steelkit._integers import round_up

MAX_COLUMNS = 4096  # of an item
_STREAMS = 8
_CHUNK_DEPTH = 1024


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
    product = Product(item, grid, rectangle, arguments, setting)
    with product.unless_empty():
        sums = _Sums(product, rows_at_once)
        for start in loop(0, product.depth, _CHUNK_DEPTH):
            sums.add_chunk(start)
        sums.finish()


class _Sums:
    """An item's totals, and a chunk's sums, which are in the order of lanes that `b` is read in."""

    def __init__(self, product: Product, rows_at_once: int) -> None:
        self._product, self._setting, self._rows_at_once = product, product.setting, rows_at_once
        dtype, width, *_ = product.setting
        self._b = streams_of(product.b, dtype, width)
        max_rows, row_length = round_up(gemv.MAX_ROWS, rows_at_once), padded(MAX_COLUMNS, dtype)
        self._sums, self._totals = (scratch(dtype, max_rows, row_length) for _ in range(2))
        self._staged_a = scratch(dtype, max_rows, padded(_CHUNK_DEPTH, dtype))
        self._columns = round_up(product.columns, 2 * width)
        gemv.fill_with_zeros(self._totals, product.rows, self._columns, width)

    def add_chunk(self, start: Value) -> None:
        product, sums, width = self._product, self._sums, self._setting.width
        block_depth = self._setting.block_size or _CHUNK_DEPTH
        gemv.fill_with_zeros(sums, round_up(product.rows, self._rows_at_once), self._columns, width)
        for first in loop(start, smaller(start + _CHUNK_DEPTH, product.depth), block_depth):
            with when(product.a_flags(0, first).is_live):
                self._add_block(first, smaller(first + block_depth, product.depth))
        for row in loop(0, product.rows):
            for column in loop(0, self._columns, 2 * width):
                halves = [sums[row, column + at].load(Lanes(width)) for at in (0, width)]
                total = self._totals[row, column]
                total.store(total.load(Lanes(2 * width)) + self._b.pairs.join(*halves))

    def finish(self) -> None:
        for row in loop(0, self._product.rows):
            self._product.finish_row(row, self._totals[row])

    def _add_block(self, first: Value, stop: Value) -> None:
        product, b, (_, width, block_size, *_) = self._product, self._b, self._setting

        def flags(column: Value) -> Flags:
            return product.b_flags(first, column) + product.out_flags(0, column)

        span = 0, product.columns
        live = LiveBlocks(span, MAX_COLUMNS, block_size, flags, product.only_selects)
        for row, source in gemv.rows_of_a(product, self._rows_at_once):
            for k, lanes in vectors(first, stop, width):
                self._staged_a[row, k - first].store(source[k].load(lanes))
        for k in loop(first, stop, _STREAMS):
            count = smaller(_STREAMS, stop - k)
            [lines] = b.opened([b.from_row(k)], count, span, (_STREAMS, MAX_COLUMNS))
            for top in loop(0, product.rows, self._rows_at_once):
                a = self._staged_a[top:, k - first :]
                self._add_lines(a, lines, k, count, live, self._sums[top:])

    def _add_lines(
        self, a: Tensor, lines: Streams, first: Value, count: Value, live: LiveBlocks, sums: Tensor
    ) -> None:
        """sums += a @ lines, which are the `count` rows of `b` from `first` on."""
        product, rows, (dtype, width, *_) = self._product, self._rows_at_once, self._setting
        # Half the registers hold sums.
        step_vectors = 4 if 8 * rows <= current().target.vector_registers else 2
        for start, stop in live:
            flags = product.a_flags(0, first) + product.b_flags(first, start)
            for step in self._b.steps(start, stop, step_vectors):
                tile = tiles.zero_tile(rows, step.lanes.width // width, dtype, width)
                for k in loop(0, count):
                    lines.prefetch(k + _STREAMS, step, level=2)
                    right = [flags.scale(half) for half in lines.load(k, step)]
                    left = (a[i, k].load() for i in range(rows))
                    tiles.add_outer_product(tile, left, right)
                tiles.add_to(sums[:, step.position :], tile)
