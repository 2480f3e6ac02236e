"""The loader that a kernel gets for each operand. See also `sm90_weights`."""

from dataclasses import replace

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Constant
from steelkit._backends.cuda.planners.arithmetic import choose_arithmetic
from steelkit._backends.cuda.planners.matrices import (
    is_transposed,
    matrices_argument,
    pointer_matrices,
)
from steelkit._backends.cuda.planners.operands import strided
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.products.block_scales import BlockScales
from steelkit._backends.cuda.portable.products.packed import PackedLoader, unit_words
from steelkit._backends.cuda.portable.products.plain import PlainLoader
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import Format
from steelkit._ir.problems import ProductProblem
from steelkit._ir.problems.products import SCALED_BLOCK
from steelkit._ir.view import View

LEAST_DECODED = 32  # of a block's sides: a whole number of words, for codes of any size


def arithmetic_of(problem: ProductProblem, hardware: Hardware) -> Arithmetic:
    if suits_float8_tensor_cores(problem, hardware):
        return Arithmetic(problem.a.dtype, problem.accumulator, "ieee")
    views, k = [problem.a, replace(problem.b, dtype=decoded_dtype(problem))], problem.sizes[2]
    return choose_arithmetic(views, problem.accumulator, k, hardware, problem.allow_tf32)


def suits_float8_tensor_cores(problem: ProductProblem, hardware: Hardware) -> bool:
    """Triton cannot select between float8 blocks, as a segment's ragged end would need."""
    are_float8 = problem.a.dtype.is_float8 and problem.b.dtype.is_float8
    return are_float8 and hardware.has_float8 and problem.schedule is None


def decoded_dtype(problem: ProductProblem) -> DType:
    """Affine weights are rounded to the dtype of `a` if all have it. A half holds the others."""
    packed, like = problem.b_format, problem.a.dtype
    if packed is None:
        return problem.b.dtype
    if packed.encoding.is_affine:
        return like if all(x.dtype is like for x in packed.arrays) else problem.accumulator
    fits_float16 = like is DType.float16 and packed.encoding.scales == "e4m3"
    return like if fits_float16 else DType.bfloat16


def portable_loader(
    view: View, packed: Format | None, block: tuple[int, int], hardware: Hardware, use_tma: bool
) -> PlainLoader | PackedLoader:
    if packed is None:
        matrices = matrices_argument(view, block, hardware, use_tma=use_tma)
        float8 = Constant(view.dtype) if view.dtype.is_float8 else None
        return PlainLoader(matrices, Constant(is_transposed(view)), float8)
    constants = map(Constant, (*packed.encoding, packed.along_k))
    if packed.along_k:
        view, packed = view.transpose(), packed.transpose()
    (*rows, (length, stride)), unit = view.axes(), unit_words(packed.encoding.bits)
    units = [*rows, (length // unit, stride * unit)]
    words = tuple(pointer_matrices(view.narrow(-1, x, 1).with_axes(units)) for x in range(unit))
    return PackedLoader(words, tuple(map(pointer_matrices, packed.arrays)), *constants)


def scales_argument(problem: ProductProblem) -> BlockScales | None:
    if (scales := problem.scales) is None:
        return None
    views, rank = (scales.a, scales.b.transpose()), len(problem.batch_shape)
    a, b = (strided(view, rank, 1, 1, hints=False) for view in views)
    return BlockScales(
        a, b, ceil_div(problem.sizes[2], SCALED_BLOCK), Constant(columns_of_scale(problem))
    )


def columns_of_scale(problem: ProductProblem) -> int:
    """How many columns of a product with block scales are sure to share one."""
    assert problem.scales
    return problem.scales.columns if problem.scales.b.strides[-1] else SCALED_BLOCK
