"""The matrix of scores that a kernel works on: those of one key head of one sequence.

Its rows are all the queries that read that key head (packed GQA). They are ordered by position and
then by head, so the heads of a group share each load of k and v.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.traits import Functions
from steelkit._backends.cpu.attention.variant import AttentionVariant
from steelkit._backends.simd.control import loop
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Index, Value, larger, smaller
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View

RowIndex: TypeAlias = tuple[Value, Value]  # a head, and a position in the sequence


class ScoreMatrix:
    @staticmethod
    def arguments(problem: AttentionProblem, table: View | None) -> tuple[Any, ...]:
        layout = KVLayout.arguments(problem, table)
        return problem.group, layout, AttentionVariant.arguments(problem)

    def __init__(
        self, arguments: Sequence[Any], functions: Functions, batch: Value, key_head: Value
    ) -> None:
        self._group, layout, variant = arguments
        self.layout, self.key_head = KVLayout(layout, batch), key_head
        self.variant = AttentionVariant(variant, functions, self.layout)
        self.rows = self.layout.queries * self._group

    def index(self, row: Value) -> RowIndex:
        return self.key_head * self._group + row % self._group, row // self._group

    def seen_by_any(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The start and stop of the keys in the diagonal range of any row, `first` to `last`."""
        (lowest, highest), group = self.layout.diagonals, self._group
        start, stop = first // group + lowest, last // group + highest + 1
        return larger(start, 0), smaller(stop, self.layout.keys)

    def seen_by_all(self, first: Value, last: Value) -> tuple[Value, Value]:
        return self.seen_by_any(last, first)


class RowIndices:
    """The heads and positions of `size` rows, in scratch memory, since each takes a division."""

    def __init__(self, memory: Tensor, size: int) -> None:
        """`memory` is int32, of the shape (2, size)."""
        self.heads, self.positions, self._size = memory[0], memory[1], size

    def fill(self, matrix: ScoreMatrix, first: Value, height: Value) -> None:
        """The entries from `height` on repeat the last row, so that they are safe to load from."""
        for i in loop(0, self._size):
            head, position = matrix.index(first + smaller(i, height - 1))
            self.heads[i].store(head)
            self.positions[i].store(position)

    def __getitem__(self, i: Index) -> RowIndex:
        return self.heads[i].load().to(DType.int64), self.positions[i].load().to(DType.int64)
