"""Running a Plan on the current stream of its arrays' library, without waiting for the GPU."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch

from steelkit._backends.cuda import driver
from steelkit._backends.cuda.binary import Binary
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.variants import parameters_of
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Device, Library
from steelkit._ir.view import Scalar, View


class LoadedPlan:
    """A Plan's kernels, with a *cell* for each of their parameters: the memory of its value.

    Launches share the cell of a slot, so a call fills in one for each argument, and nothing else.
    Cells have 64 bits, of which a narrower parameter reads the low ones.
    """

    def __init__(
        self, plan: Plan, binaries: Sequence[Binary], library: Library, device: Device
    ) -> None:
        self._library, self._ordinal = library, device.ordinal
        self._lock = threading.Lock()
        self._fixed: list[Any] = []
        self._addresses: dict[tuple[int, int], Any] = {}  # by slot and offset
        self._temporaries: dict[int, Any] = {}  # by offset in the arena
        self._scalars: dict[int, Any] = {}
        self._tensor_maps: list[tuple[driver.TensorMap, Any]] = []

        self._arena = plan.arena()
        self._allocate_arena = library.allocator((self._arena.size,), DType.uint8, device)
        with torch.cuda.device(device.ordinal):
            self._kernels = [*map(self._load, plan.launches, binaries)]

    def __call__(self, slots: Sequence[Any]) -> None:
        if torch._C._cuda_getDevice() != self._ordinal:
            with torch.cuda.device(self._ordinal):
                return self(slots)
        address_of, stream = self._library.address, self._library.stream(self._ordinal)
        # Once this is dropped, its library reuses it only on this stream, behind the launches.
        arena = self._allocate_arena() if self._temporaries else None
        with self._lock:
            for (slot, offset), cell in self._addresses.items():
                cell.value = address_of(slots[slot]) + offset
            for slot, cell in self._scalars.items():
                cell.value = slots[slot]
            for offset, cell in self._temporaries.items():
                cell.value = address_of(arena) + offset
            for tensor_map, cell in self._tensor_maps:
                tensor_map.point_at(cell.value)
            for kernel in self._kernels:
                kernel.launch(stream)
        return None

    def _load(self, launch: Launch, binary: Binary) -> driver.Kernel:
        layouts = iter(binary.descriptor_layouts)

        def place(parameter: Any) -> int:
            if not isinstance(parameter, Descriptor):
                return ctypes.addressof(self._cell(parameter))
            tensor_map = driver.TensorMap(parameter, next(layouts), self._ordinal)
            self._tensor_maps.append((tensor_map, self._cell(parameter.view)))
            return tensor_map.address

        places = [place(parameter) for parameter in parameters_of(launch)]
        return driver.Kernel(binary, self._ordinal, launch.programs, places)

    def _cell(self, parameter: View | Scalar | float) -> Any:
        match parameter:
            case View(slot) if slot in self._arena.offsets:
                offset = self._arena.offsets[slot] + parameter.offset_bytes
                return self._temporaries.setdefault(offset, ctypes.c_uint64())
            case View(slot):
                return self._addresses.setdefault((slot, parameter.offset_bytes), ctypes.c_uint64())
            case Scalar(slot, dtype):
                cell = ctypes.c_double() if dtype.is_float else ctypes.c_int64()
                return self._scalars.setdefault(slot, cell)
            case int():
                self._fixed.append(ctypes.c_int64(parameter))
            case _:
                self._fixed.append(ctypes.c_double(parameter))
        return self._fixed[-1]
