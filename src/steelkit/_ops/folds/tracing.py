"""The operator of a reduction or scan, traced and checked. `carries` gives it types."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import (
    UNCHANGED,
    FrozenFunction,
    Structure,
    Trace,
    flatten,
    structure_of,
    trace,
)
from steelkit._ops import checks

_FROZEN = frozenset({FrozenFunction, type(None), bool, int, float, complex})


class Monoid(NamedTuple):
    """A Fold before it has types. A user's and a built-in one are made the same way."""

    prologue: Trace
    combine: Trace
    identity: Trace
    epilogue: Trace
    dtypes: tuple[DType | None, ...]  # of the results, where they are not left to the rule
    widens: bool = False  # integers, as `sum` does
    is_built_in: bool = False  # so its laws need no trial, and it commutes


def trace_monoid(
    name: str,
    structure: Structure,
    combine: Callable[..., Any],
    identity: Any,
    prologue: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
) -> Monoid:
    """The Monoid over inputs of the given structure. Frozen functions are traced only once."""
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

    stored = checks.result_dtypes(name, dtype, len(last.outputs))
    widens = combine is np.add or combine is np.multiply
    return Monoid(first, combined, trace(lambda: identity, ()), last, stored, widens)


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
