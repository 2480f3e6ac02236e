"""Checks the arrays that give the sequences' lengths and places, and writes the sequence table.

Kernels trust the table, so whatever is out of range is clamped here, and its sequence is marked as
bad. Bounds are made to rise, so that no two sequences share a row. Where they fall, there is no
telling which of two bounds is wrong, so the sequences on both sides are bad.

The first program writes the table. Others check one sequence's pages each, or fill the rows that
belong to no sequence. So its time is that of a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.attention.kv_layout import (
    FIRST_STEP,
    FIRST_TILE,
    HAS_BAD_PAGE,
    IS_BAD,
    STEPS,
    field_row,
)
from steelkit._backends.cuda.portable.operands import (
    Positions,
    at,
    below,
    clamp,
    load,
    store,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels

_SEQUENCES_AT_ONCE = tl.constexpr(256)
_ELEMENTS_AT_ONCE = tl.constexpr(512)
_ENTRIES_AT_ONCE = tl.constexpr(8192)
_HUGE = tl.constexpr(1 << 62)


class Given(NamedTuple):
    """As in `Sequences`. Each array is Strided, or None."""

    query_bounds: Any
    key_bounds: Any
    key_lengths: Any
    query_offsets: Any
    all_queries: Any
    most_keys: Any
    diagonals: Any
    position_limits: Any


class Tiling(NamedTuple):
    """Of the kernel that the table is for."""

    queries: Any  # the least and the most that a sequence may have, or else it gets no tile
    packed_heads: Any
    start_steps: Any  # what beginning a tile costs, in steps through the keys


class Ends(NamedTuple):
    """A ragged array, whose rows before the first sequence and after the last get a value."""

    bounds: Any
    array: Any
    shape: Any  # heads, rows and columns
    value: Any


@triton.jit
def list_sequences(
    given,
    pages,
    page_size,
    table,
    tiling,
    ends,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MIRRORED: tl.constexpr,
):
    follow_earlier_kernels()
    program = tl.program_id(0).to(tl.int64)
    first_filler = table.count * (pages is not None) + 1
    if program == 0:
        _write_table(given, table, tiling, ROWS, KEYS, MIRRORED)
    elif program >= first_filler:
        fillers = tl.num_programs(0) - first_filler
        for number in tl.static_range(len(ends)):
            _fill(ends[number], table.count, program - first_filler, fillers)
    elif pages is not None:
        _check_pages(given, pages, page_size, table, program - 1)


@triton.jit
def fill_ends(first_program, ends, count, shares):
    """That part of `list_sequences` alone."""
    follow_earlier_kernels()
    for number in tl.static_range(len(ends)):
        _fill(ends[number], count, (tl.program_id(0) - first_program).to(tl.int64), shares)


@triton.jit
def _write_table(
    given, table, tiling, ROWS: tl.constexpr, KEYS: tl.constexpr, MIRRORED: tl.constexpr
):
    zero = tl.zeros((), tl.int64)
    last_query, last_key, tiles_before, steps_before = zero, zero, zero, zero
    for first in range(0, table.count, _SEQUENCES_AT_ONCE):
        each = below(first + tl.arange(0, _SEQUENCES_AT_ONCE), table.count)
        first_query, queries, is_bad, last_query = _checked_ranges(
            given.query_bounds, each, table.count, given.all_queries, last_query
        )
        first_key, keys, has_bad_keys, last_key = _checked_ranges(
            given.key_bounds, each, table.count, given.most_keys, last_key
        )
        if given.key_lengths is not None:
            length = _read(given.key_lengths, (each,))
            has_bad_keys |= _is_outside(length, 0, keys)
            keys = clamp(length, 0, keys)
        first_i = keys - queries
        if given.query_offsets is not None:
            first_i = tl.broadcast(_read(given.query_offsets, (each,)), keys)[0]
        i_limit, j_limit = given.position_limits
        is_bad |= (
            has_bad_keys | _is_outside(first_i, -i_limit, i_limit - queries) | (keys > j_limit)
        )

        lowest = clamp(first_i + given.diagonals[0], -queries, keys)
        highest = clamp(first_i + given.diagonals[1], -queries, keys)
        rows = tl.where(_is_outside(queries, *tiling.queries), 0, queries * tiling.packed_heads)
        if MIRRORED:
            rows = keys
            fields = (rows, queries, -highest, -lowest, rows * 0, first_i, first_key, first_query)
        else:
            fields = (rows, keys, lowest, highest, first_i, rows * 0, first_query, first_key)
        for field in tl.static_range(len(fields)):
            _write(table, field, each, fields[field])
        _write(table, IS_BAD, each, is_bad)

        tiles = tl.where(each.inside, tl.cdiv(rows, ROWS), 0)
        key_tiles = (
            tl.cdiv(clamp(queries + highest, 0, keys), KEYS) - clamp(lowest, 0, keys) // KEYS
        )
        steps = tl.maximum(tl.maximum(key_tiles, 0) + tiling.start_steps, 1)
        _write(table, STEPS, each, steps)
        tiles_before = _write_running_sum(table, FIRST_TILE, each, tiles, tiles_before)
        steps_before = _write_running_sum(table, FIRST_STEP, each, tiles * steps, steps_before)
    tl.store(field_row(table, FIRST_TILE) + table.count, tiles_before)
    tl.store(field_row(table, FIRST_STEP) + table.count, steps_before)


@triton.jit
def _checked_ranges(bounds, each, count, size, reached):
    """Each sequence's first row and its number of rows; which are bad; and the last first row."""
    number = each.indices[0]
    if bounds is None:
        start = tl.zeros(number.shape, tl.int64)
        return start, start + size, start != 0, reached
    else:
        begins = _read(bounds, (each,))
        ends = _read(bounds, (Positions((number + 1,), each.inside),))
        following = _read(bounds, (Positions((tl.minimum(number + 2, count),), each.inside),))
        rising = tl.associative_scan(tl.where(_is_outside(begins, 0, size), 0, begins), 0, _larger)
        start = tl.maximum(rising, reached)
        stop = tl.where(_is_outside(ends, start, size), start, ends)
        is_bad = (start != begins) | (stop != ends) | ~_is_outside(following, 0, ends - 1)
        return start, stop - start, is_bad, tl.max(start)


