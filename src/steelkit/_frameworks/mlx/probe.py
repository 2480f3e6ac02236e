"""A quick way to rule out that a transform is running, which most calls can.

Asking `tracers` wakes MLX's thread, and takes as long as a small call. But a compiled function
skips its cache when it is given a tracer. So if its code does not run, its argument was none.
"""

import functools
import threading
from collections.abc import Callable

import mlx.core as mx

from steelkit._frameworks.mlx import tracers


class _Thread(threading.local):
    has_run = False


_thread = _Thread()


def is_transforming() -> bool:
    """The code also runs while it is compiled, or if compiling is turned off."""
    return _probe()() and tracers.may_be_transforming()


@functools.cache
def _probe() -> Callable[[], bool]:
    leaked, seen = tracers._leaked_tracer(), []

    @mx.compile
    def note(x: mx.array) -> None:
        _thread.has_run = True

    call = vars(type(note))["__call__"]  # as it is before `steelkit.mlx.accelerate`

    def has_run() -> bool:
        _thread.has_run = False
        call(note, *leaked)
        return _thread.has_run

    def look(x: mx.array) -> mx.array:
        seen.extend([has_run(), has_run()])
        return x

    # That is no promise of MLX's, and without it every gradient would silently be zero.
    if leaked:
        mx.grad(look)(mx.array(0.0))
    return has_run if leaked and all(seen) else lambda: True
