"""The accuracy of sk.math and of NumPy's transcendental functions."""

import math

import mpmath
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, finfo
from support import ulps
from support.expressions import all_pairs, check_each, each_result, in_kernel
from support.numerics import HALVES, assert_close, assert_equal, assert_same_bits, wide
from support.references import extended
from support.ulps import UNARY, hard_arguments, special_values

import steelkit as sk

ULPS = 6  # CUDA documents up to 5 for its own functions, and a composite adds a rounding or two

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])
needs_long_doubles = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="needs floats wider than float64"
)

UNARY_UFUNCS = [
    *(np.cbrt, np.log2, np.log10, np.tan, np.arcsin, np.arccos, np.arctan),
    *(np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh),
    *(np.reciprocal, np.square, np.deg2rad, np.radians, np.rad2deg, np.degrees),
    *(np.exp, np.exp2, np.expm1, np.log, np.log1p, np.sqrt, np.tanh, np.sin, np.cos),
]
BINARY_UFUNCS = [np.divide, np.power, np.hypot, np.arctan2, np.logaddexp]


def tolerance(want, dtype):
    """A few ulps, and a flush to zero of a subnormal result."""
    info = np.finfo(dtype)
    return ULPS * wide(np.spacing(np.minimum(abs(want), info.max / 2).astype(dtype))) + info.tiny


def each_float32(step, device):
    """Each `step`th bit pattern, in pieces."""
    piece = step << (26 if device == "cuda" else 16)
    for start in range(-(1 << 31), 1 << 31, piece):
        bits = torch.arange(start, min(start + piece, 1 << 31), step, device=device)
        yield bits.int().view(torch.float32)


def assert_documented(worst, title):
    print(f"\n{title}\n{worst}")
    bounds = ulps.documented_bounds()
    assert {name: seen for name, seen in worst.seen.items() if seen[0] > bounds[name]} == {}


@pytest.fixture
def count(backend, pytestconfig):
    """Of each kind of argument."""
    if backend.name == "interpreter":
        return 400
    return 20_000 if backend.uses_triton or pytestconfig.getoption("sweep") else 2000


def test_float32_errors_are_as_documented(backend, rng, count, pytestconfig):
    worst = ulps.Worst()
    tried = [hard_arguments(rng, np.float32, count)]
    if backend.name == "cuda":
        for x in each_float32(1, "cuda"):
            y = x.flip(0)
            worst.add(ulps.each_function(x, y), x, y)
    elif not backend.uses_triton:
        step = 251 if pytestconfig.getoption("sweep") else 16381
        tried += [x.numpy() for x in each_float32(step, "cpu")]
    for x in tried:
        y = rng.permutation(x)
        results = backend.run(ulps.each_function, x, y)
        worst.add(map(torch.tensor, results), torch.tensor(x), torch.tensor(y))
    assert_documented(worst, f"float32 on {backend}")


@needs_long_doubles
def test_float64_errors_are_as_documented(backend, rng, count):
    any_bits = rng.integers(0, 1 << 64, count, np.uint64).view(np.float64)
    worst, x = ulps.Worst(), np.append(hard_arguments(rng, np.float64, count), any_bits)
    y = rng.permutation(x)
    worst.add(backend.run(ulps.each_function, x, y), x, y)
    assert_documented(worst, f"float64 on {backend}")


@needs_long_doubles
def test_the_references_for_erf_are_within_a_tenth_of_an_ulp():
    x = np.append(np.linspace(-6, 6, 97), [1e-30, 1.499, 12.0]).astype(np.longdouble)
    with mpmath.workprec(100):
        for ours, exact in [(ulps.long_erf, mpmath.erf), (ulps.long_erfc, mpmath.erfc)]:
            for argument, got in zip(x, ours(x), strict=True):
                want = np.longdouble(str(exact(float(argument))))
                assert abs(got - want) <= 2**-53 / 10 * abs(want)


@needs_long_doubles
@each_float
@pytest.mark.parametrize("name", UNARY)
def test_math_on_plain_arrays(rng, name, dtype):
    x = hard_arguments(rng, dtype)
    got = getattr(sk.math, name)(x)
    assert got.dtype == dtype
    with np.errstate(all="ignore"):
        assert ulps.errors(name, got, x).max() <= ULPS


@each_float
def test_unary_ufuncs(backend, rng, dtype):
    x = hard_arguments(rng, dtype)

    def check(ufunc, got):
        want = ufunc(extended(x))
        assert_close(got, want, tolerance(want, dtype), dtype)

    check_each(each_result(backend, {ufunc: ufunc for ufunc in UNARY_UFUNCS}, x), check)


