"""The memory of MLX's arrays: finding it, and getting more that nothing has written.

It is reached through the buffer protocol, which evaluates an array and waits for it. That also
gives the host's address of an array that is on Apple's GPU, where DLPack would give a handle.
"""

import contextlib
import ctypes
import functools
import io
import math
import mmap
import queue
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from steelkit._backends.simd.control import when
from steelkit._backends.simd.python import api, built_in
from steelkit._backends.simd.routines import Cursor, give, stack_words
from steelkit._backends.simd.values import Value
from steelkit._frameworks.mlx.probe import is_transforming
from steelkit._ir.dtypes import DType
from steelkit._ir.view import Shape

_PYBUF_RECORDS_RO = 0x1C
_BUFFER_WORDS = 10  # in a Py_buffer of the stable ABI. The first is the address.
_LARGE = 4 << 20  # bytes, which take longer to copy than `mx.load` takes to start
_ZEROS = mmap.mmap(-1, _LARGE, mmap.MAP_PRIVATE)  # all one page, which stays in the cache

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def buffer_address(unused: Value, arguments: Value, unused_count: Value) -> Value:
    [array], buffer = Cursor(arguments).take(1), stack_words(_BUFFER_WORDS)
    with when(api("PyObject_GetBuffer", array, buffer, _PYBUF_RECORDS_RO).to(DType.int32) != 0):
        give(0)
    [address] = Cursor(buffer).take(1)
    api("PyBuffer_Release", buffer)
    return api("PyLong_FromVoidPtr", address)


address_of = built_in(buffer_address)


def allocator(shape: Shape, dtype: DType, mlx_dtype: mx.Dtype) -> Callable[[], mx.array]:
    """MLX's `empty` is `zeros`, and it copies any array that it imports."""
    if math.prod(shape) * dtype.itemsize < _LARGE:
        return functools.partial(mx.array, np.ndarray(shape, dtype.numpy, _ZEROS), mlx_dtype)
    return functools.partial(_large_array, shape, dtype.numpy, mlx_dtype)


def _large_array(shape: Shape, element: np.dtype, dtype: mx.Dtype) -> Any:
    junk = np.empty(shape, element)  # which raises a MemoryError, where MLX would crash
    if is_transforming():  # its graph would keep the file
        return mx.array(junk, dtype)
    array = _load_without_data(np.lib.format.header_data_from_array_1_0(junk))
    if hasattr(mmap, "MADV_HUGEPAGE"):
        address = address_of(array)
        skipped = -address % mmap.PAGESIZE
        _madvise(address + skipped, junk.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return array


class _OnlyHeader(io.BytesIO):
    def readinto(self, buffer: Any) -> int:
        return super().readinto(buffer) or len(buffer)


def _load_without_data(header: dict[str, Any]) -> Any:
    """From a file that only claims to fill the array. That is MLX's one way to leave it alone."""
    file = _OnlyHeader()
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0)
    array = mx.load(file, format="npy", stream=mx.cpu)
    # A thread of MLX's takes the GIL to drop the file, and aborts if Python is exiting by then.
    dropped: queue.SimpleQueue[Any] = queue.SimpleQueue()
    _watcher = weakref.ref(file, dropped.put)
    del file
    with contextlib.suppress(queue.Empty):
        dropped.get(timeout=1)
    return array
