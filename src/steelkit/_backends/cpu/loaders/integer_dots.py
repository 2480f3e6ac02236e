"""A GEMV's dot products with quantized weights, in integers: see `rounding`.

A *step* loads a few vectors of words, and shuffles them so that each lane has a whole block. Its
sums are then scaled once for all those vectors. The last step overlaps the one before, where the
staged `a` is zero, so nothing is ragged.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.loaders.interface import Room, Span
from steelkit._backends.cpu.loaders.rounding import Header, Rounding
from steelkit._backends.cpu.panels import stage_transposed
from steelkit._backends.simd.control import Lanes, loop
from steelkit._backends.simd.memory import Place, Tensor, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES, PREFETCH_BYTES, Target
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    constant,
    divided,
    from_numbers,
    smaller,
    where,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import WORD_BITS
from steelkit._ir.problems import ProductProblem

if TYPE_CHECKING:
    from steelkit._backends.cpu.loaders.packed import PackedLoader

_Vector = TypeVar("_Vector")

_LANE_WORDS = 4, 2, 1
_STEPS_TO_OVERLAP = 4  # with fewer, the last one would waste too much
_WORDS_AHEAD, _WORDS_IN_LINE = PREFETCH_BYTES // 4, CACHE_LINE_BYTES // 4
_FACTOR_ROWS_AHEAD = 2


class IntegerDots(NamedTuple):
    rounding: Rounding
    width: int
    streams: int

    @staticmethod
    def choose(problem: ProductProblem, target: Target, rows: int) -> "IntegerDots | None":
        rounding, k = Rounding.choose(problem, target), problem.sizes[2]
        if rounding is None or WORD_BITS % rounding.encoding.bits:
            return None
        # Three digits save only a quarter of the FMAs, so they pay while unpacking dominates.
        if rounding.digits > 1 and rows > (1 if rounding.dot.is_narrow else 2):
            return None
        sums, width = rows * rounding.digits, target.lanes(DType.float32)  # of each stream
        if target.vector_registers >= 32:
            streams = (target.vector_registers - 6) // (sums + max(_LANE_WORDS))
        else:  # words are spilled, but more streams keep more of memory's bandwidth
            streams = 3 if sums <= 3 else 2
        for block in (words * WORD_BITS // rounding.encoding.bits for words in _LANE_WORDS):
            step = block * width
            if block <= rounding.block and (k >= _STEPS_TO_OVERLAP * step or k % step == 0):
                return IntegerDots(rounding._replace(block=block), width, streams)
        return None

    def chunk_k(self, most: int, rows: int) -> int:
        """Long streams gain more than keeping `a` in L1 would."""
        return most

    def staged(self, b: Any, span: Span, room: Room) -> "_Staged":
        return _Staged(self.rounding, self.width, span, room)


class _Staged:
    def __init__(self, rounding: Rounding, width: int, span: Span, room: Room) -> None:
        (encoding, dot, digits, block), (rows, max_k) = rounding, room
        self._rounding, self._width, self._step, self._span = rounding, width, block * width, span
        self._lane_words = count = block * encoding.bits // WORD_BITS
        numbers = [[*range(at * width, (at + 1) * width)] for at in range(count)]
        firsts, *_ = _by_lane(numbers, width, lambda x, y, picks: [(x + y)[at] for at in picks])
        self._starts = [word // count * block for word in firsts]  # of each lane's block
        vectors = rounding.header + block // dot.depth * digits
        self._a = scratch(DType.int32, max_k // self._step, rows, vectors, width)

    def stage(self, rows: Iterable[tuple[Value, Tensor]]) -> Value:
        block, width = self._rounding.block, self._width
        values, is_safe = scratch(DType.float32, block, width), Variable(constant(True, DType.bool))
        table = scratch(DType.int64, width)
        table[0].store(starts := from_numbers(self._starts, DType.int64))
        for row, source in rows:
            for number, k, overlap in self._steps():
                stage_transposed(
                    values, lambda x: source[k + table[x].load() :], width, block, width
                )
                for at in loop(0, where(overlap > 0, block, 0)):
                    place = values[at, 0]
                    place.store(where(starts >= overlap, place.load(Lanes(width)), 0))
                is_safe.value &= self._rounding.round(values, self._a[number, row], width)
        return is_safe.value

    def add(
        self, tile: tiles.Tile, top: Value, streams: Sequence["PackedLoader"], next_row: Index
    ) -> None:
        bits, width = self._rounding.encoding.bits, self._width
        sums = scratch(DType.float32, len(tile), len(streams) * width)  # no registers are left
        for place, cell in tiles.cells(tile, sums):
            place.store(cell.value)
        ahead = [x.words[next_row, (1 - next_row) * _WORDS_AHEAD :].settled() for x in streams]
        for number, k, _ in self._steps():
            word, a = divided(k, WORD_BITS // bits), self._a[number, top:]
            lines = range(0, self._lane_words * width, _WORDS_IN_LINE)
            words = [self._code_words(stream.words[0, word:]) for stream in streams]
            dots = self._dots(a, len(tile), words, [x[word + at] for at in lines for x in ahead])
            self._add_scaled(sums, dots, a, streams, k)
        for place, cell in tiles.cells(tile, sums):
            cell.value = place.load(Lanes(width))

    def _steps(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number, its start, and how far it overlaps what came before."""
        start, stop = self._span
        for number in loop(0, divided(stop - start + (self._step - 1), self._step)):
            k = start + number * self._step
            yield number, smaller(k, stop - self._step), k - (stop - self._step)

    def _code_words(self, source: Tensor) -> Iterator[Value]:
        width = self._width
        loaded = [source[at * width].load(Lanes(width)) for at in range(self._lane_words)]
        words = _by_lane(loaded, width, lambda x, y, picks: x.shuffle(picks, y))
        return self._rounding.code_words(words)

    def _dots(
        self, a: Tensor, rows: int, streams: Sequence[Iterator[Value]], lines: Sequence[Place]
    ) -> tiles.Tile:
        """For each digit of each row. The `lines` are prefetched a few at a time."""
        (_, dot, digits, block), whole = self._rounding, Lanes(self._width)
        firsts = (self._rounding.first_sums(self._header(a[i]), self._width) for i in range(rows))
        tile = [[Variable(first) for _ in streams] for first in itertools.chain(*firsts)]
        share = ceil_div(len(lines), block // dot.depth)
        for at, right in enumerate(zip(*streams, strict=True)):
            for line in lines[at * share :][:share]:
                line.prefetch()
            first = self._rounding.header + at * digits
            left = (a[i, first + x, 0].load(whole) for i in range(rows) for x in range(digits))
            tiles.add_outer_product(tile, left, right, dot)
            tiles.fence(tile)
        return tile

    def _add_scaled(
        self, sums: Tensor, dots: tiles.Tile, a: Tensor, streams: Sequence["PackedLoader"], k: Value
    ) -> None:
        rounding = self._rounding
        size, digits = rounding.encoding.group_size, rounding.digits
        first, groups = divided(k, size), [start // size for start in self._starts]
        for j, stream in enumerate(streams):
            for source in stream.factors:
                source[_FACTOR_ROWS_AHEAD, first].prefetch()
            factors = rounding.factors(*stream.factors_by_lane(0, first, groups))
            for i in range(len(dots) // digits):
                by_digit = [row[j].value for row in dots[i * digits :][:digits]]
                rounding.add_scaled(sums[i, j * self._width], by_digit, self._header(a[i]), factors)

    def _header(self, staged: Tensor) -> Header:
        return lambda at: staged[at, 0].load(Lanes(self._width))


def _by_lane(
    vectors: Sequence[_Vector],
    width: int,
    shuffle: Callable[[_Vector, _Vector, list[int]], _Vector],
) -> list[_Vector]:
    """From consecutive vectors to ones in which each lane has consecutive elements.

    No element leaves its 128 bits, where shuffles are cheapest. So the lanes are out of order.
    """
    if len(vectors) == 1:
        return [*vectors]
    picks = [lane // 4 * 4 + lane % 2 * 2 + lane // 2 % 2 * width for lane in range(width)]
    pairs = [*zip(vectors[::2], vectors[1::2], strict=True)]
    evens, odds = (
        _by_lane([shuffle(x, y, [at + odd for at in picks]) for x, y in pairs], width, shuffle)
        for odd in range(2)
    )
    return [vector for pair in zip(evens, odds, strict=True) for vector in pair]
