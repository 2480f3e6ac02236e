"""Plans as custom calls of XLA's FFI, on the CPU. The handlers are generated, like the kernels.

An XLA program holds no address, only the *key* of a Target, which is a digest of its plan. When XLA
builds an executable, or loads one from a cache, `instantiate` finds this process's Target for the
key and takes a reference. `execute` then needs no Python.

The layouts and numbers are those of `xla/ffi/api/c_api.h`, version 0.3.
"""

import array
import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from steelkit import _cache
from steelkit._backends.cpu.runtime import standalone
from steelkit._backends.cpu.runtime.standalone import MESSAGE_BYTES, Outcome, StandalonePlan
from steelkit._backends.simd import routines, target
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.python import api, field_of, release
from steelkit._backends.simd.routines import (
    Cursor,
    SharedWords,
    c_string,
    call_address,
    give,
    record,
    stack_words,
    words_at,
)
from steelkit._backends.simd.values import Index, Value, Variable, as_index
from steelkit._ir.dtypes import DType

NAME = "steelkit"  # of the custom call, and of the type of its state

_VERSION = 3 << 32  # the minor and the major
_TYPE_ID = int.from_bytes(NAME.encode())  # XLA's own count up from 1
_METADATA_EXTENSION, _INSTANTIATE_STAGE = 1, 0
_INVALID_ARGUMENT, _NOT_FOUND, _RESOURCE_EXHAUSTED = 3, 5, 8

# The places of fields, in words.
_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT = 1, 2, 3
_FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 9, 14, 20
_API_ERROR_CREATE, _API_STATE_SET, _API_STATE_GET = 6, 13, 14
_BUFFER_DATA, _SCALAR_VALUE, _STATE = 3, 1, 5
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_METADATA_VERSION, _METADATA_TRAITS, _METADATA_TYPE_ID = 3, 4, 5

_NOT_LOADED = (
    "steelkit: this executable calls kernels that this process has not loaded, as happens if it "
    "was serialized; trace and compile the function again, which JAX's compilation cache speeds up"
)


class Slots(NamedTuple):
    """Where a plan expects the custom call's operands and results."""

    total: int
    arrays: Sequence[int]
    numbers: Sequence[int]  # if there are any, they come as the words of one more operand
    results: Sequence[tuple[int, int]]  # each with its bytes


class _Header(NamedTuple):
    """The first words of a Target. The lists of its Slots follow."""

    releases: Any
    plan: Any
    slot_count: Any
    array_count: Any
    number_count: Any
    result_count: Any


class Target(np.ndarray):
    """An executable's state. It is an array, so that native code can find its words.

    XLA may free an executable on a thread that must not wait for the GIL. So it only counts that
    among the `releases`, and the next `load` drops the reference.
    """

    key: int
    plan: StandalonePlan
    dropped: int  # of the releases


_targets: dict[int, "weakref.ref[Target]"] = {}  # by key. `instantiate` reads it, by this name.
_lock = threading.RLock()


def load(plan: StandalonePlan, slots: Slots) -> Target:
    """It must be kept until XLA has built the executable that names its key."""
    key = int(_cache.digest(plan.digest, repr(slots))[:15], 16)
    with _lock:
        _register()
        drop_released()
        if key in _targets and (found := _targets[key]()) is not None:
            return found
        header = _Header(0, plan.address, slots.total, *map(len, slots[1:]))
        words = [*header, *slots.arrays, *slots.numbers, *(x for y in slots.results for x in y)]
        new = np.array(words, np.int64).view(Target)
        new.key, new.plan, new.dropped = key, plan, 0
        _targets[key] = weakref.ref(new)
        return new


def drop_released() -> None:
    with _lock:
        for key, reference in [*_targets.items()]:
            if (each := reference()) is None:
                del _targets[key]
                continue
            while each.dropped < each.item(0):
                each.dropped += 1
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(each))


@functools.cache
def _register() -> object:
    """Returns what XLA was given the addresses of."""

    def address_of(routine: routines.Routine) -> int:
        return routines.address_of(routine, target.host())

    stages = {"instantiate": xla_instantiate, "execute": xla_execute}
    handlers = {stage: jax.ffi.pycapsule(address_of(x)) for stage, x in stages.items()}
    state = {
        "type_id": array.array("q", [_TYPE_ID]),
        "type_info": array.array("q", [3 * 8, 0, address_of(xla_release)]),
    }
    capsules: Any = {name: jax.ffi.pycapsule(x.buffer_info()[0]) for name, x in state.items()}
    jax.ffi.register_ffi_type(NAME, capsules, platform="cpu")
    jax.ffi.register_ffi_target(NAME, handlers, platform="cpu")
    return state


