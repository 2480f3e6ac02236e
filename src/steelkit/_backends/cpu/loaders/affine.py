"""The loader for quantized weights, `scale * code + bias`. It is bound by the vector units.

It works in *units* of codes that share a scale: whole groups, or mask blocks if those are smaller.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from steelkit._backends.cpu.loaders import affine_codes, affine_factoring
from steelkit._backends.cpu.loaders.affine_codes import RUN
from steelkit._backends.cpu.loaders.interface import FastDots, Room, Span
from steelkit._backends.cpu.loaders.pairs import Pairs
from steelkit._backends.cpu.panels import Adjustment, Panels, padded, stage
from steelkit._backends.simd.control import Lanes, loop, vectors, when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES, Target
from steelkit._backends.simd.values import Index, Value, divided, smaller
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.view import View

_STAGED_ROWS, _STAGED_VECTORS = 8, 4  # at a time
_WORDS_IN_LINE = CACHE_LINE_BYTES // DType.uint32.itemsize
_WORDS_AHEAD = 96  # fewer bytes than for plain rows, since a word lasts several times as long
_MIN_SCALE_ROWS_AHEAD = 4  # the scales of several short rows share a cache line


@dataclass(frozen=True)
class AffineTraits:
    bits: int
    group_size: int
    along_k: bool
    block_size: int

    dot_columns: ClassVar[int] = (
        384  # `a` is slow to stage and `b` quick to read, so tiles are wide
    )
    dot_chunk_bytes: ClassVar[int] = 65536  # L2 can keep up with unpacking
    needs_fence: ClassVar[bool] = True

    def alignment(self, axis: str) -> int:
        return self.group_size if axis == ("k" if self.along_k else "n") else 1

    def streams_along_k(self, b: View, n: int, k: int) -> bool:
        return self.along_k

    def max_streams(self, target: Target, dtype: DType, rows: int) -> int:
        if self._factors(target, dtype, rows):
            return (target.vector_registers - 3) // (2 * rows + 1)  # a step's sums too, and codes
        return (target.vector_registers - 2) // (rows + 3)  # its scale, bias and weights too

    def loader(self, arrays: Sequence[Tensor], dtype: DType, width: int) -> "AffineLoader":
        words, scales, biases = arrays
        return AffineLoader(words, scales, biases, self, dtype, width, self.along_k)

    def fast_dots(self, b: "AffineLoader", rows: int, span: Span, max_k: int) -> FastDots | None:
        if not self._factors(current().target, b.dtype, rows):
            return None
        return affine_factoring.FactoredDots(b, span, max_k)

    def _factors(self, target: Target, dtype: DType, rows: int) -> bool:
        """Factoring reads whole rows of `a`, so it cannot skip or scale blocks."""
        return not self.block_size and affine_factoring.pays(target, self.bits, dtype, rows)


class AffineStep(NamedTuple):
    position: Index
    lanes: Lanes  # of all its vectors together
    group: Index
    word: Index  # the first of a run
    skipped: int  # the codes from there to the step's first
    number: Index  # of the steps before it in the row

    @property
    def codes(self) -> range:
        return range(self.skipped, self.skipped + self.lanes.width)


@dataclass(frozen=True)
class AffineLoader:
    """Along the codes, an origin starts a group, or else a unit past which nothing is read."""

    words: Tensor
    scales: Tensor
    biases: Tensor
    traits: AffineTraits
    dtype: DType
    width: int
    along_columns: bool  # whether the codes run down the columns. Only rows can be streamed.

    converts = True

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.dtype, self.width, affine_codes.alternates(self.traits.bits))

    @property
    def _unit(self) -> int:
        return min(self.traits.group_size, self.traits.block_size or self.traits.group_size)

    def __getitem__(self, indices: tuple[Any, ...]) -> Self:
        axis = len(indices) - 1 - self.along_columns
        before, start, after = indices[:axis], indices[axis].start, indices[axis + 1 :]
        unit = 0 if start is None else divided(start, self._unit)
        words = self.words[*before, self._words_in(unit) :, *after]
        group = self._group_of(unit)
        scales, biases = (x[*before, group:, *after] for x in (self.scales, self.biases))
        return replace(self, words=words, scales=scales, biases=biases)

    @property
    def T(self) -> Self:
        flipped = replace(self, along_columns=not self.along_columns)
        return replace(flipped, words=self.words.T, scales=self.scales.T, biases=self.biases.T)

    def stage(
        self, panels: Panels, rows: Value, columns: Value, room: Room, adjust: Adjustment
    ) -> None:
        unpack = self._stage_columns if self.along_columns else self._stage_rows
        unpack(panels, rows, columns, room, adjust)

    def from_row(self, row: Index) -> Self:
        moved = self[row:, :]
        return replace(moved, words=moved.words.settled())

    def ahead(self, rows: Index, is_further: Index) -> Self:
        return replace(self, words=self.words[rows:, is_further * _WORDS_AHEAD :].settled())

    def opened(self, parts: Sequence[Self], rows: Index, span: Span, room: Room) -> Sequence[Self]:
        """Scales and biases are widened into scratch memory, from where a load broadcasts them."""
        size = self.traits.group_size
        start, stop = divided(span[0], size), divided(span[1] + (size - self._unit), size)
        row_length = padded(room[1] // size + self.width, self.dtype)
        # With one origin for all the parts, an inner loop needs one register to find them.
        wide = scratch(self.dtype, len(parts), 2, room[0], row_length)[:, :, :, -start:].settled()
        for row in loop(0, rows):
            for group, lanes in _overlapping_vectors(start, stop, self.width):
                for number, part in enumerate(parts):
                    for kind, source in enumerate((part.scales, part.biases)):
                        source[row + max(room[0], _MIN_SCALE_ROWS_AHEAD), group].prefetch()
                        wide[number, kind, row, group].store(source[row, group].load(lanes))
        return [replace(x, scales=wide[at, 0], biases=wide[at, 1]) for at, x in enumerate(parts)]

    def steps(self, start: Index, stop: Index, max_vectors: int) -> Iterator[AffineStep]:
        """A step is a whole unit if it may be, so that all its vectors share one table."""
        size = min(self._unit, max_vectors * self.width)
        unrolled = max(size, RUN)
        bounds = (divided(x, self._unit) * (self._unit // unrolled) for x in (start, stop))
        for number in loop(*bounds):
            group = divided(number, self.traits.group_size // unrolled)
            word = number * (unrolled // RUN * self.traits.bits)
            for skipped in range(0, unrolled, size):
                position, before = number * unrolled + skipped, number * (unrolled // size)
                before += skipped // size
                yield AffineStep(position, Lanes(size), group, word, skipped, before)

    def load(self, row: Index, step: AffineStep) -> Iterable[Value]:
        words, factors = self.words[row, step.word :], self.factors(row, step)
        return affine_codes.unpack_along(words, step.codes, self.traits.bits, *factors, self.width)

    def factors(self, row: Index, step: AffineStep) -> tuple[Value, Value]:
        return self.scales[row, step.group].load(), self.biases[row, step.group].load()

    def prefetch(self, row: Index, step: AffineStep, level: int = 1) -> None:
        if step.skipped == 0:
            words = max(step.lanes.width // RUN, 1) * self.traits.bits
            self.words[row, step.word].prefetch(level, words)

    def _words_in(self, units: Index) -> Index:
        return units * (self._unit // RUN * self.traits.bits)

    def _group_of(self, unit: Index) -> Index:
        return divided(unit, self.traits.group_size // self._unit)

    def _stage_rows(
        self, panels: Panels, rows: Value, columns: Value, room: Room, adjust: Adjustment
    ) -> None:
        for top in loop(0, rows, _STAGED_ROWS):
            height = smaller(_STAGED_ROWS, rows - top)
            [part] = self.opened(
                [self.from_row(top)], height, (0, columns), (_STAGED_ROWS, room[1])
            )
            for row in loop(0, height):
                for step in part.steps(0, columns, _STAGED_VECTORS):
                    part.prefetch(row + _STAGED_ROWS, step)
                    loaded = [*part.load(row, step)]
                    for number in range(len(loaded)):
                        pair, start = loaded[number & -2 :][:2], number % 2 * self.width
                        vector = self.pairs.join(*pair).shuffle(range(start, start + self.width))
                        panels[top + row, step.position + number * self.width].store(adjust(vector))

    def _stage_columns(
        self, panels: Panels, rows: Value, columns: Value, room: Room, adjust: Adjustment
    ) -> None:
        """The words are transposed before they are unpacked, as they are fewer than the weights."""
        bits, width = self.traits.bits, self.width
        units, runs = divided(rows, self._unit), self._unit // RUN
        words = scratch(DType.uint32, room[0] // RUN * bits, width)
        for left, lanes in vectors(0, columns, width):
            panel, count = self[:, left:], width if lanes.valid is None else lanes.valid
            stage(words, panel.words, self._words_in(units), count, width)
            for unit in loop(0, units):
                sources, group = (panel.scales, panel.biases), self._group_of(unit)
                factors = [source[group, 0].load(lanes).to(self.dtype) for source in sources]
                for run in loop(unit * runs, (unit + 1) * runs):
                    panel[:, width:]._prefetch_share(run)
                    codes = [words[run * bits + at, 0].load(Lanes(width)) for at in range(bits)]
                    for row, vector in enumerate(affine_codes.unpack_across(codes, *factors)):
                        panels[run * RUN + row, left].store(adjust(vector))

    def _prefetch_share(self, run: Value) -> None:
        """Each run asks for some of a panel's cache lines, and together they ask for nearly all."""
        count = ceil_div(self.traits.bits * self.width, _WORDS_IN_LINE)
        for line in (run * count + number for number in range(count)):
            self.words[line // self.width * _WORDS_IN_LINE, line % self.width].prefetch()
        for factors in (self.scales, self.biases):
            factors[0, run % self.width].prefetch()


def _overlapping_vectors(start: Index, stop: Index, width: int) -> Iterator[tuple[Index, Lanes]]:
    """Like `vectors`, but only a short range is masked, since few CPUs can mask loads of halves."""
    with when(stop - start >= width):
        for position in loop(start, stop, width):
            yield smaller(position, stop - width), Lanes(width)
    with when(stop - start < width):
        yield start, Lanes(width, stop - start)
