"""The gradients of reductions, softmax and scans."""

import functools
import operator

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support import layouts
from support.gradients import check_gradients, check_two_orders, gradients_of
from support.numerics import CUMSUM_EPSILONS, assert_close, assert_equal, epsilon, sample, wide

import steelkit as sk
from steelkit._ops.folds.monoids import add_exponentials

pytestmark = pytest.mark.gradients


def recurrence(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def matrix_product(x, y):
    """Of 2 x 2 matrices: it does not commute, and every part feeds another."""
    return tuple(x[i] * y[j] + x[i + 1] * y[j + 2] for i in (0, 2) for j in (0, 1))


def by_loop(combine, xs, identity, axis, reverse=False, inclusive=True, initial=None):
    """sk.scan, on tuples of tensors."""
    xs = [x.movedim(axis, 0) for x in torch.broadcast_tensors(*xs)]
    xs = [x.flip(0) if reverse else x for x in xs]
    carries = [tuple(start + 0 * xs[0][0] for start in initial or identity)]
    for element in zip(*xs, strict=True):
        carries.append(combine(carries[-1], element))
    parts = map(torch.stack, zip(*(carries[1:] if inclusive else carries[:-1]), strict=True))
    return tuple((part.flip(0) if reverse else part).movedim(0, axis) for part in parts)


def exact_gradient(backend, function, x, cotangent):
    [got] = backend.gradients(function, (np.array(x, np.float32),), np.array(cotangent, np.float32))
    return got


@pytest.mark.parametrize("axis", [None, 0, (0, 2), ()])
@pytest.mark.parametrize("name", ["sum", "prod"])
def test_sums_and_products(backend, rng, name, axis):
    x = layouts.transposed(1 + sample(rng, (3, 5, 7)) / 4)
    x[1, 2, 3] = 0
    axes = range(3) if axis is None else np.atleast_1d(axis).astype(int).tolist()

    def formula(x):
        return functools.reduce(getattr(torch, name), reversed(axes), x)

    check_gradients(backend, rng, lambda x: getattr(sk, name)(x, axis), formula, (x,), x.size)


def test_an_empty_axis(backend):
    for function, cotangent in ((sk.prod, np.ones(2)), (sk.cumprod, np.ones((2, 0)))):
        got = exact_gradient(
            backend, functools.partial(function, axis=1), np.ones((2, 0)), cotangent
        )
        assert got.shape == (2, 0)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("name", ["min", "max", "cummin", "cummax"])
def test_ties_go_as_in_pytorch(backend, rng, name, dtype):
    def formula(x):
        return getattr(x, name)(1).values if "cum" in name else getattr(x, f"a{name}")(1)

    x = rng.integers(0, 4, (5, 70)).astype(dtype)
    cotangent = rng.integers(-3, 4, formula(torch.tensor(wide(x))).shape).astype(dtype)
    [got] = backend.gradients(lambda x: getattr(sk, name)(x, 1), (x,), cotangent)
    [want] = gradients_of(formula, [x], [cotangent])
    assert_close(got, want, 2 * epsilon(dtype) * abs(want), dtype)


def test_a_users_extremum_has_the_same_ties(backend):
    def peak(x):
        return sk.reduce(sk.math.maximum, x, 0.0, prologue=lambda v: v * v)

    assert_equal(exact_gradient(backend, peak, [2, -2, 1, 2], 3), [4, -4, 0, 4], np.float32)


def test_each_part_of_a_carry_has_its_own_ties(backend):
    def combine(x, y):
        return np.minimum(y[0], x[0]), np.maximum(x[1], y[1]), np.logaddexp(x[2], y[2]), x[3] + y[3]

    def total(x):
        identity = np.inf, -np.inf, -np.inf, 0
        return sum(sk.reduce(combine, x, identity, prologue=lambda x: (x, x, x, 1)))

    got = exact_gradient(backend, total, [0] * 4 + [1e9] * 4, 1)
    assert_equal(got, [0.25] * 4 + [0.5] * 4, np.float32)


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (sk.cumprod, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (sk.cumprod, [0, 2, 3], [9, 0, 0]),
        (sk.cummax, [-np.inf, -np.inf, np.nan, 5, np.nan], [1, 1, 2, 0, 1]),
        (sk.logcumsumexp, [0, -np.inf, -np.inf], [3, 0, 0]),
        (lambda x: sk.logcumsumexp(x)[2:], [-np.inf, -np.inf, 7], [0, 0, 1]),
        (sk.logsumexp, [-np.inf, -np.inf], [0, 0]),
        (sk.logsumexp, [-np.inf, 1000], [0, 1]),
        (sk.softmax, [-np.inf, 1000], [0, 0]),
        (sk.logsumexp, [-1e9, -1e9], [0.5, 0.5]),
        (sk.logsumexp, [3e38, 0, 3e38], [0.5, 0, 0.5]),
        (sk.logsumexp, [np.inf, 0], [1, 0]),
        (sk.logcumsumexp, [-np.inf, 1], [0, 1]),
        (lambda x: sk.scan(np.logaddexp, x, -np.inf, 0), [-np.inf, 1], [0, 1]),
        (sk.logsumexp, [np.nan, 0], [np.nan, np.nan]),
        (lambda x: sk.logcumsumexp(x)[3], [-1e9] * 4, [0.25] * 4),
        (lambda x: sk.reduce(np.logaddexp, x, -np.inf, prologue=np.square), [1e5] * 2, [1e5] * 2),
        (lambda x: sk.scan(np.logaddexp, x, -np.inf, 0)[3], [1e9] * 4, [0.25] * 4),
        (lambda x: sk.reduce(np.maximum, x, -np.inf, prologue=np.cbrt), [0, 1], [0, 1 / 3]),
        (lambda x: sk.reduce(np.maximum, x, 0), [-1, -2], [0, 0]),
        (lambda x: sk.reduce(np.maximum, x, 0), [0, 0], [0.5, 0.5]),
    ],
)
def test_zeros_and_infinities(backend, function, x, want):
    got = exact_gradient(backend, lambda x: function(x).sum(), x, 1)
    assert_equal(got, want, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("name", ["logsumexp", "softmax", "logcumsumexp"])
def test_exponentials(backend, rng, name, dtype):
    x, function = sample(rng, (6, 90), dtype), functools.partial(getattr(sk, name), axis=1)
    x[:, 1] = x[:, 0]
    result = backend.run(function, x)
    g = sample(rng, result.shape, dtype)
    [got] = backend.gradients(function, (x,), g)
    formula = functools.partial(getattr(torch, name), dim=1)
    [want] = gradients_of(formula, [x], [g])
    if name == "softmax":  # from the result as it was stored, in y * (g - sum(g * y))
        y, size = wide(result), abs(wide(g))
        total, unit = y * (size + (size * y).sum(1, keepdims=True)), float(np.spacing(dtype(1)))
        error = (2 * unit + 16 * epsilon(dtype)) * total
    else:  # an exponent of up to 8 has the rounding errors of a cumulative sum
        [total] = gradients_of(formula, [x], [abs(wide(g))])
        error = 8 * CUMSUM_EPSILONS * epsilon(dtype) * total
    assert_close(got, want, error, dtype)


def test_the_pairs_of_logsumexp_are_right_at_ties_under_any_prologue(backend):
    def doubled(x):
        parts = {"prologue": lambda v: (2 * v, 1.0), "epilogue": lambda peak, n: peak + np.log(n)}
        return sk.reduce(add_exponentials, x, (-np.inf, 0), **parts)

    got = exact_gradient(backend, doubled, [1, 1, -np.inf, 1, 1], 1)
    assert_close(got, [0.5, 0.5, 0, 0.5, 0.5], 8 * epsilon(np.float32), np.float32)


@pytest.mark.parametrize("combine", [np.hypot, lambda a, b: sk.math.sqrt(a * a + b * b)])
def test_a_norm_whose_first_elements_are_zeros(backend, combine):
    got = exact_gradient(backend, lambda x: sk.reduce(combine, x, 0), [0, 0, 3, 4], 1)
    assert_close(got, [0, 0, 0.6, 0.8], 4 * epsilon(np.float32), np.float32)


def test_padding_that_an_epilogue_hides_spoils_no_gradient(backend):
    def hidden(gain, h):
        return sk.math.where(sk.math.isnan(h), 0, h)

    def total(x):
        return sk.scan(recurrence, (x, x), (1, 0), 0, epilogue=hidden).sum()

    assert_equal(exact_gradient(backend, total, [2, 3, *[np.nan] * 3], 1), [4, 3, 0, 0, 0], "f4")


def test_a_users_reduction_of_tuples(backend, rng):
    def merge(x, y):
        return x[0] + y[0] + x[0] * y[0], x[1] + y[1]

    def ours(x, weight):
        parts = {"prologue": lambda x, w: (x * w, x * x), "epilogue": operator.mul}
        return sk.reduce(merge, (x, weight), (0, 0), axis=1, **parts)

    def formula(x, weight):
        return ((1 + x * weight).prod(1) - 1) * (x * x).sum(1)

    check_gradients(backend, rng, ours, formula, (sample(rng, (4, 9)), sample(rng, 9)), 40)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 150, 40), 1),  # down columns
        ((3, 300), 1),  # along rows
        ((50, 5), 1),  # several rows in a vector
        ((200, 2), 0),
        *(((4, length, 40), 1) for length in (1, 2, 3)),
    ],
)
def test_a_linear_recurrence(backend, rng, shape, axis):
    def ours(a, b):
        return sk.scan(recurrence, (a, b), (1, 0), axis, epilogue=lambda gain, h: h)

    def formula(a, b):
        return by_loop(recurrence, (a, b), (1, 0), axis)[1]

    inputs = rng.uniform(0.9, 1, shape).astype(np.float32), sample(rng, shape)
    check_gradients(backend, rng, ours, formula, inputs, 4 * shape[axis] + 4)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(300_001,), (40_001, 16)])
