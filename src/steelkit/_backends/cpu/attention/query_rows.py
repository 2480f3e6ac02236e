"""Packed GQA: all the queries that read one key head, as the rows of one matrix.

Rows are ordered by position and then by head, so a group's heads share each load of k and v.
"""

from typing import TypeAlias

from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.simd import Index, Tensor, Value, larger, loop, smaller
from steelkit._ir.dtypes import DType

RowIndex: TypeAlias = tuple[Value, Value]  # a head, and a position in the sequence


class QueryRows:
    def __init__(self, layout: KVLayout, key_head: Value) -> None:
        self.layout, self.key_head = layout, key_head
        self.count = layout.queries * layout.group

    def index(self, row: Value) -> RowIndex:
        group = self.layout.group
        return self.key_head * group + row % group, row // group

    def seen_by_any(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The start and stop of the keys in the diagonal range of any row, `first` to `last`."""
        (lowest, highest), group = self.layout.diagonals, self.layout.group
        start, stop = first // group + lowest, last // group + highest + 1
        return larger(start, 0), smaller(stop, self.layout.keys)

    def seen_by_all(self, first: Value, last: Value) -> tuple[Value, Value]:
        return self.seen_by_any(last, first)


class RowIndices:
    """The heads and positions of `size` rows, in scratch memory, since each takes a division."""

    def __init__(self, memory: Tensor, size: int) -> None:
        """`memory` is int32, of the shape (2, size)."""
        self.heads, self.positions, self._size = memory[0], memory[1], size

    def fill(self, rows: QueryRows, first: Value, height: Value) -> None:
        """The entries from `height` on repeat the last row, so that they are safe to load from."""
        for i in loop(0, self._size):
            head, position = rows.index(first + smaller(i, height - 1))
            self.heads[i].store(head)
            self.positions[i].store(position)

    def __getitem__(self, i: Index) -> RowIndex:
        return self.heads[i].load().to(DType.int64), self.positions[i].load().to(DType.int64)
