"""The mainloop that the forward and backward kernels share: which scores they compute, and how.

A *strip* is a Q tile with one row for each lane of the register tile. A *block* is a few strips
that share each staged tile of keys. Scores are held transposed, with a query in each lane. A strip
visits only the keys in its diagonal range. It skips the tiles that the block mask calls empty, and
applies the mask only to partial ones.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.block_mask import READ_AT_ONCE, BlockMask
from steelkit._backends.cpu.attention.score_matrix import RowIndices, ScoreMatrix
from steelkit._backends.cpu.attention.traits import KEY_TILE, Traits
from steelkit._backends.cpu.panels import Adjustment, stage_transposed
from steelkit._backends.cpu.runtime.interrupts import checkpoint
from steelkit._backends.simd.control import Lanes, loop, when
from steelkit._backends.simd.graphs import Partial
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import (
    Index,
    Value,
    Variable,
    constant,
    larger,
    smaller,
    where,
)
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import EMPTY, FULL, PARTIAL
from steelkit._ir.expr.graph import Graph

MAX_STRIPS = 8


class Block:
    """The strips that start at the rows in `range(first, stop, step)`: at most MAX_STRIPS."""

    def __init__(
        self,
        traits: Traits,
        matrix: ScoreMatrix,
        block_mask: Sequence[Any] | None,
        first: Value,
        stop: Value,
        step: Index,
    ) -> None:
        self.traits, self.matrix = traits, matrix
        self.block_mask = BlockMask(block_mask, matrix) if block_mask else None
        self._first, self._stop, self._step = first, stop, step
        self._count = (stop - first + (step - 1)) // step
        self._indices = scratch(DType.int32, MAX_STRIPS, 2, traits.strip_rows)

    def strips(self) -> Iterator["Strip"]:
        size = self.traits.strip_rows
        for number in loop(0, self._count):
            top = self._first + number * self._step
            indices = RowIndices(self._indices[number], size)
            yield Strip(self, number, top, smaller(size, self._stop - top), indices)

    def key_tiles(self) -> Iterator[tuple[Value, Value]]:
        """The first key and the number of keys of each tile that some strip may visit."""
        start, stop = self.matrix.seen_by_any(self._first, self._stop - 1)
        for run in self._non_empty_runs(start, stop, READ_AT_ONCE):
            run_stop = smaller(run + READ_AT_ONCE * KEY_TILE, stop)
            for first_key in self._non_empty_runs(larger(run, start), run_stop, 1):
                yield first_key, smaller(KEY_TILE, stop - first_key)
            with when(run_stop < stop):
                checkpoint()

    def _non_empty_runs(self, start: Value, stop: Value, tile_count: int) -> Iterator[Value]:
        """The first key of each aligned run of tiles, unless it is empty for all the strips."""
        size = tile_count * KEY_TILE
        for first_key in loop(start - start % size, stop, size):
            is_needed = Variable(constant(self.block_mask is None, DType.bool))
            for strip in () if self.block_mask is None else self.strips():
                is_needed.value |= (strip.tile_kind(first_key, tile_count) != EMPTY).any()
            with when(is_needed.value):
                yield first_key


class KeyRange(NamedTuple):
    """Some keys of a tile. `start` and `stop` count from the tile's `first_key`."""

    first_key: Value
    start: Value
    stop: Value


