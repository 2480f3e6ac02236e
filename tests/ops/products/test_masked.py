"""block_masked_mm."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import contiguous, flipped, padded, poisoned, stepped, transposed
from support.numerics import assert_close, assert_equal, dot_error, epsilon, sample, wide
from support.references import check_masked, masked_product

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

ALL_MASKS = ("mask_out", "mask_lhs", "mask_rhs")
KINDS = {"gemm": (70, 75), "row": (1, 75), "column": (70, 1)}
each_kind = pytest.mark.parametrize(("m", "n"), KINDS.values(), ids=KINDS)


def random_masks(rng, m, n, k, block_size, names=ALL_MASKS, dtype=np.bool, batch=()):
    """Masks with a quarter of their blocks dead, and at least one live."""
    sizes = {"mask_out": (m, n), "mask_lhs": (m, k), "mask_rhs": (k, n)}
    masks = {}
    for name in names:
        shape = (*batch, *(-(-size // block_size) for size in sizes[name]))
        live = rng.permutation(np.arange(np.prod(shape)) % 4 != 1).reshape(shape)
        masks[name] = (live * rng.choice([-3, 1.3, 2], shape)).astype(dtype)
    return masks


@pytest.mark.every_library
@each_kind
@pytest.mark.parametrize("block_size", [32, 64, 128])
@sweep(block_size=[64])
def test_block_sizes(backend, rng, m, n, block_size):
    m, n, k = (size if size == 1 else size * block_size // 32 for size in (m, n, 101))
    masks = random_masks(rng, m, n, k, block_size)
    check_masked(backend, sample(rng, (m, k)), sample(rng, (k, n)), block_size, **masks)


@each_kind
@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in ALL_MASKS),
        *(pytest.param(sorted(set(ALL_MASKS) - {name}), marks=sweep) for name in ALL_MASKS),
        [],
    ],
    ids="+".join,
)
@sweep(n=[1])
def test_absent_masks(backend, rng, m, n, names):
    masks = random_masks(rng, m, n, 101, 32, names)
    check_masked(backend, sample(rng, (m, 101)), sample(rng, (101, n)), 32, **masks)


@each_kind
@pytest.mark.parametrize(
    "dtype",
    [np.float32, *(pytest.param(dtype, marks=sweep) for dtype in (bfloat16, np.float64, np.int8))],
)
def test_numeric_masks_multiply(backend, rng, m, n, dtype):
    masks = random_masks(rng, m, n, 101, 32, dtype=dtype)
    check_masked(backend, sample(rng, (m, 101)), sample(rng, (101, n)), 32, **masks)


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype"),
    [(np.float16,) * 2, (bfloat16,) * 2, (np.float64,) * 2, (np.float32, bfloat16)],
)
@sweep(a_dtype=[np.float16, np.float64])
def test_dtypes_with_masks_of_both_kinds(backend, rng, m, a_dtype, b_dtype):
    masks = random_masks(rng, m, 75, 101, 32)
    masks |= random_masks(rng, m, 75, 101, 32, ["mask_rhs"], np.float32)
    a, b = sample(rng, (m, 101), a_dtype), sample(rng, (101, 75), b_dtype)
    check_masked(backend, a, transposed(b), 32, **masks)


@each_kind
@pytest.mark.parametrize(
    "layout",
    [
        transposed,
        stepped,
        flipped,
        pytest.param(padded, marks=sweep),
    ],
)
@sweep(layout=[stepped])
def test_layouts(backend, rng, m, n, layout):
    masks = {name: layout(mask) for name, mask in random_masks(rng, m, n, 101, 32).items()}
    a, b, out = sample(rng, (m, 101)), sample(rng, (101, n)), poisoned((m, n), np.float32)
    check_masked(backend, layout(a), layout(b), 32, out=layout(out), **masks)


@sweep
@pytest.mark.parametrize("few", [2, 5, 9])
def test_few_rows_or_columns(backend, rng, few):
    for m, n in [(few, 75), (70, few)]:
        masks = random_masks(rng, m, n, 101, 32)
        check_masked(backend, sample(rng, (m, 101)), sample(rng, (101, n)), 32, **masks)


@large
@pytest.mark.parametrize("layout", [contiguous, transposed])
@pytest.mark.parametrize(
    ("m", "n", "k", "block_size", "dtype"),
    [
        (530, 1100, 1060, 32, np.float32),
        (1024, 768, 2304, 128, bfloat16),
        (1, 2100, 4200, 64, bfloat16),
    ],
)
def test_past_the_cache_blocks(backend, rng, m, n, k, block_size, dtype, layout):
    a, b = sample(rng, (m, k), dtype), layout(sample(rng, (k, n), dtype))
    check_masked(backend, a, b, block_size, **random_masks(rng, m, n, k, block_size))


@pytest.mark.parametrize("k", [64, 96])
def test_each_batch_has_its_own_masks(backend, rng, k):
    masks = random_masks(rng, 64, 64, k, 32, batch=(2, 2))
    check_masked(backend, sample(rng, (1, 2, 64, k)), sample(rng, (2, 2, k, 64)), 32, **masks)


@pytest.mark.parametrize("m", [1, 40])
def test_a_batch_that_shares_b_keeps_its_blocks_apart(backend, rng, m):
    masks = random_masks(rng, m, 75, 101, 32, batch=(3,))
    check_masked(backend, sample(rng, (3, m, 101)), sample(rng, (101, 75)), 32, **masks)


def test_a_batch_of_vectors_shares_a_matrix_with_the_same_strides(backend):
    """Each has one stride of 70 and one of 1, which a compiler must not confuse."""
    vectors = np.ones((2, 1, 70), np.float32)
    matrix = np.arange(40, dtype=np.float32).repeat(70).reshape(40, 70)
    got = backend.run(sk.block_masked_mm, vectors, matrix.T, 32, mask_out=[True])
    assert_equal(got, np.tile(70 * np.arange(40), (2, 1, 1)), np.float32)


def test_masks_broadcast(backend, rng):
    masks = {
        "mask_out": np.array([[[True]], [[False]]]),
        "mask_lhs": np.array([True, False, True, True]),
        "mask_rhs": np.array([[True], [True], [False], [True]]),
    }
    check_masked(backend, sample(rng, (2, 70, 101)), sample(rng, (101, 75)), 32, **masks)


def test_a_vector_drops_its_axis_from_the_masks(backend, rng):
    vector, matrix = sample(rng, 101), sample(rng, (101, 75))
    masks = random_masks(rng, 1, 75, 101, 32)
    want, error = (part[0] for part in masked_product(vector[None], matrix, 32, **masks))
    of_out, of_vector, of_matrix = masks["mask_out"][0], masks["mask_lhs"][0], masks["mask_rhs"]

    got = backend.run(sk.block_masked_mm, vector, matrix, 32, of_out, of_vector, of_matrix)
    assert_close(got, want, error, np.float32)
    got = backend.run(sk.block_masked_mm, matrix.T, vector, 32, of_out, of_matrix.T, of_vector)
    assert_close(got, want, error, np.float32)


def test_the_default_block_size_is_64(backend):
    ones = np.ones(130, np.float32)
    got = backend.run(sk.block_masked_mm, ones, ones, mask_lhs=np.array([True, False, True]))
    assert_equal(got, 66, np.float32)


@each_kind
@pytest.mark.parametrize("mask_dtype", [np.bool, np.float32])
@pytest.mark.parametrize("layout", [contiguous, pytest.param(transposed, marks=sweep)])
def test_nan_in_a_dead_block_or_in_the_block_it_would_meet(backend, rng, m, n, mask_dtype, layout):
    a, b = sample(rng, (m, 101)), sample(rng, (101, n))
    masks = random_masks(rng, m, n, 101, 32, dtype=mask_dtype)
    masks["mask_lhs"][...] = [1, 0, 1, 1]
    masks["mask_rhs"].T[...] = [1, 1, 1, 0]
    want, error = masked_product(a, b, 32, **masks)

    for dead in (slice(32, 64), slice(96, None)):
        a[:, dead] = b[dead] = np.nan
    got = backend.run(sk.block_masked_mm, layout(a), layout(b), 32, **masks)
    assert_close(got, want, error, np.float32)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_nan_reaches_only_the_blocks_that_are_live_against_it(backend, mirrored):
    """Neighbouring blocks differ, so a tile that spans both may not zero one and multiply."""
    a, b = np.ones((70, 64), np.float32), np.ones((64, 75), np.float32)
    b[40] = np.nan
    mask = np.array([[True, False], [True, True], [True, False]])
    want = np.full((70, 75), 32, np.float32)
    want[32:64] = np.nan
    if mirrored:
        assert_equal(backend.run(sk.block_masked_mm, b.T, a.T, 32, mask_rhs=mask.T), want.T)
    else:
        assert_equal(backend.run(sk.block_masked_mm, a, b, 32, mask_lhs=mask), want)


@each_kind
@pytest.mark.parametrize("name", ALL_MASKS)
def test_where_everything_is_dead_the_product_is_zero(backend, rng, m, n, name):
    masks = random_masks(rng, m, n, 101, 32)
    masks[name][...] = False
    a, b = poisoned((m, 101), np.float32), poisoned((101, n), np.float32)
    assert_equal(backend.run(sk.block_masked_mm, a, b, 32, **masks), np.zeros((m, n), np.float32))


@each_kind
def test_the_epilogue_follows_the_masks(backend, rng, m, n):
    a, b, bias = sample(rng, (m, 101)), sample(rng, (101, n)), sample(rng, n)
    masks = random_masks(rng, m, n, 101, 32, dtype=np.float32)
    got = backend.run(
        sk.block_masked_mm, a, b, 32, **masks, epilogue=lambda x, c: abs(x) + c, operands=(bias,)
    )
    product, error = masked_product(a, b, 32, **masks)
    assert_close(got, abs(product) + bias, error + epsilon(np.float32) * abs(bias), np.float32)


def test_a_named_dtype(backend, rng):
    a, b = sample(rng, (70, 101), np.float16), sample(rng, (101, 75), np.float16)
    got = backend.run(sk.block_masked_mm, a, b, 32, np.array(True), dtype=np.float32)
    assert_close(got, wide(a) @ wide(b), dot_error(a, b, np.float32), np.float32)


def test_empty_axes(backend):
    for m, n, k in [(0, 40, 40), (40, 40, 0)]:
        a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
        check_masked(backend, a, b, 32, mask_lhs=np.ones((-(-m // 32), -(-k // 32)), bool))
