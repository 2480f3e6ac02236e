"""The KV layout: the only place that knows a sequence's lengths, and where its rows are in memory.

A *sequence* is one member of the batch. Kernels count its queries and keys from 0, and reach every
array through its KVLayout. Planners take the Problem's shapes as upper bounds, and a kernel skips
the rows that a sequence does not have.

In a dense batch all sequences are alike. Otherwise each has a row in the *sequence table*, which
`sequences` has checked and written.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.attention.traits import KEY_TILE
from steelkit._backends.cpu.panels import PREFETCH_ROWS_AHEAD, Adjustment, stage
from steelkit._backends.simd.control import loop, loop_while, vectors
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Index, Value, Variable, smaller
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View


class TableRow(NamedTuple):
    queries: Any
    keys: Any
    lowest: Any  # the ends of the diagonal range
    highest: Any
    query_offset: Any
    first_query: Any = 0  # in a ragged array
    first_key: Any = 0
    first_strip: Any = 0  # the sequence's first row of the block mask


class KVTile(NamedTuple):
    """`length` consecutive keys of one head, in k, v, dk or dv."""

    matrix: Tensor
    length: Value
    offsets: Tensor | None = None  # of each row from the matrix's first element, if it is in pages

    def row(self, key: Index) -> Tensor:
        """`key` counts from the tile's first. A row past `length` may only be prefetched."""
        if self.offsets is None:
            return self.matrix[key]  # type: ignore[no-any-return]
        pointer, dtype = self.matrix.pointer, self.matrix.dtype
        start = pointer.advanced(self.offsets[key].load(), dtype)
        return Tensor(start, dtype, self.matrix.strides[1:])

    def stage(
        self, target: Tensor, columns: int, width: int, adjust: Adjustment = lambda x: x
    ) -> None:
        if self.offsets is None:
            stage(target, self.matrix, self.length, columns, width, adjust)
            return
        for key in loop(0, self.length):
            row, later = self.row(key), self.row(key + PREFETCH_ROWS_AHEAD)
            for column, lanes in vectors(0, columns, width):
                later[column].prefetch()
                target[key, column].store(adjust(row[column].load(lanes).to(target.dtype)))


class KVLayout:
    """Of one sequence."""

    @staticmethod
    def arguments(problem: AttentionProblem, table: View | None) -> tuple[Any, ...]:
        alike = problem.q.shape[2], problem.k.shape[2], *problem.diagonals, problem.query_offset
        return table or alike, problem.pages and (problem.pages, problem.k.shape[2])

    def __init__(self, arguments: Sequence[Any], batch: Value) -> None:
        (fields, self._paging), self.batch = arguments, batch
        self.is_listed = isinstance(fields, Tensor)
        if self.is_listed:
            fields = [fields[batch, at].load() for at in range(len(TableRow._fields))]
        self._own = own = TableRow(*fields)
        self.queries, self.keys, self.query_offset = own.queries, own.keys, own.query_offset
        self.diagonals = own.lowest, own.highest

    def of_queries(self, array: Tensor) -> Tensor:
        """The sequence's part of q, out, lse or the like, to be indexed by head and position."""
        return array[self.batch, :, self._own.first_query :]  # type: ignore[no-any-return]

    def of_strips(self, block_mask: Tensor, key_head: Value) -> Tensor:
        return block_mask[self.batch, key_head, self._own.first_strip :]  # type: ignore[no-any-return]

    def tiles(
        self, key_head: Value, first: Value, count: Value, *arrays: Tensor, most: int = KEY_TILE
    ) -> list[KVTile]:
        """The `count` keys from `first` on, in each array. `count` is from 1 to `most`."""
        if self._paging is None:
            start = first + self._own.first_key
            return [KVTile(array[self.batch, key_head, start:], count) for array in arrays]
        located = 2 * most  # the next tile is prefetched
        pairs = zip(arrays, self._offsets_in_pages(first, located, arrays), strict=True)
        return [KVTile(array[0, key_head], count, offsets) for array, offsets in pairs]

    def _offsets_in_pages(self, first: Value, count: int, arrays: Sequence[Tensor]) -> list[Tensor]:
        pages, size = self._paging
        offsets = [scratch(DType.int64, count) for _ in arrays]
        number, last = Variable(first // size), (self.keys - 1) // size
        start = Variable(number.value * size - first)  # of the page, counted from the tile
        for _ in loop_while(lambda: start.value < count):
            page = pages[self.batch, smaller(number.value, last)].load().to(DType.int64)
            inside = -smaller(start.value, 0), smaller(size, count - start.value)
            for row in loop(*inside):
                for found, array in zip(offsets, arrays, strict=True):
                    found[start.value + row].store(page * array.strides[0] + row * array.strides[2])
            number.value += 1
            start.value += size
        return offsets
