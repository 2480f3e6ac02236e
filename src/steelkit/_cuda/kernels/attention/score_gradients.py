"""What attention's backward kernels share: a tile's weights, found again from each row's lse.

The gradients of k and v come from the kernel that finds that of q, run on *mirrored* attention: its
rows are the keys, and it sweeps the queries. So a kernel knows only its *own* side and the *swept*
one. Each is a pair of arrays, (q, d_out) or (k, v), and the queries' side also has Statistics.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._cuda.kernels.attention.softmax import LOG2_E
from steelkit._cuda.kernels.functions import fast_exp2
from steelkit._cuda.kernels.operands import load


class GradientTile(NamedTuple):
    rows: int
    keys: int
    mirrored: bool


class Statistics(NamedTuple):
    """Of each query."""

    origin: Any  # the lse; once it is loaded, in base 2
    baseline: Any


class Sharing(NamedTuple):
    """Counts of query heads."""

    own: Any  # that read one head of the own side
    summed: Any  # whose gradients are added up in one head of the results


@triton.jit
def load_statistics(statistics, queries):
    """A row with no key adds nothing; nor does one whose scores are all near the lowest float."""
    origin = load(statistics.origin, (queries,)) * LOG2_E
    baseline = load(statistics.baseline, (queries,))
    is_empty = origin == float("-inf")
    return Statistics(tl.where(is_empty, float("inf"), origin), tl.where(is_empty, 0.0, baseline))


@triton.jit
def weights_of(scores, origin, rules, scale):
    """At most 1, even where the lse is so large that its rounding would make them overflow."""
    exponent = scores * (scale * LOG2_E if rules.scale is None else LOG2_E) - origin
    return fast_exp2(tl.minimum(exponent, 0.0, tl.PropagateNan.ALL))


@triton.jit
def weighed(weights, values):
    """An unseen key adds nothing, even where a user's function has given it a NaN."""
    return tl.where(weights == 0, 0.0, weights * values)


@triton.jit
def finite_part(block):
    """Of a factor whose unseen rows meet zeros, since 0 times NaN would spoil the other rows."""
    if block.dtype.is_floating():
        block = tl.where(tl.abs(block) < float("inf"), block, 0)
    return block
