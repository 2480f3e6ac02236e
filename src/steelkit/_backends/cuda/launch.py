"""Running a Plan on the current stream of its arrays' library, without waiting for the GPU.

Triton's own launcher builds every argument and TMA descriptor anew at each call, which takes longer
than a small kernel runs. Here they are built once, and a call changes only the addresses.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver
from steelkit._backends.cuda.compiler import Binary, DescriptorLayout
from steelkit._backends.cuda.hardware import WARP_THREADS
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.variants import parameters_of
from steelkit._integers import round_up
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Device, Library
from steelkit._ir.view import Scalar, View

_TENSOR_MAP_BYTES = 128
_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_STARTS_EARLY = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

# Drivers up to 13.1 may set a bit in the map of a small array that is right only for a large one.
# CUTLASS and Triton clear it too.
_LAST_FAULTY_DRIVER = 13010
_SMALL_ARRAY_BYTES = 128 << 10
_LARGE_ARRAY_BIT = 1 << 21


class LoadedPlan:
    """A Plan's kernels, with a *cell* for each of their parameters: the memory of its value.

    Launches that take the same argument share its cell, so a call writes each argument once. Cells
    have 64 bits, and a narrower parameter reads the low ones.
    """

    def __init__(
        self, plan: Plan, binaries: Sequence[Binary], library: Library, device: Device
    ) -> None:
        self._library, self._ordinal = library, device.ordinal
        self._lock = threading.Lock()
        self._stream: int | None = None  # that the kernels are configured for
        self._fixed: list[Any] = []
        self._addresses: dict[tuple[int, int], Any] = {}  # by slot and offset
        self._temporaries: dict[int, Any] = {}  # by offset in the arena
        self._scalars: dict[int, Any] = {}
        self._tensor_maps: list[tuple[TensorMap, Any]] = []
        self._arena = plan.arena()
        self._allocate_arena = library.allocator((self._arena.size,), DType.uint8, device)
        self._kernels = [*map(self._load, plan.launches, binaries)]

    def __call__(self, slots: Sequence[Any]) -> None:
        # Once the arena is dropped, its library reuses it only on this stream, after the launches.
        arena = self._allocate_arena() if self._temporaries else None
        stream = self._library.stream(self._ordinal)
        if driver.is_current(self._ordinal):
            return self._launch(slots, arena, stream)
        with driver.on_device(self._ordinal):
            return self._launch(slots, arena, stream)

    def _launch(self, slots: Sequence[Any], arena: Any, stream: int) -> None:
        address_of = self._library.address
        with self._lock:
            for (slot, offset), cell in self._addresses.items():
                cell.value = address_of(slots[slot]) + offset
            for slot, cell in self._scalars.items():
                cell.value = slots[slot]
            for offset, cell in self._temporaries.items():
                cell.value = address_of(arena) + offset
            for tensor_map, cell in self._tensor_maps:
                tensor_map.point_at(cell.value)
            if stream != self._stream:
                self._stream = None  # until the end, which Ctrl-C may prevent
                for config, _, _ in self._kernels:
                    config.hStream = stream
                self._stream = stream
            for config, function, parameters in self._kernels:
                if status := cu.cuLaunchKernelEx(config, function, parameters, 0)[0]:
                    driver.check(status, "cuLaunchKernelEx")

    def _load(self, launch: Launch, binary: Binary) -> tuple[Any, Any, int]:
        layouts = iter(binary.descriptor_layouts)

        def place(parameter: Any) -> int:
            if not isinstance(parameter, Descriptor):
                return ctypes.addressof(self._cell(parameter))
            tensor_map = TensorMap(parameter, next(layouts))
            self._tensor_maps.append((tensor_map, self._cell(parameter.view)))
            return tensor_map.address

        places = [place(parameter) for parameter in parameters_of(launch)]
        self._fixed.append(pointers := (c_void_p * len(places))(*places))
        return _config(launch, binary), _function(binary, self._ordinal), ctypes.addressof(pointers)

    def _cell(self, parameter: View | Scalar | float) -> Any:
        match parameter:
            case View(slot) if slot in self._arena.offsets:
                offset = self._arena.offsets[slot] + parameter.offset_bytes
                return self._temporaries.setdefault(offset, c_uint64())
            case View(slot):
                return self._addresses.setdefault((slot, parameter.offset_bytes), c_uint64())
            case Scalar(slot, dtype):
                cell = ctypes.c_double() if dtype.is_float else ctypes.c_int64()
                return self._scalars.setdefault(slot, cell)
            case int():
                self._fixed.append(ctypes.c_int64(parameter))
            case _:
                self._fixed.append(ctypes.c_double(parameter))
        return self._fixed[-1]


def _config(launch: Launch, binary: Binary) -> Any:
    config, attribute = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
    config.gridDimX, config.blockDimX = launch.programs, binary.warps * WARP_THREADS
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = binary.shared_bytes
    attribute.id, attribute.value.programmaticStreamSerializationAllowed = _STARTS_EARLY, 1
    config.attrs, config.numAttrs = [attribute], int(binary.starts_early)
    return config


@functools.cache
def _function(binary: Binary, ordinal: int) -> Any:
    with contextlib.nullcontext() if driver.is_current(ordinal) else driver.on_device(ordinal):
        module = driver.call(cu.cuModuleLoadData, binary.cubin)
        function = driver.call(cu.cuModuleGetFunction, module, binary.name.encode())
        driver.call(cu.cuFuncSetAttribute, function, _SHARED_BYTES, binary.shared_bytes)
    return function


class TensorMap:
    """A TMA descriptor, which is encoded again only when its array has moved."""

    def __init__(self, descriptor: Descriptor, layout: DescriptorLayout) -> None:
        view, (sizes, strides) = descriptor.view, descriptor.axes()
        self._buffer = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.address = round_up(ctypes.addressof(self._buffer), _TENSOR_MAP_BYTES)
        self._words = (c_uint64 * (_TENSOR_MAP_BYTES // 8)).from_address(self.address)
        self._base = c_void_p()
        self._encoded_base: int | None = None

        stride_bytes = [stride * view.dtype.itemsize for stride in strides[:-1]]
        dtype = f"CU_TENSOR_MAP_DATA_TYPE_{view.dtype.name.upper()}"
        promotion = f"CU_TENSOR_MAP_L2_PROMOTION_L2_{descriptor.fetched_bytes}B"
        self._arguments = (
            self._words,
            int(getattr(cu.CUtensorMapDataType, dtype)),
            view.rank,
            self._base,
            (c_uint64 * view.rank)(*reversed(sizes)),
            (c_uint64 * view.rank)(*reversed(stride_bytes)),
            (c_uint * view.rank)(*reversed(layout.box)),
            (c_uint * view.rank)(*[1] * view.rank),  # every element
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            layout.swizzle,
            int(getattr(cu.CUtensorMapL2promotion, promotion)),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # which gives zeros
        )
        is_small = len(view.span) <= _SMALL_ARRAY_BYTES
        self._needs_repair = is_small and driver.call(cu.cuDriverGetVersion) <= _LAST_FAULTY_DRIVER

    def point_at(self, address: int) -> None:
        if address == self._encoded_base:
            return
        self._encoded_base = None  # until the end, which an error or Ctrl-C may prevent
        self._base.value = address
        driver.check(_encoder()(*self._arguments), "cuTensorMapEncodeTiled")
        if self._needs_repair:
            self._words[1] &= ~_LARGE_ARRAY_BIT
        self._encoded_base = address


@functools.cache
def _encoder() -> Any:
    """That of cuda-bindings takes 3 us longer, and does not align the map as the driver asks."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
