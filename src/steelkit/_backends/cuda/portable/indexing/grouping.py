"""Positions by their index: a stable radix sort, and the bounds of each index once sorted.

An index out of range is *void*: it is sorted last, and kept. Time is linear in the positions, and
for the usual few thousand that of the launches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.operands import Positions, any_of, at, below, load
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels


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
        lower += (span.inside & (_digits(read_keys(keys, span), keys, shift) < digit)).to(
            lower.dtype
        )

    placed = tl.sum(lower)
    for first in range(0, keys.count, WIDTH):
        span = below(first + tl.arange(0, WIDTH), keys.count)
        indices = read_keys(keys, span)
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
def read_keys(keys, span):
    return load(keys.indices, (span,)).to(tl.int64)


@triton.jit
def is_void(indices, keys):
    return (indices < 0) | (indices >= keys.groups)


@triton.jit
def _digits(indices, keys, shift):
    """There is a program for each of a power of two digits, and a last one for void keys."""
    radix = tl.num_programs(0) - 1
    return tl.where(is_void(indices, keys), radix, (indices >> shift).to(tl.int32) & (radix - 1))


@triton.jit
def find_bounds(keys, bounds, ranges, faults, IS_SPARSE: tl.constexpr, WIDTH: tl.constexpr):
    """One program compares each key with the last before it that is not void.

    Where they differ, one range stops and the next starts. `faults` holds a pointer if the keys are
    only said to be sorted.
    """
    follow_earlier_kernels()
    for first in range(0, 2 * ranges, WIDTH):
        ends = first + tl.arange(0, WIDTH)
        tl.store(bounds + ends, 0, ends < 2 * ranges)
    tl.debug_barrier()  # other threads store to the same places below

    latest = tl.full((), -1, keys.count.dtype)  # the position of the last key that was not void
    started = tl.zeros((), keys.count.dtype)
    falls, has_hole = tl.zeros((WIDTH,), tl.int1), tl.zeros((WIDTH,), tl.int1)
    for first in range(0, keys.count, WIDTH):
        position = first + tl.arange(0, WIDTH)
        span = below(position, keys.count)
        key = read_keys(keys, span)
        is_live = span.inside & ~is_void(key, keys)
        earlier = position - 1
        earlier_key = read_keys(keys, Positions((earlier,), span.inside & (earlier >= 0)))
        if len(faults) > 0:
            earlier = tl.where(is_void(earlier_key, keys), -1, earlier)
            earlier = tl.maximum(tl.associative_scan(earlier, 0, _greater), latest)
            earlier_key = read_keys(keys, Positions((earlier,), is_live & (earlier >= 0)))
        follows = is_live & (earlier >= 0)
        starts = is_live & ((earlier < 0) | (key != earlier_key))
        falls |= follows & (key < earlier_key)
        has_hole |= is_live & ~starts & (earlier < position - 1)

        if IS_SPARSE:
            number = started + tl.cumsum(starts.to(tl.int32), 0) - 1
            earlier_number = number - 1
            started += tl.sum(starts.to(tl.int32))
        else:
            number, earlier_number = key, earlier_key
        tl.store(bounds + 2 * number, position, starts)
        tl.store(bounds + 2 * earlier_number + 1, earlier + 1, starts & follows)
        latest = tl.maximum(latest, tl.max(tl.where(is_live, position, -1)))

    if latest >= 0:
        last_number = started - 1 if IS_SPARSE else read_keys(keys, at(latest))
        tl.store(bounds + 2 * last_number + 1, latest + 1)
    if len(faults) > 0:
        tl.store(faults[0], any_of(falls))
        tl.store(faults[0] + 1, any_of(has_hole))


@triton.jit
def _greater(x, y):
    return tl.maximum(x, y)
