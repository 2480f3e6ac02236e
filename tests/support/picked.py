"""gather_mm and segmented_mm the obvious way, and the checks that hold a back end to that."""

import math

import numpy as np

import steelkit as sk
from support.numerics import assert_close, dot_error, wide


def picked(x, indices):
    if indices is None:
        return x
    matrices = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return matrices[np.array(indices, np.int64)]


def gathered_product(a, b, lhs_indices=None, rhs_indices=None):
    return picked(a, lhs_indices) @ picked(b, rhs_indices)


def in_segments(a, segments):
    """A copy of `a` for each segment, with zeros in the columns outside it."""
    columns = np.arange(a.shape[1])
    starts, ends = (np.asarray(segments)[..., None, None, side] for side in (0, 1))
    return np.where((starts <= columns) & (columns < ends), wide(a), 0)


def check_gathered(backend, a, b, lhs_indices=None, rhs_indices=None, **options):
    got = backend.run(sk.gather_mm, a, b, lhs_indices, rhs_indices, **options)
    left, right = picked(wide(a), lhs_indices), picked(wide(b), rhs_indices)
    dtype = backend.promote(a.dtype, b.dtype)
    assert_close(got, left @ right, dot_error(left, right, dtype), dtype)


def check_segmented(backend, a, b, segments):
    got = backend.run(sk.segmented_mm, a, b, segments)
    left, dtype = in_segments(a, segments), backend.promote(a.dtype, b.dtype)
    assert_close(got, left @ wide(b), dot_error(left, b, dtype), dtype)
