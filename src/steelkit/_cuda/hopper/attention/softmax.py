"""A running softmax that seldom looks for a maximum.

Any `peak` will do that is no greater than a row's greatest score, so long as no weight overflows.
A row therefore keeps the peak of its first block, and takes a new one only when the sum of a
block's weights, which is needed anyway, comes out too large. Most blocks then cost no maximum, no
rescaling and no exchange between threads: about half the instructions.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._cuda.hopper.layouts import accumulator_layout, factor_layout
from steelkit._cuda.kernels.attention.softmax import conclude, finite_peak
from steelkit._cuda.kernels.functions import fast_exp2

_LARGEST_TOTAL = gl.constexpr(4096.0)  # of a thread's weights in one row of a block

# A weight is exp2(score * unit - origin) in one FMA, and the rounding of origin = peak * unit is
# a factor common to its row. Past this it could overflow a half, so `unit` becomes a power of two.
# That changes less than the rounding of such scores does.
_LARGEST_ROUNDED_ORIGIN = gl.constexpr(2.0**25)

_VOTE = gl.constexpr("""{
    .reg .pred raised;
    setp.ne.u32 raised, $2, 0;
    setp.ne.or.u32 raised, $3, 0, raised;
    vote.sync.any.pred raised, raised, -1;
""")
_READ_VOTE = gl.constexpr("selp.s32 $0, 1, 0, raised; }")


class Units(NamedTuple):
    scale: Any
    binary: Any  # the scale times log2(e)
    exact: Any  # the power of two below that, with which no score overflows


class Rows(NamedTuple):
    peak: Any
    total: Any  # a column for each of the four threads that share a row
    sums: Any  # of the weights times the values, but for the last block
    weights: Any  # of the last block, as the tensor cores take them


class _Block(NamedTuple):
    weights: Any
    total: Any


@gluon.jit
def begin(scores, units, VALUE_DEPTH: gl.constexpr, DTYPE: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(VALUE_DEPTH)
    peak = gl.max(scores, 1)
    block = _weigh(scores, finite_peak(peak), units, VALUE_DEPTH, DTYPE)
    sums = gl.zeros((scores.shape[0], VALUE_DEPTH), gl.float32, LAYOUT)
    return Rows(peak, block.total, sums, block.weights)


@gluon.jit
def take_in(rows, sums, scores, units):
    """One more block. A peak of -inf always makes its weights overflow."""
    peak = rows.peak
    total = rows.total
    block = _weigh(scores, peak, units, sums.shape[1], rows.weights.dtype)
    overflows = (~(block.total <= _LARGEST_TOTAL)).to(gl.int32)
    if _any_in_warp(overflows):  # warps part ways here, so nothing inside may need a barrier
        # The other rows keep their peaks, or their bits would depend on keys that they cannot see.
        moves = gl.convert_layout(gl.max(overflows, 1), peak.type.layout, assert_trivial=True) > 0
        peak = gl.where(moves, gl.maximum(peak, gl.max(scores, 1)), peak)
        block = _weigh(scores, finite_peak(peak), units, sums.shape[1], block.weights.dtype)
        shrink = _shrink(rows.peak, finite_peak(peak), units)
        sums *= _column(shrink, sums)
        total *= _column(shrink, total)
    return Rows(peak, total + block.total, sums, block.weights)


@gluon.jit
def finish(rows, sums, positions, extras, units):
    """The result, from the sums of all blocks."""
    total = gl.convert_layout(gl.sum(rows.total, 1), rows.peak.type.layout, assert_trivial=True)
    return sums * _column(conclude(extras, positions, True, rows.peak, total, units.scale), sums)


@gluon.jit
def as_factor(values, COLUMNS: gl.constexpr, DTYPE: gl.constexpr):
    halves = gl.convert_layout(values.to(DTYPE), factor_layout(COLUMNS), assert_trivial=True)
    # Or the conversions would be put off until after the next branch, and not hide behind exp2.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], halves.dtype, False, 2)


@gluon.jit
def _weigh(scores, peak, units, VALUE_DEPTH: gl.constexpr, DTYPE: gl.constexpr):
    unit, origin = _unit_and_origin(peak, units)
    weights = fast_exp2(gl.fma(scores, unit[:, None], -origin[:, None]))
    by_thread = weights.reshape(scores.shape[0], scores.shape[1] // 8, 4, 2)
    return _Block(as_factor(weights, VALUE_DEPTH, DTYPE), gl.sum(gl.sum(by_thread, 3), 1))


@gluon.jit
def _shrink(old_peak, peak, units):
    """What the weights so far are to be multiplied by."""
    old_unit, old_origin = _unit_and_origin(old_peak, units)
    unit, origin = _unit_and_origin(peak, units)
    return fast_exp2(gl.where(old_unit == unit, old_origin - origin, (old_peak - peak) * unit))


@gluon.jit
def _any_in_warp(flags):
    """Of two flags in each thread. `gl.max` would ask the whole team, for a seventh of a step.

    Assembly gives a scalar only if it is given no tensor, so one block is split in two statements.
    """
    gl.inline_asm_elementwise(_VOTE, "=r,=r,r,r", [flags], gl.int32, False, 2)
    return gl.inline_asm_elementwise(_READ_VOTE, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def _unit_and_origin(peak, units):
    is_huge = gl.abs(peak) * units.binary > _LARGEST_ROUNDED_ORIGIN
    unit = gl.where(is_huge, units.exact, units.binary)
    # Unlike `peak * unit`, this is never fused into a sum, and so is the same wherever it is used.
    MULTIPLY: gl.constexpr = "mul.rn.f32 $0, $1, $2;"
    return unit, gl.inline_asm_elementwise(MULTIPLY, "=f,f,f", [peak, unit], gl.float32, True, 1)


@gluon.jit
def _column(by_row, like):
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(by_row, layout, assert_trivial=True)[:, None]