def test_a_long_scan_is_cut_into_segments(backend, rng, shape):
    x, w, g = (sample(rng, shape) for _ in range(3))

    def ours(x, w):
        return sk.scan(operator.add, (x, w), 0, 0, prologue=operator.mul)

    def formula(x, w):
        return (x * w).cumsum(0)

    check_gradients(backend, rng, ours, formula, (x, w), CUMSUM_EPSILONS, cotangents=(g,))


def test_halves_with_a_prologue_a_shared_gain_and_an_initial_state(backend, rng):
    def prologue(gain, x):
        return gain, gain * x

    def ours(gain, x, h):
        options = {"initial": (1, h), "prologue": prologue, "epilogue": lambda _, h: h * h}
        return sk.scan(recurrence, (gain, x), (1, 0), 1, **options)

    def formula(gain, x, h):
        return by_loop(recurrence, prologue(gain, x), None, 1, initial=(1, h))[1] ** 2

    gain = rng.uniform(0.5, 1, 24).astype(bfloat16)
    inputs = gain, sample(rng, (3, 40, 24), bfloat16), sample(rng, (3, 24), bfloat16)
    check_gradients(backend, rng, ours, formula, inputs, 8 * 40)


@pytest.mark.parametrize(("dtype", "roundings"), [(bfloat16, 2**15), (np.float16, 0)])
def test_only_bfloat16_results_stand_for_their_carries(backend, rng, dtype, roundings):
    """The products pass below float16's range, and come back."""
    scales = np.repeat([2.0**-5, 2.0**5], 6)[:, None]
    x = (rng.uniform(0.9, 1.1, (12, 20)) * scales).astype(dtype)
    ours, formula = (functools.partial(module.cumprod, axis=0) for module in (sk, torch))
    check_gradients(backend, rng, ours, formula, (x,), roundings + 24)


