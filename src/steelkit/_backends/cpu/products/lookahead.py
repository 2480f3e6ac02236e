"""Prefetching the next piece of work while the FMA units are busy with this one.

A burst of prefetches fills the core's few line buffers, and stalls the loads that feed it. So the
lines are listed first, and an inner loop then asks for one at each of its steps.
"""

from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Place, Pointer, Tensor, is_known, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    as_index,
    lane_numbers,
    smaller,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

_CAPACITY = 4096  # lines, a fair part of L2
_MAX_LANES = 8


class Lookahead:
    def __init__(self, max_steps: int) -> None:
        """`max_steps` is the most that are taken between two calls of `begin_steps`."""
        self._addresses = scratch(DType.int64, _CAPACITY + max_steps + _MAX_LANES)
        self._count, self._next = Variable(0), Variable(0)

    def clear(self) -> None:
        self._count.value = self._next.value = as_index(0)

    def add(self, matrix: Tensor, rows: Index, columns: Index) -> None:
        """List a matrix's lines, if it has a contiguous axis and there is room."""
        if not is_known(matrix.strides[1], 1):
            if not is_known(matrix.strides[0], 1):
                return
            matrix, rows, columns = matrix.T, columns, rows
        line = CACHE_LINE_BYTES // matrix.dtype.itemsize
        lines = ceil_div(columns, line) + 1  # a row may start anywhere in a line
        for row in loop(0, rows):
            with when(self._count.value + lines <= _CAPACITY):
                self._append(matrix[row, 0].pointer.address(), lines, CACHE_LINE_BYTES)

    def close(self, steps: Value) -> None:
        """End the list. Up to `steps` may run past its end, and prefetch a cached line."""
        count = self._count.value
        self._append(self._addresses.pointer.address(), steps, 0)
        self._count.value = count

    def begin_steps(self) -> None:
        self._next.value = smaller(self._next.value, self._count.value)

    def step(self) -> None:
        address = self._addresses[self._next.value].load()
        Place(Pointer.from_address(address), DType.uint8, 1).prefetch(level=2)
        self._next.value += 1

    def _append(self, first: Value, count: Index, distance: int) -> None:
        start = self._count.value
        width = current().target.lanes(DType.int64)
        addresses = Variable(lane_numbers(width).to(DType.int64) * distance + first)
        for number in loop(0, count, width):
            self._addresses[start + number].store(addresses.value)
            addresses.value += width * distance
        self._count.value = start + count
