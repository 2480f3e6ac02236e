"""Tiles of registers, in which products and attention keep their sums."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from steelkit._backends.simd.control import Lanes, loop, vectors
from steelkit._backends.simd.dots import Dot
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Place, Tensor, load_only_after
from steelkit._backends.simd.values import Index, Value, Variable, constant, fma, where
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType

Tile: TypeAlias = list[list[Variable]]
MultiplyAdd: TypeAlias = Callable[[Value, Value, Value], Value] | Dot

MAX_ROWS = 8  # of a tile of registers


class Matrix(Protocol):
    """Memory that is indexed by a row and by the first column of a vector."""

    dtype: DType

    def __getitem__(self, position: tuple[Index, Index], /) -> Place: ...


def zero_tile(rows: int, columns: int, dtype: DType, width: int) -> Tile:
    return [[Variable(constant(0, dtype, width)) for _ in range(columns)] for _ in range(rows)]


def cells(tile: Tile, matrix: Tensor) -> list[tuple[Place, Variable]]:
    """Each register of a tile, with its place in a matrix."""
    width = tile[0][0].width
    return [
        (matrix[i, j * width], cell) for i, row in enumerate(tile) for j, cell in enumerate(row)
    ]


def add_to(matrix: Tensor, tile: Tile) -> None:
    for place, cell in cells(tile, matrix):
        place.store(place.load(Lanes(cell.width)) + cell.value)


def fence(tile: Tile) -> None:
    """Keep LLVM from moving later loads above the tile's sums so far."""
    load_only_after([cell.value for row in tile for cell in row])


def first_rows(matrix: Tensor, count: int) -> list[Tensor]:
    return [matrix[row] for row in range(count)]


def add_outer_product(
    tile: Tile, left: Iterable[Value], right: Sequence[Value], multiply_add: MultiplyAdd = fma
) -> None:
    """tile[i][j] += left[i] * right[j]. If `left` is lazy, its loads share a register."""
    for row, x in zip(tile, left, strict=True):
        for cell, y in zip(row, right, strict=True):
            cell.value = multiply_add(x, y, cell.value)


def add_step(
    tile: Tile, a: Sequence[Tensor], b: Matrix, k: Index, multiply_add: MultiplyAdd = fma
) -> None:
    """tile[i][j] += a[i][k] * b[k, j], with vectors along the rows of b."""
    width = tile[0][0].width
    right = [b[k, column * width].load(Lanes(width)) for column in range(len(tile[0]))]
    add_outer_product(tile, (line[k].load() for line in a), right, multiply_add)


def product(
    a: Tensor, b: Tensor, start: Index, stop: Index, rows: int, columns: int, width: int
) -> Tile:
    """The first rows and vectors of a[:, start:stop] @ b[start:stop]."""
    tile = zero_tile(rows, columns, b.dtype, width)
    for k in loop(start, stop):
        add_step(tile, first_rows(a, rows), b, k)
    return tile


def add_product(
    sums: Tensor, a: Tensor, b: Tensor, rows: Sequence[Index], steps: Sequence[Index], columns: int
) -> None:
    """sums[rows] += a[rows, steps] @ b[steps], where those are each a start and a stop.

    It works in whole vectors, and in whole register tiles, which are shaped to fit `columns`.
    """
    target = current().target
    width = target.lanes(b.dtype)
    count = ceil_div(columns, width)
    most_cells = 24 if target.vector_registers >= 32 else 12
    size = ceil_div(count, ceil_div(count, 5 if target.vector_registers >= 32 else 3))
    whole = count - count % size
    for start, stop, length in [(0, whole, size), (whole, count, count - whole)]:
        height = MAX_ROWS if MAX_ROWS * length <= most_cells else MAX_ROWS // 2
        for column in loop(start * width, stop * width, size * width) if start < stop else ():
            for row in loop(rows[0], rows[1], height):
                tile = product(a[row:], b[:, column:], steps[0], steps[1], height, length, width)
                add_to(sums[row:, column:], tile)


def clear(matrix: Tensor, rows: Index, columns: int, width: int) -> None:
    for row in loop(0, rows):
        for column, lanes in vectors(0, columns, width):
            matrix[row, column].store(constant(0, matrix.dtype, width), lanes)


def zeroed(loaded: Sequence[Value], lanes: Lanes) -> list[Value]:
    """The vectors with zeros in the lanes that do not exist, ready for a dot product."""
    return [vector if lanes.valid is None else where(lanes.mask(), vector, 0) for vector in loaded]
