"""What the plans for attention's kernels share."""

from steelkit._cuda.kernels.softmax import Extras, Lengths
from steelkit._cuda.planners.operands import divisor, extent, strided, vector_width
from steelkit._integers import ceil_div
from steelkit._problems import AttentionProblem

ROW_AXES = 3  # batch, head and query

_CACHED_BYTES = 16 << 20  # of keys and values, for the heads that are worked on together

# A scale in this range can be left to the exponent: it keeps the order of the scores, and times
# log2(e) it is still a normal float32.
_FOLDABLE_SCALES = (1e-30, 1e30)


def scale_is_foldable(problem: AttentionProblem) -> bool:
    least, greatest = _FOLDABLE_SCALES
    return least < problem.scale < greatest


def keys_reached(problem: AttentionProblem) -> int:
    """How many keys the band lets some query see, at most."""
    lowest, highest = problem.band
    return min(problem.k.shape[2], highest - lowest + problem.q.shape[2])


def heads_together(problem: AttentionProblem) -> int:
    """How many heads have keys and values that stay in L2 together."""
    key_head_bytes = sum(x.shape[2] * x.shape[3] * x.dtype.itemsize for x in (problem.k, problem.v))
    return ceil_div(_CACHED_BYTES, key_head_bytes) * problem.group


def lengths(problem: AttentionProblem, fold: int) -> Lengths:
    _, heads, queries, depth = problem.q.shape
    keys, value_depth = problem.v.shape[2:]
    return Lengths(
        heads // fold,
        divisor(problem.group // fold),
        divisor(fold),
        queries * fold,
        extent(keys, vector_width(problem.mask) if problem.mask else 1),
        extent(depth, vector_width(problem.q)),
        extent(value_depth, vector_width(problem.out)),
    )


def extras(problem: AttentionProblem) -> Extras:
    lse, sinks = problem.lse, problem.sinks
    return Extras(
        (strided(lse, ROW_AXES, hints=False),) if lse else (),
        (strided(sinks.insert_axis(0).insert_axis(-1), ROW_AXES, hints=False),) if sinks else (),
    )
