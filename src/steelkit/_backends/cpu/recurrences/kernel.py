"""A RecurrenceProblem on the CPU. An item takes a vector of columns through all their steps.

The state stays in L1, or in registers if it has no row. Steps go in chunks. A backward pass first
computes a chunk's states again, into L2. Arrays come as (*outer, row, time, column).

Bound by arithmetic, or without a row by the latency of a step.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._backends.cpu.recurrences.state import chunks_of, load_state, steps_of, store_state
from steelkit._backends.cpu.recurrences.step import ColumnSum, Line, line_of, run_step
from steelkit._backends.cpu.relayout import row_major
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, unravel
from steelkit._backends.simd.memory import Source, Tensor, is_known, on_stack, scratch
from steelkit._backends.simd.target import CACHE_LINE_BYTES
from steelkit._backends.simd.values import Index, Value, smaller
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems.recurrences import CHUNK

_STEPS_AHEAD = 4


class Traits(NamedTuple):
    step: Graph
    seed: Graph
    replay: Graph | None
    reverse: bool
    width: int
    is_ragged: bool  # whether the last vector of columns is partial
    capacity: int  # of a row. If it is 1, there is none.
    # Whether each varies along the row.
    state_varies: tuple[bool, ...]
    inputs_vary: tuple[bool, ...]
    results_vary: tuple[bool, ...]
    sums_vary: tuple[bool, ...]


@kernel
def recurrence(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    ends: Sequence[Sequence[Any]],
    streams: Sequence[Sequence[Any]],
    checkpoints: Sequence[Tensor],
    sums: Sequence[Tensor],
    sequences: Sequence[Tensor],
    *,
    traits: Traits,
) -> None:
    """`ends` are the initial and final states, without time, and `streams` the inputs and results.

    `sums` are (*outer, tile of columns, time, row).
    """
    (*outer, tile), (columns, steps, length) = unravel(item, grid), sizes
    start, steps, first_chunk = steps_of(sequences, outer, steps)
    left = tile * traits.width
    work = _Columns(traits, smaller(traits.width, columns - left), length)
    initial, final = ([x[*outer, :, left:] for x in group] for group in ends)

    load_state(traits.seed, initial, work.state, work.length, work.lanes)
    for chunk, count in chunks_of(steps, traits.reverse):
        first = start + chunk * CHUNK
        inputs, results = ([x[*outer, :, first:, left:] for x in group] for group in streams)
        kept = [x[*outer, :, first_chunk + chunk, left:] for x in checkpoints]
        work.run_chunk(count, inputs, results, kept, [x[*outer, tile, first:] for x in sums])
    store_state(final, work.state, work.length, work.lanes)


class _Columns:
    """An item's state, and the steps on it."""

    def __init__(self, traits: Traits, count: Value, length: Value) -> None:
        self._traits, self._count, self._has_row = traits, count, traits.capacity > 1
        self.length: Index = length if self._has_row else 1
        self.lanes = Lanes(width := traits.width, count if traits.is_ragged else None)
        self.state = [
            Line(
                scratch(x, traits.capacity, width) if varies else on_stack(x, 1, width),
                varies,
                Lanes(width),
            )
            for x, varies in zip(traits.seed.output_dtypes, traits.state_varies, strict=True)
        ]
        self._history: list[Tensor] = []  # for each part: its value before each step of a chunk

    def run_chunk(
        self,
        steps: Value,
        inputs: Sequence[Source],
        results: Sequence[Tensor],
        checkpoints: Sequence[Tensor],
        sums: Sequence[Tensor],
    ) -> None:
        traits, kept = self._traits, [Line(x, self._has_row, self.lanes) for x in checkpoints]
        pairs = zip(sums, traits.sums_vary, strict=True)
        adders = [
            ColumnSum(x.dtype, traits.capacity if varies else 1, self.lanes) for x, varies in pairs
        ]
        with self._staged(steps, inputs, results) as (sources, targets):
            if traits.replay:
                self._replay(traits.replay, kept, sources, steps)
            elif kept:
                self._copy(self.state, kept)
            for number, step in self._steps(steps, traits.reverse, [*inputs, *results]):
                given = [*self.state, *self._before(steps - 1 - number), *self._at(sources, step)]
                stored = (
                    Line(x[:, step], y, self.lanes)
                    for x, y in zip(targets, traits.results_vary, strict=True)
                )
                run_step(
                    traits.step, given, [*self.state, *stored, *adders], self.length, traits.width
                )
                for adder, target in zip(adders, sums, strict=True):
                    adder.finish(target[step], self.length)

    def _replay(
        self, graph: Graph, kept: Sequence[Line], sources: Sequence[Any], steps: Value
    ) -> None:
        """The other recurrence's last step of the chunk is left out."""
        traits = self._traits
        self._history = [
            scratch(x.matrix.dtype, CHUNK, traits.capacity, traits.width) for x in kept
        ]
        self._copy(kept, self._before(0))
        for number, step in self._steps(steps - 1, not traits.reverse, sources):
            given = [*self._before(number), *self._at(sources, step + (not traits.reverse))]
            run_step(graph, given, self._before(number + 1), self.length, traits.width)

    def _steps(
        self, count: Value, reverse: bool, arrays: Sequence[Any]
    ) -> Iterator[tuple[Value, Value]]:
        """Each one's number and its time. Steps mostly lie pages apart, so they are prefetched."""
        for number in loop(0, count):
            step = count - 1 - number if reverse else number
            ahead = step + (-_STEPS_AHEAD if reverse else _STEPS_AHEAD)
            for array in arrays:
                if not isinstance(array, Tensor) or isinstance(array.strides[1], int):
                    continue
                if is_known(array.strides[2], 1):
                    array[0, ahead, 0].prefetch(width=self._traits.width)
                elif is_known(array.strides[2], 0):
                    for position in loop(0, self.length, CACHE_LINE_BYTES // array.dtype.itemsize):
                        array[position, ahead, 0].prefetch()
            yield number, step

    def _at(self, sources: Sequence[Any], step: Value) -> list[Line]:
        pairs = zip(sources, self._traits.inputs_vary, strict=True)
        return [line_of(x[:, step], varies, self.lanes) for x, varies in pairs]

    def _before(self, number: Index) -> list[Line]:
        return [Line(x[number], self._has_row, Lanes(self._traits.width)) for x in self._history]

    def _copy(self, sources: Sequence[Line], targets: Sequence[Line]) -> None:
        for position in loop(0, self.length):
            for source, target in zip(sources, targets, strict=True):
                target.store(position, source.load(position))

    @contextlib.contextmanager
    def _staged(
        self, steps: Value, inputs: Sequence[Any], results: Sequence[Any]
    ) -> Iterator[Sequence[list[Any]]]:
        """Arrays with no row whose steps are contiguous are transposed, a chunk at a time."""
        arrays, varies = [*inputs, *results], self._traits.inputs_vary + self._traits.results_vary
        flat = [at for at, x in enumerate(arrays) if isinstance(x, Tensor) and not varies[at]]
        read, written = (
            [arrays[at][0] for at in flat if (at < len(inputs)) == x] for x in (True, False)
        )
        with row_major(read, written, steps, self._count) as staged:
            tiles: list[Any] = [*staged[0], *staged[1]]
            for at, tile in zip(flat, tiles, strict=True):
                arrays[at] = Tensor(tile.pointer, tile.dtype, (0, *tile.strides))
            yield arrays[: len(inputs)], arrays[len(inputs) :]
