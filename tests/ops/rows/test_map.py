"""sk.map, and sk.math on each library's arrays."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.gradients import check_gradients, check_two_orders
from support.layouts import flipped, stepped, transposed
from support.numerics import FLOATS, assert_close, assert_equal, epsilon, sample, wide

import steelkit as sk


@pytest.mark.parametrize("dtype", FLOATS)
def test_arrays_broadcast_and_numbers_are_weak(backend, rng, dtype):
    x, y = sample(rng, (3, 1, 70), dtype), sample(rng, (5, 1), dtype)
    got = backend.run(sk.map, lambda x, y, scale: x * y + scale, x, y, 0.25)
    product = wide(x) * wide(y)
    assert_close(got, product + 0.25, epsilon(dtype) * (abs(product) + 0.25), dtype)


@pytest.mark.parametrize("layout", [transposed, stepped, flipped])
def test_each_result_has_the_whole_shape_and_its_own_dtype(backend, rng, layout):
    x, n = layout(sample(rng, (9, 40))), rng.integers(-9, 9, 40).astype(np.int16)
    got = backend.run(sk.map, lambda x, n: (x > n, n * 2, x, 1.5), x, n)
    for result, want in zip(got, (x > n, n * 2, x, np.float32(1.5)), strict=True):
        assert_equal(result, np.broadcast_to(want, x.shape))


def test_dtype_names_one_type_or_one_for_each(backend, rng):
    x = sample(rng, 50)
    assert_equal(backend.run(sk.map, abs, x, dtype=bfloat16), abs(x).astype(bfloat16))
    half, whole = backend.run(sk.map, lambda x: (x, x), x, dtype=(np.float16, None))
    assert_equal(half, x.astype(np.float16))
    assert_equal(whole, x)
    [only] = backend.run(sk.map, lambda x: (-x,), x)
    assert_equal(only, -x)


@pytest.mark.parametrize("shape", [(), (0,), (4, 0, 3)], ids=str)
def test_no_axes_and_no_elements(backend, shape):
    assert_equal(
        backend.run(sk.map, lambda x: x + 1, np.ones(shape, np.int32)), np.full(shape, 2, np.int32)
    )


def test_complex_values(backend, rng):
    x = (rng.integers(-9, 9, 33) + 1j * rng.integers(-9, 9, 33)).astype(np.complex64)
    square, real = backend.run(sk.map, lambda x: (x * x, x.real), x)
    assert_equal(square, x * x)
    assert_equal(real, x.real)


@pytest.mark.out
def test_out_may_be_an_input(backend, rng):
    x = sample(rng, (7, 30))
    want = x - x[0]
    assert_equal(backend.run(sk.map, lambda x, y: x - y, x, x[0], out=x), want)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sk.map(abs), ValueError, "map: got no arrays"),
        (lambda x: sk.map(np.add, x, x[:2]), ValueError, r"\(3,\) and \(2,\) do not broadcast"),
        (lambda x: sk.map(lambda x: (x, x), x, out=x), ValueError, "out= takes one result"),
        (lambda x: sk.map(abs, x, dtype=(int, int)), ValueError, "names 2 types for 1 results"),
        (lambda x: sk.map(sk.math.sum, x), TypeError, "only the function of sk.rowwise"),
        (lambda x: sk.matmul(x, x, epilogue=sk.math.max), TypeError, "only the function of"),
        (lambda x: sk.map(lambda y: y + x, x), TypeError, "cannot capture an array"),
        (lambda x: sk.map(lambda *xs: xs[0], *[x] * 65), ValueError, "xs has 65 values"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(3))


@pytest.mark.gradients
@pytest.mark.parametrize("shared", [(40,), (300, 1), (1, 1), (300, 40)], ids=str)
def test_gradients(backend, rng, shared):
    def function(x, y):
        return x * y + y, x * x

    inputs = [sample(rng, (300, 40)), sample(rng, shared)]
    check_gradients(backend, rng, lambda *xs: sk.map(function, *xs), function, inputs, 12)
    check_two_orders(
        backend,
        lambda *xs: sk.map(function, *xs),
        inputs[0][:3],
        inputs[1][:3, ...] if shared != (40,) else inputs[1],
    )


@pytest.mark.every_library
def test_a_function_is_its_own_reference_on_any_array(backend, rng):
    if backend.name == "dlpack":
        pytest.skip("such an array has no operators")

    def function(x, gain):
        gated = sk.math.where(x > 0, sk.math.clip(x, None, 1), 0.5) * gain
        return gated - sk.math.max(gated)

    x, gain = sample(rng, (4, 30)), np.float32(rng.choice([-2, 0.5, 4], 30))  # so no FMA shows
    assert_equal(backend.run(function, x, gain), backend.run(sk.rowwise, function, x, gain))
    half, is_widened = x.astype(np.float16), backend.library == "numpy"
    for function in (sk.math.relu, sk.math.mean, sk.compile(sk.math.relu)):
        assert backend.run(function, half).dtype == (np.float32 if is_widened else np.float16)
    assert backend.run(lambda x: sk.math.cast(x, np.float32), half).dtype == np.float32
