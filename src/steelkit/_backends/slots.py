"""How a back end's entry reads a call's slots, each as one 64-bit word."""

import enum

from steelkit._backends.plan import Arena
from steelkit._backends.simd.control import switch
from steelkit._backends.simd.python import api, call_for_word, field_of
from steelkit._backends.simd.values import Value, Variable, call
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Library
from steelkit._ir.view import Scalar, View


class Reading(enum.IntEnum):
    """What a slot holds. CONSTANT and ARENA come with a number, or an offset, instead of a slot."""

    CONSTANT, ARENA, NUMPY_ARRAY, OTHER_ARRAY, INTEGER, FLOAT = range(6)


def reading_of(operand: View | Scalar, arena: Arena, library: Library) -> tuple[Reading, int]:
    if operand.slot in arena.offsets:
        return Reading.ARENA, arena.offsets[operand.slot]
    if not isinstance(operand, View):
        return Reading.FLOAT if operand.dtype.is_float else Reading.INTEGER, operand.slot
    return Reading.NUMPY_ARRAY if library.has_numpy_abi else Reading.OTHER_ARRAY, operand.slot


def read(reading: Value, slot: Value, slots: Value, arena: Value, address_of: Value) -> Value:
    """`slots` is the call's list, and `address_of` its library's function for an array's."""
    word = Variable(slot)
    for case in switch(reading, [*Reading][1:]):
        if case is Reading.ARENA:
            word.value = arena + slot
            continue
        item = api("PyList_GetItem", slots, slot)
        if case is Reading.NUMPY_ARRAY:
            word.value = field_of(item, 0)
        elif case is Reading.OTHER_ARRAY:
            word.value = call_for_word(address_of, item)
        elif case is Reading.INTEGER:
            word.value = api("PyLong_AsUnsignedLongLongMask", item)
        else:
            number = Value(DType.float64, 1, call("PyFloat_AsDouble", "double", item))
            word.value = number.bits_as(DType.int64)
    return word.value
