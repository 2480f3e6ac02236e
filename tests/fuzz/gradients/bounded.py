"""A float64 tensor that knows how far a kernel's value may lie from it.

Autograd runs its own derivative formulas on these tensors, and each operation adds what rounding
in the kernel's precision may cost. So a gradient comes with its bound.

An infinite error leaves an element *open*: where a kernel may overflow, and where an operation
makes a NaN out of numbers, as 0 * inf does, since another formula need not. A bool whose error is
not 0 is in doubt.
"""

import functools
import math
from typing import NamedTuple

import torch
from support.numerics import CUMSUM_EPSILONS
from support.references import EXP_EPSILONS

ROUNDING_EPSILONS = 4  # for each operation, since a kernel's formula may take a few in its place
HEADROOM = 64  # a kernel may apply a constant factor, such as attention's scale, at another point
SATURATED = 800  # from here on, exp(-x) is 0 in every float type


class Precision(NamedTuple):
    epsilon: float
    tiny: float
    largest: float
    approximation: float = 0  # the relative error of approximate divisions and exponentials

    @property
    def underflow(self):
        """What an operation may lose, if a small intermediate of the kernel's is flushed."""
        return self.tiny / self.epsilon


class Bounded(torch.Tensor):
    @staticmethod
    def __new__(cls, value, error, precision):
        self = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype)
        self.value, self.precision = value.contiguous(), precision
        error = torch.as_tensor(error, dtype=torch.float64).nan_to_num(math.inf, math.inf)
        self.error = error.expand(value.shape).contiguous()
        return self

    def __repr__(self):
        return f"Bounded({self.value}, {self.error})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        name, options = operation.overloadpacket.__name__, options or {}
        first = next(x for x in _tensors(arguments) if isinstance(x, Bounded))
        if name in _MOVES:
            value, error = (operation(*_parts(arguments, x), **options) for x in ("value", "error"))
        elif name in _CONSTANTS:
            value, error = operation(*_parts(arguments, "value"), **options), 0
        else:
            balls = [_ball(x) if isinstance(x, torch.Tensor) else x for x in arguments]
            value, error = _RULES[name.removesuffix("_")](first.precision, *balls, **options)
        result = Bounded(value, error, first.precision)
        if name.endswith("_"):
            first.value, first.error = result.value, result.error
            return first
        return result

    # Autograd does not see these.
    magnitude = property(lambda self: _ball(self).size)
    is_open = property(lambda self: self.error.isinf())


class _Ball(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor

    @property
    def size(self):
        return _finite(self.value.abs())

    @property
    def is_zero(self):
        return (self.value == 0) & (self.error == 0)

    def may_be_zero(self, precision):
        return self.value.abs() <= self.error + precision.tiny


def _ball(x):
    if isinstance(x, Bounded | _Ball):
        return _Ball(x.value, x.error)
    x = x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64)
    return _Ball(x, torch.zeros(x.shape, dtype=torch.float64))


def _tensors(arguments):
    return [x for each in arguments for x in (each if isinstance(each, list) else [each])]


def _parts(x, part):
    if isinstance(x, list | tuple):
        return [_parts(each, part) for each in x]
    is_data = isinstance(x, torch.Tensor) and (isinstance(x, Bounded) or x.is_floating_point())
    return getattr(_ball(x), part) if is_data else x


def _finite(x):
    return x.nan_to_num(0, 0, 0)


def _open(condition, error):
    return torch.where(condition, math.inf, error)


def _are_small_integers(*balls):
    """Then arithmetic is exact in any order and precision, and a tie stays one."""
    return all(
        not x.error.any() and bool(((x.size <= 256) & (x.size.frac() == 0)).all()) for x in balls
    )


def _rounded(precision, value, error, size, epsilons, is_exact=False):
    """With the rounding of an operation whose terms add up to `size`."""
    rounding = epsilons * precision.epsilon * (size + error) + precision.underflow
    rounding = _open(size + error > precision.largest / HEADROOM, rounding)
    error = error + torch.where(torch.as_tensor(is_exact), 0, rounding)
    return _Ball(value, error.nan_to_num(math.inf, math.inf))


def _makes_nan(value, *balls):
    return functools.reduce(torch.logical_and, (~x.value.isnan() for x in balls), value.isnan())


def _negative(precision, x):
    return _Ball(-x.value, x.error)


