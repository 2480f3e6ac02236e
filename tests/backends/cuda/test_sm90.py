"""The Gluon kernels, which have no interpreter: these run only on a Hopper GPU."""

from dataclasses import replace

import attention_variants as variants
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.cuda_plans import force_tiling, on, tiling_name
from support.layouts import contiguous, shifted, transposed
from support.numerics import assert_close, assert_equal, assert_same_bits, sample
from support.references import check_attention, check_matmul, masked_product

import steelkit as sk
from steelkit._backends.cuda.planners.products import sm90_tiles
from steelkit._backends.cuda.planners.products.sm90_tiles import Sm90Tiling
from steelkit._backends.cuda.sm90.traits import tile_widths
from steelkit._integers import round_up
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

attend = sk.scaled_dot_product_attention


SMALL, MEDIUM, LARGE = sm90_tiles._SMALL, sm90_tiles._MEDIUM, sm90_tiles._LARGE
PING_PONG = sm90_tiles._PING_PONG
FOR_A_WEIGHT = dict.fromkeys(sm90_tiles._FOR_A_SMALL_WEIGHT + sm90_tiles._FOR_A_LARGE_WEIGHT)


@pytest.fixture
def tile(request, monkeypatch):
    force_tiling(monkeypatch, request.param)
    return request.param


def with_tiles(*tiles):
    return pytest.mark.parametrize("tile", tiles, indirect=True, ids=tiling_name)


@pytest.fixture(params=[(1, 1), (2, 1), (1, 2)], ids=str)
def cluster(request, monkeypatch):
    """For batches and masks, where it is allowed."""
    allowed = sm90_tiles._clusters
    monkeypatch.setattr(
        sm90_tiles,
        "_clusters",
        lambda *x: [request.param if request.param in allowed(*x) else (1, 1)],
    )


def small_integers(rng, *shapes):
    """Their products and sums are exact."""
    return [rng.integers(-2, 3, shape).astype(np.float16) for shape in shapes]


@on("sm90")
@with_tiles(*sm90_tiles._FOR_MANY_MATRICES, replace(LARGE, width=192))
def test_every_tile_with_every_edge_ragged(backend, rng, launched, tile, cluster):
    a, b = sample(rng, (3, 301, 600), bfloat16), sample(rng, (3, 600, 520), bfloat16)
    check_matmul(backend, a, b)
    assert launched == ["sm90_gemm"]


@on("sm90")
@with_tiles(*FOR_A_WEIGHT)
@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_every_width_gives_the_same_bits(backend, rng, launched, monkeypatch, tile, layout):
    a, b = sample(rng, (301, 200), bfloat16), layout(sample(rng, (200, 520), bfloat16))
    check_matmul(backend, a, b)
    want = backend.run(sk.matmul, a, b)
    for width in tile_widths(tile.n, 16):
        monkeypatch.setattr(sm90_tiles, "tile_widths", lambda n, step, x=width: [round_up(x, step)])
        monkeypatch.setattr(program, "_programs", Cache())
        assert_same_bits(backend.run(sk.matmul, a, b), want)
    assert launched == ["sm90_gemm"] * (1 + len(tile_widths(tile.n, 16)))


@on("sm90")
@pytest.mark.parametrize("rows", [17, 40, 63])
@pytest.mark.parametrize("k", [520, 2056])
def test_a_few_rows_stream_their_weight(backend, rng, launched, rows, k):
    check_matmul(backend, sample(rng, (rows, k), bfloat16), sample(rng, (1032, k), bfloat16).T)
    assert launched == ["sm90_gemm"]


@on("sm90")
@with_tiles(SMALL, MEDIUM)
@pytest.mark.parametrize("shape", [120, (65, 120)])
def test_a_single_wave_meets_its_operand(backend, rng, launched, tile, shape):
    a, b, operand = small_integers(rng, (65, 904), (904, 120), shape)
    got = backend.run(sk.matmul, a, b, epilogue=lambda x, old: x + old, operands=(operand,))
    assert_equal(got, a @ b + operand)
    assert launched == ["sm90_gemm"]


@on("sm90")
@with_tiles(*sm90_tiles._FOR_A_LARGE_WEIGHT)
def test_a_deep_product_of_one_wave(backend, rng, launched, tile):
    a, b = sample(rng, (72, 2440), bfloat16), sample(rng, (2440, 64), bfloat16)
    check_matmul(backend, a, b)
    assert launched == ["sm90_gemm"]


