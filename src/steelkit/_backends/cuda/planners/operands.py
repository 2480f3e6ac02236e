"""Views as kernel arguments, with what the compiler should know of their sizes and strides."""

import itertools
import math
from collections.abc import Iterable, Sequence

from steelkit._backends.cuda.hardware import VECTOR_BYTES
from steelkit._backends.cuda.plan import Constant, Multiple
from steelkit._backends.cuda.portable.operands import Strided, Table
from steelkit._integers import shared_factor
from steelkit._ir.view import Iota, Operand, Scalar, Shape, View


def largest(views: Iterable[View]) -> View:
    """The one with the most bytes to read. Its layout decides the shape of the tiles."""
    return max(views, key=lambda view: stored_size(view) * view.dtype.itemsize)


def stored_size(view: View) -> int:
    return view.without_repeats().size


def distance(view: View, axis: int) -> float:
    """How many bytes lie between neighbours along an axis. A broadcast one is never the nearest."""
    return abs(view.strides[axis]) * view.dtype.itemsize or math.inf


def vector_width(*views: View | Iota) -> int:
    """The most elements of any of these that one load can take."""
    return VECTOR_BYTES // min(view.dtype.itemsize for view in views)


def extent(size: int, width: int) -> Multiple:
    """A size or stride, with a hint of the largest factor that it shares with a vector `width`."""
    return Multiple(size, shared_factor(size, width))


def extents(shape: Shape, width: int) -> tuple[int | Multiple, ...]:
    """A group's shape. A vector can be cut only at the end of the last of several axes."""
    return (*shape[:-1], extent(shape[-1], width)) if len(shape) > 1 else shape


def divisor(count: int) -> int | Constant:
    """A count that is usually 1, in which case the kernel need not multiply or divide by it."""
    return Constant(1) if count == 1 else count


def stride_of(view: View | Iota, axis: int) -> Constant | Multiple:
    stride = view.strides[axis]
    return Constant(1) if stride == 1 else extent(stride, vector_width(view))


def strided(operand: Operand, *ranks: int, hints: bool = True) -> Strided:
    """An operand whose leading axes form groups of the given ranks.

    Turn `hints` off for an array that is too small to affect the speed, to save variants.
    """
    if isinstance(operand, Scalar):
        return Strided(operand, (), ())
    groups = itertools.starmap(range, itertools.pairwise(itertools.accumulate(ranks, initial=0)))

    def strides(axes: range) -> tuple[int | Constant | Multiple, ...]:
        plain = tuple(operand.strides[axis] for axis in axes)
        if not hints:
            return plain
        return tuple(stride_of(operand, axis) for axis in axes) if any(plain) else ()

    nested = tuple(map(strides, groups))
    nesting = tuple(Constant(len(group)) for group in nested)
    if isinstance(operand, Iota):
        return Strided(operand.offset, nested, (*nesting, Constant(operand.dtype)))
    return Strided(operand, nested, nesting)


def all_strided(operands: Sequence[Operand], *ranks: int) -> tuple[Strided, ...]:
    return tuple(strided(operand, *ranks) for operand in operands)


def table(operand: Operand) -> Table | Operand:
    if not isinstance(operand, View):
        return operand
    strides = (*operand.strides[:-1], *map(divisor, operand.strides[-1:]))
    return Table(operand, operand.shape, strides)


def load_width(view: View, axis: int) -> int:
    """How many elements along an axis one load can take, except at the end of the axis."""
    others = list(view.strides)
    is_contiguous = others.pop(axis) == 1
    if not (view.aligned and is_contiguous):
        return 1
    return min((shared_factor(x, vector_width(view)) for x in others), default=vector_width(view))


def is_vectorised(view: View) -> bool:
    """Whether every run along the last axis is contiguous, and starts on a vector's boundary."""
    return load_width(view, -1) == vector_width(view)


def is_ragged(views: Sequence[View]) -> bool:
    """Whether only the length of the last axis stands in the way of wide loads."""
    return any(is_vectorised(view) and view.shape[-1] % vector_width(view) for view in views)


def dtype_names(operands: Iterable[Operand]) -> str:
    return "_".join(dict.fromkeys(operand.dtype.short_name for operand in operands))
