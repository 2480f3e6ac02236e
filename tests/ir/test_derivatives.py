"""The derivative of every operation that a user function can hold."""

import numpy as np
import pytest
import torch
from support.numerics import assert_close, assert_equal, epsilon

import steelkit as sk
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.expr.derivatives import RULES, pull_back
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.expressions import constant, parameters, to_graph
from steelkit._ir.expr.primitives import ALONG_ROWS, ARITHMETIC, FLOATING, INTERNAL
from steelkit._ir.expr.symbols import MAX_STEPS
from steelkit._ir.expr.trace import trace
from steelkit._ir.expr.typing import Type, specialise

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
    assert set(RULES) == {*ARITHMETIC, *FLOATING, *INTERNAL, *ALONG_ROWS, "where", "cast"}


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
        (np.hypot, [0, 0], [0, 0]),
        (np.arctan2, [0, 0], [0, 0]),
        (lambda x, y: sk.math.sqrt(x * x + y * y), [0, 0], [0, 0]),
        *((lambda x: x % 3, [x], [1]) for x in (-6, -3, -1, -0.0, 3)),
        *((lambda x: x % -3, [x], [1]) for x in (-3, 0, 1, 6)),
    ],
)
def test_kinks_and_ties(function, point, want):
    assert_equal(np.ravel(slopes(function, *np.array(point, np.float32)[:, None])), want, "f4")


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda x: sk.math.where(x > 0, sk.math.log(x), 0), [0, -1, 4], [0, 0, 0.25]),
        (lambda x: sk.math.where(x > 0, sk.math.sqrt(x), x), [0, -1, 4], [1, 1, 0.25]),
        (lambda x: sk.math.where(x == 0, 1, (x * x + x) / x), [0, 2], [0, 1]),
        (lambda x: sk.math.where(sk.math.isnan(x), 0, x * x), [np.nan, 3], [0, 6]),
        (lambda x: sk.math.where(x < 1, np.arctanh(x) * x**0.3, 2 * x), [1, np.inf], [2, 2]),
        (lambda x: sk.math.maximum(sk.math.log(x), -5), [0, 2], [0, 0.5]),
        (lambda x: sk.math.clip(1 / x, -5, 5), [0, 2], [0, -0.25]),
        (lambda x: sk.math.where(x > 0, x, sk.math.sqrt(x)), [-1, 1], [np.nan, 1]),
    ],
)
def test_a_branch_that_is_not_taken_gets_no_gradient(function, x, want):
    assert_equal(*slopes(function, np.float32(x)), want, np.float32)


def test_nor_does_it_get_a_second_one():
    [got] = slopes(lambda x: sk.math.where(x > 0, sk.math.log(x), 0), np.float32([0, 2]), order=2)
    assert_equal(got, [0, -0.25], np.float32)


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "tanh"])
@pytest.mark.parametrize("order", [1, 2])
def test_tails_whose_exponentials_overflow(name, order):
    far = np.float32([200, 1e4, 1e30, np.inf])
    [got] = slopes(named(name), np.concatenate([-far, far]), order=order)
    rising = order == 1 and name not in ("sigmoid", "tanh")
    assert_close(got, np.repeat([0, rising], 4), 1e-30, np.float32)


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
