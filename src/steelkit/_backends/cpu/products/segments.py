"""The schedule in which each member of the batch has a range of one axis, like an expert's rows.

The best kernel depends on a segment's length, which a plan cannot know. So there is one launch for
each class of lengths: a GEMV for 1, 2, 3 to 4 and 5 to 8 rows, and GEMM for more. Before each,
`deal_segments` lists the segments of that class, and so decides how many items the launch has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._backends.cpu.indexing.sort import sorted_positions
from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan
from steelkit._backends.cpu.products import gemv
from steelkit._backends.cpu.products.schedules import Deal, Region, Schedule, TileScheduler
from steelkit._backends.cpu.runtime.interrupts import fail
from steelkit._backends.cpu.runtime.launch import RunTimeCount, kernel
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, Variable, larger, smaller
from steelkit._integers import ceil_div, clamp, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem, Segments
from steelkit._ir.view import Shape
from steelkit._sizes import at_most

_GEMV_CLASSES = (1, 1), (2, 2), (3, 4), (5, gemv.MAX_ROWS)  # the shortest and longest in each


def schedules(plan: Plan, problem: ProductProblem, segments: Segments) -> list[Schedule]:
    axis, total = segments.axis, problem.sizes["mnk".index(segments.axis)]
    if segments.groups is None:
        _add_check(plan, segments, total // segments.unit)
    if axis == "k":  # an empty range gives zeros, except among sparse groups
        classes = [(int(segments.is_sparse), total)]
    elif axis == "n" and problem.b_format:  # a GEMV would need `b` on the left
        classes = [(1, total)]
    else:
        classes = [*_GEMV_CLASSES, (gemv.MAX_ROWS + 1, total)]
    return [
        SegmentedSchedule(problem, shortest, longest)
        for shortest, longest in classes
        if round_up(shortest, segments.unit) <= at_most(longest, total)
    ]


@dataclass(frozen=True)
class SegmentedScheduler(TileScheduler):
    axis: int = 0  # among M, N and K

    def locate(self, arrays: Sequence[Any], dense: Region) -> Region:
        member, start, stop = (arrays[0][dense.batch[0], at].load() for at in range(3))
        dense.starts[self.axis], dense.stops[self.axis] = start, stop
        return dense._replace(batch=[member])


@dataclass(frozen=True)
class SegmentedSchedule(Schedule):
    """One class of lengths. It is planned as one longest segment, the hardest case to share out."""

    shortest: int
    longest: int

    can_split_k = False
    batch_shape = (1,)

    @property
    def varies_k(self) -> bool:  # type: ignore[override]
        return self.problem.segmented_axis == "k"

    @property
    def scheduler(self) -> SegmentedScheduler:
        return SegmentedScheduler(axis="mnk".index(self.problem.segmented_axis))

    @property
    def sizes(self) -> tuple[int, int, int]:
        sizes = [*self.problem.sizes]
        sizes[self.scheduler.axis] = self.longest
        return sizes[0], sizes[1], sizes[2]

    def deal(self, plan: Plan, grid: Shape, tile: tuple[int, int], work: int) -> Deal:
        segments, axis = self.problem.segments, self.scheduler.axis
        assert segments is not None
        count, total = segments.bounds.shape[0], self.problem.sizes[axis]
        side = at_most((*tile, total)[axis], self.longest)
        # Ranges of M or N cannot overlap, which bounds the pieces that they are cut into.
        cuts = total // side if side < self.longest else 0
        pieces = count if self.varies_k else at_most(count, total // self.shortest) + cuts
        grid = (pieces, 1, *(1 if at == axis else size for at, size in enumerate(grid[-2:])))

        table, items, spare = (
            plan.temporary(shape, DType.int64) for shape in [(pieces, 3), (1,), (2 * count,)]
        )
        keys = segments.groups.keys if segments.groups and segments.is_sparse else None
        numbers = count, segments.unit, self.shortest, self.longest, side, math.prod(grid[1:])
        arrays = segments.bounds, keys, spare, table, items
        plan.launches.append(deal_segments(1, 1, numbers, *arrays))
        # Uneven segments make uneven items, so tasks are as small as is worthwhile.
        mean = clamp(total // count, max(self.shortest, 1), side)
        grain = ceil_div(MIN_TASK_WORK * side, work * mean)
        return Deal(RunTimeCount(items, math.prod(grid)), grain, grid, (table,))


@kernel
def deal_segments(
    item: Value,
    numbers: Sequence[Value],
    bounds: Tensor,
    keys: Tensor | None,
    spare: Tensor,
    table: Tensor,
    items: Tensor,
) -> None:
    """Cut the segments of one class into pieces of up to `side`, and list those in the table.

    The longest come first, so that the threads end together. Sparse groups come with their `keys`.
    """
    count, unit, shortest, longest, side, tiles_in_piece = numbers

    def span(number: Value) -> tuple[Value, Value]:
        start, stop = (end.to(DType.int64) * unit for end in _ends(bounds, number))
        return start, larger(start, stop)

    def shortfall(number: Value) -> Value:
        start, stop = span(number)
        return longest - smaller(larger(stop - start, shortest), longest)

    order, pieces = sorted_positions(count, shortfall, longest - shortest, spare), Variable(0)
    for rank in loop(0, count):
        start, stop = span(number := order[rank].load())
        with when((stop - start >= shortest) & (stop - start <= longest)):
            member = number if keys is None else keys[number].load()
            for first in loop(start, larger(stop, start + 1), side):  # an empty range is a piece
                for at, value in enumerate((member, first, smaller(first + side, stop))):
                    table[pieces.value, at].store(value)
                pieces.value += 1
    items[0].store(pieces.value * tiles_in_piece)


def _add_check(plan: Plan, segments: Segments, extent: int) -> None:
    count = segments.bounds.shape[0]
    spare = None if segments.axis == "k" else plan.temporary((2 * count,), DType.int64)
    errors = (
        "segmented_mm: segment {} is [{}, {}], but its start and end must each be from 0 to {}",
        "segmented_mm: segments {} and {} are [{}, {}] and [{}, {}], but must not overlap",
    )
    launch = check_segments(1, 1, count, extent, segments.bounds, spare)
    plan.launches.append(replace(launch, errors=errors))


@kernel
def check_segments(
    item: Value, count: Value, extent: Value, bounds: Tensor, spare: Tensor | None
) -> None:
    """Given `spare` memory to sort them in, it also checks that no two overlap."""
    for number in loop(0, count):
        start, stop = _ends(bounds, number)
        # As unsigned, a negative bound is too large.
        with when(larger(start.to(DType.uint64), stop.to(DType.uint64)) > extent.to(DType.uint64)):
            fail(0, number, start, stop, extent)
    if spare is None:
        return
    order = sorted_positions(count, lambda at: bounds[at, 0].load().to(DType.int64), extent, spare)
    previous, reached = Variable(0), Variable(0)
    for rank in loop(0, count):
        start, stop = _ends(bounds, number := order[rank].load())
        with when(start < stop):
            with when(start.to(DType.int64) < reached.value):
                fail(1, previous.value, number, *_ends(bounds, previous.value), start, stop)
            previous.value, reached.value = number, stop.to(DType.int64)


def _ends(bounds: Tensor, number: Value) -> tuple[Value, Value]:
    return bounds[number, 0].load(), bounds[number, 1].load()
