"""quantize and dequantize, bit for bit as the format's definition and as MLX."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import layouts
from support.backends import swept
from support.numerics import assert_equal, assert_same_bits, sample
from support.other_backends import OTHER_BACKENDS
from support.packed import BITS, GROUP_SIZES, codes_of, dequantized, quantized, sample_weights

import steelkit as sk

each_format = pytest.mark.parametrize(
    ("dtype", "group_size", "bits"),
    [
        (np.float32, 64, 4),
        (bfloat16, 64, 4),
        (np.float16, 32, 8),
        swept(bfloat16, 128, 2),
        swept(np.float32, 32, 3),
        swept(np.float16, 128, 5),
        swept(bfloat16, 32, 6),
    ],
)


def awkward_weights(rng, dtype):
    """Rows of every magnitude and offset, then those on which the choice of a scale turns."""
    w = sample(rng, (41, 384), np.float64) * 10 ** rng.uniform(-8, 3, (41, 1))
    w[:10] += sample(rng, (10, 1))
    w[10], w[11], w[12], w[13] = 0.0, -0.0, 1.5, -3.25
    w[14], w[15] = abs(w[14]), -abs(w[15])
    w[16] = np.resize([-1, 1, 0.5, 0], 384)  # both ends are as far from zero
    w[17] = np.resize(np.arange(31) / 2, 384)  # halfway between two codes
    w[18] = np.resize([1e-8, -2e-8, 0], 384)  # within one step of zero
    return w.astype(dtype)


def check_round_trip(backend, w, group_size=64, bits=4):
    want = quantized(w, group_size, bits)
    for part, wanted in zip(backend.run(sk.quantize, w, group_size, bits), want, strict=True):
        assert_same_bits(part, wanted)
    got = backend.run(sk.dequantize, *want, group_size, bits)
    assert_same_bits(got, dequantized(*want, group_size, bits))


@each_format
def test_every_format(backend, rng, dtype, group_size, bits):
    check_round_trip(backend, awkward_weights(rng, dtype), group_size, bits)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("bits", BITS)
def test_the_definition_is_that_of_mlx(rng, dtype, bits):
    mx, theirs = pytest.importorskip("mlx.core"), OTHER_BACKENDS["mlx"]
    w = awkward_weights(rng, dtype)
    for group_size in GROUP_SIZES:
        parts, want = mx.quantize(theirs.array(w), group_size, bits), quantized(w, group_size, bits)
        for part, wanted in zip(parts, want, strict=True):
            assert_same_bits(theirs.numpy(part), wanted)
        restored = theirs.numpy(mx.dequantize(*parts, group_size, bits))
        assert_same_bits(restored, dequantized(*want, group_size, bits))


@pytest.mark.every_library
def test_the_defaults_on_a_batch(backend, rng):
    w = sample(rng, (2, 3, 5, 128))
    got = backend.run(sk.quantize, w)
    for part, wanted in zip(got, quantized(w, 64, 4), strict=True):
        assert_same_bits(part, wanted)
    assert_same_bits(backend.run(sk.dequantize, *got), dequantized(*got, 64, 4))


def test_three_bits_straddle_words(backend):
    """Code 10 takes the last two bits of the first word, and the first of the second."""
    words, ones = np.array([[0x4000_0005, 0x1, 0xE000_0000]], np.uint32), np.ones((1, 1), "f4")
    want = np.zeros((1, 32), np.float32)
    want[0, [0, 10, 31]] = 5, 5, 7
    assert_equal(codes_of(words, 3), want, np.uint8)
    assert_equal(backend.run(sk.dequantize, words, ones, 0 * ones, 32, 3), want)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [layouts.padded, layouts.transposed, layouts.flipped])
def test_layouts(backend, rng, layout):
    w = sample(rng, (2, 7, 128))
    check_round_trip(backend, layout(w))
    parts = sample_weights(rng, w.shape)
    assert_same_bits(backend.run(sk.dequantize, *map(layout, parts)), dequantized(*parts))


@pytest.mark.sweep
def test_float64_is_quantized_in_float64(backend, rng):
    check_round_trip(backend, awkward_weights(rng, np.float64))


def test_another_dtype_is_a_conversion_afterwards(backend, rng):
    parts = sample_weights(rng, (5, 128), bfloat16)
    got = backend.run(sk.dequantize, *parts, dtype=np.float32)
    assert_same_bits(got, dequantized(*parts).astype(np.float32))


@pytest.mark.parametrize(
    ("of_scales", "of_biases"), [(np.float16, np.float32), swept(np.float32, bfloat16)]
)
def test_scales_and_biases_of_two_dtypes_round_as_in_mlx(backend, rng, of_scales, of_biases):
    mx, theirs = pytest.importorskip("mlx.core"), OTHER_BACKENDS["mlx"]
    words, scales, biases = sample_weights(rng, (5, 128))
    parts = words, scales.astype(of_scales), biases.astype(of_biases)
    want = theirs.numpy(mx.dequantize(*map(theirs.array, parts)))
    assert_same_bits(backend.run(sk.dequantize, *parts), want)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_spoils_its_group_alone(backend, rng, value):
    w = sample(rng, (3, 128))
    want = dequantized(*quantized(w))
    w[1, 70], want[1, 64:] = value, np.nan
    assert_equal(backend.run(sk.dequantize, *backend.run(sk.quantize, w)), want)


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (0, 2, 64)])
def test_empty_weights(backend, shape):
    *rows, length = shape
    parts = backend.run(sk.quantize, np.ones(shape, np.float32))
    assert [x.shape for x in parts] == [(*rows, length // size) for size in (8, 64, 64)]
    assert_equal(backend.run(sk.dequantize, *parts), np.ones(shape, np.float32))
