"""Sorts the tiles of attention's scores by what the mask does to them: one byte for each.

An item is a block of tiles. A mask function is first bounded over each tile, several tiles to a
vector. The tiles that this leaves open, and all those of an array, are then gone through score by
score, until one that is kept and one that is changed have been met.

Bound by that search, which covers the whole of a tile that turns out dead or clear.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.attention import softmax
from steelkit._backends.cpu.attention.query_rows import QueryRows
from steelkit._backends.cpu.attention.score_functions import Context, context_of
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.simd import (
    Lanes,
    Partial,
    Tensor,
    Value,
    Variable,
    apply,
    constant,
    kernel,
    larger,
    loop,
    scratch,
    smaller,
    unravel,
    vectors,
    when,
    where,
)
from steelkit._integers import ceil_div, round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import CLEAR, DEAD, MIXED, Bounds, bounds_of
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View

# Each side of a block is evaluated once for all its tiles.
_BLOCK_COLUMNS = 256
_MAX_BLOCK_ROWS = 64

READ_AT_ONCE = 32  # a row of kinds is padded to a multiple of this, with anything


class Setting(NamedTuple):
    rows: int  # of a tile
    keys: int
    width: int
    tiles_in_vector: int


def add_to(plan: Plan, problem: AttentionProblem, rows: int, keys: int) -> View:
    """The kinds of the tiles that the band reaches, by batch, key head, row tile and key tile."""
    *outer, row_tiles, key_tiles = problem.shape_of_tile_kinds(problem.group, rows, keys)
    setting = Setting(rows, keys, *map(plan.target.lanes, (DType.float32, DType.float64)))
    padded = round_up(key_tiles, READ_AT_ONCE)
    kinds = plan.temporary((*outer, row_tiles, padded), DType.int8)
    block_rows = min(ceil_div(row_tiles, 4 * plan.target.cores), _MAX_BLOCK_ROWS)
    grid = (*outer, ceil_div(row_tiles, block_rows), ceil_div(key_tiles, _BLOCK_COLUMNS))
    queries, key_count = problem.q.shape[2], problem.k.shape[2]
    launch = tile_kinds(
        math.prod(grid),
        plan.grain(math.prod(grid), block_rows * min(key_tiles, _BLOCK_COLUMNS) * keys),
        grid,
        (min(queries * problem.group, row_tiles * rows), block_rows, key_count, problem.group),
        problem.band_of_tile_kinds(row_tiles),
        problem.mask or context_of(problem),
        kinds,
        function=problem.mask_function,
        setting=setting,
    )
    plan.launches.append(launch)
    return kinds


@kernel
def tile_kinds(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    band: Sequence[Value],
    mask: Any,
    kinds: Tensor,
    *,
    function: Graph | None,
    setting: Setting,
) -> None:
    """`mask` is the array, or else the context of the function."""
    batch, key_head, block_row, block_column = unravel(item, grid)
    row_count, block_rows, keys, group = sizes
    rows = QueryRows(batch, key_head, group, band, keys)
    left = block_column * _BLOCK_COLUMNS
    right = smaller(left + _BLOCK_COLUMNS, ceil_div(keys, setting.keys))
    judge: _Array | _Function
    if function is None:
        judge = _Array(mask, rows, setting)
    else:
        judge = _Function(function, Context(mask, batch), rows, setting)
        judge.measure_keys(left, right, keys)

    top = block_row * block_rows
    for row_tile in loop(top, smaller(top + block_rows, ceil_div(row_count, setting.rows))):
        first_row = row_tile * setting.rows
        height = smaller(setting.rows, row_count - first_row)
        own = kinds[batch, key_head, row_tile]
        judge.guess(first_row, height, own[left:], right - left)
        start, stop = rows.seen_by_any(first_row, first_row + height - 1)
        first, last = larger(start // setting.keys, left), ceil_div(stop, setting.keys)
        for tile in loop(first, smaller(last, right)):
            with when(own[tile].load() == MIXED):
                tally, origin = _Tally(setting.width), tile * setting.keys
                judge.examine(
                    tally, first_row, height, origin, smaller(origin + setting.keys, keys)
                )
                own[tile].store(tally.kind())


class _Tally:
    def __init__(self, width: int) -> None:
        self._kept, self._changed = (Variable(constant(False, DType.bool, width)) for _ in range(2))

    def note(self, kept: Value, changed: Value) -> None:
        self._kept.value |= kept
        self._changed.value |= changed

    def while_open(self, steps: Iterator[Value]) -> Iterator[Value]:
        for step in steps:
            with when(self.kind() != MIXED):
                yield step

    def kind(self) -> Value:
        return where(self._kept.value.any(), where(self._changed.value.any(), MIXED, CLEAR), DEAD)


class _Array(NamedTuple):
    mask: Tensor
    rows: QueryRows
    setting: Setting

    def guess(self, first_row: Value, height: Value, kinds: Tensor, count: Value) -> None:
        for tile in loop(0, count):
            kinds[tile].store(constant(MIXED, DType.int8))

    def examine(self, tally: _Tally, top: Value, height: Value, start: Value, stop: Value) -> None:
        dtype = self.mask.dtype.widened if self.mask.dtype.is_float else DType.float32
        for row in tally.while_open(loop(top, top + height)):
            line = self.mask[self.rows.index(row)]
            for key, lanes in vectors(start, stop, self.setting.width):
                bias = softmax.as_bias(self.mask.dtype, line[key].load(lanes).to(dtype))
                exists = True if lanes.valid is None else lanes.mask()
                tally.note((bias != -math.inf) & exists, (bias != 0) & exists)


class _Function:
    def __init__(self, graph: Graph, context: Context, rows: QueryRows, setting: Setting) -> None:
        self._graph, self._context, self._rows, self._setting = graph, context, rows, setting
        self._bounds: Bounds = bounds_of(graph, len(context.operands))
        dtypes = self._bounds.by_key.output_dtypes
        self._key_ends = [scratch(dtype, _BLOCK_COLUMNS) for dtype in dtypes for _ in range(2)]
        self._heads, self._positions = (scratch(DType.int32, setting.rows) for _ in range(2))

    def measure_keys(self, left: Value, right: Value, keys: Value) -> None:
        by_key = self._context.begin(self._bounds.by_key)
        for tile in loop(left, right):
            ends, origin = _Ends(by_key), tile * self._setting.keys
            for key in loop(origin, smaller(origin + self._setting.keys, keys)):
                ends.include(self._context.keys(key))
            for table, end in zip(self._key_ends, ends.values(), strict=True):
                table[tile - left].store(end)

    def guess(self, first_row: Value, height: Value, kinds: Tensor, count: Value) -> None:
        ends, width = _Ends(self._context.begin(self._bounds.by_row)), self._setting.tiles_in_vector
        for row in loop(0, height):
            _, head, position = self._rows.index(first_row + row)
            self._heads[row].store(head)
            self._positions[row].store(position)
            ends.include(self._context.rows(head, position))
        known = [*self._context.operands, *ends.values()]
        for tile in loop(0, count, width):
            key_ends = [table[tile].load(Lanes(width)) for table in self._key_ends]
            kinds[tile].store(*apply(self._bounds.kind, [*known, *key_ends], width))

    def examine(self, tally: _Tally, top: Value, height: Value, start: Value, stop: Value) -> None:
        context, width = self._context, self._setting.width
        for key in tally.while_open(loop(start, stop, width)):
            for_keys = context.begin(self._graph).given(context.keys(key, width, stop - 1))
            for row in loop(0, height):
                place = context.rows(self._heads[row].load(), self._positions[row].load())
                [keeps] = for_keys.results(place, width)
                tally.note(keeps, ~keeps)


class _Ends:
    """The least and the greatest of each of a function's results."""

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

    def values(self) -> list[Value]:
        return [end.value for pair in self._pairs for end in pair]
