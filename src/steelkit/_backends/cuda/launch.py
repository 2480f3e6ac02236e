"""Running a Plan on the current stream of its arrays' library, without waiting for the GPU.

Triton's own launcher builds every argument and TMA descriptor in Python, which takes longer than a
small kernel runs. Here a Plan is written as a script, which the `entry` follows natively.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver, entry, modules, tensor_maps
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

LAUNCH, SET_NODE = "cuLaunchKernelEx", "cuGraphExecKernelNodeSetParams_v2"
_EARLIER_STEPS = "cuCtxGetDevice", "cuTensorMapEncodeTiled"


class Record(NamedTuple):
    """A launch's part of a script."""

    config: Config
    parameters: list[float]
    maps: int


def load(plan: Plan, binaries: Sequence[Binary], library: Library, device: Device) -> Step:
    """Deferred, if the Plan has Sizes."""
    arena, functions = plan.arena(), [modules.load(x, device.ordinal).function for x in binaries]
    return step_of(records_of(plan, binaries, functions, arena, library), arena, library, device)


def records_of(
    plan: Plan, binaries: Sequence[Binary], functions: Sequence[int], arena: Arena, library: Library
) -> list[Record]:
    records = []
    for launch, binary, function in zip(plan.launches, binaries, functions, strict=True):
        given, threads = parameters_of(launch), binary.warps * WARP_THREADS
        is_early = binary.starts_early and launch.starts_early
        config = Config(
            function, launch.programs, threads, binary.shared_bytes, is_early, len(given)
        )
        words = [*_parameter_words(given, binary, arena, library)]
        records.append(Record(config, words, len(binary.descriptor_layouts)))
    return records


def script_of(records: Sequence[Record], ordinal: int, taker: str) -> bytes:
    """`taker` is the driver's function for each launch."""
    most = max((record.config.parameters for record in records), default=0)
    most_maps = max((record.maps for record in records), default=0)
    get_device, encode, take = map(_driver_address, (*_EARLIER_STEPS, taker))
    words = [*Header(get_device, encode, take, ordinal, most, most_maps, len(records))]
    return packed(words + [word for x in records for word in (*x.config, *x.parameters)])


def step_of(records: Sequence[Record], arena: Arena, library: Library, device: Device) -> Step:
    allocate = library.allocator((arena.size,), DType.uint8, device) if arena.offsets else None
    run, script = _Launcher(library, device.ordinal).run, script_of(records, device.ordinal, LAUNCH)
    return deferred(functools.partial, run, script, allocate)


def check(outcome: int, taker: str) -> None:
    """Raises if the entry has failed."""
    if outcome:
        status, step = divmod(outcome, entry.STEPS)
        invalid = cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
        driver.check(status or invalid, (*_EARLIER_STEPS, taker)[step - 1])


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
            check(outcome, LAUNCH)


@functools.cache
def _driver_address(name: str) -> int | None:
    return ctypes.cast(ctypes.CDLL("libcuda.so.1")[name], ctypes.c_void_p).value
