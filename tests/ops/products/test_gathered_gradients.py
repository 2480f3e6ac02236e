"""The gradients of gather_mm and segmented_mm."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support import layouts
from support.backends import swept
from support.gradients import check_gradients, check_two_orders
from support.numerics import assert_equal, assert_same_bits, roundings, sample
from support.picked import gathered_product, in_segments

import steelkit as sk

pytestmark = pytest.mark.gradients

EXPERTS = np.repeat([0, 2, 3], [3, 40, 1]).tolist()  # one has no token
SHUFFLED = np.random.default_rng(0).permutation(EXPERTS).tolist()

# The shapes of a and b, their indices, and whether those are said to be sorted.
GATHERS = {
    "sorted": ((44, 1, 21), (4, 21, 45), None, EXPERTS, True),
    "shuffled": ((44, 1, 21), (4, 21, 45), None, SHUFFLED, False),
    "two for each token": ((22, 1, 1, 21), (4, 21, 45), None, np.reshape(SHUFFLED, (22, 2)), False),
    "both picked": ((5, 3, 21), (2, 2, 21, 45), [[4], [0], [4]], [3, 0], False),
    "tokens picked": ((5, 3, 21), (21, 45), [4, 0, 4, 1], None, False),
    "a is larger": ((4, 45, 21), (44, 21, 3), SHUFFLED, None, False),
    "a is larger and sorted": ((4, 45, 21), (44, 21, 3), EXPERTS, None, True),
    "few of many experts": ((5, 2, 21), (50, 21, 45), None, [7, 49, 0, 7, 7], False),
    "few of many, sorted": ((5, 2, 21), (50, 21, 45), None, [0, 7, 7, 7, 49], True),
    "few of many tokens": ((5, 9, 3, 21), (2, 21, 45), [44, 3, 44], [1, 0, 0], False),
    "no depth": ((2, 3, 0), (4, 0, 5), None, [3, 1], False),
}


def gather(name):
    """The shapes of its inputs, our function of them, and its formula."""
    *shapes, lhs, rhs, in_order = GATHERS[name]
    indices = [x if x is None else np.array(x).tolist() for x in (lhs, rhs)]
    return (
        shapes,
        lambda a, b: sk.gather_mm(a, b, *indices, sorted_indices=in_order),
        lambda a, b: gathered_product(a, b, *indices),
    )


@pytest.mark.parametrize("name", GATHERS)
def test_gathers(backend, rng, name):
    shapes, ours, formula = gather(name)
    inputs = tuple(sample(rng, shape) for shape in shapes)
    check_gradients(backend, rng, ours, formula, inputs, roundings(135))


@pytest.mark.parametrize("name", ["sorted", swept("two for each token"), swept("both picked")])
def test_halves(backend, rng, name):
    shapes, ours, formula = gather(name)
    inputs = tuple(sample(rng, shape, bfloat16) for shape in shapes)
    check_gradients(backend, rng, ours, formula, inputs, roundings(135, bfloat16))


@pytest.mark.parametrize("layout", [layouts.transposed, swept(layouts.stepped)])
@pytest.mark.parametrize("name", ["sorted", swept("both picked")])
def test_layouts_of_inputs_and_of_the_gradient(backend, rng, layout, name):
    shapes, ours, formula = gather(name)
    inputs = tuple(layout(sample(rng, shape)) for shape in shapes)
    given = layout(sample(rng, formula(*inputs).shape))
    check_gradients(backend, rng, ours, formula, inputs, roundings(135), cotangents=(given,))


@pytest.mark.large
def test_a_matrix_that_many_read_has_the_same_bits_each_time(backend, rng):
    a, b, given = sample(rng, (3, 1, 21)), sample(rng, (4, 21, 45)), sample(rng, (5000, 1, 45))
    lhs, rhs = rng.integers(3, size=5000).tolist(), rng.integers(4, size=5000).tolist()
    first, second = (
        backend.gradients(lambda a, b: sk.gather_mm(a, b, lhs, rhs), (a, b), given) for _ in "12"
    )
    for got, want in zip(first, second, strict=True):
        assert_same_bits(got, want)


def segmented(segments):
    def formula(a, b):
        return torch.tensor(in_segments(np.ones(a.shape), segments)) * a @ b

    return lambda a, b: sk.segmented_mm(a, b, segments), formula


@pytest.mark.parametrize(
    "segments",
    [[[0, 3], [3, 3], [3, 70]], [[[40, 69], [9, 2]], [[1, 2], [5, 33]]], [17, 50]],
    ids=["a partition", "gaps", "one"],
)
def test_segments(backend, rng, segments):
    inputs = sample(rng, (37, 70)), sample(rng, (70, 45))
    check_gradients(backend, rng, *segmented(segments), inputs, roundings(45))


def test_a_nan_outside_every_segment_has_no_gradient(backend):
    a, b = np.ones((3, 9), np.float32), np.ones((9, 3), np.float32)
    a[:, 4] = b[4] = np.nan
    found = backend.gradients(segmented([[0, 4], [5, 9]])[0], (a, b), np.ones((2, 3, 3), "f4"))
    for got, x in zip(found, (a, b), strict=True):
        assert_equal(got, np.nan_to_num(x) * 3)


def test_segments_that_overlap_have_no_gradient(backend, rng):
    inputs, given = (sample(rng, (37, 70)), sample(rng, (70, 45))), sample(rng, (2, 37, 45))
    arguments = segmented([[0, 40], [39, 70]])[0], inputs, given
    if backend.uses_triton:
        assert all(np.isnan(gradient).any() for gradient in backend.gradients(*arguments))
        return
    with pytest.raises(
        Exception if backend.library == "jax.numpy" else ValueError, match="overlap"
    ):
        backend.gradients(*arguments)


@pytest.mark.large
@pytest.mark.parametrize("name", [x if x == "both picked" else swept(x) for x in GATHERS])
def test_second_derivatives_of_gathers(backend, rng, name):
    shapes, ours, _ = gather(name)
    check_two_orders(backend, ours, *(sample(rng, shape) for shape in shapes))


@pytest.mark.large
@pytest.mark.sweep
def test_second_derivatives_of_segments(backend, rng):
    ours, _ = segmented([[20, 33], [1, 4], [9, 9]])
    check_two_orders(backend, ours, sample(rng, (19, 35)), sample(rng, (35, 21)))
