"""Staging: copying a matrix of any layout and dtype into scratch memory, as a tile wants it."""

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

from steelkit._backends.cpu.tiles import Matrix
from steelkit._backends.cpu.transposes import transposed
from steelkit._backends.simd.control import Lanes, loop, vectors
from steelkit._backends.simd.memory import Place, Tensor, is_known, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import Index, Value, divided, smaller, where
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

Adjustment: TypeAlias = Callable[[Value], Value]

_PANEL_GAP = 5  # rows, which keep neighbouring panels in different cache sets
PREFETCH_ROWS_AHEAD = 4  # since a hardware prefetcher cannot foresee where rows start


def padded(columns: int, dtype: DType) -> int:
    """A row length of an odd number of cache lines, so that rows fall in different cache sets."""
    line = CACHE_LINE_BYTES // dtype.itemsize
    return (ceil_div(columns, line) | 1) * line


class Panels:
    """A matrix in scratch memory, as columns one vector wide, each of which is contiguous.

    For a dot instruction, each element is a word that holds several rows in the dtype `factor`.
    """

    def __init__(self, memory: Tensor, width: int, factor: DType) -> None:
        self.dtype, self._memory, self._width, self._factor = memory.dtype, memory, width, factor

    @staticmethod
    def allocate(
        dtype: DType, rows: int, columns: int, width: int, factor: DType | None = None
    ) -> "Panels":
        height = rows + _PANEL_GAP
        memory = scratch(dtype, height * columns)
        return Panels(Tensor(memory.pointer, dtype, (width, height)), width, factor or dtype)

    def starting_at(self, row: Index, column: Index) -> "Panels":
        return Panels(self._memory[row:, column:], self._width, self._factor)

    def stage(self, source: Tensor, rows: Value, columns: Value, adjust: Adjustment) -> None:
        if self._factor is self.dtype:
            stage(self, source, rows, columns, self._width, adjust)
        else:
            _stage_words(self, source, rows, columns, self._width, self._factor, adjust)

    def prefetch(self, row: Index, panels: int) -> None:
        """Start to bring a row of the first panels into L1."""
        for column in range(0, panels * self._width, self._width):
            self[row, column].prefetch()

    def panel(self, column: Index) -> Tensor:
        return Tensor(self._memory[0, column].pointer, self.dtype, (self._width, 1))

    def __getitem__(self, position: tuple[Index, Index]) -> Place:
        return Place(self._memory[position].pointer, self.dtype, 1)


def runs_down_columns(matrix: Tensor) -> bool:
    return is_known(matrix.strides[0], 1) and not is_known(matrix.strides[1], 1)


def stage(
    target: Matrix,
    source: Tensor,
    rows: Index,
    columns: Index,
    width: int,
    adjust: Adjustment = lambda value: value,
) -> None:
    """target[i, j] = adjust(source[i, j] in the target's dtype), read along the contiguous axis.

    Whole vectors are stored, so the target's rows must have room for them.
    """
    if runs_down_columns(source):
        stage_transposed(target, lambda column: source.T[column], columns, rows, width, adjust)
        return
    for row in loop(0, rows):
        for column, lanes in vectors(0, columns, width):
            source[row + PREFETCH_ROWS_AHEAD, column].prefetch()
            target[row, column].store(adjust(source[row, column].load(lanes).to(target.dtype)))


def _stage_words(
    target: Matrix,
    source: Tensor,
    rows: Value,
    columns: Value,
    width: int,
    factor: DType,
    adjust: Adjustment,
) -> None:
    """Like `stage`, but several rows go into each word, with zeros for those past the last."""
    depth = target.dtype.itemsize // factor.itemsize
    group = target.dtype if source.dtype.bits == factor.bits else DType.uint16

    def groups_of(column: Value) -> Tensor:
        return Tensor(source.T[column].pointer, group, [1])

    def as_words(groups: Value) -> Value:
        return adjust(groups.to(group).bits_as(source.dtype).to(factor)).bits_as(target.dtype)

    def bits(row: Value, column: Index, lanes: Lanes) -> Value:
        source[row + depth * PREFETCH_ROWS_AHEAD, column].prefetch()
        values = adjust(source[smaller(row, rows - 1), column].load(lanes).to(factor))
        unsigned = values.bits_as(DType.uint8 if factor.bits == 8 else DType.uint16)
        return where(row < rows, unsigned.to(DType.uint32), 0)

    transposed_rows: Index = 0
    if runs_down_columns(source):
        stage_transposed(target, groups_of, columns, divided(rows, depth), width, as_words)
        transposed_rows = rows & -depth
    for row in loop(transposed_rows, rows, depth):
        for column, lanes in vectors(0, columns, width):
            parts = (bits(row + i, column, lanes) << i * factor.bits for i in range(depth))
            words = functools.reduce(operator.or_, parts)
            target[divided(row, depth), column].store(words.bits_as(target.dtype))


def stage_transposed(
    target: Matrix,
    line: Callable[[Value], Tensor],
    lines: Index,
    length: Index,
    width: int,
    adjust: Adjustment = lambda value: value,
) -> None:
    """Like `stage`, with target[j, i] from line(i)[j]. The last line repeats to fill a vector."""

    def read(place: Place, count: int) -> Value:
        return adjust(place.load(Lanes(count)).to(target.dtype))

    whole = length - (length & (width - 1))
    for first in loop(0, lines, width):
        sources = [line(smaller(first + lane, lines - 1)) for lane in range(width)]
        for start in loop(0, whole, width):
            square = [read(source[start], width) for source in sources]
            for offset, vector in enumerate(transposed(square)):
                target[start + offset, first].store(vector)
        for lane in loop(0, width):
            source = line(smaller(first + lane, lines - 1))
            for position in loop(whole, length):
                vector_lanes = Tensor(target[position, first].pointer, target.dtype, [1])
                vector_lanes[lane].store(read(source[position], 1))