@each_float
def test_binary_ufuncs(backend, rng, dtype):
    x, y = (
        np.concatenate([special, rng.permutation(hard_arguments(rng, dtype, 150))])
        for special in all_pairs(special_values(dtype))
    )
    functions = {ufunc: ufunc for ufunc in BINARY_UFUNCS} | {np.logaddexp: sk.math.logaddexp}

    def check(ufunc, got):
        want = ufunc(extended(x), extended(y))
        # logaddexp adds up to log 2 to the larger argument, and the two may cancel.
        size = np.maximum(abs(want), 1) if ufunc is np.logaddexp else want
        assert_close(got, want, tolerance(size, dtype), dtype)

    check_each(each_result(backend, functions, x, y), check)


@each_float
def test_constant_powers(backend, rng, dtype):
    x = hard_arguments(rng, dtype, 50)
    exponents = [0, 1, 2, 3.0, 4, 5, 0.5, 1.5, -1, -2]

    def check(exponent, got):
        want = np.sqrt(extended(x)) if exponent == 0.5 else extended(x) ** exponent
        assert_close(got, want, tolerance(want, dtype), dtype)

    check_each(each_result(backend, {p: lambda x, p=p: x**p for p in exponents}, x), check)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_result_stored_as_a_half_is_within_an_ulp_of_it(backend, rng, dtype):
    x = np.concatenate([rng.uniform(-reach, reach, 300) for reach in (0.01, 1, 9)]).astype(dtype)
    results = in_kernel(backend, lambda x: tuple(getattr(sk.math, name)(x) for name in UNARY), x)

    def check(name, got):
        want = UNARY[name](torch.from_numpy(wide(x))).numpy()
        error = float(finfo(dtype).eps) * abs(want) + float(finfo(dtype).tiny)
        assert_close(got, want, error, dtype)

    check_each(zip(UNARY, results, strict=True), check)


def test_selection_passes_nan_on(backend):
    x, y = all_pairs(special_values(np.float32))
    functions = {
        np.maximum: sk.math.maximum,
        np.minimum: sk.math.minimum,
        (lambda x, y: np.isnan(x)): lambda x, y: sk.math.isnan(x),
        (lambda x, y: np.where(x, y, 7)): lambda x, y: sk.math.where(x, y, 7),
        (lambda x, y: np.clip(x, y, 2)): lambda x, y: sk.math.clip(x, y, 2),
        (lambda x, y: np.clip(x, None, y)): lambda x, y: sk.math.clip(x, None, y),
        (lambda x, y: np.clip(x, y, None)): lambda x, y: sk.math.clip(x, a_min=y, a_max=None),
    }
    for reference, got in each_result(backend, functions, x, y):
        assert_equal(got, reference(x, y))
    for reference, function in functions.items():
        assert_equal(function(x, y), reference(x, y))


@pytest.mark.parametrize("dtype", [np.bool, np.int8, np.int64, np.float16, bfloat16])
def test_plain_halves_and_integers_are_computed_in_float32(dtype):
    x = np.arange(3).astype(dtype)
    for name in UNARY.keys() - {"floor", "relu"}:
        function = getattr(sk.math, name)
        assert_same_bits(function(x), function(x.astype(np.float32)))


def test_integers_meet_a_float64_without_passing_through_float32():
    assert_equal(sk.math.logaddexp(np.array([2**24 + 1]), np.zeros(1)), [2.0**24 + 1])


def test_numbers_alone_give_a_number_that_stays_weak():
    assert type(sk.math.sqrt(2)) is float
    assert sk.math.sqrt(2) == math.sqrt(2)
    assert type(sk.math.maximum(2, 3)) is int
    assert type(sk.math.sqrt(np.float32(2))) is np.float32


def test_plain_arrays_broadcast_and_may_be_lists_or_empty():
    assert_equal(sk.math.maximum([[1], [4]], np.float32([2, 3])), [[2, 3], [4, 4]], np.float32)
    assert_equal(sk.math.gelu(np.ones((0, 3))), np.ones((0, 3)))


def test_a_result_never_shares_memory_with_its_argument():
    x = np.arange(3)
    for result in (sk.math.cast(x, x.dtype), sk.math.floor(x), sk.math.clip(x, None, None)):
        assert not np.shares_memory(result, x)


def test_a_number_that_a_plain_array_cannot_hold_is_refused_rather_than_wrapped():
    with pytest.raises(ValueError, match="300 does not fit uint8"):
        sk.math.minimum(np.uint8([1, 200]), 300)


@pytest.mark.parametrize("argument", [None, "1", np.ma.array([1.0])], ids=repr)
def test_what_is_no_plain_array_is_refused(argument):
    with pytest.raises(TypeError, match=r"numbers|numpy\.ma"):
        sk.math.exp(argument)
