"""Routines: native functions of 64-bit words, of which the pool and the entry are made."""

import functools
import inspect
from collections.abc import Callable

from steelkit._cpu.simd import compiler
from steelkit._cpu.simd.function import Function, current
from steelkit._cpu.simd.memory import Pointer, Tensor
from steelkit._cpu.simd.target import Target
from steelkit._cpu.simd.values import Index, Value, as_index
from steelkit._dtypes import DType

Routine = Callable[..., Value | None]


def emit(routine: Routine, target: Target) -> compiler.Source:
    function, name = Function(target), routine.__name__
    words = [Value(DType.int64, 1, f"%{word}") for word in inspect.signature(routine).parameters]
    with function.emitting():
        result = routine(*words)
    return compiler.Source(name, function.module(name, ", ".join(map(str, words)), result), 0)


@functools.cache
def address_of(routine: Routine, target: Target) -> int:
    return compiler.load(routine.__name__, target, lambda: emit(routine, target)).address


def words_at(address: Value) -> Tensor:
    return Tensor(Pointer.from_address(address), DType.int64, [1])


def call_address(address: Value, *words: Index) -> Value:
    """Call a C function of words and pointers. What it gives is junk if it returns nothing."""
    arguments = ", ".join(str(as_index(word)) for word in words)
    callee = Pointer.from_address(address).name
    return Value(DType.int64, 1, current().instruction(f"call i64 {callee}({arguments})"))
