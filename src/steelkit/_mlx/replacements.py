"""The function that stands in for one of MLX's, and gives each call to MLX or to steelkit.

MLX sees each new signature first. That only builds a graph, which is never evaluated. So MLX raises
its own errors, and tells the shapes and dtypes that the results must have.
"""

import functools
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from steelkit import _debug, _invariance
from steelkit._frameworks import dispatch
from steelkit._frameworks.mlx.probe import is_transforming
from steelkit._mlx.rules import Rule
from steelkit._mlx.shortcuts import Shortcut, with_shortcut

_MAX_SIGNATURES = 256  # of each function. A cache that grows brings a new one at each token.
_OPTIONS = frozenset([type(None), bool, int, float, str, mx.Dtype])

switch = types.SimpleNamespace(is_on=False)


@dataclass
class _Taken:
    """What is known of a signature whose calls are ours."""

    results: Hashable  # their signature
    last: tuple[Any, Shortcut | None] = None, None  # the arrays' strides, and their Shortcut


def replacement(own: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    verdicts: dict[Hashable, _Taken | bool] = {}  # by signature

    @functools.wraps(own, updated=())
    def function(*arguments: Any, **keywords: Any) -> Any:
        options, stream = keywords, None
        if "stream" in keywords:
            options = dict(keywords)
            stream = options.pop("stream")
        arrays: list[Any] = []
        signature = _signature((*arguments, *options.values()), arrays)
        key = signature, _invariance.thread.is_on, *options
        verdict = signature is not None and verdicts.get(key, True)
        if verdict is False or not can_compute(stream):
            return own(*arguments, **keywords)
        if verdict is True:
            lazy = own(*arguments, **keywords)
            if len(verdicts) >= _MAX_SIGNATURES:
                verdicts.clear()
            if not (isinstance(lazy, mx.array | list) and (key[1] or rule.wins(lazy, arrays))):
                verdicts[key] = False
                return lazy
            verdict = verdicts[key] = _Taken(_signature([lazy], []))
            del lazy  # which would keep MLX from reusing the memory of an input's inputs

        mx.eval(arrays)  # together, since each evaluation waits for MLX's thread
        strides = [memoryview(array).strides for array in arrays]
        known, shortcut = verdict.last
        if shortcut and strides == known:
            return shortcut.run(arrays)
        try:
            found, shortcut = with_shortcut(lambda: rule.compute(*arguments, **options), arrays)
        except (TypeError, ValueError) as error:
            _debug.log(_debug.PLANS, f"left to MLX: {error}")
            return own(*arguments, **keywords)
        if _signature([found], []) != verdict.results:
            _debug.log(_debug.PLANS, "left to MLX: our result has another shape or dtype")
            verdicts[key] = False
            return own(*arguments, **keywords)
        verdict.last = strides, shortcut
        return found

    return function


def can_compute(stream: Any) -> bool:
    """While `sk.compile` traces, steelkit's functions give stand-ins, which MLX's must not."""
    place = mx.default_device() if stream is None else getattr(stream, "device", stream)
    is_for_cpu = isinstance(place, mx.Device | mx.DeviceType) and place == mx.cpu
    return switch.is_on and is_for_cpu and dispatch.thread.tracer is None and not is_transforming()


def _signature(values: Iterable[Any], arrays: list[mx.array]) -> Hashable:
    """None if a value is of an unknown kind. The arrays among them are added to `arrays`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is mx.array:
            arrays.append(value)
            parts += value.dtype, value.shape
        elif kind in _OPTIONS:
            parts += kind, value
        elif kind in (tuple, list) and (inner := _signature(value, arrays)) is not None:
            parts += kind, inner
        else:
            return None
    return tuple(parts)
