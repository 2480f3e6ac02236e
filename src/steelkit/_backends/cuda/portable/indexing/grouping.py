"""Grouping positions by their index: a stable radix sort, and then the bounds of each index.

An index out of range is *void*: it is kept, and sorted last. Time is linear in the positions. For
the usual few thousand, it is that of the launches.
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
    """One pass, by the digit that is `shift` bits up. Program d places the keys whose digit is d.

    `order` has the keys' original positions, except in the first pass. Only the last has `places`.
    """
    follow_earlier_kernels()
    digit = tl.program_id(0)
    lower = tl.zeros((WIDTH,), keys.count.dtype)
    for first in range(0, keys.count, WIDTH):
        span = below(first + tl.arange(0, WIDTH), keys.count)
        is_lower = span.inside & (_digits(read_keys(keys, span), keys, shift) < digit)
        lower += is_lower.to(lower.dtype)

    placed = tl.sum(lower)
    for first in range(0, keys.count, WIDTH):
        span = below(first + tl.arange(0, WIDTH), keys.count)
        indices = read_keys(keys, span)
        is_own = span.inside & (_digits(indices, keys, shift) == digit)
        place = placed + tl.cumsum(is_own.to(tl.int32), 0) - 1
        positions = span.indices[0] if order is None else tl.load(order + span.indices[0], is_own)
        tl.store(sorted_keys + place, indices, is_own)
        tl.store(sorted_order + place, positions, is_own)
        if places is not None:
            tl.store(places + positions, place, is_own)
        placed += tl.sum(is_own.to(tl.int32))


@triton.jit
def read_keys(keys, span):
    return load(keys.indices, (span,)).to(tl.int64)


@triton.jit
def is_void(indices, keys):
    return (indices < 0) | (indices >= keys.groups)


@triton.jit
def _digits(indices, keys, shift):
    """The number of digits is a power of two. One more program, the last, takes the void keys."""
    radix = tl.num_programs(0) - 1
    return tl.where(is_void(indices, keys), radix, (indices >> shift).to(tl.int32) & (radix - 1))


@triton.jit
def clear_bounds(bounds, ranges, faults, WIDTH: tl.constexpr):
    """Make every range empty. A `find_bounds` of several programs needs this launched first."""
    follow_earlier_kernels()
    program = tl.program_id(0).to(ranges.dtype)
    for first in range(program * WIDTH, 2 * ranges, tl.num_programs(0) * WIDTH):
        ends = first + tl.arange(0, WIDTH)
        tl.store(bounds + ends, 0, ends < 2 * ranges)
    if faults is not None:
        tl.store(faults + tl.arange(0, 2), False)


@triton.jit
def find_bounds(keys, bounds, ranges, faults, IS_SPARSE: tl.constexpr, WIDTH: tl.constexpr):
    """Compare each key with the last one before it that is not void.

    Where they differ, one range stops and the next starts. Sparse ranges are numbered in order, so
    they need a launch of one program. `faults` is None unless keys are only said to be sorted.
    """
    follow_earlier_kernels()
    program, programs = tl.program_id(0).to(keys.count.dtype), tl.num_programs(0)
    if programs == 1:
        clear_bounds(bounds, ranges, faults, WIDTH)
    tl.debug_barrier()  # other threads store to the same places below

    started = tl.zeros((), keys.count.dtype)
    for first in range(program * WIDTH, keys.count, programs * WIDTH):
        position = first + tl.arange(0, WIDTH)
        span = below(position, keys.count)
        key = read_keys(keys, span)
        is_live = span.inside & ~is_void(key, keys)
        earlier = position - 1
        earlier_key = read_keys(keys, Positions((earlier,), span.inside & (earlier >= 0)))
        if faults is not None:
            # Only a block with a live key looks back, so each run of void keys is read once.
            before_block = _last_live(keys, tl.where(any_of(is_live), first, 0), WIDTH)
            earlier = tl.where(is_void(earlier_key, keys), -1, earlier)
            earlier = tl.maximum(tl.associative_scan(earlier, 0, _greater), before_block)
            earlier_key = read_keys(keys, Positions((earlier,), is_live & (earlier >= 0)))
        follows = is_live & (earlier >= 0)
        starts = is_live & ((earlier < 0) | (key != earlier_key))
        if faults is not None:
            tl.store(faults, True, any_of(follows & (key < earlier_key)))
            tl.store(faults + 1, True, any_of(is_live & ~starts & (earlier < position - 1)))

        if IS_SPARSE:
            number = started + tl.cumsum(starts.to(tl.int32), 0) - 1
            earlier_number = number - 1
            started += tl.sum(starts.to(tl.int32))
        else:
            number, earlier_number = key, earlier_key
        tl.store(bounds + 2 * number, position, starts)
        tl.store(bounds + 2 * earlier_number + 1, earlier + 1, starts & follows)

    last = _last_live(keys, tl.where(program == 0, keys.count, 0), WIDTH)
    if last >= 0:
        last_number = started - 1 if IS_SPARSE else read_keys(keys, at(last))
        tl.store(bounds + 2 * last_number + 1, last + 1)


@triton.jit
def _last_live(keys, stop, WIDTH: tl.constexpr):
    """The position of the last key before `stop` that is not void, or -1."""
    found = tl.full((), -1, stop.dtype)
    while (found < 0) & (stop > 0):
        stop -= WIDTH
        position = stop + tl.arange(0, WIDTH)
        key = read_keys(keys, Positions((position,), position >= 0))
        found = tl.max(tl.where((position >= 0) & ~is_void(key, keys), position, -1))
    return found


@triton.jit
def _greater(x, y):
    return tl.maximum(x, y)
