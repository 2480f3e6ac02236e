"""The backward pass of attention on the CPU: one pass over the scores, with no copy of a gradient.

A task has one key head, and its blocks of rows walk their live tiles as in the forward pass. Where
key heads are few, the strips and the tiles of keys are each dealt out into n *parts*, and there are
n launches: in *turn* t, part r of the rows meets part r + t of the keys. No two tasks of a turn
then add to the same row of dq, dk or dv.

Bound by the FMA units: see `gradient_tiles`.
"""

import functools
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu import tiles
from steelkit._backends.cpu.attention.gradient_tiles import KeyTile, RowState, RowTile
from steelkit._backends.cpu.attention.query_rows import QueryRows
from steelkit._backends.cpu.attention.scatters import Sums
from steelkit._backends.cpu.attention.score_functions import Context, Functions, Rules
from steelkit._backends.cpu.attention.strips import KEY_TILE, Block, Setting
from steelkit._backends.cpu.simd import (
    Tensor,
    Value,
    checkpoint,
    kernel,
    loop,
    smaller,
    unravel,
    when,
    where,
)
from steelkit._backends.cpu.simd.function import current
from steelkit._ir.expr.graph import Graph


@kernel
def attention_gradients(
    item: Value,
    grid: Sequence[Value],
    turn: Value,
    sizes: Sequence[Value],
    band: Sequence[Value],
    scale: Value,
    row_inputs: Sequence[Tensor],
    key_inputs: Sequence[Any],
    mask: Tensor | None,
    context: Sequence[Any],
    outputs: Sequence[Any],
    opened: Sequence[Any],
    *,
    functions: Functions,
    reads: tuple[tuple[Graph, ...], ...],
    setting: Setting,
    was_decoded: bool,
) -> None:
    first_batch, first_head, row_part = task = unravel(item, grid)
    (batches, key_heads, row_count, keys, group), parts, dq = sizes, grid[-1], outputs[0]
    key_part, scale = (row_part + turn) % parts, scale.to(setting.dtype)
    scatters = [*map(functools.partial(Sums.of_task, task), opened, reads)]
    strips, step = RowState.strips_in_block(setting, current().target), parts * setting.strip_rows
    states = RowState.allocate(setting, strips)
    tile = KeyTile(setting, for_queries=dq is not None, for_keys=outputs[1] is not None)

    def take(batch: Value, key_head: Value) -> None:
        rows = QueryRows(batch, key_head, group, band, keys)
        rules = Rules(band, mask, functions, Context(context, batch))
        k, v, kinds, dk, dv = (x and x[batch, key_head] for x in (*key_inputs, *outputs[1:]))
        if tile.for_keys:
            for origin in loop(key_part * KEY_TILE, where(turn == 0, keys, 0), parts * KEY_TILE):
                count = smaller(KEY_TILE, keys - origin)
                tiles.clear(dk[origin:], count, setting.depth, setting.width)
                tiles.clear(dv[origin:], count, setting.value_depth, setting.width)

        for first in loop(row_part * setting.strip_rows, row_count, strips * step):
            checkpoint()
            stop = smaller(first + (strips - 1) * step + setting.strip_rows, row_count)
            block = Block(setting, rules, rows, kinds, first, stop, step)
            for strip in block.strips():
                RowTile(block, strip, states, row_inputs).begin()
            for origin, count in block.live_tiles():
                with when(origin // KEY_TILE % parts == key_part):
                    tile.stage(k[origin:], v[origin:], count)
                    for strip in block.strips():
                        own = RowTile(block, strip, states, row_inputs)
                        in_reach = strip.in_reach(origin, count)
                        with when(in_reach.start < in_reach.stop):
                            own.stage(scale)
                            own.visit(in_reach, tile, scatters, was_decoded)
                    if tile.for_keys:
                        tile.add_to(dk[origin:], dv[origin:], count)
            for strip in block.strips() if tile.for_queries else ():
                RowTile(block, strip, states, row_inputs).add_to(dq, scale, is_first=turn == 0)

    for batch in loop(first_batch, batches, grid[0]):
        for key_head in loop(first_head, key_heads, grid[1]):
            take(batch, key_head)
