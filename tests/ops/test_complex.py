"""complex64 in products, reductions, scans and user functions."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.backends import swept
from support.complex_numbers import (
    C64,
    EPSILON,
    assert_near,
    exact,
    normal,
    product_error,
    recurrence,
    recurrence_in_a_loop,
    turns,
)
from support.layouts import (
    NUMPY_ONLY,
    PORTABLE,
    contiguous,
    padded,
    poisoned,
    stepped,
    transposed,
)
from support.numerics import CUMSUM_EPSILONS, SUM_EPSILONS, assert_equal, sample

import steelkit as sk
from steelkit._frameworks.numpy import NUMPY
from steelkit._frameworks.plain import on_views
from steelkit._ops.op import Call
from steelkit._ops.products.ops import Matmul

# Products


def check_matmul(backend, a, b, **options):
    got = backend.run(sk.matmul, a, b, **options)
    assert_near(got, exact(a) @ exact(b), product_error(a, b))


@pytest.mark.every_library
def test_matmul(backend, rng):
    check_matmul(backend, normal(rng, 37, 35), normal(rng, 35, 19))


@pytest.mark.parametrize("right", [contiguous, transposed, swept(stepped)])
@pytest.mark.parametrize("left", [padded, swept(transposed), swept(stepped)])
@pytest.mark.parametrize(("m", "n"), [(37, 19), (19, 37), swept(37, 1), swept(1, 37)])
def test_either_factor_may_be_the_larger_in_any_layout(backend, rng, m, n, left, right):
    check_matmul(backend, left(normal(rng, m, 35)), right(normal(rng, 35, n)))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((35,), (35,)),
        ((37, 35), (35,)),
        ((35,), (35, 37)),
        ((3, 37, 35), (35, 19)),
        ((3, 1, 19, 35), (2, 35, 37)),
        ((19, 1), (1, 37)),
        ((19, 0), (0, 37)),
        ((0, 35), (35, 19)),
    ],
    ids=str,
)
def test_vectors_batches_and_empty_axes(backend, rng, a, b):
    check_matmul(backend, normal(rng, *a), normal(rng, *b))


def test_gather_mm_without_indices_is_matmul(backend, rng):
    a, b = normal(rng, 3, 37, 35), normal(rng, 35, 19)
    assert_equal(backend.run(sk.gather_mm, a, b), backend.run(sk.matmul, a, b))


def test_a_factor_may_be_broadcast(backend, rng):
    a, b = np.broadcast_to(normal(rng, 35), (37, 35)), np.broadcast_to(normal(rng, 35, 1), (35, 19))
    check_matmul(backend, a, b)


@pytest.mark.parametrize("dtype", [np.float32, swept(bfloat16), swept(np.int8)])
@pytest.mark.parametrize(("m", "n"), [(37, 19), (37, 2), swept(19, 37)])
def test_real_times_complex(backend, rng, m, n, dtype):
    if backend.library == "cupy" and dtype is bfloat16:
        pytest.skip("CuPy has no such sum")
    check_matmul(backend, sample(rng, (m, 35), dtype), normal(rng, 35, n))
    check_matmul(backend, normal(rng, m, 35), sample(rng, (35, n), dtype))


@pytest.mark.parametrize("layout", [contiguous, transposed])
@pytest.mark.parametrize("dtype", [C64, np.float32])
def test_the_matrix_of_a_gemv_is_not_copied(layout, dtype):
    matrix, vector = layout(np.ones((300, 200), C64)), np.ones(200, dtype)
    for arrays in ((matrix, vector), (vector, matrix.T)):
        call = on_views(Call(Matmul(), arrays), NUMPY)
        assert sum(x.size for x in call.lower(NUMPY).allocations.values()) < 2000


@pytest.mark.out
@pytest.mark.parametrize("layout", [padded, transposed])
def test_out(backend, rng, layout):
    a, b = normal(rng, 37, 35), normal(rng, 35, 19)
    check_matmul(backend, a, b, out=layout(poisoned((37, 19), C64)))
    got = backend.run(sk.cumsum, a, 0, out=layout(poisoned(a.shape, C64)))
    assert_near(got, exact(a).cumsum(0), CUMSUM_EPSILONS * EPSILON * abs(a).cumsum(0))


@pytest.mark.out
def test_out_may_be_an_input(backend, rng):
    a = normal(rng, 35, 35)
    want, error = exact(a) @ exact(a), product_error(a, a)
    assert_near(backend.run(sk.matmul, a, a, out=a), want, error)


@pytest.mark.every_library
@pytest.mark.parametrize(("alpha", "beta"), [(2 - 1j, np.complex64(0.5j)), swept(2, -3.0)])
def test_addmm(backend, rng, alpha, beta):
    c, a, b = normal(rng, 19), normal(rng, 37, 35), normal(rng, 35, 19)
    error = abs(alpha) * 2 * product_error(a, b) + 2 * EPSILON * abs(beta * c)
    want = alpha * (exact(a) @ exact(b)) + beta * exact(c)
    assert_near(backend.run(sk.addmm, c, a, b, alpha, beta), want, error)


def test_addmm_of_real_matrices_is_complex_if_c_is(backend, rng):
    c, a, b = normal(rng, 19), sample(rng, (37, 35)), sample(rng, (35, 19))
    want, error = exact(a) @ exact(b), product_error(a, b)
    assert_near(backend.run(sk.addmm, c, a, b), want + c, error)
    assert_near(backend.run(sk.addmm, c * np.nan, a, b, beta=0j), want, error)


def test_an_epilogue_may_give_a_real_result(backend, rng):
    """As in the readout of an LRU."""
    a, b, skip = normal(rng, 37, 35), normal(rng, 35, 19), sample(rng, 19)
    options = {"epilogue": lambda y, skip: y.real + skip, "operands": (skip,), "dtype": np.float32}
    got = backend.run(sk.matmul, a, b, **options)
    assert_near(got, (exact(a) @ exact(b)).real + skip, product_error(a, b), np.float32)


# Reductions and scans


def check_sum(backend, x, axis):
    error = SUM_EPSILONS * EPSILON * abs(exact(x)).sum(axis)
    assert_near(backend.run(sk.sum, x, axis), exact(x).sum(axis), error)


def check_cumsum(backend, x, axis, reverse=False):
    def running(values):
        order = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
        return order(order(values).cumsum(axis))

    error = CUMSUM_EPSILONS * EPSILON * running(abs(exact(x)))
    assert_near(backend.run(sk.cumsum, x, axis, reverse=reverse), running(exact(x)), error)


@pytest.mark.every_library
def test_sum_and_cumsum(backend, rng):
    x = normal(rng, 37, 45)
    check_sum(backend, x, 1)
    check_cumsum(backend, x, 1)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [*PORTABLE, *NUMPY_ONLY])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_layouts(backend, rng, layout, axis):
    x = layout(normal(rng, 37, 45))
    check_sum(backend, x, axis)
    check_cumsum(backend, x, axis, reverse=axis == 1)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "axis"), [((400_003,), 0), swept((200_003, 3), 0), swept((1001, 3), 1)], ids=str
)
def test_long_and_narrow_arrays(backend, rng, shape, axis):
    x = normal(rng, *shape)
    check_sum(backend, x, axis)
    check_cumsum(backend, x, axis, reverse=True)


@pytest.mark.parametrize("axis", [1, swept(0)])
def test_prod_and_cumprod(backend, rng, axis):
    """Each multiplication is off by at most 2 epsilons of the product's magnitude."""
    x = turns(rng, 37, 300)
    for name in ("prod", "cumprod"):
        want = getattr(np, name)(exact(x), axis)
        got = backend.run(getattr(sk, name), x, axis)
        assert_near(got, want, 2 * x.shape[axis] * EPSILON * abs(want))


