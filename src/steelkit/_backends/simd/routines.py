"""Routines: native functions of 64-bit words, of which the pool and the entries are made."""

import inspect
from collections.abc import Callable
from typing import Any

from steelkit._backends.simd import compiler
from steelkit._backends.simd.function import Function, current
from steelkit._backends.simd.memory import Pointer, Tensor
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Index, Value, Variable, as_index
from steelkit._ir.dtypes import DType

Routine = Callable[..., Value | None]

_compiled: dict[tuple[Routine, Target], compiler.Compiled] = {}


def emit(routine: Routine, target: Target) -> compiler.Source:
    function, name = Function(target), routine.__name__
    words = [Value(DType.int64, 1, f"%{word}") for word in inspect.signature(routine).parameters]
    with function.emitting():
        result = routine(*words)
    return compiler.Source(name, function.module(name, ", ".join(map(str, words)), result), 0)


def address_of(routine: Routine, target: Target) -> int:
    key = routine, target
    with compiler.lock:
        if key not in _compiled:
            _compiled[key] = compiler.load(routine.__name__, target, lambda: emit(routine, target))
        return _compiled[key].address


def words_at(address: Value) -> Tensor:
    return Tensor(Pointer.from_address(address), DType.int64, [1])


def stack_words(count: Index) -> Value:
    """The address of so many. They last until the routine returns, so this belongs in no loop."""
    return Pointer(current().instruction(f"alloca i64, {as_index(count)}")).address()


def record(*words: Index) -> Value:
    """The address of these words, on the stack."""
    address = Pointer(current().stack_slot(f"[{len(words)} x i64]")).address()
    for at, word in enumerate(words):
        words_at(address)[at].store(as_index(word))
    return address


def c_string(text: str) -> Value:
    name, encoded = current().label("@text"), text.encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in encoded)
    current().declarations.add(f'{name} = private constant [{len(encoded)} x i8] c"{escaped}"')
    return Pointer(name).address()


def give(result: Index) -> None:
    """Return from the routine here."""
    current().statement(f"ret {as_index(result)}\n{current().label('never')}:")


class Cursor:
    """Reads words one after another."""

    def __init__(self, address: Value) -> None:
        self._address = Variable(address)

    def skip(self, count: int) -> Value:
        """Returns the address of the words."""
        address = self._address.value
        self._address.value = address + 8 * count
        return address

    def take(self, count: int) -> list[Value]:
        words = words_at(self.skip(count))
        return [words[at].load() for at in range(count)]

    def take_record(self, kind: Any) -> Any:
        """A NamedTuple with a word for each field."""
        return kind(*self.take(len(kind._fields)))


def call_address(address: Value, *words: Index) -> Value:
    """Call a C function of words and pointers. The result of a void one is junk."""
    arguments = ", ".join(str(as_index(word)) for word in words)
    callee = Pointer.from_address(address).name
    return Value(DType.int64, 1, current().instruction(f"call i64 {callee}({arguments})"))


class SharedWords:
    """Words that threads share. Access is sequentially consistent, so no wake-up can be lost."""

    def __init__(self, address: Value) -> None:
        self._words = words_at(address)

    def __getitem__(self, word: Index) -> Value:
        pointer = self._words[word].pointer
        return Value.emit(DType.int64, 1, f"load atomic i64, {pointer} seq_cst, align 8")

    def __setitem__(self, word: Index, value: Index) -> None:
        self.update("xchg", word, value)

    def prepare(self, word: Index, value: Index) -> None:
        """A relaxed store, which does not stall. Others may rely on it after a later update."""
        pointer = self._words[word].pointer
        current().statement(f"store atomic {as_index(value)}, {pointer} monotonic, align 8")

    def update(self, operation: str, word: Index, value: Index) -> Value:
        """Change a word, and return what it was."""
        operands = f"{self._words[word].pointer}, {as_index(value)}"
        return Value.emit(DType.int64, 1, f"atomicrmw {operation} {operands} seq_cst")
