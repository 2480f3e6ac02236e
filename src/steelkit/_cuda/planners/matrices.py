"""Batches of matrices as the tensor-core kernels take them, and the arithmetic used on them."""

from dataclasses import replace

from steelkit._arrays.view import View, merge_axes
from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.matrices import Arithmetic, Matrices
from steelkit._cuda.plan import Descriptor, Plan
from steelkit._cuda.planners.elementwise import plan_map
from steelkit._cuda.planners.operands import (
    distance,
    extent,
    is_vectorised,
    stride_of,
    vector_width,
)
from steelkit._dtypes import DType
from steelkit._expr.graph import identity_graph
from steelkit._integers import round_up
from steelkit._problems import MapProblem

LEAST_BLOCK = 16  # the tensor cores' shortest side

_MAX_TMA_RANK = 5
_MAX_TMA_SIZE = 1 << 31
_MAX_TMA_STRIDE_BYTES = 1 << 40

# A tf32x3 product is off by a few float32 roundings, which only a longer sum's own errors hide.
_LEAST_TF32X3_DEPTH = 64


def choose_arithmetic(
    views: list[View], accumulator: DType, depth: int, hardware: Hardware, allow_tf32: bool = False
) -> Arithmetic:
    dtypes = {view.dtype for view in views}
    operand = dtypes.pop() if len(dtypes) == 1 and views[0].dtype.is_float else accumulator
    if operand is not DType.float32:
        return Arithmetic(operand, accumulator, "ieee")
    # TF32 holds every half exactly.
    if allow_tf32 or all(view.dtype.is_half or view.dtype.bits == 8 for view in views):
        return Arithmetic(operand, accumulator, "tf32")
    in_three_parts = hardware.has_fast_tf32 and depth >= _LEAST_TF32X3_DEPTH
    return Arithmetic(operand, accumulator, "tf32x3" if in_three_parts else "ieee")


def is_transposed(view: View) -> bool:
    """Whether the matrices are column-major, or more nearly so than row-major."""
    return distance(view, -2) < distance(view, -1)


def can_describe(view: View, hardware: Hardware) -> bool:
    """Whether TMA can move blocks of these row-major matrices."""
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return (
        hardware.has_tma
        and view.dtype.is_float
        and is_vectorised(view)
        and view.rank <= _MAX_TMA_RANK
        and max(view.shape) < _MAX_TMA_SIZE
        and all(0 <= stride < _MAX_TMA_STRIDE_BYTES for stride in strides)
        and view.strides[-2] >= view.shape[-1]
    )


def matrices_argument(
    plan: Plan, view: View, block: tuple[int, int], *, use_tma: bool, may_copy: bool
) -> Descriptor | Matrices:
    """For `load_block`, which must be told whether the view `is_transposed`."""
    if is_transposed(view):
        view, block = view.transpose(), (block[1], block[0])
    has_wide_loads = is_vectorised(view) and view.shape[-1] % vector_width(view) == 0
    if may_copy and not has_wide_loads and not (use_tma and can_describe(view, plan.hardware)):
        view = _aligned_copy(plan, view, use_tma)
    if use_tma and can_describe(view, plan.hardware):
        return Descriptor(view, block)
    *batch_strides, row_stride, column_stride = (stride_of(view, axis) for axis in range(view.rank))
    columns = extent(view.shape[-1], vector_width(view))
    return Matrices(view, tuple(batch_strides), row_stride, column_stride, view.shape[-2], columns)


def _aligned_copy(plan: Plan, view: View, use_tma: bool) -> View:
    """With rows padded to whole vectors. Narrow loads cannot be pipelined, and cost far more."""
    *batch, (rows, _), (columns, _) = view.axes()
    stored = (*(size if stride else 1 for size, stride in batch), rows)
    padded = (*stored, round_up(columns, vector_width(view)))

    def trimmed(whole: View) -> View:
        return replace(whole, shape=(*stored, columns))

    # TMA stops at a row's end. A wide load takes the padding too, which must then be zeros.
    for_tma = use_tma and can_describe(View.contiguous(0, view.dtype, padded), plan.hardware)
    copy = plan.allocate(padded, view.dtype, zeroed=not for_tma and padded[-1] > columns)
    source, target = merge_axes([trimmed(view), trimmed(copy)], 0, view.rank)
    plan_map(plan, MapProblem(identity_graph([view.dtype]), (source,), (target,)))
    readable = trimmed(copy) if for_tma else copy
    return readable.broadcast_to((*view.shape[:-1], readable.shape[-1]))
