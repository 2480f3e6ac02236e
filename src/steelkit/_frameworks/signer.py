"""Takes a call's signature natively. In Python, each tensor's would cost a quarter of a small call.

An argument's part of the family is an object for its kind, and an int. The int's low byte counts
the argument's sizes, which are its shape and then its strides.
"""

import ctypes
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from numpy import ndarray

from steelkit import _invariance
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.python import (
    api,
    built_in,
    checked,
    field_of,
    items,
    new_reference,
    pair,
    release,
    type_of,
)
from steelkit._backends.simd.routines import Cursor, call_address, stack_words, words_at
from steelkit._backends.simd.values import Value, Variable, as_index, constant, smaller
from steelkit._ir.dtypes import DType
from steelkit._ir.library import MAX_AXES, Exchange
from steelkit._runtime.dlpack import DLTensor

_HEAD = 3  # items of a family before the arguments': the Op, its options, and a purpose
_NUMPY_RANK, _NUMPY_SHAPE, _NUMPY_STRIDES, _NUMPY_DTYPE = 1, 2, 3, 5  # in a PyArrayObject
_COMPLEX, _UINT8 = 5, 8 << 8 | 1  # DLPack's code, and its bits and code. That of int8 is 0.
_STACK_WORDS = 2048  # for the sizes, unless the arguments are too many
_LOW_ADDRESS = 1 << 44  # in bytes, and beyond any offset. Most addresses are higher.


def function_for(readers: Mapping[type, Any]) -> Callable[..., tuple[Any, bytes]]:
    """It takes the three items of the head, a tuple of more sizes, and the list of arguments.

    By an argument's type, `readers` has an Exchange, a function like `Library.signature`, or None
    if the type itself says all. Batch invariance is added to the purpose.
    """
    known = readers, ndarray, Exchange, None, True, _invariance.thread, sys.intern("is_on")
    return types.MethodType(built_in(sign), known)


def sign(unused: Value, given: Value, unused_count: Value) -> Value:
    known, *head, numbers, arguments = Cursor(given).take(_HEAD + 3)
    readers, numpy_type, exchange_type, none, true, setting, is_on = items(known, 7)
    count = api("PyList_Size", arguments)
    signature = _Signature(api("PyTuple_Size", numbers), count, none, true)
    *others, purpose = (Variable(new_reference(item)) for item in head)
    with when(signature.ask("PyObject_GetAttr", setting, is_on) == true):
        purpose.value = pair(purpose.value, new_reference(setting))
    for place, item in enumerate([*others, purpose]):
        api("PyTuple_SetItem", signature.family, place, item.value)
    signature.add_tuple(numbers)

    for at in loop(0, count):
        argument = api("PyList_GetItem", arguments, at)
        signature.begin(_HEAD + 2 * at)
        with when(type_of(argument) == numpy_type):
            signature.read_ndarray(argument)
        with when(signature.is_open.value):
            reader = signature.checked(api("PyObject_GetItem", readers, type_of(argument)))
            release(reader)  # `readers` keeps it
            with when(reader == none):
                signature.end(new_reference(type_of(argument)))
            function = Variable(reader)
            with when(type_of(reader) == exchange_type):
                function.value = signature.read_exchanged(argument, reader)
            with when(signature.is_open.value):
                signature.read_with(function.value, argument)
    return signature.finish()


