"""What attention's kernels share: the rows of a tile, and their running softmax.

Where there are few queries, the heads that read one key head are stacked into the rows of one
matrix, query by query, so that a block of keys is loaded once for all of them. A *stack* is such a
matrix.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._cuda.kernels.operands import Positions, load, store

LOG2_E = tl.constexpr(1.4426950408889634)


class Lengths(NamedTuple):
    stacks: Any  # for each batch
    stacks_per_key_head: Any
    stack_heads: Any
    rows: Any  # queries times stack_heads
    keys: Any
    depth: Any
    value_depth: Any


class Softmax(NamedTuple):
    """With weights exp((score - peak) * unit), for each row."""

    peak: Any  # the greatest score; -inf if no key has been seen
    total: Any  # the sum of the weights
    weighted: Any  # the sum of the weights times the values


class Extras(NamedTuple):
    lse: Any  # one array or none
    sinks: Any  # likewise


@triton.jit
def rows_of_stack(batch, stack, row, lengths):
    """The batch, head and query of some rows of a stack."""
    head = stack * lengths.stack_heads + row % lengths.stack_heads
    return Positions((batch, head, row // lengths.stack_heads), row < lengths.rows)


@triton.jit
def finite_peak(peak):
    """What to subtract from scores, so that -inf less -inf gives no NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def conclude(extras, rows, writes_lse, peak, total, unit):
    """What to multiply the rows' weighted sums by. Stores their lse, if that is wanted."""
    logit = peak * unit
    lse = logit + tl.log(total)
    if len(extras.sinks) > 0:
        sink = load(extras.sinks[0], (rows,)).to(total.dtype)
        total += tl.exp(sink - finite_peak(logit))
        larger = tl.maximum(lse, sink, tl.PropagateNan.ALL)
        lse = larger + tl.log(1 + tl.exp(tl.where(lse == sink, 0.0, -tl.abs(lse - sink))))
    if len(extras.lse) > 0:
        store(extras.lse[0], (Positions(rows.indices, rows.inside & writes_lse),), lse)
    return tl.where(total == 0, 0.0, 1 / total)
