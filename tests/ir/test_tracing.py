"""When user functions are traced, what they capture, and what cannot be traced."""

import functools
import math
import operator

import numpy as np
import pytest
import torch
from support.expressions import in_evaluator
from support.numerics import assert_equal

import steelkit as sk

X = np.float32([1, 2, 3])
FACTOR = 2


def total(backend, prologue):
    return backend.run(sk.reduce, operator.add, X, 0, prologue=prologue)


def test_closures_from_one_factory_are_told_apart(backend):
    def factory(operation):
        return lambda x, y: operation(x, y)

    assert backend.run(sk.reduce, factory(operator.add), X, 0) == 6
    assert backend.run(sk.reduce, factory(sk.math.maximum), X, 0) == 3


def test_a_changed_closure_or_global_is_seen(backend, monkeypatch):
    def prologue(x):
        return x * FACTOR + offset

    offset = 0
    assert total(backend, prologue) == 12
    offset = 1
    assert total(backend, prologue) == 15
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert total(backend, prologue) == 21


@pytest.mark.sweep
def test_constants_that_python_finds_equal_are_told_apart(backend):
    for zero, want in [(0.0, np.inf), (-0.0, -np.inf)]:
        assert total(backend, lambda x, zero=zero: x / zero) == want
    for one, dtype in [(True, np.bool), (1, np.int64), (1.0, np.float32)]:
        assert total(backend, lambda x, one=one: (x > 2) * one).dtype == dtype


def test_op_traces_once_and_freezes_what_it_captured(backend):
    factors = [2]
    calls = []

    @sk.op
    def scaled(x):
        calls.append(x)
        return x * factors[0]

    assert total(backend, scaled) == 12
    factors[0] = 5
    assert total(backend, scaled) == 12
    assert total(backend, lambda x: scaled(x)) == 12
    assert len(calls) == 1


def test_an_op_serves_every_dtype_and_role(backend):
    add = sk.op(lambda x, y: x + y)
    assert_equal(backend.run(sk.reduce, add, X, 0), 6, np.float32)
    assert_equal(backend.run(sk.scan, add, np.int32([1, 2, 3]), 0, 0), [1, 3, 6], np.int32)
    assert_equal(backend.run(sk.matmul, X, X, epilogue=add, operands=(1,)), 15, np.float32)


def test_ops_nest_and_take_tuples_and_numbers():
    @sk.op
    def affine(pair, x):
        """A line."""
        return pair[0] * x + sk.math.cast(pair[1], np.int8), 7

    line, seven = in_evaluator(sk.op(lambda x: affine((2, 1.5), x)), X)
    assert_equal(line, 2 * X + 1)
    assert_equal(seven, [7, 7, 7])
    assert_equal(affine((2, 1.5), X)[0], 2 * X + 1)
    assert (affine.__name__, affine.__doc__) == ("affine", "A line.")


def test_any_callable_will_do():
    class Shift:
        def __call__(self, x):
            return x + 1

    for function in (Shift(), functools.partial(operator.add, 1), lambda x, one=1: sum([x, one])):
        assert_equal(*in_evaluator(function, X), X + 1)


def test_python_control_flow_on_plain_values_unrolls(backend):
    def horner(x):
        result = 0
        for coefficient in (1, 0, -2, 3):
            result = result * x + coefficient if coefficient else result * x
        return result

    assert total(backend, horner) == horner(X).sum()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x > 0 else 0, r"sk\.math\.where"),
        (lambda x: 0 < x < 1, r"operators & \| ~"),
        (lambda x: (x > 0) and (x < 1), r"operators & \| ~"),
        (lambda x: max(x, 0), r"sk\.math\.maximum"),
        (math.exp, r"sk\.math\.exp"),
        (math.floor, r"sk\.math"),
        (float, r"sk\.math\.cast"),
        (int, r"sk\.math\.cast"),
        (round, r"sk\.math\.cast"),
        (lambda x: X[x], "operands="),
        (lambda x: x * X, "cannot capture an array.*operands="),
        (lambda x: X * x, "cannot capture an array.*operands="),
        (lambda x: sk.math.maximum(x, X), "cannot capture an array.*operands="),
        (lambda x: x + [1, 2], "cannot capture an array.*operands="),  # noqa: RUF005
        (lambda x: x * torch.ones(3), "cannot capture an array.*operands="),
        (lambda x: X, "cannot capture an array.*operands="),
        (lambda x: x[0], "cannot be indexed"),
        (np.sum, r"numpy\.sum cannot be traced"),
        (np.add.reduce, r"numpy\.add cannot be traced"),
        (lambda x: np.nextafter(x, 0), r"numpy\.nextafter cannot be traced"),
        (lambda x: np.exp(x, dtype=np.float64), "without keywords"),
        (np.where, "missing 2 required"),
        (lambda x: None, "works on numbers, but met NoneType"),
        (lambda x, y: x, "missing 1 required"),
        (lambda x: x & 1, "integers or bools, not float32"),
        (lambda x: (x > 0) - (x < 0), "not defined on bools"),
        (3, "not callable"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, advice):
    with pytest.raises(TypeError, match=f"^matmul: .*{advice}"):
        sk.matmul(X, X, epilogue=function)


def test_an_error_names_the_stage_and_keeps_the_users_line():
    def combine(x, y):
        return x if x > y else y

    with pytest.raises(TypeError, match=r"^scan: in combine: ") as caught:
        sk.scan(combine, X, 0, 0)
    assert "combine" in [entry.name for entry in caught.traceback]


def test_the_users_own_exception_passes_through():
    with pytest.raises(KeyError, match=r"^'missing'$"):
        sk.matmul(X, X, epilogue=lambda x: {}["missing"])


def test_a_value_kept_from_another_trace_is_refused():
    kept = []
    in_evaluator(lambda x: kept.append(x) or x, X)
    with pytest.raises(TypeError, match="kept from another function"):
        sk.matmul(X, X, epilogue=lambda x: x + kept[0])


def test_a_constant_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"^reduce: the constant 300 does not fit int8"):
        sk.reduce(operator.add, np.int8([1]), 0, prologue=lambda x: x + 300)


def test_shared_subexpressions_are_not_expanded(backend):
    def doubling(x):
        for _ in range(60):
            x = x + x
        return x

    assert total(backend, doubling) == 6 * 2.0**60
