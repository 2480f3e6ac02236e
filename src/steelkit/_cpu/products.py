"""What GEMM and GEMV share: their arguments, block masks and epilogue."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._cpu.elementwise import load_each
from steelkit._cpu.simd import Index, Source, Tensor, Value, apply, constant, vectors, when
from steelkit._dtypes import DType
from steelkit._expr.graph import Graph
from steelkit._problems import ProductProblem


def arrays_of(problem: ProductProblem) -> tuple[Any, ...]:
    """The kernel argument that `Product` takes apart."""
    masks = problem.masks
    flags = (masks.out, masks.lhs, masks.rhs) if masks else (None, None, None)
    return problem.a, problem.b, problem.out, problem.operands, flags


class Setting(NamedTuple):
    """What a product's kernel is compiled for."""

    dtype: DType  # of the accumulators
    width: int
    block_size: int  # 0 without masks
    epilogue: Graph

    @staticmethod
    def of(problem: ProductProblem, width: int) -> "Setting":
        block_size = problem.masks.block_size if problem.masks else 0
        return Setting(problem.accumulator, width, block_size, problem.epilogue)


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

    @contextlib.contextmanager
    def when_live(self) -> Iterator[None]:
        with when(self.is_live):
            yield

    def scale(self, value: Value) -> Value:
        """A value from the block, times the numeric masks."""
        for factor in self._values:
            if factor.dtype is not DType.bool:
                value = value * factor.to(value.dtype)
        return value


class Product:
    """The matrices of one batch element, from row `top` and column `left` of the result on."""

    def __init__(
        self,
        arrays: Sequence[Any],
        setting: Setting,
        batch: Sequence[Value],
        top: Index,
        left: Index,
    ) -> None:
        a, b, out, operands, masks = arrays
        self.a: Tensor = a[*batch, top:]
        self.b: Tensor = b[*batch, :, left:]
        self._out: Tensor = out[*batch, top:, left:]
        self._operands: list[Source] = [operand[*batch, top:, left:] for operand in operands]
        self._out_mask, self._lhs_mask, self._rhs_mask = (mask and mask[*batch] for mask in masks)
        self._setting, self._top, self._left = setting, top, left

    def out_flags(self, row: Index, column: Index) -> Flags:
        return self._flags(self._out_mask, self._top + row, self._left + column)

    def a_flags(self, row: Index, k: Index) -> Flags:
        return self._flags(self._lhs_mask, self._top + row, k)

    def b_flags(self, k: Index, column: Index) -> Flags:
        return self._flags(self._rhs_mask, k, self._left + column)

    def finish_row(self, row: Index, sums: Tensor, columns: Index) -> None:
        """Store the epilogue of one row of sums."""
        width = self._setting.width
        for column, lanes in vectors(0, columns, width):
            product = self.out_flags(row, column).scale(
                sums[column].load(lanes._replace(valid=None))
            )
            operands = load_each(self._operands, (row, column), lanes)
            [result] = apply(self._setting.epilogue, [product, *operands], width)
            self._out[row, column].store(result, lanes)

    def _flags(self, mask: Tensor | None, row: Index, column: Index) -> Flags:
        if mask is None:
            return Flags([])
        size = self._setting.block_size
        return Flags([mask[row // size, column // size].load()])
