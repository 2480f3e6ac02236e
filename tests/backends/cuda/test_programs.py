"""The kernels that only compiled programs have, held to the same calls uncompiled."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import layers
from support.programs import assert_same, run_both

import steelkit as sk


@pytest.fixture(autouse=True)
def _only_triton(backend):
    if not backend.uses_triton:
        pytest.skip("for the GPU's kernels")


def assert_near(got, want, tolerance=2**-5):
    got, want = got.astype(np.float64), want.astype(np.float64)
    typical = np.sqrt(np.mean(want[np.isfinite(want)] ** 2)) if np.isfinite(want).any() else 0
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * typical)


def integers(rng, *shape, dtype=np.float32):
    return rng.integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("n", "k"), [(64, 64), (37, 1032), (45, 5000)])
def test_one_row(backend, rng, dtype, n, k):
    def product(x, w, bias):
        return sk.matmul(x, w.T, dtype="float32") + bias

    given = integers(rng, 1, k, dtype=dtype), integers(rng, n, k, dtype=dtype), integers(rng, n)
    assert_same(*run_both(backend, product, *given))


@pytest.mark.parametrize(
    ("options", "dtype", "n", "k"),
    [
        ({"bits": 4}, bfloat16, 77, 4160),
        ({"bits": 4, "group_size": 16}, np.float16, 64, 64),
        ({"bits": 4}, np.float32, 40, 1088),
        *(({"bits": bits}, bfloat16, 50, 1088) for bits in (1, 2, 3, 5, 6, 8)),
        *(({"mode": mode}, bfloat16, 50, 1088) for mode in ("mxfp4", "mxfp8", "nvfp4")),
    ],
)
def test_one_row_of_quantized_weights(backend, rng, options, dtype, n, k):
    def product(x, *w):
        return sk.quantized_matmul(x, *w, **options)

    w = sk.quantize(rng.standard_normal((n, k)).astype(dtype), **options)
    x = rng.standard_normal((1, k)).astype(dtype)
    assert_near(backend.run(sk.compile(product), x, *w), product(x, *w), 2**-6)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30, 1e-30])
def test_extreme_rows_meet_quantized_weights(backend, rng, value):
    w = sk.quantize(rng.standard_normal((70, 192)).astype(bfloat16))
    x = rng.standard_normal((1, 192)) * (value if np.isfinite(value) else 1)
    x[0, 5] = value
    given = x.astype(bfloat16), *w
    assert_near(backend.run(sk.compile(sk.quantized_matmul), *given), sk.quantized_matmul(*given))


def _in_place(x, w):
    x[...] = (x * 2) @ w.T


def _weight_written(x, w):
    y = x @ w.T
    w[...] = w * 2
    return y[:, ::2] + y[:, 1::2], x @ w.T


def _reversed(x, w):
    y = x @ w.T
    return y[:, ::-1][:, :32] * y[:, :32]


def _centred(x, w):
    total = x + w[:1]
    return total, (total - sk.math.max(total)) @ w.T


def _different_rows(x, w):
    return (x @ w.T) * ((x + 1) @ w.T)


@pytest.mark.parametrize(
    "function", [_in_place, _weight_written, _reversed, _centred, _different_rows]
)
def test_what_a_product_of_one_row_takes_in(backend, rng, function):
    assert_same(*run_both(backend, function, integers(rng, 1, 64), integers(rng, 64, 64)))


@pytest.mark.parametrize(
    ("count", "is_joined", "is_packed"),
    [(1, False, False), (1, True, True), (3, False, False), (20, False, True), (32, True, False)],
)
def test_layers(backend, rng, count, is_joined, is_packed):
    def draw(*shape, scale=1.0):
        return (rng.standard_normal(shape) * scale).astype(bfloat16)

    def matrix(n, k):
        w = draw(n, k, scale=k**-0.5)
        return sk.quantize(w) if is_packed else w

    def placed(tree):
        if isinstance(tree, np.ndarray):
            return backend.array(tree.copy())
        return type(tree)(map(placed, tree))

    shapes = layers.shapes_of(128, 192, 64, is_joined)
    weights = [[matrix(*shape) for shape in shapes] for _ in range(2)]
    caches = [[draw(5 * count, 16, 2, 64) for _ in "kv"] for _ in range(2)]
    table, positions = rng.permutation(5 * count).reshape(count, 5), rng.integers(80, size=count)
    slots = table[range(count), positions // 16] * 16 + positions % 16
    lists = positions, slots, np.arange(count + 1), positions + 1, table
    given = [draw(count, 128), draw(128), weights, caches, *lists]
    ours = placed(given)

    assert_near(backend.numpy(sk.compile(layers.decode)(*ours)), layers.decode(*given), 2**-4)
    for got, want in zip(ours[3][-1], caches[-1], strict=True):
        assert_near(backend.numpy(got), want, 2**-4)


def _gated(x, gate, up, bias):
    return sk.math.relu(sk.matmul(x, gate.T, dtype="float32") + bias) * (x @ up.T)


@pytest.mark.large
@pytest.mark.parametrize(("m", "n"), [(2, 3080), (33, 1544), (64, 9000)])
def test_gated_products_of_a_few_rows(backend, rng, m, n):
    shapes = (m, 1096), (n, 1096), (n, 1096), (n,)
    given = [backend.array(integers(rng, *shape, dtype=np.float16)) for shape in shapes]
    assert_same(*map(backend.numpy, (sk.compile(_gated)(*given), _gated(*given))))


@pytest.mark.large
def test_a_residual_after_a_long_product(backend, rng):
    def add(x, w, residual):
        return residual + x @ w.T

    shapes = (4000, 2120), (4088, 2120), (4000, 4088)
    given = [backend.array(integers(rng, *shape, dtype=np.float16)) for shape in shapes]
    assert_same(*map(backend.numpy, (sk.compile(add)(*given), add(*given))))


@pytest.mark.parametrize(
    ("bounds", "lengths", "options"),
    [
        ([0, 1, 2, 3], [700, 0, 65], {}),
        ([0, 3, 3, 3], [130, 9, 9], {"window_size": 70}),  # one sequence has all the queries
        ([1, 1, 2, 2], [5, 640, 5], {"sinks": True}),  # two rows are of none
        ([0, 0, 0, 0], [5, 5, 5], {}),
        ([0, 1, 2, 3], [200, 999, -1], {}),  # which are bad
    ],
)
@pytest.mark.parametrize(("head", "heads"), [(64, 6), (80, 6), (128, 6), (64, 40)])
def test_decoding(backend, rng, head, heads, bounds, lengths, options):
    """With large groups, it takes the kernel for long caches."""

    def attend(*given, **keywords):
        return sk.varlen_attn(*given, mask="causal", return_lse=True, **keywords)

    q = rng.standard_normal((3, heads, head)).astype(bfloat16)
    keys, values = rng.standard_normal((2, 3, 44 * 16, 2, head)).astype(bfloat16)
    for number, length in enumerate(lengths):
        values[number, max(length, 0) :] = keys[number, max(length, 0) :] = np.nan
    values[0, 129, 0, 0] = np.inf  # of three queries, only the last sees it
    given = q, *(x.reshape(-1, 16, 2, head) for x in (keys, values)), np.array(bounds)
    keywords = {"seqused_k": np.array(lengths), "block_table": np.arange(132).reshape(3, -1)}
    options = {"sinks": np.ones(heads, np.float32)} if "sinks" in options else options
    found, wanted = (
        backend.run(x, *given, **keywords, **options) for x in (sk.compile(attend), attend)
    )
    for got, want in zip(found, wanted, strict=True):
        assert_near(got, want)
