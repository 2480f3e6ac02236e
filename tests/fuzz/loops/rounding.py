"""Python's numbers, with a bound on what a kernel's finite types may do to them.

A float is rounded at each step, in the precision of the call's arrays. An integer is exact, unless
it leaves the range of the arrays that it came from: then it may wrap, and its error is infinite.
"""

import math
import operator
import types

import numpy as np

EPSILONS = 4  # for each step: a kernel groups them otherwise, and rounds constants too
FUNCTION_EPSILONS = 8
LARGEST, SMALLEST = 1e30, 1e-30  # float32 has little room beyond


def _logaddexp(x, y):
    return max(x, y) + math.log1p(math.exp(-abs(x - y)))


ON_NUMBERS = types.SimpleNamespace(
    where=lambda condition, x, y: x if condition else y,
    maximum=max,
    minimum=min,
    sqrt=math.sqrt,
    tanh=math.tanh,
    hypot=math.hypot,
    logaddexp=_logaddexp,
)


class Number:
    __slots__ = ("epsilon", "error", "is_whole", "limits", "value")

    def __init__(self, value, error=0, epsilon=0, limits=None, is_whole=False):
        """`is_whole` is for a float from an array of whole numbers, whose sums do not round."""
        if isinstance(value, float):
            limits = None
        else:
            lowest, highest = limits or (-(2**63), 2**63 - 1)
            error, is_whole = error if lowest <= value <= highest else math.inf, True
        self.value, self.epsilon, self.limits, self.is_whole = value, epsilon, limits, is_whole
        self.error = math.inf if math.isnan(error) else error

    def as_float(self, epsilon):
        is_kept = isinstance(self.value, float) or abs(self.value) <= 2**24
        error = self.error if is_kept else self.error + epsilon * abs(self.value)
        return Number(float(self.value), error, epsilon, is_whole=self.is_whole)


def _number(x, epsilon):
    if isinstance(x, Number):
        return x
    is_kept = isinstance(x, int) or float(np.float32(x)) == x
    return Number(x, 0 if is_kept else epsilon * abs(x), is_whole=x % 1 == 0)


def _met(*values, as_floats=False):
    """The values as Numbers, all floats if one is, and what a result inherits from them."""
    epsilon = max(getattr(x, "epsilon", 0) for x in values)
    numbers = [_number(x, epsilon) for x in values]
    if as_floats or any(isinstance(x.value, float) and math.isfinite(x.value) for x in numbers):
        numbers = [x.as_float(epsilon) for x in numbers]
    ranges = [x.limits for x in numbers if x.limits]
    limits = (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None
    return *numbers, {"epsilon": epsilon, "limits": limits}


def _rounded(value, error, size, inherited, is_whole=False, epsilons=EPSILONS):
    is_whole = is_whole and size < 2**22
    if isinstance(value, float) and not is_whole:
        error += epsilons * inherited["epsilon"] * size + SMALLEST if size < LARGEST else math.inf
    return Number(value, error, **inherited, is_whole=is_whole)


def _additive(function):
    def step(x, y):
        x, y, inherited = _met(x, y)
        size, is_whole = abs(x.value) + abs(y.value), x.is_whole and y.is_whole
        return _rounded(function(x.value, y.value), x.error + y.error, size, inherited, is_whole)

    return step


def _multiply(x, y):
    x, y, inherited = _met(x, y)
    value, error = x.value * y.value, x.error * (abs(y.value) + y.error) + abs(x.value) * y.error
    return _rounded(value, error, abs(value), inherited, x.is_whole and y.is_whole)


def _divide(x, y):
    x, y, inherited = _met(x, y, as_floats=True)
    value, room = x.value / y.value, abs(y.value) - y.error
    error = (x.error + abs(value) * y.error) / room if room > 0 else math.inf
    return _rounded(value, error, abs(value), inherited)


def _with_jumps(function):
    """`//` or `%`, by an exact constant."""

    def step(x, y):
        x, y, inherited = _met(x, y)
        may_jump = x.error and (x.value - x.error) // y.value != (x.value + x.error) // y.value
        value, error = function(x.value, y.value), math.inf if may_jump else x.error
        return _rounded(value, error, abs(value), inherited, x.is_whole and y.is_whole)

    return step


def _comparison(function):
    def step(x, y):
        x, y, inherited = _met(x, y)
        reach = x.error + y.error
        is_doubtful = reach and not abs(x.value - y.value) > reach
        return Number(function(x.value, y.value), is_doubtful and math.inf, inherited["epsilon"])

    return step


def _where(condition, x, y):
    x, y, _, inherited = _met(x, y, condition)
    value, error = (x.value, x.error) if condition.value else (y.value, y.error)
    return Number(value, error + condition.error, **inherited, is_whole=x.is_whole and y.is_whole)


def _extremum(function):
    def step(x, y):
        x, y, inherited = _met(x, y)
        winner = x if function(x.value, y.value) == x.value else y
        is_clear = abs(x.value - y.value) > x.error + y.error
        error = winner.error if is_clear else max(x.error, y.error)
        return Number(winner.value, error, **inherited, is_whole=x.is_whole and y.is_whole)

    return step


def _function(function, moved, least_size=0):
    """`moved` is how far it goes when its arguments move by their errors."""

    def step(*values):
        *xs, inherited = _met(*values, as_floats=True)
        value, error = function(*(x.value for x in xs)), moved(*xs)
        size = abs(value) + least_size
        return _rounded(value, error, size, inherited, epsilons=FUNCTION_EPSILONS)

    return step


def _moved_root(x):
    return math.sqrt(x.value + x.error) - math.sqrt(max(x.value - x.error, 0))


def _moved_log_sum(x, y):
    return max(x.error, y.error) if x.value > -LARGEST else y.error


WITH_BOUNDS = types.SimpleNamespace(
    where=_where,
    maximum=_extremum(max),
    minimum=_extremum(min),
    sqrt=_function(math.sqrt, _moved_root),
    tanh=_function(math.tanh, lambda x: x.error),
    hypot=_function(math.hypot, lambda x, y: x.error + y.error),
    logaddexp=_function(_logaddexp, _moved_log_sum, least_size=1),
)

_ARITHMETIC = {
    "add": _additive(operator.add),
    "sub": _additive(operator.sub),
    "mul": _multiply,
    "truediv": _divide,
    "floordiv": _with_jumps(operator.floordiv),
    "mod": _with_jumps(operator.mod),
}
for name, step in _ARITHMETIC.items():
    setattr(Number, f"__{name}__", step)
    setattr(Number, f"__r{name}__", lambda y, x, step=step: step(x, y))
for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{name}__", _comparison(getattr(operator, name)))
Number.__abs__ = lambda x: Number(abs(x.value), x.error, x.epsilon, x.limits, x.is_whole)
