"""What a planner can leave to be done for each shape, besides its arithmetic."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from steelkit._sizes.opcodes import Opcode
from steelkit._sizes.size import Size, simplest

T = TypeVar("T")
Search = TypeVar("Search", bound=Callable[..., tuple[int, ...]])

_MAX_REMEMBERED = 4096  # answers of each search


@dataclass
class Deferred:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass
class Packed:
    words: Sequence[int]


def deferred(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`. If they hold Sizes, it is called anew at each call of the class.

    Until then the result can only be returned, or be an argument of this. Sizes and such results
    may be inside plain tuples, but inside nothing else. If there are none, the whole class shares
    the one result. A NamedTuple or a `functools.partial` is made without running any Python.
    """
    if not varies(arguments):
        return function(*plain(arguments))
    if hasattr(function, "_fields"):
        return Deferred(tuple.__new__, (function, arguments))  # type: ignore[return-value]
    return Deferred(function, arguments)  # type: ignore[return-value]


def packed(words: Sequence[float]) -> bytes:
    """Each as a float64 or an int64. Deferred, if some are Sizes."""
    ints: list[Any] = [_bits_of(x) if isinstance(x, float) else simplest(x) for x in words]
    if any(type(x) is Size for x in ints):
        return Packed(ints)  # type: ignore[return-value]
    return struct.pack(f"{len(ints)}q", *ints)


def recorded(search: Search) -> Search:
    """Makes a pure function one step of the Record, so that its own comparisons are no guards.

    Its answers are cached. So that new shapes find them, it takes counts of tiles or buckets.
    """
    cached = functools.lru_cache(maxsize=_MAX_REMEMBERED)(search)

    def record_call(*given: Any) -> tuple[int, ...]:
        arguments = [*map(simplest, given)]
        found = cached(*(x.value if type(x) is Size else x for x in arguments))
        record = next((x.record for x in arguments if type(x) is Size), None)
        if record is None:
            return found
        whole = record.add(found, Opcode.CALL, cached, *arguments)
        return tuple(record.add(x, Opcode.UNPACK, whole, at) for at, x in enumerate(found))

    return functools.wraps(search)(record_call)  # type: ignore[return-value]


def varies(tree: Any) -> bool:
    if type(tree) is tuple:
        return any(map(varies, tree))
    return type(simplest(tree)) in (Size, Deferred, Packed)


def plain(tree: Any) -> Any:
    return tuple(map(plain, tree)) if type(tree) is tuple else simplest(tree)


def _bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])
