"""Operators, exact ufuncs, promotion and casts in user functions, against NumPy and PyTorch."""

import itertools
import operator

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.expressions import all_pairs, check_each, each_result, in_evaluator, in_kernel
from support.numerics import (
    DTYPES,
    HALVES,
    INTEGERS,
    assert_close,
    assert_equal,
    assert_same_bits,
    epsilon,
    is_float,
    sample,
    wide,
)

import steelkit as sk

sweep = pytest.mark.sweep


def of_first(*functions):
    return {function.__name__: lambda x, y, f=function: f(x) for function in functions}


def of_both(*functions):
    return {repr(function): function for function in functions}


COMPARISONS = of_both(
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
)
ON_EVERYTHING = (
    COMPARISONS
    | of_both(operator.mul, np.multiply, np.maximum, np.minimum)
    | of_both(np.fmax, np.fmin, np.logical_and, np.logical_or, np.logical_xor)
    | of_first(abs, np.absolute, np.logical_not, np.isnan, np.isinf, np.isfinite)
)
ON_NUMBERS = of_both(
    operator.add, np.add, operator.sub, np.subtract, np.fmod, operator.mod, np.remainder
) | of_first(operator.neg, operator.pos, np.negative, np.positive, np.sign, np.signbit)
BITWISE = of_both(
    operator.and_, operator.or_, operator.xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor
) | of_first(operator.invert)
ON_INTEGERS = of_both(
    operator.floordiv, np.floor_divide, operator.lshift, operator.rshift, np.left_shift
) | of_first(np.square)
ROUNDINGS = of_first(np.floor, np.ceil, np.trunc, np.rint, np.fabs)


def edges(rng, dtype):
    """Values at which operators wrap, trap, tie or overflow, and a few random ones."""
    if is_float(dtype):
        finite = [0, 0.1, 0.5, 1, 1.5, 2.5, 7, 255.9, 2**23 + 1, 2**31, 1e19, 1e30]
        values = np.array([*finite, np.inf, np.nan])
        with np.errstate(over="ignore"):
            return np.concatenate([values, -values, sample(rng, 4)]).astype(dtype)
    if dtype == np.bool:
        return np.array([False, True])
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits]).astype(dtype)
    extreme = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype)
    return np.concatenate([small, extreme, sample(rng, 6, dtype)])


def check_like_numpy(backend, functions, *xs, compare=assert_equal):
    results = each_result(backend, functions, *xs)
    check_each(results, lambda name, got: compare(got, functions[name](*xs)))


