"""The scale, score_mod, mask, diagonal range and dropout, applied to a consumer's block of scores.

A thread holds 64 scores, yet a block has only 128 keys, and 191 distances between query and key. So
a value that depends on the key or the distance alone, such as `doc[j]` or `bias[i - j]`, is cut out
of its function as a *part*. A part is computed once for the block, while the scores' product is
still running, and is then exchanged between the threads.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.portable.attention.scores import (
    ScoreFunctions,
    draws_of,
    is_spared,
    mask_values,
    masked,
    modified,
    positions_of,
)
from steelkit._backends.cuda.portable.operands import Positions
from steelkit._backends.cuda.sm90.attention.producers import (
    CONSUMER_ROWS,
    cuts_of_diagonals,
    sequence_of_tile,
)
from steelkit._backends.cuda.sm90.layouts import accumulator_layout, one_to_a_thread
from steelkit._backends.cuda.sm90.traits import WARPGROUP_WARPS

_LANE_BITS = gl.constexpr(0b110)
_LOWER_ROW_BIT = gl.constexpr(8)  # tells a thread's two rows apart
_DISTANCES = gl.constexpr(256)
_ONE_TO_A_THREAD = gl.constexpr(one_to_a_thread(WARPGROUP_WARPS.value))

_DROP = gl.constexpr("""{
    .reg .pred low, high;
    .reg .b32 pair;
    setp.lt.s32 low, $2, $4;
    setp.lt.s32 high, $3, $4;
    mov.b32 pair, $1;
    @low and.b32 pair, pair, 0xFFFF0000;
    @high and.b32 pair, pair, 0x0000FFFF;
    mov.b32 $0, pair;
}""")


class Parts(NamedTuple):
    """Each takes a mask's arguments, or is None. Its results are further arguments of the rest."""

    mask_by_key: Any
    score_by_key: Any
    score_by_distance: Any
    draw_by_key: Any


class KeyBlock(NamedTuple):
    first: Any
    info: Any
    parts: Any  # their results


@gluon.jit
def prepare_keys(work, tile, info, KEYS: gl.constexpr, PARTS: Parts):
    first = info.block * KEYS
    key = first + gl.arange(0, KEYS, _ONE_TO_A_THREAD)
    # From the last row, these keys lie at every distance that the block has.
    last_row = Positions(tile.head + (tile.first_row + CONSUMER_ROWS - 1,), True)
    further = first + gl.arange(0, _DISTANCES, _ONE_TO_A_THREAD)
    results = Parts(
        _results(work, last_row, key, PARTS.mask_by_key),
        _results(work, last_row, key, PARTS.score_by_key),
        _results(work, last_row, further, PARTS.score_by_distance),
        _results(work, last_row, key, PARTS.draw_by_key),
    )
    return KeyBlock(first, info, results)


@gluon.jit
def apply_rules(work, scores, tile, keys, FUNCTIONS: ScoreFunctions):
    scores = apply_score_mod(work, scores, tile, keys, FUNCTIONS)[0]
    return apply_masks(work, scores, tile, keys, FUNCTIONS)


@gluon.jit
def apply_score_mod(work, scores, tile, keys, FUNCTIONS: ScoreFunctions):
    """With the scale. Gives a tuple, as `modified` does."""
    rows, column, own_first, offset = _places(work, tile, keys, scores.shape[1])
    _, score_by_key, score_by_distance, _ = keys.parts
    parts = ()
    for number in gl.static_range(len(score_by_key)):
        parts = parts + (_across(score_by_key[number], scores.shape[1]),)
    for number in gl.static_range(len(score_by_distance)):
        parts = parts + (_gather(score_by_distance[number], _distances(column)),)
    return modified(scores, work.rules, work.layout, rows, own_first + offset, parts, FUNCTIONS)


