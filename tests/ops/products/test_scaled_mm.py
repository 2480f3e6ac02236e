"""scaled_mm, in every layout of scales."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from support.backends import BACKENDS, swept
from support.layouts import column_major, contiguous, stepped
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.refusals import assert_refused, ones

import steelkit as sk

E4M3, E5M2 = float8_e4m3fn, float8_e5m2
# For each axis of the two scale arrays: one scale, one for each block, or one for each element.
USUAL = ["11 11", "e1 1e", "eb bb", "eb be"]
EVERY = ["{}{} {}{}".format(*kinds) for kinds in itertools.product("1be", repeat=4)]


@pytest.fixture(autouse=True)
def has_float8(request):
    if "backend" in request.fixturenames and request.getfixturevalue("backend").name == "mlx":
        pytest.skip("MLX has no float8")


def arguments(rng, sizes, scaling, dtypes=(E4M3, E4M3), layouts=(contiguous, column_major)):
    """The four arrays, and the two factors in float64."""
    (m, n, k), matrices, scales, factors = sizes, [], [], []
    for shape, kinds, dtype, layout in zip(
        [(m, k), (k, n)], scaling.split(), dtypes, layouts, strict=True
    ):
        spans = [
            {"1": max(size, 1), "b": 128, "e": 1}[x] for x, size in zip(kinds, shape, strict=True)
        ]
        matrices.append(layout(sample(rng, shape, dtype)))
        lengths = [
            max(-(-size // span), int(span > 1)) for size, span in zip(shape, spans, strict=True)
        ]
        scales.append(rng.uniform(0.5, 2, lengths).astype(np.float32))
        whole = scales[-1].repeat(spans[0], 0).repeat(spans[1], 1)[: shape[0], : shape[1]]
        factors.append(wide(matrices[-1]) * whole)
    return (*matrices, *scales), factors


def error_of(backend, arrays, a, b):
    """A GPU's tensor cores keep fewer bits of float8's sums."""
    is_coarse = backend.uses_triton and np.int8 not in (arrays[0].dtype, arrays[1].dtype)
    return 1e-3 * (abs(a) @ abs(b)) if is_coarse else dot_error(a, b, np.float32)


def check(backend, rng, sizes, scaling, **options):
    arrays, (a, b) = arguments(rng, sizes, scaling, **options)
    got = backend.run(sk.scaled_mm, *arrays, dtype=np.float32)
    assert_close(got, a @ b, error_of(backend, arrays, a, b), np.float32)


@pytest.mark.parametrize("scaling", USUAL)
@pytest.mark.parametrize(
    "sizes", [(1, 300, 512), (5, 131, 300), (200, 384, 640), (70, 1, 300)], ids=str
)
@pytest.mark.parametrize(
    "dtypes", [(E4M3, E4M3), (np.int8, np.int8), swept((E5M2, E4M3))], ids=["e4m3", "int8", "mixed"]
)
def test_usual_scales(backend, rng, scaling, sizes, dtypes):
    check(backend, rng, sizes, scaling, dtypes=dtypes)


@pytest.mark.sweep
@pytest.mark.parametrize("scaling", EVERY)
def test_every_layout_of_scales(backend, rng, scaling):
    check(backend, rng, (130, 260, 300), scaling)


@pytest.mark.parametrize("layouts", [(column_major, contiguous), (stepped, stepped)])
@pytest.mark.parametrize("rows", [3, 300])
def test_any_layout_of_the_matrices(backend, rng, layouts, rows):
    check(backend, rng, (rows, 272, 384), "eb bb", layouts=layouts)
    check(backend, rng, (rows, 272, 384), "eb be", layouts=layouts, dtypes=(E4M3, np.int8))


@pytest.mark.large
@pytest.mark.parametrize("scaling", USUAL[:3])
def test_large_tiles_and_splits(backend, rng, scaling):
    check(backend, rng, (2100, 4000, 400), scaling)
    check(backend, rng, (2, 130, 40_000), scaling)


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    st.tuples(*[st.sampled_from([0, 1, 2, 9, 128, 129, 257])] * 3), st.sampled_from(EVERY)
)
def test_drawn_sizes(sizes, scaling):
    check(BACKENDS["numpy"], np.random.default_rng(0), sizes, scaling)


@pytest.mark.every_library
@pytest.mark.parametrize("scaling", USUAL[1:3])
def test_an_epilogue_gets_the_scaled_product(backend, rng, scaling):
    (arrays, (a, b)), bias = arguments(rng, (130, 256, 256), scaling), sample(rng, 256)
    got = backend.run(
        sk.scaled_mm, *arrays, epilogue=lambda y, c: sk.math.relu(y + c), operands=(bias,)
    )
    assert_close(got, np.maximum(a @ b + bias, 0), error_of(backend, arrays, a, b) + 1e-6, bfloat16)


@pytest.mark.out
def test_out_and_scales_that_are_numbers(backend):
    a, out = ones(3, 4, dtype=np.int8), np.zeros((3, 3), np.float16)
    got = backend.run(sk.scaled_mm, a, a.T, 0.5, np.float32([3]), dtype=np.float16, out=out)
    assert_equal(got, np.full((3, 3), 6), np.float16)


@pytest.mark.large
def test_bytes_whose_sum_would_overflow_int32(backend):
    a = np.full((9, 140_000), -128, np.int8)
    got = backend.run(sk.scaled_mm, a, a.T, 1.0, 1.0, dtype=np.float32)
    assert_equal(got, np.full((9, 9), 140_000 * 2**14), np.float32)


def test_a_nan_shows_under_a_scale_of_zero(backend):
    a, b = np.ones((70, 256), E4M3), np.ones((256, 256), E4M3)
    a[3, 200] = np.nan
    got = backend.run(sk.scaled_mm, a, b, ones(70, 2), np.float32([[1, 1], [0, 0]]))
    assert_equal(
        got, np.where(np.arange(70)[:, None] == 3, np.nan, np.full((70, 256), 128)), bfloat16
    )


@pytest.mark.gradients
@pytest.mark.parametrize("scaling", USUAL[1:3])
def test_only_operands_get_gradients(backend, rng, scaling):
    (arrays, (a, b)), seed = arguments(rng, (20, 256, 256), scaling), sample(rng, (20, 256))

    def function(gate, *arrays):
        return sk.scaled_mm(*arrays, epilogue=np.multiply, operands=(gate,), dtype=np.float32)

    got, *others = backend.gradients(function, [sample(rng, (20, 256)), *arrays], seed)
    assert_close(got, a @ b * seed, error_of(backend, arrays, a, b) * abs(seed), np.float32)
    assert not any(wide(gradient).any() for gradient in others)


A, B = ones(200, 300, dtype=E4M3), ones(300, 5, dtype=E4M3)


@pytest.mark.parametrize(
    ("arrays", "phrases"),
    [
        (
            (A, B, ones(200, 2), 1.0),
            ["scale_a has shape (200, 2)", "1 or 2 or 200", "1 or 3 or 300"],
        ),
        ((A, B, 1.0, ones(5)), ["scale_b has shape (5,)", "two axes"]),
        ((A, B, 1.0, ones(5, 1)), ["scale_b has shape (5, 1)"]),
        ((A, B, ones(1, 1, dtype=np.int32), 1.0), ["scale_a is int32"]),
        ((A.astype(bfloat16), B, 1.0, 1.0), ["a is bfloat16", "int8"]),
        ((A[None], B, 1.0, 1.0), ["(1, 200, 300)", "two axes"]),
        ((A, B.T, 1.0, 1.0), ["300 rows"]),
    ],
)
def test_bad_arguments(arrays, phrases):
    assert_refused(ValueError, phrases, sk.scaled_mm, *arrays)
