"""Positions by their index: a stable radix sort, and the bounds of each index once sorted.

An index out of range is sorted with the nearest that is not, and kept, so that `find_bounds` sees
it. Time is linear in the positions, and for the usual few thousand that of the launches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._cuda.kernels.operands import Positions, any_of, below, load
from steelkit._cuda.kernels.overlap import follow_earlier_kernels

PROBE_BITS = tl.constexpr(5)  # a round of a search costs one wait for memory, however wide it is
_PROBES = tl.constexpr(1 << PROBE_BITS.value)


class Keys(NamedTuple):
    indices: Any  # Strided
    count: Any
    groups: Any


@triton.jit
def sort_by_digit(keys, order, sorted_keys, sorted_order, places, shift, WIDTH: tl.constexpr):
    """A program places the keys that have its number as their digit, which is `shift` bits up.

    `order` holds the positions of the keys, unless they are in place. The last pass has `places`.
    """
    follow_earlier_kernels()
    digit = tl.program_id(0)
    lower = tl.zeros((WIDTH,), keys.count.dtype)
    for first in range(0, keys.count, WIDTH):
        span = below(first + tl.arange(0, WIDTH), keys.count)
        lower += (span.inside & (_digits(_read(keys, span), keys, shift) < digit)).to(lower.dtype)

    placed = tl.sum(lower)
    for first in range(0, keys.count, WIDTH):
        span = below(first + tl.arange(0, WIDTH), keys.count)
        indices = _read(keys, span)
        is_own = span.inside & (_digits(indices, keys, shift) == digit)
        place = placed + tl.cumsum(is_own.to(tl.int32), 0) - 1
        if len(order) > 0:
            positions = tl.load(order[0] + span.indices[0], is_own)
        else:
            positions = span.indices[0]
        tl.store(sorted_keys + place, indices, is_own)
        tl.store(sorted_order + place, positions, is_own)
        if len(places) > 0:
            tl.store(places[0] + positions, place, is_own)
        placed += tl.sum(is_own.to(tl.int32))


@triton.jit
def _read(keys, span):
    return load(keys.indices, (span,)).to(tl.int64)


@triton.jit
def _digits(indices, keys, shift):
    """There are as many programs as digits, which is a power of two."""
    in_range = tl.minimum(tl.maximum(indices, 0), keys.groups - 1)
    return (in_range >> shift).to(tl.int32) & (tl.num_programs(0) - 1)


@triton.jit
def find_bounds(keys, bounds, fault, rounds, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    """The last program checks the keys, and the others search them for GROUPS indices each."""
    follow_earlier_kernels()
    if tl.program_id(0) == tl.num_programs(0) - 1:
        is_bad = tl.zeros((WIDTH,), tl.int1)
        for first in range(0, keys.count, WIDTH):
            span = below(first + tl.arange(0, WIDTH), keys.count)
            indices = _read(keys, span)
            earlier = _read(keys, Positions((tl.maximum(span.indices[0] - 1, 0),), span.inside))
            is_bad |= span.inside & ((indices < 0) | (indices >= keys.groups) | (indices < earlier))
        tl.store(fault, any_of(is_bad))
    else:
        group = tl.program_id(0).to(keys.count.dtype) * GROUPS + tl.arange(0, GROUPS)
        # Even on keys that are out of order, a greater index never ends at an earlier place.
        stop = tl.zeros_like(group)
        ahead = tl.arange(0, _PROBES)[None, :].to(tl.int64)
        for done in range(rounds):
            shift = (rounds - 1 - done) * PROBE_BITS
            further = stop[:, None] + (ahead << shift)
            probes = Positions((further - 1,), (ahead > 0) & (further <= keys.count))
            passed = probes.inside & (_read(keys, probes) <= group[:, None])
            stop += tl.sum(passed.to(stop.dtype), 1) << shift
        stop = tl.where(group == keys.groups - 1, keys.count, stop)
        tl.store(bounds + 2 * group + 1, stop, group < keys.groups)
        tl.store(bounds + 2 * group + 2, stop, group < keys.groups - 1)
        tl.store(bounds + group, 0, group == 0)
