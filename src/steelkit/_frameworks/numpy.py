"""The adapter for NumPy."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.library import CPU, Array, ArraySignature, Device, Library
from steelkit._ir.view import Shape, View
from steelkit._sizes import deferred

# NumPy's C ABI puts the data pointer right after the object header. Reading it there costs a
# tenth of `array.ctypes.data`.
_DATA_POINTER_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def without_repeats(array: Array) -> Array:
    """With size 1 on its broadcast axes, so that a copy is no larger than the original."""
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]


def refuse_mask(array: Array) -> None:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):  # which loads slowly
        raise TypeError("the mask of a numpy.ma array would be ignored; pass array.filled(...)")


class NumPyLibrary(Library):
    name = "NumPy"
    has_numpy_abi = has_scalars = True

    def signature(self, array: Array) -> ArraySignature:
        return (array.__class__, array.dtype), array.shape, array.strides

    def check(self, array: Array) -> None:
        refuse_mask(array)
        if array.dtype.kind in "OSUTMm" or array.dtype.fields is not None:
            raise TypeError(f"expected an array of numbers, got one of dtype {array.dtype}")
        parse_dtype(array.dtype)

    def device(self, array: Array) -> Device:
        return CPU

    def is_plain(self, array: Array) -> bool:
        return array.dtype.isnative and not any(step % array.itemsize for step in array.strides)

    def plain_copy(self, array: Array) -> Array:
        copy = np.array(without_repeats(array), parse_dtype(array.dtype).numpy, order="C")
        return np.broadcast_to(copy, array.shape)

    def view(self, array: Array, slot: int) -> View:
        strides = tuple(step // array.itemsize for step in array.strides)
        return View(slot, parse_dtype(array.dtype), array.shape, strides)

    def address(self, array: Array) -> int:
        return _pointer_at(id(array) + _DATA_POINTER_OFFSET).value

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        return array

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        return deferred(functools.partial, np.empty, shape, dtype.numpy)

    def begin_write(self, name: str, *arrays: Array) -> None:
        for array in arrays:
            if not array.flags.writeable:
                raise ValueError(f"{name} is read-only; pass a writable array")

    def promote(self, first: DType, second: DType) -> DType:
        return parse_dtype(np.add.resolve_dtypes((first.numpy, second.numpy, None))[-1])

    def mean_dtype(self, dtype: DType) -> DType:
        return dtype if dtype.is_inexact else DType.float64

    def sum_dtype(self, dtype: DType) -> DType:
        if dtype.is_inexact:
            return dtype
        return DType.uint64 if dtype.is_integer and not dtype.is_signed else DType.int64


NUMPY = NumPyLibrary()
