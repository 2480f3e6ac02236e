"""What GEMM and GEMV share: a work tile's part of the matrices, its masks, and its epilogue."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cpu.elements import load_each, store_each
from steelkit._backends.cpu.folds.carries import OrderedFold
from steelkit._backends.cpu.folds.reduce import LEAF_VECTORS, Known, Split, fold_rows
from steelkit._backends.cpu.loaders.interface import LoaderTraits
from steelkit._backends.cpu.products.masks import Flags
from steelkit._backends.cpu.products.schedules import Region, TileScheduler
from steelkit._backends.simd.control import Lanes, loop, unravel, vectors
from steelkit._backends.simd.graphs import apply
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import Index, Value, as_index, divided, smaller
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.problems import Fold


class Traits(NamedTuple):
    """What a product's kernel is compiled for."""

    dtype: DType  # of the accumulators
    width: int
    loader: LoaderTraits
    scheduler: TileScheduler
    epilogue: Graph
    fold: Fold | None  # then the outputs are the carries of each tile of columns: (tiles, m)

    @property
    def block_size(self) -> int:
        return self.scheduler.block_size

    @property
    def k_alignment(self) -> int:
        return max(self.block_size, 2 * self.width, self.loader.alignment("k"))


def store_result(
    epilogue: Graph,
    product: Value,
    operands: Sequence[Source],
    outputs: Sequence[Tensor],
    at: Any,
    lanes: Lanes,
) -> None:
    results = apply(epilogue, [product, *load_each(operands, at, lanes)], lanes.width)
    store_each(outputs, at, results, lanes)


class WorkTile:
    """One item of a kernel: a rectangle of one matrix of the result, over one split of K.

    Rows, columns and k all count from the work tile's own origin.
    """

    def __init__(
        self,
        item: Value,
        grid: Sequence[Value],
        shape: Sequence[Value],
        arguments: Sequence[Any],
        traits: Traits,
    ) -> None:
        """`arguments` come from `Splits.deal`."""
        (m, n, k, split_k), a, b, outputs, operands, schedule = arguments
        *members, split, down, across = unravel(item, grid)
        dense = Region(members, [down * shape[0], across * shape[1], split * split_k], [m, n, k])
        batch, (top, left, front), (m, n, k), masks = traits.scheduler.locate(schedule, dense)
        self.rows = smaller(shape[0], m - top)
        self.columns = smaller(shape[1], n - left)
        self.k = smaller(split_k, k - front)
        self.a: Tensor = a[*batch, top:, front:]
        self.b = traits.loader.loader(b, traits.dtype, traits.width)[*batch, front:, left:]
        corner = (
            (across, slice(top, None)) if traits.fold else (slice(top, None), slice(left, None))
        )
        self.outputs: list[Tensor] = [output[*batch, split, *corner] for output in outputs]
        self._operands: list[Source] = [operand[*batch, top:, left:] for operand in operands]
        self._out_mask, self._lhs_mask, self._rhs_mask = (mask and mask[*batch] for mask in masks)
        self.a_is_masked, self.b_is_masked = masks[1] is not None, masks[2] is not None
        self.a_is_scaled, b_is_scaled = (
            x is not None and x.dtype is not DType.bool for x in masks[1:]
        )
        self.only_selects = not (self.a_is_scaled or b_is_scaled)
        self.masks_columns = self.b_is_masked or masks[0] is not None
        is_plain = traits.epilogue == identity_graph([traits.dtype]) and not traits.fold
        self.stores_plain_sums = is_plain and not self.masks_columns
        self.traits, self._top, self._left, self._front = traits, top, left, front

    def out_flags(self, row: Index, column: Index) -> Flags:
        return self._flags(self._out_mask, self._top + row, self._left + column)

    def a_flags(self, row: Index, k: Index) -> Flags:
        return self._flags(self._lhs_mask, self._top + row, self._front + k)

    def b_flags(self, k: Index, column: Index) -> Flags:
        return self._flags(self._rhs_mask, self._front + k, self._left + column)

    def finish_row(self, row: Index, sums: Tensor) -> None:
        """Store the epilogue of one row of sums."""
        width, epilogue = self.traits.width, self.traits.epilogue
        for column, lanes in vectors(0, self.columns, width):
            product = self.out_flags(row, column).scale(sums[column].load(Lanes(width)))
            store_result(epilogue, product, self._operands, self.outputs, (row, column), lanes)

    def finish_rows(self, top: Value, count: Value, sums: Tensor) -> None:
        width, fold = self.traits.width, self.traits.fold
        if fold is None:
            for row in loop(0, count):
                self.finish_row(top + row, sums[row])
            return

        def lines(first: Value, row: Value) -> tuple[list[Source], Known]:
            row += first
            return [sums[row], *(operand[top + row] for operand in self._operands)], {}

        ordered = OrderedFold(replace(fold, prologue=self.traits.epilogue), width)
        leaves = ceil_div(self.columns, width * LEAF_VECTORS)
        split = Split(as_index(0), ((leaves,), leaves))
        for first in loop(0, count, width):
            rows = smaller(width, count - first)
            carry = fold_rows(ordered, split, self.columns, rows, functools.partial(lines, first))
            store_each(self.outputs, top + first, carry, Lanes(width, rows))

    def _flags(self, mask: Tensor | None, row: Value, column: Value) -> Flags:
        if mask is None:
            return Flags([])
        size = self.traits.block_size
        return Flags([mask[divided(row, size), divided(column, size)].load()])
