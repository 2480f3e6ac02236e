"""What GEMM and GEMV share: their arguments, masks, ranges and epilogue, and the splitting of K.

A product with too few outputs to feed many threads has K cut into *splits*, by the problem alone.
Each split then stores its plain sums, and `join_splits` adds them in order and runs the epilogue.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from steelkit._arrays.view import Scalar, Shape
from steelkit._cpu.elements import load_each
from steelkit._cpu.plan import ENOUGH_ITEMS, MIN_TASK_WORK, Plan
from steelkit._cpu.products.weights import Encoding, Weights
from steelkit._cpu.simd import (
    Index,
    Lanes,
    Source,
    Tensor,
    Value,
    Variable,
    apply,
    constant,
    kernel,
    loop,
    scratch,
    smaller,
    unravel,
    vectors,
    when,
    where,
)
from steelkit._cpu.simd.routines import words_at
from steelkit._dtypes import DType
from steelkit._expr.graph import Graph, identity_graph
from steelkit._integers import ceil_div, round_up
from steelkit._problems import ProductProblem

BLOCK_UNIT = 128  # a whole number of mask blocks, whatever their size


class Setting(NamedTuple):
    """What a product's kernel is compiled for."""

    dtype: DType  # of the accumulators
    width: int
    block_size: int  # 0 without masks
    epilogue: Graph
    encoding: Encoding | None  # of a packed `b`
    ranged_axis: str | None  # "m", "n" or "k"


class Ranges(NamedTuple):
    """Some of a product's segments, checked and sorted by falling length."""

    table: Scalar  # the address of three int64 for each: its batch element, start and length
    members: int
    longest: int  # or a little more
    mean: int


@dataclass(frozen=True, kw_only=True)
class RangesProblem(ProductProblem):
    """To a planner, a batch with a member for each range, all as long as the longest."""

    ranges: Ranges

    @property
    def batch_shape(self) -> Shape:
        return (self.ranges.members,)

    @property
    def sizes(self) -> tuple[int, int, int]:
        assert self.segments is not None
        sizes = dict(zip("mnk", super().sizes, strict=True))
        sizes[self.segments.axis] = self.ranges.longest
        return sizes["m"], sizes["n"], sizes["k"]


def grain(plan: Plan, problem: ProductProblem, items: int, work_of_each: int) -> int:
    """How many items make a task. Those of ranges are uneven, so their tasks are kept small."""
    if isinstance(problem, RangesProblem) and problem.ranges.mean < problem.ranges.longest:
        return ceil_div(MIN_TASK_WORK, work_of_each)
    return plan.grain(items, work_of_each)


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
    table = problem.ranges.table if isinstance(problem, RangesProblem) else None
    depth = round_up(k if table else ceil_div(k, wanted), BLOCK_UNIT)
    count, width = ceil_div(k, depth), plan.target.lanes(problem.accumulator)
    if count == 1:
        first = replace(problem, out=problem.out.insert_axis(-3))
    else:
        partials = plan.temporary((*batch_shape, count, m, n), problem.accumulator)
        first = replace(
            problem, out=partials, epilogue=identity_graph([partials.dtype]), operands=()
        )

    masks, packing, segments = problem.masks, problem.packing, problem.segments
    flags = (masks.out, masks.lhs, masks.rhs) if masks else (None, None, None)
    b: Any = problem.b
    if packing:
        b = b, packing.scales, packing.biases
    arguments = (m, n, k, depth), first.a, b, first.out, first.operands, flags, table
    setting = Setting(
        problem.accumulator,
        width,
        masks.block_size if masks else 0,
        first.epilogue,
        Encoding(packing.bits, packing.group_size, packing.along_depth) if packing else None,
        segments.axis if segments else None,
    )
    yield Splits((*batch_shape, count), min(depth, k), arguments, setting)

    if count > 1:
        rows = math.prod(batch_shape) * m
        arrays = first.out, problem.operands, problem.out
        work, grid = (rows, plan.grain(rows, count * n)), (*batch_shape, m)
        plan.launches.append(
            join_splits(*work, grid, count, n, *arrays, epilogue=problem.epilogue, width=width)
        )


def _store_result(
    epilogue: Graph, product: Value, operands: Sequence[Source], out: Tensor, at: Any, lanes: Lanes
) -> None:
    [result] = apply(epilogue, [product, *load_each(operands, at, lanes)], lanes.width)
    out[at].store(result, lanes)


