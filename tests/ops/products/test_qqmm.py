"""qqmm: a product of quantized activations and weights."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.backends import swept
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.other_backends import OTHER_BACKENDS
from support.packed import FLOAT_MODES, exact_weights
from support.refusals import assert_refused, ones

import steelkit as sk

MODES = [(mode, False) for mode in FLOAT_MODES] + [("nvfp4", True)]
each_mode = pytest.mark.parametrize(("mode", "is_global"), MODES)


def rounded(x, mode, is_global):
    """Its global scale, its quantized arrays, and what they stand for."""
    scale = np.array(abs(x).max(), np.float32) if is_global else None
    weights = sk.quantize(np.atleast_2d(x), mode=mode, global_scale=scale)
    exact, _ = exact_weights(weights, mode=mode)
    return scale, weights, exact.reshape(x.shape) * (wide(scale) / 2688 if is_global else 1)


@each_mode
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, swept(np.float16)])
@pytest.mark.parametrize("shape", [(128,), (2, 20, 128)])
def test_packed_and_float_weights(backend, rng, mode, is_global, dtype, shape):
    x, w = sample(rng, shape, dtype), sample(rng, (70, 128), dtype)
    (of_x, _, left), (of_w, weights, right) = (rounded(y, mode, is_global) for y in (x, w))
    options = {"mode": mode, "global_scale_x": of_x, "global_scale_w": of_w}
    for given in (weights, (w,)):
        got = backend.run(sk.qqmm, x, *given, **options)
        assert_close(got, left @ right.T, dot_error(left, right.T, dtype), dtype)


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_it_is_mlxs(rng, mode):
    mx, x = pytest.importorskip("mlx.core"), sample(rng, (3, 128))
    weights = sk.quantize(sample(rng, (40, 128)), mode=mode)
    want = OTHER_BACKENDS["mlx"].run(mx.qqmm, x, *weights, mode=mode)
    np.testing.assert_allclose(sk.qqmm(x, *weights, mode=mode), want, atol=1e-5)


@pytest.mark.gradients
@each_mode
def test_gradients_pass_straight_through(backend, rng, mode, is_global):
    x, w, seed = sample(rng, (20, 128)), sample(rng, (70, 128)), sample(rng, (20, 70))
    (of_x, _, left), (of_w, weights, right) = (rounded(y, mode, is_global) for y in (x, w))
    options = {"mode": mode} | (
        {"global_scale_x": of_x.item(), "global_scale_w": of_w.item()} if is_global else {}
    )
    packed = [*map(backend.array, weights)]
    got = backend.gradients(lambda x, w: sk.qqmm(x, w, **options), [x, w], seed)
    got += backend.gradients(lambda x: sk.qqmm(x, *packed, **options), [x], seed)
    for each, (a, b) in zip(got, [(seed, right), (seed.T, left), (seed, right)], strict=True):
        assert_close(each, wide(a) @ b, dot_error(a, b, np.float32), np.float32)


def test_a_group_that_is_not_finite_spoils_its_row(backend):
    x = np.ones((2, 64), np.float32)
    x[1, 5] = np.inf
    got = backend.run(sk.qqmm, x, np.ones((3, 64), np.float32), mode="mxfp4")
    assert_equal(got, [[64] * 3, [np.nan] * 3], np.float32)


def test_empty_arrays(backend):
    assert backend.run(sk.qqmm, ones(0, 32), ones(3, 32)).shape == (0, 3)
    assert_equal(backend.run(sk.qqmm, ones(2, 0), ones(3, 0)), np.zeros((2, 3), np.float32))


WORDS, SCALES = ones(3, 8, dtype=np.uint32), ones(3, 4, dtype=np.uint8)


@pytest.mark.parametrize(
    ("arguments", "keywords", "phrases"),
    [
        ((ones(2, 64), WORDS), {}, ["uint32", "missing"]),
        ((ones(2, 64), ones(3, 64), SCALES), {}, ["float32", "given"]),
        ((ones(2, 64), ones(3, 64)), {"mode": "affine"}, ['"nvfp4"', '"affine"']),
        ((ones(2, 64), ones(1, 3, 64)), {}, ["(1, 3, 64)", "(N, K)"]),
        ((ones(2, 32), ones(3, 64)), {}, ["(2, 32)", "(3, 64)"]),
        ((ones(2, 32), WORDS, SCALES), {}, ["(2, 32)", "must be 64"]),
        ((ones(2, 40), ones(3, 40)), {}, ["(2, 40)", "group_size=16"]),
        ((ones(2, 64, dtype=np.int32), ones(3, 64)), {}, ["x is int32"]),
        ((ones(2, 64), ones(3, 64)), {"mode": "mxfp4", "global_scale_x": 1}, ["no global_scale"]),
    ],
)
def test_bad_arguments(arguments, keywords, phrases):
    assert_refused(ValueError, phrases, sk.qqmm, *arguments, **keywords)
