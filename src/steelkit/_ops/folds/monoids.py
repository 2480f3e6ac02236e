"""The built-in reductions and scans, written as a user would write them.

Each function here takes the array's library, its dtype and the caller's `dtype=`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.composites import (
    add_exponentials,
    exp,
    floating,
    gap_between,
    log,
    logaddexp,
    maximum,
    minimum,
    where,
)
from steelkit._ir.expr.symbols import apply, cast
from steelkit._ir.library import Library
from steelkit._ops.folds.tracing import Monoid, trace_monoid

BuiltIn: TypeAlias = Callable[[Library, DType, DType | None], Monoid]


def _monoid(*parts: Any, **more: Any) -> Monoid:
    return trace_monoid("built-in", None, *parts, **more)._replace(is_built_in=True)


def _in_type(combine: Callable[..., Any], identity: Any, dtype: DType) -> Monoid:
    return _monoid(combine, identity, prologue=lambda x: cast(x, dtype), dtype=dtype)


def add(library: Library, given: DType, named: DType | None) -> Monoid:
    return _in_type(operator.add, 0, named or library.sum_dtype(given))


def multiply(library: Library, given: DType, named: DType | None) -> Monoid:
    return _in_type(operator.mul, 1, named or library.sum_dtype(given))


def least(library: Library, given: DType, named: DType | None) -> Monoid:
    return _monoid(minimum, given.limits[1])


def greatest(library: Library, given: DType, named: DType | None) -> Monoid:
    return _monoid(maximum, given.limits[0])


def every(library: Library, given: DType, named: DType | None) -> Monoid:
    return _in_type(operator.and_, True, DType.bool)


def some(library: Library, given: DType, named: DType | None) -> Monoid:
    return _in_type(operator.or_, False, DType.bool)


def add_exponentials_smoothly(x: Any, y: Any) -> Any:
    """`add_exponentials`, a little slower, with a derivative that is right at equal peaks."""
    x_leads = x[0] > y[0]
    peak, leading = (where(x_leads, *pair) for pair in zip(x, y, strict=True))
    lower, trailing = (where(x_leads, *pair) for pair in zip(y, x, strict=True))
    return peak, leading + trailing * exp(gap_between(lower, peak))


def _exponentials(given: DType, epilogue: Callable[..., Any], dtype: Any) -> Monoid:
    """A peak is real. The imaginary part of an element turns its total."""

    def prologue(x: Any) -> Any:
        return floating(x), 1.0

    def complex_prologue(x: Any) -> Any:
        return x.real, apply("complex", apply("cos", x.imag), apply("sin", x.imag))

    if given.is_complex:
        return _monoid(add_exponentials_smoothly, (-math.inf, 0), complex_prologue, epilogue, dtype)
    return _monoid(add_exponentials, (-math.inf, 0), prologue, epilogue, dtype)


def log_add_exp(library: Library, given: DType, named: DType | None) -> Monoid:
    return _exponentials(given, lambda peak, total: peak + log(total), named)


def in_logarithms(stored: DType) -> Monoid:
    """The same for real numbers, with the result itself as the carry."""
    return _monoid(logaddexp, -math.inf, dtype=stored)


def both_extrema(given: DType) -> Monoid:
    def combine(x: Any, y: Any) -> Any:
        return minimum(x[0], y[0]), maximum(x[1], y[1])

    return _monoid(combine, given.limits[::-1], lambda x: (x, x))


def place_of_extremum(given: DType, is_greatest: bool, places: DType, stored: DType) -> Monoid:
    """Of elements and their places. Equals are told apart by place, so it commutes."""

    def combine(x: Any, y: Any) -> Any:
        (earlier, here), (later, there) = x, y
        wins, ties = later > earlier if is_greatest else later < earlier, later == earlier
        if given.is_float:
            is_nan = later != later
            wins, ties = wins | (is_nan & (earlier == earlier)), ties | is_nan
        wins = wins | (ties & (there < here))
        return where(wins, later, earlier), where(wins, there, here)

    identity = given.limits[not is_greatest], places.limits[1]
    monoid = trace_monoid("built-in", 2, combine, identity, None, lambda _, place: place, stored)
    return monoid._replace(is_built_in=True)
