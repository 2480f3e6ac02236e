"""Plans for a ScanProblem.

If there are few scans, each is cut into *splits* (reduce-then-scan). One pass finds their totals, a
small scan of those gives each split its seed, and a last pass writes the results. The splits depend
on the Problem alone, so the bits do not depend on the number of threads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cpu.complex_parts import as_complex
from steelkit._backends.cpu.elements import vector_width
from steelkit._backends.cpu.folds import scan
from steelkit._backends.cpu.folds.layouts import (
    interleaves,
    merge_interleaved,
    runs_along_rows,
    strip_for_cores,
    width_for_groups,
)
from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan, count_operations, work_of_element
from steelkit._backends.cpu.relayout import TILE_SIDE, is_contiguous_across
from steelkit._integers import ceil_div, power_of_two_above, round_up
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import ScanProblem
from steelkit._ir.view import Operand, View, only_views
from steelkit._sizes import at_least, at_most

_MAX_LANES = 16
_STREAMING_VECTORS = 16  # the narrowest strip that streams well
_FEW_SCANS = 8  # with fewer items than this, more threads are worth reading the input twice
_SPLIT_WORK = 1 << 16
_MIN_SPLIT_LENGTH = 1024
_MIN_SPLITS, _MAX_SPLITS = 4, 256
_CHEAP_NODES = 6  # an operator with at most this many is not worth a raking scan
_CHEAP_TRANSPOSED, _COSTLY_TRANSPOSED = 64, 512  # the longest rows that get a lane each
_MIN_COSTLY_TRANSPOSED = 8


class _Layout(NamedTuple):
    by_rows: bool
    width: int
    group: int  # of rows that interleave
    narrowest: int  # the fewest scans that make a good item

    @staticmethod
    def choose(problem: ScanProblem, width: int) -> "_Layout":
        columns, arrays = problem.kept_shape[-1], problem.streams
        if interleaves(arrays, -1, -2):
            group = int(columns)
            return _Layout(True, width_for_groups(width, group), group, group)
        # Outputs count twice: a strided store costs more than a strided load.
        by_rows = runs_along_rows((*arrays, *problem.outputs), problem.length, columns, -2)
        if by_rows and not _gains_by_transposing(problem, width):
            return _Layout(True, width, 1, 1)
        # A store that is mostly masked would stall the loads after it.
        width = power_of_two_above(columns) if columns < width else width
        return _Layout(False, width, 1, at_most(columns, _STREAMING_VECTORS * width))


def _gains_by_transposing(problem: ScanProblem, width: int) -> bool:
    """Whether to give each of many rows a lane, which applies the operator once to each element."""
    if problem.kept_shape[-1] < width:
        return False
    if any(is_contiguous_across(x, -1, -2) for x in problem.streams):
        return True
    # A tile reads a piece of many rows, which prefetchers follow only if those lie close.
    return problem.length <= (_COSTLY_TRANSPOSED if _is_costly(problem) else _CHEAP_TRANSPOSED)


def _is_costly(problem: ScanProblem) -> bool:
    return count_operations(problem.fold.combine) > _CHEAP_NODES


def add_to(plan: Plan, problem: ScanProblem) -> None:
    inputs, operands, outputs = map(as_complex, _streams(problem))
    problem = replace(problem, inputs=inputs, operands=operands, outputs=only_views(outputs))
    kept, length = problem.kept_shape, problem.length
    width = min(vector_width(plan.hardware, problem.fold.carry), _MAX_LANES)
    prefers_lanes = _is_costly(problem) and length >= _MIN_COSTLY_TRANSPOSED and kept[-1] >= width
    if kept[-1] > 1 and not prefers_lanes and interleaves(problem.streams, -2, -1):
        _add_short_rows(plan, problem, width)
        return
    layout = _Layout.choose(problem, width)
    shortest = at_least(_SPLIT_WORK // layout.narrowest, _MIN_SPLIT_LENGTH)
    shortest = at_least(shortest, length // _MAX_SPLITS)
    split_length = round_up(shortest, scan.BLOCK_STEPS)
    splits = ceil_div(length, split_length)
    if splits < _MIN_SPLITS or math.prod(kept) >= _FEW_SCANS * layout.narrowest:
        _add_pass(plan, problem, layout, length)
    else:
        _add_splits(plan, problem, layout, split_length)


def _add_splits(plan: Plan, problem: ScanProblem, layout: _Layout, split_length: int) -> None:
    shape = (ceil_div(problem.length, split_length), *problem.kept_shape)

    def carry_for_each_split() -> tuple[View, ...]:
        views = (plan.temporary(shape, dtype) for dtype in problem.fold.carry)
        return tuple(view.permute([*range(1, view.rank), 0]) for view in views)

    totals, seeds = carry_for_each_split(), carry_for_each_split()
    first_pass = replace(problem, seed=problem.fold.identity, initial=())
    _add_pass(plan, first_pass, layout, split_length, totals)
    between = problem.fold.from_carries().to_carries()
    seeding = problem.seed, problem.initial
    add_to(plan, ScanProblem(between, totals, seeds, *seeding, reverse=False, inclusive=False))
    last_pass = replace(problem, seed=identity_graph(problem.fold.carry), initial=seeds)
    _add_pass(plan, last_pass, layout, split_length)


def _add_pass(
    plan: Plan,
    problem: ScanProblem,
    layout: _Layout,
    split_length: int,
    totals: tuple[View, ...] = (),
) -> None:
    """Scan each split from its own `initial`. With `totals`, store only each one's last carry."""
    *outer, columns = problem.kept_shape
    splits = ceil_div(problem.length, split_length)
    streams = (problem.inputs, (), ()) if totals else _streams(problem)
    by_rows, width, group, _ = layout
    constants: dict[str, Any] = {"mode": _mode(problem), "width": width}
    ends: list[tuple[Operand, ...]] = [problem.initial, totals]
    if by_rows:
        launch, strip = scan.scan_rows, group
        rakes = _is_costly(problem) and group == 1 and 2 * problem.length >= width * width
        constants |= {"group": group, "rakes": rakes}
        if group > 1:
            streams = tuple(merge_interleaved(part, -2) for part in streams)
    else:
        cores = ceil_div(plan.hardware.cores, splits * math.prod(outer))
        launch, strip = scan.scan_columns, strip_for_cores(problem.fold, width, columns, cores)
        if any(is_contiguous_across(x, -2, -1) for part in streams for x in part):
            strip = at_most(strip, TILE_SIDE)
        constants["is_short"] = problem.length <= scan.BLOCK_STEPS
        streams, ends = tuple(map(_transposed, streams)), [*map(_transposed, ends)]
    grid = (*outer, splits, ceil_div(columns, strip))
    items, sizes = math.prod(grid), (problem.length, split_length, columns, strip)
    grain = plan.grain(items, strip * split_length * _work(problem))
    plan.launches.append(launch(items, grain, grid, sizes, streams, *ends, **constants))


