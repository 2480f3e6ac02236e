"""How attention's tiled kernels, forward and backward, walk the scores.

A *strip* is as many rows as a register tile has lanes, and a *block* is a few strips that share
each staged tile of keys. Scores are held transposed, with a query in each lane. A strip visits only
the keys in its band, and the tiles that `tile_kinds` found live; only a mixed one is masked.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import softmax, tile_kinds
from steelkit._backends.cpu.attention.query_rows import QueryRows
from steelkit._backends.cpu.attention.score_functions import Rules
from steelkit._backends.cpu.panels import Adjustment, stage_transposed
from steelkit._backends.cpu.simd import (
    Index,
    Lanes,
    Partial,
    Tensor,
    Value,
    Variable,
    checkpoint,
    constant,
    larger,
    loop,
    scratch,
    smaller,
    when,
    where,
)
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import CLEAR, DEAD, MIXED
from steelkit._ir.expr.graph import Graph

KEY_TILE = 64
MAX_STRIPS = 8


class Setting(NamedTuple):
    """What a tiled kernel is compiled for."""

    dtype: DType
    width: int
    depth: int
    value_depth: int
    tile_rows: int  # keys or value columns in the register tile
    tile_vectors: int

    @property
    def strip_rows(self) -> int:
        return self.tile_vectors * self.width


class Block:
    """The strips that start at the rows of `range(first, stop, step)`: MAX_STRIPS at most."""

    def __init__(
        self,
        setting: Setting,
        rules: Rules,
        rows: QueryRows,
        kinds: Tensor | None,
        first: Value,
        stop: Value,
        step: Index,
    ) -> None:
        self.setting, self.rules, self.rows, self.kinds = setting, rules, rows, kinds
        self._first, self._stop, self._step = first, stop, step
        self._count = (stop - first + (step - 1)) // step
        self._places = scratch(DType.int32, MAX_STRIPS, 2, setting.strip_rows)

    def strips(self) -> Iterator["Strip"]:
        for index in loop(0, self._count):
            top = self._first + index * self._step
            height = smaller(self.setting.strip_rows, self._stop - top)
            yield Strip(self, index, top, height, self._places[index])

    def live_tiles(self) -> Iterator[tuple[Value, Value]]:
        """The first key, and the number of keys, of each tile that some strip may visit."""
        start, stop = self.rows.seen_by_any(self._first, self._stop - 1)
        for run in self._live_spans(start, stop, tile_kinds.READ_AT_ONCE):
            run_stop = smaller(run + tile_kinds.READ_AT_ONCE * KEY_TILE, stop)
            for origin in self._live_spans(larger(run, start), run_stop, 1):
                yield origin, smaller(KEY_TILE, stop - origin)
            with when(run_stop < stop):
                checkpoint()

    def _live_spans(self, start: Value, stop: Value, tile_count: int) -> Iterator[Value]:
        """The first key of each aligned span of tiles in which some strip has a live one."""
        size = tile_count * KEY_TILE
        for origin in loop(start - start % size, stop, size):
            is_live = Variable(constant(self.kinds is None, DType.bool))
            for strip in () if self.kinds is None else self.strips():
                is_live.value |= (strip.kind(origin, tile_count) != DEAD).any()
            with when(is_live.value):
                yield origin


class Keys(NamedTuple):
    """The keys from `start` to `stop` of the tile whose first is number `origin`."""

    origin: Value
    start: Value
    stop: Value


class Strip:
    """Its *tiles* have a row for each key of a tile, and a lane for each of its own rows."""

    def __init__(
        self, block: Block, index: Value, top: Value, height: Value, places: Tensor
    ) -> None:
        self._block, self._setting, self._rules = block, block.setting, block.rules
        self.index, self.top, self.height = index, top, height
        self._heads, self._positions = places[0], places[1]
        self.lanes = Lanes(block.setting.width)
        self.offsets = range(0, block.setting.strip_rows, block.setting.width)

    def locate(self) -> None:
        """Note the head and position of each lane. Lanes past the last row repeat it."""
        for lane in loop(0, self._setting.strip_rows):
            _, head, position = self._block.rows.index(self.top + smaller(lane, self.height - 1))
            self._heads[lane].store(head)
            self._positions[lane].store(position)

    def place(self, lane: Value) -> tuple[Value, Value, Value]:
        """In q, the mask and the results, once the strip is located."""
        head, position = (x[lane].load().to(DType.int64) for x in (self._heads, self._positions))
        return self._block.rows.batch, head, position

    def new_tile(self, dtype: DType | None = None) -> Tensor:
        """With room for a register tile that starts at its last key."""
        setting = self._setting
        return scratch(dtype or setting.dtype, KEY_TILE + tiles.MAX_ROWS, setting.strip_rows)

    def kind(self, origin: Value, tile_count: int = 1) -> Value:
        if self._block.kinds is None:
            return constant(CLEAR, DType.int8)
        place = self._block.kinds[self.top // self._setting.strip_rows, origin // KEY_TILE]
        kind: Value = place.load(Lanes(tile_count))
        return kind

    def in_reach(self, origin: Value, count: Value) -> Keys:
        """Those of a tile's `count` keys that are in the band; none, if the tile is dead."""
        start, stop = self._block.rows.seen_by_any(self.top, self.top + self.height - 1)
        end = where(self.kind(origin) == DEAD, 0, smaller(stop - origin, count))
        return Keys(origin, larger(start - origin, 0), end)

    def score(
        self, keys: Keys, multiply: Callable[[Keys], None], products: Tensor, *results: Tensor
    ) -> Iterator[Keys]:
        """Those of `keys` that are worth a visit, if any, once their tiles are filled in.

        `multiply` fills in the products of some keys with the queries. `results` are for those of
        the score_mod. The first is the scores, with -inf for each key that is unseen; without a
        score_mod, it must be `products` itself.
        """
        scores, biases, is_mixed = results[0], None, self.kind(keys.origin) == MIXED
        if self._block.kinds is not None:
            biases, start, stop = self.new_tile(), Variable(keys.start), Variable(keys.stop)
            with when(is_mixed & (keys.start < keys.stop)):
                self._find_biases(biases, keys)
                _, start.value, stop.value = self.trimmed(keys, biases, -math.inf)
            keys = Keys(keys.origin, start.value, stop.value)

        with when(keys.start < keys.stop):
            multiply(keys)
            if (score_mod := self._rules.functions.score_mod) is not None:
                for key, offset, values in self.results(score_mod, products, keys):
                    for tile, value in zip(results, values, strict=True):
                        tile[key, offset].store(value)
            if biases is not None:
                with when(is_mixed):
                    for key, offset, score in self.each(scores, keys):
                        bias = biases[key, offset].load(self.lanes)
                        scores[key, offset].store(softmax.add_bias(score, bias))
            self._apply_band(scores, keys)
            yield keys

    def multiply(self, tile: Tensor, keys: Keys, left: Tensor, right: Tensor, depth: int) -> None:
        """tile = left @ right, where `left` has a row for each key and `right` a lane for a row."""
        _, width, _, _, tile_rows, tile_vectors = self._setting
        for key in loop(keys.start, keys.stop, tile_rows):
            sums = tiles.product(left[key:], right, 0, depth, tile_rows, tile_vectors, width)
            for place, cell in tiles.cells(sums, tile[key:]):
                place.store(cell.value)

    def each(self, tile: Tensor, keys: Keys) -> Iterator[tuple[Value, int, Value]]:
        """The key, offset and value of each vector in a range of a tile."""
        for key in loop(keys.start, keys.stop):
            for offset in self.offsets:
                yield key, offset, tile[key, offset].load(self.lanes)

    def results(
        self, function: Graph, products: Tensor, keys: Keys
    ) -> Iterator[tuple[Value, int, list[Value]]]:
        """Like `each`, with the results of a function that takes what a score_mod takes."""
        context, by_offset = self._rules.context, self._for_rows(function)
        for key, offset, score in self.each(products, keys):
            inputs = context.keys(keys.origin + key) | context.scores(score)
            yield key, offset, by_offset[offset].results(inputs, self._setting.width)

    def trimmed(self, keys: Keys, tile: Tensor, nothing: float) -> Keys:
        """Without the keys at either end for which every row has `nothing`."""
        first, end = Variable(keys.stop), Variable(keys.start)
        for key in loop(keys.start, keys.stop):
            kept = (tile[key, offset].load(self.lanes) != nothing for offset in self.offsets)
            is_kept = functools.reduce(operator.or_, kept).any()
            first.value = where(is_kept, smaller(first.value, key), first.value)
            end.value = where(is_kept, key + 1, end.value)
        return Keys(keys.origin, first.value, end.value)

    def stage_rows(
        self, target: Tensor, source: Tensor, start: Index, length: Index, adjust: Adjustment
    ) -> None:
        """target[j, lane] = adjust(source[the lane's place, start + j])."""

        def line(lane: Value) -> Any:
            return source[*self.place(lane), start:]

        setting = self._setting
        stage_transposed(target, line, setting.strip_rows, length, setting.width, adjust)

    def _for_rows(self, function: Graph) -> dict[int, Partial]:
        """For each vector of the strip, the function with its rows given."""
        context, places = self._rules.context, (self._heads, self._positions)
        begun = context.begin(function)
        return {
            offset: begun.given(context.rows(*(x[offset].load(self.lanes) for x in places)))
            for offset in self.offsets
        }

    def _find_biases(self, biases: Tensor, keys: Keys) -> None:
        (_, mask, functions, context), (origin, start, stop) = self._rules, keys
        if mask is not None:
            to_bias = functools.partial(softmax.as_bias, mask.dtype)
            self.stage_rows(biases[start:], mask, origin + start, stop - start, to_bias)
        if functions.mask is not None:
            by_offset = self._for_rows(functions.mask)
            for key in loop(start, stop):
                for offset, function in by_offset.items():
                    [keeps] = function.results(context.keys(origin + key), self._setting.width)
                    biases[key, offset].store(softmax.as_bias(DType.bool, keeps.to(biases.dtype)))

    def _apply_band(self, scores: Tensor, keys: Keys) -> None:
        origin, start, stop = keys
        first, end = self._block.rows.seen_by_all(self.top, self.top + self.height - 1)
        with when((origin + start < first) | (origin + stop > end)):
            lowest, highest = (limit.to(DType.int32) for limit in self._rules.band)
            for key, offset, score in self.each(scores, keys):
                distance = (origin + key).to(DType.int32) - self._positions[offset].load(self.lanes)
                is_seen = (distance >= lowest) & (distance <= highest)
                scores[key, offset].store(where(is_seen, score, -math.inf))
