"""sk.rowwise: functions that reduce along a row and map over it in turn."""

import inspect

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.backends import swept
from support.gradients import check_two_orders
from support.layouts import column_major, contiguous, flipped, padded, shifted, stepped
from support.numerics import assert_equal, assert_same_bits, sample
from support.rows import (
    FUNCTIONS,
    add_and_norm,
    both_ways,
    check_row_gradients,
    check_rows,
    entropy,
    standardised,
)

import steelkit as sk

each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda x: x.__name__)


def inputs_of(rng, function, shape, shared, dtype=np.float32):
    """The last argument is shared."""
    count = len(inspect.signature(function).parameters) - 2
    return [sample(rng, each, dtype) for each in (*[shape] * count, shared)]


@each_function
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, swept(np.float64), swept(np.float16)])
def test_functions(backend, rng, function, dtype):
    check_rows(backend, *both_ways(function), inputs_of(rng, function, (3, 7, 200), 200, dtype))


SHAPES = [
    ((1, 1), -1),
    ((700, 3), -1),
    ((5, 1030), -1),
    ((40, 130), 0),
    ((3, 50, 20), 1),
    ((4, 9, 30), (0, 2)),
    ((6, 50), None),
    pytest.param((9, 20_000), -1, marks=pytest.mark.large),
    pytest.param((2, 70_000), -1, marks=pytest.mark.large),
    pytest.param((1, 600_000), -1, marks=pytest.mark.large),
    pytest.param((9000, 70), 0, marks=pytest.mark.large),
]


@pytest.mark.gradients
@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
@pytest.mark.parametrize("function", [add_and_norm, swept(entropy)], ids=lambda x: x.__name__)
def test_rows_of_any_length_along_any_axes(backend, rng, function, shape, axis):
    pair = both_ways(function, tuple(range(len(shape))) if axis is None else axis)
    inputs = inputs_of(rng, function, shape, shape[-1:])
    check_rows(backend, *pair, inputs)
    check_row_gradients(backend, rng, *pair, inputs)


@pytest.mark.parametrize("layout", [column_major, padded, shifted, stepped, flipped])
def test_layouts(backend, rng, layout):
    inputs = inputs_of(rng, standardised, (3, 37, 50), 50)
    check_rows(backend, *both_ways(standardised), [*map(layout, inputs)])


@pytest.mark.gradients
@each_function
@pytest.mark.parametrize(
    "shared",
    [(60,), (5, 1, 60), (5, 70, 1), swept(()), swept((70, 1)), swept((5, 70, 60))],
    ids=str,
)
def test_gradients_of_operands_that_rows_share(backend, rng, function, shared):
    inputs = inputs_of(rng, function, (5, 70, 60), shared)
    check_row_gradients(backend, rng, *both_ways(function), inputs)


@pytest.mark.gradients
@pytest.mark.sweep(function=FUNCTIONS[1:])
@each_function
def test_second_derivatives(backend, rng, function):
    check_two_orders(backend, both_ways(function)[0], *inputs_of(rng, function, (3, 9), 9))


@pytest.mark.gradients
def test_ties_share_an_extremums_gradient(backend):
    x = np.array([[1, 5, 5, 0, 5, 5, 0, 2]], np.float32)

    def spread(x):
        return sk.rowwise(lambda x: sk.math.max(x) - sk.math.min(x), x)

    [gradient] = backend.gradients(spread, [x], np.ones(1, np.float32))
    assert_equal(gradient, [[0, 0.25, 0.25, -0.5, 0.25, 0.25, -0.5, 0]], np.float32)


@pytest.mark.gradients
def test_the_weights_of_logsumexp_hold_at_any_size(backend):
    x = np.array([[-1e9, -1e9, -np.inf], [-np.inf] * 3], np.float32)
    [got] = backend.gradients(
        lambda x: sk.rowwise(sk.math.logsumexp, x), [x], np.ones(2, np.float32)
    )
    np.testing.assert_allclose(got, [[0.5, 0.5, 0], [0, 0, 0]], rtol=2e-7)


def test_a_result_of_reductions_and_numbers_loses_the_axis(backend):
    def function(x, y, number, scalar):
        return sk.math.sum(x) * number + scalar, sk.math.sum(x) + y, number, sk.math.sum(y)

    x, y = np.ones((2, 3, 4), np.int32), np.full((2, 1, 4), 7, np.int32)
    total, mixed, number, of_repeats = backend.run(
        sk.rowwise, function, x, y, 2, np.array(1), axis=1
    )
    assert_equal(total, np.full((2, 4), 7), np.int64)
    assert_equal(mixed, np.full((2, 3, 4), 10), np.int64)
    assert_equal(number, np.full((2, 4), 2), np.int64)
    assert_equal(of_repeats, np.full((2, 4), 21), np.int64)


