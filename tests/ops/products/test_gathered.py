"""gather_mm and segmented_mm: indices, shapes, layouts, dtypes, and indices that are wrong."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support import layouts
from support.backends import swept
from support.drawing import SIZES, few_examples
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.other_backends import OTHER_BACKENDS
from support.picked import check_gathered, check_segmented, gathered_product, in_segments, picked

import steelkit as sk

large, sweep = pytest.mark.large, pytest.mark.sweep

each_order = pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "shuffled"])


def routed(rng, counts, in_order, dtype=np.int32):
    """The expert of each token, given how many tokens each expert has."""
    indices = np.repeat(np.arange(len(counts), dtype=dtype), counts)
    return indices if in_order else rng.permutation(indices)


def check_experts(backend, rng, counts, in_order, k=45, n=83, rows=1, dtype=np.float32):
    indices = routed(rng, counts, in_order)
    a, b = sample(rng, (len(indices), rows, k), dtype), sample(rng, (len(counts), k, n), dtype)
    got = backend.run(sk.gather_mm, a, b, None, indices, sorted_indices=in_order)
    assert got.shape == (len(indices), rows, n)
    for number, expert in enumerate(b):
        tokens, results = a[indices == number].reshape(-1, k), got[indices == number].reshape(-1, n)
        assert_close(results, wide(tokens) @ wide(expert), dot_error(tokens, expert, dtype), dtype)


@pytest.mark.every_library
@each_order
def test_tokens_and_experts(backend, rng, in_order):
    check_experts(backend, rng, [3, 0, 70, 1, 17], in_order)


@each_order
@pytest.mark.parametrize(
    ("counts", "k", "n", "rows"),
    [
        ([1], 1, 1, 1),
        ([0, 0, 1, 0], 45, 83, 1),  # one token, as in decoding
        ([1, 0, 1, 2, 0, 0, 1, 0], 45, 83, 1),
        ([64, 128, 64], 64, 64, 1),  # whole tiles
        ([0] * 70 + [11, 1] + [0] * 200 + [3], 45, 83, 1),  # far more experts than tokens
        ([2, 0, 9], 45, 83, 7),
        pytest.param([1, 0, 2] * 100, 45, 83, 1, marks=large),
        pytest.param([700, 0, 3, 257, 128, 1], 520, 392, 1, marks=large),
        pytest.param([40000, 30001], 8, 16, 1, marks=large),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@sweep(k=[1, 8, 64])
def test_shapes(backend, rng, in_order, counts, k, n, rows, dtype):
    check_experts(backend, rng, counts, in_order, k, n, rows, dtype)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "lhs_shape", "rhs_shape"),
    [
        ((6, 1), (4,), None, (6, 2)),  # two experts for each token
        ((2, 3), (2, 2), (5,), (5,)),
        ((3,), (4,), (5, 1), (2,)),
        ((3,), (4,), (5, 4), None),
        ((3,), (), (2, 5), None),
        ((), (4,), None, (5,)),
        ((), (), (2,), (2,)),
        ((3,), (4,), (), ()),
        ((2, 1), (3,), None, None),
    ],
)
@pytest.mark.parametrize(("m", "n"), [(17, 21), (21, 17)], ids=["b is larger", "a is larger"])
def test_indices_broadcast(backend, rng, a_batch, b_batch, lhs_shape, rhs_shape, m, n):
    def indices(batch, shape):
        return None if shape is None else np.asarray(rng.integers(np.prod(batch), size=shape))

    a, b = sample(rng, (*a_batch, m, 19)), sample(rng, (*b_batch, 19, n))
    check_gathered(backend, a, b, indices(a_batch, lhs_shape), indices(b_batch, rhs_shape))


@pytest.mark.parametrize("n", [1, 3])
def test_sorted_indices_of_a_larger_a(backend, rng, n):
    indices = routed(rng, [3, 0, 20], in_order=True)
    a, b = sample(rng, (3, 21, 19)), sample(rng, (len(indices), 19, n))
    check_gathered(backend, a, b, indices, sorted_indices=True)


def test_sorted_indices_that_broadcasting_repeats(backend, rng):
    a, b = sample(rng, (2, 3, 3, 19)), sample(rng, (4, 19, 21))
    check_gathered(backend, a, b, None, np.array([0, 1, 3]), sorted_indices=True)
    check_gathered(backend, a, b, np.array([5, 0, 2]), np.array([0, 1, 3]), sorted_indices=True)


def test_a_vector_has_no_axis_in_the_result(backend, rng):
    vector, matrices, indices = sample(rng, 19), sample(rng, (4, 19, 19)), np.array([3, 0, 3])
    chosen = wide(matrices[indices])
    got = backend.run(sk.gather_mm, vector, matrices, None, indices)
    assert_close(got, vector @ chosen, dot_error(vector, chosen, got.dtype), np.float32)
    got = backend.run(sk.gather_mm, matrices, vector, indices)
    assert_close(got, chosen @ vector, dot_error(chosen, vector, got.dtype), np.float32)


@pytest.mark.parametrize("dtype", [np.uint32, np.int64, swept(np.uint8), swept(np.uint64)])
@each_order
def test_dtypes_of_indices(backend, rng, dtype, in_order):
    indices = routed(rng, [3, 0, 70, 1, 17], in_order, dtype)
    a, b = sample(rng, (len(indices), 1, 45)), sample(rng, (5, 45, 83))
    check_gathered(backend, a, b, None, indices, sorted_indices=in_order)
    check_segmented(backend, a[:, 0], b[0], np.array([[0, 7], [7, 45]], dtype))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (np.float32, bfloat16),
        swept(np.float16, np.float16),
        swept(np.float64, np.float64),
        swept(np.int8, np.float32),
        swept(np.bool, np.float32),
        swept(np.float32, np.int8),
    ],
)
def test_dtypes_of_matrices(backend, rng, left, right):
    a, b = sample(rng, (40, 1, 45), left), sample(rng, (3, 45, 83), right)
    check_gathered(backend, a, b, rng.integers(40, size=50), rng.integers(3, size=50))
    check_segmented(backend, a[:, 0], b[0], np.array([[0, 7], [7, 45]]))


@pytest.mark.parametrize(
    "layout",
    [
        layouts.transposed,  # as the weights of linear layers are
        swept(layouts.padded),
        swept(layouts.stepped),
        swept(layouts.flipped),
    ],
)
@each_order
def test_layouts(backend, rng, layout, in_order):
    indices = routed(rng, [3, 0, 70, 1, 17, 1], in_order).reshape(4, 23)
    a, b = sample(rng, (4, 23, 1, 45)), sample(rng, (2, 3, 45, 83))
    check_gathered(backend, layout(a), layout(b), None, layout(indices), sorted_indices=in_order)
    segments = np.array([[[0, 7], [7, 8]], [[8, 8], [3, 45]]])
    check_segmented(backend, layout(a[0, :, 0]), layout(b[0, 0]), layout(segments))


@each_order
def test_a_nan_reaches_only_the_products_that_read_it(backend, rng, in_order):
    indices = routed(rng, [3, 0, 70, 1, 17], in_order)
    a, b = sample(rng, (len(indices), 1, 45)), sample(rng, (5, 45, 83))
    b[1] = b[3, 4, 5] = a[2, 0, 44] = np.nan
    check_gathered(backend, a, b, None, indices, sorted_indices=in_order)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "count"),
    [((1, 3, 0), (2, 0, 5), 4), ((1, 0, 3), (2, 3, 5), 4), ((1, 3, 4), (0, 4, 5), 0)],
)
def test_empty_gathers(backend, rng, a_shape, b_shape, count):
    check_gathered(backend, sample(rng, a_shape), sample(rng, b_shape), None, np.ones(count, int))


@pytest.mark.every_library
def test_an_empty_list_picks_nothing(backend, rng):
    a, b = sample(rng, (2, 3, 4)), sample(rng, (2, 4, 5))
    assert_equal(backend.run(sk.gather_mm, a, b, [], []), np.ones((0, 3, 5)), np.float32)


def check_refused_or_nan(backend, what, wrong, function, *arguments, **keywords):
    """`wrong` picks the part of the result that has no right value."""
    arguments = [x if x is None else layouts.before_guard_page(x) for x in arguments]
    if backend.uses_triton:
        assert np.isnan(backend.run(function, *arguments, **keywords)[wrong]).all()
        return
    # JAX wraps an error that is raised while it computes.
    kind = Exception if backend.library == "jax.numpy" else ValueError
    with pytest.raises(kind, match=what):
        backend.run(function, *arguments, **keywords)


@pytest.mark.parametrize("index", [-1, 5, 2**31 + 1, 2**32, -(2**63)])
def test_an_index_out_of_range(backend, rng, index):
    a, b = sample(rng, (5, 1, 45)), sample(rng, (5, 45, 83))
    right, wrong = np.array([0, 1, 2, 3, 4]), np.array([0, 1, 2, 3, index])
    for what, arguments, in_order in [
        ("rhs_indices", (a, b, None, wrong), False),
        ("rhs_indices", (a, b, None, wrong), True),
        ("lhs_indices", (a, b, wrong, right), False),
        ("lhs_indices", (a, b, wrong, None), False),
    ]:
        check_refused_or_nan(
            backend, f"gather_mm: {what}", 4, sk.gather_mm, *arguments, sorted_indices=in_order
        )
    check_gathered(backend, a, b, right, right)


def test_an_error_says_in_which_order_it_counts_positions(rng):
    a, b = sample(rng, (3, 1, 45)), sample(rng, (3, 45, 83))
    with pytest.raises(ValueError, match=r"lhs_indices, once sorted by .* has 3 at position 1"):
        sk.gather_mm(a, b, [3, 0], [2, 1])


def test_a_broken_promise_of_order(backend, rng):
    a, b, indices = sample(rng, (4, 1, 45)), sample(rng, (5, 45, 83)), np.array([0, 3, 2, 4])
    arguments = sk.gather_mm, a, b, None, indices
    check_refused_or_nan(backend, "gather_mm: rhs_indices", ..., *arguments, sorted_indices=True)


SEGMENTS = {
    "a partition": [[0, 3], [3, 3], [3, 100], [100, 131]],
    "gaps and overlaps": [[90, 131], [5, 6], [0, 131], [64, 128]],
    "empty": [[0, 0], [131, 131], [70, 20]],
    "one": [17, 99],
    "a batch": [[[0, 64], [64, 65]], [[1, 130], [2, 2]]],
}


@pytest.mark.parametrize("segments", SEGMENTS.values(), ids=SEGMENTS)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_segments(backend, rng, segments, dtype):
    a, b = sample(rng, (67, 131), dtype), sample(rng, (131, 35), dtype)
    check_segmented(backend, a, b, np.array(segments, np.int32))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (0, 5, 7),
        (3, 5, 0),
        (1, 1, 50),
        (1, 83, 50),
        (83, 1, 50),
        pytest.param(264, 392, 2100, marks=large),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@sweep(k=[50])
def test_shapes_of_segmented_products(backend, rng, m, n, k, dtype):
    cuts = np.sort(rng.integers(0, k + 1, 5))
    a, b = sample(rng, (k, m), dtype).T, sample(rng, (k, n), dtype)
    check_segmented(backend, a, b, np.stack([cuts[:-1], cuts[1:]], axis=-1))


@pytest.mark.every_library
def test_a_nan_outside_a_segment_is_not_read(backend, rng):
    a, b, segments = sample(rng, (67, 131)), sample(rng, (131, 35)), np.array([[3, 40], [41, 130]])
    left = in_segments(a, segments)
    want, error = left @ wide(b), dot_error(left, b, np.float32)
    a[:, [2, 40, 130]] = b[[2, 40, 130]] = np.nan
    assert_close(backend.run(sk.segmented_mm, a, b, segments), want, error, np.float32)


@pytest.mark.parametrize("segment", [[0, 132], [-1, 5], [200, 300], [0, 2**32 + 1], [-(2**63), 5]])
def test_a_segment_out_of_range(backend, rng, segment):
    arguments = sample(rng, (67, 131)), sample(rng, (131, 35)), np.array([[0, 9], segment])
    check_refused_or_nan(backend, "segment", 1, sk.segmented_mm, *arguments)


def test_mlx_agrees_with_the_references(rng):
    mx, theirs = pytest.importorskip("mlx.core"), OTHER_BACKENDS["mlx"]
    a, b = sample(rng, (2, 3, 4, 19)), sample(rng, (2, 2, 19, 21))
    lhs, rhs = rng.integers(6, size=(5, 1), dtype="u4"), rng.integers(4, size=3, dtype="u4")
    got = theirs.numpy(mx.gather_mm(*map(theirs.array, (a, b, lhs, rhs))))
    error = dot_error(picked(a, lhs), picked(b, rhs), np.float32)
    assert_close(got, gathered_product(wide(a), wide(b), lhs, rhs), error, np.float32)

    a, b, segments = a[0, 0], b[0, 0], np.array([[[0, 3], [3, 3]], [[2, 19], [9, 4]]], "u4")
    got = theirs.numpy(mx.segmented_mm(*map(theirs.array, (a, b, segments))))
    assert_close(got, in_segments(a, segments) @ b, dot_error(a, b, np.float32), np.float32)


def test_drawn_calls(backend, pytestconfig):
    @few_examples(backend, pytestconfig, 30)
    @given(
        st.tuples(SIZES, SIZES, SIZES),
        st.lists(st.integers(0, 20), min_size=1, max_size=5),
        st.sampled_from(layouts.PORTABLE),
        st.booleans(),
        st.booleans(),
    )
    def check(lengths, counts, layout, in_order, picks_both):
        (m, n, k), rng = lengths, np.random.default_rng(0)
        rhs = routed(rng, counts, in_order)
        lhs = rng.permutation(len(rhs)) if picks_both else None
        a, b = sample(rng, (len(rhs), m, k)), layout(sample(rng, (len(counts), k, n)))
        check_gathered(backend, a, b, lhs, rhs, sorted_indices=in_order)
        check_segmented(backend, sample(rng, (m, k)), b[0], rng.integers(0, k + 1, (3, 2)))

    check()