class _Signature:
    """One in the making. An argument is *open* until some reader has described it."""

    def __init__(self, number_count: Value, count: Value, none: Value, true: Value) -> None:
        self._none, self._true = none, true
        self.family = checked(api("PyTuple_New", _HEAD + 2 * count))
        room, self._spill = number_count + 2 * MAX_AXES * count, Variable(0)
        words = Variable(stack_words(smaller(room, _STACK_WORDS)))
        with when(room > _STACK_WORDS):
            self._spill.value = self.checked(api("PyBytes_FromStringAndSize", 0, 8 * room))
            words.value = api("PyBytes_AsString", self._spill.value)
        self._words = words.value
        self._filled, self.is_open = Variable(0), Variable(constant(True, DType.bool))
        self._tensor = stack_words(ctypes.sizeof(DLTensor) // 8)
        self._asked, self._questions = (
            Variable(0),
            Variable(0),
        )  # an Exchange's function, and its result

    def checked(self, result: Value) -> Value:
        return checked(result, self.family, self._spill.value)

    def begin(self, place: Value) -> None:
        self._place, self._first = place, self._filled.value
        self.is_open.value = constant(True, DType.bool)

    def end(self, kind: Value, details: Value | int = 0) -> None:
        """It takes over the reference to `kind`."""
        word = as_index(details) << 8 | self._filled.value - self._first
        api("PyTuple_SetItem", self.family, self._place, kind)
        number = self.checked(api("PyLong_FromLongLong", word))
        api("PyTuple_SetItem", self.family, self._place + 1, number)
        self.is_open.value = constant(False, DType.bool)

    def finish(self) -> Value:
        sizes = self.checked(api("PyBytes_FromStringAndSize", self._words, 8 * self._filled.value))
        release(self._spill.value)
        return pair(self.family, sizes)

    def _add(self, count: Value, size_at: Callable[[Value], Value]) -> None:
        for at in loop(0, count):
            words_at(self._words)[self._filled.value + at].store(size_at(at))
        self._filled.value += count

    def add_tuple(self, sizes: Value, most: int = 1 << 62) -> None:
        count = smaller(api("PyTuple_Size", sizes), most)
        self._add(count, lambda at: api("PyLong_AsLongLong", api("PyTuple_GetItem", sizes, at)))

    def _add_layout(self, rank: Value, *addresses: Value) -> None:
        for address in addresses:
            self._add(rank, functools.partial(_word_at, address))

    def read_ndarray(self, array: Value) -> None:
        layout = field_of(array, _NUMPY_SHAPE), field_of(array, _NUMPY_STRIDES)
        self._add_layout(_low_half(field_of(array, _NUMPY_RANK)), *layout)
        self.end(new_reference(field_of(array, _NUMPY_DTYPE)))

    def read_with(self, function: Value, argument: Value) -> None:
        """The rank is part of the family, so an array that has too many axes finds no class."""
        triple = self.checked(api("PyObject_CallOneArg", function, argument))
        kind, shape, strides = items(triple, 3)
        self.add_tuple(shape, MAX_AXES)
        self.add_tuple(strides, MAX_AXES)
        new_reference(kind)
        rank = api("PyTuple_Size", shape)
        release(triple)
        self.end(kind, rank)

    def read_exchanged(self, array: Value, exchange: Value) -> Value:
        """Returns the function that must read the array, if it is still open."""
        fallback, export, questions_now, is_odd = items(exchange, 4)
        with when(self._asked.value != questions_now):
            self._asked.value, self._questions.value = questions_now, self._ask(questions_now)
        with when(self._questions.value != self._none):
            status = call_address(api("PyLong_AsVoidPtr", export), array, self._tensor)
            with when(_low_half(status) != 0):
                api("PyErr_Clear")
            with when(_low_half(status) == 0):
                self._read_exported(array, is_odd)
        return fallback

    def _read_exported(self, array: Value, is_odd: Value) -> None:
        """A word of a DLTensor has the device's type and number, and one the rank and the dtype."""
        data, device, form, shape, strides, offset = Cursor(self._tensor).take(6)
        rank, dtype, questions = _low_half(form), form >> 32 & 0xFFFF, self._questions.value
        is_doubtful = (dtype & 0xFF == _COMPLEX) | (dtype | 1 == _UINT8) | (data < _LOW_ADDRESS)
        is_usual = Variable(rank <= MAX_AXES)
        with when(is_doubtful):
            is_usual.value &= self._ask(is_odd, array) != self._true
        with when(is_usual.value):
            answers = Variable(0)
            for at in loop(0, api("PyTuple_Size", questions)):
                answer = self._ask(api("PyTuple_GetItem", questions, at), array)
                answers.value = answers.value << 1 | (answer == self._true).to(DType.int64)
            self._add_layout(rank, shape, strides)
            place = (device >> 24 | device) & 0xFFFFFF
            details = answers.value << 44 | dtype << 28 | place << 4 | (data + offset) & 15
            self.end(new_reference(is_odd), details)  # which stands for the library

    def _ask(self, function: Value, *argument: Value) -> Value:
        name = "PyObject_CallOneArg" if argument else "PyObject_CallNoArgs"
        return self.ask(name, function, *argument)

    def ask(self, name: str, *arguments: Value) -> Value:
        """For an answer that something else keeps alive."""
        release(answer := self.checked(api(name, *arguments)))
        return answer


def _word_at(address: Value, at: Value) -> Value:
    return words_at(address)[at].load()  # type: ignore[no-any-return]


def _low_half(word: Value) -> Value:
    return word.to(DType.int32).to(DType.int64)
