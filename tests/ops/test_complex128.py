"""complex128, which takes the paths of complex64. The point is that no step rounds to that."""

import numpy as np
import pytest
import torch
from support.backends import swept
from support.compiling import assert_same, compiled
from support.complex_numbers import C64, recurrence, recurrence_in_a_loop
from support.layouts import contiguous, poisoned, stepped, transposed
from support.numerics import CUMSUM_EPSILONS, SUM_EPSILONS, assert_equal, sample

import steelkit as sk

C128 = np.complex128
EPSILON = 2 * 2.0**-52  # twice, as the reference is no wider where a long double is a double
THIRD = (1 + 1j) / 3  # which complex64 does not hold


@pytest.fixture
def backend(backend):
    if backend.library == "mlx.core":
        pytest.skip("MLX has no complex128")
    return backend


def normal(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def turns(rng, *shape):
    return np.exp(rng.uniform(-0.02, 0, shape) + 1j * rng.uniform(-3, 3, shape))


def exact(x):
    return np.asarray(x, np.clongdouble)


def assert_near(got, want, error):
    assert (got.dtype, got.shape) == (C128, want.shape)
    assert (abs(got - want) <= error).all()


def product_error(a, b):
    """As `complex_numbers.product_error`."""
    return (np.sqrt(2 * a.shape[-1]) + 4) * EPSILON * (abs(exact(a)) @ abs(exact(b)))


@pytest.mark.every_library
@pytest.mark.parametrize(
    ("m", "n", "layout"),
    [(37, 19, contiguous), (19, 37, transposed), swept(37, 1, contiguous), swept(37, 19, stepped)],
)
def test_matmul(backend, rng, m, n, layout):
    a, b = layout(normal(rng, m, 35)), normal(rng, 35, n)
    assert_near(backend.run(sk.matmul, a, b), exact(a) @ exact(b), product_error(a, b))


@pytest.mark.parametrize(
    "dtypes", [(C64, np.float64), (np.float32, C128), swept((C64, C128)), swept((np.float64, C64))]
)
def test_narrower_factors_are_promoted(backend, rng, dtypes):
    a, b = (
        normal(rng, *shape).astype(x) if np.dtype(x).kind == "c" else sample(rng, shape, x)
        for x, shape in zip(dtypes, [(37, 35), (35, 19)], strict=True)
    )
    assert_near(backend.run(sk.matmul, a, b), exact(a) @ exact(b), product_error(a, b))


def test_addmm_keeps_all_the_digits_of_alpha_and_beta(backend, rng):
    c, a, b = normal(rng, 19), normal(rng, 37, 35), normal(rng, 35, 19)
    want, error = exact(a) @ exact(b) + c, 2 * product_error(a, b) + 2 * EPSILON * abs(c)
    assert_near(backend.run(sk.addmm, c, a, b, THIRD, THIRD), THIRD * want, error)


def test_c_and_operands_do_not_widen_a_product(backend, rng):
    c, a = normal(rng, 19), normal(rng, 19, 19).astype(C64)
    assert backend.run(sk.addmm, c, a, a, THIRD).dtype == C64
    assert backend.run(sk.matmul, a, a, epilogue=np.add, operands=(c,)).dtype == C64


@pytest.mark.out
def test_out(backend, rng):
    a, b = normal(rng, 37, 35), normal(rng, 35, 19)
    got = backend.run(sk.matmul, a, b, out=transposed(poisoned((37, 19), C128)))
    assert_near(got, exact(a) @ exact(b), product_error(a, b))


@pytest.mark.every_library
@pytest.mark.parametrize("axis", [1, swept(0)])
def test_sum_and_cumsum(backend, rng, axis):
    x = normal(rng, 37, 45)
    error = SUM_EPSILONS * EPSILON * abs(x).sum(axis)
    assert_near(backend.run(sk.sum, x, axis), exact(x).sum(axis), error)
    error = CUMSUM_EPSILONS * EPSILON * abs(x).cumsum(axis)
    assert_near(backend.run(sk.cumsum, x, axis), exact(x).cumsum(axis), error)


def test_dtype_widens_the_carry(backend):
    x = np.array([2**30, 1 + 1j, -(2**30)], C64)
    assert_equal(backend.run(sk.sum, x, dtype=C128), 1 + 1j, C128)
    assert_equal(backend.run(sk.reduce, np.add, x, 0, dtype=C128), 1 + 1j, C128)


def test_prod_and_cumprod(backend, rng):
    x = turns(rng, 5, 300)
    for name in ("prod", "cumprod"):
        want = getattr(np, name)(exact(x), 1)
        assert_near(backend.run(getattr(sk, name), x, 1), want, 2 * 300 * EPSILON * abs(want))


def test_extrema_and_truth(backend):
    x = np.array([[1 + 1e-12j, 1 + 2e-12j, 1], [1e-200j, 1 + 2**-40, 1]])
    assert_equal(backend.run(sk.max, x, 1), x.max(1))
    assert_equal(backend.run(sk.cummin, x, 1), np.minimum.accumulate(x, 1))
    assert_equal(backend.run(sk.all, x, 1), x.all(1))


def test_exponentials(backend, rng):
    """The bounds are those of `test_complex.test_exponentials`."""
    x = normal(rng, 37, 45)
    terms, epsilons = np.exp(exact(x)), 32 * EPSILON
    for ours, add in ((sk.logsumexp, np.sum), (sk.logcumsumexp, np.cumsum)):
        total = add(terms, 1)
        error = epsilons * (add(abs(terms), 1) / abs(total) + abs(np.log(total)))
        assert_near(backend.run(ours, x, 1), np.log(total), error)
    total, size = (y.sum(1, keepdims=True) for y in (terms, abs(terms)))
    error = 2 * epsilons * abs(terms) * size / abs(total) ** 2
    assert_near(backend.run(sk.softmax, x, 1), terms / total, error)


@pytest.mark.parametrize("is_real", [False, True])
def test_pythons_numbers_keep_all_their_digits(backend, rng, is_real):
    """As the gain, as the initial state, and as constants."""
    x = sample(rng, (70, 5), np.float64) if is_real else normal(rng, 70, 5)
    want, size = (
        recurrence_in_a_loop(*(torch.tensor(f(y)) for y in (THIRD, x, THIRD))).numpy()
        for f in (np.asarray, np.abs)
    )
    assert_near(backend.run(recurrence, THIRD, x, THIRD), want, 3 * len(x) * EPSILON * size)

    def prologue(z):
        return z * sk.math.exp(THIRD) + sk.math.where(z.real > 0, THIRD, 0.1j)

    terms = exact(x) * np.exp(THIRD) + np.where(x.real > 0, THIRD, 0.1j)
    error = (SUM_EPSILONS + 4) * EPSILON * (2 * abs(x) + 1).sum(0)
    assert_near(backend.run(sk.reduce, np.add, x, 0, 0, prologue=prologue), terms.sum(0), error)


def test_math_and_lists(rng):
    x = normal(rng, 50)
    assert_near(sk.math.sqrt(x), np.sqrt(exact(x)), 8 * EPSILON * abs(np.sqrt(x)))
    assert_equal(sk.sum([THIRD, 1]), THIRD + 1, C128)


@pytest.mark.gradients
@pytest.mark.tensors
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (sk.matmul, [(3, 4), (4, 2)]),
        swept(recurrence, [(5, 2), (5, 2), (2,)]),
        swept(lambda x: sk.softmax(x, 1), [(2, 5)]),
    ],
    ids=["matmul", "recurrence", "softmax"],
)
def test_two_orders_of_gradients(backend, rng, function, shapes):
    backend.check_two_orders(function, [normal(rng, *shape) for shape in shapes])


@pytest.mark.gradients
@pytest.mark.tensors
@pytest.mark.large
def test_compiled(backend, rng):
    def layer(x):
        return sk.cumsum(sk.addmm(x, x, x, THIRD), 0).abs()

    torch.compiler.reset()
    assert_same(compiled(layer), layer, backend.array(normal(rng, 19, 19)).requires_grad_())


def test_mlx_has_none():
    mx = pytest.importorskip("mlx.core")
    assert sk.matmul(mx.ones(2), [1j, 2]).dtype == mx.complex64
    with pytest.raises(ValueError, match="sum: an MLX array cannot have dtype complex128"):
        sk.sum(mx.ones(2), dtype=C128)
