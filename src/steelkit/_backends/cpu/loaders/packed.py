"""The loader for quantized weights, `scale * code + bias`. It is bound by the vector units.

It works in *units* of codes: whole groups, or mask blocks if those are smaller, but at least a run.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from steelkit._backends.cpu.loaders import codes
from steelkit._backends.cpu.loaders.factored_dots import FactoredDots
from steelkit._backends.cpu.loaders.integer_dots import IntegerDots
from steelkit._backends.cpu.loaders.interface import FastDots, Room, Span
from steelkit._backends.cpu.loaders.pairs import Pairs
from steelkit._backends.cpu.panels import Adjustment, Panels, padded, stage
from steelkit._backends.simd.control import Lanes, loop, vectors, when
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES, Target
from steelkit._backends.simd.values import Index, Value, divided, smaller
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import RUN, Encoding
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View

_STAGED_ROWS, _STAGED_VECTORS = 8, 4  # at a time
_WORDS_IN_LINE = CACHE_LINE_BYTES // DType.uint32.itemsize
_WORDS_AHEAD = 96  # fewer bytes than for plain rows, since a word lasts several times as long
_MIN_SCALE_ROWS_AHEAD = 4  # the scales of several short rows share a cache line


@dataclass(frozen=True)
class PackedTraits:
    encoding: Encoding
    along_k: bool
    block_size: int  # of the blocks that the schedule may skip, or 0 if it skips none

    dot_columns: ClassVar[int] = 384  # `a` is slow to stage and `b` quick to read
    dot_chunk_bytes: ClassVar[int] = 65536  # L2 can keep up with unpacking
    needs_fence: ClassVar[bool] = True

    def alignment(self, axis: str) -> int:
        return max(self.encoding.group_size, RUN) if axis == ("k" if self.along_k else "n") else 1

    def streams_along_k(self, b: View, n: int, k: int) -> bool:
        return self.along_k

    def max_streams(self, target: Target, dtype: DType, rows: int) -> int:
        return (target.vector_registers - 2) // (rows + 3)  # its scale, bias and weights too

    def loader(self, arrays: Sequence[Tensor], dtype: DType, width: int) -> "PackedLoader":
        return PackedLoader(arrays[0], arrays[1:], self, dtype, width, self.along_k)

    def fast_dots(self, problem: ProductProblem, target: Target, rows: int) -> FastDots | None:
        """They read whole rows of `a`, so they cannot skip or scale blocks."""
        if self.block_size:
            return None
        integers = IntegerDots.choose(problem, target, rows)
        return integers or FactoredDots.choose(self.encoding, target, problem.accumulator, rows)


class PackedStep(NamedTuple):
    position: Index
    lanes: Lanes  # of all its vectors together
    group: Index
    word: Index  # the first of a run
    skipped: int  # the codes from there to the step's first
    number: Index  # of the steps before it in the row

    @property
    def codes(self) -> range:
        return range(self.skipped, self.skipped + self.lanes.width)


class Runs(NamedTuple):
    """One run of each of some columns, which lie side by side in the lanes."""

    first: Value  # the row of their first code
    left: Index
    words: list[Value]


@dataclass(frozen=True)
class PackedLoader:
    """Along the codes, an origin starts a group, or else a unit past which nothing is read."""

    words: Tensor
    factors: Sequence[Tensor]
    traits: PackedTraits
    dtype: DType
    width: int
    along_columns: bool  # whether the codes run down the columns. Only rows can be streamed.

    converts = True

    @property
    def encoding(self) -> Encoding:
        return self.traits.encoding

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.dtype, self.width, codes.alternates(self.encoding.bits))

    @property
    def _unit(self) -> int:
        size = self.encoding.group_size
        return max(min(size, self.traits.block_size or size), RUN)

    def __getitem__(self, indices: tuple[Any, ...]) -> Self:
        axis = len(indices) - 1 - self.along_columns
        before, start, after = indices[:axis], indices[axis].start, indices[axis + 1 :]
        start = 0 if start is None else start
        words = self.words[*before, self._words_in(start) :, *after]
        group = divided(start, self.encoding.group_size)
        return replace(
            self, words=words, factors=[x[*before, group:, *after] for x in self.factors]
        )

    @property
    def T(self) -> Self:
        flipped = replace(self, along_columns=not self.along_columns)
        return replace(flipped, words=self.words.T, factors=[x.T for x in self.factors])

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
        """Factors are widened into scratch memory, from where a load broadcasts them."""
        size, kinds = self.encoding.group_size, range(len(self.factors))
        start, stop = divided(span[0], size), divided(span[1] + max(size - self._unit, 0), size)
        shape = len(parts), len(kinds), room[0], padded(room[1] // size + self.width, self.dtype)
        # With one origin for all the parts, an inner loop needs one register to find them.
        wide = scratch(self.dtype, *shape)[:, :, :, -start:].settled()
        for row in loop(0, rows):
            for group, lanes in _overlapping_vectors(start, stop, self.width):
                for number, part in enumerate(parts):
                    for source in part.factors:
                        source[row + max(room[0], _MIN_SCALE_ROWS_AHEAD), group].prefetch()
                    for kind, values in enumerate(part.load_factors((row, group), lanes)):
                        wide[number, kind, row, group].store(values)
        return [
            replace(x, factors=[wide[at, kind] for kind in kinds]) for at, x in enumerate(parts)
        ]

    def steps(self, start: Index, stop: Index, max_vectors: int) -> Iterator[PackedStep]:
        """A step is a whole unit if it may be, so that all its vectors share one table."""
        size = min(self._unit, max_vectors * self.width)
        unrolled, group_size = max(size, RUN), self.encoding.group_size
        for number in loop(divided(start, unrolled), divided(stop, unrolled)):
            group = divided(number, max(group_size // unrolled, 1)) * max(unrolled // group_size, 1)
            word = number * self._words_in(unrolled)
            for skipped in range(0, unrolled, size):
                position, before = number * unrolled + skipped, number * (unrolled // size)
                before += skipped // size
                yield PackedStep(position, Lanes(size), group, word, skipped, before)

    def load(self, row: Index, step: PackedStep) -> Iterable[Value]:
        def factors_of(groups: Sequence[int]) -> list[Value]:
            return self.factors_by_lane(row, step.group, groups)

        words = self.words[row, step.word :]
        return codes.unpack_along(words, step.codes, self.encoding, factors_of, self.width)

    def load_factors(self, place: tuple[Index, Index], lanes: Lanes) -> list[Value]:
        stored = (source[place].load(lanes) for source in self.factors)
        return [codes.widen_factor(x, self.encoding, self.dtype) for x in stored]

    def factors_by_lane(self, row: Index, first: Index, groups: Sequence[int]) -> list[Value]:
        """Each lane's group counts from the `first`. If all share one, these are scalars."""
        least, count = min(groups), max(groups) - min(groups) + 1
        found = self.load_factors((row, first + least), Lanes(count))
        return [x.shuffle([at - least for at in groups]) if count > 1 else x for x in found]

    def prefetch(self, row: Index, step: PackedStep, level: int = 1) -> None:
        if step.skipped == 0:
            words = max(step.lanes.width // RUN, 1) * self.encoding.bits
            self.words[row, step.word].prefetch(level, words)

    def runs_across(
        self, rows: Value, columns: Value, room: Room
    ) -> Iterator[tuple[Runs, list[list[Value]]]]:
        """If the codes run down the columns: all their runs, and the factors of each one's groups.

        The words are transposed before they are unpacked, as they are fewer than the weights.
        """
        (_, bits, group_size, _), width = self.encoding, self.width
        words = scratch(DType.uint32, room[0] // RUN * bits, width)
        for left, lanes in vectors(0, columns, width):
            panel, count = self[:, left:], width if lanes.valid is None else lanes.valid
            stage(words, panel.words, self._words_in(rows), count, width)
            for top in loop(0, rows, self._unit):
                groups = range(ceil_div(RUN, group_size))
                first = divided(top, group_size)
                factors = [panel.load_factors((first + at, 0), lanes) for at in groups]
                for run in loop(divided(top, RUN), divided(top + self._unit, RUN)):
                    panel[:, width:]._prefetch_share(run)
                    loaded = [words[run * bits + at, 0].load(Lanes(width)) for at in range(bits)]
                    yield Runs(run * RUN, left, loaded), factors

    def _words_in(self, count: Index) -> Index:
        return divided(count, RUN) * self.encoding.bits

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
        encoding = self.encoding
        for (first, left, words), factors in self.runs_across(rows, columns, room):
            for code in range(RUN):
                field = codes.field_across(words, code, encoding.bits)
                weights = codes.weights_of(field, encoding, factors[code // encoding.group_size])
                panels[first + code, left].store(adjust(weights))

    def _prefetch_share(self, run: Value) -> None:
        """Each run asks for some of a panel's cache lines, and together they ask for nearly all."""
        count = ceil_div(self.encoding.bits * self.width, _WORDS_IN_LINE)
        for line in (run * count + number for number in range(count)):
            self.words[line // self.width * _WORDS_IN_LINE, line % self.width].prefetch()
        for source in self.factors:
            source[0, run % self.width].prefetch()


def _overlapping_vectors(start: Index, stop: Index, width: int) -> Iterator[tuple[Index, Lanes]]:
    """Like `vectors`, but only a short range is masked, since few CPUs can mask loads of halves."""
    with when(stop - start >= width):
        for position in loop(start, stop, width):
            yield smaller(position, stop - width), Lanes(width)
    with when(stop - start < width):
        yield start, Lanes(width, stop - start)