def _add(precision, x, y):
    x, y = _ball(x), _ball(y)
    value, is_exact = x.value + y.value, _are_small_integers(x, y) or x.is_zero | y.is_zero
    error = _open(_makes_nan(value, x, y), x.error + y.error)
    return _rounded(precision, value, error, x.size + y.size, ROUNDING_EPSILONS, is_exact)


def _subtract(precision, x, y):
    return _add(precision, x, _negative(precision, _ball(y)))


def _multiply(precision, x, y):
    x, y = _ball(x), _ball(y)
    error = x.error * (y.size + y.error) + x.size * y.error
    for one, other in [(x, y), (y, x)]:
        error = _open(one.may_be_zero(precision) & ~other.value.isfinite(), error)
    is_exact = _are_small_integers(x, y) or x.is_zero | y.is_zero
    size = x.size * y.size
    return _rounded(precision, x.value * y.value, error, size, ROUNDING_EPSILONS, is_exact)


def _divide(precision, x, y):
    x, y = _ball(x), _ball(y)
    value = x.value / y.value
    size = torch.where(x.value.isfinite() & y.value.isfinite(), value.abs(), 0)
    error = _finite((x.error + size * y.error) / (y.value.abs() - y.error))
    is_open = y.may_be_zero(precision) | _makes_nan(value, x, y) | (x.error + y.error).isinf()
    is_open |= x.may_be_zero(precision) & y.value.isnan()
    epsilons = ROUNDING_EPSILONS + precision.approximation / precision.epsilon
    return _rounded(precision, value, _open(is_open, error), size, epsilons, x.is_zero)


def spread(function, value, error):
    """How far a monotonic function moves within the error of its argument."""
    result, found = function(value), _open(error.isinf(), torch.zeros_like(error))
    for moved in map(function, (value - error, value + error)) if error.any() else ():
        is_same = (moved == result) | (moved.isnan() & result.isnan())
        gap = (moved - result).abs().nan_to_num(math.inf, math.inf)
        found = found.maximum(torch.where(is_same, 0, gap))
    return result, found


def _stepwise(function):
    return lambda precision, x: spread(function, *x)


def _smooth(function, saturates=False):
    """A monotonic function, or a power: that moves furthest away from 0."""

    def rule(precision, x, *constants):
        value, error = spread(lambda each: function(each, *constants), *x)
        overflows = value.isinf() & x.value.isfinite()
        error = _open(_makes_nan(value, x) | overflows, error)
        epsilons = EXP_EPSILONS + precision.approximation / precision.epsilon
        is_exact = saturates and x.value.abs() - x.error > SATURATED
        return _rounded(precision, value, error, _finite(value.abs()), epsilons, is_exact)

    return rule


def _wave(function):
    def rule(precision, x):
        value = function(x.value)
        error = _open(_makes_nan(value, x), x.error)
        return _rounded(precision, value, error, _finite(value.abs()), EXP_EPSILONS)

    return rule


def _joint(function, least_size=0):
    """A function of two, with slopes of at most 1."""

    def rule(precision, x, y):
        value = function(x.value, y.value)
        size = _finite(value.abs()) + least_size
        error = x.error.maximum(y.error) if least_size else x.error + y.error
        return _rounded(precision, value, error, size, ROUNDING_EPSILONS)

    return rule


def _extremum(function):
    def rule(precision, x, y):
        value = function(x.value, y.value)
        ends = (function(x.value + side * x.error, y.value + side * y.error) for side in (-1, 1))
        error = torch.maximum(*(_finite((end - value).abs()) for end in ends))
        return value, _open((x.error + y.error).isinf(), error)

    return rule


def _sigmoid_backward(precision, gradient, y):
    """A slope under epsilon may be lost, as it is in 1 - y."""
    slope, error = _multiply(precision, y, _subtract(precision, 1, y))
    error = error + torch.where(y.error > 0, _finite(slope).clamp(max=precision.epsilon), 0)
    return _multiply(precision, gradient, _Ball(slope, error))


def _tanh_backward(precision, gradient, y):
    square = _multiply(precision, y, y)
    slope = _Ball(1 - square.value, torch.where(y.error > 0, square.error, 0))
    return _multiply(precision, gradient, slope)


