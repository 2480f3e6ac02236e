"""The built-in reductions, and softmax."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import (
    before_guard_page,
    column_major,
    contiguous,
    flipped,
    padded,
    poisoned,
    stepped,
)
from support.numerics import DTYPES, assert_close, assert_equal, assert_same_bits, sample
from support.references import check_reduction, check_softmax, sample_for

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

NAMES = ["sum", "prod", "min", "max", "all", "any", "logsumexp"]
each_axis = pytest.mark.parametrize("axis", [0, 1], ids=["columns", "rows"])


@pytest.mark.every_library
@each_axis
@pytest.mark.parametrize("name", NAMES)
def test_operators(backend, rng, name, axis):
    check_reduction(backend, name, sample_for(name, rng, (37, 83)), axis)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "axis"), [("sum", 1), ("max", 0)])
@sweep(dtype=[np.int16, np.int32, np.uint8, np.uint16, np.uint32, np.float16])
def test_every_dtype(backend, rng, name, axis, dtype):
    check_reduction(backend, name, sample(rng, (37, 83), dtype), axis)


@sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "axis"),
    [("sum", 0), ("prod", 1), ("min", 1), ("all", 0), ("any", 1), ("logsumexp", 1)],
)
def test_every_dtype_in_other_operators(backend, rng, name, axis, dtype):
    check_reduction(backend, name, sample_for(name, rng, (37, 83), dtype), axis)


@pytest.mark.parametrize(
    "axis", [None, (), 1, -1, (0, 1), (2, 3), (0, 2), [3, 1], (0, -1), (0, 1, 3)], ids=str
)
@sweep(axis=[1, (0, 1), (2, 3), (0, -1)])
def test_axes(backend, rng, axis):
    x = sample(rng, (3, 5, 4, 19))
    check_reduction(backend, "sum", x, axis)
    check_reduction(backend, "sum", x, axis, keepdims=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((1, 1), 0),
        ((4, 1024), 1),
        ((130, 3), 1),
        ((5001,), 0),
        ((2,) * 8, (0, 2, 4, 6)),
        pytest.param((1_000_003,), 0, marks=large),
        pytest.param((3, 300_007), 1, marks=large),
        pytest.param((300_007, 3), 0, marks=large),
        pytest.param((3, 300_007), 0, marks=large),
        pytest.param((300_007, 3), 1, marks=large),
        pytest.param((2, 4099, 131), 1, marks=large),
        pytest.param((1031, 3, 517), (0, 2), marks=large),
        pytest.param((517, 3, 131, 5), (0, 2), marks=large),
    ],
    ids=str,
)
@sweep(shape=[(1, 1), (130, 3), (5001,), (3, 300_007), (517, 3, 131, 5)])
def test_shapes(backend, rng, shape, axis):
    check_reduction(backend, "sum", sample(rng, shape, np.int32), axis)


@sweep
@large
@each_axis
def test_every_remainder_of_a_vector(backend, rng, axis):
    for size in range(1, 140):
        check_reduction(backend, "sum", sample(rng, (size, 141 - size)), axis)


@large
@pytest.mark.parametrize("name", ["sum", "min", "logsumexp"])
@pytest.mark.parametrize("shape", [(1_000_003,), (100_003, 5)], ids=str)
@sweep(name=["min"])
def test_long_floats(backend, rng, name, shape):
    check_reduction(backend, name, sample(rng, shape), 0)


@pytest.mark.parametrize("axis", [0, 2, None])
@pytest.mark.parametrize("layout", [column_major, padded, stepped, flipped])
@sweep(layout=[padded])
def test_layouts(backend, rng, layout, axis):
    x = sample(rng, (19, 3, 37))
    out = layout(poisoned(x.sum(axis).shape, x.dtype))
    check_reduction(backend, "sum", layout(x), axis, out=out)


@each_axis
def test_a_broadcast_input(backend, rng, axis):
    check_reduction(backend, "sum", np.broadcast_to(sample(rng, 83), (37, 83)), axis)


def test_reversed_rows(backend):
    x = np.arange(1, 131, dtype=np.float32).reshape(2, 65)[::-1]
    assert_equal(backend.run(sk.sum, x, -1), [6370, 2145], np.float32)


@pytest.mark.parametrize(
    ("name", "want"),
    [("sum", 0.0), ("prod", 1.0), ("all", True), ("any", False), ("logsumexp", -np.inf)],
)
@sweep(name=["prod", "all", "any"])
def test_an_empty_axis_gives_the_identity(backend, name, want):
    assert_equal(backend.run(getattr(sk, name), np.ones((2, 0)), -1), [want, want])


@pytest.mark.parametrize("function", [sk.min, sk.max])
def test_extremes_need_an_element_only_along_the_reduced_axes(backend, function):
    assert_equal(backend.run(function, np.ones((0, 2)), -1), np.ones(0))
    with pytest.raises(ValueError, match=r"\(2, 0\) is empty"):
        backend.run(function, np.ones((2, 0)), -1)


@sweep
@large
@pytest.mark.parametrize(("name", "dtype"), [("sum", np.int8), ("logsumexp", np.float32)])
@pytest.mark.parametrize("short", [2, 3, 7, 16])
def test_a_short_kept_axis_that_interleaves(backend, rng, name, dtype, short):
    for batch, long in [(1, 2), (2, 21), (3, 1030), (2, 100_003)]:
        x = before_guard_page(sample_for(name, rng, (batch, long + 1, short), dtype))[:, 1:]
        check_reduction(backend, name, x, 1)
    check_reduction(backend, name, x, (0, 1))


def test_a_named_dtype_casts_the_input_first(backend):
    assert_equal(backend.run(sk.sum, np.float32([0.5, 1.5, 2.5]), dtype=np.int32), 3, np.int32)
    assert_equal(backend.run(sk.prod, np.int32([16, 8]), dtype=np.int8), -128, np.int8)
    assert_equal(backend.run(sk.sum, np.float32([2**24, 1]), dtype=float), 2.0**24 + 1)
    assert_equal(backend.run(sk.sum, np.float32([2049, -2048]), dtype=np.float16), 0, np.float16)


@each_axis
@pytest.mark.parametrize("name", ["sum", "min", "max", "logsumexp"])
@sweep(name=["sum", "logsumexp"])
def test_one_nan_anywhere_wins(backend, rng, name, axis):
    x = sample(rng, (131, 131))
    x[np.arange(131), np.arange(131)] = np.nan
    x[70, 70] = 0
    check_reduction(backend, name, x, axis)


@large
def test_one_nan_in_a_long_row_wins(backend):
    for position in [0, 4095, 4096, 65535, 65536, 262143, 262144, -1]:
        x = np.zeros(1_000_003, np.float32)
        x[position] = np.nan
        assert_equal(backend.run(sk.max, x), np.nan, np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_special_values(backend, name):
    """Every pair of them, in rows of ones and in rows that hold nothing else."""
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, -2.0]
    x = np.ones((len(special) ** 2 * 2, 83), np.float32)
    pairs = np.array([(first, second) for first in special for second in special])
    x[::2, [0, -1]] = pairs
    x[1::2] = pairs.repeat([41, 42], axis=1)
    check_reduction(backend, name, x, 1)


def test_truth_is_not_lost_in_a_conversion(backend):
    assert_equal(backend.run(sk.all, np.array([1e-320, np.nan, -0.5, np.inf])), True)
    assert_equal(backend.run(sk.any, np.array([0, 1 << 40, 0])), True)


def test_logsumexp_neither_overflows_nor_vanishes(backend, rng):
    x = sample(rng, (3, 83)) + np.float32([[1000], [-1000], [0]])
    check_reduction(backend, "logsumexp", x, 1)


@each_axis
@pytest.mark.parametrize("name", ["sum", "min", "max"])
def test_subnormals_are_kept(backend, rng, name, axis):
    x = rng.integers(-99, 99, (37, 83)) * float(np.finfo(np.float32).smallest_subnormal)
    got = backend.run(getattr(sk, name), x.astype(np.float32), axis)
    assert_equal(got, getattr(np, name)(x, axis), np.float32)


@large
def test_long_columns_count_past_the_precision_of_float32(backend):
    assert_equal(backend.run(sk.sum, np.ones((20_000_000, 2), np.float32), 0), [2e7, 2e7], "f4")


@large
def test_halves_accumulate_in_float32(backend):
    assert_equal(backend.run(sk.sum, np.ones(70000, bfloat16)), 70144, bfloat16)


@large
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10**8,), 0), ((4_000_000, 3), 0), ((100_000, 130), 0), ((3000, 2, 3000), (0, 2))],
    ids=str,
)
def test_long_sums_do_not_drift(backend, shape, axis):
    x = np.full(shape, 0.1, np.float32)
    got = backend.run(sk.sum, x, axis)
    want = np.full(got.shape, x.size // got.size * float(np.float32(0.1)))
    assert_close(got, want, 1e-6 * want, np.float32)


@pytest.mark.every_library
@pytest.mark.parametrize("axis", [-1, 0, (0, 2), None, ()], ids=str)
@sweep(axis=[None, ()])
def test_softmax_axes(backend, rng, axis):
    check_softmax(backend, 3 * sample(rng, (7, 3, 83)), axis)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64, np.int8, np.bool])
@sweep(dtype=[np.float16, np.int8, np.bool])
def test_softmax_dtypes(backend, rng, dtype):
    check_softmax(backend, sample(rng, (5, 83), dtype), -1)


@large
@pytest.mark.parametrize(("shape", "axis"), [((3, 49152), 1), ((700, 1031), 1), ((20011, 5), 0)])
def test_softmax_of_long_axes(backend, rng, shape, axis):
    check_softmax(backend, 3 * sample(rng, shape), axis)


def test_softmax_of_huge_and_special_values(backend, rng):
    x = sample(rng, (7, 83))
    x[0] += 1000
    x[1] -= 1000
    x[2, :70] = x[3] = -np.inf
    x[4, 9], x[5, -1] = np.inf, np.nan
    check_softmax(backend, x, 1)
    assert np.isnan(backend.run(sk.softmax, x, 1)[3:6]).all()


@pytest.mark.parametrize("layout", [contiguous, column_major, stepped, flipped])
@sweep(layout=[column_major, stepped])
def test_softmax_in_place(backend, rng, layout):
    x = sample(rng, (7, 83))
    want, x = backend.run(sk.softmax, layout(x), 1), layout(x)
    assert_close(backend.run(sk.softmax, x, 1, out=x), want, 1e-6 * want, np.float32)


def test_softmax_of_nothing(backend):
    check_softmax(backend, np.ones((2, 0), np.float32), 1)


def test_precise_changes_nothing(backend, rng):
    x = sample(rng, (5, 83), np.float16)
    assert_same_bits(backend.run(sk.softmax, x, 1, precise=True), backend.run(sk.softmax, x, 1))