@gluon.jit
def apply_masks(work, scores, tile, keys, FUNCTIONS: ScoreFunctions):
    KEYS: gl.constexpr = scores.shape[1]
    rules = work.rules
    HAS_MASK: gl.constexpr = rules.mask is not None or FUNCTIONS.mask is not None
    rows, column, own_first, offset = _places(work, tile, keys, KEYS)
    query = rows.indices[2]
    if keys.info.is_edge:
        if HAS_MASK and keys.info.is_partial:
            # An array is read in vectors only if Triton sees that its keys are consecutive.
            key = own_first + offset if rules.mask is None else keys.first + column
            mask_parts = [_across(part, KEYS) for part in keys.parts[0]]
            values = mask_values(rules, rows, key, mask_parts, work.layout, FUNCTIONS)
            scores = masked(scores, values)
        sequence = sequence_of_tile(work, tile)
        lowest, highest = sequence.diagonals
        early, late = cuts_of_diagonals(work, tile, keys.first, CONSUMER_ROWS, KEYS)
        if late:
            last = gl.minimum(query + highest, sequence.keys - 1)
            scores = masked(scores, offset <= last - own_first)
        if early:
            scores = masked(scores, offset >= query + lowest - own_first)
    return scores


@gluon.jit
def spared_by_dropout(work, tile, keys, KEYS: gl.constexpr, FUNCTIONS: ScoreFunctions):
    """As `is_spared`."""
    rows, _, own_first, offset = _places(work, tile, keys, KEYS)
    parts = [_across(part, KEYS) for part in keys.parts[3]]
    return is_spared(work.rules, work.layout, rows, own_first + offset, parts, FUNCTIONS)


@gluon.jit
def apply_dropout(work, weights, tile, keys, FUNCTIONS: ScoreFunctions):
    """To halves as the tensor cores take them. Triton would take each pair apart to select."""
    if FUNCTIONS.draw is not None:
        KEYS: gl.constexpr = weights.shape[1]
        rows, _, own_first, offset = _places(work, tile, keys, KEYS)
        parts = [_across(part, KEYS) for part in keys.parts[3]]
        draws, least = draws_of(work.rules, work.layout, rows, own_first + offset, parts, FUNCTIONS)
        draws = gl.convert_layout(draws, weights.type.layout, assert_trivial=True)
        arguments = [weights, draws, least]
        weights = gl.inline_asm_elementwise(
            _DROP, "=r,r,r,r,r,r", arguments, weights.dtype, True, 2
        )
    return weights


@gluon.jit
def _places(work, tile, keys, KEYS: gl.constexpr):
    """The rows and columns; and the keys, as a thread's first one and the offsets from that."""
    column = gl.arange(0, KEYS, gl.SliceLayout(0, accumulator_layout(KEYS)))[None, :]
    query = query_numbers(tile, KEYS)[:, None]
    rows = Positions(tile.head + (query,), query < sequence_of_tile(work, tile).rows)
    # Only these bits of a column differ between threads. Without them it is a constant.
    return rows, column, keys.first + (column & _LANE_BITS), column & ~_LANE_BITS


@gluon.jit
def _distances(column):
    """Each score's place in a part by distance: a thread's own number, plus a constant.

    In that form LLVM sees that a thread's two rows share nearly all their places.
    """
    LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(column.shape[1]))
    row = gl.arange(0, CONSUMER_ROWS, LAYOUT)[:, None]
    own = CONSUMER_ROWS - 1 - (row & ~_LOWER_ROW_BIT) + (column & _LANE_BITS)
    return own + ((column & ~_LANE_BITS) - (row & _LOWER_ROW_BIT))


@gluon.jit
def _across(by_key, KEYS: gl.constexpr):
    return gl.convert_layout(by_key, gl.SliceLayout(0, accumulator_layout(KEYS)))[None, :]


@gluon.jit
def _results(work, rows, key, PART: gl.constexpr):
    if PART is None:
        return ()
    else:
        return PART(*positions_of(work.layout, rows, key), *work.rules.operands)


@gluon.jit
def _gather(line, places):
    values = gl.gather(line, places.reshape(places.numel), 0).reshape(places.shape)
    return gl.convert_layout(values, places.type.layout, assert_trivial=True)


@gluon.jit
def query_numbers(tile, KEYS: gl.constexpr):
    return tile.first_row + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, accumulator_layout(KEYS)))