@pytest.mark.parametrize("dtype", INTEGERS)
@sweep(dtype=[np.int16, np.uint16, np.uint32])
def test_integers(backend, rng, dtype):
    functions = ON_EVERYTHING | ON_NUMBERS | BITWISE | ON_INTEGERS
    check_like_numpy(backend, functions, *all_pairs(edges(rng, dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats(backend, rng, dtype):
    functions = ON_EVERYTHING | ON_NUMBERS | ROUNDINGS | of_both(np.copysign, np.heaviside)
    check_like_numpy(backend, functions, *all_pairs(edges(rng, dtype)))


def test_bools(backend, rng):
    check_like_numpy(backend, ON_EVERYTHING | BITWISE, *all_pairs(edges(rng, np.bool)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floor_division_of_floats(backend, rng, dtype):
    def compare(got, want):  # exact, until whole numbers are closer than a division's error
        assert_close(got, wide(want), 2 * epsilon(dtype) * abs(wide(want)), dtype)

    pairs = all_pairs(edges(rng, dtype))
    check_like_numpy(backend, of_both(operator.floordiv), *pairs, compare=compare)


def test_the_sign_of_zero(backend):
    x, y = np.float32([0, -0.0, 0.25, -0.25, 3, -3]).repeat(2), np.float32([3, -3] * 6)
    functions = ROUNDINGS | of_first(abs, operator.neg)
    functions |= of_both(operator.mul, operator.mod, operator.floordiv, np.fmod, np.copysign)
    check_like_numpy(backend, functions, x, y, compare=assert_same_bits)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, pytest.param(np.int64, marks=sweep)])
def test_integer_powers_wrap(backend, rng, dtype):
    x, y = all_pairs(edges(rng, dtype))
    functions = {f"x ** {p}": lambda x, y, p=p: x**p for p in (0, 1, 2, 7, 100)}
    check_like_numpy(backend, functions | of_both(operator.pow), x, np.maximum(y, 0))


def test_a_negative_power_of_an_integer_truncates(backend):
    (got,) = in_kernel(backend, lambda x: (x**-3,), np.int8([-2, -1, 1, 2]))
    assert_equal(got, [0, -1, 1, 0], np.int8)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_constants_on_either_side(backend, dtype):
    operators = [operator.sub, operator.floordiv, operator.mod, operator.lt, operator.ge]
    operators += [] if is_float(dtype) else [operator.and_, operator.lshift, operator.rshift]
    functions = {}
    for f, constant in itertools.product(operators, (3, -3, 0, dtype(5))):
        functions[f"{f.__name__}(x, {constant!r})"] = lambda x, f=f, c=constant: f(x, c)
        functions[f"{f.__name__}({constant!r}, x)"] = lambda x, f=f, c=constant: f(c, x)
    check_like_numpy(backend, functions, np.arange(-9, 10).astype(dtype))


def test_a_function_whose_first_arguments_are_constants(backend):
    functions = {
        "heaviside": lambda x: np.heaviside(1.0, x),
        "np.clip": lambda x: np.clip(x, -1, 1) + np.where(True, x, 2),
        "clip": lambda x: sk.math.clip(2, 0, x),
        "power": lambda x: np.rint(2**x),
    }
    check_like_numpy(backend, functions, np.arange(-3, 4, dtype=np.float32) + np.float32(0.25))


@pytest.mark.parametrize(
    ("x_dtype", "y_dtype"), [(np.int8, np.uint8), (np.uint64, np.int64), (np.int8, np.uint64)]
)
@sweep(x_dtype=[np.int8])
def test_integers_of_both_signs_compare_by_value(backend, rng, x_dtype, y_dtype):
    x, y = np.meshgrid(edges(rng, x_dtype), edges(rng, y_dtype))
    check_like_numpy(backend, COMPARISONS, x, y)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_a_number_compares_by_value_even_where_it_does_not_fit(backend, rng, dtype):
    x = edges(rng, dtype)
    for number in (-1, 3, 256, -(1 << 40)):
        check_like_numpy(backend, COMPARISONS, x, number)
    constants = {c: lambda x, c=c: (x < c) ^ (x == c) for c in (-1, 256, 1 << 64, -(1 << 70))}
    check_like_numpy(backend, constants, x)


@pytest.mark.parametrize("number", [5, 256, 300, -1000])
def test_a_run_time_number_that_does_not_fit_gives_the_exact_result_wrapped(backend, rng, number):
    x = edges(rng, np.int8)
    functions = of_both(
        operator.add, operator.floordiv, operator.mod, operator.rshift, np.minimum, np.maximum
    )

    def check(name, got):
        assert_equal(got, functions[name](x.astype(np.int64), number).astype(np.int8))

    check_each(each_result(backend, functions, x, number), check)


def test_an_int32_is_divided_by_any_run_time_number(backend, rng):
    x, functions = edges(rng, np.int32), of_both(operator.floordiv, operator.mod, np.fmod)
    for number in (0, -1, 7, -(1 << 31), 1 << 31, -(1 << 31) - 1, (1 << 32) - 1, -(1 << 63)):

        def check(name, got, number=number):
            assert_equal(got, functions[name](x.astype(np.int64), number).astype(np.int32))

        check_each(each_result(backend, functions, x, number), check)


def widened_like_a_traced_value(dtype):
    return np.float32 if dtype in HALVES else dtype


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.combinations_with_replacement(DTYPES, 2))
)
def test_values_promote_as_in_pytorch(first, second):
    x, y = np.ones(1, first), np.ones(1, second)
    names = [np.dtype(widened_like_a_traced_value(dtype)).name for dtype in (first, second)]
    if not is_float(first) and not is_float(second):
        want = np.promote_types(first, second)  # which agrees, and knows all the unsigned types
    else:
        promoted = torch.promote_types(*(getattr(torch, name) for name in names))
        want = np.dtype(str(promoted).removeprefix("torch."))
    if is_float(want) and not is_float(second):
        with pytest.raises(TypeError, match="no integer holds both"):
            in_evaluator(operator.add, x, y)
        return
    product, swapped, quotient = in_evaluator(lambda x, y: (x * y, y * x, x / y), x, y)
    assert (product.dtype, swapped.dtype) == (want, want)
    assert quotient.dtype == (want if is_float(want) else np.float32)


@pytest.mark.parametrize(
    ("dtype", "number", "want"),
    [
        (np.bool, True, np.bool),
        (np.bool, 2, np.int64),
        (np.bool, 2.5, np.float32),
        (np.uint8, 2, np.uint8),
        (np.int64, 2.5, np.float32),
        (np.float16, 2.5, np.float32),
        (np.float32, 2, np.float32),
        (np.float64, 0.1, np.float64),
    ],
)
def test_python_numbers_are_weak(dtype, number, want):
    x = np.ones(1, dtype)
    assert_equal(*in_evaluator(lambda x: x * number, x), [number], want)
    assert_equal(*in_evaluator(operator.mul, x, number), [number], want)


def test_numpy_scalars_are_strong():
    def function(x):
        return x * np.float64(0.1), x + sk.math.cast(2, np.float64), x * bfloat16(2)

    tenth, total, doubled = in_evaluator(function, np.ones(1, np.float32))
    assert_equal(tenth, [0.1])
    assert_equal(total, [3.0])
    assert_equal(doubled, [2], np.float32)


def test_a_choice_between_numbers_stays_weak(backend):
    def function(x, y):
        return x * sk.math.where(x > 1, 3, 2), y * sk.math.where(x > 1, 0.5, 0.25)

    small, halves = in_kernel(backend, function, np.int8([1, 100]), np.float16([1, 1]))
    assert_equal(small, [2, 44], np.int8)
    assert_equal(halves, [0.25, 0.5], np.float16)


def test_halves_are_widened_before_any_arithmetic(backend):
    (got,) = in_kernel(backend, lambda x: (x * x / x + 0.25 - x,), np.float16([60000, 2048]))
    assert_close(got, [0.25, 0.25], 60000 * 4 * epsilon(np.float32), np.float16)


def cast_reference(x, dtype):
    if not is_float(x.dtype) or dtype not in INTEGERS:
        return x.astype(dtype)
    info = np.iinfo(dtype)
    values = np.nan_to_num(wide(x)).tolist()
    return np.array([min(max(int(value), info.min), info.max) for value in values], dtype)


@pytest.mark.parametrize("source", DTYPES)
@sweep(source=[np.int16, np.int32, np.uint8, np.uint16, np.uint32, np.float16])
def test_casts_truncate_saturate_wrap_and_round(backend, rng, source):
    x = edges(rng, source)
    targets = tuple(DTYPES)

    def casts(x):
        return tuple(sk.math.cast(x, dtype) for dtype in targets)

    traced = in_kernel(backend, casts, x, dtype=tuple(map(widened_like_a_traced_value, targets)))
    stored = in_kernel(backend, lambda x: (x,) * len(targets), x, dtype=targets)

    def check_widened(dtype, got):
        assert_equal(got, cast_reference(x, dtype), widened_like_a_traced_value(dtype))

    check_each(zip(targets * 2, casts(x) + traced, strict=True), check_widened)
    results = zip(targets, stored, strict=True)
    check_each(results, lambda dtype, got: assert_equal(got, cast_reference(x, dtype)))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_read_and_written_exactly(backend, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    widened, same = in_kernel(backend, lambda x: (x, x), x, dtype=(np.float32, dtype))
    assert_equal(widened, x.astype(np.float32))
    assert_equal(same, x)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", HALVES)
def test_halves_round_once_to_the_nearest_even(backend, source, dtype):
    """Just beside a tie, a float64 that passed through float32 would be rounded twice."""
    bits = np.arange(0, np.array(np.inf, dtype).view(np.uint16) - 1, 61, np.uint16)
    below, above = bits.view(dtype), (bits + 1).view(dtype)
    tie = ((wide(below) + wide(above)) / 2).astype(source)
    x = np.stack([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)])
    (got,) = in_kernel(backend, lambda x: (x,), x, dtype=dtype)
    assert_equal(got, np.stack([below, np.where(bits % 2, above, below), above]))


def test_a_nan_with_a_small_payload_stays_nan_in_a_half(backend):
    x = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    for got in in_kernel(backend, lambda x: (x, x), x, dtype=tuple(HALVES)):
        assert np.isnan(got.astype(np.float32)).all()
