"""mxfp4, mxfp8 and nvfp4: against the `mlx` package in both directions, and against float64."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.backends import swept
from support.layouts import column_major, padded, stepped
from support.numerics import assert_close, assert_equal, assert_same_bits, sample, wide
from support.other_backends import OTHER_BACKENDS
from support.packed import (
    FLOAT_MODES,
    check_product,
    exact_weights,
    product,
    sample_weights,
    words_of,
)
from support.picked import picked
from support.refusals import assert_refused, ones

import steelkit as sk

MLX = OTHER_BACKENDS["mlx"]
each_mode = pytest.mark.parametrize("mode", FLOAT_MODES)


def spread(rng, shape, dtype):
    """Rows of many sizes."""
    return (sample(rng, shape) * np.exp(1.5 * sample(rng, (*shape[:-1], 1)) - 2)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("mode", [*FLOAT_MODES, "nvfp4 with a global scale"])
def test_the_bits_are_mlxs(backend, rng, mode, dtype):
    mx, w = pytest.importorskip("mlx.core"), spread(rng, (2, 100, 256), dtype)
    w[0, 0], w[0, 1, :9] = 0, [6, -0.1, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    options = {"mode": mode.split()[0]}
    if "global" in mode:
        options["global_scale"] = np.array(abs(w).max(), np.float32)
    theirs = MLX.run(lambda *x, **y: (*mx.quantize(*x, **y),), w, **options)
    ours = backend.run(sk.quantize, w, **options)
    assert_same_bits(ours[1], theirs[1])
    has_scale = (theirs[1] != 0).repeat(theirs[0].shape[-1] // theirs[1].shape[-1], -1)
    assert_same_bits(ours[0][has_scale], theirs[0][has_scale])
    assert_equal(
        backend.run(sk.dequantize, *theirs, **options), MLX.run(mx.dequantize, *ours, **options)
    )


@each_mode
def test_mlx_multiplies_our_weights_as_we_do(rng, mode):
    mx, x = pytest.importorskip("mlx.core"), sample(rng, (3, 256))
    weights = sk.quantize(sample(rng, (40, 256)), mode=mode)
    got = MLX.run(mx.quantized_matmul, x, *weights, mode=mode)
    assert_close(got, *product(x, weights, mode=mode), np.float32)


@each_mode
def test_every_code_and_every_scale(backend, mode):
    """Each row of the identity picks one weight, which is exact unless it overflows."""
    bits, group_size, *_ = FLOAT_MODES[mode]
    codes = np.resize(np.arange(1 << bits), (256, 256))
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(256 // group_size, 1)
    weights = words_of(codes, bits), scales
    exact, _ = exact_weights(weights, mode=mode)
    assert_equal(backend.run(sk.dequantize, *weights, mode=mode, dtype=np.float64), exact)
    with np.errstate(over="ignore"):
        assert_equal(backend.run(sk.dequantize, *weights, mode=mode), exact, bfloat16)

    codes[:, 127::128] &= ~1  # or a NaN code would spoil every row
    weights, is_nan = (words_of(codes, bits), scales), np.isnan(exact[:, 1])
    exact, _ = exact_weights(weights, mode=mode)
    usual = (abs(np.log2(abs(exact) + (exact == 0))) < 100).all(1)
    for dtype in (np.float32, bfloat16):
        got = backend.run(sk.quantized_matmul, np.eye(256, dtype=dtype), *weights, mode=mode).T
        assert_equal(got[usual], exact[usual], dtype)
        assert np.isnan(wide(got[is_nan])).all()


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_code_that_is_nan_spoils_its_own_column(backend, rng, dtype):
    codes, scales = np.full((128, 256), 0x38), np.full((128, 8), 127, np.uint8)
    codes[5, 77], codes[9, 0] = 0x7F, 0xFF
    x = np.ones((1, 256), dtype)
    got = backend.run(sk.quantized_matmul, x, words_of(codes, 8), scales, mode="mxfp8")
    assert_equal(got[0], np.where(np.isin(np.arange(128), [5, 9]), np.nan, 256), dtype)


@each_mode
@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
def test_a_group_that_is_not_finite_spoils_only_itself(backend, rng, mode, odd):
    def restored(w):
        return sk.dequantize(*sk.quantize(w, mode=mode), mode=mode, dtype=np.float32)

    w, size = sample(rng, (2, 128)), FLOAT_MODES[mode][1]
    want = backend.run(restored, w)
    w[1, 35], want[1, 32 : 32 + size] = odd, np.nan
    assert_equal(backend.run(restored, w), want)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.sampled_from([*FLOAT_MODES]), st.integers(-100, 100), st.integers(0, 2**32))
def test_weights_of_any_size_come_back_within_half_a_step(mode, exponent, seed):
    w = np.ldexp(sample(np.random.default_rng(seed), (3, 64)), exponent)
    options = {"mode": mode} | ({"global_scale": abs(w).max()} if mode == "nvfp4" else {})
    got = sk.dequantize(*sk.quantize(w, **options), **options, dtype=np.float32)
    peaks = abs(w).reshape(3, 2, 32).max(-1).repeat(32, -1)
    assert (abs(got - w) <= peaks * {"mxfp4": 1 / 4, "mxfp8": 1 / 16, "nvfp4": 1 / 5}[mode]).all()


def test_a_global_scale_of_zero_keeps_zeros(backend):
    options = {"mode": "nvfp4", "global_scale": 0.0}
    weights = backend.run(sk.quantize, np.zeros((2, 32), np.float32), **options)
    assert_equal(backend.run(sk.dequantize, *weights, **options), np.zeros((2, 32), np.float32))


@each_mode
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, swept(np.float16), swept(np.float64)])
@pytest.mark.parametrize(
    ("rows", "transpose"), [(1, True), (5, True), (70, True), (3, False), (70, False)]
)
def test_products(backend, rng, mode, dtype, rows, transpose):
    weights = sample_weights(rng, (150, 1280), mode=mode)
    x = sample(rng, (rows, 1280 if transpose else 150), dtype)
    check_product(backend, x, weights, mode=mode, transpose=transpose)


@each_mode
@pytest.mark.parametrize("length", [1, 3, 35])
def test_any_number_of_groups(backend, rng, mode, length):
    k = length * FLOAT_MODES[mode][1]
    check_product(
        backend, sample(rng, (2, k), bfloat16), sample_weights(rng, (70, k), mode=mode), mode=mode
    )


@pytest.mark.parametrize("layout", [column_major, padded, stepped])
def test_any_layout(backend, rng, layout):
    words, scales = sample_weights(rng, (70, 512), mode="nvfp4")
    for weights in [(layout(words), scales), (words, layout(scales))]:
        check_product(backend, sample(rng, (2, 512), bfloat16), weights, mode="nvfp4")


def test_an_mx_scale_past_float16s_range_still_gives_float16_results(backend):
    weights = sk.quantize(np.full((64, 256), 2.0**20, np.float32), mode="mxfp4")
    got = backend.run(
        sk.quantized_matmul, np.full((20, 256), 2.0**-14, np.float16), *weights, mode="mxfp4"
    )
    assert_equal(got, np.full((20, 64), 2.0**14), np.float16)


@each_mode
@pytest.mark.parametrize("tokens", [3, 150])
def test_experts(backend, rng, mode, tokens):
    weights, indices = sample_weights(rng, (5, 130, 256), mode=mode), rng.integers(5, size=tokens)
    x = sample(rng, (tokens, 1, 256), bfloat16)
    got = backend.run(sk.gather_qmm, x, *weights, rhs_indices=indices, mode=mode)
    assert_close(got, *product(x, [picked(y, indices) for y in weights], mode=mode), bfloat16)


@pytest.mark.parametrize("indices", [np.int32([[4, 0, 4], [1, 5, 2]]), None], ids=["picked", "all"])
def test_each_expert_has_a_global_scale(backend, rng, indices):
    weights, x = sample_weights(rng, (2, 3, 40, 64), mode="nvfp4"), sample(rng, (2, 3, 2, 64))
    scales = rng.uniform(100, 5000, (2, 3)).astype(np.float32)
    options = {"rhs_indices": indices, "mode": "nvfp4", "global_scale": scales}
    want, error = product(x, [picked(y, indices) for y in weights], mode="nvfp4")
    factor = wide(picked(scales[..., None, None], indices)) / 2688
    got = backend.run(sk.gather_qmm, x, *weights, **options)
    assert_close(got, want * factor, error * factor, np.float32)


def test_global_scales_that_do_not_fit():
    weights, options = (
        sk.quantize(ones(3, 4, 32), mode="nvfp4"),
        {"mode": "nvfp4", "global_scale": ones(2)},
    )
    assert_refused(ValueError, ["(2,)", "one number"], sk.quantize, ones(4, 32), **options)
    assert_refused(ValueError, ["(2,)", "one number"], sk.dequantize, *weights, **options)
    assert_refused(ValueError, ["(2,)", "(3,)"], sk.gather_qmm, ones(1, 32), *weights, **options)
    assert_refused(
        ValueError, ["no global_scale"], sk.quantize, ones(4, 32), mode="mxfp4", global_scale=1
    )


@pytest.mark.gradients
@each_mode
def test_the_gradient_of_x(backend, rng, mode):
    weights, seed = sample_weights(rng, (70, 128), mode=mode), sample(rng, (9, 70))
    arrays = [*map(backend.array, weights)]
    [got] = backend.gradients(
        lambda x: sk.quantized_matmul(x, *arrays, mode=mode), [sample(rng, (9, 128))], seed
    )
    assert_close(got, *product(seed, weights, transpose=False, mode=mode), np.float32)
