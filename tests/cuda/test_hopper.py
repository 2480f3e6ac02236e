"""The Gluon kernels, which have no interpreter: these run only on a Hopper GPU."""

import numpy as np
import pytest
from layouts import contiguous, shifted, transposed
from ml_dtypes import bfloat16
from numerics import assert_close, assert_equal, assert_same_bits, sample
from planning import on
from references import check_attention, check_matmul, masked_product

import steelkit as sk
from steelkit._cuda.planners import hopper_tiles

attend = sk.scaled_dot_product_attention


@pytest.fixture
def tile(request, monkeypatch):
    monkeypatch.setattr(hopper_tiles, "_TILE_SPEEDS", {request.param: 1.0})


def with_tiles(*tiles):
    return pytest.mark.parametrize("tile", tiles, indirect=True, ids=str)


PAIR_SPEEDS = {"alone": (0.01, 0.01), "sharing-larger": (9, 0.01), "sharing-smaller": (0.01, 9)}


@pytest.fixture(params=PAIR_SPEEDS)
def pairing(request, monkeypatch):
    monkeypatch.setattr(hopper_tiles, "_PAIR_SPEEDS", PAIR_SPEEDS[request.param])


def small_integers(rng, *shapes):
    """Their products and sums are exact."""
    return [rng.integers(-2, 3, shape).astype(np.float16) for shape in shapes]


@on("hopper")
@with_tiles(*hopper_tiles._TILE_SPEEDS)
def test_every_tile_with_every_edge_ragged(backend, rng, launched, tile, pairing):
    a, b = sample(rng, (3, 301, 600), bfloat16), sample(rng, (3, 600, 520), bfloat16)
    check_matmul(backend, a, b)
    assert launched == ["hopper_gemm"]


@on("hopper")
@pytest.mark.parametrize(
    ("tile", "shape"),
    [((64, 128), 120), ((128, 128), (65, 120)), ((64, 256), (65, 120))],
    indirect=["tile"],
)
def test_a_single_wave_takes_one_team(backend, rng, launched, tile, shape):
    a, b, operand = small_integers(rng, (65, 904), (904, 120), shape)
    got = backend.run(sk.matmul, a, b, epilogue=lambda x, old: x + old, operands=(operand,))
    assert_equal(got, a @ b + operand)
    assert launched == ["hopper_gemm"]


@on("hopper")
@with_tiles((64, 64), (128, 160))
def test_a_deep_product_of_one_wave(backend, rng, launched, tile, pairing):
    a, b = sample(rng, (72, 2440), bfloat16), sample(rng, (2440, 64), bfloat16)
    check_matmul(backend, a, b)
    assert launched == ["hopper_gemm"]


@on("hopper")
@pytest.mark.parametrize(
    ("tile", "a_layout", "b_layout"),
    [
        ((128, 208), contiguous, transposed),
        ((128, 192), transposed, contiguous),
        ((128, 96), transposed, transposed),
        ((128, 224), transposed, transposed),
        ((128, 144), shifted, shifted),
    ],
    indirect=["tile"],
)
def test_layouts(backend, rng, launched, tile, a_layout, b_layout):
    a, b = sample(rng, (304, 136), np.float16), sample(rng, (136, 328), np.float16)
    check_matmul(backend, a_layout(a), b_layout(b))
    assert launched[-1] == "hopper_gemm"


@on("hopper")
@with_tiles((128, 96), (128, 240))
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_transposed_product_meets_its_vectors(backend, rng, launched, tile, dtype):
    a, b, by_column, by_row = small_integers(rng, (500, 72), (72, 264), 264, (500, 1))
    got = backend.run(
        sk.matmul,
        a,
        b,
        epilogue=lambda x, u, v: x + u * v,
        operands=(by_column, by_row),
        dtype=dtype,
    )
    assert_equal(got, a @ b + by_column * by_row, dtype)
    assert launched == ["hopper_gemm"]


@on("hopper", "hopper-wide")
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_batches_that_broadcast(backend, rng, launched, dtype):
    a, b = sample(rng, (2, 1, 130, 72), bfloat16), sample(rng, (1, 3, 72, 136), bfloat16)
    check_matmul(backend, a, b, dtype=dtype)
    assert launched == ["hopper_gemm"]


@on("hopper")
@with_tiles((128, 128), (128, 192), (64, 64))
def test_an_epilogue_meets_its_operands(backend, rng, launched, tile, pairing):
    a, b = small_integers(rng, (2, 300, 64), (2, 64, 520))
    by_column, residual, by_row = small_integers(rng, 520, (300, 520), (2, 300, 1))
    got = backend.run(
        sk.matmul,
        a,
        b,
        epilogue=lambda x, u, v, w, scale: (x + u - v) * scale + w,
        operands=(by_column, residual, by_row, 2.0),
    )
    assert_equal(got, (a @ b + by_column - residual) * 2 + by_row)
    assert launched == ["hopper_gemm"]


