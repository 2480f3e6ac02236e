"""Letting vectors run along the rows of matrices that are contiguous down their columns.

Loading each lane apart takes a cycle an element, and many more if the stride is a power of two. So
a tile of such a matrix is transposed into scratch, or out of it, in squares of registers.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.transposes import transposed
from steelkit._backends.simd.control import Lanes, loop, when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Source, Tensor, is_known, scratch
from steelkit._backends.simd.values import Value, smaller
from steelkit._ir.view import Operand, View

TILE_SIDE = 64
_SQUARE_SIDES = (8, 4, 1)  # larger squares take more shuffles for each element


def is_contiguous_across(operand: Operand, axis: int, other_axis: int) -> bool:
    """Whether vectors along `axis` would be strided, and those along `other_axis` would not."""
    if not isinstance(operand, View):
        return False
    return operand.strides[other_axis] == 1 and abs(operand.strides[axis]) > 1


def needs_transposing(matrix: Source) -> bool:
    """`is_contiguous_across`, as a kernel sees it. It may have reversed the rows."""
    if not isinstance(matrix, Tensor) or isinstance(matrix.strides[1], int):
        return False
    return is_known(matrix.strides[0], 1) or is_known(matrix.strides[0], -1)


@contextlib.contextmanager
def row_major(
    inputs: Sequence[Source], outputs: Sequence[Tensor], rows: Value, columns: Value
) -> Iterator[tuple[list[Source], list[Tensor]]]:
    """The matrices, with scratch for those that need it. Then no side may exceed TILE_SIDE."""

    def stand_in(matrix: Any) -> Any:
        if not needs_transposing(matrix):
            return matrix
        return scratch(matrix.dtype, TILE_SIDE, padded(TILE_SIDE, matrix.dtype))

    sources, targets = [*map(stand_in, inputs)], [*map(stand_in, outputs)]
    for matrix, tile in zip(inputs, sources, strict=True):
        if tile is not matrix and isinstance(matrix, Tensor):
            _copy_transposed(tile, matrix.T, columns, rows)
    yield sources, targets
    for matrix, tile in zip(outputs, targets, strict=True):
        if tile is not matrix:
            _copy_transposed(matrix.T, tile, rows, columns)


def _copy_transposed(target: Tensor, source: Tensor, rows: Value, columns: Value) -> None:
    """target[j, i] = source[i, j]. The last squares overlap their neighbours, so none is ragged."""
    sides = [side for side in _SQUARE_SIDES if side <= current().target.lanes(source.dtype)]
    shortest = smaller(rows, columns)
    for side, too_long in zip(sides, [TILE_SIDE + 1, *sides], strict=False):
        with when((shortest >= side) & (shortest < too_long)):
            for top in _overlapping(rows, side):
                for left in _overlapping(columns, side):
                    square = [source[top + at, left].load(Lanes(side)) for at in range(side)]
                    for at, vector in enumerate(transposed(square)):
                        target[left + at, top].store(vector)


def _overlapping(size: Value, side: int) -> Iterator[Value]:
    for start in loop(0, size, side):
        yield smaller(start, size - side)
