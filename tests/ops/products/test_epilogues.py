"""addmm, and matmul's epilogues and their operands."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import contiguous, flipped, poisoned, stepped, transposed
from support.numerics import assert_close, assert_equal, dot_error, epsilon, sample, wide

import steelkit as sk

each_kind = pytest.mark.parametrize(
    ("m", "n"), [(35, 37), (1, 37), (35, 1), (3, 37)], ids=["gemm", "row", "column", "skinny"]
)


def whole(rng, shape, dtype=np.float32):
    """Small whole numbers, on which products and sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def check_addmm(backend, c, a, b, alpha, beta, **options):
    got = backend.run(sk.addmm, c, a, b, alpha, beta, **options)
    scaled, added = alpha * (wide(a) @ wide(b)), beta * wide(c)
    # Each term is rounded with its factor, in its product, and in the sum.
    error = abs(alpha) * dot_error(a, b, a.dtype) + 2 * epsilon(a.dtype) * abs(scaled)
    error += 2 * epsilon(a.dtype) * abs(added)
    assert_close(got, scaled + added, error, options.get("dtype", a.dtype))


@pytest.mark.every_library
@pytest.mark.parametrize("c_shape", [(2, 35, 37), (35, 37), (37,), (35, 1), ()], ids=str)
@pytest.mark.sweep(c_shape=[(35, 37), (35, 1), ()])
def test_addmm_broadcasts_c(backend, rng, c_shape):
    a, b = sample(rng, (2, 35, 21)), sample(rng, (2, 21, 37))
    check_addmm(backend, sample(rng, c_shape), a, b, 0.3, -1.7)


@pytest.mark.parametrize(
    ("dtype", "c_dtype"), [(bfloat16, np.float32), (np.float64, np.int32), (np.float32, np.float64)]
)
@pytest.mark.sweep(c_dtype=[np.int32, np.float64])
def test_addmm_takes_its_dtype_from_a_and_b(backend, rng, dtype, c_dtype):
    a, b = sample(rng, (35, 21), dtype), sample(rng, (21, 37), dtype)
    check_addmm(backend, sample(rng, (35, 37), c_dtype), a, b, 0.1, 0.7)


def test_addmm_of_vectors_and_a_number(backend, rng):
    check_addmm(backend, 2.5, sample(rng, 21), sample(rng, (21, 37)), 2, 3, dtype=np.float16)
    check_addmm(backend, sample(rng, ()), sample(rng, 21), sample(rng, 21), 2, 3)


def test_addmm_adds_by_default(backend, rng):
    a, b, c = whole(rng, (35, 21)), whole(rng, (21, 37)), whole(rng, (35, 37))
    assert_equal(backend.run(sk.addmm, c, a, b), a @ b + c)


def test_addmm_sees_each_new_alpha_and_beta(backend, rng):
    a, b, c = whole(rng, (35, 21)), whole(rng, (21, 37)), whole(rng, (35, 37))
    for alpha, beta in [(1, 1), (2, 1), (0, 3), (0.5, 0), (-1, -1)]:
        got = backend.run(sk.addmm, c, a, b, alpha=alpha, beta=beta)
        assert_equal(got, alpha * (a @ b) + beta * c)


def test_addmm_does_not_read_c_when_beta_is_zero(backend, rng):
    a, b = whole(rng, (35, 21)), whole(rng, (21, 37))
    assert_equal(backend.run(sk.addmm, poisoned((35, 37), np.float32), a, b, beta=0), a @ b)


def test_addmm_over_an_empty_k_is_beta_times_c(backend):
    a, b, c = (np.ones(shape, np.float32) for shape in [(2, 0), (0, 2), (2, 2)])
    assert_equal(backend.run(sk.addmm, c, a, b, beta=2), 2 * c)


def test_addmm_accumulates_in_place(backend, rng):
    a, b, c = whole(rng, (35, 21)), whole(rng, (21, 37)), whole(rng, (35, 37))
    want = a @ b + 2 * c
    assert_equal(backend.run(sk.addmm, c, a, b, beta=2, out=c), want)


@pytest.mark.every_library
@each_kind
def test_operands_of_every_shape(backend, rng, m, n):
    def epilogue(product, full, by_column, by_row, by_batch, scalar):
        return (product + full) * by_column - by_row * scalar + by_batch

    a, b = whole(rng, (2, m, 21)), whole(rng, (2, 21, n))
    operands = (*(whole(rng, shape) for shape in [(2, m, n), (n,), (m, 1), (2, 1, 1)]), 3)
    got = backend.run(sk.matmul, a, b, epilogue=epilogue, operands=operands)
    assert_equal(got, epilogue(a @ b, *operands))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "operand_shape"),
    [
        ((3, 7, 21), (21, 19), (3, 1, 19)),  # keeps the batch from becoming one tall matrix
        ((3, 7, 21), (21, 19), (7, 1)),
        ((3, 7, 21), (21, 19), (3, 7, 19)),
        ((3, 7, 21), (21,), (3, 1)),
        ((21,), (3, 21, 19), (3, 1)),
        ((21,), (3, 21, 19), (19,)),
    ],
    ids=str,
)
@pytest.mark.sweep(operand_shape=[(7, 1), (3, 7, 19), (19,)])
def test_operands_follow_the_axes_of_the_result(backend, rng, a_shape, b_shape, operand_shape):
    a, b, operand = (whole(rng, shape) for shape in (a_shape, b_shape, operand_shape))
    got = backend.run(sk.matmul, a, b, epilogue=np.subtract, operands=(operand,))
    assert_equal(got, a @ b - operand)


