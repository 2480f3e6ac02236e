"""Running a Plan on the current stream of its arrays' library, without waiting for the GPU.

Triton's own launcher builds every argument and TMA descriptor in Python, which takes longer than a
small kernel runs. Here a Plan is written as a script, which the `entry` follows natively.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver, entry, tensor_maps
from steelkit._backends.cuda.compiler import Binary
from steelkit._backends.cuda.entry import Config, Header, Parameter
from steelkit._backends.cuda.hardware import WARP_THREADS
from steelkit._backends.cuda.plan import Descriptor, Plan
from steelkit._backends.cuda.variants import parameters_of
from steelkit._backends.plan import Arena, Step
from steelkit._backends.simd.python import built_in
from steelkit._backends.slots import Reading, reading_of
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Device, Library
from steelkit._ir.view import Scalar, View
from steelkit._sizes import deferred, packed

_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_DRIVER_FUNCTIONS = "cuCtxGetDevice", "cuTensorMapEncodeTiled", "cuLaunchKernelEx"  # by step


def load(plan: Plan, binaries: Sequence[Binary], library: Library, device: Device) -> Step:
    """Deferred, if the Plan has Sizes."""
    arena, parameters = plan.arena(), [*map(parameters_of, plan.launches)]
    most = max(map(len, parameters), default=0)
    most_maps = max((len(binary.descriptor_layouts) for binary in binaries), default=0)
    get_device, encode, start = _driver_addresses()
    words = [*Header(get_device, encode, start, device.ordinal, most, most_maps, len(binaries))]
    for launch, binary, given in zip(plan.launches, binaries, parameters, strict=True):
        function, threads = _function(binary, device.ordinal), binary.warps * WARP_THREADS
        words += Config(
            function, launch.programs, threads, binary.shared_bytes, binary.starts_early, len(given)
        )
        words += _parameter_words(given, binary, arena, library)
    allocate = library.allocator((arena.size,), DType.uint8, device) if arena.offsets else None
    run = _Launcher(library, device.ordinal).run
    return deferred(functools.partial, run, packed(words), allocate)


def _parameter_words(
    parameters: Sequence[Any], binary: Binary, arena: Arena, library: Library
) -> Iterator[float]:
    layouts = iter(binary.descriptor_layouts)
    for x in parameters:
        if isinstance(x, Descriptor):
            yield from Parameter(*reading_of(x.view, arena, library), x.view.offset_bytes, 1)
            yield from tensor_maps.words_of(x, next(layouts))
        elif isinstance(x, View):
            yield from Parameter(*reading_of(x, arena, library), x.offset_bytes)
        elif isinstance(x, Scalar):
            yield from Parameter(*reading_of(x, arena, library))
        else:
            yield from Parameter(Reading.CONSTANT, x)


class _Launcher:
    def __init__(self, library: Library, ordinal: int) -> None:
        self._address, self._stream, self._ordinal = library.address, library.stream, ordinal
        self._enter = built_in(entry.follow_cuda_script)

    def run(self, script: bytes, allocate: Callable[[], Any] | None, slots: list[Any]) -> None:
        # Once the arena is dropped, its library reuses it only on this stream, after the launches.
        address = self._address(arena := allocate()) if allocate else 0  # noqa: F841
        stream = self._stream(self._ordinal)
        outcome = self._enter(script, slots, self._address, address, stream)
        if outcome == entry.WRONG_CONTEXT:
            with driver.on_device(self._ordinal):
                outcome = self._enter(script, slots, self._address, address, stream)
        if outcome:
            status, step = divmod(outcome, entry.STEPS)
            invalid = cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
            driver.check(status or invalid, _DRIVER_FUNCTIONS[step - 1])


@functools.cache
def _driver_addresses() -> list[Any]:
    library = ctypes.CDLL("libcuda.so.1")
    return [ctypes.cast(library[name], ctypes.c_void_p).value for name in _DRIVER_FUNCTIONS]


@functools.cache
def _function(binary: Binary, ordinal: int) -> int:
    with contextlib.nullcontext() if driver.is_current(ordinal) else driver.on_device(ordinal):
        module = driver.call(cu.cuModuleLoadData, binary.cubin)
        function = driver.call(cu.cuModuleGetFunction, module, binary.name.encode())
        driver.call(cu.cuFuncSetAttribute, function, _SHARED_BYTES, binary.shared_bytes)
    return int(function)
