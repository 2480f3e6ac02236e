"""The step from Python into the driver: built-in functions that hand it a Plan's launches.

They follow a *script* of int64 words, and keep nothing between calls. A script is a Header, and
for each launch a Config and its parameters. A parameter is a Parameter, and perhaps a tensor map.
"""

from collections.abc import Iterator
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
    launch: Any  # and the function that takes a launch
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
    [stream] = _numbers(arguments, 1)
    config, attribute = stack_words(7), stack_words(_ATTRIBUTE_WORDS)
    _fill(attribute, _PROGRAMMATIC_STREAM_SERIALIZATION, 1, *[0] * (_ATTRIBUTE_WORDS - 2))
    for launch, each, pointers in _launches(arguments):
        _fill(config, *_sides(each), stream, attribute, each.starts_early)  # a CUlaunchConfig
        thread = api("PyEval_SaveThread")  # a launch waits if the queue is full
        status = call_address(launch, config, each.function, pointers, 0)
        api("PyEval_RestoreThread", thread)
        _check(status, LAUNCHING)
    return api("PyLong_FromLong", 0)


def set_cuda_node(unused: Value, arguments: Value, unused_count: Value) -> Value:
    """For a script of one launch. In the stream's place, it takes a graph and one of its nodes."""
    executable, node = _numbers(arguments, 2)
    given = stack_words(9)  # a CUDA_KERNEL_NODE_PARAMS_v2
    for set_parameters, each, pointers in _launches(arguments):
        _fill(given, each.function, *_sides(each), pointers, 0, 0, 0)
        _check(call_address(set_parameters, executable, node, given), LAUNCHING)
    return api("PyLong_FromLong", 0)


def _numbers(arguments: Value, count: int) -> list[Value]:
    """The arguments after the four that `_launches` reads."""
    return [api("PyLong_AsUnsignedLongLongMask", x) for x in Cursor(arguments).take(4 + count)[4:]]


def _sides(each: Config) -> tuple[Index, ...]:
    """The grid, the block and the shared memory, as seven 32-bit ints."""
    return each.programs | 1 << 32, 1 | each.threads << 32, 1 | 1 << 32, each.shared_bytes


def _launches(arguments: Value) -> Iterator[tuple[Value, Config, Value]]:
    """A loop that gives the driver's function, and a launch with the pointers to its parameters."""
    text, given, address_of, arena = Cursor(arguments).take(4)
    arena = api("PyLong_AsUnsignedLongLongMask", arena)
    script = Cursor(api("PyBytes_AsString", text))
    header = script.take_record(Header)
    values, pointers = (words_at(stack_words(header.most_parameters)) for _ in range(2))
    maps = (stack_words((header.most_maps + 1) * (_MAP_BYTES // 8)) + _MAP_BYTES - 1) & -_MAP_BYTES

    device = stack_words(1)
    _fill(device, -1)  # in which the driver writes 32 bits, unless this thread has no context
    call_address(header.get_device, device)
    with when(words_at(device)[0].load().to(DType.int32).to(DType.int64) != header.ordinal):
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
        yield header.launch, each, pointers.pointer.address()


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
