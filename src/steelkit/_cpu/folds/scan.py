"""Scans on the CPU, for any Fold. The operator need not commute.

A result is `base` combined with a `local` carry. The local carry starts afresh every 64 steps,
and `base`, which covers all before, comes from a Cascade, so rounding errors do not pile up along
the axis. If there are few scans, each is cut into *segments*: one pass finds their totals, a small
scan of those gives each its seed, and a last pass writes the results. The problem alone decides
these cuts, so the bits do not depend on the number of threads.

Vectors run along the scanned axis in `scan_rows`, and along a kept one in `scan_columns`. In
`scan_short_rows` one holds several whole rows. All are bound by memory, for a cheap operator.
Their `streams` are the inputs, the operands and the outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._arrays.view import Operand, View, only_views
from steelkit._cpu.complex_parts import as_complex
from steelkit._cpu.elements import (
    load_each,
    prefetch_along,
    prefetch_each,
    store_each,
    vector_width,
    width_to_hold,
)
from steelkit._cpu.folds.carries import (
    Carries,
    Cascade,
    Running,
    VectorFold,
    count_operations,
    interleaves,
    run_together,
    runs_along_rows,
    strip_columns,
    strip_for_cores,
    width_for_groups,
)
from steelkit._cpu.folds.lane_scans import Row, scan_steps
from steelkit._cpu.plan import MIN_TASK_WORK, Plan
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Source,
    Tensor,
    Value,
    apply,
    kernel,
    loop,
    smaller,
    unravel,
    vectors,
)
from steelkit._expr.graph import Graph, identity_graph
from steelkit._integers import ceil_div, round_up
from steelkit._problems import Fold, ScanProblem

_BLOCK_STEPS = 64
_ROWS_AT_ONCE = 4  # for which a column's carry stays in registers
_MAX_LANES = 16
_STREAMING_VECTORS = 16  # the narrowest strip that streams well
_FEW_SCANS = 8  # items, below which a second reading of the input pays for the threads it feeds
_SEGMENT_WORK = 1 << 16
_MIN_SEGMENT_LENGTH = 1024
_MIN_SEGMENTS, _MAX_SEGMENTS = 4, 256
_CHEAP_NODES = 6  # of an operator that is not worth raking


class _Layout(NamedTuple):
    by_rows: bool
    width: int
    group: int = 1  # of rows that interleave


def add_to(plan: Plan, problem: ScanProblem) -> None:
    inputs, operands, outputs = map(as_complex, _streams(problem))
    problem = replace(problem, inputs=inputs, operands=operands, outputs=only_views(outputs))
    kept, length, arrays = problem.kept_shape, problem.length, problem.streams
    width = min(vector_width(plan.target, problem.fold.carry), _MAX_LANES)
    if kept[-1] > 1 and interleaves(arrays, -2, -1):
        _add_short_rows(plan, problem, width)
        return
    if interleaves(arrays, -1, -2):
        layout, narrowest = _Layout(True, width_for_groups(width, kept[-1]), kept[-1]), kept[-1]
    # Outputs count twice: a strided store costs more than a strided load.
    elif runs_along_rows((*arrays, *problem.outputs), length, kept[-1], -2):
        layout, narrowest = _Layout(True, width), 1
    else:
        layout = _Layout(False, min(width, width_to_hold(kept[-1])))
        narrowest = min(kept[-1], _STREAMING_VECTORS * layout.width)
    shortest = max(_SEGMENT_WORK // narrowest, _MIN_SEGMENT_LENGTH, length // _MAX_SEGMENTS)
    segment_length = round_up(shortest, _BLOCK_STEPS)
    segments = ceil_div(length, segment_length)
    if math.prod(kept) >= _FEW_SCANS * narrowest or segments < _MIN_SEGMENTS:
        _add_pass(plan, problem, layout, length)
        return

    def carry_for_each_segment() -> tuple[View, ...]:
        views = (plan.temporary((segments, *kept), dtype) for dtype in problem.fold.carry)
        return tuple(view.permute([*range(1, view.rank), 0]) for view in views)

    totals, seeds = carry_for_each_segment(), carry_for_each_segment()
    first_pass = replace(problem, seed=problem.fold.identity, initial=())
    _add_pass(plan, first_pass, layout, segment_length, totals)
    between = problem.fold.from_carries().to_carries()
    add_to(plan, ScanProblem(between, totals, seeds, problem.seed, problem.initial, False, False))
    last_pass = replace(problem, seed=identity_graph(problem.fold.carry), initial=seeds)
    _add_pass(plan, last_pass, layout, segment_length)


def _add_pass(
    plan: Plan,
    problem: ScanProblem,
    layout: _Layout,
    segment_length: int,
    totals: tuple[View, ...] = (),
) -> None:
    """Scan each segment from its own `initial`. With `totals`, store only each one's last carry."""
    *outer, columns = problem.kept_shape
    segments = ceil_div(problem.length, segment_length)
    streams = (problem.inputs, (), ()) if totals else _streams(problem)
    constants, (by_rows, width, group) = _constants(problem), layout
    ends: list[tuple[Operand, ...]] = [problem.initial, totals]
    if by_rows:
        launch, strip = scan_rows, group
        is_costly = count_operations(problem.fold.combine) > _CHEAP_NODES
        rakes = is_costly and group == 1 and 2 * problem.length >= width * width
        constants |= {"group": group, "rakes": rakes}
        if group > 1:
            streams = tuple(run_together(part, -2) for part in streams)
    else:
        cores = ceil_div(plan.target.cores, segments * math.prod(outer))
        launch, strip = scan_columns, strip_for_cores(problem.fold, width, columns, cores)
        streams, ends = tuple(map(_transposed, streams)), [*map(_transposed, ends)]
    grid = (*outer, segments, ceil_div(columns, strip))
    items, sizes = math.prod(grid), (problem.length, segment_length, columns, strip)
    grain = plan.grain(items, strip * segment_length)
    plan.launches.append(
        launch(items, grain, grid, sizes, streams, *ends, width=width, **constants)
    )