@triton.jit
def _check_pages(given, pages, page_size, table, number):
    length = clamp(_read(given.key_lengths, (at(number),)), 0, given.most_keys)
    used = tl.cdiv(length, page_size).to(tl.int32)
    # As unsigned, a negative entry is too large.
    UNSIGNED: tl.constexpr = (
        tl.uint64 if pages.entries.dtype.element_ty.primitive_bitwidth > 32 else tl.uint32
    )
    own = pages.entries + number * pages.strides[0]
    greatest = tl.zeros((_ENTRIES_AT_ONCE,), UNSIGNED)
    for first in range(0, used, _ENTRIES_AT_ONCE):
        position = first + tl.arange(0, _ENTRIES_AT_ONCE)
        entries = tl.load(own + position * pages.strides[1], position < used, other=0)
        greatest = tl.maximum(greatest, entries.to(UNSIGNED))
    _write(table, HAS_BAD_PAGE, at(number), tl.max(greatest) >= pages.count.to(UNSIGNED))


@triton.jit
def _fill(ends, count, share, shares):
    """If the last bound is bad, the rows that may be its sequence's get NaN.

    That may be too many, but the kernel that follows writes over those that it has.
    """
    heads, rows, columns = ends.shape
    start, before_last, stop = [_read(ends.bounds, (at(x),)) for x in (count * 0, count - 1, count)]
    start = tl.where(_is_outside(start, 0, rows), 0, start)
    is_wild = _is_outside(stop, 0, rows)
    is_bad = is_wild | ~_is_outside(before_last, stop + 1, rows)
    stop = tl.where(is_wild, start, tl.maximum(stop, start))
    for number in range(share, rows - (stop - start), shares):
        row = tl.where(number < start, number, number + stop - start)
        value = tl.where(is_bad & (number >= start), float("nan"), ends.value.to(tl.float32))
        for first in range(0, heads * columns, _ELEMENTS_AT_ONCE):
            flat = first + tl.arange(0, _ELEMENTS_AT_ONCE)
            place = Positions((flat // columns, row, flat % columns), flat < heads * columns)
            store(ends.array, (place,), value)


@triton.jit
def _read(integers, groups):
    """As an int64, to which nothing that is added can overflow."""
    value = load(integers, groups)
    if value.dtype == tl.uint64:
        value = tl.minimum(value, _HUGE)
    return clamp(value.to(tl.int64), -_HUGE, _HUGE)


@triton.jit
def _write(table, FIELD: tl.constexpr, each, values):
    tl.store(field_row(table, FIELD) + each.indices[0], values, each.inside)


@triton.jit
def _write_running_sum(table, FIELD: tl.constexpr, each, terms, before):
    _write(table, FIELD, each, before + tl.cumsum(terms, 0) - terms)
    return before + tl.sum(terms)


@triton.jit
def _is_outside(value, least, greatest):
    return (value < least) | (value > greatest)


@triton.jit
def _larger(x, y):
    return tl.maximum(x, y)
