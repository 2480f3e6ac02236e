"""The accuracy of sk.math and of NumPy's transcendental functions."""

import math

import numpy as np
import pytest
from expressions import all_pairs, check_each, each_result, in_kernel
from ml_dtypes import bfloat16, finfo
from numerics import HALVES, assert_close, assert_equal, assert_same_bits, wide
from references import extended

import steelkit as sk

ULPS = 6  # CUDA documents up to 5 for its own functions, and a composite adds a rounding or two

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def through_python(function):
    return lambda x: np.vectorize(function, otypes=[float])(wide(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh_exponent(x):
    return 2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)


MATH = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": through_python(math.erf),
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * through_python(math.erfc)(-x / np.sqrt(2)),
    "gelu_tanh": lambda x: x * sigmoid(gelu_tanh_exponent(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
UNARY_UFUNCS = [
    *(np.cbrt, np.log2, np.log10, np.tan, np.arcsin, np.arccos, np.arctan),
    *(np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh),
    *(np.reciprocal, np.square, np.deg2rad, np.radians, np.rad2deg, np.degrees),
    *(np.exp, np.exp2, np.expm1, np.log, np.log1p, np.sqrt, np.tanh, np.sin, np.cos),
]
BINARY_UFUNCS = [np.divide, np.power, np.hypot, np.arctan2, np.logaddexp]


def special_values(dtype):
    info = np.finfo(dtype)
    magnitudes = np.array([0, info.tiny, info.eps, 0.5, 1, 2, 3, 100, info.max, np.inf], dtype)
    return np.concatenate([magnitudes, -magnitudes, np.array([np.nan], dtype)])


def arguments(rng, dtype, count=400):
    """Every normal binade, and more densely where functions bend, cross 0 or overflow."""
    info = np.finfo(dtype)
    signs = rng.choice([-1, 1], count)
    near = signs * 2 ** rng.uniform(-info.nmant, -1, count)
    groups = [
        special_values(dtype),
        signs * 2 ** rng.uniform(info.minexp, info.maxexp - 0.01, count),
        signs * 2 ** rng.uniform(-30, 30, count),
        *(rng.uniform(-reach, reach, count) for reach in (1, 4, 16, 160, 1100)),
        *(centre + near for centre in (-1, 1, np.log(info.max) * signs, info.maxexp)),
        np.pi / 2 * rng.integers(-3000, 3000, count),
    ]
    return np.concatenate(groups).astype(dtype)


def tolerance(name, want, x, dtype):
    """A few ulps, and a flush to zero of a subnormal result or of a factor of it."""
    info, x = np.finfo(dtype), np.nan_to_num(extended(x))
    # In their left tails these are exp(-u), which turns u's rounding errors into u times as many.
    steepness = {"gelu": 4 * x * x, "gelu_tanh": 6 * abs(gelu_tanh_exponent(x))}.get(name, 0)
    ulps = ULPS + np.where(x < 0, np.minimum(steepness, 1e4), 0)
    flushed = info.tiny * (np.clip(-x, 1, 1e4) if name in ("silu", "gelu", "gelu_tanh") else 1)
    return ulps * wide(np.spacing(np.minimum(abs(want), info.max / 2).astype(dtype))) + flushed


def check_unary(results, x):
    def check(name, got):
        want = MATH.get(name, getattr(np, name, None))(extended(x))
        assert_close(got, want, tolerance(name, want, x, x.dtype), x.dtype)

    check_each(results, check)


@each_float
def test_math_in_kernels(backend, rng, dtype):
    x = arguments(rng, dtype)
    check_unary(each_result(backend, {name: getattr(sk.math, name) for name in MATH}, x), x)


@each_float
@pytest.mark.parametrize("name", MATH)
def test_math_on_plain_arrays(rng, name, dtype):
    x = arguments(rng, dtype)
    check_unary([(name, getattr(sk.math, name)(x))], x)


@each_float
def test_unary_ufuncs(backend, rng, dtype):
    x = arguments(rng, dtype)
    check_unary(each_result(backend, {ufunc.__name__: ufunc for ufunc in UNARY_UFUNCS}, x), x)


@each_float
def test_binary_ufuncs(backend, rng, dtype):
    x, y = (
        np.concatenate([special, rng.permutation(arguments(rng, dtype, 150))])
        for special in all_pairs(special_values(dtype))
    )
    functions = {ufunc: ufunc for ufunc in BINARY_UFUNCS} | {np.logaddexp: sk.math.logaddexp}

    def check(ufunc, got):
        want = ufunc(extended(x), extended(y))
        # logaddexp adds up to log 2 to the larger argument, and the two may cancel.
        size = np.maximum(abs(want), 1) if ufunc is np.logaddexp else want
        assert_close(got, want, tolerance(ufunc.__name__, size, x, dtype), dtype)

    check_each(each_result(backend, functions, x, y), check)


@each_float
def test_constant_powers(backend, rng, dtype):
    x = arguments(rng, dtype, 50)
    exponents = [0, 1, 2, 3.0, 4, 5, 0.5, 1.5, -1, -2]

    def check(exponent, got):
        want = np.sqrt(extended(x)) if exponent == 0.5 else extended(x) ** exponent
        assert_close(got, want, tolerance("power", want, x, dtype), dtype)

    check_each(each_result(backend, {p: lambda x, p=p: x**p for p in exponents}, x), check)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_result_stored_as_a_half_is_within_an_ulp_of_it(backend, rng, dtype):
    x = np.concatenate([rng.uniform(-reach, reach, 300) for reach in (0.01, 1, 9)]).astype(dtype)
    results = in_kernel(backend, lambda x: tuple(getattr(sk.math, name)(x) for name in MATH), x)

    def check(name, got):
        want = MATH[name](wide(x))
        error = float(finfo(dtype).eps) * abs(want) + float(finfo(dtype).tiny)
        assert_close(got, want, error, dtype)

    check_each(zip(MATH, results, strict=True), check)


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
    for name in MATH.keys() - {"floor", "relu"}:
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
