"""An integer that records what is done with it.

Each Size has bounds that hold throughout the class. They decide most comparisons, which then need
no guard. A comparison with a number only narrows them, so many such guards become one.
"""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from steelkit._sizes.opcodes import Opcode

Bounds: TypeAlias = tuple[Any, Any]  # the least and the greatest: ints, or infinities
Guard: TypeAlias = tuple[Opcode, Any, Any]

UNBOUNDED: Bounds = (-math.inf, math.inf)


class Record:
    """The Sizes of one run, in the order of their making. Each formula is there only once."""

    def __init__(self) -> None:
        self.sizes: dict[Hashable, Size] = {}
        self.is_open = True

    def add(
        self, value: Any, opcode: Opcode | None, *arguments: Any, bounds: Bounds = UNBOUNDED
    ) -> Any:
        """An input has no Opcode."""
        formula = _key(opcode, *arguments)
        if formula not in self.sizes:
            self.sizes[formula] = Size(self, value, opcode, arguments, bounds)
        return simplest(self.sizes[formula])

    def close(self) -> None:
        """It and its Sizes are a cycle, which would keep their arguments until it is collected."""
        self.is_open, self.sizes = False, {}


def _key(*parts: Any) -> Hashable:
    return tuple((Size, x.number) if type(x) is Size else x for x in parts)


def simplest(size: Any) -> Any:
    """An int, if it is the same throughout the class; else the first Size known to equal it."""
    while type(size) is Size and size.bounds[0] != size.bounds[1]:
        if size.equal is None:
            if not size.record.is_open:
                raise RuntimeError("steelkit has kept a size from the first call of a class")
            return size
        size = size.equal
    return size.value if type(size) is Size else size


def _value(size: Any) -> Any:
    return size.value if type(size) is Size else size


def _bounds(size: Any) -> Bounds:
    return size.bounds if type(size) is Size else (size, size)


def _of_product(x: Bounds, y: Bounds) -> Bounds:
    corners = [a and b and a * b for a in x for b in y]  # 0 times an infinity is 0
    return min(corners), max(corners)


def _of_quotient(x: Bounds, y: Bounds) -> Bounds:
    if x[0] < 0 or y[0] < 1:
        return UNBOUNDED
    return 0 if y[1] == math.inf else x[0] // y[1], x[1] if x[1] == math.inf else x[1] // y[0]


def _arithmetic(
    function: Callable[[Any, Any], Any],
    opcode: Opcode,
    bounds_of: Callable[[Bounds, Bounds], Bounds],
    neutral: int | None = None,
    commutes: bool = False,
) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator's method, and the one for swapped arguments."""

    def method(x: Any, y: Any) -> Any:
        x, y = simplest(x), simplest(y)
        if type(x) not in (int, bool, Size) or type(y) not in (int, bool, Size):
            return function(*(int(each) if type(each) is Size else each for each in (x, y)))
        if type(x) is not Size and type(y) is not Size:
            return function(x, y)
        if commutes and (type(x) is not Size or (type(y) is Size and y.number < x.number)):
            x, y = y, x
        if type(y) is not Size and y == neutral:
            return x
        value, bounds = function(_value(x), _value(y)), bounds_of(_bounds(x), _bounds(y))
        return (x if type(x) is Size else y).record.add(value, opcode, x, y, bounds=bounds)

    return method, lambda x, y: method(y, x)


