"""Scans one block of a row, with vectors along the row.

A scan across lanes applies the operator log2(width) times to each vector, which suits a cheap one.
A costly operator gets a *raking* scan instead, as in CUB: a square of elements is transposed, so
that each lane scans a run of its own, and only the runs' totals are scanned across lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from steelkit._backends.cpu.elements import load_each, prefetch_along, store_each
from steelkit._backends.cpu.folds.carries import Carries, Carry, Running, VectorFold
from steelkit._backends.cpu.transposes import transposed
from steelkit._backends.simd.control import Lanes, loop, vectors
from steelkit._backends.simd.memory import Source, Tensor, Uniform, scratch
from steelkit._backends.simd.values import Value, powers_of_two_below, smaller


def scan_steps(folding: VectorFold, carry: Carry, run: int = 0) -> Carry:
    """The inclusive scan of a vector's steps, or of each `run` of them.

    This is Sklansky's network: in each round, the last step of every span's lower half is combined
    into all of its upper half. Only the later rounds cross 128-bit boundaries.
    """
    run = run or folding.steps
    places = [divmod(step, run) for step in range(folding.steps)]
    for half in powers_of_two_below(run):
        picks = (number * run + (at & -half) - 1 if at & half else None for number, at in places)
        carry = folding.combine(folding.pick(carry, picks), carry)
    return carry


class Row(NamedTuple):
    folding: VectorFold
    inputs: Sequence[Source]
    operands: Sequence[Source]
    outputs: Sequence[Tensor]  # none, if only the total is wanted
    inclusive: bool

    def scan_across_lanes(self, start: Value, stop: Value, base: Carry) -> Carry:
        """Store a block's results, given the carry before it. Returns the block's total."""
        folding, local = self.folding, Running(self.folding.identity)
        for position, lanes in vectors(start, stop, folding.width):
            prefetch_along([*self.inputs, *self.operands], position, folding.width)
            elements = folding.read(self.inputs, position, lanes)
            prefix = self._advance(local, elements, self.inclusive)
            if self.outputs:
                carry = folding.combine(base, prefix)
                folding.write(self.outputs, position, carry, lanes, self.operands)
        return local.carry

    def rake(self, start: Value, stop: Value, base: Carry) -> Carry:
        """Does what `scan_across_lanes` does, with fewer applications of the operator."""
        folding, width, whole = self.folding, self.folding.width, Lanes(self.folding.width)
        lines = [*self.inputs, *self.operands]
        input_squares = _squares(self.inputs, width)
        operand_squares = _squares(self.operands, width)
        results = [_Square(line, width) for line in self.outputs]
        prefixes, local = Carries(folding, width * width), Running(folding.identity)
        for first in loop(start, stop, width * width):
            count = smaller(width * width, stop - first)
            inputs = _load_runs(input_squares, first, count)
            operands = _load_runs(operand_squares, first, count)
            totals = Running(folding.identity)
            for step in loop(0, width):
                prefetch_along(lines, first + step * width, width)
                before, valid = totals.carry, (count - step + (width - 1)) // width
                elements = folding.read(inputs, step * width, Lanes(width, valid))
                totals.carry = folding.combine(before, elements)
                prefixes[step * width] = totals.carry if self.inclusive else before
            earlier_runs = self._advance(local, totals.carry, inclusive=False)
            if self.outputs:
                seeds = folding.combine(base, earlier_runs)
                targets = [part for square in results for part in square.runs]
                # Two loops, since a core can overlap iterations only if each one is short.
                for at in loop(0, width * width, width):
                    prefixes[at] = folding.combine(seeds, prefixes[at])
                for at in loop(0, width * width, width):
                    folding.write(targets, at, prefixes[at], whole, operands)
                for square in results:
                    square.store(first, count)
        return local.carry

    def _advance(self, local: Running, elements: Carry, inclusive: bool) -> Carry:
        """Combine a vector into `local`, and return the prefix at each of its steps."""
        folding, before = self.folding, local.carry
        through = folding.combine(before, scan_steps(folding, elements))
        local.carry = folding.pick(through, [folding.steps - 1] * folding.steps)
        if inclusive:
            return through
        return folding.pick(through, [None, *range(folding.steps - 1)], fill=before)


class _Square:
    """Scratch for width x width elements of a line: in order, and transposed into `runs`.

    A complex line has two of each, for its real and imaginary parts.
    """

    def __init__(self, line: Tensor, width: int) -> None:
        self._line, self._width = line, width
        self._pieces, self.runs = (
            [scratch(part, width * width) for part in line.dtype.parts] for _ in range(2)
        )

    def load(self, first: Value, count: Value) -> Sequence[Source]:
        for at, lanes in vectors(0, count, self._width):
            parts = load_each([self._line], first + at, lanes)
            store_each(self._pieces, at, parts, Lanes(self._width))
        for piece, runs in zip(self._pieces, self.runs, strict=True):
            self._transpose(piece, runs)
        return self.runs

    def store(self, first: Value, count: Value) -> None:
        for piece, runs in zip(self._pieces, self.runs, strict=True):
            self._transpose(runs, piece)
        for at, lanes in vectors(0, count, self._width):
            parts = load_each(self._pieces, at, Lanes(self._width))
            store_each([self._line], first + at, parts, lanes)

    def _transpose(self, source: Tensor, target: Tensor) -> None:
        starts = range(0, self._width**2, self._width)
        square = transposed([source[at].load(Lanes(self._width)) for at in starts])
        for at, vector in zip(starts, square, strict=True):
            target[at].store(vector)


def _squares(lines: Sequence[Source], width: int) -> list[_Square | Uniform]:
    """A scalar is the same in any order, and so needs no square."""
    return [_Square(line, width) if isinstance(line, Tensor) else line for line in lines]


def _load_runs(squares: Sequence[_Square | Uniform], first: Value, count: Value) -> list[Source]:
    runs: list[Source] = []
    for square in squares:
        runs += square.load(first, count) if isinstance(square, _Square) else [square]
    return runs
