"""Which of a call's arrays share memory with one that it writes. It is asked at every call."""

import array
from collections.abc import Callable, Collection, Mapping
from typing import Any

from steelkit._backends import slots
from steelkit._backends.plan import Arena
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.python import api, built_in, checked, release
from steelkit._backends.simd.routines import Cursor, stack_words, words_at
from steelkit._backends.simd.values import Value, as_index
from steelkit._ir.library import Library
from steelkit._ir.view import View


def finder(
    views: Mapping[int, View], written: Collection[int], library: Library
) -> Callable[[list[Any]], frozenset[int]]:
    """A function from a call's slots to those that overlap. The Views are by slot."""
    order = sorted((x for x in views.values() if x.size), key=lambda x: x.slot not in written)
    words = [len(order), sum(view.slot in written for view in order)]
    for view in order:
        words += *slots.reading_of(view, Arena({}, 0), library), *view.ends
    table, find, address = array.array("q", words).tobytes(), built_in(_find), library.address

    def overlapping(given: list[Any]) -> frozenset[int]:
        return frozenset(find(table, given, address))

    return overlapping


def _find(unused: Value, arguments: Value, unused_count: Value) -> Value:
    """It takes the table, the slots and `Library.address`, and gives a set of slots."""
    text, given, address_of = Cursor(arguments).take(3)
    table = Cursor(api("PyBytes_AsString", text))
    count, written = table.take(2)
    starts, stops, numbers = (words_at(stack_words(count)) for _ in range(3))
    for at in loop(0, count):
        reading, slot, start, stop = table.take(4)
        address = slots.read(reading, slot, given, as_index(0), address_of)
        starts[at].store(address + start)
        stops[at].store(address + stop)
        numbers[at].store(slot)
    found = checked(api("PySet_New", 0))
    for first in loop(0, written):
        start, stop = starts[first].load(), stops[first].load()
        for second in loop(first + 1, count):
            with when((starts[second].load() < stop) & (start < stops[second].load())):
                for at in (first, second):
                    number = checked(api("PyLong_FromLong", numbers[at].load()), found)
                    api("PySet_Add", found, number)
                    release(number)
    return found
