"""What becomes of a tile of attention's scores: the scale, score_mod and the mask, in that order.

`rows` are the Positions of a column of (batch, head, query), and `key` is a row of key numbers.
`parts` are further arguments, of a function from which a part has been cut out.
The kernels are compiled without contraction, so that a score is rounded alike in all of them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import below, load


class ScoreFunctions(NamedTuple):
    mask: Any  # or None
    score_mod: Any  # likewise


class Rules(NamedTuple):
    band: Any
    scale: Any  # None if it is left to the exponent
    mask: Any  # an array, or None
    # What i and j count from. For j it is 0, but Triton must not know: it would take a multiple of
    # 16 plus a range for non-negative, and get `(j - 16) // 4` wrong.
    origin: Any
    operands: Any


@triton.jit
def positions_of(rules, rows, key):
    """b, h, i and j."""
    batch, head, query = rows.indices
    i = (query + rules.origin[0]).to(tl.int32)
    j = (key + rules.origin[1]).to(tl.int32)
    return batch.to(tl.int32), head.to(tl.int32), i, j


@triton.jit
def modified(scores, rules, rows, key, parts, FUNCTIONS: ScoreFunctions):
    """A tuple of the new scores and, if the score_mod gives them too, their slopes."""
    if FUNCTIONS.score_mod is not None:
        positions, scale = positions_of(rules, rows, key), rules.scale.to(scores.dtype)
        changed = FUNCTIONS.score_mod(*positions, *rules.operands, scores, scale, *parts)
        return [tl.broadcast(values, scores)[0] for values in changed]
    elif rules.scale is not None:
        return (scores * rules.scale.to(scores.dtype),)
    else:
        return (scores,)


@triton.jit
def hide_unseen(scores, rules, rows, key, lengths, FUNCTIONS: ScoreFunctions):
    if rules.mask is not None or FUNCTIONS.mask is not None:
        scores = masked(scores, mask_values(rules, rows, key, (), lengths, FUNCTIONS))
    query = rows.indices[2]
    lowest, highest = rules.band
    last = tl.minimum(query + highest, lengths.keys - 1)
    return masked(scores, (key >= query + lowest) & (key <= last))


@triton.jit
def mask_values(rules, rows, key, parts, lengths, FUNCTIONS: ScoreFunctions):
    """Bools that keep, or floats to add. An axis that the mask does not read may have size 1."""
    if FUNCTIONS.mask is not None:
        return FUNCTIONS.mask(*positions_of(rules, rows, key), *rules.operands, *parts)[0]
    else:
        return load(rules.mask, (rows, below(key, lengths.keys)))


@triton.jit
def masked(scores, values):
    """-inf where a key is unseen, by selection and not addition, which would keep a NaN."""
    if values.dtype.is_floating():
        added = values.to(scores.dtype)
        return tl.where(added != float("-inf"), scores + added, float("-inf"))
    else:
        return tl.where(values, scores, float("-inf"))
