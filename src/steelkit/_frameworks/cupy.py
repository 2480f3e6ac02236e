"""The adapter for CuPy, whose layouts and dtype rules are NumPy's."""

import functools
from collections.abc import Callable
from dataclasses import replace

import cupy
import numpy as np

from steelkit._frameworks.arguments import register
from steelkit._frameworks.numpy import NumPyLibrary, without_repeats
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Array, ArraySignature, Device
from steelkit._ir.view import Shape, View
from steelkit._sizes import deferred


def _is_aligned(array: Array) -> bool:
    return not any(step % array.itemsize for step in (array.data.ptr, *array.strides))


def _as_bytes(array: Array) -> Array:
    """With one more axis, over each element's bytes. A GPU cannot load a misaligned element."""
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return cupy.ndarray(shape, np.uint8, memptr=array.data, strides=strides)


def _empty(shape: Shape, element: np.dtype, ordinal: int) -> Array:
    if cupy.cuda.runtime.getDevice() == ordinal:
        return cupy.ndarray(shape, element)
    with cupy.cuda.Device(ordinal):
        return cupy.ndarray(shape, element)


class CuPyLibrary(NumPyLibrary):
    name = "CuPy"
    has_numpy_abi = False

    def signature(self, array: Array) -> ArraySignature:
        memory, strides = array.data, array.strides
        is_forward = min(strides, default=0) >= 0
        return (
            (self, array.dtype, memory.device_id, memory.ptr % 16, is_forward),
            array.shape,
            strides,
        )

    def check(self, array: Array) -> None:
        super().check(array)
        if not array.dtype.isnative:
            raise ValueError(
                f"a CuPy array has dtype {array.dtype.str}, whose byte order CuPy itself ignores; "
                "convert it with cupy.asarray(array.get())"
            )

    def device(self, array: Array) -> Device:
        return Device("cuda", array.device.id)

    def is_plain(self, array: Array) -> bool:
        """The GPU's kernels step forward only."""
        return array.size == 0 or (_is_aligned(array) and min(array.strides, default=0) >= 0)

    def plain_copy(self, array: Array) -> Array:
        with array.device:
            distinct = without_repeats(array)
            copy = cupy.empty(distinct.shape, array.dtype)
            self.assign(copy, distinct)
            return copy if copy.shape == array.shape else cupy.broadcast_to(copy, array.shape)

    def view(self, array: Array, slot: int) -> View:
        return replace(super().view(array, slot), aligned=array.data.ptr % 16 == 0)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        with cupy.cuda.Device(device.ordinal):
            return cupy.array(array, blocking=True)

    def address(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        return deferred(functools.partial, _empty, shape, dtype.numpy, device.ordinal)

    def stream(self, ordinal: int) -> int:
        return cupy.cuda.get_current_stream(ordinal).ptr  # type: ignore[no-any-return]

    def begin_write(self, name: str, *arrays: Array) -> None:
        """No CuPy array is read-only."""

    def assign(self, target: Array, source: Array) -> None:
        if not (_is_aligned(target) and _is_aligned(source)):
            target, source = _as_bytes(target), _as_bytes(source)
        with target.device:
            cupy.copyto(target, source)


CUPY = CuPyLibrary()
register(CUPY)
