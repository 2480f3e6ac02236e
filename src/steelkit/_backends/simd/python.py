"""Routines that Python calls as built-in functions, and that work on its objects.

Such a call costs an eighth of one through ctypes. An object is its address, and null means that an
exception has been raised.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._backends.simd import routines, target
from steelkit._backends.simd.control import when
from steelkit._backends.simd.routines import Routine, give, words_at
from steelkit._backends.simd.values import Index, Value, as_index, call
from steelkit._ir.dtypes import DType

_METH_FASTCALL = 0x80
_HEADER_WORDS = object.__basicsize__ // 8  # of every object. The last is its type.


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )


_definitions: list[_PyMethodDef] = []  # which must outlive their functions
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def built_in(routine: Routine) -> Callable[..., Any]:
    """The routine takes an unused word, the address of the arguments, and their count."""
    address = routines.address_of(routine, target.host())
    definition = _PyMethodDef(routine.__name__.encode(), address, _METH_FASTCALL, None)
    _definitions.append(definition)
    return _new_function(ctypes.addressof(definition), None, None)  # type: ignore[no-any-return]


def api(function: str, *words: Index) -> Value:
    """Call a function of CPython's. Only the low half of a C int that it returns has a meaning."""
    return Value(DType.int64, 1, call(function, "i64", *map(as_index, words)))


def items(sequence: Value, count: int) -> Sequence[Value]:
    """The first of a tuple's, borrowed."""
    return [api("PyTuple_GetItem", sequence, at) for at in range(count)]


def type_of(instance: Value) -> Value:
    return words_at(instance)[_HEADER_WORDS - 1].load()  # type: ignore[no-any-return]


def field_of(instance: Value, number: int) -> Value:
    """A word of its C structure, counted from the end of the header."""
    return words_at(instance)[_HEADER_WORDS + number].load()  # type: ignore[no-any-return]


def new_reference(instance: Value) -> Value:
    api("Py_IncRef", instance)
    return instance


def release(*instances: Value) -> None:
    """They may be null."""
    for instance in instances:
        api("Py_DecRef", instance)


def checked(result: Value, *owned: Value) -> Value:
    """If the result is null, the routine releases what it owns, and passes the exception on."""
    with when(result == 0):
        release(*owned)
        give(0)
    return result


def pair(first: Value, second: Value) -> Value:
    """Their tuple, which takes over the references."""
    made = checked(api("PyTuple_New", 2), first, second)
    for at, item in enumerate((first, second)):
        api("PyTuple_SetItem", made, at, item)
    return made


def call_for_word(function: Value, argument: Value) -> Value:
    """The int that a Python function returns."""
    number = checked(api("PyObject_CallOneArg", function, argument))
    word = api("PyLong_AsUnsignedLongLongMask", number)
    release(number)
    return word
