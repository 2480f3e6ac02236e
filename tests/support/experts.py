"""Holding both passes of gather_mm to exact results, where some indices are bad."""

import numpy as np

import steelkit as sk
from support import layouts
from support.numerics import assert_equal


def small_integers(rng, shape, dtype=np.float32):
    """Their products and sums are exact in float32."""
    return rng.integers(-2, 3, shape).astype(dtype)


def rounded(values, dtype):
    return values.astype(dtype).astype(np.float64)


def check_experts(gpu, rng, indices, count, in_order, shape=(1, 21, 45), dtype=np.float32):
    (m, k, n), indices = shape, np.array(indices)
    a, b, g = (
        small_integers(rng, x, dtype)
        for x in ((len(indices), m, k), (count, k, n), (len(indices), m, n))
    )
    is_good = (indices >= 0) & (indices < count)
    picked = np.where(is_good[:, None, None], b[indices * is_good].astype(np.float64), np.nan)
    finite = a.copy()
    a[~is_good] = g[~is_good] = np.nan  # an empty slot may hold anything
    a64, g64, of_b = a.astype(np.float64), g.astype(np.float64), np.zeros(b.shape)
    np.add.at(of_b, indices[is_good], (a64.mT @ g64)[is_good])

    def gather(a, b):
        return sk.gather_mm(a, b, None, indices.tolist(), sorted_indices=in_order)

    tokens, experts, guarded = map(layouts.before_guard_page, (finite, b, indices))
    got = gpu.run(sk.gather_mm, tokens, experts, None, guarded, sorted_indices=in_order)
    assert_equal(got, rounded(finite.astype(np.float64) @ picked, dtype), dtype)
    got_a, got_b = gpu.gradients(gather, (a, b), g)
    assert_equal(got_a, rounded(g64 @ picked.mT, dtype), dtype)
    assert_equal(got_b, rounded(of_b, dtype), dtype)
