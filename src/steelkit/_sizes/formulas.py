"""From a Record to a Formula: straight-line code that checks the guards, and makes the result."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from steelkit._sizes.opcodes import Opcode
from steelkit._sizes.size import Guard, Record, Size, simplest
from steelkit._sizes.steps import Deferred, Packed, plain, varies

INT64 = range(-(1 << 63), 1 << 63)


class Formula(NamedTuple):
    """`code` is int64 words: a count, so many numbers, and then the instructions.

    An instruction is an Opcode and two operands. An operand from 0 up names a register, and the
    first registers hold the sizes. A negative one names a number, counting back from the last.
    """

    code: bytes
    objects: tuple[Any, ...]  # whose addresses are among the numbers
    room: int  # enough for the registers, and also for the stack


def generalise(make: Callable[[Sequence[int]], Any], sizes: Sequence[int]) -> Formula:
    """The Formula that gives what `make` would for sizes of the same class, and refuses others.

    It also refuses sizes for which the arithmetic would leave int64.
    """
    record = Record()
    inputs = [record.add(size, None, at) for at, size in enumerate(sizes)]
    try:
        result = make(inputs)
        return _Assembler(len(inputs)).assemble([*record.sizes.values()], result)
    finally:
        record.close()


class _Assembler:
    def __init__(self, input_count: int) -> None:
        self._words: list[int] = []
        self._numbers: dict[int, int] = {}  # the operand for each
        self._objects: list[Any] = []
        self._registers = {number: number for number in range(input_count)}  # by a Size's number
        self._register_count = input_count

    def assemble(self, sizes: list[Size], result: Any) -> Formula:
        """The guards come first, so that a shape of another class is soon refused."""
        guards = {x.number: [*_guards_of_bounds(x), *x.guards.values()] for x in sizes}
        compared = [x for each in guards.values() for _, *pair in each for x in pair]
        for_guards = _with_arguments(sizes, compared)
        for_result = _with_arguments(sizes, _sizes_in(result)) - for_guards
        for number in (*sorted(for_guards), *sorted(for_result)):
            self._compute(sizes[number])
            for guard in guards[number]:
                self._emit(*guard)
        self._push(result)
        self._emit(Opcode.RETURN)
        words = [len(self._numbers), *reversed(self._numbers), *self._words]
        if all(number in INT64 for number in self._numbers):
            code = struct.pack(f"{len(words)}q", *words)
            return Formula(code, tuple(self._objects), self._register_count + len(words) // 3)
        return Formula(struct.pack("5q", 1, 0, Opcode.IS_UNEQUAL, -1, -1), (), self._register_count)

    def _operand(self, x: Any) -> int:
        if type(x) is Size:
            return self._registers[x.number]
        return self._numbers.setdefault(int(x), -1 - len(self._numbers))

    def _emit(self, opcode: Opcode, x: Any = 0, y: Any = 0) -> None:
        self._words += opcode, self._operand(x), self._operand(y)

    def _address(self, kept: Any) -> int:
        self._objects.append(kept)
        return id(kept)

    def _compute(self, size: Size) -> None:
        if size.opcode is None:
            return
        if size.opcode is Opcode.UNPACK:
            whole, at = size.arguments
            self._registers[size.number] = self._registers[whole.number] + at
            return
        self._registers[size.number] = self._register_count
        if size.opcode is Opcode.CALL:
            self._call(size.arguments[0], size.arguments[1:])
            self._emit(Opcode.UNPACK, len(size.value))
            self._register_count += len(size.value)
        else:
            self._emit(size.opcode, *size.arguments)
            self._register_count += 1

    def _call(self, function: Any, arguments: Sequence[Any]) -> None:
        self._push_tuple(arguments)
        self._emit(Opcode.CALL, self._address(function))

    def _push_tuple(self, items: Sequence[Any]) -> None:
        for item in items:
            self._push(item)
        self._emit(Opcode.TUPLE, len(items))

    def _push(self, tree: Any) -> None:
        if type(tree) is Deferred:
            self._call(tree.function, tree.arguments)
        elif type(tree) is Packed:
            self._emit(Opcode.BYTES, len(tree.words))
            self._words += (self._operand(simplest(word)) for word in tree.words)
        elif not varies(tree):
            self._emit(Opcode.OBJECT, self._address(plain(tree)))
        elif type(tree) is tuple:
            self._push_tuple(tree)
        else:
            self._emit(Opcode.INTEGER, simplest(tree))


def _sizes_in(tree: Any) -> Iterator[Any]:
    if type(tree) is Deferred:
        tree = tree.arguments
    elif type(tree) is Packed:
        tree = tuple(tree.words)
    if type(tree) is not tuple:
        yield simplest(tree)
        return
    for part in tree:
        yield from _sizes_in(part)


def _with_arguments(sizes: list[Size], wanted: Iterable[Any]) -> set[int]:
    """The numbers of some Sizes, and of all that they are computed from."""
    numbers = {x.number for x in wanted if type(x) is Size}
    for size in reversed(sizes):
        if size.number in numbers:
            numbers.update(_numbers_of(size.arguments))
    return numbers


def _numbers_of(arguments: Iterable[Any]) -> Iterator[int]:
    """A search's arguments are pushed as the first Sizes that are known to equal them."""
    return (x.number for each in arguments for x in (each, simplest(each)) if type(x) is Size)


def _guards_of_bounds(size: Size) -> Iterator[Guard]:
    """Any register is within a bound that is beyond int64."""
    least, greatest = size.bounds
    if least == greatest and size.bounds != size.given:
        yield Opcode.IS_EQUAL, size, least
        return
    if least > max(size.given[0], INT64.start):
        yield Opcode.IS_AT_MOST, least, size
    if greatest < min(size.given[1], INT64.stop):
        yield Opcode.IS_AT_MOST, size, greatest