def _matmul(precision, a, b):
    """Each addition may be off by half an epsilon of the sum of magnitudes."""
    value, size = a.value @ b.value, a.size @ b.size
    is_exact = _are_small_integers(a, b) and size <= 2**24
    # A GPU drops the last bits of a subnormal factor, and a bfloat16 dot instruction all of them.
    a_error, b_error = (x.error + x.size * (x.size < precision.tiny) for x in (a, b))
    error = a_error @ (b.size + b_error) + a.size @ b_error
    if not (a.value.isfinite().all() and b.value.isfinite().all()):
        meetings = (~a.value.isfinite()).double() @ b.may_be_zero(precision).double()
        meetings += a.may_be_zero(precision).double() @ (~b.value.isfinite()).double()
        error = _open(meetings > 0, error)
    is_exact = ((~a.is_zero).double() @ (~b.is_zero).double() == 0) | is_exact
    epsilons = a.value.shape[-1] / 2 + ROUNDING_EPSILONS
    return _rounded(precision, value, error, size, epsilons, is_exact)


def _summed(precision, add_up, x):
    value, error, size = map(add_up, (x.value, x.error, x.size))
    terms = add_up((~x.is_zero).double())
    epsilons = (terms / 2 + ROUNDING_EPSILONS).clamp(max=CUMSUM_EPSILONS)
    return _rounded(precision, value, error, size, epsilons, terms <= 1)


def _sum(precision, x, axes=None, keepdim=False):
    return _summed(precision, lambda part: part.sum(axes, keepdim), x)


def _scatter(precision, zeros, indices, x, accumulate, unsafe=False):
    assert accumulate and not zeros.value.any()
    scatter = functools.partial(torch.ops.aten.index_put, zeros.value, indices, accumulate=True)
    return _summed(precision, scatter, x)


def _comparison(function):
    def rule(precision, x, y):
        x, y = _ball(x), _ball(y)
        reach = x.error + y.error
        is_doubtful = reach.isinf() | ((reach > 0) & ((x.value - y.value).abs() <= reach))
        return function(x.value, y.value), is_doubtful.double()

    return rule


def _logic(function, decisive):
    def rule(precision, x, y):
        is_decided = [(each.value == decisive) & (each.error == 0) for each in (x, y)]
        error = torch.where(is_decided[0] | is_decided[1], 0, x.error + y.error)
        return function(x.value, y.value), error

    return rule


def _where(precision, condition, x, y):
    x, y = _ball(x), _ball(y)
    value, error = (torch.where(condition.value, *parts) for parts in zip(x, y, strict=True))
    either = (x.value - y.value).abs() + x.error + y.error
    return value, torch.where(condition.error > 0, either, error)


_MOVES = {
    *("detach", "clone", "view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "permute"),
    *("transpose", "t", "flip", "cat", "index", "slice", "slice_backward", "select"),
    *("select_backward", "alias"),
}
_CONSTANTS = {"zeros_like", "ones_like", "new_zeros", "new_empty_strided"}
_RULES = {
    "copy": lambda precision, target, x: x,
    "neg": _negative,
    "abs": lambda precision, x: (x.value.abs(), x.error),
    "add": _add,
    "sub": _subtract,
    "rsub": lambda precision, x, y: _subtract(precision, y, x),
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda precision, x: _divide(precision, 1, x),
    "mm": _matmul,
    "bmm": _matmul,
    "sum": _sum,
    "index_put": _scatter,
    "_index_put_impl": _scatter,
    "where": _where,
    "masked_fill": lambda precision, x, condition, fill: _where(precision, condition, fill, x),
    "bitwise_and": _logic(torch.logical_and, decisive=False),
    "bitwise_or": _logic(torch.logical_or, decisive=True),
    "bitwise_not": lambda precision, x: (~x.value, x.error),
    "isnan": lambda precision, x: (x.value.isnan(), x.error.isinf().double()),
    "sigmoid_backward": _sigmoid_backward,
    "tanh_backward": _tanh_backward,
    "hypot": _joint(torch.hypot),
    "logaddexp": _joint(torch.logaddexp, least_size=1),
    "floor": _stepwise(torch.floor),
    "sgn": lambda precision, x: (x.value.sign(), _open(x.value.isnan(), spread(torch.sign, *x)[1])),
    **{name: _comparison(getattr(torch, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _extremum(getattr(torch, name)) for name in ("maximum", "minimum")},
    **{name: _wave(getattr(torch, name)) for name in ("sin", "cos")},
    **{name: _smooth(getattr(torch, name), saturates=True) for name in ("sigmoid", "tanh", "erf")},
    **{
        name: _smooth(getattr(torch, name))
        for name in ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "pow")
    },
}
