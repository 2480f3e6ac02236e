"""The operator of a reduction or scan: traced, checked, and given types as a Fold."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit._arrays.library import Library
from steelkit._arrays.numpy_arrays import NUMPY
from steelkit._arrays.view import Operand, only_views
from steelkit._dtypes import DType
from steelkit._expr.trace import UNCHANGED, Op, Structure, Trace, flatten, structure_of, trace
from steelkit._expr.typing import Type, result_types, specialise, type_of
from steelkit._ops import checks
from steelkit._problems import Fold
from steelkit._stand_ins import has_stand_in

_FROZEN = frozenset({Op, type(None), bool, int, float, complex})


class Monoid(NamedTuple):
    """A Fold before it has types. A user's and a built-in one are made the same way."""

    prologue: Trace
    combine: Trace
    identity: Trace
    epilogue: Trace
    dtypes: tuple[DType | None, ...]  # of the results, where they are not left to the rule


class Typed(NamedTuple):
    """A Fold, and the dtypes whose real parts it works on."""

    fold: Fold
    carry: list[DType]
    results: list[DType]


@has_stand_in
def trace_monoid(
    name: str,
    structure: Structure,
    combine: Callable[..., Any],
    identity: Any,
    prologue: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
) -> Monoid:
    """The Monoid over inputs of the given structure. One that is made of Ops is traced once."""
    numbers = identity if type(identity) is tuple else (identity,)
    if dtype is None and _FROZEN.issuperset(map(type, (combine, prologue, epilogue, *numbers))):
        return _frozen(repr(identity), name, structure, combine, identity, prologue, epilogue, None)
    return trace_afresh(name, structure, combine, identity, prologue, epilogue, dtype)


@functools.lru_cache(maxsize=256)
def _frozen(identity_text: str, *arguments: Any) -> Monoid:
    """The text tells apart identities that are equal: 0, 0.0, -0.0 and False."""
    return trace_afresh(*arguments)


def trace_afresh(
    name: str,
    structure: Structure,
    combine: Callable[..., Any],
    identity: Any,
    prologue: Callable[..., Any] | None,
    epilogue: Callable[..., Any] | None,
    dtype: Any,
) -> Monoid:
    if structure == 0:
        raise ValueError(f"{name}: xs is an empty tuple; pass at least one array")
    if structure and structure > checks.MAX_WIDTH:
        raise checks.too_wide(f"{name}: xs has", structure)
    first = _trace_stage(name, "prologue", prologue, structure)
    carry = first.structure
    combined = checks.traced(name, "combine", combine, (carry, carry))
    check_structure(name, "combine returns", combined.structure, carry)
    check_structure(name, "identity is", structure_of(identity), carry)
    if not all(checks.is_number(x) or checks.is_complex(x) for x in flatten([identity])):
        raise ValueError(f"{name}: identity must be made of numbers, got {identity!r}")
    last = _trace_stage(name, "epilogue", epilogue, carry)

    dtypes = dtype if isinstance(dtype, tuple) else (dtype,) * len(last.outputs)
    if len(dtypes) != len(last.outputs):
        raise ValueError(f"{name}: dtype names {len(dtypes)} types for {len(last.outputs)} results")
    stored = tuple(checks.optional_dtype(name, each) for each in dtypes)
    return Monoid(first, combined, trace(lambda: identity, ()), last, stored)


def check_structure(name: str, what: str, found: Structure, carry: Structure) -> None:
    if found != carry:
        got, wanted = ("one value" if n is None else f"a tuple of {n}" for n in (found, carry))
        raise ValueError(
            f"{name}: {what} {got}, but must be {wanted}, like xs or what the prologue returns"
        )


def _trace_stage(
    name: str, role: str, function: Callable[..., Any] | None, structure: Structure
) -> Trace:
    """A prologue or epilogue takes each part as an argument. By default it changes nothing."""
    if function is None:
        return trace(UNCHANGED, (structure,))
    return checks.traced(name, role, function, (None,) * (structure or 1))


def specialise_monoid(monoid: Monoid, inputs: Sequence[Operand], library: Library = NUMPY) -> Fold:
    return type_monoid(monoid, inputs, library).fold


def type_monoid(monoid: Monoid, inputs: Sequence[Operand], library: Library) -> Typed:
    input_types = [type_of(operand) for operand in inputs]
    parts = (part for item in only_views(inputs) or inputs for part in item.dtype.parts)
    floats = {part for part in parts if part.is_float}
    default_float = DType.float64 if DType.float64 in floats else DType.float32

    def settle(kind: Type) -> DType:
        return default_float if kind.weak and kind.dtype.is_float else kind.dtype

    def stored(kind: Type) -> DType:
        """A float32 goes back to a half if all floating inputs were that half."""
        dtype = library.storable(settle(kind))
        return next((only for only in floats if floats == {only} and only.widened is dtype), dtype)

    carry = [settle(kind) for kind in _carry_types(monoid, input_types)]
    carry_types = [Type(dtype) for dtype in carry]
    kinds = zip(monoid.dtypes, result_types(monoid.epilogue, carry_types), strict=True)
    results = [named or stored(kind) for named, kind in kinds]
    fold = Fold(
        specialise(monoid.prologue, input_types, carry),
        specialise(monoid.combine, carry_types * 2, carry),
        specialise(monoid.identity, [], carry),
        specialise(monoid.epilogue, carry_types, results),
    )
    return Typed(fold, carry, results)


def _carry_types(monoid: Monoid, inputs: Sequence[Type]) -> list[Type]:
    """The prologue's types. A weak one, like the 0 of `(x, 0)`, is what `combine` makes of it.

    So is a real one that `combine` makes complex.
    """
    carry = result_types(monoid.prologue, inputs)
    has_complex = any(kind.dtype.is_complex for kind in carry)
    for _ in range(sum(kind.weak or has_complex for kind in carry)):
        pairs = zip(carry, result_types(monoid.combine, carry * 2), strict=True)
        combined = [new if old.weak or new.dtype.is_complex else old for old, new in pairs]
        if combined == carry:
            break
        carry = combined
    return carry
