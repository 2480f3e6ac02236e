"""The block mask: one byte for each tile of scores, which says if it is empty, partial or full.

An item is a rectangle of tiles. A mask function is first bounded over each tile by interval
arithmetic, several tiles to a vector. The tiles that this cannot decide, and all those of a mask
array, are then searched until one kept score and one changed score have been found.

Bound by that search, which covers the whole of a tile that turns out to be empty or full.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._backends.cpu.attention import pieces, softmax
from steelkit._backends.cpu.attention.score_matrix import RowIndices, ScoreMatrix
from steelkit._backends.cpu.attention.traits import KEY_TILE, Functions
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, split_off, vectors, when
from steelkit._backends.simd.graphs import Partial, apply
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Value, Variable, constant, larger, smaller, where
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import EMPTY, FULL, PARTIAL, bounds_of
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most

# An item's size, in tiles. It evaluates the function along each of its sides just once.
_ITEM_COLUMNS = 256
_MAX_ITEM_ROWS = 64

READ_AT_ONCE = 32  # each row of the block mask is padded to a multiple of this, with any bytes


class BlockMask:
    """The rows for one ScoreMatrix."""

    def __init__(self, arguments: Sequence[Any], matrix: ScoreMatrix) -> None:
        array, self._columns = arguments
        self._rows = matrix.layout.of_strips(array, matrix.key_head)
        self._may_lack_columns = matrix.layout.is_listed

    def kinds(self, strip: Value, tile: Value, count: int) -> Value:
        """Of a run of tiles, which starts at a multiple of their `count`."""
        if not self._may_lack_columns:
            return self._rows[strip, tile].load(Lanes(count))  # type: ignore[no-any-return]
        is_there = tile < self._columns
        return where(
            is_there, self._rows[strip, where(is_there, tile, 0)].load(Lanes(count)), PARTIAL
        )


def add_to(
    plan: Plan, problem: AttentionProblem, table: View | None, tile_rows: int
) -> tuple[View, int] | None:
    """If the Problem has a mask: the block mask, and its number of columns.

    Its axes are the batch, key head, row tile and key tile. Only the tiles in the diagonal range
    are filled in.
    """
    if not problem.has_mask:
        return None
    batch, heads, row_tiles, columns = problem.block_mask_shape(problem.group, tile_rows, KEY_TILE)
    columns = round_up(columns, READ_AT_ONCE)
    out = plan.temporary((batch, heads, row_tiles, columns), DType.int8)
    item_rows = at_most(ceil_div(row_tiles, 4 * plan.hardware.cores), _MAX_ITEM_ROWS)
    key_tiles = ceil_div(problem.mean_lengths[1], KEY_TILE)
    # Listed sequences may have any length, so there an item goes through all the columns.
    sharers = 1 if table else ceil_div(key_tiles, _ITEM_COLUMNS)
    work = item_rows * at_most(key_tiles, _ITEM_COLUMNS) * KEY_TILE
    if table:
        blocks = pieces.in_blocks(plan, problem, table, item_rows * tile_rows, heads=heads)
    else:
        blocks = pieces.Pieces.alike(batch, heads, ceil_div(row_tiles, item_rows), sharers)
    diagonals = problem.block_mask_diagonals(row_tiles)
    operands = problem.operands if problem.mask_function else ()
    only_masked = replace(problem, diagonals=diagonals, operands=operands, dropout=None)
    launch = block_mask(
        blocks.items,
        blocks.grain(plan, work),
        blocks.argument,
        (item_rows, sharers, columns),
        ScoreMatrix.arguments(only_masked, table),
        out,
        function=problem.mask_function,
        tile_rows=tile_rows,
        width=plan.hardware.lanes(DType.float32),
    )
    plan.launches.append(launch)
    return out, columns


@kernel
def block_mask(
    item: Value,
    blocks: Sequence[Any],
    sizes: Sequence[Value],
    score_matrix: Sequence[Any],
    out: Tensor,
    *,
    function: Graph | None,
    tile_rows: int,
    width: int,
) -> None:
    item_rows, sharers, columns = sizes
    number, share = split_off(item, sharers)
    batch, key_head, item_row, *_ = pieces.locate(number, blocks)
    matrix = ScoreMatrix(score_matrix, Functions(function, None), batch, key_head)
    top, keys = item_row * item_rows, matrix.layout.keys
    bottom = smaller(top + item_rows, ceil_div(matrix.rows, tile_rows))
    rows, columns = (
        matrix.layout.of_strips(out, key_head),
        smaller(ceil_div(keys, KEY_TILE), columns),
    )
    mask: _ArrayMask | _FunctionMask = _ArrayMask(matrix, width)
    if function is not None:
        mask = _FunctionMask(function, matrix, tile_rows, width)

    for left in loop(share * _ITEM_COLUMNS, columns, sharers * _ITEM_COLUMNS):
        right = smaller(left + _ITEM_COLUMNS, columns)
        if isinstance(mask, _FunctionMask):
            mask.bound_keys(left, right, keys)
        for row_tile in loop(top, bottom):
            first_row, kinds = row_tile * tile_rows, rows[row_tile]
            height = smaller(tile_rows, matrix.rows - first_row)
            mask.bound(first_row, height, kinds[left:], right - left)
            start, stop = matrix.seen_by_any(first_row, first_row + height - 1)
            reach = larger(start // KEY_TILE, left), smaller(ceil_div(stop, KEY_TILE), right)
            for tile in loop(*reach):
                with when(kinds[tile].load() == PARTIAL):
                    found, start = _Found(width), tile * KEY_TILE
                    mask.search(found, first_row, height, start, smaller(start + KEY_TILE, keys))
                    kinds[tile].store(found.kind())


class _Found:
    """Whether a search has found a score that the mask keeps, and one that it changes."""

    def __init__(self, width: int) -> None:
        self._kept, self._changed = (Variable(constant(False, DType.bool, width)) for _ in range(2))

    def note(self, kept: Value, changed: Value) -> None:
        self._kept.value |= kept
        self._changed.value |= changed

    def until_partial(self, steps: Iterator[Value]) -> Iterator[Value]:
        for step in steps:
            with when(self.kind() != PARTIAL):
                yield step

    def kind(self) -> Value:
        return where(self._kept.value.any(), where(self._changed.value.any(), PARTIAL, FULL), EMPTY)


class _ArrayMask(NamedTuple):
    matrix: ScoreMatrix
    width: int

    def bound(self, top: Value, height: Value, kinds: Tensor, count: Value) -> None:
        for tile in loop(0, count):
            kinds[tile].store(constant(PARTIAL, DType.int8))

    def search(self, found: _Found, top: Value, height: Value, start: Value, stop: Value) -> None:
        mask: Any = self.matrix.variant.mask_array
        dtype = mask.dtype.widened if mask.dtype.is_float else DType.float32
        for row in found.until_partial(loop(top, top + height)):
            line = mask[self.matrix.index(row)]
            for key, lanes in vectors(start, stop, self.width):
                bias = softmax.as_bias(mask.dtype, line[key].load(lanes).to(dtype))
                exists = True if lanes.valid is None else lanes.mask()
                found.note((bias != -math.inf) & exists, (bias != 0) & exists)


class _FunctionMask:
    def __init__(self, graph: Graph, matrix: ScoreMatrix, tile_rows: int, width: int) -> None:
        self._graph, self._variant, self._matrix, self._width = graph, matrix.variant, matrix, width
        self._bounds = bounds_of(graph, len(matrix.variant.operands))
        dtypes = self._bounds.by_key.output_dtypes
        self._key_ends = [scratch(dtype, _ITEM_COLUMNS) for dtype in dtypes for _ in range(2)]
        self._indices = RowIndices(scratch(DType.int32, 2, tile_rows), tile_rows)

    def bound_keys(self, left: Value, right: Value, keys: Value) -> None:
        by_key = self._variant.begin(self._bounds.by_key)
        for tile in loop(left, right):
            intervals, first_key = _Intervals(by_key), tile * KEY_TILE
            for key in loop(first_key, smaller(first_key + KEY_TILE, keys)):
                intervals.include(self._variant.keys(key))
            for table, end in zip(self._key_ends, intervals.ends(), strict=True):
                table[tile - left].store(end)

    def bound(self, top: Value, height: Value, kinds: Tensor, count: Value) -> None:
        """Store the kinds that follow from the intervals. An undecided tile is called partial."""
        intervals = _Intervals(self._variant.begin(self._bounds.by_row))
        self._indices.fill(self._matrix, top, height)
        for row in loop(0, height):
            intervals.include(self._variant.rows(*self._indices[row]))
        known = [*self._variant.operands, *intervals.ends()]
        width = self._width // 2  # intervals are in float64
        for tile in loop(0, count, width):
            key_ends = [table[tile].load(Lanes(width)) for table in self._key_ends]
            kinds[tile].store(*apply(self._bounds.kind, [*known, *key_ends], width))

    def search(self, found: _Found, top: Value, height: Value, start: Value, stop: Value) -> None:
        variant, width = self._variant, self._width
        for key in found.until_partial(loop(start, stop, width)):
            for_keys = variant.begin(self._graph).given(variant.keys(key, width, stop - 1))
            for row in loop(0, height):
                [keeps] = for_keys.results(variant.rows(*self._indices[row]), width)
                found.note(keeps, ~keeps)


class _Intervals:
    """The least and the greatest value so far of each of a function's results."""

    def __init__(self, function: Partial) -> None:
        self._function = function
        self._pairs = [
            [Variable(constant(limit, dtype)) for limit in reversed(dtype.limits)]
            for dtype in function.graph.output_dtypes
        ]

    def include(self, inputs: dict[int, Value]) -> None:
        results = self._function.results(inputs, 1)
        for (least, greatest), result in zip(self._pairs, results, strict=True):
            ends = smaller(least.value, result), larger(greatest.value, result)
            least.value, greatest.value = ends

    def ends(self) -> list[Value]:
        return [end.value for pair in self._pairs for end in pair]
