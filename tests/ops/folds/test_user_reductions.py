"""reduce, with a user's operator."""

import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import stepped, transposed
from support.numerics import SUM_EPSILONS, assert_close, assert_equal, epsilon, sample, wide

import steelkit as sk

each_kernel = pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((37, 83), 1),
        ((37, 83), 0),
        pytest.param((2, 300_007), 1, marks=pytest.mark.large),
        pytest.param((100_003, 5), 0, marks=pytest.mark.large),
    ],
    ids=["rows", "columns", "long-rows", "long-columns"],
)


def add_parts(x, y):
    return tuple(map(operator.add, x, y))


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_root_mean_square(backend, rng, dtype):
    x = sample(rng, (5, 576), dtype)
    stages = {"prologue": np.square, "epilogue": lambda total: sk.math.rsqrt(total / 576 + 1e-5)}
    got = backend.run(sk.reduce, operator.add, x, 0, -1, keepdims=True, **stages)
    want = ((wide(x) ** 2).mean(-1, keepdims=True) + 1e-5) ** -0.5
    assert_close(got, want, (SUM_EPSILONS + 4) * epsilon(dtype) * want, dtype)


@each_kernel
def test_the_stages_see_each_element_and_each_result_once(backend, rng, shape, axis):
    """The prologue does not map 0 to the identity, so it must not meet a tile's padding."""
    x = sample(rng, shape, np.int32)
    stages = {"prologue": lambda v: (v + 1, 1), "epilogue": lambda total, n: (n, 3 * total - 1)}
    count, total = backend.run(sk.reduce, add_parts, x, (0, 0), axis, **stages)
    assert_equal(total, 3 * (x + 1).sum(axis, np.int32) - 1)
    assert_equal(count, np.full(total.shape, shape[axis]), np.int64)


@each_kernel
@pytest.mark.sweep(axis=[0])
def test_argmax_carries_a_float_beside_an_integer(backend, rng, shape, axis):
    def first_largest(x, y):
        wins = (x[0] > y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))
        return sk.math.where(wins, x[0], y[0]), sk.math.where(wins, x[1], y[1])

    x = sample(rng, shape, np.float16)
    index = np.expand_dims(np.arange(shape[axis]), 1 - axis)
    largest, where = backend.run(sk.reduce, first_largest, (x, index), (-np.inf, 1 << 62), axis)
    assert_equal(largest, x.max(axis))
    assert_equal(where, x.argmax(axis))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_inputs_broadcast_and_differ_in_layout(backend, rng, axis):
    x, y, z = (sample(rng, shape, np.int32) for shape in [(37, 83), (37, 83), (37, 1)])
    xs = (transposed(x), stepped(y), z, 3)
    got = backend.run(
        sk.reduce, operator.xor, xs, 0, axis, prologue=lambda x, y, z, s: x * y + z * s
    )
    assert_equal(got, np.bitwise_xor.reduce(x * y + z * 3, axis))


def test_an_identity_other_than_zero(backend, rng):
    x = sample(rng, (37, 83), np.uint8) | np.uint8(0x90)
    assert_equal(backend.run(sk.reduce, operator.and_, x, -1, 1), np.bitwise_and.reduce(x, 1))


def test_the_identity_is_cast_to_the_carry_which_combine_may_widen(backend):
    x = np.int8([-7, -3, -100])
    assert_equal(backend.run(sk.reduce, sk.math.maximum, x, -np.inf), -3, np.int8)
    assert_equal(backend.run(sk.reduce, lambda x, y: (x + y) * 1.0, x, 0), -110, np.float32)


@pytest.mark.parametrize(
    ("dtypes", "stored"),
    [
        ((np.float16, np.float16), np.float16),
        ((np.float16, np.int32), np.float16),
        ((np.float16, bfloat16), np.float32),
        ((np.float16, np.float32), np.float32),
        ((np.int8, np.uint8), np.int16),
    ],
)
@pytest.mark.sweep(stored=[np.float32, np.int16])
def test_a_float32_is_stored_as_a_half_only_if_all_floats_were_that_half(backend, dtypes, stored):
    xs = tuple(np.full(5, 2, dtype) for dtype in dtypes)
    assert_equal(backend.run(sk.reduce, operator.add, xs, 0, prologue=operator.mul), 20, stored)


def test_dtype_names_what_is_stored_and_never_narrows_the_carry(backend):
    x = np.float32([0.5, 0.75, 1.5])
    first, second = backend.run(sk.reduce, add_parts, (x, x), (0, 0), dtype=(np.int8, np.float64))
    assert_equal(first, 2, np.int8)
    assert_equal(second, 2.75, np.float64)
    for part in backend.run(sk.reduce, add_parts, (x, x), (0, 0), dtype=np.float16):
        assert_equal(part, 2.75, np.float16)


def test_a_number_in_the_carry_takes_the_type_that_combine_gives_it(backend):
    def merge_moments(x, y):
        count = x[0] + y[0]
        share, gap = y[0] / sk.math.maximum(count, 1), y[1] - x[1]
        return count, x[1] + gap * share, x[2] + y[2] + gap * gap * x[0] * share

    x = np.float32([0.5, 1.0, 2.25, 4.0])
    stages = {"prologue": lambda v: (1, v, 0), "epilogue": lambda n, mean, squares: squares / n}
    got = backend.run(sk.reduce, merge_moments, x, (0, 0, 0), **stages)
    assert_close(got, wide(x).var(), 16 * epsilon(np.float32) * wide(x).var(), np.float32)


def test_an_empty_axis_gives_the_epilogue_of_the_identity(backend):
    x = np.ones((2, 0), np.float32)
    got = backend.run(sk.reduce, operator.mul, x, 1, 1, epilogue=lambda product: product + 4)
    assert_equal(got, [5, 5], np.float32)


def test_no_axes_leave_only_the_prologue_and_the_epilogue(backend, rng):
    x = sample(rng, (3, 5), np.int32)
    got = backend.run(sk.reduce, operator.add, x, 0, (), prologue=np.square, epilogue=operator.neg)
    assert_equal(got, -(x * x))


def test_ops_keep_equal_identities_apart(backend):
    add, nothing = sk.op(lambda x, y: x + y), np.empty(0, np.float32)
    for identity in (0.0, -0.0, 0.0):
        assert np.signbit(backend.run(sk.reduce, add, nothing, identity)) == np.signbit(identity)
