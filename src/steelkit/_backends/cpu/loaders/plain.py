"""The loader for an array that holds its values as they are, in any dtype and layout."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from steelkit._backends.cpu.loaders.interface import FastDots, Room, Span
from steelkit._backends.cpu.loaders.pairs import Pairs
from steelkit._backends.cpu.loaders.plain_dots import PlainDots
from steelkit._backends.cpu.panels import Adjustment, Panels
from steelkit._backends.simd.control import Lanes, vectors
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.target import PREFETCH_BYTES, Target
from steelkit._backends.simd.values import Index, Value
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View

_MIN_DOT_K = 8  # below this, gathering across columns beats adding across lanes


@dataclass(frozen=True)
class PlainTraits:
    dot_columns: ClassVar[int] = 128
    dot_chunk_bytes: ClassVar[int] = 16384  # stays in L1 beside the streams
    needs_fence: ClassVar[bool] = False

    def alignment(self, axis: str) -> int:
        return 1

    def streams_along_k(self, b: View, n: int, k: int) -> bool:
        return n == 1 or (k >= _MIN_DOT_K and abs(b.strides[-2]) <= abs(b.strides[-1]))

    def max_streams(self, target: Target, dtype: DType, rows: int) -> int:
        return target.vector_registers * 3 // 4 // (rows + 2)  # its sums, and a pair to widen

    def loader(self, arrays: Sequence[Tensor], dtype: DType, width: int) -> "PlainLoader":
        return PlainLoader(arrays[0], dtype, width)

    def fast_dots(self, problem: ProductProblem, target: Target, rows: int) -> FastDots | None:
        return PlainDots.choose(problem, target, rows)


class _Step(NamedTuple):
    position: Index
    lanes: Lanes


class PlainLoader:
    def __init__(self, matrix: Tensor, dtype: DType, width: int) -> None:
        self.matrix, self._dtype, self.width = matrix, dtype, width
        self.pairs, self.converts = Pairs.of(matrix, dtype, width), matrix.dtype is not dtype

    def __getitem__(self, indices: tuple[Any, ...]) -> Self:
        return self._with(self.matrix[indices])

    @property
    def T(self) -> Self:
        return self._with(self.matrix.T)

    def stage(
        self, panels: Panels, rows: Value, columns: Value, room: Room, adjust: Adjustment
    ) -> None:
        panels.stage(self.matrix, rows, columns, adjust)

    def from_row(self, row: Index) -> Self:
        return self._with(self.matrix[row:].settled())

    def ahead(self, rows: Index, is_further: Index) -> Self:
        columns = is_further * (PREFETCH_BYTES // self.matrix.dtype.itemsize)
        return self._with(self.matrix[rows:, columns:].settled())

    def opened(self, parts: Sequence[Self], rows: Index, span: Span, room: Room) -> Sequence[Self]:
        return parts

    def steps(self, start: Index, stop: Index, max_vectors: int) -> Iterator[_Step]:
        return map(_Step._make, vectors(start, stop, 2 * self.width))

    def load(self, row: Index, step: _Step) -> Iterable[Value]:
        return self.pairs.load(self.matrix[row, step.position], step.lanes)

    def prefetch(self, row: Index, step: _Step, level: int = 1) -> None:
        self.matrix[row, step.position].prefetch(level, step.lanes.width)

    def _with(self, matrix: Tensor) -> Self:
        return type(self)(matrix, self._dtype, self.width)
