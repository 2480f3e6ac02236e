"""Split-K, which feeds many threads from a product with few outputs.

The splits depend on the problem alone. Each stores its plain sums, and `sum_splits` adds those in
order and runs the epilogue. That kernel is bound by memory bandwidth.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit import _invariance
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.products.work_tiles import Traits, store_result
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, unravel, vectors
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import Value, Variable, constant
from steelkit._integers import ceil_div, clamp, round_up
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View


class Splits(NamedTuple):
    """A product as its kernel sees it, with the splits as one more batch axis."""

    schedule: Schedule
    batch_shape: tuple[int, ...]
    k: int  # of each split but perhaps the last
    arguments: tuple[Any, ...]
    traits: Traits

    def deal(self, plan: Plan, tile: tuple[int, int], work: int) -> tuple[Any, Any]:
        """A launch's items, grain, grid and tile; and the `arguments` of a WorkTile."""
        grid = (*self.batch_shape, *map(ceil_div, self.schedule.sizes, tile))
        items, grain, grid, arrays = self.schedule.deal(plan, grid, tile, work)
        return (items, grain, grid, tile), (*self.arguments, arrays)


@contextlib.contextmanager
def splitting(plan: Plan, schedule: Schedule, items: int, min_k: int) -> Iterator[Splits]:
    """Surrounds the planning of a kernel that can make `items` from each matrix and split."""
    problem, (m, n, k), batch_shape = schedule.problem, schedule.sizes, schedule.batch_shape
    wanted = clamp(k // min_k, 1, ceil_div(ENOUGH_ITEMS, items * math.prod(batch_shape)))
    can_split = schedule.can_split_k and not _invariance.is_on()
    split_k = round_up(ceil_div(k, wanted if can_split else 1), schedule.unit)
    count, dtype = ceil_div(k, split_k), problem.accumulator
    if count == 1:
        yield whole_k(plan, schedule, tuple(x.insert_axis(-3) for x in problem.outputs))
        return
    sums = plan.temporary((*batch_shape, count, m, n), dtype)
    yield _splits(plan, schedule, problem.into(sums), (sums,), count, split_k)

    rows, arrays = math.prod(batch_shape) * m, (sums, problem.operands, problem.outputs)
    work, grid = (rows, plan.grain(rows, count * n)), (*batch_shape, m)
    constants = {"epilogue": problem.epilogue, "width": plan.hardware.lanes(dtype)}
    plan.launches.append(sum_splits(*work, grid, count, n, *arrays, **constants))


def whole_k(plan: Plan, schedule: Schedule, outputs: tuple[View, ...]) -> Splits:
    """The outputs have an axis for the one split."""
    return _splits(plan, schedule, schedule.problem, outputs, 1, schedule.sizes[2])


def _splits(
    plan: Plan,
    schedule: Schedule,
    problem: ProductProblem,
    outputs: tuple[View, ...],
    count: int,
    split_k: int,
) -> Splits:
    dtype, fold = problem.accumulator, problem.totals.fold if problem.totals else None
    width = plan.hardware.lanes(dtype)
    traits = Traits(dtype, width, schedule.loader, schedule.scheduler, problem.epilogue, fold)
    arguments = (*schedule.sizes, split_k), problem.a, schedule.b_arrays, outputs, problem.operands
    return Splits(schedule, (*schedule.batch_shape, count), split_k, arguments, traits)


@kernel
def sum_splits(
    item: Value,
    grid: Sequence[Value],
    splits: Value,
    columns: Value,
    partials: Tensor,
    operands: Sequence[Source],
    outputs: Sequence[Tensor],
    *,
    epilogue: Graph,
    width: int,
) -> None:
    """An item is one row of the result."""
    *batch, row = unravel(item, grid)
    for column, lanes in vectors(0, columns, width):
        total = Variable(constant(0, partials.dtype, width))
        for split in loop(0, splits):
            total.value += partials[*batch, split, row, column].load(lanes)
        store_result(epilogue, total.value, operands, outputs, (*batch, row, column), lanes)
