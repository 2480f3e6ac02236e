"""The step from Python into the driver: a built-in function that queues a Plan's launches.

It follows a *script* of int64 words, and keeps nothing between calls. A script is a Header, and
for each launch a Config and its parameters. A parameter is a Parameter, and perhaps a tensor map.
"""

from typing import Any, NamedTuple

from steelkit._backends import slots
from steelkit._backends.cuda.hardware import MAX_TMA_RANK
from steelkit._backends.simd.control import loop, when
from steelkit._backends.simd.python import api
from steelkit._backends.simd.routines import Cursor, call_address, give, stack_words, words_at
from steelkit._backends.simd.values import Index, Value, Variable, as_index
from steelkit._ir.dtypes import DType

_MAP_BYTES = 128  # and its alignment
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID
_ATTRIBUTE_WORDS = 9

# A result other than 0 is one of these, plus the driver's status times STEPS.
WRONG_CONTEXT, ENCODING, LAUNCHING, STEPS = 1, 2, 3, 4


class Header(NamedTuple):
    get_device: Any  # the addresses of cuCtxGetDevice,
    encode: Any  # cuTensorMapEncodeTiled
    launch: Any  # and cuLaunchKernelEx
    ordinal: Any
    most_parameters: Any  # of any launch
    most_maps: Any
    launches: Any


class Config(NamedTuple):
    function: Any
    programs: Any
    threads: Any
    shared_bytes: Any
    starts_early: Any
    parameters: Any


class Parameter(NamedTuple):
    """A word that is read from a slot, plus an offset. A narrower one is the word's low bits."""

    reading: Any
    slot: Any
    offset: Any = 0
    is_described: Any = 0  # if so, the word is the base of a tensor map


class MapSettings(NamedTuple):
    """After them come the MAP_ARRAYS, which all start at the innermost axis."""

    dtype: Any
    rank: Any
    swizzle: Any
    promotion: Any
    kept_bits: Any  # of the map's second word


# In words: sizes, strides in bytes, and as 32-bit ints the box and the steps between its elements.
MAP_ARRAYS = MAX_TMA_RANK, MAX_TMA_RANK - 1, 3, 3


def follow_cuda_script(unused: Value, arguments: Value, unused_count: Value) -> Value:
    """It takes the script, the slots, `Library.address`, the arena's address and the stream."""
    text, given, address_of, *addresses = Cursor(arguments).take(5)
    arena, stream = (api("PyLong_AsUnsignedLongLongMask", x) for x in addresses)
    script = Cursor(api("PyBytes_AsString", text))
    header = script.take_record(Header)
    values, pointers = (words_at(stack_words(header.most_parameters)) for _ in range(2))
    maps = (stack_words((header.most_maps + 1) * (_MAP_BYTES // 8)) + _MAP_BYTES - 1) & -_MAP_BYTES
    config, attribute = stack_words(7), stack_words(_ATTRIBUTE_WORDS)
    _fill(attribute, _PROGRAMMATIC_STREAM_SERIALIZATION, 1, *[0] * (_ATTRIBUTE_WORDS - 2))

    _fill(config, -1)  # in which the driver writes 32 bits, unless this thread has no context
    call_address(header.get_device, config)
    with when(words_at(config)[0].load().to(DType.int32).to(DType.int64) != header.ordinal):
        give(api("PyLong_FromLong", WRONG_CONTEXT))

    for _ in loop(0, header.launches):
        each, next_map = script.take_record(Config), Variable(maps)
        for at in loop(0, each.parameters):
            reading, slot, offset, is_described = script.take_record(Parameter)
            word = slots.read(reading, slot, given, arena, address_of) + offset
            values[at].store(word)
            pointers[at].store(values[at].pointer.address())
            with when(is_described != 0):
                _encode(header.encode, next_map.value, word, script)
                pointers[at].store(next_map.value)
                next_map.value += _MAP_BYTES
        # A CUlaunchConfig: the grid, the block and the shared memory are seven 32-bit ints.
        sides = each.programs | 1 << 32, 1 | each.threads << 32, 1 | 1 << 32, each.shared_bytes
        _fill(config, *sides, stream, attribute, each.starts_early)
        thread = api("PyEval_SaveThread")  # a launch waits if the queue is full
        status = call_address(header.launch, config, each.function, pointers.pointer.address(), 0)
        api("PyEval_RestoreThread", thread)
        _check(status, LAUNCHING)
    return api("PyLong_FromLong", 0)


def _encode(function: Value, tensor_map: Value, base: Value, script: Cursor) -> None:
    """No interleaving, and zeros for what is out of bounds."""
    dtype, rank, swizzle, promotion, kept_bits = script.take_record(MapSettings)
    arrays = [*map(script.skip, MAP_ARRAYS)]
    layout = 0, swizzle, promotion, 0
    _check(call_address(function, tensor_map, dtype, rank, base, *arrays, *layout), ENCODING)
    second = words_at(tensor_map)[1]
    second.store(second.load() & kept_bits)


def _check(status: Value, step: int) -> None:
    status = status.to(DType.int32).to(DType.int64)
    with when(status != 0):
        give(api("PyLong_FromLong", step + status * STEPS))


def _fill(address: Value, *words: Index) -> None:
    for at, word in enumerate(words):
        words_at(address)[at].store(as_index(word))
