"""The Binaries that are loaded into a GPU's context.

A caller's CUDA graph may hold a kernel for as long as it likes, so one that may have been captured
stays loaded. Only a compiled program knows that it has not been. Its modules are unloaded once no
program uses them, and enough newer ones are idle too.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver
from steelkit._backends.cuda.compiler import Binary

_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MAX_IDLE = 256


@dataclass
class Module:
    handle: Any
    function: int
    users: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    stays: bool = False


_modules: dict[tuple[Binary, int], Module] = {}  # the latest to be asked for is last
_lock = threading.Lock()


def load(binary: Binary, ordinal: int, user: object = None) -> Module:
    """It stays loaded while the user lives, or without one for good."""
    with _lock:
        module = _modules.pop((binary, ordinal), None) or _load(binary, ordinal)
        _modules[binary, ordinal] = module
        if user is None:
            module.stays = True
        else:
            module.users.add(user)
    return module


def unload_idle(ordinal: int) -> None:
    """The driver first waits for the work in flight, so no stream should be capturing."""
    with _lock:
        idle = [
            key for key, x in _modules.items() if key[1] == ordinal and not (x.stays or x.users)
        ]
        if len(idle) > _MAX_IDLE:
            with driver.on_device(ordinal), driver.despite_captures():
                for key in idle[: len(idle) - _MAX_IDLE // 2]:
                    driver.call(cu.cuModuleUnload, _modules.pop(key).handle)


def _load(binary: Binary, ordinal: int) -> Module:
    with driver.ensure_device(ordinal):
        handle = driver.call(cu.cuModuleLoadData, binary.cubin)
        function = driver.call(cu.cuModuleGetFunction, handle, binary.name.encode())
        driver.call(cu.cuFuncSetAttribute, function, _SHARED_BYTES, binary.shared_bytes)
    return Module(handle, int(function))
