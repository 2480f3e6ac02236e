"""Scans on the CPU, for any Fold. The operator need not commute.

The axis is scanned in blocks of 64 steps. A result is `base`, the total of the earlier blocks,
combined with the `local` prefix within its block. `base` comes from a Cascade, so rounding errors
do not pile up along the axis. An item scans one *split* of the axis, from the split's `initial`.

Vectors run along the scanned axis in `scan_rows`, and along a kept one in `scan_columns`. In
`scan_short_rows` a vector holds several whole rows. All are bound by memory, for a cheap operator.
`streams` are the inputs, the operands and the outputs. If a kernel is given `totals` in place of
outputs, it stores only the last carry of each split.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.elements import load_each, prefetch_along, prefetch_each, store_each
from steelkit._backends.cpu.folds.carries import Carries, Cascade, Running, VectorFold
from steelkit._backends.cpu.folds.lane_scans import Row, scan_steps
from steelkit._backends.cpu.folds.layouts import strip_columns
from steelkit._backends.cpu.relayout import TILE_SIDE, row_major
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel, vectors
from steelkit._backends.simd.graphs import apply
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import Index, Value, smaller
from steelkit._integers import ceil_div
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold

BLOCK_STEPS = TILE_SIDE
_ROWS_AT_ONCE = 4  # for which a column's carry stays in registers


class ScanMode(NamedTuple):
    fold: Fold
    seed: Graph
    reverse: bool
    inclusive: bool


def _flipped(size: Index, *parts: Sequence[Source]) -> list[list[Any]]:
    """Every array of each part, with its first axis reversed."""
    return [[array.flipped(0, size) for array in part] for part in parts]


@kernel
def scan_short_rows(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    streams: Sequence[Sequence[Any]],
    initial: Sequence[Source],
    *,
    mode: ScanMode,
    length: int,
    rows_at_once: int,
) -> None:
    """An item is a run of rows that are adjacent in memory."""
    (*outer, number), (fold, seed, reverse, inclusive) = unravel(item, grid), mode
    rows, item_rows = sizes
    streams = [[tensor[*outer, 0] for tensor in part] for part in streams]
    initial = [source[*outer, :, 0] for source in initial]
    if reverse:
        streams = _flipped(rows * length, *streams)
        [initial] = _flipped(rows, initial)
    inputs, operands, outputs = streams
    folding, first = VectorFold(fold, rows_at_once * length), number * item_rows
    steps = range(folding.steps)

    for row, (_, valid) in vectors(first, smaller(first + item_rows, rows), rows_at_once):
        lanes = Lanes(folding.width, None if valid is None else valid * length)
        prefetch_along([*inputs, *operands], row * length, folding.width)
        carry = scan_steps(folding, folding.read(inputs, row * length, lanes), length)
        if not inclusive:
            carry = folding.pick(carry, (step - 1 if step % length else None for step in steps))
        if initial:
            seeds = apply(seed, load_each(initial, row, Lanes(rows_at_once, valid)), rows_at_once)
            carry = folding.combine([part.repeated(length) for part in seeds], carry)
        folding.write(outputs, row * length, carry, lanes, operands)


@kernel
def scan_rows(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    streams: Sequence[Sequence[Any]],
    initial: Sequence[Source],
    totals: Sequence[Tensor],
    *,
    mode: ScanMode,
    width: int,
    group: int,
    rakes: bool,
) -> None:
    """An item is one split of one row, or of a group of rows that interleave."""
    (*outer, split, row), (fold, seed, reverse, inclusive) = unravel(item, grid), mode
    length, split_length = (size * group for size in sizes[:2])
    streams = [[tensor[*outer, row] for tensor in part] for part in streams]
    initial, totals = ([x[*outer, row:, split] for x in part] for part in (initial, totals))
    if reverse:
        streams = _flipped(length, *streams)
        initial, totals = _flipped(group, initial, totals)
    inputs, operands, outputs = streams
    folding, block_length = VectorFold(fold, width, group), BLOCK_STEPS * width
    first = split * split_length
    stop = smaller(first + split_length, length)
    cascade, line = Cascade(folding, width), Row(folding, inputs, operands, outputs, inclusive)
    seeds = apply(seed, load_each(initial, 0, Lanes(group)), group)
    start_carry = [part.tiled(folding.steps) for part in seeds]
    base = Running(start_carry)

    for block in loop(0, ceil_div(stop - first, block_length)):
        start = first + block * block_length
        scan = line.rake if rakes else line.scan_across_lanes
        cascade.push(block, 0, scan(start, smaller(start + block_length, stop), base.carry))
        base.carry = folding.combine(start_carry, cascade.total(block + 1, 0))

    if totals:
        store_each(totals, 0, [part.first_lanes(group) for part in base.carry], Lanes(group))


@kernel
def scan_columns(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    streams: Sequence[Sequence[Any]],
    initial: Sequence[Source],
    totals: Sequence[Tensor],
    *,
    mode: ScanMode,
    width: int,
    is_short: bool,
) -> None:
    """An item is one split of a strip of columns. The scanned axis is the last but one.

    If it `is_short`, that axis is one block, and needs no `base`.
    """
    (*outer, split, strip), (fold, seed, reverse, inclusive) = unravel(item, grid), mode
    length, split_length, columns, strip_width = sizes
    left = strip * strip_width
    count = smaller(strip_width, columns - left)
    streams = [[tensor[*outer, :, left:] for tensor in part] for part in streams]
    inputs, operands, outputs = _flipped(length, *streams) if reverse else streams
    folding, capacity = VectorFold(fold, width), strip_columns(fold, width)
    first = split * split_length
    stop = smaller(first + split_length, length)
    cascade = Cascade(folding, capacity)
    start_carries, bases, locals_ = (Carries(folding, capacity + width) for _ in range(3))

    def scan_block(streams: Sequence[Source], targets: Sequence[Tensor], steps: Value) -> None:
        sources, extras = streams[: len(inputs)], streams[len(inputs) :]
        for top in loop(0, steps, _ROWS_AT_ONCE):
            for column, lanes in vectors(0, count, width):
                base, local = None if is_short else bases[column], Running(locals_[column])
                for row in loop(top, smaller(top + _ROWS_AT_ONCE, steps)):
                    prefetch_each(streams, (row + _ROWS_AT_ONCE, column), width)
                    before = local.carry
                    element = folding.read(sources, (row, column), lanes)
                    local.carry = folding.combine(before, element)
                    if targets:
                        result = local.carry if inclusive else before
                        result = folding.combine(base, result) if base else result
                        folding.write(targets, (row, column), result, lanes, extras)
                locals_[column] = local.carry

    for column, lanes in vectors(0, count, width):
        carry = apply(seed, load_each(initial, (*outer, split, left + column), lanes), width)
        start_carries[column] = bases[column] = carry
        locals_[column] = carry if is_short else folding.identity

    for block in loop(0, ceil_div(stop - first, BLOCK_STEPS)):
        start = first + block * BLOCK_STEPS
        steps = smaller(BLOCK_STEPS, stop - start)
        read, written = ([x[start:, :] for x in part] for part in ([*inputs, *operands], outputs))
        with row_major(read, written, steps, count) as tiles:
            scan_block(*tiles, steps)
        for column in () if is_short else loop(0, count, width):
            cascade.push(block, column, locals_[column])
            bases[column] = folding.combine(start_carries[column], cascade.total(block + 1, column))
            locals_[column] = folding.identity

    if totals:
        for column, lanes in vectors(0, count, width):
            store_each(totals, (*outer, split, left + column), bases[column], lanes)
