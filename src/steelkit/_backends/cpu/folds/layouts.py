"""Along which axis the vectors of a reduction or scan run, and how many columns an item takes.

A *row* is the elements that one fold goes through, and the *columns* are the last kept axis.
"""

from collections.abc import Sequence

from steelkit._integers import ceil_div, round_up
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold
from steelkit._ir.view import Operand, View, only_views

_SHORT_ROW = 8  # below this, gathering across rows beats combining across lanes
_MAX_INTERLEAVED = 16  # each size up to this has kernels of its own
_MIN_STRIP_VECTORS = 4
_STRIP_BYTES = 16384  # long enough to stream, short enough for its carries to stay in cache


def runs_along_rows(operands: Sequence[Operand], length: int, columns: int, kept_axis: int) -> bool:
    """Whether vectors should run along the last axis, of `length`, not a kept one of `columns`."""

    def gather_cost(axis: int) -> tuple[int, int]:
        strides = [abs(view.strides[axis]) for view in operands if isinstance(view, View)]
        return sum(stride > 1 for stride in strides), max(strides, default=0)

    if length < min(columns, _SHORT_ROW):
        return False
    return columns == 1 or gather_cost(-1) <= gather_cost(kept_axis)


def count_operations(*graphs: Graph) -> int:
    return sum(node.op != "input" for graph in graphs for node in graph.nodes)


def interleaves(operands: Sequence[Operand], outer_axis: int, inner_axis: int) -> bool:
    """Whether the inner axis is short, and runs on through the outer one in every array."""
    views = only_views(operands)
    size = views[0].shape[inner_axis] if views else 0
    is_gapless = (
        (view.strides[outer_axis], view.strides[inner_axis]) == (size, 1) for view in views
    )
    return 1 < size <= _MAX_INTERLEAVED and all(is_gapless)


def run_together(operands: Sequence[Operand], other_axis: int) -> tuple[Operand, ...]:
    """Where the last axis and another interleave: with all their elements on the last."""

    def merged(view: View) -> View:
        axes = view.axes()
        axes[other_axis], axes[-1] = (1, 0), (view.shape[other_axis] * view.shape[-1], 1)
        return view.with_axes(axes)

    return tuple(merged(item) if isinstance(item, View) else item for item in operands)


def width_for_groups(width: int, group: int) -> int:
    """The lanes of a power of two of groups: about `width`."""
    return group << max((width // group).bit_length() - 1, 0)


def strip_columns(fold: Fold, width: int) -> int:
    """How many independent carries an item keeps, where vectors run along a kept axis."""
    carry_bytes = sum(dtype.itemsize for dtype in fold.carry)
    return max(_STRIP_BYTES // carry_bytes // width, 1) * width


def strip_for_cores(fold: Fold, width: int, columns: int, cores: int) -> int:
    """The columns of an item, if `cores` share them. Any strips give the same bits."""
    share = max(round_up(ceil_div(columns, cores), width), _MIN_STRIP_VECTORS * width)
    return min(share, strip_columns(fold, width), columns)
