"""Split-K, which feeds many threads from a product with few outputs.

The splits depend on the problem alone. Each stores its plain sums, and `sum_splits` adds those in
order and runs the epilogue. That kernel is bound by memory bandwidth.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan
from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.products.work_tiles import Traits, store_result
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, unravel, vectors
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import Value, Variable, constant
from steelkit._integers import ceil_div, clamp, round_up
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._sizes import at_most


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
    split_k = round_up(ceil_div(k, wanted if schedule.can_split_k else 1), BLOCK_UNIT)
    count, dtype = ceil_div(k, split_k), problem.accumulator
    if count == 1:
        sums, epilogue, operands = problem.out.insert_axis(-3), problem.epilogue, problem.operands
    else:
        sums = plan.temporary((*batch_shape, count, m, n), dtype)
        epilogue, operands = identity_graph([dtype]), ()

    width = plan.hardware.lanes(dtype)
    traits = Traits(dtype, width, schedule.loader, schedule.scheduler, epilogue)
    arguments = (m, n, k, split_k), problem.a, schedule.b_arrays, sums, operands
    yield Splits(schedule, (*batch_shape, count), at_most(split_k, k), arguments, traits)

    if count > 1:
        rows, arrays = math.prod(batch_shape) * m, (sums, problem.operands, problem.out)
        work, grid = (rows, plan.grain(rows, count * n)), (*batch_shape, m)
        plan.launches.append(
            sum_splits(*work, grid, count, n, *arrays, epilogue=problem.epilogue, width=width)
        )


@kernel
def sum_splits(
    item: Value,
    grid: Sequence[Value],
    splits: Value,
    columns: Value,
    partials: Tensor,
    operands: Sequence[Source],
    out: Tensor,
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
        store_result(epilogue, total.value, operands, out, (*batch, row, column), lanes)
