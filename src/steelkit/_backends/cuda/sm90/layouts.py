"""Which thread of a warpgroup holds which element of a tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.operands import Positions, below
from steelkit._backends.cuda.sm90.traits import WARPGROUP_WARPS


class Corner(NamedTuple):
    """Where a tile begins."""

    batch: Any
    row: Any
    column: Any


@gluon.constexpr_function
def accumulator_layout(columns, k=16):
    """`k` is that of one instruction."""
    return gl.NVMMADistributedLayout([3, 0], [WARPGROUP_WARPS.value, 1], [16, columns, k])


@gluon.constexpr_function
def factor_layout(columns):
    """The layout of the left operand of a product that has this many columns."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.constexpr_function
def one_to_a_thread(warps):
    """The layout of a vector. If it has only one element, every thread holds that."""
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def halves(values):
    """The left and the right half of a tile."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def accumulator_positions(
    tile, sizes, ROWS: gl.constexpr, COLUMNS: gl.constexpr, FIRST: gl.constexpr = 0
):
    """The batch, rows and columns of the part of a tile that begins with its column FIRST."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(COLUMNS)))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator_layout(COLUMNS)))[None, :]
    return (
        Positions(tile.batch, True),
        below(tile.row + rows, sizes.m),
        below(tile.column + columns + FIRST, sizes.n),  # FIRST is added last, so parts share a sum
    )
