"""Reading the arrays of libraries that have no adapter, through DLPack. Numbers are `dlpack.h`'s.

`numpy.from_dlpack` refuses bfloat16, and `torch.from_dlpack` aborts the process on a negative
stride, so the capsule is read here.
"""

import ctypes
import math
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.library import CPU, Device
from steelkit._ir.view import View

_ON_HOST = (1, 3)  # the second is pinned by CUDA
_ON_CUDA = (2, 13)  # the second is managed
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}  # of codes that have one width
_VERSION = (1, 0)
_VERSIONED_HEADER_BYTES = 32
_EXPORT_OFFSET = 40  # of `dltensor_from_py_object_no_sync`, in a DLPackExchangeAPI of version 1

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def dtype(self) -> DType:
        kind = _TYPE_CODES.get(self.code, f"of DLPack's code {self.code} and width ")
        name = _NAMES.get(self.code, f"{kind}{self.bits}")
        return parse_dtype(name if self.lanes == 1 else f"{name}x{self.lanes}")


def export_function(kind: Any) -> int:
    """The address of the C function that fills in a DLTensor for an array of this type."""
    table = _capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    while ctypes.c_uint32.from_address(table).value != _VERSION[0]:
        table = ctypes.c_size_t.from_address(table + 8).value  # that of an earlier version
    return ctypes.c_size_t.from_address(table + _EXPORT_OFFSET).value


@dataclass(frozen=True)
class Exported:
    """A producer's memory. The capsule is never consumed, so it gives that back when it dies."""

    capsule: Any
    address: int
    view: View

    def interface(self) -> dict[str, Any]:
        """As NumPy's and CUDA's array interfaces describe it, in its storage type."""
        itemsize = self.view.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, False),
            "typestr": self.view.dtype.storage.numpy.str,
            "shape": self.view.shape,
            "strides": tuple(stride * itemsize for stride in self.view.strides),
        }


def device_of(argument: Any) -> Device | None:
    """None for what is no producer, or one that declines, as Arrow does for its packed bools."""
    try:
        kind, ordinal = argument.__dlpack_device__()
    except (AttributeError, BufferError, TypeError):
        return None
    if kind not in (*_ON_HOST, *_ON_CUDA):
        raise ValueError(
            f"the {type(argument).__name__} is on a device of DLPack's type {int(kind)}; "
            "move it to the CPU or a CUDA device"
        )
    return CPU if kind in _ON_HOST else Device("cuda", ordinal)


def export(producer: Any, stream: int | None = None) -> Exported:
    """The values are ready for the host, or for work that is put on the CUDA stream from now on."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # which is how a producer says that it is older than version 1
        capsule = producer.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        if (major := c_int32.from_address(start).value) > _VERSION[0]:
            raise ValueError(f"the {type(producer).__name__} needs DLPack {major}; only 1 is read")
        start += _VERSIONED_HEADER_BYTES
    tensor = DLTensor.from_address(start)
    view = View.contiguous(0, tensor.dtype(), tuple(tensor.shape[: tensor.ndim]))
    if tensor.strides:
        # CuPy divides a negative stride by the item size as an unsigned number, so count in bytes.
        size = view.dtype.itemsize
        strides = (c_int64(step * size).value // size for step in tensor.strides[: tensor.ndim])
        view = View(0, view.dtype, view.shape, tuple(strides))
    return Exported(capsule, tensor.data + tensor.byte_offset, view)


def to_numpy(producer: Any) -> np.ndarray:
    exported = export(producer)
    shape, dtype = exported.view.shape, exported.view.dtype.numpy
    if math.prod(shape) == 0:  # and may have no address
        return np.empty(shape, dtype)
    holder = SimpleNamespace(exported=exported, __array_interface__=exported.interface())
    return np.asarray(holder).view(dtype)


def rank_of(argument: Any) -> int:
    """Of anything that may be passed as an array."""
    if not hasattr(argument, "ndim") and device_of(argument):
        return export(argument).view.rank
    return np.ndim(argument)
