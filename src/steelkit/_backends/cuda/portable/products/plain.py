"""The loader of an operand that holds its values as they are.

A loader is a tuple of the operand's arrays and constants, with a function among them:
`loader.load(loader, batch, row, column, ROWS, COLUMNS, ARITHMETIC)` returns a block of values, with
zeros past the edges. Kernels know nothing else about a format.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.matrices import Arithmetic, load_block


@triton.jit
def _load(self, batch, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, _: Arithmetic):
    return load_block(self.matrices, batch, row, column, ROWS, COLUMNS, self.is_transposed)


class PlainLoader(NamedTuple):
    matrices: Any
    is_transposed: Any  # a constant
    load: Any = _load
