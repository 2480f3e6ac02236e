"""The dtypes and the precision in which the tensor cores multiply."""

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._ir.dtypes import DType
from steelkit._ir.view import View

# A tf32x3 product is off by a few float32 roundings, which only a longer sum's own errors hide.
LEAST_TF32X3_K = 64


def choose_arithmetic(
    views: list[View], accumulator: DType, k: int, hardware: Hardware, allow_tf32: bool = False
) -> Arithmetic:
    dtypes = {view.dtype for view in views}
    if dtypes == {DType.int8}:
        return Arithmetic(DType.int8, accumulator, "ieee")
    if accumulator is DType.int32:  # Triton has no dot of unsigned bytes, but float16 holds them
        return Arithmetic(DType.float16, accumulator, "ieee")
    half = DType.bfloat16 if DType.bfloat16 in dtypes else DType.float16  # either holds a float8
    dtypes = {half if dtype.is_float8 else dtype for dtype in dtypes}
    first, *rest = dtypes
    operand = first if first.is_float and not rest else accumulator
    if operand is not DType.float32:
        return Arithmetic(operand, accumulator, "ieee")
    # TF32 holds every half exactly.
    if allow_tf32 or all(view.dtype.is_half or view.dtype.bits == 8 for view in views):
        return Arithmetic(operand, accumulator, "tf32")
    in_three_parts = hardware.has_fast_tf32 and k >= LEAST_TF32X3_K
    return Arithmetic(operand, accumulator, "tf32x3" if in_three_parts else "ieee")


def needs_column_major(arithmetic: Arithmetic, hardware: Hardware) -> bool:
    """Whether `b` must be column-major. On sm_90, wgmma can transpose only halves."""
    is_other = arithmetic.precision != "ieee" or arithmetic.operand.bits == 8
    return is_other and hardware.capability == 90
