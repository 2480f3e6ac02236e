"""The gated delta rule in chunks, on the CPU. An item takes one head through all its steps.

It solves the same Problems as `recurrence`. Its products keep their sums in registers, so the state
is read once for a chunk, and not twice for each step. Bound by FMAs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.panels import padded
from steelkit._backends.cpu.recurrences.delta_chunk import Chunk, Sizes, Tokens, copy_rows, matrix
from steelkit._backends.cpu.recurrences.delta_gradients import ChunkGradients
from steelkit._backends.cpu.recurrences.state import chunks_of, load_state, steps_of, store_state
from steelkit._backends.cpu.recurrences.step import Line
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel, when
from steelkit._backends.simd.float_mode import flushing_subnormals
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Tensor, scratch
from steelkit._backends.simd.values import Value, as_index
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems.recurrences import CHUNK

# A checkpoint takes longer to go through memory than a chunk to compute. So few are stored, in the
# first places of their array, and the rest of its pages are never touched.
_CHUNKS_TO_CHECKPOINT = 4


@kernel
def delta_rule(
    item: Value,
    grid: Sequence[Value],
    steps: Value,
    ends: Sequence[Sequence[Any]],
    inputs: Sequence[Any],
    out: Tensor | None,
    gradients: Sequence[Any] | None,
    checkpoints: Sequence[Tensor],
    sequences: Sequence[Tensor],
    *,
    sizes: Sizes,
    seed: Graph,
) -> None:
    """With `gradients` it is the backward pass. `out` is then a gradient too, as is the state."""
    outer, (dtype, key, value) = unravel(item, grid), sizes
    start, steps, first_chunk = steps_of(sequences, outer, steps)
    given, targets = (
        Tokens(*(x and x[*outer, start:] for x in y)) for y in (inputs, gradients or [None] * 5)
    )
    out, state, width = (
        out and out[*outer, start:],
        matrix(dtype, key, value),
        current().target.lanes(dtype),
    )

    def rows_from(step: Value) -> list[tuple[Tensor, int]]:
        of_tokens = (x.from_step(step).rows(sizes) for x in (given, targets))
        return [*itertools.chain(*of_tokens), *([(out[step:], value)] if out else [])]

    def parts(arrays: Sequence[Any], left: Value) -> Any:
        own = [Line(state[:, left:], True, Lanes(width))]
        return [x[*outer, :, left:] for x in arrays], own, as_index(key), Lanes(width)

    def take_chunk(number: Value, count: Value) -> None:
        first, place = number * CHUNK, number % _CHUNKS_TO_CHECKPOINT
        kept = [x[*outer, :, first_chunk + number // _CHUNKS_TO_CHECKPOINT] for x in checkpoints]
        if gradients is None:
            for target in kept:
                with when(place == 0):
                    copy_rows(state, target, key, value)
            chunk = Chunk(sizes, given._replace(q=out and given.q).from_step(first), count)
            chunk.solve(state, reads_out=out is not None)
            if out is not None:
                chunk.store_outputs(out[first:])
            chunk.update(state, state, rows_from(first + CHUNK))
            return
        history = scratch(dtype, _CHUNKS_TO_CHECKPOINT, key, padded(value, dtype))
        with when((place == _CHUNKS_TO_CHECKPOINT - 1) | (first + CHUNK >= steps)):
            copy_rows(kept[0], history[0], key, value)
            for at in loop(0, place):
                tokens = given.from_step(first - (place - at) * CHUNK)._replace(q=None)
                chunk = Chunk(sizes, tokens, as_index(CHUNK))
                chunk.solve(history[at], reads_out=False)
                chunk.update(
                    history[at], history[at + 1], tokens.from_step(as_index(CHUNK)).rows(sizes)
                )
        chunk = Chunk(sizes, given.from_step(first), count)
        ChunkGradients(
            chunk, history[place], state, out and out[first:], rows_from(first - CHUNK)
        ).store(targets.from_step(first), count)

    for left in loop(0, value, width):
        load_state(seed, *parts(ends[0], left))
    for number, count in chunks_of(steps, reverse=gradients is not None):
        with flushing_subnormals():  # which the strong decays of real models make in every chunk
            take_chunk(number, count)
    for left in loop(0, value, width):
        store_state(*parts(ends[1], left))