def test_integers_and_bools_are_reduced_exactly(backend, rng):
    def function(x):
        return (
            sk.math.sum(x),
            sk.math.sum(x > 0),
            sk.math.max(x),
            sk.math.min(x > -200),
            x - sk.math.min(x),
        )

    x = sample(rng, (5, 300), np.int8)
    wanted = x.sum(1), (x > 0).sum(1), x.max(1), np.ones(5, bool), x - x.min(1, keepdims=True)
    for got, want in zip(backend.run(sk.rowwise, function, x), wanted, strict=True):
        assert_equal(got, want)


def test_a_nan_spoils_only_its_row(backend):
    x = np.ones((3, 100), np.float32)
    x[1, 77] = np.nan
    for reduction in (sk.math.max, sk.math.min, sk.math.mean):
        got = backend.run(sk.rowwise, lambda x, f=reduction: x - f(x), x)
        assert_equal(got, np.broadcast_to([[0], [np.nan], [0]], x.shape), np.float32)


def test_empty_rows_and_no_rows(backend):
    def function(x):
        return sk.math.sum(x), sk.math.mean(x), sk.math.logsumexp(x), x

    *totals, elements = backend.run(sk.rowwise, function, np.ones((2, 0), np.float32))
    for got, want in zip(totals, (0, np.nan, -np.inf), strict=True):
        assert_equal(got, [want] * 2, np.float32)
    assert elements.shape == (2, 0)
    assert [x.shape for x in backend.run(sk.rowwise, function, np.ones((0, 2)))] == [(0,)] * 3 + [
        (0, 2)
    ]
    with pytest.raises(ValueError, match=r"rowwise: a reduced axis of shape \(2, 0\) is empty"):
        backend.run(sk.rowwise, sk.math.max, np.ones((2, 0)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sk.rowwise(sk.math.sum, x, axis=1), IndexError, "axis 1 is out of bounds"),
        (lambda x: sk.rowwise(sk.math.sum, x, dim=0), TypeError, "use axis="),
        (lambda x: sk.rowwise(sk.math.max, x * 1j), TypeError, "complex values have no max"),
        (lambda x: sk.rowwise(lambda x: x.sum(), x), AttributeError, "no attribute 'sum'"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(3))


@pytest.mark.gradients
def test_a_shared_gradient_has_the_same_bits_on_any_number_of_threads(backend, rng):
    inputs, before = inputs_of(rng, standardised, (900, 130), 130), sk.get_num_threads()
    found = []
    for threads in (1, before):
        sk.set_num_threads(threads)
        found.append(backend.gradients(both_ways(standardised)[0], inputs, inputs[0]))
    for pair in zip(*found, strict=True):
        assert_same_bits(*pair)


@pytest.mark.large
@pytest.mark.gradients
@pytest.mark.parametrize(
    "shape", [(17_000, 264), (300, 16_392), (37, 50_008), (40, 131_080)], ids=str
)
@pytest.mark.parametrize("function", [standardised, entropy], ids=lambda x: x.__name__)
def test_enough_rows_to_fill_a_gpu(backend, rng, function, shape):
    """Its programs then take rows in turn, and the longer ones in clusters or in passes."""
    inputs = inputs_of(rng, function, shape, shape[1:], bfloat16)
    check_rows(backend, *both_ways(function), inputs)
    check_row_gradients(backend, rng, *both_ways(function), inputs)


@pytest.mark.large
def test_a_cluster_exchanges_carries_of_any_width(backend, rng):
    x = rng.integers(-(1 << 40), 1 << 40, (9, 40_000))

    def function(x):
        return (x - sk.math.sum(x)) ^ sk.math.max(sk.math.cast(x, np.int8))

    want = (x - x.sum(1, keepdims=True)) ^ x.astype(np.int8).max(1, keepdims=True)
    assert_equal(backend.run(sk.rowwise, function, x), want)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.data())
def test_drawn_shapes(backend, shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    shared = [data.draw(st.sampled_from([1, size])) for size in shape]
    layout, rng = data.draw(st.sampled_from([contiguous, column_major])), np.random.default_rng(0)
    inputs = inputs_of(rng, standardised, shape, shared)
    check_rows(backend, *both_ways(standardised, axis), [*map(layout, inputs)])
