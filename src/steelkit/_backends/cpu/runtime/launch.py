"""Kernels: Python bodies that are compiled once for each kind of arguments.

A body is called as `body(item, *arguments, **constants)` for each of a launch's items, which must
be independent. Positional arguments arrive at run time: an int or float as a Value, a View as a
Tensor, a Scalar as a Uniform, an Iota as Offsets, None as None, and a tuple as a tuple of those.
Keyword arguments are constants. So a planner makes ints of any Sizes among those, which pins them.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from steelkit import _cache
from steelkit._backends.simd import compiler
from steelkit._backends.simd.control import loop
from steelkit._backends.simd.function import Function
from steelkit._backends.simd.memory import Offsets, Pointer, Tensor, Uniform
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Value
from steelkit._ir.dtypes import DType
from steelkit._ir.view import Iota, Scalar, View
from steelkit._sizes import Size

# Kept loaded, besides those that Programs hold. Each takes two of Linux's 65,530 mappings.
MAX_KERNELS = 1024

# `words` holds the arguments that the plan fixes. `slots` holds one call's addresses and scalars.
_PARAMETERS = (
    "ptr noalias %words, ptr noalias %slots, i64 %first, i64 %stop, ptr noalias %scratch, "
    "i64 %memory"
)


class _TensorKind(NamedTuple):
    dtype: DType
    strides: tuple[int | None, ...]  # None where the stride is read at run time
    has_memory: bool


class _TupleKind(NamedTuple):
    parts: tuple[Hashable, ...]


_compiled: dict[Hashable, compiler.Compiled] = {}  # from the least recently used


class RunTimeCount(NamedTuple):
    """A number of items that an earlier launch works out."""

    view: View  # a whole temporary, of one int64
    limit: int


@dataclass(frozen=True)
class Launch:
    """A kernel with its arguments. Threads claim `grain` items at a time."""

    body: Callable[..., None]
    items: int
    grain: int
    arguments: tuple[Any, ...]
    constants: Mapping[str, Hashable]
    count: View | None = None  # holds the real number of items; `items` is then an upper bound
    errors: tuple[str, ...] = ()  # the messages for `fail`, with a {} for each value

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self.constants.items())
        items = f"up to {self.items}" if self.count else self.items
        return f"{self.body.__name__}({constants}) on {items} items, {self.grain} to a task"

    def operands(self) -> list[View | Scalar]:
        return [x for x in _leaves((self.arguments, self.count)) if isinstance(x, View | Scalar)]

    def job(self, positions: Mapping[int, int]) -> list[float]:
        """The words of a `workers.Job` with no kernel yet, given each slot's position."""
        count = positions[self.count.slot] if self.count else -1
        words: list[float] = [0, self.items, self.grain, count]
        for leaf in _leaves(self.arguments):
            if isinstance(leaf, Iota):
                words += leaf.offset, *leaf.strides
                continue
            words.append(positions[leaf.slot] if isinstance(leaf, View | Scalar) else leaf)
            words.extend((leaf.offset_bytes, *leaf.strides) if isinstance(leaf, View) else ())
        return [8 * (1 + len(words)), *words]

    @functools.cached_property
    def kinds(self) -> Hashable:
        return _kind(self.arguments)

    @functools.cached_property
    def variant(self) -> Hashable:
        return (self.body.__name__, self.kinds, *self.constants.items())

    def loaded(self, target: Target) -> compiler.Compiled | None:
        return _compiled.get((self.variant, target))

    def compile(self, target: Target) -> compiler.Compiled:
        key = (self.variant, target)
        with compiler.lock:
            _compiled[key] = compiled = _compiled.pop(key, None) or compiler.load(
                repr(self.variant), target, lambda: self.emit(target)
            )
            if len(_compiled) > MAX_KERNELS:
                del _compiled[next(iter(_compiled))]
        return compiled

    def emit(self, target: Target) -> compiler.Source:
        function, kinds = Function(target), self.kinds
        with function.emitting():
            arguments = _Reader().read(kinds)
            for item in loop(Value(DType.int64, 1, "%first"), Value(DType.int64, 1, "%stop")):
                self.body(item, *arguments, **self.constants)
        dtypes = dict.fromkeys(operand.dtype.short_name for operand in self.operands())
        variant = _cache.digest(repr(kinds), repr(self.constants))[:4]
        name = "_".join([self.body.__name__, *dtypes, variant])
        return compiler.Source(name, function.module(name, _PARAMETERS), function.scratch_bytes)


def kernel(body: Callable[..., None]) -> Callable[..., Launch]:
    """Turn a body into a function `(items, grain, *arguments, **constants) -> Launch`."""

    def launch(items: int | RunTimeCount, grain: int, *arguments: Any, **constants: Any) -> Launch:
        if isinstance(items, RunTimeCount):
            return Launch(body, items.limit, grain, arguments, constants, items.view)
        return Launch(body, items, grain, arguments, constants)

    return launch


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for part in argument:
            yield from _leaves(part)
    elif argument is not None:
        yield argument


def _kind(argument: Any) -> Hashable:
    """What the machine code may depend on: never a size, and a stride only if it is special."""
    if isinstance(argument, tuple):
        return _TupleKind(tuple(map(_kind, argument)))
    if isinstance(argument, View | Iota):
        # Vectors run along the last axis, or along the one before and are then transposed.
        special = {argument.rank - 1: (-1, 0, 1), argument.rank - 2: (1,)}
        strides = enumerate(argument.strides)
        known = (int(s) if s in special.get(axis, ()) else None for axis, s in strides)
        return _TensorKind(argument.dtype, tuple(known), isinstance(argument, View))
    if isinstance(argument, Size):
        return int
    return argument.dtype if isinstance(argument, Scalar) else argument.__class__


class _Reader:
    """Emits the loads that undo `Launch.job`."""

    def __init__(self) -> None:
        self._words = Tensor(Pointer("%words"), DType.int64, [1])
        self._slots = Tensor(Pointer("%slots"), DType.int64, [1])
        self._position = 0

    def read(self, kind: Any) -> Any:
        if isinstance(kind, _TupleKind):
            return tuple(self.read(part) for part in kind.parts)
        if isinstance(kind, _TensorKind):
            first = (
                self._slots[self._next()].load() + self._next() if kind.has_memory else self._next()
            )
            words = [(self._next(), known) for known in kind.strides]
            strides = [word if known is None else known for word, known in words]
            if not kind.has_memory:
                return Offsets(first, kind.dtype, strides)
            return Tensor(Pointer.from_address(first), kind.dtype, strides)
        if isinstance(kind, DType):
            word = self._slots[self._next()].load()
            return Uniform(word.bits_as(kind) if kind.is_float else word.to(kind))
        if kind is type(None):
            return None
        return self._next().bits_as(DType.float64) if kind is float else self._next()

    def _next(self) -> Value:
        self._position += 1
        return self._words[self._position - 1].load()  # type: ignore[no-any-return]
