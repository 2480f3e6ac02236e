"""A running softmax that seldom looks for a maximum.

`row_max` need not be the row's greatest score. Any smaller value will do, so long as no weight
overflows. A row therefore keeps the maximum of its first block. It takes a new one only when the
sum of a block's weights, which is needed anyway, comes out too large. Most blocks then cost no
maximum, no rescaling and no exchange between threads: about half the instructions.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.softmax import LOG2_E, conclude, finite_max
from steelkit._backends.cuda.portable.functions import fast_exp2, fused_multiply_add
from steelkit._backends.cuda.sm90.attention.producers import CONSUMER_ROWS
from steelkit._backends.cuda.sm90.hints import pinned, subtract_if
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, factor_layout

_LARGEST_SUM = gl.constexpr(4096.0)  # of a thread's weights in one row of a block

# A weight is exp2(score * unit - origin) in one FMA, where origin = row_max * unit. Rounding the
# origin scales the row's weights alike, but past this size could overflow a half. Such a maximum is
# *huge*. It is subtracted from the scores first, and all the row's blocks take the slow path.
_LARGEST_ROUNDED_ORIGIN = gl.constexpr(2.0**25)

_VOTE = gl.constexpr("""{
    .reg .pred raised;
    setp.ne.u32 raised, $2, 0;
    setp.ne.or.u32 raised, $3, 0, raised;
    vote.sync.any.pred raised, raised, -1;
""")
_READ_VOTE = gl.constexpr("selp.s32 $0, 1, 0, raised; }")


class Rows(NamedTuple):
    row_max: Any
    row_sum: Any  # a column for each of the four threads that share a row
    sums: Any  # of the weights times the values, but for the last block
    weights: Any  # of the last block, as the tensor cores take them


class _Block(NamedTuple):
    weights: Any
    row_sum: Any


@gluon.jit
def empty_rows(KEYS: gl.constexpr, VALUE_DIM: gl.constexpr, DTYPE: gl.constexpr):
    """From these, `take_in` gives what `begin` does, but more slowly."""
    zeros = gl.zeros((CONSUMER_ROWS, KEYS), gl.float32, accumulator_layout(KEYS))
    row_max = gl.full(
        (CONSUMER_ROWS,), float("-inf"), gl.float32, gl.SliceLayout(1, zeros.type.layout)
    )
    sums = gl.zeros((CONSUMER_ROWS, VALUE_DIM), gl.float32, accumulator_layout(VALUE_DIM))
    return Rows(row_max, sum_by_thread(zeros), sums, as_factor(zeros, VALUE_DIM, DTYPE))


@gluon.jit
def begin(scores, unit, VALUE_DIM: gl.constexpr, DTYPE: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(VALUE_DIM)
    row_max = gl.max(scores, 1)
    shift, origin = _shift_and_origin(finite_max(row_max), unit)
    scores = subtract_if(any_in_warp((shift != 0).to(gl.int32)), scores, shift[:, None])
    block = _weigh(scores, origin, unit, VALUE_DIM, DTYPE)
    sums = gl.zeros((scores.shape[0], VALUE_DIM), gl.float32, LAYOUT)
    return Rows(row_max, block.row_sum, sums, block.weights)


@gluon.jit
def take_in(rows, sums, scores, unit):
    """One more block. A row_max that is huge or -inf always makes its weights overflow."""
    row_max = rows.row_max
    row_sum = rows.row_sum
    origin = gl.where(_is_huge(row_max, unit), float("-inf"), row_max * (unit * LOG2_E))
    block = _weigh(scores, origin, unit, sums.shape[1], rows.weights.dtype)
    overflows = (~(block.row_sum <= _LARGEST_SUM)).to(gl.int32)
    if any_in_warp(overflows):  # warps part ways here, so nothing inside may need a barrier
        # The other rows keep their maxima, or their bits would depend on keys that they cannot see.
        moves = (
            gl.convert_layout(gl.max(overflows, 1), row_max.type.layout, assert_trivial=True) > 0
        )
        row_max = gl.where(moves, gl.maximum(row_max, gl.max(scores, 1)), row_max)
        shift, origin = _shift_and_origin(finite_max(row_max), unit)
        block = _weigh(scores - shift[:, None], origin, unit, sums.shape[1], block.weights.dtype)
        old_shift, old_origin = _shift_and_origin(rows.row_max, unit)
        shrink = fast_exp2(
            fused_multiply_add(old_shift - shift, unit * LOG2_E, old_origin - origin)
        )
        sums *= as_column(shrink, sums)
        row_sum *= as_column(shrink, row_sum)
    return Rows(row_max, row_sum + block.row_sum, sums, block.weights)


@gluon.jit
def normaliser(rows, positions, extras, unit):
    """What to multiply the finished sums by. It is found while their last product runs."""
    row_sum = gl.convert_layout(
        gl.sum(rows.row_sum, 1), rows.row_max.type.layout, assert_trivial=True
    )
    # Refer the weights to row_max itself, and not to its rounded origin.
    near = gl.where(_is_huge(rows.row_max, unit), 0.0, rows.row_max)
    correction = fast_exp2(fused_multiply_add(near, unit * -LOG2_E, near * (unit * LOG2_E)))
    factor = conclude(extras, positions, True, rows.row_max, row_sum * correction, unit)
    return pinned(factor * correction)


@gluon.jit
def sum_by_thread(values):
    """Of each row: a column for each of the four threads that share it."""
    by_thread = values.reshape(values.shape[0], values.shape[1] // 8, 4, 2)
    return gl.sum(gl.sum(by_thread, 3), 1)


@gluon.jit
def as_factor(values, COLUMNS: gl.constexpr, DTYPE: gl.constexpr):
    halves = gl.convert_layout(values.to(DTYPE), factor_layout(COLUMNS), assert_trivial=True)
    # Otherwise the conversions sink below the next branch, where exp2 does not hide them.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], halves.dtype, False, 2)


@gluon.jit
def _weigh(scores, origin, unit, VALUE_DIM: gl.constexpr, DTYPE: gl.constexpr):
    weights = fast_exp2(fused_multiply_add(scores, unit * LOG2_E, origin[:, None] * -1.0))
    return _Block(as_factor(weights, VALUE_DIM, DTYPE), sum_by_thread(weights))


@gluon.jit
def any_in_warp(flags):
    """Whether any thread of the warp has one of its two flags set.

    `gl.max` would ask the whole warpgroup, and cost a seventh of a step. Inline assembly returns a
    scalar only if it takes no tensor, so one block of it is split into two statements.
    """
    gl.inline_asm_elementwise(_VOTE, "=r,=r,r,r", [flags], gl.int32, False, 2)
    return gl.inline_asm_elementwise(_READ_VOTE, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def _is_huge(row_max, unit):
    return gl.abs(row_max * (unit * LOG2_E)) > _LARGEST_ROUNDED_ORIGIN


@gluon.jit
def _shift_and_origin(row_max, unit):
    """What to subtract from a score before it is scaled, and after. One of them is 0."""
    is_huge = _is_huge(row_max, unit)
    return gl.where(is_huge, row_max, 0.0), gl.where(is_huge, 0.0, row_max * (unit * LOG2_E))


@gluon.jit
def as_column(by_row, like):
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(by_row, layout, assert_trivial=True)[:, None]
