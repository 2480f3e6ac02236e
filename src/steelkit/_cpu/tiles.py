"""The parts that products and attention are built from: packing, and tiles of registers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from steelkit._cpu.simd import (
    Index,
    Lanes,
    Place,
    Tensor,
    Value,
    Variable,
    constant,
    fma,
    loop,
    scratch,
    smaller,
    vectors,
    where,
)
from steelkit._cpu.simd.function import current
from steelkit._cpu.simd.memory import is_known
from steelkit._cpu.simd.target import CACHE_LINE_BYTES
from steelkit._cpu.simd.values import intrinsic, powers_of_two_below
from steelkit._dtypes import DType
from steelkit._integers import ceil_div

Tile: TypeAlias = list[list[Variable]]
Adjustment: TypeAlias = Callable[[Value], Value]

MAX_ROWS = 8  # of a tile of registers

_PANEL_GAP = 5  # rows, which keep neighbouring panels in different cache sets
_PREFETCH_ROWS_AHEAD = 4  # since a hardware prefetcher cannot foresee where rows start


class Matrix(Protocol):
    """Memory that is indexed by a row and by the first column of a vector."""

    dtype: DType

    def __getitem__(self, position: tuple[Index, Index], /) -> Place: ...


def padded(columns: int, dtype: DType) -> int:
    """A row length of an odd number of cache lines, so that rows fall in different cache sets."""
    line = CACHE_LINE_BYTES // dtype.itemsize
    return (ceil_div(columns, line) | 1) * line


def zero_tile(rows: int, columns: int, dtype: DType, width: int) -> Tile:
    return [[Variable(constant(0, dtype, width)) for _ in range(columns)] for _ in range(rows)]


def cells(tile: Tile, matrix: Tensor, width: int) -> list[tuple[Place, Variable]]:
    """Each register of a tile, with its place in a matrix."""
    return [
        (matrix[i, j * width], cell) for i, row in enumerate(tile) for j, cell in enumerate(row)
    ]


def first_rows(matrix: Tensor, count: int) -> list[Tensor]:
    return [matrix[row] for row in range(count)]


def add_outer_product(tile: Tile, left: Iterable[Value], right: Sequence[Value]) -> None:
    """tile[i][j] += left[i] * right[j]. A generator's loads take turns in one register."""
    for row, x in zip(tile, left, strict=True):
        for cell, y in zip(row, right, strict=True):
            cell.value = fma(x, y, cell.value)


def add_products(tile: Tile, a: Sequence[Tensor], b: Matrix, k: Index) -> None:
    """tile[i][j] += a[i][k] * b[k, j], with vectors along the rows of b."""
    width = tile[0][0].width
    right = [b[k, column * width].load(Lanes(width)) for column in range(len(tile[0]))]
    add_outer_product(tile, (line[k].load() for line in a), right)


def product(
    a: Tensor, b: Tensor, start: Index, stop: Index, rows: int, columns: int, width: int
) -> Tile:
    """The first rows and vectors of a[:, start:stop] @ b[start:stop]."""
    tile = zero_tile(rows, columns, b.dtype, width)
    for k in loop(start, stop):
        add_products(tile, first_rows(a, rows), b, k)
    return tile


def add_product(
    sums: Tensor, a: Tensor, b: Tensor, rows: Sequence[Index], steps: Sequence[Index], columns: int
) -> None:
    """sums[rows] += a[rows, steps] @ b[steps], where those are each a start and a stop.

    It works in whole vectors, and in whole register tiles, which are shaped to fit `columns`.
    """
    target = current().target
    width, count = target.lanes(b.dtype), ceil_div(columns, target.lanes(b.dtype))
    most_cells = 24 if target.vector_registers >= 32 else 12
    size = ceil_div(count, ceil_div(count, 5 if target.vector_registers >= 32 else 3))
    whole = count - count % size
    for start, stop, length in [(0, whole, size), (whole, count, count - whole)]:
        height = MAX_ROWS if MAX_ROWS * length <= most_cells else MAX_ROWS // 2
        for column in loop(start * width, stop * width, size * width) if start < stop else ():
            for row in loop(rows[0], rows[1], height):
                tile = product(a[row:], b[:, column:], steps[0], steps[1], height, length, width)
                for place, cell in cells(tile, sums[row:, column:], width):
                    place.store(place.load(Lanes(width)) + cell.value)


def clear(matrix: Tensor, rows: Index, columns: int, width: int) -> None:
    for row in loop(0, rows):
        for column, lanes in vectors(0, columns, width):
            matrix[row, column].store(constant(0, matrix.dtype, width), lanes)


class Panels:
    """A matrix in scratch memory, as columns one vector wide, each of which is contiguous."""

    def __init__(self, memory: Tensor, width: int) -> None:
        self.dtype, self._memory, self._width = memory.dtype, memory, width

    @staticmethod
    def allocate(dtype: DType, rows: int, columns: int, width: int) -> "Panels":
        height = rows + _PANEL_GAP
        memory = scratch(dtype, height * columns)
        return Panels(Tensor(memory.pointer, dtype, (width, height)), width)

    def starting_at(self, row: Index, column: Index) -> "Panels":
        return Panels(self._memory[row:, column:], self._width)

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


def pack(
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
        pack_transposed(target, lambda column: source.T[column], columns, rows, width, adjust)
        return
    for row in loop(0, rows):
        for column, lanes in vectors(0, columns, width):
            source[row + _PREFETCH_ROWS_AHEAD, column].prefetch()
            target[row, column].store(adjust(source[row, column].load(lanes).to(target.dtype)))


def pack_transposed(
    target: Matrix,
    line: Callable[[Value], Tensor],
    lines: Index,
    length: Index,
    width: int,
    adjust: Adjustment,
) -> None:
    """Like `pack`, with target[j, i] from line(i)[j]. The last line repeats to fill a vector."""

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


def _exchange(x: Value, y: Value, size: int) -> tuple[Value, Value]:
    """Swap the odd groups of `size` lanes in x with the even groups in y."""
    width = x.width
    evens = [width + lane - size if lane & size else lane for lane in range(width)]
    return _fenced(x.shuffle(evens, y)), _fenced(x.shuffle([pick + size for pick in evens], y))


def _fenced(vector: Value) -> Value:
    """Hides a shuffle from LLVM, which would spend long on trying to merge it with the next."""
    can_fence = vector.dtype in (DType.float32, DType.float64)
    return intrinsic("arithmetic.fence", vector) if can_fence else vector


def transposed(square: Sequence[Value]) -> list[Value]:
    rows = list(square)
    for size in powers_of_two_below(len(rows)):
        for upper in (row for row in range(len(rows)) if not row & size):
            rows[upper], rows[upper + size] = _exchange(rows[upper], rows[upper + size], size)
    return rows


def sum_each(square: Sequence[Value]) -> Value:
    """The vector whose lane i is the sum of the lanes of square[i]: half a transpose's work."""
    rows = list(square)
    for size in powers_of_two_below(len(rows)):
        pairs = (_exchange(x, y, size) for x, y in zip(rows[::2], rows[1::2], strict=True))
        rows = [evens + odds for evens, odds in pairs]
    return rows[0]


def zeroed(loaded: Sequence[Value], lanes: Lanes) -> list[Value]:
    """The vectors with zeros in the lanes that do not exist, ready for a dot product."""
    return [vector if lanes.valid is None else where(lanes.mask(), vector, 0) for vector in loaded]
