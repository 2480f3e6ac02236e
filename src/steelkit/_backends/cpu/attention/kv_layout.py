"""The KV layout: the only place that knows a sequence's lengths, and where its rows are in memory.

A *sequence* is one member of the batch. Kernels count its queries and keys from 0, and reach every
array through its KVLayout. Planners take the Problem's shapes as upper bounds, and a kernel skips
the rows that a sequence does not have.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.panels import Adjustment, stage
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Index, Value
from steelkit._ir.problems import AttentionProblem


class KVTile(NamedTuple):
    """`length` consecutive keys of one head, in k, v, dk or dv."""

    matrix: Tensor
    length: Value

    def row(self, key: Index) -> Tensor:
        """`key` counts from the tile's first. A row past `length` may only be prefetched."""
        return self.matrix[key]  # type: ignore[no-any-return]

    def stage(
        self, target: Tensor, columns: int, width: int, adjust: Adjustment = lambda x: x
    ) -> None:
        stage(target, self.matrix, self.length, columns, width, adjust)


class KVLayout:
    """One sequence of a dense batch, in which all have the same lengths."""

    @staticmethod
    def arguments(problem: AttentionProblem) -> tuple[Any, ...]:
        return problem.q.shape[2], problem.k.shape[2], problem.diagonals, problem.query_offset

    def __init__(self, arguments: Sequence[Any], batch: Value) -> None:
        self.batch = batch
        self.queries, self.keys, self.diagonals, self.query_offset = arguments

    def of_queries(self, array: Tensor) -> Tensor:
        """The sequence's part of q, out, lse or the like, to be indexed by head and position."""
        return array[self.batch]  # type: ignore[no-any-return]

    def tiles(self, key_head: Value, first: Value, count: Value, *arrays: Tensor) -> list[KVTile]:
        """The `count` keys from `first` on, in each array. `count` is at most KEY_TILE."""
        return [KVTile(array[self.batch, key_head, first:], count) for array in arrays]
