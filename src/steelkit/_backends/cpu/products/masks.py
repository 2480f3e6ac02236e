"""Block masks inside a product's kernel: their values, and lists of the live blocks."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from steelkit._backends.simd.control import loop
from steelkit._backends.simd.memory import scratch
from steelkit._backends.simd.values import Index, Value, Variable, constant, smaller, where
from steelkit._ir.dtypes import DType

BLOCK_UNIT = 128  # a whole number of mask blocks, whatever their size


class Flags:
    """The mask values that apply to some block."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values

    def __add__(self, other: "Flags") -> "Flags":
        return Flags([*self._values, *other._values])

    @property
    def is_live(self) -> Value:
        nonzero = (value.to(DType.bool) for value in self._values)
        return functools.reduce(operator.and_, nonzero, constant(True, DType.bool))

    def scale(self, value: Value) -> Value:
        """A value from the block, times the numeric masks."""
        for factor in self._values:
            if factor.dtype is not DType.bool:
                value = value * factor.to(value.dtype)
        return value


class LiveBlocks:
    """The live blocks of a span, listed once so that walking them mispredicts few branches."""

    def __init__(
        self,
        span: tuple[Index, Value],
        limit: int,
        size: int,
        flags: Callable[[Value], Flags],
        joins: bool,
    ) -> None:
        """The span is at most `limit` long. With a `size` of 0 it is one block, and live.

        `joins` merges adjacent blocks into one range, for a loop that needs no mask values.
        """
        self._span, self._size = span, size
        if not size:
            return
        # Each range's start and stop. A block that joins the last range overwrites its stop.
        self._edges, count = scratch(DType.int64, 2 * (limit // size + 1)), Variable(0)
        last_stop = Variable(-1)
        for start in loop(*span, size):
            stop, is_live = smaller(start + size, span[1]), flags(start).is_live
            self._edges[count.value].store(start)
            at = count.value + where(is_live & (last_stop.value == start) & joins, -1, 1)
            self._edges[at].store(stop)
            count.value = where(is_live, at + 1, count.value)
            last_stop.value = where(is_live, stop, -1)
        self._count = count.value

    def __iter__(self) -> Iterator[tuple[Index, Value]]:
        if self._size:
            for number in loop(0, self._count, 2):
                yield self._edges[number].load(), self._edges[number + 1].load()
        else:
            yield self._span
