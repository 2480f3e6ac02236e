"""matmul: shapes, layouts and dtypes."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import (
    before_guard_page,
    contiguous,
    flipped,
    padded,
    poisoned,
    stepped,
    transposed,
)
from support.numerics import assert_close, assert_equal, sample, wide
from support.references import check_matmul

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

# One shape for each kind of kernel, with every edge ragged.
KINDS = {
    "gemm": (67, 83, 45),
    "row": (1, 83, 45),
    "column": (67, 1, 45),
    "skinny": (3, 83, 71),
    "small": (19, 83, 13),
}
each_kind = pytest.mark.parametrize(("m", "n", "k"), KINDS.values(), ids=KINDS)


@pytest.mark.every_library
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 1, 1),
        (64, 64, 64),  # whole tiles
        (67, 35, 131),  # every edge ragged
        (33, 47, 1),  # an outer product
        (1, 1, 1031),  # a dot product
        pytest.param(256, 512, 256, marks=large),
        # Each size in turn passes the cache blocks, and then all do.
        pytest.param(19, 21, 2063, marks=large),
        pytest.param(4111, 21, 19, marks=large),
        pytest.param(19, 4111, 21, marks=large),
        pytest.param(529, 1043, 1061, marks=large),
        pytest.param(17, 17, 70001, marks=large),  # deep enough to split
    ],
)
@sweep(k=[19, 21])
def test_shapes(backend, rng, m, n, k):
    check_matmul(backend, sample(rng, (m, k)), sample(rng, (k, n)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.parametrize("layout", [contiguous, transposed, stepped])
@sweep(dtype=[np.float64], layout=[stepped])
def test_small_matrices_whose_tiles_overlap(backend, rng, layout, dtype):
    for m, n, k in [(1, 3, 2), (3, 7, 64), (9, 17, 5), (131, 10, 9), (13, 65, 33), (5, 199, 4)]:
        a, b = (layout(sample(rng, (2, *shape), dtype)) for shape in [(m, k), (k, n)])
        check_matmul(backend, a, b, out=layout(np.zeros((2, m, n), dtype)))


@sweep
@large
@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_every_remainder_of_a_register_tile(backend, rng, layout):
    for m, n in zip(range(10, 76), range(130, 64, -1), strict=True):
        check_matmul(backend, sample(rng, (m, n % 19 + 1)), layout(sample(rng, (n % 19 + 1, n))))


@sweep
@large
@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_whole_tiles_stay_inside_a_padded_out(backend, rng, layout):
    for m, n, k in itertools.product((16, 67), range(4, 116, 4), (5, 600)):
        a, b = layout(sample(rng, (m, k))), sample(rng, (k, n))
        check_matmul(backend, a, b, out=padded(np.zeros((m, n), np.float32)))


@pytest.mark.parametrize("layout", [contiguous, transposed])
@pytest.mark.parametrize(
    "few", [1, 2, 8, 9, *(pytest.param(few, marks=sweep) for few in range(3, 8))]
)
@sweep(few=[2, 9])
def test_few_rows_or_columns(backend, rng, few, layout):
    matrix = layout(sample(rng, (77, 77)))
    check_matmul(backend, sample(rng, (few, 77)), matrix)
    check_matmul(backend, matrix, sample(rng, (77, few)))


@large
@pytest.mark.parametrize("layout", [contiguous, transposed])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 2053, 1031), (1, 37, 20011), (5, 1043, 2063)])
@sweep(n=[37])
def test_few_rows_of_a_large_product(backend, rng, m, n, k, layout):
    check_matmul(backend, sample(rng, (m, k), bfloat16), layout(sample(rng, (k, n), bfloat16)))


@large
@pytest.mark.parametrize("a_layout", [contiguous, transposed])
@pytest.mark.parametrize("b_layout", [contiguous, transposed])
def test_large_aligned_halves(backend, rng, a_layout, b_layout):
    a, b = sample(rng, (1032, 520), bfloat16), sample(rng, (520, 1288), bfloat16)
    check_matmul(backend, a_layout(a), b_layout(b))


@each_kind
@pytest.mark.parametrize(
    ("a_layout", "b_layout"),
    [
        (contiguous, transposed),
        (transposed, contiguous),
        (transposed, transposed),
        (padded, padded),
        (stepped, stepped),
        (flipped, flipped),
    ],
)
@sweep(b_layout=[padded, contiguous])
def test_layouts(backend, rng, m, n, k, a_layout, b_layout):
    check_matmul(backend, a_layout(sample(rng, (m, k))), b_layout(sample(rng, (k, n))))


@sweep
@each_kind
@pytest.mark.parametrize("axis", [0, 1])
def test_matrices_with_a_broadcast_axis(backend, rng, m, n, k, axis):
    a, b = (np.take(sample(rng, shape), [0], axis) for shape in ((m, k), (k, n)))
    check_matmul(backend, np.broadcast_to(a, (m, k)), np.broadcast_to(b, (k, n)))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((21,), (21,)),
        ((21,), (21, 19)),
        ((18, 21), (21,)),
        ((21,), (3, 21, 19)),
        ((3, 18, 21), (21,)),
        ((3, 18, 21), (3, 21, 19)),
        ((3, 18, 21), (21, 19)),  # the batch is one tall matrix
        ((3, 1, 21), (21, 19)),
        ((18, 21), (3, 21, 19)),
        ((2, 1, 18, 21), (3, 21, 19)),
        ((2, 3, 1, 21), (2, 1, 21, 19)),
        ((2, 1, 2, 1, 18, 21), (1, 3, 1, 2, 21, 19)),  # batch axes that cannot merge
    ],
    ids=str,
)
@sweep(a_shape=[(21,), (3, 1, 21), (2, 3, 1, 21)])
def test_batches_and_vectors(backend, rng, a_shape, b_shape):
    check_matmul(backend, sample(rng, a_shape), sample(rng, b_shape))


def test_batches_with_gaps_and_permuted_axes(backend, rng):
    a = sample(rng, (18, 3, 2, 21)).transpose(2, 1, 0, 3)
    check_matmul(backend, a, padded(sample(rng, (2, 3, 21, 19))))
    check_matmul(backend, padded(a), sample(rng, (21, 19)))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, 3), (3, 2)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 2)), ((2, 0), (0, 3)), ((0,), (0,))],
    ids=str,
)
def test_empty_axes(backend, a_shape, b_shape):
    check_matmul(backend, np.ones(a_shape, np.float32), np.ones(b_shape, np.float32))


@each_kind
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
@sweep(m=[3], n=[1])
def test_dtypes(backend, rng, m, n, k, dtype):
    check_matmul(backend, sample(rng, (m, k), dtype), sample(rng, (k, n), dtype))


@pytest.mark.every_library
@pytest.mark.parametrize("m", [1, 35])
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype"),
    [
        (np.float32, bfloat16),
        (np.float16, bfloat16),
        (np.float64, np.float16),
        (np.float16, np.int8),
        pytest.param(np.float16, np.float32, marks=sweep),
        pytest.param(np.float32, np.float64, marks=sweep),
        pytest.param(np.int32, np.float32, marks=sweep),
        pytest.param(np.bool, np.float32, marks=sweep),
        pytest.param(np.float32, np.uint8, marks=sweep),
    ],
)
@sweep(a_dtype=[np.float64])
def test_mixed_dtypes(backend, rng, m, a_dtype, b_dtype):
    a, b = sample(rng, (m, 45), a_dtype), sample(rng, (45, 37), b_dtype)
    check_matmul(backend, a, transposed(b))


@pytest.mark.parametrize(
    ("given", "named"), [(np.float16, np.float32), (np.float32, bfloat16), (np.float32, np.float64)]
)
def test_the_result_is_rounded_once_to_the_named_dtype(backend, rng, given, named):
    check_matmul(backend, sample(rng, (35, 45), given), sample(rng, (45, 37), given), dtype=named)


def test_an_integer_result_truncates_and_saturates(backend):
    a = np.float32([[-300.0], [-1.5], [1.5], [300.0], [np.nan]])
    got = backend.run(sk.matmul, a, np.ones((1, 1), np.float32), dtype=np.int8)
    assert_equal(got, [[-128], [-1], [1], [127], [0]], np.int8)


@each_kind
@pytest.mark.parametrize(
    "layout", [transposed, padded, pytest.param(stepped, marks=sweep), flipped]
)
@sweep(m=[3], n=[1])
def test_out(backend, rng, m, n, k, layout):
    out = layout(poisoned((m, n), np.float32))
    check_matmul(backend, sample(rng, (m, k)), sample(rng, (k, n)), out=out)


@large
def test_partial_sums_are_not_rounded_to_out(backend, rng):
    a, b = sample(rng, (35, 2063), np.float16), sample(rng, (2063, 37), np.float16)
    check_matmul(backend, a, b, out=padded(poisoned((35, 37), np.float16)))


def test_tf32_keeps_ten_bits_of_each_factor(backend, rng):
    a, b = sample(rng, (64, 64)), sample(rng, (64, 64))
    got = backend.run(sk.matmul, a, b, precision="tf32")
    assert_close(got, wide(a) @ wide(b), 2 * 2**-10 * (abs(wide(a)) @ abs(wide(b))), np.float32)


@large
def test_halves_accumulate_in_float32(backend):
    ones = np.ones((1024, 1024), bfloat16)
    assert_equal(backend.run(sk.matmul, ones, ones), np.full((1024, 1024), 1024, bfloat16))


def test_float32_keeps_all_its_bits(backend):
    a = np.full((64, 64), 1024.5, np.float32)
    assert_equal(backend.run(sk.matmul, a, np.eye(64, dtype=np.float32)), a)


@each_kind
def test_the_greatest_floats_stay_finite(backend, m, n, k):
    """Rounded to fewer bits they would be infinite, and 0 times that is NaN."""
    greatest = np.finfo(np.float32).max
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    a[:, :2], b[:2] = (greatest, 0), [[0.25], [-greatest]]
    check_matmul(backend, a, b)


@each_kind
def test_infinity_and_nan_reach_only_their_own_row_and_column(backend, m, n, k):
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    want = np.full((m, n), k, np.float32)
    a[-1, -1] = want[-1] = np.inf
    assert_equal(backend.run(sk.matmul, a, b), want)
    b[0, 0] = want[:, 0] = np.nan
    assert_equal(backend.run(sk.matmul, a, b), want)


@large
def test_more_batches_than_a_grid_axis_holds(backend):
    a, b = np.ones((65537, 32, 32), np.float32), np.ones((65537, 32, 1), np.float32)
    assert_equal(backend.run(sk.matmul, a, b), np.full((65537, 32, 1), 32, np.float32))


@pytest.mark.parametrize("layout", [padded, before_guard_page])
def test_a_vector_product_reads_nothing_beyond_its_operands(backend, rng, layout):
    check_matmul(backend, layout(sample(rng, (5, 33))), layout(sample(rng, 33)))
