"""Blocks of a batch of matrices: loading them, multiplying them, and the order to take them in.

A batch is a TMA descriptor or a `Matrices`. Either way a block reads as zero past the edges.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.functions import fused_multiply_add
from steelkit._backends.cuda.portable.operands import along, offset
from steelkit._backends.cuda.versions import hide_origin

# Rounds to the nearest, but never up to infinity. `cvt.rna`, which Triton's own "tf32x3" uses, does
# that to the largest floats. 0x1000 is half of TF32's last place.
ROUND_TO_TF32 = tl.constexpr("""{
    .reg .pred has_room;
    .reg .b32 size, bits;
    abs.f32 size, $1;
    setp.lt.f32 has_room, size, 0f7F7FF000;
    mov.b32 bits, $1;
    @has_room add.u32 bits, bits, 0x1000;
    and.b32 $0, bits, 0xFFFFE000;
}""")


class Matrices(NamedTuple):
    base: Any
    batch_strides: Any
    row_stride: Any
    column_stride: Any
    rows: Any
    columns: Any


class Arithmetic(NamedTuple):
    operand: Any  # the dtype that both blocks are given
    accumulator: Any
    precision: str  # of float32 operands: "ieee", "tf32" or "tf32x3"


@triton.jit
def load_block(
    matrices,
    batch,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """The block at (row, column) of the matrices, or of their transposes."""
    if TRANSPOSED:
        return tl.trans(load_block(matrices, batch, column, row, COLUMNS, ROWS, False))
    elif isinstance(matrices, tl.tensor_descriptor):
        return matrices.load(corner(matrices, batch, row, column)).reshape(ROWS, COLUMNS)
    else:
        rows = along(row, ROWS, 0)
        columns = along(column, COLUMNS, 1)
        matrix = matrices.base + offset(batch, matrices.batch_strides)
        pointers = matrix + rows * matrices.row_stride + columns * matrices.column_stride
        return tl.load(pointers, (rows < matrices.rows) & (columns < matrices.columns), other=0)


@triton.jit
def corner(descriptor, batch, row, column):
    """A block's coordinates in a descriptor, where a broadcast batch axis has size 1."""
    coordinates = ()
    for axis in tl.static_range(len(batch)):
        coordinates = coordinates + (tl.minimum(batch[axis], descriptor.shape[axis] - 1),)
    return [tl.cast(coordinate, tl.int32) for coordinate in coordinates + (row, column)]


@triton.jit
def multiply_add(a, b, accumulator, ARITHMETIC: Arithmetic, MIRRORED: tl.constexpr = False):
    """accumulator + a @ b. If MIRRORED, it is rounded exactly as (b.T @ a.T).T would be."""
    a, b = _convert(a, ARITHMETIC.operand), _convert(b, ARITHMETIC.operand)
    if ARITHMETIC.precision == "tf32x3":
        return _in_three_parts(a, b, MIRRORED) + accumulator
    elif (
        a.dtype.is_fp8()
    ):  # Hopper keeps some 14 bits of their sums, so each step's are added apart
        return tl.dot(a, b, accumulator, max_num_imprecise_acc=a.shape[1])
    elif accumulator.dtype.is_int() != a.dtype.is_int():
        tl.static_assert(a.shape[1] * 255 * 255 < 1 << 24)  # so float32 holds a step's sums exactly
        return tl.dot(a, b).to(accumulator.dtype) + accumulator
    else:
        precision: tl.constexpr = ARITHMETIC.precision
        return tl.dot(a, b, accumulator, precision, out_dtype=ARITHMETIC.accumulator)


@triton.jit
def scale_and_add(accumulator, factor, a, b, ARITHMETIC: Arithmetic):
    """accumulator * factor + a @ b, with an FMA even where contraction is turned off."""
    if ARITHMETIC.precision == "tf32x3":
        a, b = _convert(a, ARITHMETIC.operand), _convert(b, ARITHMETIC.operand)
        return fused_multiply_add(accumulator, factor, _in_three_parts(a, b, False))
    else:
        return multiply_add(a, b, accumulator * factor, ARITHMETIC)


@triton.jit
def _in_three_parts(a, b, MIRRORED: tl.constexpr):
    """Each factor is a TF32 head and a TF32 tail. Only the product of the tails is left out."""
    a_head, a_tail = _head_and_tail(a)
    b_head, b_tail = _head_and_tail(b)  # doing this between the products would cost 6%
    if MIRRORED:
        with_tails = tl.dot(a_tail, b_head, tl.dot(a_head, b_tail, None, "tf32"), "tf32")
    else:
        with_tails = tl.dot(a_head, b_tail, tl.dot(a_tail, b_head, None, "tf32"), "tf32")
    # An infinity's tail is NaN. The heads alone give the right infinity or NaN.
    return tl.dot(a_head, b_head, tl.where(with_tails != with_tails, 0.0, with_tails), "tf32")


@triton.jit
def _head_and_tail(block):
    head = tl.inline_asm_elementwise(ROUND_TO_TF32, "=r,r", [block], tl.float32, True, 1)
    return head, block - head


@triton.jit
def _convert(block, DTYPE: tl.constexpr):
    return block if block.dtype == DTYPE or DTYPE.is_fp8() else hide_origin(block.to(DTYPE))


@triton.jit
def swizzled(number, rows, columns, group):
    """The row and column of a tile, going column by column through each `group` of rows.

    Tiles that run at the same time then share a few rows and a few columns, which stay in L2.
    """
    top = number // (group * columns) * group
    height = tl.minimum(rows - top, group)
    within = number - top * columns
    return top + within % height, within // height
