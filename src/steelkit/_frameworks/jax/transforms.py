"""What JAX's transforms must know of a call: its gradient, and how it varies over a mesh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from steelkit import _invariance
from steelkit._frameworks.arguments import library_name, without_arrays
from steelkit._frameworks.jax.arrays import JAX
from steelkit._frameworks.jax.custom_calls import CustomCall
from steelkit._frameworks.jax.weak_types import without_weak_types
from steelkit._frameworks.plain import kept_for, on_views, pullback_of
from steelkit._frameworks.runner import Runner
from steelkit._ops.checks import errors_of
from steelkit._ops.op import OMITTED, Call
from steelkit._ops.pullback import Pullback


def run(call: Call) -> Any:
    inputs, runner = kept_for(without_weak_types(call), _Runner.make)
    return runner.run(inputs)


class _Runner(Runner):
    def traced_among(self, inputs: list[Any]) -> tuple[int, ...]:
        return tuple([at for at, x in enumerate(inputs) if isinstance(x, Tracer)])

    def record(self, call: Call, traced: tuple[int, ...]) -> Any:
        arrays = [_unsharded(x) if library_name(type(x)) else None for x in call.inputs]
        # Under shard_map, this cast sums the gradient of what the devices share.
        return _differentiable(
            _Outline(without_arrays(call), _invariance.is_on()), _varying_like(arrays, arrays)
        )

    def prepare(self, call: Call) -> Callable[[list[Any]], Any]:
        with errors_of(call.op.name):
            return CustomCall(on_views(call, JAX))


@dataclass(frozen=True, eq=False)
class _Outline:
    """The inputs of a Call that JAX does not see. It sees the arrays, with None for the others."""

    call: Call
    is_invariant: bool  # JAX may ask for the forward pass after the `with` has ended

    def filled(self, arrays: Sequence[Any]) -> Call:
        pairs = zip(self.call.inputs, arrays, strict=True)
        # A transform passes on the NumPy arrays that it was given.
        inputs = [x if array is None else jnp.asarray(array) for x, array in pairs]
        return self.call.with_inputs(inputs)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    pullback: Pullback


def _primal(outline: _Outline, arrays: Sequence[Any]) -> Any:
    inputs, runner = kept_for(outline.filled(arrays), _Runner.make)
    return _varying_like(runner.compute(inputs), arrays)


def _forward(outline: _Outline, primals: Sequence[CustomVJPPrimal | None]) -> tuple[Any, Any]:
    call = outline.filled([primal and primal.value for primal in primals])
    wanted = tuple(at for at, x in enumerate(primals) if x and x.perturbed and _is_inexact(x.value))
    with _invariance.as_it_was(outline.is_invariant):
        pullback = pullback_of(call, wanted)
        outputs = run(pullback.forward(call.inputs))
    values = [*call.inputs, *outputs]
    saved = {at: values[at] for at in pullback.saved if library_name(type(values[at]))}
    return pullback.results(outputs), (_Static(pullback), saved)


def _backward(outline: _Outline, kept: Any, cotangents: Any) -> tuple[list[Any]]:
    (static, arrays), inputs = kept, outline.call.inputs
    pullback, found = static.pullback, [None] * len(inputs)
    gradients = [
        OMITTED if isinstance(x, SymbolicZero) or not _is_inexact(x) else _conjugated(x)
        for x in (cotangents if isinstance(cotangents, tuple) else [cotangents])
    ]
    if pullback.wanted and any(gradient is not OMITTED for gradient in gradients):
        gradients += [OMITTED] * (len(pullback.outputs) - len(gradients))
        saved = [jnp.asarray(arrays[at]) if at in arrays else inputs[at] for at in pullback.saved]
        results = run(pullback.backward(saved, gradients))
        for at, gradient in zip(pullback.wanted, results, strict=True):
            found[at] = _conjugated(gradient)
    return (found,)


_differentiable = jax.custom_vjp(_primal, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


def _conjugated(gradient: Any) -> Any:
    """JAX's gradient of a complex array is the conjugate of a Pullback's."""
    return jnp.conj(gradient) if jnp.iscomplexobj(gradient) else jnp.asarray(gradient)


def _unsharded(array: Any) -> Any:
    """On a mesh of one device an array's type may still be sharded, and its gradient's must be."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))


def _varying_like(tree: Any, models: Sequence[Any]) -> Any:
    """Marked as differing along each axis of a `shard_map` along which one of `models` does."""

    def varying(array: Any) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying  # type: ignore[no-any-return]

    axes = frozenset().union(*(varying(model) for model in models if model is not None))
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree)