@on("sm90")
@pytest.mark.parametrize(
    ("tile", "a_layout", "b_layout"),
    [
        (replace(LARGE, width=208, is_swapped=True), contiguous, transposed),
        (replace(LARGE, width=192), transposed, contiguous),
        (replace(MEDIUM, width=96), transposed, transposed),
        (replace(LARGE, width=224), transposed, transposed),
        (replace(LARGE, width=144, is_swapped=True), shifted, shifted),
    ],
    indirect=["tile"],
)
def test_layouts(backend, rng, launched, tile, a_layout, b_layout):
    a, b = sample(rng, (304, 136), np.float16), sample(rng, (136, 328), np.float16)
    check_matmul(backend, a_layout(a), b_layout(b))
    assert launched[-1] == "sm90_gemm"


@on("sm90")
@with_tiles(
    replace(MEDIUM, width=96, is_swapped=True),
    replace(LARGE, width=240, is_swapped=True),
    replace(LARGE, width=192),
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_narrow_tile_meets_its_vectors(backend, rng, launched, tile, dtype):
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
    assert launched == ["sm90_gemm"]


@on("sm90", "sm90-wide")
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_batches_that_broadcast(backend, rng, launched, dtype):
    a, b = sample(rng, (2, 1, 130, 72), bfloat16), sample(rng, (1, 3, 72, 136), bfloat16)
    check_matmul(backend, a, b, dtype=dtype)
    assert launched == ["sm90_gemm"]


@on("sm90")
@with_tiles(PING_PONG, Sm90Tiling(64, 64, turns=2))
def test_an_epilogue_meets_its_operands(backend, rng, launched, tile, cluster):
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
    assert launched == ["sm90_gemm"]


@on("sm90")
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("masks", [["lhs"], ["rhs"], ["out", "lhs", "rhs"]], ids="+".join)
def test_masked_products(backend, rng, launched, block, masks, cluster):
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
    assert launched == ["live_blocks", "sm90_gemm"]


def heads(rng, queries, keys, head_dim=64, value_dim=None, dtype=bfloat16):
    shapes = (2, 4, queries, head_dim), (2, 2, keys, head_dim), (2, 2, keys, value_dim or head_dim)
    return [sample(rng, shape, dtype) for shape in shapes]


@on("sm90")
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
    assert launched[-1] == "sm90_attention"


@on("sm90", "sm90-wide")
@pytest.mark.parametrize(("head_dim", "value_dim"), [(128, 128), (200, 256), (96, 24)])
def test_attention_at_every_head_dim(backend, rng, launched, head_dim, value_dim):
    q, k, v = heads(rng, 300, 333, head_dim, value_dim)
    check_attention(backend, q, k, v, mask="causal", sinks=sample(rng, 4), return_lse=True)
    assert launched == ["elementwise", "sm90_attention"]


@on("sm90")
def test_attention_on_transposed_keys_and_values(backend, rng, launched):
    q, k, v = heads(rng, 200, 328)
    check_attention(backend, q, transposed(k), transposed(v))
    assert launched == ["sm90_attention"]


@on("sm90")
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("slope", [-1, 0.01, 0.06, 1])
def test_scores_that_outgrow_a_rows_peak(backend, rng, launched, dtype, slope):
    """Blocks of keys are taken from the last to the first, over which these scores climb."""
    q, k, v = heads(rng, 130, 900, dtype=dtype)
    q[..., 0] = 8 * rng.random((2, 4, 130))
    k[..., 0] = slope * np.arange(900)[::-1]
    check_attention(backend, q, k, v, return_lse=True)
    assert launched == ["sm90_attention"]


@on("sm90")
@pytest.mark.parametrize("size", [200.0, 1e4, 1e12])
def test_huge_scores_pick_one_value(backend, rng, launched, size):
    q, k, v = heads(rng, 130, 400)
    q[:] = k[:] = 0
    q[..., 0], k[:, :, 77, 0], k[:, :, 399, 0] = size, size, size / 2
    got, _ = backend.run(attend, q, k, v, return_lse=True)
    assert np.allclose(got.astype(float), v[:, :, 77:78].astype(float).repeat(2, 1), 2**-7, 0)
    assert launched == ["sm90_attention"]


@on("sm90")
@pytest.mark.parametrize("name", variants.gallery(1, 1, 8))
def test_attention_in_every_variant(backend, rng, launched, name):
    for queries, keys in [(700, 700), (391, 131), (97, 900)]:
        variant = variants.gallery(2, 4, max(queries, keys))[name]
        check_attention(backend, *heads(rng, queries, keys), **variant, return_lse=True)
    assert {name for name in launched if "attention" in name} == {"sm90_attention"}


@on("sm90")
@pytest.mark.parametrize("head_dim", [128, 256])
def test_values_that_many_scores_share(backend, rng, launched, head_dim):
    """By key and by distance, and in every width, they take the last of the shared memory."""

    def mask(b, h, i, j, flags, small, halves, wide):
        return flags[h, j] | (wide[j] > wide[i]) | (small[j] > i % 5)

    def score_mod(score, b, h, i, j, flags, small, halves, wide):
        by_key = halves[b, j] + sk.math.cast(wide[j] * (i % 2), np.float32)
        by_distance = halves[b, j - i] + small[abs(i - j)] * score * 0.125 + wide[i - j]
        return sk.math.where(flags[h, i - j], by_key, by_distance)

    small = rng.integers(-8, 8, 420).astype(np.int8)
    operands = (
        rng.random((4, 500)) < 0.5,
        small,
        sample(rng, (2, 433), np.float16),
        rng.random(420),
    )
    options = {"mask": mask, "score_mod": score_mod, "operands": operands}
    check_attention(backend, *heads(rng, 300, 420, head_dim), **options, return_lse=True)
    assert launched[-1] == "sm90_attention"


@on("sm90", "sm90-wide")
@pytest.mark.parametrize(("form", "head_dim"), [("bools", 128), ("floats", 64), ("function", 256)])
def test_attention_passes_over_empty_blocks(backend, rng, launched, form, head_dim):
    """A gap longer than the producer looks ahead, a tile with no key, and a window as well."""
    q, k, v = (x[:, :1] for x in heads(rng, 300, 17_500, head_dim))
    kept = np.zeros((2, 1, 300, 17_500), bool)
    kept[..., :256] = True
    kept[..., 17_200:] = rng.random((2, 1, 300, 300)) < 0.5
    kept[1, :, 128:256] = False
    options = {
        "bools": {"mask": kept},
        "floats": {"mask": np.where(kept, sample(rng, 17_500), -np.inf)},
        "function": {
            "mask": lambda b, h, i, j, kept: kept[b, h, i - 17_200, j],
            "operands": (kept,),
        },
    }[form] | {"window_size": 17_300, "return_lse": True}
    want, _ = check_attention(backend, q, k, v, **options)
    v[:, :, 256:17_152] = np.nan
    assert_same_bits(backend.run(attend, q, k, v, **options)[0], want)
    assert launched[-1] == "sm90_attention"


@on("sm90")
@pytest.mark.parametrize("lowest", [-1e4, -3e7, -1e9, float(np.finfo(np.float32).min)])
def test_a_very_low_score_is_a_number_like_any_other(backend, rng, launched, lowest):
    """Blocks of such scores come before and after the others, and some rows have nothing else."""
    q, k, v = heads(rng, 300, 700)
    kept = (abs(np.arange(700) - 350) < 60) & (np.arange(300)[:, None] % 5 > 0)
    options = {
        "score_mod": lambda s, b, h, i, j, kept, lowest: sk.math.where(kept[i, j], s, lowest),
        "operands": (kept, lowest),
    }
    got, _ = check_attention(backend, q, k, v, **options, query_offset=0, return_lse=True)
    means = v.astype(float).mean(2, keepdims=True).repeat(2, 1)
    assert np.allclose(got[:, :, ::5].astype(float), means, 2**-6, 2**-10)
    assert launched == ["sm90_attention"]


@on("sm90")
def test_later_tokens_do_not_change_the_bits_of_earlier_ones(backend, rng, launched):
    q, k, v = heads(rng, 400, 400)
    before, _ = backend.run(attend, q, k, v, mask="causal", return_lse=True)
    q[:, :, 300:] *= 100
    k[:, :, 310:] = np.nan
    after, _ = backend.run(attend, q, k, v, mask="causal", return_lse=True)
    assert_same_bits(after[:, :, :300], before[:, :, :300])
    assert np.isnan(after[:, :, 310:].astype(float)).all()
    assert launched[-1] == "sm90_attention"
