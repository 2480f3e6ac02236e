"""out = epilogue(a @ b) for a few rows, where `b` is contiguous along K: see `gemv`.

An item is some columns of the result, each a dot product. For each *chunk* of K it stages the rows
of `a`, and then streams a few columns of `b` side by side. The lanes of each dot product are added
last.

Bound by memory bandwidth, so that time follows the live part of `b`; if that is quantized, by
arithmetic.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.interface import MAX_STEP_VECTORS, FastDots, Loader, Span, Step
from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.products import gemv
from steelkit._backends.cpu.products.masks import Flags, LiveBlocks
from steelkit._backends.cpu.products.work_tiles import Traits, WorkTile
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.cpu.transposes import sum_each
from steelkit._backends.simd.control import Lanes, loop, vectors, when
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Index, Value, Variable, constant, smaller, where
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType

_RARE_STEP_VECTORS = 2  # short steps are quick to compile


@kernel
def gemv_dot(
    item: Value,
    grid: Sequence[Value],
    shape: Sequence[Value],
    arguments: Sequence[Any],
    chunk_k: Value,
    *,
    traits: Traits,
    mr: int,
    streams: int,
    fast: FastDots | None,
) -> None:
    work = WorkTile(item, grid, shape, arguments, traits)
    dots = _Dots(work, chunk_k, mr, streams)
    with when(work.out_flags(0, 0).is_live):
        for start in loop(0, work.k, chunk_k):
            dots.add_chunk((start, smaller(start + chunk_k, work.k)), fast)
    dots.finish()


class _Dots:
    """A work tile's dot products so far, each still a vector."""

    def __init__(self, work: WorkTile, chunk_k: Value, mr: int, streams: int) -> None:
        self._work, self._traits, self._mr = work, work.traits, mr
        (dtype, width, loader, *_), block_size = work.traits, work.traits.block_size
        self._b = work.b.T
        self._max_k = loader.dot_chunk_bytes // dtype.itemsize
        self._max_columns = (block_size or loader.dot_columns) + width
        max_rows = round_up(gemv.MAX_ROWS, mr)
        self._staged_a = scratch(dtype, max_rows, padded(self._max_k, dtype))
        self._dots = scratch(dtype, max_rows, padded(self._max_columns * width, dtype))
        rows, columns = round_up(work.rows, mr), round_up(work.columns + 1, width)
        gemv.fill_with_zeros(self._dots, rows, columns * width, width)
        # Each stream takes a run of neighbouring columns, which are often neighbours in memory.
        self._run = run = ceil_div(work.columns, streams)
        self._firsts = [smaller(stream * run, work.columns - run) for stream in range(streams)]
        self._origins = [self._b.from_row(first) for first in self._firsts]
        # Prefetch along each column, or the next column if chunks or masks make the pieces short.
        self._next_column = 1 if block_size else (work.k > chunk_k).to(DType.int64)

    def add_chunk(self, span: tuple[Value, Value], fast: FastDots | None) -> None:
        block_size, joins = self._traits.block_size, self._work.only_selects
        live = LiveBlocks(span, self._max_k, block_size, self._flags, joins)
        if fast:
            self._add_fast_chunk(span, live, fast)
            return
        self._stage_a(span[0], live)
        for tile, top, streams in self._tiles():
            self._add_values(tile, top, streams, span, live, MAX_STEP_VECTORS)

    def finish(self) -> None:
        work, (dtype, width, *_) = self._work, self._traits
        sums, whole = scratch(dtype, self._max_columns), Lanes(width)
        for row in loop(0, work.rows):
            for left in loop(0, work.columns, width):
                square = [self._dots[row, (left + j) * width].load(whole) for j in range(width)]
                sums[left].store(sum_each(square))
            work.finish_row(row, sums)

    def _add_fast_chunk(self, span: Span, live: LiveBlocks, fast: FastDots) -> None:
        work, (dtype, width, *_) = self._work, self._traits
        staged = fast.staged(self._b, span, (round_up(gemv.MAX_ROWS, self._mr), self._max_k))
        is_safe = staged.stage(gemv.rows_of_a(work, self._mr))
        is_staged = Variable(constant(False, DType.bool))
        for tile, top, streams in self._tiles():
            with when(is_safe):
                staged.add(tile, top, streams, self._next_column)
            with when(~is_safe | _has_overflowed(tile)):
                with when(~is_staged.value):
                    self._stage_a(span[0], live)
                    is_staged.value = constant(True, DType.bool)
                for cell in itertools.chain(*tile):
                    cell.value = constant(0, dtype, width)
                self._add_values(tile, top, streams, span, live, _RARE_STEP_VECTORS)

    def _flags(self, k: Index) -> Flags:
        return self._work.a_flags(0, k) + self._work.b_flags(k, 0)

    def _stage_a(self, origin: Index, live: LiveBlocks) -> None:
        """Scaled by both masks, and in the order of lanes that `b` is read in."""
        dtype, width, *_ = self._traits
        for row, source in gemv.rows_of_a(self._work, self._mr):
            for start, stop in live:
                for k, lanes in vectors(start, stop, 2 * width):
                    values = self._flags(start).scale(source[k].load(lanes).to(dtype))
                    halves = self._b.pairs.split(*tiles.zeroed([values], lanes))
                    for half, vector in enumerate(halves):
                        self._staged_a[row, k - origin + half * width].store(vector)

    def _tiles(self) -> Iterator[tuple[tiles.Tile, Value, Sequence[Loader]]]:
        """Each tile, its first row and its streams. Once filled, it is added to the dots."""
        work, (dtype, width, *_) = self._work, self._traits
        for offset in loop(0, self._run):
            streams = [origin.from_row(offset) for origin in self._origins]
            # The last runs overlap those before. A column read twice sums into a spare column.
            columns = [
                where(first + offset < stream * self._run, work.columns, first + offset)
                for stream, first in enumerate(self._firsts)
            ]
            for top in loop(0, work.rows, self._mr):
                tile = tiles.zero_tile(self._mr, len(streams), dtype, width)
                yield tile, top, streams
                for i, cells in enumerate(tile):
                    for column, cell in zip(columns, cells, strict=True):
                        place = self._dots[top + i, column * width]
                        place.store(place.load(Lanes(width)) + cell.value)

    def _add_values(
        self,
        tile: tiles.Tile,
        top: Value,
        streams: Sequence[Loader],
        span: Span,
        live: LiveBlocks,
        max_vectors: int,
    ) -> None:
        streams = self._b.opened(streams, 1, span, (1, self._max_k))
        # With only loads to do, the core runs far enough ahead of whole streams by itself.
        wanted = streams if self._b.converts or self._traits.block_size else ()
        ahead = [stream.ahead(self._next_column, 1 - self._next_column) for stream in wanted]
        for start, stop in live:
            for step in self._b.steps(start, stop, max_vectors):
                for stream in ahead:
                    stream.prefetch(0, step)
                self._add_step(tile, self._staged_a[top:, -span[0] :], streams, step)

    def _add_step(self, tile: tiles.Tile, a: Tensor, streams: Sequence[Loader], step: Step) -> None:
        width, by_stream = self._traits.width, (stream.load(0, step) for stream in streams)
        for number, right in enumerate(zip(*by_stream, strict=True)):
            k = step.position + number * width
            left = (a[i, k].load(Lanes(width)) for i in range(len(tile)))
            tiles.add_outer_product(tile, left, right)
            if self._traits.loader.needs_fence:
                tiles.fence(tile)


def _has_overflowed(tile: tiles.Tile) -> Value:
    if not tile[0][0].value.dtype.is_float:
        return constant(False, DType.bool)
    total = functools.reduce(operator.add, (cell.value for row in tile for cell in row))
    return (~(abs(total) < math.inf)).any()
