"""The built-in scans."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import (
    column_major,
    flipped,
    padded,
    poisoned,
    stepped,
)
from support.numerics import DTYPES, assert_close, assert_equal, assert_same_bits, sample
from support.references import check_scan, sample_for

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

NAMES = ["cumsum", "cumprod", "cummin", "cummax", "logcumsumexp"]
each_axis = pytest.mark.parametrize("axis", [0, 1], ids=["columns", "rows"])
each_direction = pytest.mark.parametrize(
    "flags", [{}, {"reverse": True, "inclusive": False}], ids=["forward", "reverse-exclusive"]
)


@pytest.mark.every_library
@each_axis
@each_direction
@pytest.mark.parametrize("name", NAMES)
@sweep(name=["cumprod", "cummin"])
def test_operators(backend, rng, name, axis, flags):
    check_scan(backend, name, sample_for(name, rng, (37, 83)), axis, **flags)


@each_axis
@pytest.mark.parametrize("flags", [{"reverse": True}, {"inclusive": False}], ids=str)
@pytest.mark.parametrize("name", ["cumsum", pytest.param("logcumsumexp", marks=sweep)])
def test_each_flag_alone(backend, rng, name, axis, flags):
    check_scan(backend, name, sample(rng, (37, 83)), axis, **flags)


@pytest.mark.parametrize("axis", [pytest.param(0, marks=sweep), 1])
@pytest.mark.parametrize("dtype", DTYPES)
@sweep(dtype=[np.int16, np.uint8, np.uint16, np.uint32, np.int64])
def test_cumsum_of_every_dtype(backend, rng, dtype, axis):
    check_scan(backend, "cumsum", sample(rng, (37, 83), dtype), axis)


@pytest.mark.parametrize(
    ("name", "dtype", "axis"),
    [
        ("cummax", np.bool, 1),
        ("cummax", np.int8, 0),
        ("cummin", np.uint64, 1),
        ("cummin", bfloat16, 0),
        ("cumprod", np.int32, 1),
        ("logcumsumexp", np.int8, 1),
        ("logcumsumexp", np.float64, 0),
    ],
)
@sweep(dtype=[np.int8, np.int32])
def test_an_exclusive_scan_starts_with_the_identity(backend, rng, name, dtype, axis):
    check_scan(backend, name, sample_for(name, rng, (37, 83), dtype), axis, inclusive=False)


@sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES[1:])
def test_other_operators_on_every_dtype(backend, rng, name, dtype):
    check_scan(backend, name, sample_for(name, rng, (5, 83), dtype), 1, inclusive=False)


@each_direction
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((3, 1, 5), 1),
        ((3, 64, 5), -2),
        ((130, 3), 1),
        ((2, 1024), 1),
        ((5001,), 0),
        pytest.param((1_000_003,), 0, marks=large),
        pytest.param((3, 300_007), 1, marks=large),
        pytest.param((300_007, 3), 0, marks=large),
        pytest.param((3, 300_007), 0, marks=large),
        pytest.param((300_007, 3), 1, marks=large),
        pytest.param((2, 4099, 131), 1, marks=large),
    ],
    ids=str,
)
@sweep(shape=[(1,), (3, 1, 5), (3, 64, 5), (130, 3), (5001,), (2, 4099, 131)])
def test_shapes(backend, rng, shape, axis, flags):
    check_scan(backend, "cumsum", sample(rng, shape, np.int32), axis, **flags)


@sweep
@large
@each_axis
@each_direction
def test_every_remainder_of_a_vector(backend, rng, axis, flags):
    for size in range(1, 140):
        check_scan(backend, "cumsum", sample(rng, (size, 141 - size)), axis, **flags)


@large
@pytest.mark.parametrize("name", ["cumsum", "cummax", "logcumsumexp"])
@pytest.mark.parametrize("shape", [(200_003,), (50_021, 5)], ids=str)
@sweep(name=["cummax"])
def test_long_floats(backend, rng, name, shape):
    check_scan(backend, name, sample(rng, shape), 0)


@pytest.mark.parametrize(
    "x",
    [np.array(3.0), np.arange(24.0).reshape(2, 3, 4), np.arange(24.0).reshape(2, 3, 4).T],
    ids=["scalar", "contiguous", "transposed"],
)
def test_no_axis_scans_in_row_major_order(backend, x):
    check_scan(backend, "cumsum", x)


@pytest.mark.parametrize(("shape", "axis"), [((0,), 0), ((0, 3), 1), ((3, 0), 1), ((2, 0), None)])
def test_empty_axes(backend, shape, axis):
    check_scan(backend, "cummax", np.ones(shape, np.float32), axis)


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("layout", [column_major, padded, stepped, flipped])
@sweep(layout=[padded, column_major])
def test_layouts(backend, rng, layout, axis):
    x = sample(rng, (19, 3, 37))
    check_scan(backend, "cumsum", layout(x), axis)
    check_scan(backend, "cumsum", x, axis, out=layout(poisoned(x.shape, x.dtype)))


@each_axis
def test_a_broadcast_input(backend, rng, axis):
    check_scan(backend, "cumsum", np.broadcast_to(sample(rng, 83), (37, 83)), axis)


@sweep
@each_axis
@each_direction
def test_short_and_costly_scans(backend, rng, axis, flags):
    for name, shape in [("cumsum", (37, 3)), ("logcumsumexp", (37, 5)), ("logcumsumexp", (2, 301))]:
        x, out = sample(rng, shape, np.float16), poisoned(shape, np.float16)
        check_scan(backend, name, x, axis, out=out, **flags)


def test_a_named_dtype_casts_the_input_first(backend):
    halves = np.float32([0.5, 1.5, 2.5])
    assert_equal(backend.run(sk.cumsum, halves, dtype=np.int32), [0, 1, 3], np.int32)
    assert_equal(backend.run(sk.cumprod, np.int32([16, 8, 2]), dtype=np.int8), [16, -128, 0], "i1")
    assert_equal(backend.run(sk.cumsum, np.float32([2**24, 1]), dtype=float), [2.0**24, 2**24 + 1])


@pytest.mark.parametrize(("dtype", "last"), [(np.float16, 5000), (bfloat16, 4992)])
def test_halves_accumulate_in_float32(backend, dtype, last):
    got = backend.run(sk.cumsum, np.ones(5000, dtype))
    assert_equal(got, np.arange(1.0, 5001).astype(dtype))
    assert got[-1] == last


def test_nan_persists(backend):
    x = np.float32([1, 3, np.nan, 5, 4])
    assert_equal(backend.run(sk.cummax, x), [1, 3, np.nan, np.nan, np.nan], np.float32)


@each_axis
@each_direction
@pytest.mark.parametrize("name", NAMES)
@sweep(name=["cumprod", "cummin"])
def test_nan_and_infinity_reach_only_what_follows_them(backend, rng, name, axis, flags):
    x = sample_for(name, rng, (37, 83))
    x[np.arange(37), np.arange(37) * 2] = np.resize([np.nan, np.inf, -np.inf], 37)
    check_scan(backend, name, x, axis, **flags)


def test_logcumsumexp_of_infinities(backend):
    x = np.float32([[-np.inf, -np.inf, 0], [np.inf, np.inf, 1]])
    want = np.float32([[-np.inf, -np.inf, 0], [np.inf, np.inf, np.inf]])
    assert_equal(backend.run(sk.logcumsumexp, x, 1), want)


def test_logcumsumexp_keeps_early_terms_that_later_ones_dwarf(backend):
    x = np.linspace(-1000, 1000, 83, dtype=np.float32)
    check_scan(backend, "logcumsumexp", np.stack([x, -x]), 1)


@each_axis
@pytest.mark.parametrize("name", ["cumsum", "cummin", "cummax"])
@sweep(name=["cummin"])
def test_subnormals_are_kept(backend, rng, name, axis):
    x = rng.integers(-99, 99, (37, 83)) * float(np.finfo(np.float32).smallest_subnormal)
    ufunc = {"cumsum": np.add, "cummin": np.minimum, "cummax": np.maximum}[name]
    got = backend.run(getattr(sk, name), x.astype(np.float32), axis)
    assert_equal(got, ufunc.accumulate(x, axis), np.float32)


@large
def test_the_same_bits_every_time(backend, rng):
    x = sample(rng, 1_000_003)
    first = backend.run(sk.cumsum, x)
    for _ in range(9):
        assert_same_bits(backend.run(sk.cumsum, x), first)


@large
@pytest.mark.parametrize("shape", [(10**8,), (4_000_000, 2)], ids=str)
def test_long_sums_do_not_drift(backend, shape):
    tenth = np.float32(0.1)
    got = backend.run(sk.cumsum, np.full(shape, tenth), 0).reshape(shape[0], -1)
    for start in range(0, len(got), 1 << 18):  # in pieces that stay in the cache
        piece = got[start : start + (1 << 18)]
        want = np.arange(start + 1.0, start + 1 + len(piece))[:, None] * float(tenth)
        assert_close(piece, np.broadcast_to(want, piece.shape), 1e-5 * want, np.float32)
