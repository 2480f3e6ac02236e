"""Short rows, and inputs that lie otherwise than their results, around the edges of tiles."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import column_major, padded, transposed
from support.numerics import sample
from support.references import check_reduction, check_scan, check_softmax, sample_for

sweep = pytest.mark.sweep

SHAPES = [(17, 3), (3, 17), (19, 5), (33, 8), (64, 64), (65, 9), (9, 131), (131, 65)]
each_layout = pytest.mark.parametrize("layout", [padded, transposed])
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.uint8])
rare_dtypes = sweep(dtype=[np.float64, np.uint8])


@each_layout
@each_dtype
@pytest.mark.parametrize(
    ("name", "flags"), [("cumsum", {"reverse": True, "inclusive": False}), ("cumprod", {})]
)
@rare_dtypes
def test_scans(backend, rng, name, flags, dtype, layout):
    for shape in SHAPES:
        check_scan(backend, name, layout(sample_for(name, rng, shape, dtype)), 1, **flags)


@each_layout
@each_dtype
@rare_dtypes
def test_softmax(backend, rng, dtype, layout):
    for shape in SHAPES:
        check_softmax(backend, layout(sample(rng, shape, dtype)), 1)


@pytest.mark.parametrize("layout", [transposed, column_major])
@pytest.mark.parametrize("axis", [0, 2])
@each_dtype
@rare_dtypes
def test_reductions(backend, rng, dtype, axis, layout):
    for shape in [(9, 4, 131), (4, 67, 9)]:
        check_reduction(backend, "max", layout(sample(rng, shape, dtype)), axis)
