"""Every format of `b` with every schedule, at the level of Problems, against float64."""

import numpy as np
import pytest
from support.backends import swept
from support.numerics import assert_close, dot_error, sample, wide
from support.references import masked_product
from support.stated_products import Weights, in_groups, in_segments, stated_product

from steelkit._ir.problems import BlockMasks

# The contiguous axis and, for quantized weights, the bits, the group size and any mode.
FORMS = [
    ("k",),
    ("n",),
    ("k", 4, 64),
    ("n", 4, 64),
    swept(("k", 4, 16, "nvfp4")),
    swept(("n", 4, 32, "mxfp4")),
    swept(("k", 8, 32, "mxfp8")),
    swept(("k", 1, 32)),
    swept(("n", 3, 16)),
    swept(("k", 3, 128)),
    swept(("n", 5, 128)),
    swept(("k", 8, 32)),
    swept(("n", 2, 32)),
]
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))


def sizes_for(form, packed=384, other=83):
    """K and N. The axis that holds codes is a whole number of groups."""
    return (packed, other) if form[0] == "k" else (other, packed)


def check_ranges(backend, rng, form, axis, sizes, ranges, schedule, given):
    """`ranges` has a start and a stop for each member of the batch."""
    (m, k, n), count = sizes, len(ranges)
    a = sample(rng, (count if axis == "n" else 1, m, k))
    weights = Weights.sample(rng, form, count if axis == "m" else 1, k, n)
    want, error = np.zeros((2, count if axis == "k" else 1, m, n))
    for member, ends in enumerate(ranges):
        rows, inner, columns = (slice(*ends) if axis == x else slice(None) for x in "mkn")
        left, at = a[member % len(a), rows, inner], (member % len(weights.values), inner, columns)
        target = member % len(want), rows, columns
        want[target] = wide(left) @ weights.values[at]
        error[target] = dot_error(left, weights.sizes[at], np.float32)
    got = stated_product(backend, a, weights, want.shape, count, schedule, given)
    assert_close(got, want, error, np.float32)


@each_form
@pytest.mark.parametrize("m", [1, 5, 37])
def test_dense(backend, rng, form, m):
    k, n = sizes_for(form)
    a, weights = sample(rng, (2, m, k)), Weights.sample(rng, form, 2, k, n)
    got = stated_product(backend, a, weights, (2, m, n), 2, lambda builder: None)
    assert_close(got, wide(a) @ weights.values, dot_error(a, weights.sizes, np.float32), np.float32)


@each_form
@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize(
    ("block_size", "names", "dtype"),
    [
        (32, "out lhs rhs", np.float32),  # smaller than most groups
        (64, "rhs", np.bool),
        swept(32, "lhs", np.bool),
        swept(32, "out", np.bool),
        swept(128, "out lhs rhs", np.bool),
    ],
)
def test_block_masks(backend, rng, form, m, block_size, names, dtype):
    k, n = sizes_for(form, 640, 211)
    a, weights = sample(rng, (2, m, k)), Weights.sample(rng, form, 2, k, n)
    shapes, masks = {"out": (m, n), "lhs": (m, k), "rhs": (k, n)}, {}
    for name in names.split():
        shape = (2, *(-(-size // block_size) for size in shapes[name]))
        masks[name] = (sample(rng, shape) * (rng.random(shape) < 0.7)).astype(dtype)
    keywords = {f"mask_{name}": mask for name, mask in masks.items()}
    want, _ = masked_product(a, weights.values, block_size, **keywords)
    _, error = masked_product(a, weights.sizes.astype(np.float32), block_size, **keywords)
    if "lhs" in masks:  # a dead block must not be read
        dead = (masks["lhs"] == 0).repeat(block_size, -2).repeat(block_size, -1)
        a[dead[:, :m, :k]] = np.nan

    def schedule(builder, *views):
        given = dict(zip(masks, views, strict=True))
        return BlockMasks(block_size, *map(given.get, shapes))

    got = stated_product(backend, a, weights, want.shape, 2, schedule, *masks.values())
    assert_close(got, want, error, np.float32)


@each_form
@pytest.mark.parametrize(
    ("counts", "unit", "is_sparse"),
    [
        ([3, 0, 70, 1, 17, 2, 7], 1, False),
        ([0, 1, 0, 1, 1, 0], 1, False),  # decoding
        ([0] * 20 + [1, 0, 2] + [0] * 20 + [1], 1, True),
        swept([2, 0, 1, 9], 3, False),
    ],
    ids=["uneven", "decoding", "sparse", "three rows each"],
)
def test_experts(backend, rng, form, counts, unit, is_sparse):
    indices, stops = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts)
    ranges = np.stack([stops - counts, stops], -1) * unit
    schedule, sizes = (
        in_groups("m", len(counts), unit, is_sparse),
        (stops[-1] * unit, *sizes_for(form)),
    )
    check_ranges(backend, rng, form, "m", sizes, ranges, schedule, indices)


@each_form
@pytest.mark.parametrize("m", [3, 37])
@pytest.mark.parametrize("axis", "nk")
@pytest.mark.parametrize(
    ("bounds", "unit"),
    [
        ([[70, 300], [3, 4], [9, 9], [4, 67], [330, 384], [20, 10]], 1),  # which cut through groups
        ([[1, 3], [1, 1], [0, 1]], 128),
    ],
    ids=["anywhere", "in whole groups"],
)
def test_segments_of_b(backend, rng, form, m, axis, bounds, unit):
    bounds, schedule = np.array(bounds, np.int32), in_segments(axis, unit)
    check_ranges(backend, rng, form, axis, (m, 384, 384), bounds * unit, schedule, bounds)


@each_form
def test_segments_of_rows_with_gaps(backend, rng, form):
    bounds = np.array([[50, 90], [3, 4], [9, 9], [10, 15]], np.int32)
    check_ranges(backend, rng, form, "m", (97, *sizes_for(form)), bounds, in_segments("m"), bounds)
