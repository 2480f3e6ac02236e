"""Each path through the planners of the portable kernels, taken at a small size.

These run in the interpreter and on a GPU. There they also run the kernels meant for other GPUs.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cuda_plans import on
from support.layouts import contiguous, shifted, transposed
from support.numerics import assert_equal, sample
from support.references import (
    check_attention,
    check_masked,
    check_matmul,
    check_reduction,
    check_scan,
    check_softmax,
)

import steelkit as sk


@on("tma", "wide")
@pytest.mark.parametrize(
    ("shape", "axis", "passes"),
    [((70_003,), 0, 2), ((5000, 36), 0, 2), ((300, 131), 0, 2), ((9, 50, 3), (0, 2), 1)],
    ids=str,
)
def test_reductions(backend, rng, launched, shape, axis, passes):
    check_reduction(backend, "sum", sample(rng, shape), axis)
    assert launched == ["reduce"] * passes


@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 300_000), 1), ((5000, 160), 0)], ids=str)
def test_bytes_are_reduced_in_whole_iterations_and_a_rest(
    backend, rng, launched, name, shape, axis
):
    check_reduction(backend, name, np.minimum(sample(rng, shape, np.int8), -1), axis)


@pytest.mark.parametrize("backwards", [False, True], ids=["forward", "reverse-exclusive"])
@pytest.mark.parametrize(
    ("shape", "axis", "kernel"),
    [
        ((30_003,), 0, "chained_scan"),
        ((20_000, 2), 0, "chained_scan"),  # two levels
        pytest.param((600_000, 2), 0, "chained_scan", marks=pytest.mark.large),  # three
        ((5000, 3), 0, "chained_scan"),
        ((2500, 32), 0, "chained_scan"),
        ((1200, 67), 0, "chained_scan"),
        ((2100, 256), 0, "sequential_scan"),  # more than one run
        ((30, 1025), 0, "sequential_scan"),
        ((9, 5001), 1, "sequential_scan"),
    ],
    ids=str,
)
def test_scans_keep_their_order(backend, rng, launched, shape, axis, kernel, backwards):
    def last_nonzero(earlier, later):
        return sk.math.where(later != 0, later, earlier)

    def both(earlier, later):
        return earlier[0] + later[0], last_nonzero(earlier[1], later[1])

    x = sample(rng, shape, np.int32) * (rng.random(shape) < 0.001)
    flags = {"reverse": backwards, "inclusive": not backwards}
    sums, lasts = backend.run(
        sk.scan, both, x, (0, 0), axis, prologue=lambda v: (v, v), initial=(5, 7), **flags
    )

    steps = np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]
    steps = np.concatenate([np.full_like(steps[:1], 7), steps])
    positions = np.where(steps != 0, np.indices(steps.shape)[0], 0)
    latest = np.take_along_axis(steps, np.maximum.accumulate(positions), 0)
    for got, want in ((sums, np.cumsum(steps, 0, np.int32) - 2), (lasts, latest)):
        want = want[:-1][::-1] if backwards else want[1:]
        assert_equal(got, np.moveaxis(want, 0, axis))
    assert launched[-1] == kernel


@on("tma", "wide")
@pytest.mark.parametrize(
    ("shape", "axis", "kernel"),
    [
        ((5, 1001), 1, "rowwise"),
        ((2, 16_000), 1, "rowwise"),
        ((100, 37), 0, "rowwise"),
        ((9, 50, 3), (0, 2), "rowwise"),
        ((1, 140_000), 1, "elementwise"),
    ],
    ids=str,
)
def test_softmax(backend, rng, launched, shape, axis, kernel):
    check_softmax(backend, sample(rng, shape), axis)
    assert launched[-1] == kernel


@on("tma", "wide")
@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.bool])
def test_carries_of_every_width_pass_between_tiles(backend, rng, launched, dtype):
    x = np.sort(sample(rng, 50_000, dtype))
    x[1::2] = x[0]
    check_scan(backend, "cummax", x)
    assert launched == ["elementwise", "chained_scan"]


@on("tma", "portable", "wide")
@pytest.mark.parametrize(
    ("sizes", "dtype", "layout", "kernels"),
    [
        ((300, 520, 136), bfloat16, contiguous, ["gemm"]),
        ((304, 520, 136), bfloat16, transposed, ["gemm"]),
        ((259, 261, 131), np.float16, shifted, ["elementwise", "elementwise", "gemm"]),
        ((256, 256, 72), np.float32, contiguous, ["gemm"]),
        ((40, 24, 700), np.float32, contiguous, ["gemm", "reduce"]),
        ((70, 130, 330), np.float32, transposed, ["gemm"]),
        ((20, 9, 700), np.float64, shifted, ["gemm", "reduce"]),
        ((70, 45, 3), np.float32, contiguous, ["gemm"]),
        ((9, 100, 7), np.float32, transposed, ["gemm"]),
        ((150, 140, 35), np.float32, transposed, ["gemm"]),
        ((24, 24, 9000), np.float16, contiguous, ["gemm", "reduce"]),
        ((1, 520, 1032), bfloat16, transposed, ["gemm"]),
        ((1, 70, 9001), np.float32, transposed, ["reduce", "reduce"]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_products(backend, rng, launched, sizes, dtype, layout, kernels):
    m, n, k = sizes
    check_matmul(backend, *(layout(sample(rng, shape, dtype)) for shape in ((m, k), (k, n))))
    assert launched[-len(kernels) :] == kernels


def test_many_tiny_matrices_are_one_reduction(backend, rng, launched):
    check_matmul(backend, sample(rng, (40, 9, 5)), sample(rng, (40, 5, 7)))
    assert launched == ["reduce"]


@pytest.mark.parametrize("k", [3, 14, 47, 150])
def test_a_masked_product_stops_where_k_does(backend, rng, launched, k):
    a, b = sample(rng, (140, k)), sample(rng, (k, 200))
    check_masked(backend, a, b, 128, mask_out=np.eye(2), mask_rhs=np.ones((-(-k // 128), 2), bool))
    assert launched == ["live_blocks", "gemm"]


@on("tma", "portable")
def test_large_batches_that_broadcast(backend, rng, launched):
    a, b = sample(rng, (2, 1, 130, 72), bfloat16), sample(rng, (1, 3, 72, 136), bfloat16)
    check_matmul(backend, a, b)
    assert launched == ["gemm"]


def test_an_epilogue_meets_its_operands_in_every_slice(backend, rng, launched):
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((300, 64), (64, 520)))
    bias, residual = (rng.integers(-9, 9, shape).astype(np.float16) for shape in (520, (300, 520)))
    got = backend.run(
        sk.matmul, a, b, epilogue=lambda x, y, z: x + y - z, operands=(bias, residual)
    )
    assert_equal(got, a @ b + bias - residual)


@on("tma", "portable", "wide")
@pytest.mark.parametrize(
    ("sizes", "block", "kernels"),
    [
        ((200, 264, 328), 64, ["gemm"]),
        ((200, 264, 328), 32, ["gemm"]),
        ((520, 1, 1032), 64, ["gemm"]),
        ((20, 1, 17_000), 32, ["masked_gemv", "reduce"]),
        ((20, 20, 8200), 128, ["gemm", "reduce"]),
    ],
    ids=str,
)
def test_masked_products(backend, rng, launched, sizes, block, kernels):
    m, n, k = sizes
    a, b = sample(rng, (m, k), bfloat16), sample(rng, (k, n), bfloat16)
    check_masked(backend, a, b, block, mask_lhs=rng.random((-(-m // block), -(-k // block))) < 0.4)
    assert launched == ["live_blocks", *kernels]


@on("tma", "portable", "wide")
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "kernels"),
    [
        (300, 333, 128, ["attention"]),
        (257, 257, 31, ["elementwise", "elementwise", "attention"]),
        (2, 3001, 64, ["attention", "merge_splits"]),
    ],
)
def test_attention(backend, rng, launched, queries, keys, head_dim, kernels):
    q = sample(rng, (1, 4, queries, head_dim), bfloat16)
    k, v = sample(rng, (2, 1, 1, keys, head_dim), bfloat16)
    options = {"mask": "causal", "window_size": keys - 100, "sinks": sample(rng, 4)}
    check_attention(backend, q, k, v, return_lse=True, **options)
    assert launched[-len(kernels) :] == kernels


@on("tma", "wide")
@pytest.mark.parametrize("queries", [3, pytest.param(260, marks=pytest.mark.large)])
def test_attention_skips_and_sweeps_runs_of_tiles(backend, rng, launched, queries):
    """Runs of empty, full and partial tiles, one of them longer than a kernel looks ahead."""
    keys = 9000
    q = sample(rng, (1, 2, queries, 16), np.float16)
    k, v = sample(rng, (2, 1, 1, keys, 16), np.float16)
    mask = np.zeros((1, 2, queries, keys), bool)
    mask[..., :200] = True
    mask[..., 8700:] = rng.random((2, queries, 300)) < 0.5
    v[:, :, 256:8640] = np.nan  # a product with these, even by zeros, would show
    got = backend.run(sk.scaled_dot_product_attention, q, k, v, mask=mask)
    assert_equal(got, check_attention(backend, q, k, np.nan_to_num(v), mask=mask))
    assert launched[:3] == ["classify_tiles", "nonempty_spans", "attention"]
