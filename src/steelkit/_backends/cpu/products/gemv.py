"""What `gemv_dot` and `gemv_axpy` share. Both give out = epilogue(a @ b) for a few rows of `a`.

Each element of `b` is used so few times that staging would not pay, so it is read in place, in
several streams, and the loader converts it in registers. Dead blocks are never read, and the bits
do not depend on how the columns are shared out.
"""

from collections.abc import Iterator

from steelkit._backends.cpu.products.work_tiles import WorkTile
from steelkit._backends.simd.control import loop
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Index, Value, constant, smaller
from steelkit._integers import round_up

MAX_ROWS = 8


def fill_with_zeros(matrix: Tensor, rows: Index, columns: Value, width: int) -> None:
    """In whole vectors, so the rows must have room for them."""
    for row in loop(0, rows):
        for column in loop(0, columns, width):
            matrix[row, column].store(constant(0, matrix.dtype, width))


def rows_of_a(work: WorkTile, mr: int) -> Iterator[tuple[Value, Tensor]]:
    """Each row and its number. The last is repeated to fill a group."""
    for row in loop(0, round_up(work.rows, mr)):
        yield row, work.a[smaller(row, work.rows - 1)]