def _add_short_rows(plan: Plan, problem: ScanProblem, width: int) -> None:
    (*outer, rows), length = problem.kept_shape, int(problem.length)
    rows_at_once = width_for_groups(width, length) // length
    item_rows = round_up(MIN_TASK_WORK // length, rows_at_once)
    grid = (*outer, ceil_div(rows, item_rows))
    streams = tuple(merge_interleaved(part, -2) for part in _streams(problem))
    items = math.prod(grid)
    work = items, plan.grain(items, at_most(rows, item_rows) * length * _work(problem))
    arguments = grid, (rows, item_rows), streams, problem.initial
    constants = {"mode": _mode(problem), "length": length, "rows_at_once": rows_at_once}
    plan.launches.append(scan.scan_short_rows(*work, *arguments, **constants))


def _work(problem: ScanProblem) -> int:
    """For each element. It is combined at least twice, and a result is stored."""
    fold = problem.fold
    return 1 + work_of_element(fold.prologue, fold.combine, fold.combine, fold.epilogue)


def _streams(problem: ScanProblem) -> tuple[tuple[Operand, ...], ...]:
    return problem.inputs, problem.operands, problem.outputs


def _transposed(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    return tuple(operand.transpose() for operand in operands)


def _mode(problem: ScanProblem) -> scan.ScanMode:
    return scan.ScanMode(problem.fold, problem.seed, problem.reverse, problem.inclusive)
