"""What attention's backward kernels share: a tile's weights, found again as in the forward pass.

The gradients of k and v come from the kernel that finds that of q, run on *mirrored* attention: its
rows are the keys, and it sweeps the queries. So a kernel knows only its *own* side and the *swept*
one. Each is a pair of arrays, (q, d_out) or (k, v), and the queries' side also has Statistics.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.scores import dropped
from steelkit._backends.cuda.portable.attention.softmax import LOG2_E, less_max
from steelkit._backends.cuda.portable.functions import fast_exp2, fused_multiply_add
from steelkit._backends.cuda.portable.operands import load_all


class GradientTile(NamedTuple):
    rows: int
    keys: int
    mirrored: bool


class Statistics(NamedTuple):
    """Of each query. A weight is exp2((score - shift) * unit * log2(e) - origin)."""

    shift: Any  # the forward pass's row_max, or 0 if that is folded into the origin
    origin: Any
    delta: Any


class Sharing(NamedTuple):
    """Counts of query heads."""

    own: Any  # that read one head of the own side
    summed: Any  # whose gradients are added up in one head of the results


@triton.jit
def load_statistics(arrays, queries, unit, LARGEST_FOLDED: tl.constexpr):
    """A row with no key gets weights of 0. A small row_max is folded into the origin."""
    logit_max, log_sum, row_max, delta = load_all(arrays, (queries,))
    log2_total = (log_sum - less_max(row_max * unit, logit_max)) * LOG2_E  # with a sink's weight
    log2_max, is_empty = row_max * (unit * LOG2_E), row_max == float("-inf")
    is_folded = tl.abs(log2_max) <= LARGEST_FOLDED
    origin = tl.where(is_folded, log2_max + log2_total, log2_total)
    return Statistics(
        tl.where(is_folded | is_empty, 0.0, row_max),
        tl.where(is_empty, float("inf"), origin),
        tl.where(is_empty, 0.0, delta),
    )


@triton.jit
def weights_of(shifted_scores, origin, unit):
    return fast_exp2(fused_multiply_add(shifted_scores, unit * LOG2_E, origin * -1.0))


@triton.jit
def excess_of(rules, d_weights, spared, statistics):
    """What a weight is multiplied by, to give its score's gradient."""
    if len(spared) > 0:
        gain = rules.dropout[1].to(d_weights.dtype)
        return fused_multiply_add(dropped(d_weights, spared), gain, statistics.delta * -1.0)
    else:
        return d_weights - statistics.delta


@triton.jit
def weighed(weights, values):
    """An unseen key adds nothing, even where a user's function has given it a NaN."""
    return tl.where(weights == 0, 0.0, weights * values)