def _add_short_rows(plan: Plan, problem: ScanProblem, width: int) -> None:
    (*outer, rows), length = problem.kept_shape, problem.length
    rows_at_once = width_for_groups(width, length) // length
    item_rows = round_up(MIN_TASK_WORK // length, rows_at_once)
    grid = (*outer, ceil_div(rows, item_rows))
    streams = tuple(run_together(part, -2) for part in _streams(problem))
    items = math.prod(grid)
    work = items, plan.grain(items, min(rows, item_rows) * length)
    arguments = grid, (rows, item_rows), streams, problem.initial
    constants = _constants(problem) | {"length": length, "rows_at_once": rows_at_once}
    plan.launches.append(scan_short_rows(*work, *arguments, **constants))


def _streams(problem: ScanProblem) -> tuple[tuple[Operand, ...], ...]:
    return problem.inputs, problem.operands, problem.outputs


def _transposed(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    return tuple(operand.transpose() for operand in operands)


def _constants(problem: ScanProblem) -> dict[str, Any]:
    return {name: getattr(problem, name) for name in ("fold", "seed", "reverse", "inclusive")}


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
    fold: Fold,
    seed: Graph,
    reverse: bool,
    inclusive: bool,
    length: int,
    rows_at_once: int,
) -> None:
    """An item is a run of rows that follow one another in memory. A vector holds several."""
    *outer, number = unravel(item, grid)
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
    fold: Fold,
    seed: Graph,
    reverse: bool,
    inclusive: bool,
    width: int,
    group: int,
    rakes: bool,
) -> None:
    """An item is one segment of one row, or of a group of rows that interleave."""
    *outer, segment, row = unravel(item, grid)
    length, segment_length = (size * group for size in sizes[:2])
    streams = [[tensor[*outer, row] for tensor in part] for part in streams]
    initial, totals = ([x[*outer, row:, segment] for x in part] for part in (initial, totals))
    if reverse:
        streams = _flipped(length, *streams)
        initial, totals = _flipped(group, initial, totals)
    inputs, operands, outputs = streams
    folding, block_length = VectorFold(fold, width, group), _BLOCK_STEPS * width
    first = segment * segment_length
    stop = smaller(first + segment_length, length)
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
    fold: Fold,
    seed: Graph,
    reverse: bool,
    inclusive: bool,
    width: int,
) -> None:
    """An item is one segment of a strip of columns. The scanned axis is the last but one."""
    *outer, segment, strip = unravel(item, grid)
    length, segment_length, columns, strip_width = sizes
    left = strip * strip_width
    count = smaller(strip_width, columns - left)
    streams = [[tensor[*outer, :, left:] for tensor in part] for part in streams]
    inputs, operands, outputs = _flipped(length, *streams) if reverse else streams
    folding, capacity = VectorFold(fold, width), strip_columns(fold, width)
    first = segment * segment_length
    stop = smaller(first + segment_length, length)
    cascade = Cascade(folding, capacity)
    start_carries, bases, locals_ = (Carries(folding, capacity + width) for _ in range(3))

    for column, lanes in vectors(0, count, width):
        carry = apply(seed, load_each(initial, (*outer, segment, left + column), lanes), width)
        start_carries[column] = bases[column] = carry
        locals_[column] = folding.identity

    for block in loop(0, ceil_div(stop - first, _BLOCK_STEPS)):
        start = first + block * _BLOCK_STEPS
        block_stop = smaller(start + _BLOCK_STEPS, stop)
        for top in loop(start, block_stop, _ROWS_AT_ONCE):
            for column, lanes in vectors(0, count, width):
                base, local = bases[column], Running(locals_[column])
                for row in loop(top, smaller(top + _ROWS_AT_ONCE, block_stop)):
                    prefetch_each([*inputs, *operands], (row + _ROWS_AT_ONCE, column), width)
                    before = local.carry
                    local.carry = folding.combine(
                        before, folding.read(inputs, (row, column), lanes)
                    )
                    if outputs:
                        result = folding.combine(base, local.carry if inclusive else before)
                        folding.write(outputs, (row, column), result, lanes, operands)
                locals_[column] = local.carry
        for column in loop(0, count, width):
            cascade.push(block, column, locals_[column])
            bases[column] = folding.combine(start_carries[column], cascade.total(block + 1, column))
            locals_[column] = folding.identity

    if totals:
        for column, lanes in vectors(0, count, width):
            store_each(totals, (*outer, segment, left + column), bases[column], lanes)
