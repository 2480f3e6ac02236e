"""What GEMM and GEMV share: an item's part of the matrices, its masks, and its epilogue."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.elements import load_each
from steelkit._backends.cpu.products.masks import Flags
from steelkit._backends.cpu.products.weights import Encoding, Weights
from steelkit._backends.cpu.simd import (
    Index,
    Lanes,
    Source,
    Tensor,
    Value,
    apply,
    smaller,
    unravel,
    vectors,
    when,
)
from steelkit._backends.cpu.simd.memory import Uniform
from steelkit._backends.cpu.simd.routines import words_at
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph, identity_graph


class Setting(NamedTuple):
    """What a product's kernel is compiled for."""

    dtype: DType  # of the accumulators
    width: int
    block_size: int  # 0 without masks
    epilogue: Graph
    encoding: Encoding | None  # of a packed `b`
    segment_axis: str | None  # "m", "n" or "k"


def store_result(
    epilogue: Graph, product: Value, operands: Sequence[Source], out: Tensor, at: Any, lanes: Lanes
) -> None:
    [result] = apply(epilogue, [product, *load_each(operands, at, lanes)], lanes.width)
    out[at].store(result, lanes)


def _read_segment(table: Uniform, number: Value) -> list[Value]:
    """An entry of the table of a Piece."""
    return [words_at(table.load())[3 * number + at].load() for at in range(3)]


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
        """`arguments` are those of a Splits."""
        (m, n, k, split_depth), a, b, out, operands, masks, table = arguments
        *batch, split, down, across = unravel(item, grid)
        top, left, front = down * rectangle[0], across * rectangle[1], split * split_depth
        if setting.segment_axis:
            member, start, length = _read_segment(table, batch[0])
            batch, stop = [member], start + length
            match setting.segment_axis:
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
        self.setting, self._top, self._left, self._front = setting, top, left, front

    def unless_empty(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the work on an item, which may lie past the end of a short segment."""
        if self.setting.segment_axis in ("m", "n"):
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
        width, epilogue = self.setting.width, self.setting.epilogue
        for column, lanes in vectors(0, self.columns, width):
            product = self.out_flags(row, column).scale(sums[column].load(Lanes(width)))
            store_result(epilogue, product, self._operands, self.out, (row, column), lanes)

    def _flags(self, mask: Tensor | None, row: Value, column: Value) -> Flags:
        if mask is None:
            return Flags([])
        shift = self.setting.block_size.bit_length() - 1
        return Flags([mask[row >> shift, column >> shift].load()])
