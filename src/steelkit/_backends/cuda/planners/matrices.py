"""Batches of matrices as arguments of the tensor-core kernels, copied first where that pays."""

from dataclasses import replace

from steelkit._backends.cuda.hardware import (
    LINE_BYTES,
    MAX_TMA_RANK,
    SECTOR_BYTES,
    VECTOR_BYTES,
    Hardware,
)
from steelkit._backends.cuda.plan import Descriptor, Plan
from steelkit._backends.cuda.planners.elementwise import plan_map, plan_zeros
from steelkit._backends.cuda.planners.operands import (
    distance,
    extent,
    is_vectorised,
    stride_of,
    vector_width,
)
from steelkit._backends.cuda.portable.matrices import Matrices
from steelkit._integers import round_up
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import MapProblem
from steelkit._ir.view import View, merge_axes

LEAST_BLOCK = 16  # the tensor cores' shortest side

_MAX_TMA_SIZE = 1 << 31
_MAX_TMA_STRIDE_BYTES = 1 << 40

# Narrow loads are not pipelined, and rows that split sectors cost a third more.
_LEAST_REUSE_TO_COPY = 256
_LEAST_REUSE_TO_PAD = 2560


def is_transposed(view: View) -> bool:
    """Whether the matrices are column-major, or more nearly so than row-major."""
    return distance(view, -2) < distance(view, -1)


def has_wide_rows(view: View) -> bool:
    """Whether the matrices, row-major or column-major, can be loaded in whole vectors."""
    view = view.transpose() if is_transposed(view) else view
    return is_vectorised(view) and view.shape[-1] % vector_width(view) == 0


def can_describe(view: View, hardware: Hardware) -> bool:
    """Whether TMA can move blocks of these row-major matrices."""
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return (
        hardware.has_tma
        and view.dtype.is_float
        and is_vectorised(view)
        and view.rank <= MAX_TMA_RANK
        and all(size < _MAX_TMA_SIZE for size in view.shape)
        and all(0 <= stride < _MAX_TMA_STRIDE_BYTES for stride in strides)
        and view.strides[-2] >= view.shape[-1]
    )


def can_store_by_tma(view: View, hardware: Hardware) -> bool:
    """TMA stores whole vectors, so a row must not end inside one."""
    return can_describe(view, hardware) and view.shape[-1] % vector_width(view) == 0


def reaches_tma(view: View, reuse: int, hardware: Hardware, column_major: bool = False) -> bool:
    """Whether TMA can load what `in_fast_layout` gives, or its transpose."""
    by_rows = view.transpose() if column_major or is_transposed(view) else view
    if reuse >= _LEAST_REUSE_TO_COPY and (is_transposed(by_rows) or not has_wide_rows(by_rows)):
        padded = (*by_rows.shape[:-1], round_up(by_rows.shape[-1], vector_width(view)))
        by_rows = View.contiguous(0, view.dtype, padded)
    return can_describe(by_rows, hardware)


def in_fast_layout(
    plan: Plan,
    view: View,
    reuse: int,
    *,
    use_tma: bool,
    column_major: bool = False,
    has_slack: bool = False,
) -> View:
    """The matrices, or a copy that loads faster, if `reuse` uses of each element pay for it.

    An operand `has_slack` if it is the smaller part of a step's loads. Its rows may split sectors.
    """
    if reuse < _LEAST_REUSE_TO_COPY:
        return view
    transposed = column_major or is_transposed(view)
    by_rows = view.transpose() if transposed else view
    loads_wide = has_wide_rows(by_rows) or (use_tma and can_describe(by_rows, plan.hardware))
    splits_sectors = by_rows.strides[-2] * view.dtype.itemsize % SECTOR_BYTES != 0
    is_slow = splits_sectors and reuse >= _LEAST_REUSE_TO_PAD and not has_slack
    if loads_wide and not is_slow and not is_transposed(by_rows):
        return view
    copy = padded_copy(plan, by_rows, use_tma)
    return copy.transpose() if transposed else copy


def padded_copy(plan: Plan, view: View, use_tma: bool) -> View:
    rows, columns = view.shape[-2:]
    stored = (*view.without_repeats().shape[:-2], rows)
    unit_bytes = LINE_BYTES if columns * view.dtype.itemsize > LINE_BYTES else VECTOR_BYTES
    padded = (*stored, round_up(columns, unit_bytes // view.dtype.itemsize))

    def trimmed(whole: View) -> View:
        return replace(whole, shape=(*stored, columns))

    # TMA stops at a row's end. A wide load takes the padding too, which must then be zeros.
    for_tma = use_tma and can_describe(View.contiguous(0, view.dtype, padded), plan.hardware)
    needs_zeros = not for_tma and padded[-1] > columns
    copy = (plan_zeros if needs_zeros else Plan.temporary)(plan, padded, view.dtype)
    source, target = merge_axes([trimmed(view), trimmed(copy)], 0, view.rank)
    plan_map(plan, MapProblem(identity_graph([view.dtype]), (source,), (target,)))
    readable = trimmed(copy) if for_tma else copy
    return readable.broadcast_to((*view.shape[:-1], readable.shape[-1]))


def windows(matrices: View, height: int, unit: int = 1) -> View:
    """With a new batch axis, whose member w holds the rows before row `w * unit`.

    Rows before the first are never used. It is only for stores: a load that is out of bounds faults
    if the address that the descriptor starts at is not mapped.
    """
    *batch, (rows, stride), columns = matrices.axes()
    axes = [*batch, (rows // unit + 1, stride * unit), (height, stride), columns]
    return replace(matrices.with_axes(axes), offset=matrices.offset - height * stride)


def matrices_argument(
    view: View, block: tuple[int, int], hardware: Hardware, *, use_tma: bool
) -> Descriptor | Matrices:
    """For `load_block`, which must be told whether the view `is_transposed`."""
    if is_transposed(view):
        view, block = view.transpose(), (block[1], block[0])
    if use_tma and can_describe(view, hardware):
        return Descriptor(view, block)
    return pointer_matrices(view)


def pointer_matrices(view: View) -> Matrices:
    width, (rows, columns) = vector_width(view), view.shape[-2:]
    batch_strides = tuple(extent(stride, width) for stride in view.strides[:-2])
    strides = stride_of(view, -2), stride_of(view, -1)
    return Matrices(view, batch_strides, *strides, rows, extent(columns, width))
