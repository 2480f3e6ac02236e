"""out = source, with each step of the depth in the order in which `unpacking` gives its weights.

A program copies one step of some rows, with zeros past their end. Bound by memory bandwidth, or
for a few rows by the time of a launch.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from steelkit._backends.cuda.portable.matrices import load_block
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    at,
    below,
    digits,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._backends.cuda.sm90.products.unpacking import QUARTERS


@triton.jit
def shuffle_depth(
    source, out, batch_shape, steps, PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    """A unit has so many PAIRS of codes."""
    gdc_launch_dependents()  # at once: this copy is too short to hide the product's start
    follow_earlier_kernels()
    program = tl.program_id(0).to(steps.dtype)
    matrix, down, step = digits(program, (tl.cdiv(source.rows, ROWS), steps))
    batch = unravel(matrix, batch_shape)
    block = load_block(source, batch, down * ROWS, step * DEPTH, ROWS, DEPTH, False)
    by_half = block.reshape(ROWS, QUARTERS, DEPTH // (QUARTERS * 2 * PAIRS), 2, PAIRS)
    rows = below(along(down * ROWS, ROWS, 0), source.rows)
    groups = (Positions(batch, True), rows, at(along(step * DEPTH, DEPTH, 1)))
    store(out, groups, by_half.permute(0, 2, 4, 1, 3).reshape(ROWS, DEPTH))