def test_a_bfloat16_result_does_not_stand_in_a_difference(backend):
    """The second result is within a rounding of 1, and the last slope is 1 minus that."""
    x, g = np.full(3, 31 / 32, bfloat16), np.array([0, 0, 1], bfloat16)
    [got] = backend.gradients(lambda x: sk.scan(lambda a, b: a * (1 - b) + b, x, 0, 0), (x,), g)
    assert_equal(got, [2.0**-10] * 3, bfloat16)


def test_a_result_that_is_not_used_passes_nothing_back(backend, rng):
    a, b, g = (sample(rng, (9, 20)) for _ in range(3))

    def ours(a, b):
        return sk.scan(recurrence, (a, b), (1, 0), 0)

    def formula(a, b):
        return by_loop(recurrence, (a, b), (1, 0), 0)

    check_gradients(backend, rng, ours, formula, (a, b), 20, cotangents=(g, None))


@pytest.mark.sweep
@pytest.mark.large
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    options=st.fixed_dictionaries({"reverse": st.booleans(), "inclusive": st.booleans()}),
    layout=st.sampled_from(layouts.PORTABLE),
    data=st.data(),
)
def test_any_scan_of_matrices(backend, rng, shape, options, layout, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    shared = [data.draw(st.sampled_from([size, 1])) for size in shape]
    shapes = [shape, shape, shape, shared]
    if data.draw(st.booleans()):
        shapes.append(shared[:axis] + shared[axis + 1 :])

    def with_scan(scan):
        def function(*xs):
            initial = (*xs[4:], 2, 3, 4) if xs[4:] else None
            return scan(matrix_product, xs[:4], (1, 0, 0, 1), axis, initial=initial, **options)

        return function

    inputs = tuple(layout(sample(rng, each, np.float64)) for each in shapes)
    cotangents = tuple(layout(sample(rng, shape, np.float64)) for _ in range(4))
    ours, formula = with_scan(sk.scan), with_scan(by_loop)
    check_gradients(backend, rng, ours, formula, inputs, 256, cotangents=cotangents)


SMOOTH = {
    "prod": lambda x: sk.prod(x, 1),
    "max": lambda x: sk.max(x * x, 1),
    "logsumexp": lambda x: sk.logsumexp(x, 1),
    "softmax": lambda x: sk.softmax(x, 1),
    "flat cumsum": lambda x: sk.cumsum(x.T, inclusive=False, reverse=True),
    "logcumsumexp": lambda x: sk.logcumsumexp(x, 1),
    "recurrence": lambda x: sk.scan(recurrence, (x, x * x), (1, 0), 1, initial=(1, x[:, 0])),
}


@pytest.mark.large
@pytest.mark.sweep(name=["prod", "max", "logsumexp", "logcumsumexp"])
@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(backend, rng, name):
    check_two_orders(backend, SMOOTH[name], sample(rng, (3, 6)))
