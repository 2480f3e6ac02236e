"""From a Record to a Python function, which checks the guards and then does the arithmetic."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from steelkit._sizes.size import Record, Size, simplest

T = TypeVar("T")
Search = TypeVar("Search", bound=Callable[..., tuple[int, ...]])


@dataclass
class _Deferred:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def deferred(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`. If they hold Sizes, it is called for each shape of the class.

    Until then the result can only be returned, or be an argument of this. Sizes and such results
    may be inside plain tuples, but inside nothing else. If there are none, the whole class shares
    the one result.
    """
    if _varies(arguments):
        return _Deferred(function, arguments)  # type: ignore[return-value]
    return function(*_plain(arguments))


def recorded(search: Search) -> Search:
    """Makes a pure function one step of the Record, so that its own comparisons are no guards.

    It is called for each new shape. So a search rounds its sizes up to buckets, and is cached.
    """

    def record_call(*given: Any) -> tuple[int, ...]:
        arguments = [*map(simplest, given)]
        found = search(*(x.value if type(x) is Size else x for x in arguments))
        record = next((x.record for x in arguments if type(x) is Size), None)
        if record is None:
            return found
        whole = record.add(found, "{}(" + "{}, " * len(arguments) + ")", search, *arguments)
        return tuple(record.add(x, "{}[{}]", whole, at) for at, x in enumerate(found))

    return functools.wraps(search)(record_call)  # type: ignore[return-value]


def generalise(make: Callable[[Any], T], sizes: Any) -> Callable[[Any], T | None]:
    """The function that gives what `make` would for sizes of the same class, and None for others.

    `sizes` is ints in nested tuples. Later ones must be nested alike.
    """
    record = Record()

    def variables(tree: Any) -> Any:
        if isinstance(tree, tuple):
            return tuple(map(variables, tree))
        return record.add(tree, f"input {len(record.sizes)}")

    inputs = variables(sizes)
    try:
        result = make(inputs)
        lines = [f"{_target(record, inputs)} = sizes", *_statements(record, result)]
    finally:
        record.is_open = False
    source = "\n    ".join(["def instance(sizes):", *lines])
    # The Record and its Sizes are a cycle, which would keep kernels loaded until it is collected.
    names, record.constants = record.constants, {}
    exec(compile(source, "<steelkit: a class of shapes>", "exec"), names)
    return names.pop("instance")  # type: ignore[no-any-return]


def _varies(tree: Any) -> bool:
    if type(tree) is tuple:
        return any(map(_varies, tree))
    return type(simplest(tree)) in (Size, _Deferred)


def _plain(tree: Any) -> Any:
    return tuple(map(_plain, tree)) if type(tree) is tuple else simplest(tree)


def _target(record: Record, tree: Any) -> str:
    if type(tree) is tuple:
        return f"[{', '.join(_target(record, part) for part in tree)}]"
    return record.spell(tree)


def _statements(record: Record, result: Any) -> Iterator[str]:
    """The guards come first, so that a shape of another class is soon refused."""
    sizes, returned = [*record.sizes.values()], list[Size]()
    expression = _expression(record, result, returned)
    guarded = [size for size in sizes if size.guards or size.bounds != size.given]
    compared = [x for size in guarded for pair in size.guards.values() for x in pair]
    for_guards = _with_arguments(sizes, [*guarded, *compared])
    formulas = [*record.sizes]
    for number in (*sorted(for_guards), *sorted(_with_arguments(sizes, returned) - for_guards)):
        size = sizes[number]
        if size.arguments:
            yield f"s{number} = {formulas[number]}"
        if guards := [*_guards_of_bounds(size), *size.guards]:
            yield f"if not ({' and '.join(guards)}): return None"
    yield f"return {expression}"


def _with_arguments(sizes: list[Size], wanted: Iterable[Any]) -> set[int]:
    """The numbers of some Sizes, and of all that they are computed from."""
    numbers = {x.number for x in wanted if type(x) is Size}
    for size in reversed(sizes):
        if size.number in numbers:
            numbers.update(x.number for x in size.arguments if type(x) is Size)
    return numbers


def _guards_of_bounds(size: Size) -> Iterator[str]:
    least, greatest = size.bounds
    if least == greatest and size.bounds != size.given:
        yield f"s{size.number} == {least}"
        return
    if least > size.given[0]:
        yield f"s{size.number} >= {least}"
    if greatest < size.given[1]:
        yield f"s{size.number} <= {greatest}"


def _expression(record: Record, tree: Any, used: list[Size]) -> str:
    def parts(items: Iterable[Any]) -> str:
        return "".join(f"{_expression(record, item, used)}, " for item in items)

    if type(tree) is _Deferred:
        return f"{record.spell(tree.function)}({parts(tree.arguments)})"
    if not _varies(tree):
        return record.spell(_plain(tree))
    if type(tree) is tuple:
        return f"({parts(tree)})"
    used.append(size := simplest(tree))
    return record.spell(size)
