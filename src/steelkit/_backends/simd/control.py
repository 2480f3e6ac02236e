"""Loops and branches that happen at run time. A Python loop's body runs once, to emit it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from steelkit._backends.simd.function import current
from steelkit._backends.simd.values import Index, Value, Variable, as_index, lane_numbers, where
from steelkit._ir.dtypes import DType

Case = TypeVar("Case", bound=int)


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


def either(condition: Value | bool) -> Iterator[bool]:
    """The body is emitted for each truth that the condition may have; one of those runs."""
    if isinstance(condition, bool):
        yield condition
        return
    for truth in (True, False):
        with when(condition == truth):
            yield truth


def switch(value: Value, cases: Iterable[Case]) -> Iterator[Case]:
    """The body is emitted once for each case, and runs for the one that equals the value."""
    function = current()
    labels, done = {case: function.label("case") for case in cases}, function.label("done")
    table = " ".join(f"i64 {int(case)}, label %{label}" for case, label in labels.items())
    function.statement(f"switch {value}, label %{done} [{table}]")
    for case, label in labels.items():
        function.statement(f"{label}:")
        yield case
        function.statement(f"br label %{done}")
    function.statement(f"{done}:")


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
        flat, index = split_off(flat, size)
        position.append(index)
    return (flat, *reversed(position)) if shape else ()


def split_off(flat: Value, size: Value) -> tuple[Value, Value]:
    """The quotient and the remainder."""
    # Most axes have size 1 or hold all that is left, and a division takes tens of cycles.
    outer = Variable(where(size == 1, flat, 0))
    with when((size != 1) & (flat >= size)):
        outer.value = flat // size
    return outer.value, flat - outer.value * size
