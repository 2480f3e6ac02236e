"""NumPy's ufuncs, on traced values."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from steelkit._ir.expr import composites
from steelkit._ir.expr.composites import maximum, minimum, where
from steelkit._ir.expr.primitives import PRIMITIVES
from steelkit._ir.expr.symbols import Symbol, apply, as_symbols


def _step(op: str) -> Callable[..., Symbol]:
    return functools.partial(apply, op)


def _logical(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: combine(x != 0, y != 0)


def _ignoring_nan(pick: Callable[[Any, Any], Symbol]) -> Callable[[Any, Any], Symbol]:
    return lambda x, y: where(x != x, y, where(y != y, x, pick(x, y)))


def _sign(x: Symbol) -> Symbol:
    # floor changes no value, but makes the slope 0 at 0 too.
    return apply("floor", where(x < 0, -where(x < 0, 1, x), where(x > 0, 1, x)))


def _ceil(x: Symbol) -> Symbol:
    return -apply("floor", -x)


_RULES: dict[Any, Callable[..., Any]] = {
    function: _step(op) for op, function in PRIMITIVES.items()
} | {
    np.floor_divide: _step("floor_divide"),
    np.remainder: _step("remainder"),
    np.fmod: _step("truncated_remainder"),
    np.power: _step("power"),
    np.left_shift: _step("left_shift"),
    np.right_shift: _step("right_shift"),
    np.conjugate: _step("conjugate"),
    np.real: _step("real"),
    np.imag: _step("imag"),
    np.angle: lambda z: apply("angle", z),
    np.greater: lambda x, y: apply("less", y, x),
    np.greater_equal: lambda x, y: apply("less_equal", y, x),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_xor: _logical(operator.xor),
    np.logical_not: lambda x: x == 0,
    np.fmax: _ignoring_nan(maximum),
    np.fmin: _ignoring_nan(minimum),
    np.positive: operator.pos,
    np.fabs: lambda x: abs(composites.floating(x)),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.sign: _sign,
    np.signbit: lambda x: apply("copysign", 1.0, x) < 0,
    np.heaviside: lambda x, y: where(x == 0, y, where(x > 0, 1.0, where(x < 0, 0.0, x))),
    np.ceil: _ceil,
    np.trunc: lambda x: where(x < 0, _ceil(x), apply("floor", x)),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == math.inf,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.logaddexp: composites.logaddexp,
    np.clip: composites.clip,
    np.where: where,
}


def apply_ufunc(
    function: Any, method: str, inputs: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    is_direct = any(isinstance(value, Symbol) for value in inputs)
    if function not in _RULES or method != "__call__" or options or not is_direct:
        raise TypeError(
            f"this use of numpy.{function.__name__} cannot be traced; write it with operators, "
            "sk.math, and elementwise NumPy functions called without keywords"
        )
    return _RULES[function](*as_symbols(inputs))
