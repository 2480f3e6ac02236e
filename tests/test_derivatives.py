"""The derivative of every operation that a user function can hold."""

import numpy as np
import pytest
import torch
from numerics import assert_close, assert_equal, epsilon

import steelkit as sk
from steelkit._dtypes import DType, parse_dtype
from steelkit._expr.derivatives import RULES, pull_back
from steelkit._expr.evaluate import evaluate
from steelkit._expr.expressions import constant, parameters, to_graph
from steelkit._expr.primitives import ARITHMETIC, FLOATING
from steelkit._expr.symbols import MAX_STEPS
from steelkit._expr.trace import trace
from steelkit._expr.typing import Type, specialise

F = torch.nn.functional

AS_IN_PYTORCH = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt tanh erf sin cos tan arcsin arccos arctan sinh
    cosh arcsinh arccosh arctanh floor ceil trunc sign abs negative square reciprocal sigmoid relu
"""
BINARY_AS_IN_PYTORCH = """
    add subtract multiply divide maximum minimum fmax hypot arctan2 logaddexp
    copysign fmod remainder
"""

# By their names in sk.math or NumPy.
UNARY = {
    **{name: getattr(torch, name) for name in AS_IN_PYTORCH.split()},
    "rint": torch.round,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": F.softplus,
}
BINARY = {
    **{name: getattr(torch, name) for name in BINARY_AS_IN_PYTORCH.split()},
    "power": torch.pow,
    "floor_divide": lambda x, y: torch.floor(x / y),
}


def named(name):
    return getattr(sk.math, name, None) or getattr(np, name)


def slopes(function, *xs, order=1):
    """The derivatives by each argument, from the evaluator. A second is of the first argument's."""
    dtype = parse_dtype(xs[0].dtype)
    graph = specialise(trace(function, (None,) * len(xs)), [Type(dtype)] * len(xs), [dtype])
    for _ in range(order):
        found = pull_back(graph, parameters([dtype] * len(xs)), [constant(1, dtype)])
        graph = to_graph(found[:1])
    return [np.broadcast_to(slope, xs[0].shape) for slope in evaluate(to_graph(found), xs)]


def test_every_primitive_on_floats_has_a_rule():
    assert set(RULES) == {*ARITHMETIC, *FLOATING, "where", "cast"}


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_slopes_are_pytorchs(rng, name):
    xs = rng.uniform(-3, 3, (1 if name in UNARY else 2, 200))
    leaves = [torch.tensor(x, requires_grad=True) for x in xs]
    result = (UNARY | BINARY)[name](*leaves)
    is_defined = result.isfinite().numpy()
    assert is_defined.sum() > 40
    want = torch.autograd.grad(result.sum(), leaves, materialize_grads=True)
    for got, slope in zip(slopes(named(name), *xs), want, strict=True):
        slope = slope.numpy()[is_defined]
        # Near 1, x * x cancels: in 1 - tanh(x) ** 2, and in the slopes of inverse functions.
        error = 16 * epsilon(np.float64) * (1 + abs(slope) + ("arc" in name) * abs(slope) ** 3)
        assert_close(got[is_defined], slope, error, np.float64)


@pytest.mark.parametrize(
    ("function", "point", "want"),
    [
        (sk.math.relu, [0], [0]),
        (abs, [0], [0]),
        (np.sign, [0], [0]),
        (sk.math.softplus, [0], [0.5]),
        (sk.math.maximum, [1, 1], [0.5, 0.5]),
        (sk.math.minimum, [1, 1], [0.5, 0.5]),
        (sk.math.logaddexp, [1, 1], [0.5, 0.5]),
        (sk.math.logaddexp, [-np.inf, 1], [0, 1]),
        (np.power, [0, 2], [0, 0]),
        (np.power, [0, 0], [0, 0]),
        (lambda x: x * sk.math.cast(x, np.int32), [2.5], [2]),
        (lambda x: sk.math.cast(x, np.float16) * 3, [1.1], [3]),
        (lambda x, y: sk.math.where(x > y, x, 2 * y), [0, 1], [0, 2]),
    ],
)
def test_kinks_and_ties(function, point, want):
    assert_equal(np.ravel(slopes(function, *np.array(point, np.float32)[:, None])), want, "f4")


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "tanh"])
@pytest.mark.parametrize("order", [1, 2])
def test_tails_whose_exponentials_overflow(name, order):
    [got] = slopes(named(name), np.array([-1e4, -200, 200, 1e4], np.float32), order=order)
    rising = order == 1 and name not in ("sigmoid", "tanh")
    assert_close(got, [0, 0, rising, rising], 1e-30, np.float32)


def test_smooth_functions_have_no_kink_in_their_second_derivative():
    zero = np.zeros(1)
    assert slopes(sk.math.softplus, zero, order=2) == [0.25]
    assert slopes(sk.math.logaddexp, zero, zero, order=2) == [0.25, -0.25]


def test_the_longest_function():
    def chain(x):
        total = x
        for _ in range(MAX_STEPS - 2):
            total = total + x
        return total

    graph = specialise(trace(chain, (None,)), [Type(DType.float64)], [DType.float64])
    [x] = parameters([DType.float64])
    assert evaluate(to_graph(pull_back(graph, [x], [x])), [1.0]) == (MAX_STEPS - 1,)
