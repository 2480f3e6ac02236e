"""What attention's kernels share: the rows of a tile, and their running softmax.

Where there are few queries, the heads that read one key head are stacked into the rows of one
matrix, query by query, so that a block of keys is loaded once for all of them. A *stack* is such a
matrix.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, load, store_all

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
    statistics: Any  # row_max, log_sum and the peak, or none
    sinks: Any  # one array or none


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
def conclude(extras, rows, writes_extras, peak, total, unit):
    """What to multiply the rows' weighted sums by. Stores their statistics, if any are wanted."""
    row_max = peak * unit
    share = 1.0
    if len(extras.sinks) > 0:
        of_keys, sink = row_max, load(extras.sinks[0], (rows,)).to(total.dtype)
        row_max = tl.maximum(of_keys, sink, tl.PropagateNan.ALL)
        share = tl.exp(less_row_max(of_keys, row_max))
        total = total * share + tl.exp(less_row_max(sink, row_max))
    log_sum = tl.log(total)
    once = (Positions(rows.indices, rows.inside & writes_extras),)
    store_all(extras.lse, once, (row_max + log_sum,))
    store_all(extras.statistics, once, (row_max, log_sum, peak))
    return tl.where(total == 0, 0.0, share / total)


@triton.jit
def less_row_max(logit, row_max):
    """0 if both are +inf, and -inf if both are -inf."""
    return tl.where(logit == float("inf"), 0.0, logit - finite_peak(row_max))
