"""The rows of a large matrix, read in place and in order, a few pairs of vectors at a step.

A kernel that reads through `Streams` does not know whether the elements are stored or packed.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.products import weights
from steelkit._backends.cpu.products.pairs import Pairs
from steelkit._backends.cpu.products.weights import RUN, Weights
from steelkit._backends.cpu.simd import (
    Index,
    Lanes,
    Tensor,
    Value,
    loop,
    scratch,
    smaller,
    vectors,
    when,
)
from steelkit._backends.cpu.simd.target import PREFETCH_BYTES
from steelkit._ir.dtypes import DType

Span: TypeAlias = tuple[Index, Index]

MAX_STEP_VECTORS = 8
_WORDS_AHEAD = 96  # less than for dense rows, since a word lasts several times as long
_MIN_SCALE_ROWS_AHEAD = 4  # the scales of several short rows share a cache line


class Step(NamedTuple):
    position: Index
    lanes: Lanes  # of all its vectors together
    # For packed weights, the step starts at code `skipped` of the run at `word`.
    group: Index = 0
    word: Index = 0
    skipped: int = 0
    number: Index = 0  # of the steps before it in the row

    @property
    def codes(self) -> range:
        return range(self.skipped, self.skipped + self.lanes.width)


class DenseStreams:
    def __init__(self, matrix: Tensor, dtype: DType, width: int) -> None:
        self._matrix, self._dtype, self._width = matrix, dtype, width
        self.pairs = Pairs.of(matrix, dtype, width)

    def from_row(self, row: Index) -> "DenseStreams":
        return DenseStreams(self._matrix[row:].settled(), self._dtype, self._width)

    def ahead(self, rows: Index, is_further: Index) -> "DenseStreams":
        """For prefetching: some rows down, and with an `is_further` of 1 some way along them."""
        columns = is_further * (PREFETCH_BYTES // self._matrix.dtype.itemsize)
        return DenseStreams(self._matrix[rows:, columns:].settled(), self._dtype, self._width)

    def opened(
        self, parts: Sequence["Streams"], rows: Index, span: Span, room: tuple[int, int]
    ) -> Sequence["Streams"]:
        """Parts of the matrix, made ready to load a span of their first rows.

        `room` is the most rows and columns that can be.
        """
        return parts

    def steps(self, start: Index, stop: Index, max_vectors: int) -> Iterator[Step]:
        for position, lanes in vectors(start, stop, 2 * self._width):
            yield Step(position, lanes)

    def load(self, row: Index, step: Step) -> Iterable[Value]:
        """Pairs of vectors, each in the order of `pairs`."""
        return self.pairs.load(self._matrix[row, step.position], step.lanes)

    def prefetch(self, row: Index, step: Step, level: int = 1) -> None:
        self._matrix[row, step.position].prefetch(level, step.lanes.width)


class PackedStreams:
    """Like DenseStreams, for weights whose codes run along the rows."""

    def __init__(self, matrix: Weights, dtype: DType, width: int) -> None:
        assert not matrix.encoding.along_columns
        self._matrix, self._dtype, self._width = matrix, dtype, width
        self.pairs = Pairs(dtype, width, weights.alternates(matrix.encoding.bits))

    def from_row(self, row: Index) -> "PackedStreams":
        matrix = self._matrix[row:, :]
        return self._with(matrix.words.settled(), matrix.scales, matrix.biases)

    def ahead(self, rows: Index, is_further: Index) -> "PackedStreams":
        matrix = self._matrix
        words = matrix.words[rows:, is_further * _WORDS_AHEAD :]
        return self._with(words.settled(), matrix.scales, matrix.biases)

    def opened(
        self, parts: Sequence["Streams"], rows: Index, span: Span, room: tuple[int, int]
    ) -> Sequence["Streams"]:
        """Scales and biases are widened into scratch memory, from where a load spreads them."""
        encoding, dtype, width = self._matrix.encoding, self._dtype, self._width
        matrices = [part._matrix for part in parts if isinstance(part, PackedStreams)]
        start, stop = map(encoding.group_of, span)
        row_length = padded(room[1] // encoding.group_size + width, dtype)
        # With one origin for all, an inner loop needs one register to find them.
        widened = scratch(dtype, len(parts), 2, room[0], row_length)[:, :, :, -start:].settled()
        for row in loop(0, rows):
            for group, lanes in _overlapping_vectors(start, stop, width):
                for number, matrix in enumerate(matrices):
                    for kind, source in enumerate((matrix.scales, matrix.biases)):
                        source[row + max(room[0], _MIN_SCALE_ROWS_AHEAD), group].prefetch()
                        widened[number, kind, row, group].store(source[row, group].load(lanes))
        return [
            self._with(matrix.words, widened[number, 0], widened[number, 1])
            for number, matrix in enumerate(matrices)
        ]

    def steps(self, start: Index, stop: Index, max_vectors: int) -> Iterator[Step]:
        """A step is a whole group if it may be, so that all its vectors share one table."""
        encoding = self._matrix.encoding
        size = min(encoding.group_size, max_vectors * self._width)
        unrolled = max(size, RUN)
        runs_shift = (encoding.group_size // unrolled).bit_length() - 1
        for number in loop(*(encoding.group_of(x) << runs_shift for x in (start, stop))):
            group, word = number >> runs_shift, number * (unrolled // RUN * encoding.bits)
            for skipped in range(0, unrolled, size):
                position, before = number * unrolled + skipped, number * (unrolled // size)
                yield Step(position, Lanes(size), group, word, skipped, before + skipped // size)

    def load(self, row: Index, step: Step) -> Iterable[Value]:
        words, bits = self._matrix.words[row, step.word :], self._matrix.encoding.bits
        return weights.unpack_along(words, step.codes, bits, *self.factors(row, step), self._width)

    def factors(self, row: Index, step: Step) -> tuple[Value, Value]:
        matrix = self._matrix
        return matrix.scales[row, step.group].load(), matrix.biases[row, step.group].load()

    def fields(self, step: Step, first: int, codes_in_lane: int) -> Value:
        """The first row's codes, from some way into a step."""
        words, bits = self._matrix.words[0, step.word :], self._matrix.encoding.bits
        return weights.load_fields(words, step.codes[first:], bits, codes_in_lane, self._width)

    def prefetch(self, row: Index, step: Step, level: int = 1) -> None:
        if step.skipped == 0:
            words = max(step.lanes.width // RUN, 1) * self._matrix.encoding.bits
            self._matrix.words[row, step.word].prefetch(level, words)

    def _with(self, words: Tensor, scales: Tensor, biases: Tensor) -> "PackedStreams":
        matrix = Weights(words, scales, biases, self._matrix.encoding)
        return PackedStreams(matrix, self._dtype, self._width)


def _overlapping_vectors(start: Index, stop: Index, width: int) -> Iterator[tuple[Index, Lanes]]:
    """Like `vectors`, but only a short range is ragged: few CPUs can mask a load of halves."""
    with when(stop - start >= width):
        for position in loop(start, stop, width):
            yield smaller(position, stop - width), Lanes(width)
    with when(stop - start < width):
        yield start, Lanes(width, stop - start)


Streams: TypeAlias = DenseStreams | PackedStreams


def streams_of(matrix: Tensor | Weights, dtype: DType, width: int) -> Streams:
    if isinstance(matrix, Weights):
        return PackedStreams(matrix, dtype, width)
    return DenseStreams(matrix, dtype, width)
