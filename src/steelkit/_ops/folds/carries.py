"""From a Monoid to a Fold: the types of its carry and of its results.

A part of the carry is wide enough for all that can reach it: the prologue's value, what `combine`
makes of it, the identity, `initial`, and the result that it is stored as.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelkit._integers import clamp
from steelkit._ir.dtypes import DType, deciding, parse_dtype
from steelkit._ir.expr.composites import clip
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import BITWISE, COMPARISONS
from steelkit._ir.expr.trace import UNCHANGED, Trace, trace
from steelkit._ir.expr.typing import (
    GraphBuilder,
    Type,
    default_float,
    promote_all,
    result_types,
    specialise,
    type_of,
)
from steelkit._ir.library import Library
from steelkit._ir.problems import Fold
from steelkit._ir.view import Operand, only_views
from steelkit._ops.folds.laws import made_lawful
from steelkit._ops.folds.tracing import Monoid

_DIVIDING = {"floor_divide", "remainder", "truncated_remainder"}
_ON_INTEGERS = {*BITWISE, *_DIVIDING, "left_shift", "right_shift"}
_COMPARING = {"less", "less_equal", "maximum", "minimum"}
_CLIP = trace(clip, (None,) * 3)


class Typed(NamedTuple):
    fold: Fold
    seed: Graph  # from `initial` to a carry, or else the identity
    results: list[DType]  # a complex one is two of the Fold's outputs


def type_monoid(
    monoid: Monoid,
    inputs: Sequence[Operand],
    library: Library,
    initial: Sequence[Operand] = (),
    widens_first: bool = False,
) -> Typed:
    """If `widens_first`, that input counts as its dtype, but comes before it is rounded to it."""
    types, starts = [*map(type_of, inputs)], [*map(type_of, initial)]
    least_float = least_float_of(inputs, monoid.dtypes, starts)
    carry = _carry_types(monoid, types, starts, library, least_float)
    dtypes = [kind.dtype for kind in carry]
    kinds = zip(monoid.dtypes, result_types(monoid.epilogue, carry, least_float), strict=True)
    results = [dtype or stored_dtype(kind, types, library, least_float) for dtype, kind in kinds]
    if widens_first:
        types[0] = Type(types[0].dtype.widened)
    fold = Fold(
        specialise(monoid.prologue, types, dtypes, least_float),
        specialise(monoid.combine, carry * 2, dtypes, least_float),
        _starting_carry(monoid, monoid.identity, [], dtypes),
        specialise(monoid.epilogue, carry, results, least_float),
    )
    if not monoid.is_built_in:
        fold = made_lawful(fold, tuple(part for kind in types for part in kind.dtype.parts))
    if not initial:
        return Typed(fold, fold.identity, results)
    seed = _starting_carry(monoid, trace(UNCHANGED, (len(starts),)), starts, dtypes)
    return Typed(fold, seed, results)


def _floats_among(types: Sequence[Type]) -> set[DType]:
    parts = [part for kind in types if not kind.weak for part in kind.dtype.parts]
    return {dtype for dtype in deciding(parts) if dtype.is_float}


def least_float_of(
    inputs: Sequence[Operand], named: Sequence[DType | None], initial: Sequence[Type] = ()
) -> DType:
    """Beside floats, an `initial` that NumPy made in float64 is rounded to their type."""
    types = [*map(type_of, inputs)]
    arrays = types if only_views(inputs) else [Type(kind.dtype) for kind in types]
    starts = () if _floats_among(types) else initial
    return default_float([*(Type(dtype) for dtype in named if dtype), *arrays, *starts])


def stored_dtype(kind: Type, inputs: Sequence[Type], library: Library, least_float: DType) -> DType:
    """A float32 goes back to a half if all floating inputs were that half."""
    dtype, floats = library.storable(settled(kind, least_float).dtype), _floats_among(inputs)
    return next((only for only in floats if floats == {only} and only.widened is dtype), dtype)


def _carry_types(
    monoid: Monoid, inputs: list[Type], initial: list[Type], library: Library, least_float: DType
) -> list[Type]:
    def join(first: Type, second: Type) -> Type:
        return promote_all([first, second], least_float)

    def closed(carry: list[Type]) -> list[Type]:
        """Under `combine`. A type only ever widens, so this ends."""
        while True:
            made = result_types(monoid.combine, carry * 2, least_float, is_trial=True)
            if (joined := [*map(join, carry, made)]) == carry:
                return carry
            carry = joined

    carry = result_types(monoid.prologue, inputs, least_float)
    if monoid.widens:
        carry = [Type(library.sum_dtype(x.dtype)) if not x.weak else x for x in carry]
    for part, number in enumerate(_numbers(monoid.identity)):
        if isinstance(number, float) and math.isfinite(number) and number % 1:
            carry[part] = join(carry[part], Type(DType.float64, weak=True))
    # A weak part, like the 0 of `(x, 0)`, first takes the type that `combine` gives it.
    carry = closed([settled(kind, least_float) for kind in closed(carry)])

    wanted = list(carry)
    if monoid.epilogue == trace(UNCHANGED, (monoid.prologue.structure,)) and any(monoid.dtypes):
        integral = _parts_that_reach(monoid.combine, _ON_INTEGERS)
        for part, dtype in enumerate(monoid.dtypes):
            wanted[part] = _widened(wanted[part], dtype, part in integral)
    for part, start in enumerate(initial):
        if not wanted[part].dtype.is_inexact and (start.dtype.is_float or not start.weak):
            wanted[part] = _widened(wanted[part], start.dtype, is_integral=False)
    return carry if wanted == carry else closed(wanted)


def settled(kind: Type, least_float: DType) -> Type:
    return Type(least_float if kind.weak and kind.dtype.is_float else kind.dtype)


def _widened(kind: Type, other: DType | None, is_integral: bool) -> Type:
    """A type for the values of both, unless `combine` needs this part to be a bool or integer."""
    own = kind.dtype
    if other is None or (is_integral and own is DType.bool):
        return kind
    other = other.component.widened
    if own.is_complex:
        return promote_all([kind, Type(other)], own.component)
    # Unlike PyTorch, NumPy gives int32 and float32 a type that holds both.
    joined = parse_dtype(np.promote_types(own.numpy, other.numpy))
    if own.is_integer and joined.is_float and (is_integral or other.is_integer):
        return Type(own if own.bits == 64 else DType.int64)
    return Type(joined)


def _starting_carry(
    monoid: Monoid, start: Trace, inputs: list[Type], carry: Sequence[DType]
) -> Graph:
    """The identity or `initial`, in the carry's types.

    A Python number past its part's range saturates if `combine` compares that part, so that 1000
    stays above all bytes. Otherwise it wraps, as arithmetic does, and -1 has all its bits set.
    """
    builder, compared = GraphBuilder(), _parts_that_reach(monoid.combine, _COMPARING)
    values = builder.call(start, builder.inputs(inputs))
    for part in compared:
        if carry[part].is_inexact or not builder.common_type([values[part]]).weak:
            continue
        lowest, highest = carry[part].limits
        if isinstance(values[part], int | float):
            values[part] = clamp(values[part], lowest, highest)
        else:
            arguments: list[Any] = [values[part], lowest, min(highest, 2**63 - 1)]
            [values[part]] = builder.call(_CLIP, arguments)
    return builder.finish(values, carry)


def _numbers(identity: Trace) -> list[Any]:
    def apply(op: str, first: Any, second: Any) -> Any:
        return complex(first, second) if op == "complex" else first  # or a NumPy scalar's cast

    return identity.replay([], apply)


def _parts_that_reach(combine: Trace, ops: Collection[str]) -> set[int]:
    """The parts of the carry whose values, not just their comparisons, go into one of `ops`."""
    found: set[int] = set()

    def apply(op: str, *arguments: Any) -> set[int]:
        values = arguments[1:] if op == "where" else arguments
        parts = set().union(*(value for value in values if isinstance(value, set)))
        found.update(parts if op in ops else ())
        return set() if op in COMPARISONS or op == "cast" else parts

    combine.replay([{part} for part in range(len(combine.outputs))] * 2, apply)
    return found