def xla_instantiate(address: Value) -> Value:
    """It takes the GIL, but runs no Python code, in which a Ctrl-C would be lost."""
    frame = _Frame(address)
    frame.answer_if_asked_for_metadata()
    key = _word(_word(_word(_word(address, _FRAME_ATTRIBUTES), 0), _SCALAR_VALUE), 0)
    held, state = api("PyGILState_Ensure"), Variable(0)
    module = api("PyModule_GetDict", api("PyImport_AddModule", c_string(__name__)))
    targets, number = (
        api("PyDict_GetItemString", module, c_string("_targets")),
        api("PyLong_FromLongLong", key),
    )
    with when((targets != 0) & (number != 0)):
        reference = api("PyDict_GetItem", targets, number)
        with when(reference != 0):
            found = api("PyObject_CallNoArgs", reference)  # a Target, which XLA now owns, or None
            is_alive = api("Py_IsNone", found).to(DType.int32) == 0
            with when(is_alive):
                state.value = field_of(found, 0)
            with when(~is_alive):
                release(found)
    release(number)
    api("PyGILState_Release", held)
    with when(state.value == 0):
        give(frame.error(_NOT_FOUND, c_string(_NOT_LOADED)))
    return frame.call(_API_STATE_SET, frame.state_arguments(state.value))


def xla_release(state: Value) -> None:
    SharedWords(state).update("add", 0, 1)


def xla_execute(address: Value) -> Value:
    frame = _Frame(address)
    frame.answer_if_asked_for_metadata()
    question = frame.state_arguments(0)
    with when((error := frame.call(_API_STATE_GET, question)) != 0):
        give(error)
    words = Cursor(_word(question, _STATE))
    header = words.take_record(_Header)
    slots = stack_words(header.slot_count)

    def fill(word: Value) -> None:
        words_at(slots)[words.take(1)[0]].store(word)

    for at in loop(0, header.array_count):
        fill(frame.data(_FRAME_ARGUMENTS, at))
    for at in loop(0, header.number_count):
        fill(_word(frame.data(_FRAME_ARGUMENTS, header.array_count), at))
    for at in loop(0, header.result_count):
        fill(data := frame.data(_FRAME_RESULTS, at))
        standalone.advise_huge_pages(data, words.take(1)[0])

    message = stack_words(MESSAGE_BYTES // 8)
    outcome = standalone.run(header.plan, slots, message)
    with when(outcome == Outcome.BAD_VALUE):
        give(frame.error(_INVALID_ARGUMENT, message))
    with when(outcome == Outcome.OUT_OF_MEMORY):
        give(frame.error(_RESOURCE_EXHAUSTED, c_string("steelkit: no memory for temporaries")))
    return as_index(0)


class _Frame:
    """An XLA_FFI_CallFrame. A handler returns null, or an error."""

    def __init__(self, address: Value) -> None:
        self._address = address

    def answer_if_asked_for_metadata(self) -> None:
        extension = _word(self._address, _FRAME_EXTENSION)
        with when(extension != 0):
            kind = _word(extension, _EXTENSION_TYPE).to(DType.int32)
            with when(kind == _METADATA_EXTENSION):
                metadata = words_at(_word(extension, _EXTENSION_METADATA))
                metadata[_METADATA_VERSION].store(as_index(_VERSION))
                metadata[_METADATA_TRAITS].store(as_index(0))
                metadata[_METADATA_TYPE_ID].store(as_index(_TYPE_ID))
                give(0)

    def data(self, buffers: int, number: Index) -> Value:
        return _word(_word(_word(self._address, buffers), number), _BUFFER_DATA)

    def call(self, function: int, arguments: Value) -> Value:
        return call_address(_word(_word(self._address, _FRAME_API), function), arguments)

    def state_arguments(self, state: Index) -> Value:
        context = _word(self._address, _FRAME_CONTEXT)
        return _struct(context, _INSTANTIATE_STAGE, record(_TYPE_ID), state)

    def error(self, code: int, message: Value) -> Value:
        return self.call(_API_ERROR_CREATE, _struct(message, code))


def _struct(*fields: Index) -> Value:
    """Each of XLA's starts with its size, and a list of extensions."""
    return record(8 * (2 + len(fields)), 0, *fields)


def _word(address: Value, at: Index) -> Value:
    return words_at(address)[at].load()  # type: ignore[no-any-return]