@pytest.mark.parametrize(("name", "pick"), [("max", np.maximum), swept("min", np.minimum)])
def test_extrema_go_by_real_and_then_imaginary_parts(backend, rng, name, pick):
    x = normal(rng, 37, 45).round()
    x[0, 7], x[1, 44] = complex(0, np.nan), complex(np.nan, 0)
    assert_equal(backend.run(getattr(sk, name), x, 1), pick.reduce(x, 1))
    assert_equal(backend.run(getattr(sk, "cum" + name), x, 1), pick.accumulate(x, 1))


def test_either_part_makes_a_number_true(backend):
    x = np.array([[0, 0], [1j, 0], [1j, 1], [complex(0, np.nan), 1]], C64)
    assert_equal(backend.run(sk.all, x, 1), x.all(1))
    assert_equal(backend.run(sk.any, x, 1), x.any(1))


@pytest.mark.parametrize("axis", [1, swept(0)])
def test_exponentials(backend, rng, axis):
    """A sum is off by some epsilons of its terms' magnitudes, and a logarithm by that over the sum.

    Each term is off by the rounding of its exponent, below 8, and by some 8 more.
    """
    x = normal(rng, 37, 45) + C64(100)
    x[1, 1] = -np.inf
    terms, epsilons = np.exp(exact(x) - 100), 32 * EPSILON
    for ours, add in ((sk.logsumexp, np.sum), (sk.logcumsumexp, np.cumsum)):
        total = add(terms, axis)
        error = epsilons * add(abs(terms), axis) / abs(total)
        assert_near(backend.run(ours, x, axis), 100 + np.log(total), error)
    total, size = (y.sum(axis, keepdims=True) for y in (terms, abs(terms)))
    error = 2 * epsilons * abs(terms) * size / abs(total) ** 2
    assert_near(backend.run(sk.softmax, x, axis), terms / total, error)


