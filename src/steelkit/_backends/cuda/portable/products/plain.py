"""The loader of an operand that holds its values as they are.

A loader is a tuple of the operand's arrays and constants, with a function among them:
`loader.load(loader, batch, row, column, ROWS, COLUMNS, ARITHMETIC)` returns a block of values, with
zeros past the edges. Kernels know nothing else about a format.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.float8 import from_float8
from steelkit._backends.cuda.portable.matrices import Arithmetic, load_block


@triton.jit
def _load(
    self, batch, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ARITHMETIC: Arithmetic
):
    block = load_block(self.matrices, batch, row, column, ROWS, COLUMNS, self.is_transposed)
    if self.float8 is None:
        return block
    elif ARITHMETIC.operand.is_fp8():
        return block.to(self.float8, bitcast=True)
    else:
        return from_float8(block, self.float8)


class PlainLoader(NamedTuple):
    matrices: Any
    is_transposed: Any  # a constant
    float8: Any  # the dtype, if the matrices' bytes are of one
    load: Any = _load
