"""A user's operator is refused, or gives what a loop from its identity would."""

import operator

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.layouts import PORTABLE, transposed
from support.monoids import choose, decay, loop, merge_moments
from support.numerics import assert_close, assert_equal, epsilon, sample

import steelkit as sk
from steelkit._ops.folds import laws


def larger(a, b):
    return choose(a > b, a, b)


@pytest.mark.parametrize(
    "combine",
    [
        lambda h, x: 0.9 * h + x,
        lambda h, x: 0.99999 * h + x,
        lambda h, x: h + x * x,
        lambda h, x: sk.math.tanh(h + x),
        lambda h, x: sk.math.maximum(0.9 * h, x),
        lambda h, x: (h + x) / 2,
        lambda h, x: h * 31 + x,
        operator.sub,
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("function", [sk.scan, sk.reduce])
def test_a_recurrence_is_refused_and_restated(function, combine, dtype):
    with pytest.raises(ValueError, match=r"(?s)not associative: for a = .*sk\.scan\(compose"):
        function(combine, np.ones((128, 64), dtype), 0, axis=0)


def test_the_counter_example_is_one():
    with pytest.raises(ValueError) as caught:
        sk.scan(lambda h, x: 0.5 * h + x, np.ones(3), 0, axis=0)
    words = str(caught.value).replace(",", "").split()
    a, b, c = (float(words[at + 1]) for at, word in enumerate(words[:20]) if word == "=")
    sides = (a / 2 + b) / 2 + c, a / 2 + (b / 2 + c)
    assert sides[0] != sides[1]
    assert all(f" is {side:.7g}" in str(caught.value) for side in sides)


def test_a_prologue_that_gives_zeros_for_most_samples_hides_nothing():
    with pytest.raises(ValueError, match="not associative"):
        sk.scan(lambda h, x: 0.9 * h + x, np.ones(3), 0, axis=0, prologue=lambda x: x == 42)


@pytest.mark.parametrize(
    ("combine", "identity"),
    [(np.add, 1), (np.multiply, 0), (np.maximum, np.inf), (lambda a, b: b, 0), (decay, (0, 0))],
)
def test_a_wrong_identity_is_refused(combine, identity):
    xs = (np.ones(3),) * 2 if isinstance(identity, tuple) else np.ones(3)
    with pytest.raises(ValueError, match=r"scan: .* is not an identity of combine: for a = "):
        sk.scan(combine, xs, identity, axis=0)


def restart(a, b):
    return larger(a[0], b[0]), a[1] * (1 - b[0]) + b[1]


def best_run(a, b):
    """Totals, and the best sums of a prefix, a suffix and any run."""
    best = larger(larger(a[3], b[3]), a[2] + b[1])
    return a[0] + b[0], larger(a[1], a[0] + b[1]), larger(b[2], b[0] + a[2]), best


def plain_mean(a, b):
    """Of nothing, it is 0 / 0."""
    count = a[0] + b[0]
    return count, (a[0] * a[1] + b[0] * b[1]) / count


def two_largest(a, b):
    return larger(a[0], b[0]), larger(larger(a[1], b[1]), -larger(-a[0], -b[0]))


X = np.float64([-3, 4, -1, 2, 0, -5, 4, 1, -2] * 9)
FLAGS = np.float64(X > 1)
LAWFUL = {
    "or of flags": (lambda a, b: a + b - a * b, (FLAGS,), 0),
    "xor of flags": (lambda a, b: abs(a - b), (FLAGS,), 0),
    "product of signs": (lambda a, b: choose(a == b, 1, -1), (2 * FLAGS - 1,), 1),
    "sums that restart at a flag": (restart, (FLAGS, X), (0, 0)),
    "maximum from 0": (larger, (abs(X),), 0),
    "maximum from 0 of negatives": (larger, (-1 - abs(X),), 0),
    "minimum from 0": (lambda a, b: -larger(-a, -b), (-abs(X),), 0),
    "maximum from a year": (larger, (1980 + X,), 1970),
    "flags beside a bound": (
        lambda a, b: (abs(a[0] - b[0]), -larger(-a[1], -b[1])),
        (FLAGS, -abs(X)),
        (0, 0),
    ),
    "sum of magnitudes": (lambda a, b: a + abs(b), (X,), 0),
    "one array four times": (best_run, (X,) * 4, (0, -np.inf, -np.inf, -np.inf)),
    "mean": (plain_mean, (np.ones_like(X), X), (0, 0)),
    "moments": (merge_moments, (np.ones_like(X), X, np.zeros_like(X)), (0, 0, 0)),
    "two largest": (two_largest, (X, np.full_like(X, -np.inf)), (-np.inf, -np.inf)),
    "last that is not 0": (lambda a, b: choose(b != 0, b, a), (X,), 0),
    "velocities": (lambda a, b: (a + b) / (1 + a * b), (X / 50,), 0),
}


@pytest.mark.parametrize("name", LAWFUL)
@pytest.mark.parametrize("function", [sk.scan, sk.reduce])
@pytest.mark.sweep(function=[sk.scan])
def test_lawful_operators_give_the_loops_result(backend, function, name):
    combine, xs, identity = LAWFUL[name]
    elements = zip(*(x.tolist() for x in xs), strict=True) if xs[1:] else xs[0].tolist()
    want = np.array(loop(combine, elements, identity), np.float64).T
    got = backend.run(function, combine, xs if xs[1:] else xs[0], identity, 0)
    # No sum has more terms than X, or larger ones than 25.
    error = X.size**2 * 25 * epsilon(np.float64)
    assert_close(np.array(got), want if function is sk.scan else want[..., -1], error, np.float64)


def test_an_operator_is_tried_once(monkeypatch):
    def combine(a, b):
        return a + b + a * b

    sk.reduce(combine, np.ones(3), 0)
    monkeypatch.setattr(laws, "draw_families", None)
    assert sk.reduce(combine, np.ones(5), 0) == 31


def test_a_decay_is_reduced_in_order(backend):
    _, got = backend.run(sk.reduce, decay, (0.9, np.arange(100.0)), (1, 0))
    _, want = loop(decay, [(0.9, x) for x in range(100)], (1, 0))[-1]
    assert_close(got, want, 200 * epsilon(np.float64) * want, np.float64)


def check_order(backend, gains, offsets, axes):
    """Integers wrap, so the composition is exact. Odd gains forget no step."""
    kept = [axis for axis in range(gains.ndim) if axis not in axes]
    shape = [-1, *(gains.shape[axis] for axis in kept)]
    want = [x.transpose(*axes, *kept).reshape(shape) for x in (gains, offsets)]
    while len(want[0]) > 1:
        if len(want[0]) % 2:
            want = [
                np.concatenate([x, np.full_like(x[:1], e)])
                for x, e in zip(want, (1, 0), strict=True)
            ]
        want = decay([x[::2] for x in want], [x[1::2] for x in want])
    got = backend.run(sk.reduce, decay, (gains, offsets), (1, 0), axes)
    for part, reference in zip(got, want, strict=True):
        assert_equal(part, reference[0])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 1283), (1,)),
        ((283, 37), (0,)),
        ((1283, 3), (0,)),
        pytest.param((2, 300_007), (1,), marks=pytest.mark.large),
        pytest.param((100_003, 67), (0,), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_order_is_kept_by_every_kernel(backend, rng, shape, axes):
    check_order(backend, sample(rng, shape, np.int32) | 1, sample(rng, shape, np.int32), axes)


def test_several_axes_count_row_major_in_any_layout(backend, rng):
    gains, offsets = sample(rng, (19, 23), np.int32) | 1, sample(rng, (19, 23), np.int32)
    check_order(backend, transposed(gains), transposed(offsets), (0, 1))


@pytest.mark.sweep
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    layout=st.sampled_from(PORTABLE),
    data=st.data(),
)
def test_order_is_kept_in_any_shape(backend, rng, shape, layout, data):
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    gains, offsets = sample(rng, shape, np.int32) | 1, sample(rng, shape, np.int32)
    check_order(backend, layout(gains), layout(offsets), tuple(sorted(axes)))


def test_of_equal_maxima_the_first_is_found(backend):
    def first_largest(a, b):
        return tuple(choose(a[0] >= b[0], *pair) for pair in zip(a, b, strict=True))

    x = np.float32(np.arange(1000) % 37 == 21)
    _, at = backend.run(sk.reduce, first_largest, (x, np.arange(1000)), (-np.inf, 0))
    assert at == 21