@pytest.mark.parametrize("layout", [transposed, stepped, flipped])
@pytest.mark.parametrize("out_layout", [contiguous, transposed])
@pytest.mark.sweep(layout=[stepped])
def test_operand_layouts(backend, rng, layout, out_layout):
    a, b, operand = whole(rng, (35, 21)), whole(rng, (21, 37)), whole(rng, (35, 37))
    out = out_layout(poisoned((35, 37), np.float32))
    got = backend.run(sk.matmul, a, b, epilogue=np.subtract, operands=(layout(operand),), out=out)
    assert_equal(got, a @ b - operand)


@pytest.mark.parametrize("m", [1, 35])
def test_operands_of_other_dtypes_do_not_promote_the_result(backend, rng, m):
    def epilogue(product, keep, code, precise, half, flag):
        return sk.math.where(keep & flag, product * code + precise, half)

    a, b = whole(rng, (m, 21), np.float16), whole(rng, (21, 37), np.float16)
    others = (whole(rng, 37, dtype) for dtype in (np.int8, np.float64, np.float16))
    operands = (sample(rng, (m, 37), np.bool), *others, True)
    got = backend.run(sk.matmul, a, b, epilogue=epilogue, operands=operands)
    assert_equal(got, epilogue(wide(a) @ wide(b), *operands), np.float16)


@pytest.mark.parametrize("m", [1, 35])
@pytest.mark.parametrize(("dtype", "weights"), [(np.float32, bfloat16), (np.float16, np.float16)])
def test_a_gated_activation(backend, rng, m, dtype, weights):
    x, w = sample(rng, (m, 64), dtype), sample(rng, (48, 64), weights)
    bias, up = sample(rng, 48, weights), sample(rng, (m, 48), dtype)

    def epilogue(product, bias, up):
        return sk.math.silu(product + bias) * up

    got = backend.run(sk.matmul, x, w.T, epilogue=epilogue, operands=(bias, up))
    want = epilogue(wide(x) @ wide(w.T), wide(bias), wide(up))
    # The slope of SiLU is below 1.1, and a GPU may compute it to an ulp of a half.
    error = 1.1 * (dot_error(x, w.T, dtype) + epsilon(dtype) * abs(wide(bias))) * abs(wide(up))
    assert_close(got, want, error + (8 * epsilon(dtype) + np.finfo(dtype).eps) * abs(want), dtype)


@pytest.mark.large
@pytest.mark.parametrize(("m", "n", "k"), [(270, 530, 1100), (1, 530, 9000), (4, 40, 30000)])
@pytest.mark.sweep(m=[4])
def test_the_epilogue_runs_once_on_the_whole_sum(backend, rng, m, n, k):
    a, b, bias = whole(rng, (m, k)), whole(rng, (k, n)), whole(rng, n)
    got = backend.run(sk.matmul, a, b, epilogue=lambda x, bias: abs(x) + bias, operands=(bias,))
    assert_equal(got, abs(a @ b) + bias)


def test_the_epilogue_sees_the_product_before_it_is_rounded(backend):
    a, b = np.full((17, 17), 300, np.float16), np.full((17, 17), 301, np.float16)
    got = backend.run(sk.matmul, a, b, epilogue=lambda x: x - 17 * 300 * 301 + 1)
    assert_equal(got, np.ones((17, 17), np.float16))


def test_an_epilogue_may_give_bools_or_ignore_the_product(backend, rng):
    a, b = whole(rng, (35, 21)), whole(rng, (21, 37))
    assert_equal(backend.run(sk.matmul, a, b, epilogue=lambda x: x > 0, dtype=bool), a @ b > 0)
    assert_equal(backend.run(sk.matmul, a, b, epilogue=lambda x: 7), np.full((35, 37), 7, a.dtype))


def test_the_epilogue_runs_over_an_empty_k(backend, rng):
    def epilogue(product, bias, scalar):
        return sk.math.exp(product) * scalar + bias

    a, b, bias = np.ones((3, 0), np.float32), np.ones((0, 5), np.float32), whole(rng, 5)
    got = backend.run(sk.matmul, a, b, epilogue=epilogue, operands=(bias, 2.0))
    assert_equal(got, np.broadcast_to(bias + 2, (3, 5)))


def test_each_new_scalar_is_seen(backend, rng):
    a, b = whole(rng, (35, 21)), whole(rng, (21, 37))
    for scalar in [2.0, -0.25, 3, 1, 0, 1 << 40, True, False, np.float64(0.5)]:
        got = backend.run(sk.matmul, a, b, epilogue=np.multiply, operands=(scalar,))
        assert_equal(got, a @ b * float(scalar))


def test_a_scalar_keeps_its_float64_bits(backend):
    one = np.ones((1, 1))
    assert_equal(backend.run(sk.matmul, one, one, epilogue=np.multiply, operands=(0.1,)), [[0.1]])
