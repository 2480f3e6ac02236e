"""Chooses the axis along which a fold's vectors run, and how many columns an item takes.

A *row* is the elements of one reduction or scan. The *columns* are the positions along the last
kept axis, and a *strip* is some adjacent columns.
"""

from collections.abc import Sequence

from steelkit import _invariance
from steelkit._backends.cpu.plan import count_operations
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import Fold
from steelkit._ir.view import Iota, Operand, View, only_views
from steelkit._sizes import at_least, at_most

_SHORT_ROW = 8  # below this, gathering across rows beats combining across lanes
_MAX_INTERLEAVED = 16  # each size up to this has kernels of its own
_MIN_STRIP_VECTORS = 4
_STRIP_BYTES = 16384  # long enough to stream, short enough for its carries to stay in cache


def runs_along_rows(operands: Sequence[Operand], length: int, columns: int, kept_axis: int) -> bool:
    """Whether vectors should run along the last axis, and not along `kept_axis`."""

    def gather_cost(axis: int) -> tuple[int, int]:
        strides = [abs(view.strides[axis]) for view in operands if isinstance(view, View)]
        return sum(stride > 1 for stride in strides), max(strides, default=0)

    if _invariance.is_on():  # as for a single row
        return True
    if length < _SHORT_ROW and length < columns:
        return False
    return columns == 1 or gather_cost(-1) <= gather_cost(kept_axis)


def is_bound_by_loads(fold: Fold) -> bool:
    """The core then runs far enough ahead by itself, and a prefetch only takes a load's turn."""
    return count_operations(fold.prologue, fold.combine) <= 1


def interleaves(operands: Sequence[Operand], outer_axis: int, inner_axis: int) -> bool:
    """Whether the inner axis is short, and the two axes are one contiguous run in every array."""
    views = only_views(operands) if not any(isinstance(x, Iota) for x in operands) else ()
    size = views[0].shape[inner_axis] if views else 0
    is_gapless = (
        (view.strides[outer_axis], view.strides[inner_axis]) == (size, 1) for view in views
    )
    return 1 < size <= _MAX_INTERLEAVED and all(is_gapless)


def merge_interleaved(operands: Sequence[Operand], other_axis: int) -> tuple[Operand, ...]:
    """The operands, with `other_axis` merged into the last axis. The two must interleave."""

    def merged(view: View) -> View:
        axes = view.axes()
        axes[other_axis], axes[-1] = (1, 0), (view.shape[other_axis] * view.shape[-1], 1)
        return view.with_axes(axes)

    return tuple(merged(item) if isinstance(item, View) else item for item in operands)


def columns_last(operands: Sequence[Operand], kept_rank: int, rank: int) -> tuple[Operand, ...]:
    order = [*range(rank)]
    order.append(order.pop(kept_rank - 1))
    return tuple(operand.permute(order) for operand in operands)


def width_for_groups(width: int, group: int) -> int:
    """A vector width near `width` that is `group` times a power of two."""
    return group << max((width // group).bit_length() - 1, 0)


def strip_columns(fold: Fold, width: int) -> int:
    """The most columns in a strip. An item keeps one carry for each."""
    carry_bytes = sum(dtype.itemsize for dtype in fold.carry)
    return max(_STRIP_BYTES // carry_bytes // width, 1) * width


def strip_for_cores(fold: Fold, width: int, columns: int, cores: int) -> int:
    """The columns in a strip, if `cores` share them. The choice changes no result."""
    share = at_least(round_up(ceil_div(columns, cores), width), _MIN_STRIP_VECTORS * width)
    return at_most(at_most(share, strip_columns(fold, width)), columns)
