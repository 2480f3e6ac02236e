"""What a recurrence's kernels share: its first and last state, and its chunks of steps."""

from collections.abc import Iterator, Sequence
from typing import Any

from steelkit._backends.cpu.recurrences.step import Line, line_of
from steelkit._backends.cpu.relayout import TILE_SIDE, row_major
from steelkit._backends.cpu.runtime.interrupts import checkpoint
from steelkit._backends.simd.control import Lanes, loop, when
from steelkit._backends.simd.graphs import apply
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Index, Value, as_index, divided, smaller
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems.recurrences import CHUNK

_CHUNKS_BETWEEN_SIGNALS = 64


def steps_of(sequences: Sequence[Tensor], outer: Sequence[Value], steps: Value) -> Sequence[Value]:
    """An item's first step, how many it has, and its first checkpoint."""
    if not sequences:
        return as_index(0), steps, as_index(0)
    start, stop, first_chunk = (x[*outer, 0, 0, 0].load() for x in sequences)
    return start, stop - start, first_chunk


def chunks_of(steps: Value, reverse: bool) -> Iterator[tuple[Value, Value]]:
    """A loop over each chunk's number and its count of steps."""
    chunks = divided(steps + (CHUNK - 1), CHUNK)
    for number in loop(0, chunks):
        chunk = chunks - 1 - number if reverse else number
        yield chunk, smaller(CHUNK, steps - chunk * CHUNK)
        with when((number + 1) & (_CHUNKS_BETWEEN_SIGNALS - 1) == 0):
            checkpoint()


def load_state(
    seed: Graph, initial: Sequence[Any], state: Sequence[Line], length: Index, lanes: Lanes
) -> None:
    """For one vector of columns. The arrays are (row, column), and mostly contiguous along rows."""
    for top, height, columns in _tiles(length, lanes):
        with row_major([x[top:] for x in initial], [], height, columns) as (tiles, _):
            for row in loop(0, height):
                given = [line_of(tile, True, lanes).load(row) for tile in tiles]
                for part, value in zip(state, apply(seed, given, lanes.width), strict=True):
                    part.store(top + row if part.varies else 0, value)


def store_state(
    final: Sequence[Tensor], state: Sequence[Line], length: Index, lanes: Lanes
) -> None:
    for top, height, columns in _tiles(length, lanes):
        with row_major([], [x[top:] for x in final], height, columns) as (_, tiles):
            for row in loop(0, height):
                for part, tile in zip(state, tiles, strict=True):
                    tile[row, 0].store(part.load(top + row if part.varies else 0), lanes)


def _tiles(length: Index, lanes: Lanes) -> Iterator[tuple[Value, Value, Value]]:
    columns = as_index(lanes.width if lanes.valid is None else lanes.valid)
    for top in loop(0, length, TILE_SIDE):
        yield top, smaller(TILE_SIDE, length - top), columns