@on("hopper")
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("masks", [["lhs"], ["rhs"], ["out", "lhs", "rhs"]], ids="+".join)
def test_masked_products(backend, rng, launched, block, masks, pairing):
    m, n, k = 650, 520, 328
    shapes = {"out": (m, n), "lhs": (m, k), "rhs": (k, n)}
    blocks = {name: (2, *(-(-size // block) for size in shapes[name])) for name in masks}
    kept = {f"mask_{name}": rng.random(shape) < 0.6 for name, shape in blocks.items()}
    for mask in kept.values():  # so that some tiles take no step at all
        mask[:, 1] = mask[:, :, 1] = False
    a, b = sample(rng, (2, m, k), bfloat16), sample(rng, (2, k, n), bfloat16)
    want = masked_product(a, b, block, **kept)
    a[..., block : 2 * block] = b[:, block : 2 * block] = np.nan
    assert_close(backend.run(sk.block_masked_mm, a, b, block, **kept), *want, bfloat16)
    assert launched == ["live_blocks", "hopper_gemm"]


def heads(rng, queries, keys, depth=64, value_depth=None, dtype=bfloat16):
    shapes = (2, 4, queries, depth), (2, 2, keys, depth), (2, 2, keys, value_depth or depth)
    return [sample(rng, shape, dtype) for shape in shapes]


@on("hopper")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": "causal"},
        {"mask": "causal", "query_offset": -150},  # a whole tile of rows sees nothing
        {"window_size": 70},
        {"mask": "causal", "window_size": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("queries", "keys"), [(301, 555), (391, 131), (97, 9)])
def test_attention_under_every_band(backend, rng, launched, queries, keys, options):
    check_attention(backend, *heads(rng, queries, keys), return_lse=True, **options)
    assert launched[-1] == "hopper_attention"


@on("hopper", "hopper-wide")
@pytest.mark.parametrize(("depth", "value_depth"), [(128, 128), (200, 256), (96, 24)])
def test_attention_at_every_depth(backend, rng, launched, depth, value_depth):
    q, k, v = heads(rng, 300, 333, depth, value_depth)
    check_attention(backend, q, k, v, mask="causal", sinks=sample(rng, 4), return_lse=True)
    assert launched == ["elementwise", "hopper_attention"]


@on("hopper")
def test_attention_on_transposed_keys_and_values(backend, rng, launched):
    q, k, v = heads(rng, 200, 328)
    check_attention(backend, q, transposed(k), transposed(v))
    assert launched == ["hopper_attention"]


@on("hopper")
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("slope", [-1, 0.01, 0.06, 1])
def test_scores_that_outgrow_a_rows_peak(backend, rng, launched, dtype, slope):
    """Blocks of keys are taken from the last to the first, over which these scores climb."""
    q, k, v = heads(rng, 130, 900, dtype=dtype)
    q[..., 0] = 8 * rng.random((2, 4, 130))
    k[..., 0] = slope * np.arange(900)[::-1]
    check_attention(backend, q, k, v, return_lse=True)
    assert launched == ["hopper_attention"]


@on("hopper")
@pytest.mark.parametrize("size", [200.0, 1e4, 1e12])
def test_huge_scores_pick_one_value(backend, rng, launched, size):
    q, k, v = heads(rng, 130, 400)
    q[:] = k[:] = 0
    q[..., 0], k[:, :, 77, 0], k[:, :, 399, 0] = size, size, size / 2
    got, _ = backend.run(attend, q, k, v, return_lse=True)
    assert np.allclose(got.astype(float), v[:, :, 77:78].astype(float).repeat(2, 1), 2**-7, 0)
    assert launched == ["hopper_attention"]


@on("hopper")
def test_later_tokens_do_not_change_the_bits_of_earlier_ones(backend, rng, launched):
    q, k, v = heads(rng, 400, 400)
    before, _ = backend.run(attend, q, k, v, mask="causal", return_lse=True)
    q[:, :, 300:] *= 100
    k[:, :, 310:] = np.nan
    after, _ = backend.run(attend, q, k, v, mask="causal", return_lse=True)
    assert_same_bits(after[:, :, :300], before[:, :, :300])
    assert np.isnan(after[:, :, 310:].astype(float)).all()
    assert launched[-1] == "hopper_attention"
