"""What becomes of a tile of attention's scores: the scale, score_mod and the mask, in that order.

`rows` are the Positions of a column of (batch, head, query), and `key` is a row of key numbers.
`parts` are further arguments, of a function from which a part has been cut out.
The kernels are compiled without contraction, so that a score is rounded alike in all of them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.kv_layout import sequence_of
from steelkit._backends.cuda.portable.operands import below, load


class ScoreFunctions(NamedTuple):
    mask: Any  # or None
    score_mod: Any  # likewise
    draw: Any = None  # dropout's


class Rules(NamedTuple):
    scale: Any  # None if it is left to the exponent
    mask: Any  # an array, or None
    operands: Any
    dropout: Any = None  # the threshold and the gain


@triton.jit
def positions_of(layout, rows, key):
    """b, h, i and j."""
    batch, head, query = rows.indices
    first_query, first_key = sequence_of(layout, batch).first_positions
    i = (query + first_query).to(tl.int32)
    j = (key + first_key).to(tl.int32)
    return batch.to(tl.int32), head.to(tl.int32), i, j


@triton.jit
def modified(scores, rules, layout, rows, key, parts, FUNCTIONS: ScoreFunctions):
    """A tuple of the new scores and, if the score_mod gives them too, their slopes."""
    if FUNCTIONS.score_mod is not None:
        positions, scale = positions_of(layout, rows, key), rules.scale.to(scores.dtype)
        changed = FUNCTIONS.score_mod(*positions, *rules.operands, scores, scale, *parts)
        return [tl.broadcast(values, scores)[0] for values in changed]
    elif rules.scale is not None:
        return (scores * rules.scale.to(scores.dtype),)
    else:
        return (scores,)


@triton.jit
def hide_unseen(scores, rules, rows, key, layout, FUNCTIONS: ScoreFunctions):
    if rules.mask is not None or FUNCTIONS.mask is not None:
        scores = masked(scores, mask_values(rules, rows, key, (), layout, FUNCTIONS))
    sequence, query = sequence_of(layout, rows.indices[0]), rows.indices[2]
    lowest, highest = sequence.diagonals
    last = tl.minimum(query + highest, sequence.keys - 1)
    return masked(scores, (key >= query + lowest) & (key <= last))


@triton.jit
def mask_values(rules, rows, key, parts, layout, FUNCTIONS: ScoreFunctions):
    """Bools that keep, or floats to add. An axis that the mask does not read may have size 1."""
    if FUNCTIONS.mask is not None:
        return FUNCTIONS.mask(*positions_of(layout, rows, key), *rules.operands, *parts)[0]
    else:
        return load(rules.mask, (rows, below(key, sequence_of(layout, rows.indices[0]).keys)))


@triton.jit
def draws_of(rules, layout, rows, key, parts, FUNCTIONS: ScoreFunctions):
    """Dropout's draws, and the least that it spares."""
    draws = FUNCTIONS.draw(*positions_of(layout, rows, key), *rules.operands, *parts)[0]
    return draws, rules.dropout[0].to(tl.int32)


@triton.jit
def is_spared(rules, layout, rows, key, parts, FUNCTIONS: ScoreFunctions):
    """A tuple with the flags of the weights that dropout spares; empty without dropout."""
    if FUNCTIONS.draw is None:
        return ()
    else:
        draws, threshold = draws_of(rules, layout, rows, key, parts, FUNCTIONS)
        return (draws >= threshold,)


@triton.jit
def dropped(values, spared):
    return tl.where(spared[0], values, 0.0) if len(spared) > 0 else values


@triton.jit
def with_gain(rules, values):
    return values if rules.dropout is None else values * rules.dropout[1].to(values.dtype)


@triton.jit
def masked(scores, values):
    """-inf where a key is unseen, by selection and not addition, which would keep a NaN."""
    if values.dtype.is_floating():
        added = values.to(scores.dtype)
        return tl.where(added != float("-inf"), scores + added, float("-inf"))
    else:
        return tl.where(values, scores, float("-inf"))