def _on_the_value(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    """For an operator that need not give an integer."""
    return lambda x, y: function(int(x), y), lambda x, y: function(y, int(x))


def _is_less(x: Any, y: Any, or_equal: bool = False) -> bool:
    x, y = simplest(x), simplest(y)
    if type(x) not in (int, Size) or type(y) not in (int, Size):
        exact = (int(each) if type(each) is Size and _is_finite(x, y) else each for each in (x, y))
        return bool((operator.le if or_equal else operator.lt)(*map(_value, exact)))
    holds: bool = _value(x) < _value(y) + or_equal
    low, high, gap = (x, y, 1 - or_equal) if holds else (y, x, int(or_equal))
    if _bounds(low)[1] + gap > _bounds(high)[0]:
        if type(low) is int:
            high.bounds = low + gap, high.bounds[1]
        elif type(high) is int:
            low.bounds = low.bounds[0], high - gap
        else:
            _guard(Opcode.IS_LESS if gap else Opcode.IS_AT_MOST, low, high)
    return holds


def _is_finite(*numbers: Any) -> bool:
    return not any(type(x) is float and math.isinf(x) for x in numbers)


def _guard(relation: Opcode, x: Any, y: Any) -> None:
    last = max((each for each in (x, y) if type(each) is Size), key=lambda size: size.number)
    last.guards[_key(relation, x, y)] = relation, x, y


class Size:
    __array_ufunc__ = None  # NumPy's scalars then leave the operation to it

    def __init__(
        self, record: Record, value: Any, opcode: Opcode | None, arguments: Any, bounds: Bounds
    ) -> None:
        self.record, self.number, self.value = record, len(record.sizes), value
        self.opcode, self.arguments = opcode, arguments
        self.given = self.bounds = bounds  # those given by its formula need no guard
        self.guards: dict[Hashable, Guard] = {}  # that relate it to earlier Sizes
        self.equal: Size | None = None

    __add__, __radd__ = _arithmetic(
        operator.add, Opcode.ADD, lambda x, y: (x[0] + y[0], x[1] + y[1]), 0, commutes=True
    )
    __sub__, __rsub__ = _arithmetic(
        operator.sub, Opcode.SUBTRACT, lambda x, y: (x[0] - y[1], x[1] - y[0]), 0
    )
    __mul__, __rmul__ = _arithmetic(operator.mul, Opcode.MULTIPLY, _of_product, 1, commutes=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, Opcode.DIVIDE, _of_quotient, 1)
    __mod__, __rmod__ = _arithmetic(
        operator.mod, Opcode.MODULO, lambda x, y: (0, y[1] - 1) if y[0] > 0 else UNBOUNDED
    )
    __truediv__, __rtruediv__ = _on_the_value(operator.truediv)
    __pow__, __rpow__ = _on_the_value(operator.pow)
    __lshift__, __rlshift__ = _on_the_value(operator.lshift)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def bit_length(self) -> int:
        """Its guard is the range of the numbers with that many bits."""
        bits: int = self.value.bit_length()
        _is_less(abs(self), (1 << bits) // 2)
        _is_less(abs(self), 1 << bits)
        return bits

    def __lt__(self, other: Any) -> bool:
        return _is_less(self, other)

    def __le__(self, other: Any) -> bool:
        return _is_less(self, other, or_equal=True)

    def __gt__(self, other: Any) -> bool:
        return _is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return _is_less(other, self, or_equal=True)

    def __eq__(self, other: Any) -> bool:
        x, y = simplest(self), simplest(other)
        if type(x) is not Size:
            return bool(x == y)
        if type(y) not in (int, Size):
            return y is not None and bool(int(x) == y)
        (least, greatest), holds = x.bounds, x.value == _value(y)
        if x is y or _bounds(y)[1] < least or greatest < _bounds(y)[0]:
            return bool(holds)
        if type(y) is int and (holds or y in x.bounds):
            x.bounds = (y, y) if holds else (least + (y == least), greatest - (y == greatest))
        elif holds:
            first, last = (x, y) if x.number < y.number else (y, x)
            _guard(Opcode.IS_EQUAL, first, last)
            last.equal = first
        else:
            _guard(Opcode.IS_UNEQUAL, x, y)
        return bool(holds)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if type(size := simplest(self)) is Size:
            size.bounds = self.value, self.value
        return self.value  # type: ignore[no-any-return]

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, form: str) -> str:
        """Text pins nothing, so it must not outlive the run. An error's message does not."""
        return format(self.value, form)

    def __repr__(self) -> str:
        return repr(self.value)


def at_most(size: int, limit: int) -> int:
    """`min`, but without a guard: the class has the sizes on either side of the limit."""
    return _choose(min, Opcode.LESSER, size, limit)


def at_least(size: int, limit: int) -> int:
    return _choose(max, Opcode.GREATER, size, limit)


def _choose(choose: Callable[..., Any], opcode: Opcode, x: Any, y: Any) -> int:
    x, y = simplest(x), simplest(y)
    first, second = _bounds(x), _bounds(y)
    if x is y or first[1] <= second[0] or second[1] <= first[0]:
        return choose(x, y, key=_bounds)  # type: ignore[no-any-return]
    value, bounds = choose(_value(x), _value(y)), tuple(map(choose, first, second))
    record = (x if type(x) is Size else y).record
    return record.add(value, opcode, x, y, bounds=bounds)  # type: ignore[no-any-return]
