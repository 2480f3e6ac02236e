"""Merges the softmax of each split of the keys, in order, and stores attention's results.

A split's *partial* is its weighted sums of the values, then its peak, then its total. An `ending`
is the sinks, the result, its lse, and any statistics.

Bound by reading the partials, which are small and cached.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.plan import ENOUGH_ITEMS
from steelkit._backends.cpu.simd import (
    Index,
    Tensor,
    Value,
    Variable,
    constant,
    fma,
    kernel,
    larger,
    loop,
    scratch,
    unravel,
    vectors,
)


@kernel
def merge_splits(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    partials: Tensor,
    ending: Sequence[Any],
    *,
    width: int,
) -> None:
    """An item is one query of one head."""
    index = unravel(item, grid)
    merge_row(partials[index], index, sizes, ending, width)


def merge_row(
    partials: Tensor,
    index: tuple[Value, ...],
    sizes: Sequence[Index],
    ending: Sequence[Any],
    width: int,
) -> None:
    """Merge the partials of one query, which are at most ENOUGH_ITEMS."""
    (splits, value_depth), (sinks, out, *statistics), dtype = sizes, ending, partials.dtype
    sink = softmax.sink_logit(sinks, index[1], dtype)
    peak = Variable(sink)
    for split in loop(0, splits):
        peak.value = larger(partials[split, value_depth].load(), peak.value)
    fades, total = scratch(dtype, ENOUGH_ITEMS), Variable(softmax.sink_weight(sink, peak.value))
    for split in loop(0, splits):
        fade = softmax.weight(partials[split, value_depth].load(), peak.value)
        fades[split].store(fade)
        total.value = fma(partials[split, value_depth + 1].load(), fade, total.value)

    factor = softmax.normaliser(total.value)
    for column, lanes in vectors(0, value_depth, width):
        sums = Variable(constant(0, dtype, width))
        for split in loop(0, splits):
            sums.value = fma(partials[split, column].load(lanes), fades[split].load(), sums.value)
        out[*index, column].store(sums.value * factor, lanes)
    softmax.store_statistics(statistics, index, peak.value, total.value)
