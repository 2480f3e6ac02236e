"""The way from one of MLX's signatures straight to its Program.

A small model makes hundreds of calls for each token, each with caches that the weights have just
flushed. Parsing a call again, and taking a second signature, would cost more than its kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from steelkit._frameworks import dispatch, plain
from steelkit._ops.op import Call
from steelkit._runtime.program import Program


class Shortcut(NamedTuple):
    program: Program
    slots: list[Any]  # the numbers, with None for the arrays
    places: list[tuple[int, int]]  # each array's slot, and its number among MLX's arguments

    def run(self, arrays: Sequence[mx.array]) -> Any:
        program, slots, places = self
        slots = slots.copy()
        for slot, number in places:
            slots[slot] = arrays[number]
        return program.run(slots)


class _Witness:
    """Takes each call, as a compiled function's Tracer does, and runs it."""

    def __init__(self) -> None:
        self.runs: list[tuple[Program, list[Any], Any]] = []  # with the arguments and the result

    def call(self, call: Call) -> Any:
        arguments, program = plain.kept_for(call, plain.build, Program)
        self.runs.append((program, arguments, result := program.run([*arguments])))
        return result


def with_shortcut(
    compute: Callable[[], Any], arrays: Sequence[mx.array]
) -> tuple[Any, Shortcut | None]:
    """What `compute` gives, and a Shortcut if that is just one call on these arrays."""
    dispatch.thread.tracer = witness = _Witness()
    try:
        found = compute()
    finally:
        dispatch.thread.tracer = None
    numbers = {id(array): number for number, array in enumerate(arrays)}
    # An array that is given twice does not tell its two places apart.
    if len(witness.runs) != 1 or len(numbers) != len(arrays):
        return found, None
    [(program, arguments, result)] = witness.runs
    given = {slot: id(x) for slot, x in enumerate(arguments) if isinstance(x, mx.array)}
    if result is not found or not numbers.keys() >= {*given.values()}:
        return found, None
    slots = [None if slot in given else x for slot, x in enumerate(arguments)]
    return found, Shortcut(program, slots, [(slot, numbers[x]) for slot, x in given.items()])