@pytest.mark.parametrize(
    ("name", "identity"), [("sum", 0), swept("prod", 1), swept("logsumexp", -np.inf)]
)
def test_an_empty_axis_gives_the_identity(backend, name, identity):
    assert_equal(backend.run(getattr(sk, name), np.ones((3, 0), C64), 1), [identity] * 3, C64)


def test_dtype_makes_real_numbers_complex(backend):
    x = np.arange(20, dtype=np.float32)
    assert_equal(backend.run(sk.cumsum, x, dtype=C64), x.cumsum(), C64)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    ["sum", "prod", "min", "max", "all", "any", "softmax", "cumsum", "cumprod", "cummin", "cummax"],
)
def test_against_mlx(rng, name):
    mx = pytest.importorskip("mlx.core")
    x, options = mx.array(turns(rng, 37, 45)), {"inclusive": False} if "cum" in name else {}
    got, want = (getattr(module, name)(x, 1, **options) for module in (sk, mx))
    assert got.dtype == want.dtype
    np.testing.assert_allclose(np.array(got), np.array(want), rtol=1e-4, atol=1e-5)


def test_logarithms_differ_from_mlx_by_whole_turns(rng):
    mx = pytest.importorskip("mlx.core")
    x = mx.array(normal(rng, 37, 45))
    for name in ("logsumexp", "logcumsumexp"):
        got, want = (np.array(getattr(module, name)(x, 1)) for module in (sk, mx))
        np.testing.assert_allclose(np.exp(got - want), 1, atol=1e-3)


# User functions


def check_recurrence(backend, a, b, start=None, **options):
    """A term of h[t] has been through at most t multiplications and additions."""
    arrays = [a, b, *([] if start is None else [start])]
    want, size = (
        recurrence_in_a_loop(*(torch.tensor(f(exact(x))) for x in arrays), **options).numpy()
        for f in (np.asarray, np.abs)
    )
    assert_near(backend.run(recurrence, *arrays, **options), want, 3 * len(b) * EPSILON * size)


@pytest.mark.every_library
def test_a_linear_recurrence(backend, rng):
    check_recurrence(backend, turns(rng, 45), normal(rng, 70, 45), normal(rng, 45))


@pytest.mark.parametrize("shape", [(300,), swept((70, 3)), swept((70, 45))], ids=str)
@pytest.mark.parametrize(("reverse", "inclusive"), [(True, False), swept(False, True)])
def test_a_recurrence_in_any_direction(backend, rng, shape, reverse, inclusive):
    a, b = turns(rng, *shape), normal(rng, *shape)
    check_recurrence(backend, a, b, reverse=reverse, inclusive=inclusive)


def test_a_complex_number_as_the_gain_makes_the_state_complex(backend, rng):
    check_recurrence(backend, 0.5 + 0.75j, sample(rng, (70, 45)), 2j)


def test_a_user_reduction_with_complex_constants(backend, rng):
    x = normal(rng, 37, 45)
    stages = {"prologue": lambda z: 2j * z.conj(), "epilogue": lambda z: (z, abs(z))}
    total, size = backend.run(sk.reduce, np.add, x, 0j, 1, **stages)
    want, error = 2j * exact(x).conj().sum(1), 2 * SUM_EPSILONS * EPSILON * abs(x).sum(1)
    assert_near(total, want, error)
    assert_near(size, abs(want), 2 * error, np.float32)


FUNCTIONS = {
    "arithmetic": lambda x, y: (x * y, x / y, 2 / x, x / y.real, -x - y, 3 * x + 1j),
    "parts": lambda x, y: (x.real, np.imag(x), np.conj(x), abs(x), np.angle(x), y.real.imag),
    "powers": lambda x, y: (x**0, x**2, x**5, x**-3, np.sqrt(x)),
    "exponentials": lambda x, y: (np.exp(x), np.expm1(x / 1024), np.log(16 * x)),
    "choices": lambda x, y: (np.where(x == y, 1, x), np.where(x != 0, y.real, 1j), np.isnan(x)),
}


