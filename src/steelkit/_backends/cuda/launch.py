"""Running a Plan on the current stream of its arrays' library, without waiting for the GPU.

Triton's own launcher builds every argument and TMA descriptor anew at each call, which takes longer
than a small kernel runs. Here they are laid out once for a class of shapes. A call writes its
addresses, and also its sizes if the last call's were others.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver
from steelkit._backends.cuda.compiler import Binary, DescriptorLayout
from steelkit._backends.cuda.hardware import WARP_THREADS
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.tensor_maps import TensorMap
from steelkit._backends.cuda.variants import parameters_of
from steelkit._backends.plan import Arena, Step, packed
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Device, Library
from steelkit._ir.view import Scalar, View
from steelkit._sizes import deferred

_WORD_BYTES = 8
_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_STARTS_EARLY = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


def load(plan: Plan, binaries: Sequence[Binary], library: Library, device: Device) -> Step:
    """Deferred, if the Plan has Sizes: a new shape then only packs its own numbers."""
    arena = plan.arena()
    layout = _Layout(arena)
    parameters = [layout.add_launch(*pair) for pair in zip(plan.launches, binaries, strict=True)]
    allocate_arena = None
    if layout.temporaries:
        allocate_arena = deferred(library.allocator, (arena.size,), DType.uint8, device)
    return deferred(
        LoadedPlan,
        _Kernels(layout, parameters, binaries, library, device),
        packed(layout.words),
        tuple(launch.programs for launch in plan.launches),
        tuple(layout.arrays),
        tuple(layout.temporaries),
        allocate_arena,
    )


class _Layout:
    """Gives each parameter of a Plan's kernels a 64-bit *word*. A narrower one reads its low bits.

    Launches that take the same argument share its word, so a call writes each argument once.
    """

    def __init__(self, arena: Arena) -> None:
        self.words: list[float] = []  # with 0 for those that each call writes
        self.arrays: list[tuple[int, int, int]] = []  # a word, a slot and an offset in bytes
        self.temporaries: list[tuple[int, int]] = []  # a word and an offset in the arena
        self.scalars: dict[Scalar, int] = {}
        self.tensor_maps: list[TensorMap] = []
        self._arena = arena
        self._addresses: dict[tuple[int, int], int] = {}  # the word for a slot and an offset

    def add_launch(self, launch: Launch, binary: Binary) -> list[int | TensorMap]:
        """The word or the tensor map of each parameter."""
        layouts = iter(binary.descriptor_layouts)
        return [
            self._tensor_map(x, next(layouts)) if isinstance(x, Descriptor) else self._word(x)
            for x in parameters_of(launch)
        ]

    def _add(self, *numbers: float) -> int:
        self.words += numbers
        return len(self.words) - len(numbers)

    def _word(self, parameter: View | Scalar | float) -> int:
        if isinstance(parameter, View):
            return self._address(parameter.slot, parameter.offset_bytes)
        if not isinstance(parameter, Scalar):
            return self._add(parameter)
        if parameter not in self.scalars:
            self.scalars[parameter] = self._add(0)
        return self.scalars[parameter]

    def _address(self, slot: int, offset: int) -> int:
        is_fixed = type(offset) is int  # hashing a Size would pin it
        if is_fixed and (slot, offset) in self._addresses:
            return self._addresses[slot, offset]
        word = self._add(0)
        if is_fixed:
            self._addresses[slot, offset] = word
        if slot in self._arena.offsets:
            self.temporaries.append((word, self._arena.offsets[slot] + offset))
        else:
            self.arrays.append((word, slot, offset))
        return word

    def _tensor_map(self, descriptor: Descriptor, layout: DescriptorLayout) -> TensorMap:
        view, (sizes, strides) = descriptor.view, descriptor.axes()
        stride_bytes = [stride * view.dtype.itemsize for stride in strides[:-1]]
        rows = layout.box[-2] if descriptor.rows is None else descriptor.rows
        axes = self._add(*reversed(sizes), *reversed(stride_bytes), rows)
        self.tensor_maps.append(TensorMap(descriptor, layout, self._word(view), axes))
        return self.tensor_maps[-1]


class _Kernels:
    """What the calls of one class of shapes share: their kernels, and the memory of the words."""

    def __init__(
        self,
        layout: _Layout,
        parameters: Sequence[Sequence[int | TensorMap]],
        binaries: Sequence[Binary],
        library: Library,
        device: Device,
    ) -> None:
        self.library, self.ordinal = library, device.ordinal
        self._lock = threading.Lock()
        self._memory = memoryview(bytearray(_WORD_BYTES * len(layout.words)))
        self._words = (c_int64 * len(layout.words)).from_buffer(self._memory)
        floats = (c_double * len(layout.words)).from_buffer(self._memory)
        self._scalars = [
            (floats if scalar.dtype.is_float else self._words, word, scalar.slot)
            for scalar, word in layout.scalars.items()
        ]
        self._tensor_maps = layout.tensor_maps
        for tensor_map in self._tensor_maps:
            tensor_map.bind(self._words)

        def place(parameter: int | TensorMap) -> int:
            if isinstance(parameter, TensorMap):
                return parameter.address
            return ctypes.addressof(self._words) + _WORD_BYTES * parameter

        self._pointers = [(c_void_p * len(each))(*map(place, each)) for each in parameters]
        self._launches = [
            (_config(binary), _function(binary, self.ordinal), ctypes.addressof(pointers))
            for binary, pointers in zip(binaries, self._pointers, strict=True)
        ]
        # What the words and the configurations now hold. Each is None while it is being changed,
        # which Ctrl-C may cut short.
        self._numbers: bytes | None = None
        self._stream: int | None = None

    def launch(self, plan: "LoadedPlan", slots: Sequence[Any], arena: Any, stream: int) -> None:
        address_of, words = self.library.address, self._words
        with self._lock:
            if plan.numbers is not self._numbers:
                self._resize(plan)
            for word, slot, offset in plan.arrays:
                words[word] = address_of(slots[slot]) + offset
            for word, offset in plan.temporaries:
                words[word] = address_of(arena) + offset
            for typed_words, word, slot in self._scalars:
                typed_words[word] = slots[slot]
            for tensor_map in self._tensor_maps:
                tensor_map.point_at(words[tensor_map.base_word])
            if stream != self._stream:
                self._stream = None
                for config, _, _ in self._launches:
                    config.hStream = stream
                self._stream = stream
            for config, function, parameters in self._launches:
                if status := cu.cuLaunchKernelEx(config, function, parameters, 0)[0]:
                    driver.check(status, "cuLaunchKernelEx")

    def _resize(self, plan: "LoadedPlan") -> None:
        self._numbers = None
        self._memory[:] = plan.numbers
        for (config, _, _), programs in zip(self._launches, plan.programs, strict=True):
            config.gridDimX = programs
        for tensor_map in self._tensor_maps:
            tensor_map.encoded_base = None
        self._numbers = plan.numbers


@dataclass(slots=True)
class LoadedPlan:
    """One shape's part of a `_Layout`."""

    kernels: _Kernels
    numbers: bytes  # all the words, but for those that each call writes
    programs: Sequence[int]
    arrays: Sequence[tuple[int, int, int]]
    temporaries: Sequence[tuple[int, int]]
    allocate_arena: Callable[[], Any] | None

    def __call__(self, slots: Sequence[Any]) -> None:
        kernels = self.kernels
        # Once the arena is dropped, its library reuses it only on this stream, after the launches.
        arena = self.allocate_arena and self.allocate_arena()
        stream = kernels.library.stream(kernels.ordinal)
        if driver.is_current(kernels.ordinal):
            return kernels.launch(self, slots, arena, stream)
        with driver.on_device(kernels.ordinal):
            return kernels.launch(self, slots, arena, stream)


def _config(binary: Binary) -> Any:
    config, attribute = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
    config.blockDimX = binary.warps * WARP_THREADS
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
