"""The splitting of K, which feeds many threads from a product with few outputs.

The problem alone decides the *splits*. Each stores its plain sums, and `sum_splits`, which is bound
by memory bandwidth, adds them in order and runs the epilogue.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan
from steelkit._backends.cpu.products.items import Setting, store_result
from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.products.segments import SegmentedProblem
from steelkit._backends.cpu.products.weights import Encoding
from steelkit._backends.cpu.simd import (
    Source,
    Tensor,
    Value,
    Variable,
    constant,
    kernel,
    loop,
    unravel,
    vectors,
)
from steelkit._integers import ceil_div, round_up
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.problems import ProductProblem


class Splits(NamedTuple):
    """A kernel's view of a problem, in which the splits are one more batch axis."""

    batch_shape: tuple[int, ...]
    depth: int  # of each split but perhaps the last
    arguments: tuple[Any, ...]  # for `Product`
    setting: Setting


@contextlib.contextmanager
def splitting(plan: Plan, problem: ProductProblem, items: int, min_depth: int) -> Iterator[Splits]:
    """Surrounds the planning of a kernel that can have `items` for each batch element and split."""
    (m, n, k), batch_shape = problem.sizes, problem.batch_shape
    wanted = min(ceil_div(ENOUGH_ITEMS, items * math.prod(batch_shape)), max(k // min_depth, 1))
    table = problem.piece.table if isinstance(problem, SegmentedProblem) else None
    depth = round_up(k if table else ceil_div(k, wanted), BLOCK_UNIT)
    count, width = ceil_div(k, depth), plan.target.lanes(problem.accumulator)
    if count == 1:
        first = replace(problem, out=problem.out.insert_axis(-3))
    else:
        partials = plan.temporary((*batch_shape, count, m, n), problem.accumulator)
        first = replace(
            problem, out=partials, epilogue=identity_graph([partials.dtype]), operands=()
        )

    masks, packing, segments = problem.masks, problem.b_format, problem.segments
    mask_arrays = (masks.out, masks.lhs, masks.rhs) if masks else (None, None, None)
    b: Any = problem.b
    if packing:
        b = b, packing.scales, packing.biases
    arguments = (m, n, k, depth), first.a, b, first.out, first.operands, mask_arrays, table
    setting = Setting(
        problem.accumulator,
        width,
        masks.block_size if masks else 0,
        first.epilogue,
        Encoding(packing.bits, packing.group_size, packing.along_k) if packing else None,
        segments.axis if segments else None,
    )
    yield Splits((*batch_shape, count), min(depth, k), arguments, setting)

    if count > 1:
        rows = math.prod(batch_shape) * m
        arrays = first.out, problem.operands, problem.out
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
