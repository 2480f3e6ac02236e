"""The few calls of the CUDA driver that load and launch a binary. Numbers are those of `cuda.h`.

Triton's own launcher builds every argument and descriptor anew at each call, which takes longer
than a small kernel runs. Here they are built once, and a call changes only the addresses.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from steelkit._backends.cuda.binary import Binary, DescriptorLayout
from steelkit._backends.cuda.hardware import VECTOR_BYTES, WARP_THREADS
from steelkit._backends.cuda.plan import Descriptor
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.view import View

_ERROR_OUT_OF_MEMORY = 2
_ERROR_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_TENSOR_MAP_BYTES = 128
_TENSOR_MAP_TYPES = {DType.float16: 6, DType.float32: 7, DType.float64: 8, DType.bfloat16: 9}
_L2_PROMOTIONS = {128: 2, 256: 3}

# Drivers up to 13.1 may set a bit in the map of a small array that is right only for a large one.
# CUTLASS and Triton clear it too.
_LAST_FAULTY_DRIVER = 13010
_SMALL_ARRAY_BYTES = 128 << 10
_LARGE_ARRAY_BIT = 1 << 21


class _Attribute(Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class _Configuration(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, ordinal: int, *arguments: Any) -> None:
    function = getattr(_library(), name)
    status = function(*arguments)
    if status == _ERROR_INVALID_CONTEXT:  # PyTorch has not yet needed one on this thread
        context = c_void_p()
        _library().cuDevicePrimaryCtxRetain(byref(context), ordinal)
        _library().cuCtxSetCurrent(context)
        status = function(*arguments)
    if status:
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        error = MemoryError if status == _ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error {status} in {name}: {(message.value or b'').decode()}")


@functools.cache
def _load(binary: Binary, ordinal: int) -> c_void_p:
    module, function, shared_bytes = c_void_p(), c_void_p(), binary.shared_bytes
    _call("cuModuleLoadData", ordinal, byref(module), binary.cubin)
    _call("cuModuleGetFunction", ordinal, byref(function), module, binary.name.encode())
    _call("cuFuncSetAttribute", ordinal, function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


class Kernel:
    """A binary, loaded on the current device, and the addresses of its parameters' values."""

    def __init__(
        self, binary: Binary, ordinal: int, programs: int, parameters: Sequence[int]
    ) -> None:
        self._configuration = _Configuration(
            (programs, 1, 1),
            (binary.warps * WARP_THREADS, 1, 1),
            binary.shared_bytes,
            None,
            ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (binary.starts_early,))),
            binary.starts_early,
        )
        pointers = (c_void_p * len(parameters))(*parameters)
        self._arguments = (byref(self._configuration), _load(binary, ordinal), pointers, None)
        self._launch, self._ordinal = _library().cuLaunchKernelEx, ordinal

    def launch(self, stream: int) -> None:
        self._configuration.stream = stream
        if self._launch(*self._arguments):  # again, the slower way that deals with errors
            _call("cuLaunchKernelEx", self._ordinal, *self._arguments)


class TensorMap:
    """A TMA descriptor, which is encoded anew only when its array has moved."""

    def __init__(self, descriptor: Descriptor, layout: DescriptorLayout, ordinal: int) -> None:
        view = descriptor.view
        self._buffer = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.address = round_up(ctypes.addressof(self._buffer), _TENSOR_MAP_BYTES)
        self._words = (c_uint64 * (_TENSOR_MAP_BYTES // 8)).from_address(self.address)
        self._base, self._ordinal = c_void_p(), ordinal
        self._encoded_base: int | None = None

        sizes, strides = described_axes(view)
        stride_bytes = [stride * view.dtype.itemsize for stride in strides[:-1]]
        self._arguments = (
            self._words,
            _TENSOR_MAP_TYPES[view.dtype],
            view.rank,
            self._base,
            (c_uint64 * view.rank)(*reversed(sizes)),
            (c_uint64 * view.rank)(*reversed(stride_bytes)),
            (c_uint * view.rank)(*reversed(layout.box)),
            (c_uint * view.rank)(*[1] * view.rank),  # every element
            0,  # not interleaved
            layout.swizzle,
            _L2_PROMOTIONS[descriptor.fetched_bytes],
            0,  # zeros past the edges
        )
        version = c_int()
        _call("cuDriverGetVersion", ordinal, byref(version))
        is_small = len(view.span) <= _SMALL_ARRAY_BYTES
        self._needs_repair = is_small and version.value <= _LAST_FAULTY_DRIVER

    def point_at(self, address: int) -> None:
        if address == self._encoded_base:
            return
        self._encoded_base = None  # until the end, which an error or Ctrl-C may prevent
        self._base.value = address
        _call("cuTensorMapEncodeTiled", self._ordinal, *self._arguments)
        if self._needs_repair:
            self._words[1] &= ~_LARGE_ARRAY_BIT
        self._encoded_base = address


def described_axes(view: View) -> tuple[list[int], list[int]]:
    """Sizes and strides. TMA cannot broadcast: such an axis gets size 1, and kernels clamp."""
    unused_stride = VECTOR_BYTES // view.dtype.itemsize
    sizes = [size if stride else 1 for size, stride in view.axes()]
    return sizes, [stride or unused_stride for stride in view.strides]
