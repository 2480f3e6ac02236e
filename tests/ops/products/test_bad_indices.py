"""On a GPU, a bad index or segment spoils just what it concerns, in both passes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.backends import swept
from support.drawing import few_examples
from support.experts import check_experts, rounded, small_integers
from support.numerics import assert_equal

import steelkit as sk


@pytest.fixture
def gpu(backend):
    if not backend.uses_triton:
        pytest.skip("the CPU raises")
    return backend


INDICES = {
    "first": [-1, -1, 0, 0, 2, 3],
    "last": [0, 0, 2, 3, -1, 2**40],
    "between two experts": [0, 0, -1, 2, 2, 3],
    "among one expert's": [0, -1, 0, 2, 2**31, -(2**63), 2, 3],
    "all": [-1, -1],
}


@pytest.mark.gradients
@pytest.mark.parametrize("count", [4, 100], ids=["dense", "sparse"])
@pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("name", INDICES)
def test_a_bad_expert_spoils_its_own_product(gpu, rng, name, in_order, count):
    indices = INDICES[name] if in_order else rng.permutation(INDICES[name])
    check_experts(gpu, rng, indices, count, in_order)


@pytest.mark.gradients
@pytest.mark.large
@pytest.mark.parametrize("count", [3, 2000], ids=["dense", "sparse"])
@pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "shuffled"])
def test_empty_slots_in_large_products_of_halves(gpu, rng, in_order, count):
    indices = np.sort(rng.integers(3, size=400))
    indices[rng.random(400) < 0.1] = -1
    indices = indices if in_order else rng.permutation(indices)
    check_experts(gpu, rng, indices, count, in_order, (64, 72, 136), bfloat16)


@pytest.mark.gradients
def test_drawn_indices(gpu, pytestconfig):
    @few_examples(gpu, pytestconfig, 20)
    @given(
        st.lists(st.tuples(st.integers(0, 4), st.sampled_from([None, -1, 500])), min_size=1),
        st.sampled_from([5, 300]),
        st.booleans(),
        st.sampled_from([1, 3]),
    )
    def check(pairs, count, in_order, rows):
        pairs = sorted(pairs, key=lambda pair: pair[0]) if in_order else pairs
        indices = [bad or good for good, bad in pairs]
        check_experts(gpu, np.random.default_rng(0), indices, count, in_order, (rows, 5, 7))

    check()


@pytest.mark.gradients
@pytest.mark.parametrize("count", [4, 100], ids=["dense", "sparse"])
def test_a_broken_promise_of_order_spoils_every_product(gpu, rng, count):
    a, b, g = (small_integers(rng, x) for x in ((5, 1, 5), (count, 5, 7), (5, 1, 7)))
    indices = [0, 3, -1, 0, 3]

    def gather(a, b):
        return sk.gather_mm(a, b, None, indices, sorted_indices=True)

    of_a, of_b = gpu.gradients(gather, (a, b), g)
    assert all(np.isnan(x).all() for x in (gpu.run(gather, a, b), of_a, of_b[[0, 3]]))


@pytest.mark.gradients
@pytest.mark.parametrize("count", [3, swept(100)], ids=["dense", "sparse"])
def test_a_bad_token_spoils_its_product_and_its_experts_gradient(gpu, rng, count):
    a, b, g = (small_integers(rng, x) for x in ((count, 2, 5), (3, 5, 7), (4, 2, 7)))
    lhs, rhs = [2, -1, 2, 0], [0, 1, 2, 0]
    tokens = np.where(np.array(lhs)[:, None, None] < 0, np.nan, a[lhs])
    of_a, of_b = np.zeros(a.shape), np.zeros(b.shape)
    np.add.at(of_a, [2, 2, 0], (g @ b[rhs].mT)[[0, 2, 3]])
    np.add.at(of_b, rhs, tokens.mT @ g)

    assert_equal(gpu.run(sk.gather_mm, a, b, lhs, rhs), tokens @ b[rhs], np.float32)
    found = gpu.gradients(lambda a, b: sk.gather_mm(a, b, lhs, rhs), (a, b), g)
    for got, want in zip(found, (of_a, of_b), strict=True):
        assert_equal(got, want, np.float32)


@pytest.mark.parametrize("rhs", [None, [0, 0]])
def test_a_bad_token_of_integers_is_nan_too(gpu, rhs):
    got = gpu.run(sk.gather_mm, np.ones((3, 1, 2), np.int8), np.ones((1, 2, 2), "f4"), [1, 3], rhs)
    assert_equal(got, [[[2, 2]], [[np.nan, np.nan]]], np.float32)


@pytest.mark.gradients
@pytest.mark.parametrize(
    ("segments", "bad_members", "bad_depth"),
    [
        ([[0, 9], [60, 71], [9, 30]], [1], range(60, 70)),
        ([[-1, 4], [9, 30], [2**40, 2**41]], [0, 2], range(4)),
        ([[0, 40], [50, 70], [38, 45]], [], range(38, 40)),
    ],
    ids=["past the end", "before the start", "an overlap"],
)
@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(5, 7, np.float32), pytest.param(200, 264, bfloat16, marks=pytest.mark.large)],
)
def test_a_bad_segment_spoils_what_it_covers(
    gpu, rng, segments, bad_members, bad_depth, m, n, dtype
):
    a, b, g = (small_integers(rng, x, dtype) for x in ((70, m), (70, n), (3, m, n)))
    a = a.T
    a64, b64, g64 = (x.astype(np.float64) for x in (a, b, g))
    want, of_a, of_b = np.zeros(g.shape), np.zeros(a.shape), np.zeros(b.shape)
    for member, part in enumerate(slice(*pair) for pair in segments):
        want[member] = a64[:, part] @ b64[part]
        of_a[:, part], of_b[part] = g64[member] @ b64[part].T, a64[:, part].T @ g64[member]
    want[bad_members] = of_a[:, bad_depth] = of_b[bad_depth] = np.nan

    assert_equal(gpu.run(sk.segmented_mm, a, b, segments), rounded(want, dtype), dtype)
    found = gpu.gradients(lambda a, b: sk.segmented_mm(a, b, segments), (a, b), g)
    for got, expected in zip(found, (of_a, of_b), strict=True):
        assert_equal(got, rounded(expected, dtype), dtype)
