"""Loops and branches that happen at run time. A Python loop's body runs once, to emit it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from steelkit._backends.simd.function import current
from steelkit._backends.simd.values import Index, Value, Variable, as_index, lane_numbers, where
from steelkit._ir.dtypes import DType


class Lanes(NamedTuple):
    """A vector's width and, at a ragged edge, how many of its lanes exist.

    `valid` may be 0 only if the lanes are adjacent in memory.
    """

    width: int
    valid: Index | None = None

    def mask(self) -> Value:
        assert self.valid is not None
        return lane_numbers(self.width) < as_index(self.valid).to(DType.int32)


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    function = current()
    test, body, done = (function.label(purpose) for purpose in ("test", "body", "done"))
    function.statement(f"br label %{test}\n{test}:")
    function.statement(f"br {condition()}, label %{body}, label %{done}\n{body}:")
    yield
    function.statement(f"br label %{test}\n{done}:")


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    counter = Variable(start)
    for _ in loop_while(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = Value.emit(DType.int64, 1, f"add nsw {index}, {as_index(step).name}")


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    function = current()
    then, done = function.label("then"), function.label("done")
    test = condition if isinstance(condition, Value) else f"i1 {int(condition)}"
    function.statement(f"br {test}, label %{then}, label %{done}\n{then}:")
    yield
    function.statement(f"br label %{done}\n{done}:")


def vectors(start: Index, stop: Index, width: int) -> Iterator[tuple[Index, Lanes]]:
    """A loop over a range in vectors. The body is emitted twice: whole, and for a ragged end."""
    ragged = (stop - start) & (width - 1) if width.bit_count() == 1 else (stop - start) % width
    for position in loop(start, stop - ragged, width):
        yield position, Lanes(width)
    if isinstance(ragged, Value) or ragged:
        with when(ragged > 0):
            yield stop - ragged, Lanes(width, ragged)


def unravel(flat: Value, shape: Sequence[Value]) -> tuple[Value, ...]:
    """The row-major position of item number `flat`."""
    position: list[Value] = []
    for size in reversed(shape[1:]):
        # Most axes have size 1 or hold all that is left, and a division takes tens of cycles.
        outer = Variable(where(size == 1, flat, 0))
        with when((size != 1) & (flat >= size)):
            outer.value = flat // size
        position.append(flat - outer.value * size)
        flat = outer.value
    return (flat, *reversed(position)) if shape else ()
