"""The CUDA driver, through cuda-bindings: its errors, its devices and their contexts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

_NAME_BYTES = 256
_ATTRIBUTES = (
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
)


class Properties(NamedTuple):
    name: str
    memory_bytes: int
    capability: int  # 80 for sm_80
    sm_count: int
    shared_bytes: int  # the most that one program may take


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of one of the driver's functions, if it has one. Raises if it fails."""
    status, *results = function(*arguments)
    check(status, function.__name__)
    return results[0] if results else None


def check(status: int, name: str) -> None:
    if status:
        message = cu.cuGetErrorString(cu.CUresult(status))[1] or b""
        error = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error {int(status)} in {name}: {message.decode()}")


def device_count() -> int:
    """Raises a RuntimeError if there is no driver, or no GPU."""
    call(cu.cuInit, 0)
    return int(call(cu.cuDeviceGetCount))


def properties(ordinal: int) -> Properties:
    call(cu.cuInit, 0)
    name = call(cu.cuDeviceGetName, _NAME_BYTES, ordinal).partition(b"\0")[0].decode()
    major, minor, *sizes = (call(cu.cuDeviceGetAttribute, each, ordinal) for each in _ATTRIBUTES)
    return Properties(name, call(cu.cuDeviceTotalMem, ordinal), 10 * major + minor, *sizes)


def is_current(ordinal: int) -> bool:
    """Whether this thread has a context on that device. A new thread has none."""
    status, device = cu.cuCtxGetDevice()
    return not status and int(device) == ordinal


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make the device's primary context current for a while. All array libraries use that one."""
    call(cu.cuCtxPushCurrent, _primary_context(ordinal))
    try:
        yield
    finally:
        call(cu.cuCtxPopCurrent)


def ensure_device(ordinal: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if is_current(ordinal) else on_device(ordinal)


@contextlib.contextmanager
def despite_captures() -> Iterator[None]:
    """While any stream is capturing, the driver refuses some calls, and that spoils the capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        call(cu.cuThreadExchangeStreamCaptureMode, mode)


@functools.cache
def _primary_context(ordinal: int) -> Any:
    return call(cu.cuDevicePrimaryCtxRetain, ordinal)
