"""Whether one of MLX's transforms is following an array."""

import contextlib
import functools
from collections.abc import Sequence

import mlx.core as mx


def may_have_tracer(arrays: Sequence[mx.array]) -> bool:
    return not _tracers_show() or _has_tracer(arrays)


def may_be_transforming() -> bool:
    """Whether a transform may be running, whatever arrays it follows."""
    leaked = _leaked_tracer()
    return not leaked or _has_tracer(leaked)


def _has_tracer(arrays: Sequence[mx.array]) -> bool:
    """MLX has no way to ask, but refuses to evaluate a tracer in the background."""
    try:
        mx.async_eval([mx.stop_gradient(array, stream=mx.cpu) for array in arrays])
    except ValueError:
        return True
    return False


@functools.cache
def _tracers_show() -> bool:
    """That refusal is no promise, and without it every gradient would silently be zero."""
    seen = []

    def look(x: mx.array) -> mx.array:
        seen.append(_has_tracer([x]))
        return x

    mx.grad(look)(mx.array(0.0))
    return all(seen)


@functools.cache
def _leaked_tracer() -> list[mx.array]:
    """An array whose transform failed. It counts as a tracer again within any other, or is none."""
    leaked, seen = [], []

    def leak(x: mx.array) -> mx.array:
        leaked.append(x)
        raise InterruptedError

    def look(x: mx.array) -> mx.array:
        seen.append(_has_tracer(leaked))
        return x

    with contextlib.suppress(InterruptedError):
        mx.grad(leak)(mx.array(0.0))
    mx.grad(look)(mx.array(0.0))
    return leaked if all(seen) else []
