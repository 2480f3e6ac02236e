"""What `gemv_dot` and `gemv_axpy` share. Both give out = epilogue(a @ b) for a few rows of `a`.

Each element of `b` is used so few times that staging would not pay, so it is read in place, in
several streams, and widened or unpacked in registers. Vectors run along its contiguous axis, or
that of its codes. Dead blocks are never read, and the bits do not depend on how the columns are
shared out.
"""

from collections.abc import Iterator

from steelkit._backends.cpu.products.items import Product
from steelkit._backends.cpu.simd import Index, Tensor, Value, constant, loop, smaller
from steelkit._integers import round_up

MAX_ROWS = 8


def fill_with_zeros(matrix: Tensor, rows: Index, columns: Value, width: int) -> None:
    """In whole vectors, so the rows must have room for them."""
    for row in loop(0, rows):
        for column in loop(0, columns, width):
            matrix[row, column].store(constant(0, matrix.dtype, width))


def rows_of_a(product: Product, rows_at_once: int) -> Iterator[tuple[Value, Tensor]]:
    """Each row and its number. The last is repeated to fill a group."""
    for row in loop(0, round_up(product.rows, rows_at_once)):
        yield row, product.a[smaller(row, product.rows - 1)]