@kernel
def join_splits(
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
        _store_result(epilogue, total.value, operands, out, (*batch, row, column), lanes)


class Flags:
    """The mask values that apply to some block."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values

    def __add__(self, other: "Flags") -> "Flags":
        return Flags([*self._values, *other._values])

    @property
    def is_live(self) -> Value:
        nonzero = (value.to(DType.bool) for value in self._values)
        return functools.reduce(operator.and_, nonzero, constant(True, DType.bool))

    def scale(self, value: Value) -> Value:
        """A value from the block, times the numeric masks."""
        for factor in self._values:
            if factor.dtype is not DType.bool:
                value = value * factor.to(value.dtype)
        return value


class LiveRanges:
    """The live blocks of a range, listed once so that walking them mispredicts few branches."""

    def __init__(
        self,
        span: tuple[Index, Value],
        limit: int,
        size: int,
        flags: Callable[[Value], Flags],
        joins: bool,
    ) -> None:
        """The span is at most `limit` long. With a `size` of 0 it is one block, and live.

        `joins` makes one range of neighbours, for a walk that does not look at the masks again.
        """
        self._span, self._size = span, size
        if not size:
            return
        # Each range's start and stop. A block's start cancels the same stop before it.
        self._edges, count = scratch(DType.int64, 2 * (limit // size + 1)), Variable(0)
        last_stop = Variable(-1)
        for start in loop(*span, size):
            stop, is_live = smaller(start + size, span[1]), flags(start).is_live
            self._edges[count.value].store(start)
            at = count.value + where(is_live & (last_stop.value == start) & joins, -1, 1)
            self._edges[at].store(stop)
            count.value = where(is_live, at + 1, count.value)
            last_stop.value = where(is_live, stop, -1)
        self._count = count.value

    def __iter__(self) -> Iterator[tuple[Index, Value]]:
        if self._size:
            for number in loop(0, self._count, 2):
                yield self._edges[number].load(), self._edges[number + 1].load()
        else:
            yield self._span


class Product:
    """One item of a kernel: a rectangle of one batch element's result, over one split of K.

    Rows, columns and k all count from the item's own origin.
    """

    def __init__(
        self,
        item: Value,
        grid: Sequence[Value],
        rectangle: Sequence[Value],
        arguments: Sequence[Any],
        setting: Setting,
    ) -> None:
        (m, n, k, split_depth), a, b, out, operands, masks, table = arguments
        *batch, split, down, across = unravel(item, grid)
        top, left, front = down * rectangle[0], across * rectangle[1], split * split_depth
        if setting.ranged_axis:
            member, start, length = (
                words_at(table.load())[3 * batch[0] + at].load() for at in range(3)
            )
            batch, stop = [member], start + length
            match setting.ranged_axis:
                case "m":
                    top, m = top + start, stop
                case "n":
                    left, n = left + start, stop
                case "k":
                    front, k = front + start, stop
        if setting.encoding:
            b = Weights(b[0], b[1], b[2], setting.encoding)
        self.rows = smaller(rectangle[0], m - top)
        self.columns = smaller(rectangle[1], n - left)
        self.depth = smaller(split_depth, k - front)
        self.a: Tensor = a[*batch, top:, front:]
        self.b: Tensor | Weights = b[*batch, front:, left:]
        self.out: Tensor = out[*batch, split, top:, left:]
        self._operands: list[Source] = [operand[*batch, top:, left:] for operand in operands]
        self._out_mask, self._lhs_mask, self._rhs_mask = (mask and mask[*batch] for mask in masks)
        self.a_is_masked, self.b_is_masked = masks[1] is not None, masks[2] is not None
        self.a_is_scaled, b_is_scaled = (
            x is not None and x.dtype is not DType.bool for x in masks[1:]
        )
        self.only_selects = not (self.a_is_scaled or b_is_scaled)
        self.masks_columns = self.b_is_masked or masks[0] is not None
        is_plain = setting.epilogue == identity_graph([setting.dtype])
        self.stores_plain_sums = is_plain and not self.masks_columns
        self._setting, self._top, self._left, self._front = setting, top, left, front

    def unless_empty(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the work on an item, which may lie past the end of a short range."""
        if self._setting.ranged_axis in ("m", "n"):
            return when((self.rows > 0) & (self.columns > 0))
        return contextlib.nullcontext()

    def out_flags(self, row: Index, column: Index) -> Flags:
        return self._flags(self._out_mask, self._top + row, self._left + column)

    def a_flags(self, row: Index, k: Index) -> Flags:
        return self._flags(self._lhs_mask, self._top + row, self._front + k)

    def b_flags(self, k: Index, column: Index) -> Flags:
        return self._flags(self._rhs_mask, self._front + k, self._left + column)

    def finish_row(self, row: Index, sums: Tensor) -> None:
        """Store the epilogue of one row of sums."""
        width, epilogue = self._setting.width, self._setting.epilogue
        for column, lanes in vectors(0, self.columns, width):
            product = self.out_flags(row, column).scale(sums[column].load(Lanes(width)))
            _store_result(epilogue, product, self._operands, self.out, (row, column), lanes)

    def _flags(self, mask: Tensor | None, row: Value, column: Value) -> Flags:
        if mask is None:
            return Flags([])
        shift = self._setting.block_size.bit_length() - 1
        return Flags([mask[row >> shift, column >> shift].load()])