@pytest.mark.parametrize("name", [x if x == "arithmetic" else swept(x) for x in FUNCTIONS])
def test_operations(backend, rng, name):
    """As the epilogue of a reduction over rows of one element."""
    x, y = normal(rng, 2, 200, 1)
    x[:6, 0], y[0] = [1, -1, 1j, -1j, complex(-4, -0.0), 2 + 2j], 1

    def first(left, right):
        return tuple(np.where(left[2], *pair) for pair in zip(left, right, strict=True))

    stages = {
        "prologue": lambda x, y: (x, y, True),
        "epilogue": lambda x, y, _: FUNCTIONS[name](x, y),
    }
    results = backend.run(sk.reduce, first, (x, y), (0, 0, False), 1, **stages)
    for got, want in zip(results, FUNCTIONS[name](exact(x[:, 0]), exact(y[:, 0])), strict=True):
        assert got.dtype.kind == want.dtype.kind
        np.testing.assert_allclose(got, want, rtol=16 * EPSILON)


def test_division_and_abs_survive_huge_parts():
    huge = np.array([3e30 + 4e30j], C64)
    got = sk.reduce(np.add, huge, 0, epilogue=lambda z: (z / z.conj(), abs(z)))
    np.testing.assert_allclose(got, [(3 + 4j) / (3 - 4j), 5e30], rtol=4 * EPSILON)


def test_math_on_complex_arrays(rng):
    x = normal(rng, 50)
    assert_near(sk.math.exp(x), np.exp(exact(x)), 8 * EPSILON * abs(np.exp(x)))
    assert_equal(sk.math.where(x.real > 0, x, 1j), np.where(x.real > 0, x, 1j))
    assert_equal(sk.math.cast([np.inf], C64), [np.inf], C64)
    assert sk.math.sqrt(-4 + 0j) == 2j


# Arrays


@pytest.mark.gradients
@pytest.mark.tensors
def test_conj_and_neg_bits(backend, rng):
    x = normal(rng, 37, 45)
    tensor = backend.array(x)
    plain = backend.numpy(sk.sum(tensor, 1))
    assert_equal(backend.numpy(sk.sum(tensor.conj(), 1)), plain.conj())
    assert_equal(backend.numpy(sk.sum(torch._neg_view(tensor), 1)), -plain)
    out = torch.empty_like(tensor[:, 0])
    sk.sum(tensor, 1, out=out.conj())
    assert_equal(backend.numpy(out), plain.conj())


Z, X = np.ones((4, 4), C64), np.ones((4, 4), np.float32)
HEADS = X[None, None]
attention = sk.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: sk.sum(Z, dtype=np.float32), ValueError, "lose its imaginary part"),
        (lambda: sk.matmul(Z, Z, dtype=np.float32), ValueError, "lose its imaginary part"),
        (lambda: sk.matmul(X, X, epilogue=lambda y: y * 1j), ValueError, "result complex64"),
        (lambda: sk.scan(np.add, X, 0, 0, initial=1j), ValueError, "lose its imaginary part"),
        (lambda: sk.matmul(Z, Z, epilogue=sk.math.relu), TypeError, "not defined on these complex"),
        (lambda: sk.matmul(Z, Z, epilogue=lambda y: y**0.5), TypeError, "constant whole number"),
        (lambda: sk.block_masked_mm(Z, Z, mask_out=True), ValueError, "needs real numbers"),
        (lambda: sk.block_masked_mm(X, X, mask_out=Z[0, 0]), ValueError, "needs real numbers"),
        (lambda: attention(*[Z[None, None]] * 3), ValueError, "needs real numbers"),
        (lambda: attention(*[HEADS] * 3, mask=Z), ValueError, "needs real numbers"),
        (lambda: attention(*[HEADS] * 3, scale=Z[0, 0]), ValueError, "must be a real number"),
        (lambda: attention(*[HEADS] * 3, score_mod=lambda s, *_: s * 1j), ValueError, "imaginary"),
    ],
)
def test_what_is_refused(attempt, error, message):
    with pytest.raises(error, match=rf"^\w+: .*{message}"):
        attempt()


SIZES = st.sampled_from([1, 2, 17, 32, 33, 65]) | st.integers(17, 70)


@settings(max_examples=4, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.tuples(SIZES, SIZES, SIZES), st.tuples(*[st.sampled_from(PORTABLE)] * 2), st.booleans())
def test_any_shapes_and_layouts(backend, sizes, layouts, reverse):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b = layouts[0](normal(rng, m, k)), layouts[1](normal(rng, k, n))
    check_matmul(backend, a, b)
    check_sum(backend, a, 0)
    check_cumsum(backend, b, 1, reverse)
