"""The rows of a large matrix, read in place and in order, two vectors at a step.

A kernel that reads through `Streams` does not know whether the elements are stored or packed.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from steelkit._cpu import tiles, weights
from steelkit._cpu.pairs import Pairs
from steelkit._cpu.simd import Index, Lanes, Tensor, Value, loop, scratch, vectors
from steelkit._cpu.simd.target import PREFETCH_BYTES
from steelkit._cpu.weights import RUN, Weights
from steelkit._dtypes import DType


class Step(NamedTuple):
    base: Index
    offset: int  # within a run of codes
    lanes: Lanes

    @property
    def position(self) -> Index:
        return self.base + self.offset


class DenseStreams:
    def __init__(self, matrix: Tensor, dtype: DType, width: int) -> None:
        self._matrix, self._dtype, self._width = matrix, dtype, width
        self.pairs = Pairs.of(matrix, dtype, width)
        self.prefetch_distance = PREFETCH_BYTES // matrix.dtype.itemsize

    def starting_at(self, row: Index, column: Index) -> "DenseStreams":
        return DenseStreams(self._matrix[row:, column:].settled(), self._dtype, self._width)

    def opened(self, rows: Index, start: Index, stop: Index, room: tuple[int, int]) -> "Streams":
        """Ready to load a range of the first rows. `room` is the most rows and columns."""
        return self

    def steps(self, start: Index, stop: Index) -> Iterator[Step]:
        for position, lanes in vectors(start, stop, 2 * self._width):
            yield Step(position, 0, lanes)

    def load(self, row: Index, step: Step) -> list[Value]:
        """Two vectors, in the order of `pairs`."""
        return self.pairs.load(self._matrix[row, step.base], step.lanes)

    def prefetch(self, row: Index, step: Step, level: int = 1) -> None:
        self._matrix[row, step.base].prefetch(level, 2 * self._width)


class PackedStreams:
    """Like DenseStreams, for weights whose codes run along the rows."""

    def __init__(self, matrix: Weights, dtype: DType, width: int) -> None:
        assert not matrix.encoding.along_columns
        self._matrix, self._dtype, self._width = matrix, dtype, width
        self.pairs = Pairs(dtype, width, weights.alternates(matrix.encoding.bits))
        self.prefetch_distance = PREFETCH_BYTES * 8 // matrix.encoding.bits // RUN * RUN

    def starting_at(self, row: Index, column: Index) -> "PackedStreams":
        matrix = self._matrix[row:, column:]
        matrix.words = matrix.words.settled()
        return PackedStreams(matrix, self._dtype, self._width)

    def opened(self, rows: Index, start: Index, stop: Index, room: tuple[int, int]) -> "Streams":
        """Scales and biases are widened into scratch memory, from where a load spreads them."""
        matrix, dtype, width = self._matrix, self._dtype, self._width
        first, last = matrix.group_of(start), matrix.group_of(stop)
        row_length = tiles.padded(room[1] // RUN + width, dtype)
        sources = matrix.scales, matrix.biases
        widened = [scratch(dtype, room[0], row_length)[:, -first:] for _ in sources]
        for row in loop(0, rows):
            for group, lanes in vectors(first, last, width):
                for source, target in zip(sources, widened, strict=True):
                    source[row + room[0], group].prefetch()
                    target[row, group].store(source[row, group].load(lanes))
        staged = Weights([matrix.words, *widened], matrix.group_shift, matrix.encoding)
        return PackedStreams(staged, dtype, width)

    def steps(self, start: Index, stop: Index) -> Iterator[Step]:
        for base in loop(start, stop, RUN):
            for offset in range(0, RUN, 2 * self._width):
                yield Step(base, offset, Lanes(2 * self._width))

    def load(self, row: Index, step: Step) -> list[Value]:
        matrix = self._matrix
        run, group = matrix.words[row, matrix.word_of(step.base) :], matrix.group_of(step.base)
        scale, bias = matrix.scales[row, group].load(), matrix.biases[row, group].load()
        bits = matrix.encoding.bits
        return weights.unpack_along(run, step.offset, bits, scale, bias, self._width)

    def prefetch(self, row: Index, step: Step, level: int = 1) -> None:
        if step.offset == 0:
            self._matrix.words[row, self._matrix.word_of(step.base)].prefetch(level)


Streams: TypeAlias = DenseStreams | PackedStreams


def streams_of(matrix: Tensor | Weights, dtype: DType, width: int) -> Streams:
    if isinstance(matrix, Weights):
        return PackedStreams(matrix, dtype, width)
    return DenseStreams(matrix, dtype, width)
