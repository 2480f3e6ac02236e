"""Runs Formulas natively. Python would take as long over one as a whole small call may."""

import array
import types
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._backends.simd.control import loop, loop_while, switch, when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.python import api, built_in, items, new_reference, pair, release
from steelkit._backends.simd.routines import Cursor, give, stack_words, words_at
from steelkit._backends.simd.values import Value, Variable, call, constant, larger, smaller, where
from steelkit._ir.dtypes import DType
from steelkit._sizes.formulas import Formula
from steelkit._sizes.opcodes import Opcode

_RECENT_BITS = 5  # so a family keeps the results for 32 shapes
_SCRAMBLER = -0x61C8864680B583EB  # 2^64 over the golden ratio
_EQUAL = 2  # Py_EQ

_CHECKED = {Opcode.ADD: "sadd", Opcode.SUBTRACT: "ssub", Opcode.MULTIPLY: "smul"}
_GUARDS: dict[Opcode, Callable[..., Any]] = {
    Opcode.IS_LESS: Value.__lt__,
    Opcode.IS_AT_MOST: Value.__le__,
    Opcode.IS_EQUAL: Value.__eq__,
    Opcode.IS_UNEQUAL: Value.__ne__,
}


def function_of(formulas: Sequence[Formula]) -> Callable[[bytes], Any]:
    """From sizes, as int64 words, to the result of the Formula that accepts them, or to None."""
    state = bytearray(array.array("q", [0, max(formula.room for formula in formulas)]))
    recent = [(None, None)] * (1 << _RECENT_BITS)
    return types.MethodType(built_in(evaluate), (tuple(formulas), state, recent, None))


def evaluate(unused: Value, arguments: Value, unused_count: Value) -> Value:
    """`recent` has pairs of sizes and their result, each in the place that its hash gives.

    The Formula that last accepted is tried first. Its number is the first word of the state.
    """
    family, sizes = Cursor(arguments).take(2)
    formulas, state_object, recent, none = items(family, 4)
    state = words_at(api("PyByteArray_AsString", state_object))
    machine = _Machine(sizes, room=state[1].load())
    place = machine.hash.value >> 64 - _RECENT_BITS & (1 << _RECENT_BITS) - 1
    known, result = items(api("PyList_GetItem", recent, place), 2)
    with when(known != none), when(api("PyObject_RichCompareBool", known, sizes, _EQUAL) & 1 != 0):
        give(new_reference(result))

    count, first = api("PyTuple_Size", formulas), state[0].load()
    for turn in loop(first, first + count):
        number = where(turn < count, turn, turn - count)
        [code] = items(api("PyTuple_GetItem", formulas, number), 1)
        result = machine.run(api("PyBytes_AsString", code))
        with when(result != 0):
            state[0].store(number)
            api("PyList_SetItem", recent, place, pair(new_reference(sizes), new_reference(result)))
            give(result)
    return new_reference(none)


class _Machine:
    def __init__(self, sizes: Value, room: Value) -> None:
        self._registers, self._stack = stack_words(room), words_at(stack_words(room))
        self._inputs, given = api("PyBytes_Size", sizes) >> 3, api("PyBytes_AsString", sizes)
        self.hash, self._filled, self._depth, self._result = (Variable(0) for _ in range(4))
        for at in loop(0, self._inputs):
            words_at(self._registers)[at].store(size := words_at(given)[at].load())
            self.hash.value = (self.hash.value + size) * _SCRAMBLER
        self._goes_on = Variable(constant(True, DType.bool))

    def run(self, code: Value) -> Value:
        """The Formula's result, or null if it refuses. An exception ends the routine."""
        self._origin = code + 8 * (1 + words_at(code)[0].load())
        self._cursor = Cursor(self._origin)
        self._filled.value, self._goes_on.value = self._inputs, constant(True, DType.bool)
        for _ in loop_while(lambda: self._goes_on.value):
            opcode, *operands = self._cursor.take(3)
            x, y = map(self._value_of, operands)
            for case in switch(opcode, Opcode):
                if case in _GUARDS:
                    self._goes_on.value = _GUARDS[case](x, y)
                elif case < Opcode.IS_LESS:
                    self._append(self._arithmetic(case, x, y))
                else:
                    self._work_on_objects(case, x)
        return self._result.value

    def _value_of(self, operand: Value) -> Value:
        base = where(operand < 0, self._origin, self._registers)
        return words_at(base)[operand].load()  # type: ignore[no-any-return]

    def _append(self, word: Value) -> None:
        words_at(self._registers)[self._filled.value].store(word)
        self._filled.value += 1

    def _arithmetic(self, opcode: Opcode, x: Value, y: Value) -> Value:
        if opcode in (Opcode.LESSER, Opcode.GREATER):
            return (smaller if opcode is Opcode.LESSER else larger)(x, y)
        if opcode in _CHECKED:
            pair = call(f"llvm.{_CHECKED[opcode]}.with.overflow.i64", "{i64, i1}", x, y)
            result, overflows = (
                current().instruction(f"extractvalue {{i64, i1}} {pair}, {at}") for at in (0, 1)
            )
            self._goes_on.value = ~Value(DType.bool, 1, overflows)
            return Value(DType.int64, 1, result)
        self._goes_on.value = (y != 0) & ((y != -1) | (x != -(1 << 63)))
        y = where(self._goes_on.value, y, 1)
        is_rounded_up = (x % y != 0) & ((x ^ y) < 0)
        quotient = x // y - is_rounded_up.to(DType.int64)
        return quotient if opcode is Opcode.DIVIDE else x - quotient * y

    def _work_on_objects(self, opcode: Opcode, x: Value) -> None:
        """The stack is empty between a search and the result, so no refusal has to clear it."""
        if opcode is Opcode.INTEGER:
            self._push(api("PyLong_FromLongLong", x))
        elif opcode is Opcode.OBJECT:
            self._push(new_reference(x))
        elif opcode is Opcode.BYTES:
            self._push(made := api("PyBytes_FromStringAndSize", 0, 8 * x))
            words = words_at(api("PyBytes_AsString", made))
            for at in loop(0, x):
                words[at].store(self._value_of(*self._cursor.take(1)))
        elif opcode is Opcode.TUPLE:
            made = self._checked(api("PyTuple_New", x))
            for at in loop(0, x):
                api("PyTuple_SetItem", made, x - 1 - at, self._pop())
            self._push(made)
        elif opcode is Opcode.CALL:
            made = api("PyObject_CallObject", x, arguments := self._pop())
            release(arguments)
            self._push(made)
        elif opcode is Opcode.UNPACK:
            found = self._pop()
            for at in loop(0, x):
                self._append(api("PyLong_AsLongLong", api("PyTuple_GetItem", found, at)))
            release(found)
        else:
            self._result.value, self._goes_on.value = self._pop(), constant(False, DType.bool)

    def _checked(self, made: Value) -> Value:
        with when(made == 0):
            for at in loop(0, self._depth.value):
                release(self._stack[at].load())
            give(0)
        return made

    def _push(self, made: Value) -> None:
        self._stack[self._depth.value].store(self._checked(made))
        self._depth.value += 1

    def _pop(self) -> Value:
        self._depth.value -= 1
        return self._stack[self._depth.value].load()  # type: ignore[no-any-return]
