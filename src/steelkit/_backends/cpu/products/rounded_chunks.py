"""The mainloop of `gemm` under `precision="int8"`: see `loaders/rounding.py`.

The codes are staged as bytes, and `a` is rounded as it is staged, with a row in each lane. The
registers hold one block's integer sums, which are then scaled and added to floats in scratch. That
takes 4 instructions for each register, beside the block's 8 to 32 dots.
"""

from collections.abc import Callable, Sequence

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.packed import PackedLoader
from steelkit._backends.cpu.loaders.rounding import Header, Rounding
from steelkit._backends.cpu.panels import Panels, stage
from steelkit._backends.cpu.products.chunks import UNROLL, Chunk, add_unrolled
from steelkit._backends.cpu.products.gemv import fill_with_zeros
from steelkit._backends.cpu.products.masks import LiveBlocks
from steelkit._backends.simd.control import Lanes, loop, when
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Value, Variable, constant, divided, smaller
from steelkit._ir.dtypes import DType


class RoundedChunk(Chunk):
    @property
    def _rounding(self) -> Rounding:
        assert self._tiling.rounding
        return self._tiling.rounding

    def panel_of_a(
        self, top: Value, height: Value, live: LiveBlocks
    ) -> Callable[[Value], list[Tensor]]:
        """A row has, for each block, its header and then its words."""
        (_, dot, _, block), width = self._rounding, self._traits.width
        a, words = self._work.a[top:, self._start :], self._rounding.header + block // dot.depth
        panel = scratch(DType.int32, self._tiling.max_kc // block, words, self._panel_rows)
        values = scratch(DType.float32, block, width)
        for first in loop(0, height, width):
            for k in loop(0, self._kc, block):
                stage(values, a.T[k:, first:], block, smaller(width, height - first), width)
                self._rounding.round(values, panel[divided(k, block), :, first:], width)
        return lambda row: [panel[:, :, row + i] for i in range(self._tiling.mr)]

    def target_of_rows(self, top: Value, sums: Tensor) -> tuple[Tensor, Value]:
        return sums, constant(False, DType.bool)

    def multiply_rows(
        self, top: Value, a_rows: Sequence[Tensor], live: LiveBlocks, sums: Tensor, target: Tensor
    ) -> None:
        (_, dot, _, block) = rounding = self._rounding
        width = self._traits.width
        with when(self._start == 0):
            fill_with_zeros(sums, len(a_rows), self._work.columns, width)
        for column, vectors in self._tiles_across(0, self._work.columns):
            self._lookahead.begin_steps()
            for k in loop(0, self._kc, block):
                rows = [row[divided(k, block)] for row in a_rows]
                headers = [lambda at, row=row: row[at].load() for row in rows]
                firsts = (rounding.first_sums(header, width) for header in headers)
                tile = [[Variable(first) for _ in range(vectors)] for [first] in firsts]
                for step in loop(0, block // dot.depth, UNROLL):
                    self._lookahead.step()
                    panels = self._panels.starting_at(divided(k, dot.depth) + step, column)
                    add_unrolled(tile, [row[rounding.header + step :] for row in rows], panels, dot)
                self._add_scaled(tile, headers, k, column, sums)

    def _add_scaled(
        self, tile: tiles.Tile, headers: Sequence[Header], k: Value, left: Value, sums: Tensor
    ) -> None:
        group, width = divided(k, self._rounding.encoding.group_size), self._traits.width
        for j in range(len(tile[0])):
            factors = [
                x.starting_at(group, left)[0, j * width].load(Lanes(width)) for x in self._factors
            ]
            for i, header in enumerate(headers):
                place = sums[:, left:][i, j * width]
                self._rounding.add_scaled(place, [tile[i][j].value], header, factors)

    def _stage_b(self) -> Panels:
        tiling, rounding, width = self._tiling, self._rounding, self._traits.width
        b, size = self._work.b[self._start :, :], rounding.encoding.group_size
        assert isinstance(b, PackedLoader)
        columns, room = tiling.max_columns + width, (tiling.max_kc, tiling.max_columns)
        panels = Panels.allocate(DType.int32, tiling.max_steps, columns, width)
        self._factors = [
            Panels.allocate(b.dtype, tiling.max_kc // size, columns, width) for _ in b.factors
        ]
        for (first, left, words), groups in b.runs_across(self._kc, self._work.columns, room):
            for at, word in enumerate(rounding.code_words(words)):
                panels[divided(first, tiling.depth) + at, left].store(word)
            for group, factors in enumerate(groups):
                for target, factor in zip(self._factors, rounding.factors(*factors), strict=True):
                    target[divided(first, size) + group, left].store(factor)
        return panels
