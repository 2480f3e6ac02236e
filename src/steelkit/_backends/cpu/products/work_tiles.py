"""What GEMM and GEMV share: a work tile's part of the matrices, its masks, and its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.elements import load_each
from steelkit._backends.cpu.loaders.interface import LoaderTraits
from steelkit._backends.cpu.products.masks import Flags
from steelkit._backends.cpu.products.schedules import Region, TileScheduler
from steelkit._backends.simd.control import Lanes, unravel, vectors
from steelkit._backends.simd.graphs import apply
from steelkit._backends.simd.memory import Source, Tensor
from steelkit._backends.simd.values import Index, Value, divided, smaller
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph, identity_graph


class Traits(NamedTuple):
    """What a product's kernel is compiled for."""

    dtype: DType  # of the accumulators
    width: int
    loader: LoaderTraits
    scheduler: TileScheduler
    epilogue: Graph

    @property
    def block_size(self) -> int:
        return self.scheduler.block_size

    @property
    def k_alignment(self) -> int:
        return max(self.block_size, self.width, self.loader.alignment("k"))


def store_result(
    epilogue: Graph, product: Value, operands: Sequence[Source], out: Tensor, at: Any, lanes: Lanes
) -> None:
    [result] = apply(epilogue, [product, *load_each(operands, at, lanes)], lanes.width)
    out[at].store(result, lanes)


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
        (m, n, k, split_k), a, b, out, operands, schedule = arguments
        *members, split, down, across = unravel(item, grid)
        dense = Region(members, [down * shape[0], across * shape[1], split * split_k], [m, n, k])
        batch, (top, left, front), (m, n, k), masks = traits.scheduler.locate(schedule, dense)
        self.rows = smaller(shape[0], m - top)
        self.columns = smaller(shape[1], n - left)
        self.k = smaller(split_k, k - front)
        self.a: Tensor = a[*batch, top:, front:]
        self.b = traits.loader.loader(b, traits.dtype, traits.width)[*batch, front:, left:]
        self.out: Tensor = out[*batch, split, top:, left:]
        self._operands: list[Source] = [operand[*batch, top:, left:] for operand in operands]
        self._out_mask, self._lhs_mask, self._rhs_mask = (mask and mask[*batch] for mask in masks)
        self.a_is_masked, self.b_is_masked = masks[1] is not None, masks[2] is not None
        self.a_is_scaled, b_is_scaled = (
            x is not None and x.dtype is not DType.bool for x in masks[1:]
        )
        self.only_selects = not (self.a_is_scaled or b_is_scaled)
        self.masks_columns = self.b_is_masked or masks[0] is not None
        is_plain = traits.epilogue == identity_graph([traits.dtype])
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
            store_result(epilogue, product, self._operands, self.out, (row, column), lanes)

    def _flags(self, mask: Tensor | None, row: Value, column: Value) -> Flags:
        if mask is None:
            return Flags([])
        size = self.traits.block_size
        return Flags([mask[divided(row, size), divided(column, size)].load()])
