"""Checks the arrays that give the sequences' lengths and places, and writes the sequence table.

These launches run on one thread. A bad value stops the run before any kernel has used it.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

from steelkit._backends.cpu.attention.kv_layout import TableRow
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.interrupts import fail
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, vectors, when
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, Variable, constant, larger, smaller, where
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem, Sequences
from steelkit._ir.view import View


class _Error(IntEnum):
    QUERY_BOUND = 0
    KEY_BOUND = 1
    LENGTH = 2
    PAGE = 3
    QUERY_POSITION = 4
    KEY_POSITION = 5


def _messages(sequences: Sequences) -> tuple[str, ...]:
    lengths = "seqused_k" if sequences.query_bounds else "key_lengths"
    key_bounds = "cu_seq_k"
    if sequences.key_bounds is sequences.query_bounds:
        key_bounds = "cu_seq_q, which also cuts the keys,"
    bound = "has {} at position {}, but must not fall, and so must be from {} to the {} rows there"
    messages = (
        f"cu_seq_q {bound}",
        f"{key_bounds} {bound}",
        f"{lengths} has {{}} at position {{}}, but that sequence has room for 0 to {{}} keys",
        "block_table has {} at [{}, {}], but with {} pages an entry must be from 0 to {}",
        "sequence {} has {} queries from the position {} on, but i must lie within {} of 0: "
        "the length of any axis of an operand that a bare i indexes, and the range of int32",
        "sequence {} has {} keys, but a bare j indexes an operand's axis of length {}; lengthen it",
    )
    return tuple(f"{sequences.name}: {message}" for message in messages)


def add_table(plan: Plan, problem: AttentionProblem, strip_rows: int) -> View | None:
    """The sequence table, unless all sequences are alike."""
    if (sequences := problem.sequences) is None:
        return None
    table = plan.temporary((sequences.count, len(TableRow._fields)), DType.int64)
    launch = check_sequences(
        1,
        1,
        (sequences.count, problem.q.shape[2], sequences.most_keys, problem.group, strip_rows),
        (sequences.query_bounds, sequences.key_bounds),
        sequences.key_lengths,
        sequences.query_offsets,
        sequences.pages and (sequences.pages, problem.k.shape[0], problem.k.shape[2]),
        sequences.diagonals,
        sequences.position_limits,
        table,
    )
    plan.launches.append(replace(launch, errors=_messages(sequences)))
    return table


@kernel
def check_sequences(
    item: Value,
    sizes: Sequence[Value],
    bounds: Sequence[Tensor | None],
    key_lengths: Tensor | None,
    query_offsets: Any,
    paging: Sequence[Any] | None,
    diagonals: Sequence[Value],
    position_limits: Sequence[Value],
    table: Tensor,
) -> None:
    (count, all_queries, most_keys, group, strip_rows), strips = sizes, Variable(0)
    for number in loop(0, count):
        first_query, queries = _checked_range(bounds[0], number, all_queries, _Error.QUERY_BOUND)
        first_key, keys = _checked_range(bounds[1], number, most_keys, _Error.KEY_BOUND)
        if key_lengths is not None:
            length = key_lengths[number].load()
            with when(_is_outside(length, 0, keys)):
                fail(_Error.LENGTH, length, number, keys)
            keys = length.to(DType.int64)
        if paging is not None:
            _check_pages(number, keys, *paging)

        offset = keys - queries if query_offsets is None else query_offsets[number].load()
        i_limit, j_limit = position_limits
        with when((queries > 0) & _is_outside(offset, -i_limit, i_limit - queries)):
            fail(_Error.QUERY_POSITION, number, queries, offset, i_limit)
        with when((queries > 0) & (keys > j_limit)):
            fail(_Error.KEY_POSITION, number, keys, j_limit)

        offset = offset.to(DType.int64)
        lowest, highest = (smaller(larger(offset + x, -queries), keys) for x in diagonals)
        row = TableRow(queries, keys, lowest, highest, offset, first_query, first_key, strips.value)
        for at, value in enumerate(row):
            table[number, at].store(value)
        strips.value += ceil_div(queries * group, strip_rows)


def _checked_range(
    bounds: Tensor | None, number: Value, size: Value, error: _Error
) -> tuple[Value, Value]:
    """A sequence's first row and its number of rows."""
    start = constant(0, DType.int64)
    if bounds is None:
        return start, size
    least = start
    for position in (number, number + 1):
        start, bound = least, bounds[position].load()
        with when(_is_outside(bound, least, size)):
            fail(error, bound, position, least, size)
        least = bound.to(DType.int64)
    return start, least - start


def _check_pages(number: Value, keys: Value, pages: Tensor, count: Value, size: Value) -> None:
    for position in loop(0, ceil_div(keys, size)):
        page = pages[number, position].load()
        with when(_is_outside(page, 0, count - 1)):
            fail(_Error.PAGE, page, number, position, count, count - 1)


def _is_outside(integer: Value, least: Any, greatest: Value) -> Value:
    wide = integer.to(DType.int64)
    has_wrapped = (wide < 0) & (not integer.dtype.is_signed)
    is_outside: Value = (wide < least) | (wide > greatest) | has_wrapped
    return is_outside


def add_filling(plan: Plan, bounds: View | None, target: View | None, value: float) -> None:
    """Fill the rows of a ragged array that lie before the first sequence or after the last."""
    if bounds and target:
        rows = target if target.rank == 4 else target.insert_axis(-1)
        width = plan.hardware.lanes(target.dtype.widened)
        arguments = bounds, bounds.size - 1, rows, rows.shape[1:], value
        plan.launches.append(fill_ends(1, 1, *arguments, width=width))


@kernel
def fill_ends(
    item: Value,
    bounds: Tensor,
    count: Value,
    target: Tensor,
    shape: Sequence[Value],
    value: Value,
    *,
    width: int,
) -> None:
    heads, rows, columns = shape
    start, stop = (bounds[at].load().to(DType.int64) for at in (0, count))
    for number in loop(0, rows - (stop - start)):
        row = where(number < start, number, number + stop - start)
        for head in loop(0, heads):
            for column, lanes in vectors(0, columns, width):
                target[0, head, row, column].store(value, lanes)
