"""A layer's Python, run once on Proxies and from then on replayed as a few compiled programs.

A Proxy allows only what a program can do. The calls that none can, such as adding to a cache, are
kept as they are, and the programs lie between them.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

import steelkit as sk
from steelkit._frameworks.compiler.trees import leaves_of, map_leaves


class Untraceable(BaseException):
    """No Exception, which the layer's code or `hasattr` might catch."""


@dataclass(frozen=True)
class _Slot:
    number: int


class _Step(NamedTuple):
    function: Any
    arguments: Any  # a tree, with Slots
    results: tuple[int, ...]
    keywords: Any = None  # only a call that is kept as it is has any


class Proxy:
    """For any object that is no constant. If its `value` is a tensor, it has that layout."""

    def __init__(self, tape: "Tape", kind: type, value: Any) -> None:
        self.__dict__.update(_tape=tape, _kind=kind, _value=value, _slot=_Slot(next(tape.numbers)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "device", "ndim", "size", "dim"):
            return getattr(self._tape.read(self), name)
        if (method := self._tape.methods.get(name)) is None:
            raise Untraceable(f"it uses `{name}` of a {self._kind.__name__}")
        return functools.partial(method, self)

    def view(self, *shape: Any) -> Any:
        return self._tape.compute(
            _reshape, self, tuple(self._tape.read(self).reshape(*shape).shape)
        )

    reshape = view

    def transpose(self, first: int, second: int) -> Any:
        return self._tape.compute(_transpose, self, first, second)

    def contiguous(self) -> Any:
        return self

    def __add__(self, other: Any) -> Any:
        return self._tape.compute(operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        return self._tape.compute(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"it does more with a {self._kind.__name__} than a program can")

    __bool__ = __eq__ = __ne__ = __iadd__ = __imul__ = __setattr__ = __call__ = _refuse
    __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"it calls `{getattr(function, '__name__', function)}`")


def _reshape(x: Any, shape: tuple[int, ...]) -> Any:
    return x.reshape(shape)


def _transpose(x: Any, first: int, second: int) -> Any:
    return x.swapaxes(first, second)


def tape_of(values: Sequence[Any]) -> "Tape | None":
    return next((x._tape for x in values if type(x) is Proxy), None)


class Tape:
    def __init__(self, methods: dict[str, Callable[..., Any]]) -> None:
        """`methods` are what Proxies can do beside arithmetic."""
        self.methods, self.numbers = methods, itertools.count()
        self.were_read: set[int] = set()  # the slots on whose layouts the tape depends
        self._steps: list[_Step] = []
        self._known: dict[int, Any] = {}

    def given(self, value: Any) -> Proxy:
        """For the next of a replay's values."""
        proxy = Proxy(self, type(value), value)
        self._known.setdefault(id(value), proxy._slot)
        return proxy

    def substitute(self, seen: Any, real: Any) -> None:
        """Where the code passes `seen` on, a replay passes `real`."""
        self._known[id(seen)] = real

    def read(self, x: Any) -> Any:
        if type(x) is not Proxy:
            return x
        if not isinstance(x._value, Tensor):
            x._refuse()
        self.were_read.add(x._slot.number)
        return x._value

    @staticmethod
    def hint(x: Proxy) -> Any:
        """What `keep` was told of a result whose layout changes from call to call."""
        return x._value

    def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` takes both tensors and the stand-ins of sk.compile."""
        found = function(*map(self.read, arguments))
        if found is None:
            raise Untraceable("a piece of it is left alone")
        return self._add(function, arguments, None, found)

    def keep(self, function: Any, arguments: Any, keywords: dict[str, Any], found: Any) -> Any:
        """A call that only a replay makes. It gives a tuple, of tensors like those in `found`."""
        return self._add(function, arguments, map_leaves(self._as_stored, keywords), found)

    def _add(self, function: Any, arguments: Any, keywords: Any, found: Any) -> Any:
        stored = map_leaves(self._as_stored, tuple(arguments))
        proxies = map_leaves(lambda x: Proxy(self, Tensor, x), found)
        results = tuple(x._slot.number for x in leaves_of(proxies))
        self._steps.append(_Step(function, stored, results, keywords))
        return proxies

    def _as_stored(self, x: Any) -> Any:
        if type(x) is Proxy:
            return x._slot
        if x is None or type(x) in (bool, int, float, str):
            return x
        if id(x) not in self._known:
            raise Untraceable(f"it uses a {type(x).__name__} that is not its own")
        return self._known[id(x)]

    def finish(self, found: Any) -> Callable[[list[Any]], Any]:
        """A function from the `given` values to what the code returned."""
        returned, stages = map_leaves(self._as_stored, found), []
        needed = _slots_in(returned)
        for is_kept, steps in itertools.groupby(
            self._steps[::-1], lambda x: x.keywords is not None
        ):
            for group in [[step] for step in steps] if is_kept else [[*steps][::-1]]:
                stages.append(_kept(*group) if is_kept else _program(group, needed))
                needed |= _slots_in([(step.arguments, step.keywords) for step in group])
        stages.reverse()
        blank, pick = [None] * next(self.numbers), _picker(returned)

        def replay(given: list[Any]) -> Any:
            values = given + blank
            for stage in stages:
                stage(values)
            return pick(values)

        return replay


def _slots_in(tree: Any) -> set[int]:
    return {x.number for x in leaves_of(tree) if type(x) is _Slot}


def _picker(tree: Any) -> Callable[[list[Any]], Any]:
    if type(tree) is _Slot:
        return operator.itemgetter(tree.number)
    if type(tree) is dict:
        values = _picker(tuple(tree.values()))
        return lambda slots: dict(zip(tree, values(slots), strict=True))
    if type(tree) not in (tuple, list):
        return lambda _: tree
    pickers = [*map(_picker, tree)]
    return lambda slots: type(tree)([pick(slots) for pick in pickers])


def _kept(step: _Step) -> Callable[[list[Any]], None]:
    function, arguments, keywords = step.function, _picker(step.arguments), _picker(step.keywords)

    def run(values: list[Any]) -> None:
        found = function(*arguments(values), **keywords(values))
        for number, value in zip(step.results, found, strict=True):
            values[number] = value

    return run


def _program(steps: list[_Step], needed: set[int]) -> Callable[[list[Any]], None]:
    made = {number for step in steps for number in step.results}
    inputs, outputs = sorted(_slots_in([x.arguments for x in steps]) - made), sorted(made & needed)
    compiled = _compiled(tuple(steps), tuple(inputs), tuple(outputs))

    def run(values: list[Any]) -> None:
        found = compiled(*[values[number] for number in inputs])
        for number, value in zip(outputs, found, strict=True):
            values[number] = value

    return run


@functools.lru_cache(256)
def _compiled(steps: tuple[_Step, ...], inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Any:
    """Layers that are alike have equal steps, and so share one program."""

    def program(*given: Any) -> tuple[Any, ...]:
        values: Any = dict(zip(inputs, given, strict=True))
        for step in steps:
            found = step.function(*_picker(step.arguments)(values))
            values.update(zip(step.results, leaves_of(found), strict=True))
        return tuple([values[number] for number in outputs])

    return sk.compile(program)
