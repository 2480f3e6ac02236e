"""The mainloop of `gemm`: staging one range of K, and multiplying it in register tiles."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.plain_dots import OFFSETS, offset, offsets_a
from steelkit._backends.cpu.panels import Adjustment, Panels, padded, runs_down_columns, stage
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.lookahead import Lookahead
from steelkit._backends.cpu.products.masks import Flags, LiveBlocks
from steelkit._backends.cpu.products.work_tiles import WorkTile
from steelkit._backends.simd.control import Lanes, loop, when
from steelkit._backends.simd.memory import Pointer, Tensor, is_known, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    as_index,
    constant,
    fma,
    larger,
    smaller,
    where,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

UNROLL = 4
_B_ROWS_AHEAD = 4  # as many steps as L2 takes to answer
_CACHED_ELEMENTS = 1 << 16  # an `a` as small as this is not worth prefetching


class Chunk:
    """The work on one range of K, which begins with staging `b`."""

    def __init__(
        self, work: WorkTile, tiling: Tiling, start: Value, chunk_k: Value, panel_rows: int
    ) -> None:
        self._work, self._traits, self._tiling = work, work.traits, tiling
        self._start, self._kc = start, smaller(chunk_k, work.k - start)
        self._panel_rows = panel_rows
        self.is_last = start + chunk_k >= work.k
        self.is_only = work.k <= chunk_k
        self._lookahead = Lookahead(tiling.max_steps // UNROLL)
        self._offsets_a = not tiling.rounding and offsets_a(tiling.dot, work.a.dtype)
        self._panels = self._stage_b()
        self._offset_sums = self._undo_offset() if self._offsets_a else None

    def live_blocks(self, top: Value) -> LiveBlocks:
        """The blocks of K that the mask of `a` keeps for a panel."""
        work = self._work

        def flags(k: Value) -> Flags:
            return work.a_flags(top, self._start + k)

        size = self._traits.block_size if work.a_is_masked or work.b_is_masked else 0
        joins = not (work.a_is_scaled or work.b_is_masked)
        return LiveBlocks((0, self._kc), self._tiling.max_kc, size, flags, joins)

    def panel_of_a(
        self, top: Value, height: Value, live: LiveBlocks
    ) -> Callable[[Value], list[Tensor]]:
        """Stages a panel if `a` needs it. The result gives the `mr` rows from a row of that."""
        work, (dtype, width, *_) = self._work, self._traits
        tiling, rows, depth = self._tiling, self._tiling.mr, self._tiling.depth
        a = work.a[top:, self._start :]
        is_row_major = is_known(a.strides[1], 1)
        if a.dtype is dtype and is_row_major and not work.a_is_scaled:
            return lambda row: [a[smaller(row + i, height - 1)].settled() for i in range(rows)]

        def adjustment(k: Index) -> Adjustment:
            if self._offsets_a:
                return offset
            return work.a_flags(top, self._start + k).scale

        factor = tiling.dot.left if tiling.dot else dtype
        if runs_down_columns(a) or (tiling.dot and not is_row_major):
            panels = Panels.allocate(dtype, tiling.max_steps, self._panel_rows, rows, factor)
            for k, stop in live:
                place = panels.starting_at(tiling.steps(k), 0)
                place.stage(a.T[k:], stop - k, height, adjustment(k))
            return lambda row: tiles.first_rows(panels.panel(row).T, rows)

        # The masked load of a row's end fills its last word with zeros.
        panel = scratch(dtype, self._panel_rows, padded(tiling.max_steps, dtype))
        factors = Tensor(panel.pointer, factor, (panel.strides[0] * depth, 1))
        for k, stop in live:
            stage(factors[:, k:], a[:, k:], height, stop - k, width * depth, adjustment(k))
        return lambda row: tiles.first_rows(panel[row:], rows)

    def look_ahead(self, top: Value, row: Value, sums: Tensor) -> None:
        """List the next micro-panel's sums and results, and a share of the next panel of `a`."""
        work, lookahead, rows = self._work, self._lookahead, self._tiling.mr
        next_panel, next_rows = top + self._panel_rows, top + row + rows
        lookahead.clear()
        with when(work.rows * work.k > _CACHED_ELEMENTS):
            with when(next_panel < work.rows):
                height = smaller(self._panel_rows, work.rows - next_panel)
                for start, stop in self.live_blocks(next_panel):
                    share = ceil_div(stop - start, self._panel_rows // rows)
                    k = self._start + start + row // rows * share
                    lookahead.add(work.a[next_panel:, k:], height, share)
            height = smaller(rows, work.rows - next_rows)
            with when(~self.is_only):
                lookahead.add(sums[next_rows:], height, work.columns)
            with when(self.is_last):
                if not self._traits.fold:
                    lookahead.add(work.outputs[0][next_rows:], height, work.columns)
        lookahead.close(as_index(self._tiling.steps(self._kc)) // UNROLL)

    def target_of_rows(self, top: Value, sums: Tensor) -> tuple[Tensor, Value]:
        """Where the sums go, and whether that is `out` itself, as it can be for whole tiles."""
        work, tiling, width = self._work, self._tiling, self._traits.width
        if not (work.stores_plain_sums and is_known(work.outputs[0].strides[1], 1)):
            return sums, constant(False, DType.bool)
        unit = width if tiling.nr_vectors > tiling.edge_vectors else width * tiling.edge_vectors
        fits = (work.columns % unit == 0) & (work.columns >= width * tiling.edge_vectors)
        is_stored = self.is_last & fits & (top + tiling.mr <= work.rows)
        out = work.outputs[0][top:]
        address = where(is_stored, out.pointer.address(), sums.pointer.address())
        stride = where(is_stored, as_index(out.strides[0]), sums.strides[0])
        return Tensor(Pointer.from_address(address), sums.dtype, (stride, 1)), is_stored

    def multiply_rows(
        self, top: Value, a_rows: Sequence[Tensor], live: LiveBlocks, sums: Tensor, target: Tensor
    ) -> None:
        work = self._work
        for left, count in self._blocks(work.columns, work.masks_columns):
            for column, vectors in self._tiles_across(left, count):
                tile = self._multiply_tile(top, a_rows, live, column, vectors)
                self._add_to_sums(tile, sums[:, column:], target[:, column:])

    def _tiles_across(self, left: Index, count: Value) -> Iterator[tuple[Value, int]]:
        """The first column and the vectors of each tile: wide ones, then at most two narrow."""
        wide, narrow = self._tiling.nr_vectors, self._tiling.edge_vectors
        width, middle = self._traits.width, left
        if wide > narrow:
            vectors = ceil_div(count, width)
            middle += larger(vectors - (wide - vectors % wide) % wide * narrow, 0) * width
            for column in loop(left, middle, wide * width):
                yield column, wide
        for column in loop(middle, left + count, narrow * width):
            yield column, narrow

    def _stage_b(self) -> Panels:
        work, tiling, (dtype, width, *_) = self._work, self._tiling, self._traits
        columns, factor = tiling.max_columns + width, tiling.dot.right if tiling.dot else dtype
        panels = Panels.allocate(dtype, tiling.max_steps, columns, width, factor)
        room = tiling.max_kc, tiling.max_columns
        for k, rows in self._blocks(self._kc, work.b_is_masked):
            for left, count in self._blocks(work.columns, work.b_is_masked):
                flags = work.b_flags(self._start + k, left)
                with when(flags.is_live):
                    source = work.b[self._start + k :, left:]
                    target = panels.starting_at(tiling.steps(k), left)
                    source.stage(target, rows, count, room, flags.scale)
        return panels

    def _undo_offset(self) -> Tensor:
        """For each column, minus what the offset of `a` adds to its sums."""
        tiling, (dtype, width, *_) = self._tiling, self._traits
        assert tiling.dot
        sums, offsets = (
            scratch(dtype, tiling.max_columns + width),
            constant(OFFSETS, DType.uint32),
        )
        for column in loop(0, self._work.columns, width):
            total = Variable(constant(0, dtype, width))
            for k in loop(0, tiling.steps(self._kc)):
                words = self._panels[k, column].load(Lanes(width))
                total.value = tiling.dot(offsets.bits_as(dtype), words, total.value)
            sums[column].store(0 - total.value)
        return sums

    def _multiply_tile(
        self, top: Value, a_rows: Sequence[Tensor], live: LiveBlocks, column: Value, vectors: int
    ) -> tiles.Tile:
        work, (dtype, width, *_) = self._work, self._traits
        tile = tiles.zero_tile(len(a_rows), vectors, dtype, width)
        if self._offset_sums:
            for row, vector in itertools.product(tile, range(vectors)):
                row[vector].value = self._offset_sums[column + vector * width].load(Lanes(width))
        panels = self._panels.starting_at(0, column)
        self._lookahead.begin_steps()
        multiply_add = self._tiling.dot or fma
        for block in live:
            flags = work.b_flags(self._start + block[0], column) + work.out_flags(top, column)
            start, stop = map(self._tiling.steps, block)
            with when(flags.is_live):
                whole = stop - ((stop - start) & (UNROLL - 1))
                for k in loop(start, whole, UNROLL):
                    self._lookahead.step()
                    rest = [row[k:] for row in a_rows], panels.starting_at(k, 0)
                    add_unrolled(tile, *rest, multiply_add)
                for k in loop(whole, stop):
                    tiles.add_step(tile, a_rows, panels, k, multiply_add)
        return tile

    def _add_to_sums(self, tile: tiles.Tile, sums: Tensor, target: Tensor) -> None:
        with when(self._start > 0):
            for place, cell in tiles.cells(tile, sums):
                cell.value += place.load(Lanes(cell.width))
        for place, cell in tiles.cells(tile, target):
            place.store(cell.value)

    def _blocks(self, extent: Value, is_masked: bool) -> Iterator[tuple[Index, Value]]:
        """The start and size of each mask block in a range; without a mask, of the whole range."""
        size = self._traits.block_size
        if is_masked:
            for start in loop(0, extent, size):
                yield start, smaller(size, extent - start)
        else:
            yield 0, extent


def add_unrolled(
    tile: tiles.Tile, a_rows: Sequence[Tensor], panels: Panels, multiply_add: tiles.MultiplyAdd
) -> None:
    for k in range(UNROLL):
        tiles.add_step(tile, a_rows, panels, k, multiply_add)
        if k * tile[0][0].width * panels.dtype.itemsize % CACHE_LINE_BYTES == 0:
            panels.prefetch(k + _B_ROWS_AHEAD, len(tile[0]))
        tiles.fence(tile)
