"""Running a Python function on symbols, to record what it computes.

A Trace has no types, so taking one is cheap enough to do at every call, and one serves all dtypes.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from steelkit._ir.expr.symbols import Recording, Step, Symbol, Table, apply, as_symbols

# The length of a tuple of values, or None for a bare value.
Structure: TypeAlias = int | None


class Indexed(NamedTuple):
    """In place of a Structure: the argument is a whole array, which the function indexes."""

    rank: int


class Carried(NamedTuple):
    """In place of the first Structure: it is a state, which the function returns with an output.

    The Trace then gives the state first, and has the output's structure.
    """

    structure: Structure
    is_carried: bool = True  # so that it never equals an Indexed


Parameters: TypeAlias = tuple[Structure | Indexed | Carried, ...]


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    structure: Structure  # of what the function returned
    code: CodeType | None = field(compare=False)  # for an error to point at

    _hash: ClassVar[int] = 0  # until it is first asked for: torch.compile cannot trace `hash`

    def __hash__(self) -> int:
        if not self._hash:
            object.__setattr__(self, "_hash", hash((self.steps, self.outputs)))
        return self._hash

    def replay(self, inputs: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """The outputs, where `apply(op, *arguments)` performs a step. Constants are numbers."""
        values: list[Any] = []
        for op, *arguments in self.steps:
            if op == "input":
                values.append(inputs[arguments[0]])
            elif op in ("bool", "int"):
                values.append(arguments[0])
            elif op == "float":
                values.append(float.fromhex(arguments[0]))
            elif op == "cast":
                values.append(apply(op, values[arguments[0]], arguments[1]))
            else:
                values.append(apply(op, *(values[argument] for argument in arguments)))
        return [values[output] for output in self.outputs]


class FrozenFunction:
    """What `sk.op` gives: a function that is traced once for each structure of arguments."""

    # torch.compile can hand an object's id, but not the object, to code that it does not trace.
    by_id: ClassVar[weakref.WeakValueDictionary[int, "FrozenFunction"]] = (
        weakref.WeakValueDictionary()
    )

    def __new__(cls, *_: Any) -> Self:  # which, unlike __init__, a copy goes through too
        function = super().__new__(cls)
        cls.by_id[id(function)] = function
        return function

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.traces: dict[Parameters, Trace] = {}

    def __call__(self, *arguments: Any) -> Any:
        values = flatten(arguments)
        if not any(isinstance(value, Symbol) for value in values):
            return self.function(*arguments)
        kinds = (Indexed(x.rank) if type(x) is Table else structure_of(x) for x in arguments)
        traced = trace(self, tuple(kinds))
        symbols = as_symbols(values)

        def record(op: str, first: Any, *rest: Any) -> Any:
            if op == "lookup":
                return first[rest]
            return apply(op, as_symbols([first, *symbols])[0], *rest)

        return restructure(traced.replay(symbols, record), traced.structure)


UNCHANGED = FrozenFunction(lambda value: value)


def trace(function: Callable[..., Any], structures: Parameters) -> Trace:
    """Trace a function that takes a value, a tuple or an array for each of `structures`."""
    if isinstance(function, FrozenFunction):
        if structures not in function.traces:
            function.traces[structures] = trace(function.function, structures)
        return function.traces[structures]
    return run_on_symbols(function, structures)


def run_on_symbols(function: Callable[..., Any], structures: Parameters) -> Trace:
    recording = Recording()
    numbers = itertools.count()

    def argument(structure: "Structure | Indexed | Carried") -> Any:
        if isinstance(structure, Carried):
            return argument(structure.structure)
        if isinstance(structure, int):
            return tuple(argument(None) for _ in range(structure))
        symbol = recording.record(("input", next(numbers)))
        return symbol if structure is None else Table(symbol, structure.rank)[()]

    result, state = _as_tuple(function(*map(argument, structures))), ()
    if structures and isinstance(structures[0], Carried):
        state, result = _state_and_output(result, structures[0].structure)
    if structure_of(result) == 0:
        raise ValueError("a traced function must return at least one value")
    outputs = tuple(recording.position(value) for value in flatten([state, result]))
    code = getattr(function, "__code__", None)
    return Trace(tuple(recording.steps), outputs, structure_of(result), code)


def _as_tuple(result: Any) -> Any:
    return tuple(result) if isinstance(result, list) else result


def _state_and_output(result: Any, wanted: Structure) -> tuple[Any, Any]:
    if structure_of(result) != 2:
        raise ValueError("it must return two things, the new state and the output, as in (h, h)")
    state, output = _as_tuple(result[0]), _as_tuple(result[1])
    if structure_of(state) != wanted:
        got, like = (
            "one value" if n is None else f"a tuple of {n}" for n in (structure_of(state), wanted)
        )
        raise ValueError(f"it returns {got} as the state, but initial is {like}")
    return state, output


def structure_of(value: Any) -> Structure:
    return len(value) if isinstance(value, tuple) else None


def flatten(values: Sequence[Any]) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, tuple) else (value,))]


def restructure(values: Sequence[Any], structure: Structure) -> Any:
    return values[0] if structure is None else tuple(values)