class Strip:
    """Its tiles of scores have a row for each key, and a lane for each of the strip's queries."""

    def __init__(
        self, block: Block, number: Value, top: Value, height: Value, indices: RowIndices
    ) -> None:
        self._block, self.traits, self.variant = block, block.traits, block.matrix.variant
        self.matrix, self.number, self.top, self.height = block.matrix, number, top, height
        self.indices = indices  # valid after `locate`
        self.lanes = Lanes(self.traits.width)
        self.offsets = range(0, self.traits.strip_rows, self.traits.width)

    def locate(self) -> None:
        self.indices.fill(self.matrix, self.top, self.height)

    def new_tile(self, dtype: DType | None = None) -> Tensor:
        """With room for a register tile that starts at its last key."""
        traits = self.traits
        return scratch(dtype or traits.dtype, KEY_TILE + tiles.MAX_ROWS, traits.strip_rows)

    def tile_kind(self, first_key: Value, tile_count: int = 1) -> Value:
        if self._block.block_mask is None:
            return constant(FULL, DType.int8)
        strip = self.top // self.traits.strip_rows
        return self._block.block_mask.kinds(strip, first_key // KEY_TILE, tile_count)

    def keys_in_range(self, first_key: Value, count: Value) -> KeyRange:
        """Those of a tile's keys that are in the diagonal range; none, if the tile is empty."""
        start, stop = self.matrix.seen_by_any(self.top, self.top + self.height - 1)
        end = where(self.tile_kind(first_key) == EMPTY, 0, smaller(stop - first_key, count))
        return KeyRange(first_key, larger(start - first_key, 0), end)

    def score(
        self,
        keys: KeyRange,
        multiply: Callable[[KeyRange], None],
        products: Tensor,
        *results: Tensor,
    ) -> Iterator[KeyRange]:
        """Compute the scores. Yields `keys` without the masked ones at either end, if any are left.

        `multiply(keys)` must fill `products` with k @ q.T. `results` receive the score_mod's
        results. The first is the scores, with -inf where a key is masked. Without a score_mod, it
        must be `products` itself.
        """
        scores, biases, is_partial = results[0], None, self.tile_kind(keys.first_key) == PARTIAL
        if self._block.block_mask is not None:
            biases, start, stop = self.new_tile(), Variable(keys.start), Variable(keys.stop)
            with when(is_partial & (keys.start < keys.stop)):
                self._find_biases(biases, keys)
                _, start.value, stop.value = self.trimmed(keys, biases, -math.inf)
            keys = KeyRange(keys.first_key, start.value, stop.value)

        with when(keys.start < keys.stop):
            multiply(keys)
            if (score_mod := self.variant.score_mod) is not None:
                for key, offset, values in self.evaluate(score_mod, products, keys):
                    for tile, value in zip(results, values, strict=True):
                        tile[key, offset].store(value)
            if biases is not None:
                with when(is_partial):
                    for key, offset, score in self.each(scores, keys):
                        bias = biases[key, offset].load(self.lanes)
                        scores[key, offset].store(softmax.add_bias(score, bias))
            self._mask_outside_diagonals(scores, keys)
            yield keys

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, size: int, keys: KeyRange) -> None:
        """out = left @ right, where `left` is (keys, size) and `right` is (size, queries)."""
        _, width, _, _, tile_rows, tile_columns = self.traits
        for key in loop(keys.start, keys.stop, tile_rows):
            sums = tiles.product(left[key:], right, 0, size, tile_rows, tile_columns, width)
            for place, cell in tiles.cells(sums, out[key:]):
                place.store(cell.value)

    def each(self, tile: Tensor, keys: KeyRange) -> Iterator[tuple[Value, int, Value]]:
        """The key, offset and value of each vector in a range of a tile."""
        for key in loop(keys.start, keys.stop):
            for offset in self.offsets:
                yield key, offset, tile[key, offset].load(self.lanes)

    def load(self, per_row: Tensor) -> dict[int, Value]:
        """The vectors, by offset, of an array with one element for each of the strip's rows."""
        return {offset: per_row[offset].load(self.lanes) for offset in self.offsets}

    def evaluate(
        self, function: Graph, products: Tensor, keys: KeyRange
    ) -> Iterator[tuple[Value, int, list[Value]]]:
        """Like `each`, but with the results of a function that takes a score_mod's arguments."""
        by_offset = self._given_rows(function)
        for key, offset, score in self.each(products, keys):
            inputs = self.variant.keys(keys.first_key + key) | self.variant.scores(score)
            yield key, offset, by_offset[offset].results(inputs, self.traits.width)

    def dropout(self, keys: KeyRange) -> Callable[..., Sequence[Value]]:
        """A function of a key, an offset and some vectors, which gives 0 in their dropped lanes."""
        if self.variant.draw is None:
            return lambda key, offset, *values: values
        by_offset = self._given_rows(self.variant.draw)

        def drop(key: Value, offset: int, *values: Value) -> list[Value]:
            position = self.variant.keys(keys.first_key + key)
            [draws] = by_offset[offset].results(position, self.traits.width)
            return [where(self.variant.is_spared(draws), value, 0) for value in values]

        return drop

    def trimmed(self, keys: KeyRange, tile: Tensor, nothing: float) -> KeyRange:
        """`keys`, without those at either end whose entries in `tile` all equal `nothing`."""
        first, end = Variable(keys.stop), Variable(keys.start)
        for key in loop(keys.start, keys.stop):
            kept = (tile[key, offset].load(self.lanes) != nothing for offset in self.offsets)
            is_kept = functools.reduce(operator.or_, kept).any()
            first.value = where(is_kept, smaller(first.value, key), first.value)
            end.value = where(is_kept, key + 1, end.value)
        return KeyRange(keys.first_key, first.value, end.value)

    def stage_rows(self, target: Tensor, source: Tensor, length: Index, adjust: Adjustment) -> None:
        """target[j, lane] = adjust(source[the lane's head, its position, j])."""
        rows, width = self.traits.strip_rows, self.traits.width
        stage_transposed(target, lambda i: source[self.indices[i]], rows, length, width, adjust)

    def _given_rows(self, function: Graph) -> dict[int, Partial]:
        begun = self.variant.begin(function)
        heads, positions = self.load(self.indices.heads), self.load(self.indices.positions)
        return {at: begun.given(self.variant.rows(heads[at], positions[at])) for at in self.offsets}

    def _find_biases(self, biases: Tensor, keys: KeyRange) -> None:
        variant, (first_key, start, stop) = self.variant, keys
        if (mask := variant.mask_array) is not None:
            to_bias = functools.partial(softmax.as_bias, mask.dtype)
            self.stage_rows(biases[start:], mask[:, :, first_key + start :], stop - start, to_bias)
        if variant.mask_function is not None:
            by_offset = self._given_rows(variant.mask_function)
            for key in loop(start, stop):
                for offset, function in by_offset.items():
                    [keeps] = function.results(variant.keys(first_key + key), self.traits.width)
                    biases[key, offset].store(softmax.as_bias(DType.bool, keeps.to(biases.dtype)))

    def _mask_outside_diagonals(self, scores: Tensor, keys: KeyRange) -> None:
        (first_key, start, stop), positions = keys, self.indices.positions
        first, end = self.matrix.seen_by_all(self.top, self.top + self.height - 1)
        with when((first_key + start < first) | (first_key + stop > end)):
            lowest, highest = (limit.to(DType.int32) for limit in self.matrix.layout.diagonals)
            for key, offset, score in self.each(scores, keys):
                diagonal = (first_key + key).to(DType.int32) - positions[offset].load(self.lanes)
                is_seen = (diagonal >= lowest) & (diagonal <= highest)
                scores[key, offset].store(where(is_seen, score, -math.inf))
