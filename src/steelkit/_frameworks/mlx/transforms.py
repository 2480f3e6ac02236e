"""Calls on MLX arrays. Unless it is given their gradients, `mx.grad` takes results as constants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mlx.core as mx

from steelkit._frameworks.arguments import without_arrays
from steelkit._frameworks.mlx.probe import is_transforming
from steelkit._frameworks.mlx.tracers import may_have_tracer
from steelkit._frameworks.plain import kept_for, program_for, pullback_of
from steelkit._frameworks.runner import Runner
from steelkit._ops.op import Call


def run(call: Call) -> Any:
    inputs, runner = kept_for(call, _Runner.make)
    return runner.run(inputs)


class _Runner(Runner):
    @functools.cached_property
    def _floats(self) -> tuple[int, ...]:
        return tuple([at for at, dtype in enumerate(self.dtypes) if dtype and dtype.is_inexact])

    def traced_among(self, inputs: list[Any]) -> tuple[int, ...]:
        """MLX asks for the gradients of all inputs, and counts on laziness to drop the needless."""
        if not self._floats or not is_transforming():
            return ()
        return tuple(at for at in self._floats if may_have_tracer([inputs[at]]))

    def record(self, call: Call, traced: tuple[int, ...]) -> Any:
        return _record(call, traced)

    def prepare(self, call: Call) -> Callable[[list[Any]], Any]:
        return program_for(call).run


def _record(call: Call, wanted: tuple[int, ...]) -> Any:
    places = [at for at, x in enumerate(call.inputs) if isinstance(x, mx.array)]
    pullback = pullback_of(call, wanted)
    # The arrays come back from MLX's graph. The caller's own may have been assigned to by then.
    others = without_arrays(call).inputs

    def inputs_with(arrays: Sequence[mx.array]) -> list[Any]:
        given = dict(zip(places, arrays, strict=True))
        return [given.get(at, other) for at, other in enumerate(others)]

    @mx.custom_function
    def forward(arrays: list[mx.array]) -> list[mx.array]:
        inputs, runner = kept_for(pullback.forward(inputs_with(arrays)), _Runner.make)
        return list(runner.compute(inputs))

    @forward.vjp
    def backward(arrays: Any, gradients: Any, outputs: Any) -> list[mx.array]:
        values = [*inputs_with(arrays), *outputs]
        found = run(pullback.backward([values[at] for at in pullback.saved], gradients))
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place[at] if at in wanted else mx.zeros_like(values[at]) for at in places]

    @forward.jvp
    def refuse_forward_mode(*_: Any) -> NoReturn:
        raise ValueError(f"{pullback.name}: mx.jvp is not supported; use mx.grad or mx.vjp")

    outputs: Any = forward([call.inputs[at] for at in places])
    return pullback.results(outputs)
