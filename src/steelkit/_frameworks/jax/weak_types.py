"""JAX's weakly typed arrays, which promote as the Python numbers that they were made from.

`jnp.full(3, 2.0)` is one, and so is a number that was passed to a jitted function.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from steelkit._ir.dtypes import parse_dtype
from steelkit._ops.op import Call, Op
from steelkit._runtime.builder import Builder


def without_weak_types(call: Call) -> Call:
    """A Call that gives the dtypes that JAX's rules do, whether its arrays are weak or not."""
    op, arrays, operands, _ = call
    if not any(map(_is_weak, call.inputs)):
        return call
    if arrays:
        matrices = arrays[: op.promoted]
        call = call._replace(arrays=[*_promoted(matrices), *arrays[len(matrices) :]])
    elif any(isinstance(x, jax.Array) and not x.weak_type for x in operands[: op.promoted]):
        call = call._replace(op=_Marked(op.name, op, tuple(map(_is_weak, operands))))
    return call.with_inputs(_with_complex_numbers_rounded(op, call.inputs))


def _is_weak(argument: Any) -> bool:
    return isinstance(argument, jax.Array) and argument.weak_type


def _is_complex_number(argument: Any) -> bool:
    return _is_weak(argument) and argument.ndim == 0 and jnp.iscomplexobj(argument)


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


def _with_complex_numbers_rounded(op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
    """As Python's are outside `jax.jit`."""
    numbers = [at for at, x in enumerate(inputs) if _is_complex_number(x)]
    if not numbers:
        return inputs
    strong = (x if isinstance(x, jax.Array) and not x.weak_type else None for x in inputs)
    dtype = op.complex_number_dtype([x if x is None else parse_dtype(x.dtype) for x in strong])
    return [x.astype(dtype.numpy) if at in numbers else x for at, x in enumerate(inputs)]


@dataclass(frozen=True)
class _Marked(Op):
    """An Op with some operands marked as weak. Like Python's numbers, they are not rounded."""

    name: str
    op: Op
    marks: tuple[bool, ...]

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        pairs = zip(operands, self.marks, strict=True)
        self.op.lower(
            builder, arrays, [replace(x, is_weak=True) if mark else x for x, mark in pairs]
        )
