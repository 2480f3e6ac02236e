"""Drawn user functions, on tensors."""

import math

import numpy as np
import torch
from support.numerics import is_float
from support.references import Clamped

from fuzz import estimates
from fuzz.functions import Applied, Argument, Cast, Where
from fuzz.gradients import steps


def _remainder(x, y):
    """The quotient is a step function, so it gets no gradient."""
    quotient = (x / y).detach().floor()
    if not (x.error.any() or y.error.any()):  # the division may round, but `%` does not
        exact = torch.div(x.value, y.value, rounding_mode="floor")
        is_small = (exact.abs() < 2**20) & ~quotient.is_open
        quotient = torch.where(is_small, exact, quotient)
    return x - quotient * y


def _relu(x):
    return torch.where(x <= 0, 0, x)


def _gated(gate):
    return lambda x: torch.where(x == -math.inf, 0, x * gate(x))


# By the name of a function. The others are PyTorch's of that name.
FORMULAS = {
    "truediv": torch.div,
    "mod": _remainder,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "relu": _relu,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "silu": _gated(torch.sigmoid),
    "gelu": _gated(lambda x: (1 + (x * math.sqrt(0.5)).erf()) * 0.5),
    "gelu_tanh": _gated(lambda x: (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()),
    "softplus": lambda x: steps.logaddexp(x, torch.zeros_like(x)),
    "logaddexp": steps.logaddexp,
    "hypot": steps.hypot,
}


class Indexed:
    """An operand of attention's functions."""

    def __init__(self, tape, array):
        self._leaf = tape[array]
        self._places = Clamped(np.arange(array.size).reshape(array.shape))

    def __getitem__(self, indices):
        return self._leaf.reshape(-1)[torch.tensor(self._places[indices])]


def evaluate(tape, expression, values):
    """`values` has tensors for floats, and arrays, Estimates or numbers for all else."""
    if not is_float(expression.dtype):
        return _estimate(tape, expression, values)
    match expression:
        case Argument(position) if isinstance(values[position], torch.Tensor):
            return values[position]
        case Cast(argument, target):
            return _as(target, tape, argument, values)
        case Where(condition, branches):
            is_true = tape.condition(_estimate(tape, condition, values))
            x, y = (
                _as(expression.dtype, tape, branch, taken(is_taken, values))
                for branch, is_taken in zip(branches, (is_true, ~is_true), strict=True)
            )
            return torch.where(is_true, x, y)
        case Applied(operation, arguments, common):
            name = operation.function.__name__
            formula = FORMULAS.get(name) or getattr(torch, name)
            return formula(*(_as(common, tape, x, values) for x in arguments))
    return tape.constant(_estimate(tape, expression, values))


def taken(condition, values):
    return [steps.only_where(condition, x) if isinstance(x, torch.Tensor) else x for x in values]


def _as(dtype, tape, expression, values):
    if expression.is_weak or not is_float(expression.dtype):
        return tape.constant(estimates.cast(_estimate(tape, expression, values), dtype))
    value = evaluate(tape, expression, values)
    is_narrower = np.dtype(dtype).itemsize < expression.dtype.itemsize
    return steps.cast(value, dtype) if is_narrower else value


def _estimate(tape, expression, values):
    values = [
        steps.estimate_of(x, np.float64) if isinstance(x, torch.Tensor) else x for x in values
    ]
    return expression.estimate(values, approximates=tape.precision.approximation > 0)


def arguments(tape, operands):
    return [tape[x] if isinstance(x, np.ndarray) and is_float(x.dtype) else x for x in operands]


def apply(tape, function, values, dtype=None):
    """The results of a drawn function, which are tensors if they or `dtype` are floats."""
    if dtype is None:
        return [evaluate(tape, result, values) for result in function.results]
    return [_as(dtype, tape, result, values) for result in function.results]
