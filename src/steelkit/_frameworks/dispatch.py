"""What a framework does to a call, besides lending its arrays. Each part is loaded on demand."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from steelkit._extras import require
from steelkit._frameworks.arguments import library_of
from steelkit._runtime import dlpack
from steelkit._runtime.program import Call

Watcher: TypeAlias = Callable[[Call], Any] | None


def watcher(arguments: Sequence[Any]) -> Watcher:
    """What must have a call with these arguments, before it is run on their memory."""
    frameworks = set()
    for argument in arguments:
        if library := library_of(type(argument)):
            frameworks.add(library.interop)
        elif is_foreign_on_gpu(argument):
            require("cuda", "torch", "triton")
            return _watcher_of("pytorch.foreign")(arguments)
    frameworks.discard(None)
    # Arrays of two kinds are refused further down.
    return _watcher_of(frameworks.pop())(arguments) if len(frameworks) == 1 else None


def is_foreign_on_gpu(argument: Any) -> bool:
    """Whether it is an array on a GPU, of a library that has no adapter."""
    if not hasattr(argument, "__dlpack_device__") or library_of(type(argument)):
        return False
    return (device := dlpack.device_of(argument)) is not None and device.kind == "cuda"


@functools.cache
def _watcher_of(module: str) -> Callable[[Sequence[Any]], Watcher]:
    return importlib.import_module(f"{__package__}.{module}").watcher  # type: ignore[no-any-return]
