"""A running softmax that seldom looks for a maximum.

Any `peak` will do that is no greater than a row's greatest score, so long as no weight overflows.
A row therefore keeps the peak of its first block, and takes a new one only when the sum of a
block's weights, which is needed anyway, comes out too large. Most blocks then cost no maximum, no
rescaling and no exchange between threads: about half the instructions.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.softmax import LOG2_E, conclude, finite_peak
from steelkit._backends.cuda.portable.functions import fast_exp2, fused_multiply_add
from steelkit._backends.cuda.sm90.attention.feed import TEAM_ROWS
from steelkit._backends.cuda.sm90.attention.hints import pinned, subtract_if
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, factor_layout

_LARGEST_TOTAL = gl.constexpr(4096.0)  # of a thread's weights in one row of a block

# A weight is exp2(score * unit - origin) in one FMA, and the rounding of origin = peak * unit is
# a factor common to its row. Past this that could overflow a half. Such a row's peak is *huge*: it
# is subtracted from the scores first, and all the row's blocks take the slow path.
_LARGEST_ROUNDED_ORIGIN = gl.constexpr(2.0**25)

_VOTE = gl.constexpr("""{
    .reg .pred raised;
    setp.ne.u32 raised, $2, 0;
    setp.ne.or.u32 raised, $3, 0, raised;
    vote.sync.any.pred raised, raised, -1;
""")
_READ_VOTE = gl.constexpr("selp.s32 $0, 1, 0, raised; }")


class Rows(NamedTuple):
    peak: Any
    total: Any  # a column for each of the four threads that share a row
    sums: Any  # of the weights times the values, but for the last block
    weights: Any  # of the last block, as the tensor cores take them


class _Block(NamedTuple):
    weights: Any
    total: Any


@gluon.jit
def empty_rows(KEYS: gl.constexpr, VALUE_DEPTH: gl.constexpr, DTYPE: gl.constexpr):
    """From these, `take_in` gives what `begin` does, but more slowly."""
    zeros = gl.zeros((TEAM_ROWS, KEYS), gl.float32, accumulator_layout(KEYS))
    peak = gl.full((TEAM_ROWS,), float("-inf"), gl.float32, gl.SliceLayout(1, zeros.type.layout))
    sums = gl.zeros((TEAM_ROWS, VALUE_DEPTH), gl.float32, accumulator_layout(VALUE_DEPTH))
    return Rows(peak, sum_by_thread(zeros), sums, as_factor(zeros, VALUE_DEPTH, DTYPE))


@gluon.jit
def begin(scores, unit, VALUE_DEPTH: gl.constexpr, DTYPE: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(VALUE_DEPTH)
    peak = gl.max(scores, 1)
    shift, origin = _shift_and_origin(finite_peak(peak), unit)
    scores = subtract_if(any_in_warp((shift != 0).to(gl.int32)), scores, shift[:, None])
    block = _weigh(scores, origin, unit, VALUE_DEPTH, DTYPE)
    sums = gl.zeros((scores.shape[0], VALUE_DEPTH), gl.float32, LAYOUT)
    return Rows(peak, block.total, sums, block.weights)


@gluon.jit
def take_in(rows, sums, scores, unit):
    """One more block. A peak that is huge or -inf always makes its weights overflow."""
    peak = rows.peak
    total = rows.total
    origin = gl.where(_is_huge(peak, unit), float("-inf"), peak * (unit * LOG2_E))
    block = _weigh(scores, origin, unit, sums.shape[1], rows.weights.dtype)
    overflows = (~(block.total <= _LARGEST_TOTAL)).to(gl.int32)
    if any_in_warp(overflows):  # warps part ways here, so nothing inside may need a barrier
        # The other rows keep their peaks, or their bits would depend on keys that they cannot see.
        moves = gl.convert_layout(gl.max(overflows, 1), peak.type.layout, assert_trivial=True) > 0
        peak = gl.where(moves, gl.maximum(peak, gl.max(scores, 1)), peak)
        shift, origin = _shift_and_origin(finite_peak(peak), unit)
        block = _weigh(scores - shift[:, None], origin, unit, sums.shape[1], block.weights.dtype)
        old_shift, old_origin = _shift_and_origin(rows.peak, unit)
        shrink = fast_exp2(
            fused_multiply_add(old_shift - shift, unit * LOG2_E, old_origin - origin)
        )
        sums *= as_column(shrink, sums)
        total *= as_column(shrink, total)
    return Rows(peak, total + block.total, sums, block.weights)


@gluon.jit
def normaliser(rows, positions, extras, unit):
    """What to multiply the finished sums by. It is found while their last product runs."""
    total = gl.convert_layout(gl.sum(rows.total, 1), rows.peak.type.layout, assert_trivial=True)
    # The weights are to be those of the peak itself, and not of its rounded origin.
    near = gl.where(_is_huge(rows.peak, unit), 0.0, rows.peak)
    correction = fast_exp2(fused_multiply_add(near, unit * -LOG2_E, near * (unit * LOG2_E)))
    factor = conclude(extras, positions, True, rows.peak, total * correction, unit)
    return pinned(factor * correction)


@gluon.jit
def sum_by_thread(values):
    """Of each row: a column for each of the four threads that share it."""
    by_thread = values.reshape(values.shape[0], values.shape[1] // 8, 4, 2)
    return gl.sum(gl.sum(by_thread, 3), 1)


@gluon.jit
def as_factor(values, COLUMNS: gl.constexpr, DTYPE: gl.constexpr):
    halves = gl.convert_layout(values.to(DTYPE), factor_layout(COLUMNS), assert_trivial=True)
    # Or the conversions would be put off until after the next branch, and not hide behind exp2.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], halves.dtype, False, 2)


@gluon.jit
def _weigh(scores, origin, unit, VALUE_DEPTH: gl.constexpr, DTYPE: gl.constexpr):
    weights = fast_exp2(fused_multiply_add(scores, unit * LOG2_E, origin[:, None] * -1.0))
    return _Block(as_factor(weights, VALUE_DEPTH, DTYPE), sum_by_thread(weights))


@gluon.jit
def any_in_warp(flags):
    """Of two flags in each thread. `gl.max` would ask the whole team, for a seventh of a step.

    Assembly gives a scalar only if it is given no tensor, so one block is split in two statements.
    """
    gl.inline_asm_elementwise(_VOTE, "=r,=r,r,r", [flags], gl.int32, False, 2)
    return gl.inline_asm_elementwise(_READ_VOTE, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def _is_huge(peak, unit):
    return gl.abs(peak * (unit * LOG2_E)) > _LARGEST_ROUNDED_ORIGIN


@gluon.jit
def _shift_and_origin(peak, unit):
    """What to subtract from a score before it is scaled, and after. One of them is 0."""
    is_huge = _is_huge(peak, unit)
    return gl.where(is_huge, peak, 0.0), gl.where(is_huge, 0.0, peak * (unit * LOG2_E))


@gluon.jit
def as_column(by_row, like):
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(by_row, layout, assert_trivial=True)[:, None]
