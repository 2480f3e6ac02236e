"""out = epilogue(a @ b) for a few rows, with the very bits that `gemm` gives them.

`b` is contiguous along K, but `gemm` adds along K one term after another. So each *panel* of `b`,
which has a column for each lane, is transposed in registers on its way to the sums. A lane takes a
run of neighbouring columns, which is often one stream in memory.

Bound by memory bandwidth; if `b` is quantized, by arithmetic.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders import codes
from steelkit._backends.cpu.loaders.interface import Span
from steelkit._backends.cpu.loaders.packed import PackedLoader
from steelkit._backends.cpu.loaders.plain import PlainLoader
from steelkit._backends.cpu.loaders.rounding import Rounding
from steelkit._backends.cpu.panels import padded, stage_transposed
from steelkit._backends.cpu.products import gemv
from steelkit._backends.cpu.products.work_tiles import Traits, WorkTile
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.cpu.transposes import transposed
from steelkit._backends.simd.control import Lanes, loop, vectors, when
from steelkit._backends.simd.dots import Dot, elements_of
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import Index, Value, Variable, constant, divided, smaller
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import RUN

MAX_K, MAX_COLUMNS = 1 << 15, 1024
_WORDS_IN_LINE = CACHE_LINE_BYTES // DType.uint32.itemsize
_STAGED_CODES = 1024  # of each column, which keeps a panel in L1
_AHEAD_BYTES = 512


@kernel
def gemv_in_order(
    item: Value,
    grid: Sequence[Value],
    shape: Sequence[Value],
    arguments: Sequence[Any],
    chunk_k: Value,
    *,
    traits: Traits,
    mr: int,
    dot: Dot | None,
    rounding: Rounding | None,
) -> None:
    """`mr` rows are all that there are."""
    work, (dtype, width, *_) = WorkTile(item, grid, shape, arguments, traits), traits
    sums, found = (scratch(dtype, mr, padded(x, dtype)) for x in (MAX_COLUMNS, width))
    a = _rounded(work, mr, rounding) if rounding else _staged(work, mr, dot.left if dot else dtype)
    run = ceil_div(work.columns, width)
    for offset in loop(0, run):
        panel = _Panel(work, offset, run)
        if rounding:
            panel.multiply_rounded(found, a, mr, rounding)
        else:
            panel.multiply(found, a, mr, chunk_k, dot)
        for row in loop(0, mr):
            for lane in loop(0, width):
                sums[row, panel.column(lane)].store(found[row, lane].load())
    work.finish_rows(constant(0, DType.int64), work.rows, sums)


def _staged(work: WorkTile, mr: int, dtype: DType) -> Tensor:
    a = scratch(dtype, mr, padded(MAX_K, dtype))
    for row, source in gemv.rows_of_a(work, mr):
        for k, lanes in vectors(0, work.k, 2 * work.traits.width):
            a[row, k].store(*tiles.zeroed([source[k].load(lanes).to(dtype)], lanes))
    return a


def _rounded(work: WorkTile, mr: int, rounding: Rounding) -> Tensor:
    """With a block in each lane: by row, vector of blocks, word and lane."""
    (_, dot, _, block), width = rounding, work.traits.width
    blocks, values = divided(work.k, block), scratch(DType.float32, block, width)
    words = rounding.header + block // dot.depth
    a = scratch(DType.int32, mr, MAX_K // block // width, words, width)
    for row, source in gemv.rows_of_a(work, mr):
        for first in loop(0, blocks, width):
            count = smaller(width, blocks - first)
            stage_transposed(values, lambda x: source[(first + x) * block :], count, block, width)
            rounding.round(values, a[row, divided(first, width)], width)
    return a


class _Panel:
    def __init__(self, work: WorkTile, offset: Value, run: Value) -> None:
        self._work, self._offset, self._run = work, offset, run
        self._dtype, self._width, *_ = work.traits

    def column(self, lane: Index) -> Value:
        """The last runs overlap those before, and find the same sums again."""
        return smaller(self._run * lane, self._work.columns - self._run) + self._offset

    def multiply(self, sums: Tensor, a: Tensor, mr: int, chunk_k: Value, dot: Dot | None) -> None:
        work = self._work
        for start in loop(0, work.k, chunk_k):
            tile, stop = (
                tiles.zero_tile(mr, 1, self._dtype, self._width),
                smaller(start + chunk_k, work.k),
            )
            if isinstance(work.b, PlainLoader):
                self._add_values(tile, a, work.b.matrix, (start, stop), dot)
            else:
                self._add_codes(tile, a, (start, stop))
            for place, cell in tiles.cells(tile, sums):
                with when(start > 0):
                    cell.value += place.load(Lanes(self._width))
                place.store(cell.value)

    def multiply_rounded(self, sums: Tensor, a: Tensor, mr: int, rounding: Rounding) -> None:
        """As `RoundedChunk` does."""
        width, span = self._width, (constant(0, DType.int64), self._work.k)
        gemv.fill_with_zeros(sums, mr, constant(width, DType.int64), width)
        for k, words, [factors] in self._units(span, rounding.block):
            number = divided(k, rounding.block)
            rows = [a[i, divided(number, width), :, number & (width - 1)] for i in range(mr)]
            headers = [lambda at, row=row: row[at].load() for row in rows]
            tile = [[*map(Variable, rounding.first_sums(x, width))] for x in headers]
            for at, word in enumerate(rounding.code_words(words), rounding.header):
                tiles.add_outer_product(
                    tile, (row[at].load() for row in rows), [word], rounding.dot
                )
            both = rounding.factors(*factors)
            for i, ([cell], header) in enumerate(zip(tile, headers, strict=True)):
                rounding.add_scaled(sums[i, 0], [cell.value], header, both)

    def _columns(self, matrix: Tensor) -> list[Tensor]:
        return [matrix.T[self.column(lane)] for lane in range(self._width)]

    def _add_values(
        self, tile: tiles.Tile, a: Tensor, b: Tensor, span: Span, dot: Dot | None
    ) -> None:
        """Pairs of bfloat16 are transposed as words, which halves the shuffles."""
        dtype, rows, columns = self._dtype, range(len(tile)), self._columns(b)
        depth = 2 if dot or (b.dtype, dtype) == (DType.bfloat16, DType.float32) else 1
        stored = dot.right if dot else b.dtype if depth > 1 else dtype
        for k, lanes in vectors(*span, self._width * depth):
            square = []
            for column in columns:
                column[k + _AHEAD_BYTES // b.dtype.itemsize].prefetch()
                [loaded] = tiles.zeroed([column[k].load(lanes).to(stored)], lanes)
                square.append(loaded.bits_as(dtype))
            for at, word in enumerate(transposed(square)):
                first = k + at * depth
                if dot:
                    left = (a[i, first].load(Lanes(depth)).bits_as(dtype) for i in rows)
                    tiles.add_outer_product(tile, left, [word], dot)
                    continue
                for step, value in enumerate(elements_of(word, stored) if depth > 1 else [word]):
                    tiles.add_outer_product(
                        tile, (a[i, first + step].load() for i in rows), [value]
                    )

    def _add_codes(self, tile: tiles.Tile, a: Tensor, span: Span) -> None:
        assert isinstance(self._work.b, PackedLoader)
        encoding = self._work.b.encoding
        for k, words, factors in self._units(span, RUN):
            for code in range(RUN):
                field = codes.field_across(words, code, encoding.bits)
                weights = codes.weights_of(field, encoding, factors[code // encoding.group_size])
                left = (a[i, k + code].load() for i in range(len(tile)))
                tiles.add_outer_product(tile, left, [weights])

    def _units(
        self, span: Span, size: int
    ) -> Iterator[tuple[Value, list[Value], list[list[Value]]]]:
        """For each `size` codes: where they start, their words, and the factors of each group."""
        b, width, whole = self._work.b, self._width, Lanes(self._width)
        assert isinstance(b, PackedLoader)
        group, bits, most = (
            b.encoding.group_size,
            b.encoding.bits,
            max(_STAGED_CODES, b.encoding.group_size),
        )
        count, widen = (
            size // RUN * bits,
            functools.partial(codes.widen_factor, encoding=b.encoding, dtype=b.dtype),
        )
        lines = ceil_div(count * width, _WORDS_IN_LINE)  # of a unit
        words = scratch(DType.uint32, most // RUN * bits + width, width)
        factors = [scratch(b.dtype, most // group + width, width) for _ in b.factors]
        for start in loop(*span, most):
            part, extent = b[start:, :], smaller(most, span[1] - start)
            length = divided(extent, RUN) * bits
            self._transpose(words, part.words, length, lambda x: x)
            for target, source in zip(factors, part.factors, strict=True):
                self._transpose(target, source, divided(extent + (group - 1), group), widen)
            for unit in loop(0, divided(extent, size)):
                # Between the products, ask for the words that are staged next.
                for line in (unit * lines + at for at in range(lines)):
                    lane, row = line & (width - 1), divided(line, width) * _WORDS_IN_LINE
                    part.words[length + row, self._offset + lane * self._run].prefetch(level=2)
                for source in part.factors:
                    lane = (unit + self._offset) & (width - 1)
                    source[CACHE_LINE_BYTES, self._offset + lane * self._run].prefetch()
                groups = [divided(unit * size, group) + at for at in range(ceil_div(size, group))]
                found = [[x[at, 0].load(whole) for x in factors] for at in groups]
                loaded = [words[unit * count + at, 0].load(whole) for at in range(count)]
                yield start + unit * size, loaded, found

    def _transpose(
        self, target: Tensor, source: Tensor, rows: Index, widen: Callable[[Value], Value]
    ) -> None:
        """In whole squares, for which the target has room."""
        columns = self._columns(source)
        for top, lanes in vectors(0, rows, self._width):
            for at, vector in enumerate(transposed([widen(x[top].load(lanes)) for x in columns])):
                target[top + at, 0].store(vector)
