"""The backward pass of attention on the CPU: one pass over the scores, with no copy of a gradient.

A task has one key head, and its blocks of rows visit the same tiles as in the forward pass. If the
key heads are few, the work is divided as in ring attention. The strips and the tiles of keys are
each dealt out into n *parts*, and there are n launches. In launch t, part r of the rows meets part
(r + t) % n of the keys. So no two tasks of a launch add to the same row of dq, dk or dv.

Bound by the FMA units: see `gradient_tiles`.
"""

import functools
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.attention.gradient_tiles import StagedKeys, StripGradients, StripState
from steelkit._backends.cpu.attention.scatters import Accumulator
from steelkit._backends.cpu.attention.score_matrix import ScoreMatrix
from steelkit._backends.cpu.attention.strips import Block
from steelkit._backends.cpu.attention.traits import KEY_TILE, Functions, Traits
from steelkit._backends.cpu.runtime.interrupts import checkpoint
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import loop, unravel, when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, smaller, where
from steelkit._ir.expr.graph import Graph


@kernel
def attention_gradients(
    item: Value,
    grid: Sequence[Value],
    ring_step: Value,
    sizes: Sequence[Value],
    score_matrix: Sequence[Any],
    scale: Value,
    row_inputs: Sequence[Tensor],
    key_inputs: Sequence[Any],
    outputs: Sequence[Any],
    accumulators: Sequence[Any],
    *,
    functions: Functions,
    reads: tuple[tuple[Graph, ...], ...],
    traits: Traits,
    was_decoded: bool | None,
) -> None:
    """If `was_decoded` is None, that depends on each sequence's number of rows."""
    first_batch, first_head, row_part = task = unravel(item, grid)
    (batches, key_heads), (k, v, block_mask), (dq, dk, dv) = sizes, key_inputs, outputs
    parts, size = grid[-1], traits.strip_rows
    key_part, scale = (row_part + ring_step) % parts, scale.to(traits.dtype)
    scatters = [*map(functools.partial(Accumulator.of_task, task), accumulators, reads)]
    strips, step = StripState.strips_in_block(traits, current().target), parts * size
    states = StripState.allocate(traits, strips)
    staged = StagedKeys(traits, needs_dq=dq is not None, needs_dk=dk is not None)

    def run_head(batch: Value, key_head: Value) -> None:
        matrix = ScoreMatrix(score_matrix, functions, batch, key_head)
        layout, inputs = matrix.layout, [*map(matrix.layout.of_queries, row_inputs)]
        has_few_rows = matrix.rows <= traits.width if was_decoded is None else was_decoded
        if staged.needs_dk:
            uncleared = where(ring_step == 0, layout.keys, 0)
            for first_key in loop(key_part * KEY_TILE, uncleared, parts * KEY_TILE):
                count = smaller(KEY_TILE, layout.keys - first_key)
                staged.clear(*layout.tiles(key_head, first_key, count, dk, dv))

        for first in loop(row_part * size, matrix.rows, strips * step):
            checkpoint()
            stop = smaller(first + (strips - 1) * step + size, matrix.rows)
            block = Block(traits, matrix, block_mask, first, stop, step)
            for strip in block.strips():
                StripGradients(strip, states, inputs).begin()
            for first_key, count in block.key_tiles():
                with when(first_key // KEY_TILE % parts == key_part):
                    staged.stage(*layout.tiles(key_head, first_key, count, k, v))
                    for strip in block.strips():
                        own = StripGradients(strip, states, inputs)
                        keys = strip.keys_in_range(first_key, count)
                        with when(keys.start < keys.stop):
                            own.stage(scale)
                            own.visit(keys, staged, scatters, has_few_rows)
                    if staged.needs_dk:
                        staged.add_to(*layout.tiles(key_head, first_key, count, dk, dv))
            for strip in block.strips() if staged.needs_dq else ():
                own = StripGradients(strip, states, inputs)
                own.add_to(layout.of_queries(dq), scale, is_first=ring_step == 0)

    for batch in loop(first_batch, batches, grid[0]):
        for key_head in loop(first_head, key_heads, grid[1]):
            run_head(batch, key_head)
