"""JAX's weakly typed arrays, which promote as the Python numbers that they were made from.

`jnp.full(3, 2.0)` is one, and so is a number that was passed to a jitted function.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from steelkit._frameworks.options import option
from steelkit._ops.attention import ops as attention
from steelkit._ops.folds import reductions, scans
from steelkit._ops.gathered import ops as gathered
from steelkit._ops.products import ops as products
from steelkit._ops.quantized import ops as quantized
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import Call, State

# How many of a call's first arrays decide its result's dtype. Masks and operands never do.
_MATRICES: dict[State, int] = {
    products.state_product: 2,
    products.state_addmm: 2,
    gathered.state_gathered: 2,
    gathered.state_segmented: 2,
    attention.state_attention: 3,
    quantized.state_dequantize: 3,
    quantized.state_packed_product: 4,
}


def without_weak_types(call: Call) -> Call:
    """A Call that gives the dtypes that JAX's rules do, whether its arrays are weak or not."""
    if not any(map(_is_weak, call.inputs)):
        return call
    if count := _MATRICES.get(call.state):
        call = call._replace(arrays=[*_promoted(call.arrays[:count]), *call.arrays[count:]])
    elif call.state in (reductions.state_reduction, scans.state_scan):
        count = option(call, "input_count") if call.state is scans.state_scan else None
        if any(isinstance(x, jax.Array) and not x.weak_type for x in call.operands[:count]):
            call = call._replace(state=_Marking(call.state, tuple(map(_is_weak, call.operands))))
    return call.with_inputs([*map(_narrowed, call.inputs)])


def _is_weak(argument: Any) -> bool:
    return isinstance(argument, jax.Array) and argument.weak_type


def _promoted(matrices: Sequence[Any]) -> Sequence[Any]:
    """As in JAX's own products, a weak float is rounded to the others' dtype."""
    if not all(isinstance(x, jax.Array) for x in matrices):
        return matrices
    return [
        x.astype(jnp.result_type(*filter(_is_inexact, matrices)))
        if x.weak_type and _is_inexact(x)
        else x
        for x in matrices
    ]


def _is_inexact(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _narrowed(argument: Any) -> Any:
    """A complex number is complex64, as it is outside `jax.jit`."""
    is_wide = _is_weak(argument) and argument.dtype == jnp.complex128
    return argument.astype(jnp.complex64) if is_wide else argument


@dataclass(frozen=True)
class _Marking:
    """States a fold with some operands marked as weak. They are not rounded, as no number is."""

    state: State
    marks: tuple[bool, ...]

    def __call__(
        self, builder: Builder, arrays: Any, operands: Sequence[Any], *options: Hashable
    ) -> None:
        pairs = zip(operands, self.marks, strict=True)
        marked = [replace(x, is_weak=True) if mark else x for x, mark in pairs]
        self.state(builder, arrays, marked, *options)
