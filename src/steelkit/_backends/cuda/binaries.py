"""The Binary for each Variant: from this process, else from the cache on disk, else compiled.

Finding that a Variant does not fit takes as long as compiling it, so that refusal is kept too.
"""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from concurrent import futures

from steelkit import _cache, _debug, _threads
from steelkit._backends.cuda import compiler
from steelkit._backends.cuda.compiler import Binary
from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Launch
from steelkit._backends.cuda.variants import Variant, variant_of

_REFUSED = b"refused: "  # begins an entry that holds a message

_binaries: dict[tuple[Variant, Hardware], Binary | str] = {}
_lock = threading.Lock()  # so that threads which need one kernel compile it once


def _renew_lock() -> None:
    """A forked child lacks the thread that held the lock. Waiting for it would delay the fork."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def binaries_for(launches: Sequence[Launch], hardware: Hardware) -> list[Binary | str]:
    """For each launch its Binary, or the reason why that does not fit the GPU."""
    wanted = [(variant_of(launch), hardware) for launch in launches]

    def make(key: tuple[Variant, Hardware]) -> None:
        if key not in _binaries:
            _binaries[key] = _load_or_compile(*key)

    if missing := [key for key in dict.fromkeys(wanted) if key not in _binaries]:
        with _lock:
            # Triton's passes release the GIL, and ptxas is a process of its own. Python refuses a
            # pool once the main thread has ended, and then this thread compiles them all.
            if len(missing) > 1:
                with (
                    contextlib.suppress(RuntimeError),
                    futures.ThreadPoolExecutor(_threads.count(), "steelkit compiler") as pool,
                ):
                    list(pool.map(make, missing))
            for key in missing:
                make(key)
    return [_binaries[key] for key in wanted]


def cache_key(variant: Variant, hardware: Hardware) -> str:
    """The number of SMs changes plans, but not code."""
    gpu = f"sm_{hardware.capability}, {hardware.shared_bytes} bytes"
    return _cache.key_for(variant.text, gpu, *compiler.toolchain(hardware.capability))


def _load_or_compile(variant: Variant, hardware: Hardware) -> Binary | str:
    started, key = time.perf_counter(), cache_key(variant, hardware)
    if (entry := _cache.read(key)) is None:
        action, entry = "compiled", _compile(variant, hardware)
        _cache.write(key, entry)
    else:
        action = "loaded"
        if _debug.enabled(_debug.SOURCE):
            compiler.source_of(variant)  # which prints what it generates
    if entry.startswith(_REFUSED):
        return entry.removeprefix(_REFUSED).decode()
    binary = Binary.from_bytes(entry)
    _debug.log(_debug.PLANS, f"{action} {binary.name} in {time.perf_counter() - started:.3f} s")
    return binary


def _compile(variant: Variant, hardware: Hardware) -> bytes:
    try:
        return compiler.compile_variant(variant, hardware).binary.to_bytes()
    except compiler.OutOfResources as error:
        return _REFUSED + str(error).encode()
