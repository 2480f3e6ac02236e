"""The loader for a plain `b` with a scale for each block of K, and each column or block of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from steelkit._backends.cpu.loaders.interface import Room, Step
from steelkit._backends.cpu.loaders.plain import PlainLoader, PlainTraits
from steelkit._backends.cpu.panels import Adjustment, Panels
from steelkit._backends.simd.control import Lanes, loop, vectors
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Index, Value, divided
from steelkit._ir.dtypes import DType
from steelkit._ir.problems.products import SCALED_BLOCK


@dataclass(frozen=True)
class ScaledTraits(PlainTraits):
    columns: int  # that share a scale

    def loader(self, arrays: Sequence[Tensor], dtype: DType, width: int) -> "ScaledLoader":
        matrix, scales = arrays
        return ScaledLoader(matrix, dtype, width, _Scales(scales, (SCALED_BLOCK, self.columns)))


class _Scales(NamedTuple):
    tensor: Tensor
    block: tuple[int, ...]
    origin: tuple[Index, ...] = (0, 0)  # in elements

    def moved(self, *indices: Any) -> "_Scales":
        *batch, rows, columns = indices
        starts = (0 if x.start is None else x.start for x in (rows, columns))
        origin = tuple(x + y for x, y in zip(self.origin, starts, strict=True))
        return _Scales(self.tensor[*batch, :, :], self.block, origin)

    def at(self, row: Index, column: Index, lanes: Lanes) -> Value:
        """For a vector, which never crosses a block's edge. If it is in one block, a scalar."""
        places = zip(self.origin, (row, column), self.block, strict=True)
        place = self.tensor[*(divided(start + at, size) for start, at, size in places)]
        return place.load(lanes if self.block[1] == 1 else Lanes(1))  # type: ignore[no-any-return]


class ScaledLoader(PlainLoader):
    def __init__(self, matrix: Tensor, dtype: DType, width: int, scales: _Scales) -> None:
        super().__init__(matrix, dtype, width)
        self._scales = scales

    def __getitem__(self, indices: tuple[Any, ...]) -> Self:
        return self._with(self.matrix[indices], self._scales.moved(*indices))

    @property
    def T(self) -> Self:
        tensor, block, origin = self._scales
        return self._with(self.matrix.T, _Scales(tensor.T, block[::-1], origin[::-1]))

    def stage(
        self, panels: Panels, rows: Value, columns: Value, room: Room, adjust: Adjustment
    ) -> None:
        super().stage(panels, rows, columns, room, adjust)
        for column, lanes in vectors(0, columns, self.width):
            for row in loop(0, rows):
                place = panels[row, column]
                place.store(place.load(Lanes(self.width)) * self._scales.at(row, column, lanes))

    def from_row(self, row: Index) -> Self:
        return self._with(
            self.matrix[row:].settled(), self._scales.moved(slice(row, None), slice(None))
        )

    def load(self, row: Index, step: Step) -> Iterable[Value]:
        scales = self._scales.at(row, step.position, step.lanes)
        halves = self.pairs.split(scales) if scales.width > 1 else [scales] * 2
        return [x * y for x, y in zip(super().load(row, step), halves, strict=True)]

    def _with(self, matrix: Tensor, scales: _Scales | None = None) -> Self:
        return type(self)(matrix, self._dtype, self.width, scales or self._scales)
