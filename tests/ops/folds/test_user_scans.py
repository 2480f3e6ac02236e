"""scan, with a user's operator."""

import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import stepped, transposed
from support.numerics import CUMSUM_EPSILONS, assert_close, assert_equal, epsilon, sample, wide
from support.references import accumulate

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep


def affine(earlier, later):
    """Composes the maps h -> gain * h + offset. Swapping its arguments changes the result."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def recurrence(gains, offsets, axis, reverse=False, inclusive=True, initial=(1, 0)):
    """The scan of `affine` by repeated doubling, which is exact on integers, since they wrap."""
    step = -1 if reverse else 1
    parts = [np.moveaxis(part, axis, 0)[::step] for part in np.broadcast_arrays(gains, offsets)]
    gains, offsets = (
        np.concatenate([np.full_like(part[:1], first), part])
        for first, part in zip(initial, parts, strict=True)
    )
    distance = 1
    while distance < len(gains):
        earlier = gains[:-distance], offsets[:-distance]
        gains[distance:], offsets[distance:] = affine(
            earlier, (gains[distance:], offsets[distance:])
        )
        distance *= 2
    kept = slice(1, None) if inclusive else slice(-1)
    return tuple(np.moveaxis(part[kept][::step], 0, axis) for part in (gains, offsets))


def odd_maps(rng, shape):
    """Odd gains never wrap to 0, so each map affects every later result."""
    return sample(rng, shape, np.int32) | 1, sample(rng, shape, np.int32)


def check_recurrence(backend, xs, axis, **options):
    got = backend.run(sk.scan, affine, xs, (1, 0), axis, **options)
    for part, want in zip(got, recurrence(*xs, axis, **options), strict=True):
        assert_equal(part, want)


@pytest.mark.every_library
@pytest.mark.parametrize(
    ("reverse", "want"), [(False, [1, 2.5, 4.25, 6.125]), (True, [3.25, 4.5, 5, 4])]
)
def test_a_decaying_sum(backend, reverse, want):
    xs = (0.5, np.float32([1, 2, 3, 4]))
    got = backend.run(sk.scan, affine, xs, (1, 0), 0, reverse=reverse, epilogue=lambda gain, h: h)
    assert_equal(got, want, np.float32)


@pytest.mark.parametrize(
    ("reverse", "inclusive"),
    [(False, True), (True, False), *(pytest.param(x, x, marks=sweep) for x in (False, True))],
)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5, 83), 1),
        ((83, 37), 0),
        ((4500,), 0),
        pytest.param((400_009,), 0, marks=large),
        pytest.param((3, 100_003), 1, marks=large),
        pytest.param((100_003, 3), 0, marks=large),
        pytest.param((2, 5003, 67), 1, marks=large),
    ],
    ids=str,
)
@sweep(shape=[(4500,), (2, 5003, 67)])
def test_order_is_kept_from_an_initial_carry(backend, rng, shape, axis, reverse, inclusive):
    initial = tuple(map(np.asarray, odd_maps(rng, shape[:axis] + shape[axis + 1 :])))
    options = {"reverse": reverse, "inclusive": inclusive, "initial": initial}
    check_recurrence(backend, odd_maps(rng, shape), axis, **options)


@pytest.mark.parametrize("axis", [0, 1])
def test_inputs_broadcast_and_differ_in_layout(backend, rng, axis):
    gains, offsets = odd_maps(rng, (37, 83))
    check_recurrence(backend, (gains[0], offsets), axis)
    check_recurrence(backend, (transposed(gains), stepped(offsets)), axis)


@sweep
@large
@pytest.mark.parametrize(("reverse", "inclusive"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize(("short", "axis"), [(3, 1), (3, 2), (8, 1), (13, 2)])
def test_order_is_kept_where_a_short_axis_interleaves(
    backend, rng, short, axis, reverse, inclusive
):
    for batch, long in [(1, 2), (2, 21), (3, 1030), (2, 100_003)]:
        shape = (batch, long, short)
        xs = tuple(part[:, 1:] for part in odd_maps(rng, (batch, long + 1, short)))
        initial = odd_maps(rng, shape[:axis] + shape[axis + 1 :])
        check_recurrence(backend, xs, axis, reverse=reverse, inclusive=inclusive, initial=initial)


def _multiply_matrices(earlier, later):
    (a, b, c, d), (e, f, g, h) = earlier, later
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


@sweep
@large
@pytest.mark.parametrize(("reverse", "inclusive"), [(False, True), (True, False)])
def test_order_is_kept_by_a_costly_operator(backend, rng, reverse, inclusive):
    """Matrices [[gain, 0], [offset, 1]] multiply as their maps compose."""
    flags = {"reverse": reverse, "inclusive": inclusive}
    for shape in [(2, 128), (2, 255), (3, 257), (2, 1024), (2, 2309), (1, 400_009)]:
        (gains, offsets), first = odd_maps(rng, shape), odd_maps(rng, shape[:1])
        xs = (gains, np.zeros_like(gains), stepped(offsets), np.ones(1, np.int32))
        initial = (first[0], 0, first[1], 1)
        got = backend.run(
            sk.scan, _multiply_matrices, xs, (1, 0, 0, 1), 1, initial=initial, **flags
        )
        wanted = recurrence(gains, offsets, 1, initial=first, **flags)
        for part, want in zip(got[::2], wanted, strict=True):
            assert_equal(part, want)


def test_initial_may_broadcast_or_be_a_number(backend, rng):
    xs = odd_maps(rng, (3, 19, 5))
    for gain in (3, -5):
        check_recurrence(backend, xs, 1, initial=(gain, stepped(sample(rng, 5, np.int32))))


def test_a_scan_continues_from_its_last_carry(backend, rng):
    x = sample(rng, (3, 80), np.int32)
    head = backend.run(sk.scan, operator.add, x[:, :48], 0, -1)
    tail = backend.run(sk.scan, operator.add, x[:, 48:], 0, -1, initial=head[:, -1].copy())
    assert_equal(np.hstack([head, tail]), x.cumsum(-1, np.int32))


def test_initial_is_cast_to_the_carry_and_not_to_the_input(backend):
    x, initial = np.float16([-2048, 1]), np.array(2049, np.float64)
    assert_equal(backend.run(sk.scan, operator.add, x, 0, 0, initial=initial), [1, 2], np.float16)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
@sweep(dtype=[np.float16])
def test_a_linear_recurrence_in_floats(backend, rng, dtype):
    gains, offsets = rng.uniform(0.5, 1, (2, 83, 5)).astype(dtype), sample(rng, (2, 83, 5), dtype)
    got = backend.run(sk.scan, affine, (gains, offsets), (1, 0), 1, epilogue=lambda gain, h: h)
    # A term takes a rounding error from each gain that it meets: few, before it has decayed.
    magnitudes = recurrence(wide(gains), abs(wide(offsets)), 1)[1]
    error = CUMSUM_EPSILONS * epsilon(dtype) * magnitudes
    assert_close(got, recurrence(wide(gains), wide(offsets), 1)[1], error, dtype)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_mean_counts_only_real_elements(backend, rng, axis):
    x = rng.integers(-9, 9, (37, 83)).astype(np.float32)
    mean, count = backend.run(
        sk.scan,
        lambda x, y: (x[0] + y[0], x[1] + y[1]),
        x,
        (0, 0),
        axis,
        reverse=True,
        prologue=lambda value: (value + 1, 1),
        epilogue=lambda total, count: (total / count, count),
        dtype=(np.float32, np.int16),
    )
    counts = accumulate(np.add, np.ones(x.shape), 0, axis, reverse=True)
    want = accumulate(np.add, wide(x) + 1, 0, axis, reverse=True) / counts
    assert_equal(count, counts, np.int16)
    assert_close(mean, want, 2 * epsilon(np.float32) * abs(want), np.float32)


@pytest.mark.parametrize("shape", [(3, 83), pytest.param((1, 200_003), marks=large)], ids=str)
def test_a_segmented_sum_carries_a_bool_beside_an_integer(backend, rng, shape):
    def combine(earlier, later):
        return earlier[0] | later[0], sk.math.where(later[0], later[1], earlier[1] + later[1])

    starts, x = rng.random(shape) < 10 / shape[1], rng.integers(0, 9, shape)
    started, sums = backend.run(sk.scan, combine, (starts, x), (False, 0), 1)
    totals = x.cumsum(1)
    assert_equal(started, np.logical_or.accumulate(starts, 1))
    assert_equal(sums, totals - np.maximum.accumulate(np.where(starts, totals - x, 0), 1))


def test_the_epilogue_also_maps_the_identity(backend):
    x = np.float32([1, 2, 3])
    got = backend.run(sk.scan, operator.add, x, 0, 0, inclusive=False, epilogue=lambda s: s + 10)
    assert_equal(got, [10, 11, 13], np.float32)


def test_a_prologue_may_merge_inputs_and_no_axis_flattens_them(backend, rng):
    x, y = sample(rng, (3, 1), np.int32), sample(rng, 5, np.int32)
    got = backend.run(sk.scan, operator.add, (x, y), 0, None, prologue=operator.mul)
    assert_equal(got, (x * y).cumsum(dtype=np.int32))


def test_a_tuple_of_one_stays_a_tuple(backend):
    (got,) = backend.run(sk.scan, lambda x, y: (x[0] + y[0],), (np.int8([100, 100]),), (0,), 0)
    assert_equal(got, [100, -56], np.int8)


def test_an_empty_scan_keeps_its_structure(backend):
    empty = np.ones((3, 0), np.int32)
    check_recurrence(backend, (empty, empty), 0)
