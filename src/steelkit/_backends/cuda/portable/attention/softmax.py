"""The running softmax that attention's kernels share, and the statistics that it leaves."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, load, store_all

LOG2_E = tl.constexpr(1.4426950408889634)


class Softmax(NamedTuple):
    """With weights exp((score - row_max) * unit), for each row."""

    row_max: Any  # the greatest score; -inf if no key has been seen
    row_sum: Any  # the sum of the weights
    weighted: Any  # the sum of the weights times the values


class Extras(NamedTuple):
    lse: Any  # one array or none
    statistics: Any  # the greatest logit, log_sum and the unscaled row_max; or none
    sinks: Any  # one array or none
    faults: Any  # arrays that flag a row's sequence as bad
    gain: Any  # dropout's, or none


@triton.jit
def finite_max(row_max):
    """What to subtract from scores, so that -inf less -inf gives no NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def conclude(extras, rows, writes_extras, row_max, row_sum, unit):
    """What to multiply the rows' weighted sums by. Stores their statistics, if any are wanted.

    The rows are those `in_memory`.
    """
    logit_max = row_max * unit
    share = 1.0
    if len(extras.sinks) > 0:
        of_keys, sink = logit_max, load(extras.sinks[0], (rows,)).to(row_sum.dtype)
        logit_max = tl.maximum(of_keys, sink, tl.PropagateNan.ALL)
        share = tl.exp(less_max(of_keys, logit_max))
        row_sum = row_sum * share + tl.exp(less_max(sink, logit_max))
    for number in tl.static_range(len(extras.faults)):
        row_sum = tl.where(load(extras.faults[number], (rows,)) != 0, float("nan"), row_sum)
    if len(extras.gain) > 0:
        share = share * extras.gain[0].to(row_sum.dtype)
    log_sum = tl.log(row_sum)
    once = (Positions(rows.indices, rows.inside & writes_extras),)
    store_all(extras.lse, once, (logit_max + log_sum,))
    store_all(extras.statistics, once, (logit_max, log_sum, row_max))
    return tl.where(row_sum == 0, 0.0, share / row_sum)


@triton.jit
def less_max(logit, logit_max):
    """`logit - logit_max`, but 0 if both are +inf, and -inf if both are -inf."""
    return tl.where(logit == float("inf"), 0.0, logit - finite_max(logit_max))
