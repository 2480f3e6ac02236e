"""out = epilogue(a @ b) for a few rows, where `b` is contiguous along N: see `gemv`.

An item is some columns of the result, which gather multiples of the rows of `b`, several rows at a
time. Each *chunk* of K is summed apart and then added to the totals, which keeps the sums short.

Bound by memory bandwidth, so that time follows the live part of `b`; if that is quantized, by
arithmetic.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.interface import Loader
from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.products import gemv
from steelkit._backends.cpu.products.masks import Flags, LiveBlocks
from steelkit._backends.cpu.products.work_tiles import Traits, WorkTile
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, vectors, when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Index, Value, smaller
from steelkit._integers import round_up

MAX_AXPY_COLUMNS = 4096  # of a work tile
_STREAMS = 8
CHUNK_K = 1024


@kernel
def gemv_axpy(
    item: Value,
    grid: Sequence[Value],
    shape: Sequence[Value],
    arguments: Sequence[Any],
    chunk_k: Value | None,
    *,
    traits: Traits,
    mr: int,
) -> None:
    """Given the `chunk_k` of `gemm`, it adds in that kernel's order."""
    work, length = (
        WorkTile(item, grid, shape, arguments, traits),
        CHUNK_K if chunk_k is None else chunk_k,
    )
    sums = _Sums(work, mr, in_order=chunk_k is not None)
    for start in loop(0, work.k, length):
        sums.add_chunk(start, length)
    sums.finish()


class _Sums:
    """A work tile's totals, and a chunk's sums. The sums are in the loader's order of lanes."""

    def __init__(self, work: WorkTile, mr: int, in_order: bool) -> None:
        self._work, self._traits, self._mr, self._in_order = work, work.traits, mr, in_order
        dtype, width, *_ = work.traits
        self._b = work.b
        max_rows, row_length = round_up(gemv.MAX_ROWS, mr), padded(MAX_AXPY_COLUMNS, dtype)
        self._sums, self._totals = (scratch(dtype, max_rows, row_length) for _ in range(2))
        self._staged_a = scratch(dtype, max_rows, padded(CHUNK_K, dtype))
        self._columns = round_up(work.columns, 2 * width)
        gemv.fill_with_zeros(self._totals, work.rows, self._columns, width)

    def add_chunk(self, start: Value, length: Index) -> None:
        work, sums, width = self._work, self._sums, self._traits.width
        block_k = self._traits.block_size or length
        gemv.fill_with_zeros(sums, round_up(work.rows, self._mr), self._columns, width)
        for first in loop(start, smaller(start + length, work.k), block_k):
            with when(work.a_flags(0, first).is_live):
                self._add_block(first, smaller(first + block_k, work.k))
        for row in loop(0, work.rows):
            for column in loop(0, self._columns, 2 * width):
                halves = [sums[row, column + at].load(Lanes(width)) for at in (0, width)]
                total = self._totals[row, column]
                total.store(total.load(Lanes(2 * width)) + self._b.pairs.join(*halves))

    def finish(self) -> None:
        for row in loop(0, self._work.rows):
            self._work.finish_row(row, self._totals[row])

    def _add_block(self, first: Value, stop: Value) -> None:
        work, b, width = self._work, self._b, self._traits.width

        def flags(column: Value) -> Flags:
            return work.b_flags(first, column) + work.out_flags(0, column)

        span = 0, work.columns
        live = LiveBlocks(span, MAX_AXPY_COLUMNS, self._traits.block_size, flags, work.only_selects)
        for row, source in gemv.rows_of_a(work, self._mr):
            for k, lanes in vectors(first, stop, width):
                self._staged_a[row, k - first].store(source[k].load(lanes))
        for k in loop(first, stop, _STREAMS):
            count = smaller(_STREAMS, stop - k)
            [b_rows] = b.opened([b.from_row(k)], count, span, (_STREAMS, MAX_AXPY_COLUMNS))
            for top in loop(0, work.rows, self._mr):
                a = self._staged_a[top:, k - first :]
                self._add_rows(a, b_rows, k, count, live, self._sums[top:])

    def _add_rows(
        self, a: Tensor, b_rows: Loader, first: Value, count: Value, live: LiveBlocks, sums: Tensor
    ) -> None:
        """sums += a @ b_rows, which are the `count` rows of `b` from `first` on."""
        work, rows, (dtype, width, *_) = self._work, self._mr, self._traits
        # Half the registers hold sums.
        step_vectors = 4 if 8 * rows <= current().target.vector_registers else 2
        for start, stop in live:
            flags = work.a_flags(0, first) + work.b_flags(first, start)
            for step in self._b.steps(start, stop, step_vectors):
                tile = tiles.zero_tile(rows, step.lanes.width // width, dtype, width)
                cells = tiles.cells(tile, sums[:, step.position :])
                for place, cell in cells if self._in_order else ():
                    cell.value = place.load(Lanes(width))
                for k in loop(0, count):
                    b_rows.prefetch(k + _STREAMS, step, level=2)
                    right = [flags.scale(half) for half in b_rows.load(k, step)]
                    left = (a[i, k].load() for i in range(rows))
                    tiles.add_outer_product(tile, left, right)
                for place, cell in cells:
                    place.store(
                        cell.value if self._in_order else place.load(Lanes(width)) + cell.value
                    )
