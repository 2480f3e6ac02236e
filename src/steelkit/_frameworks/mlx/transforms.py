"""Calls on MLX arrays. `mx.grad` must be told of each: to it, what a kernel wrote is a constant."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx

from steelkit._frameworks.dispatch import Watcher
from steelkit._ops.pullback import pullback_of
from steelkit._runtime.program import Call, Program, build, errors_of, kept_for


def watcher(arguments: Sequence[Any]) -> Watcher:
    return _run


def _run(call: Call) -> Any:
    inputs, runner = kept_for(call, _Runner)
    return runner.run(inputs)


class _Runner:
    """For the calls that have one signature, whether their arrays are being traced or not."""

    def __init__(self, call: Call, inputs: Sequence[Any]) -> None:
        self._call = call.with_inputs(inputs).without_arrays()
        self._places = [at for at, x in enumerate(inputs) if isinstance(x, mx.array)]
        self._floats = [at for at in self._places if mx.issubdtype(inputs[at].dtype, mx.inexact)]
        self._program: Program | None = None

    def run(self, inputs: list[Any]) -> Any:
        if wanted := _traced_among(inputs, self._floats):
            return _record(self._call.with_inputs(inputs), self._places, wanted)
        return self.compute(inputs)

    def compute(self, inputs: list[Any]) -> Any:
        if self._program is None:
            with errors_of(self._call.name):
                self._program = build(self._call, inputs)
        return self._program.run(inputs)


def _traced_among(inputs: Sequence[Any], places: Sequence[int]) -> tuple[int, ...]:
    """Those that may need a gradient. MLX asks for all, and counts on laziness to drop the rest."""
    if not _tracers_show():
        return tuple(places)
    if not places or not _has_tracer([inputs[at] for at in places]):
        return ()
    return tuple(at for at in places if _has_tracer([inputs[at]]))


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


def _record(call: Call, places: Sequence[int], wanted: tuple[int, ...]) -> Any:
    pullback = pullback_of(call, wanted)
    # The arrays come back from MLX's graph. The caller's own may have been assigned to by then.
    others = call.without_arrays().inputs

    def inputs_with(arrays: Sequence[mx.array]) -> list[Any]:
        given = dict(zip(places, arrays, strict=True))
        return [given.get(at, other) for at, other in enumerate(others)]

    @mx.custom_function
    def forward(arrays: list[mx.array]) -> list[mx.array]:
        inputs, runner = kept_for(pullback.forward(inputs_with(arrays)), _Runner)
        return list(runner.compute(inputs))

    @forward.vjp
    def backward(arrays: Any, gradients: Any, outputs: Any) -> list[mx.array]:
        values = [*inputs_with(arrays), *outputs]
        found = pullback.backward([values[at] for at in pullback.saved], gradients).run()
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place[at] if at in wanted else mx.zeros_like(values[at]) for at in places]

    @forward.jvp
    def refuse_forward_mode(*_: Any) -> NoReturn:
        raise ValueError(f"{call.name}: mx.jvp is not supported; use mx.grad or mx.vjp")

    outputs: Any = forward([call.inputs[at] for at in places])
    return pullback.results(outputs)
