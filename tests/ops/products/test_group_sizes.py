"""Affine weights of one bit, in groups of 16, 256 or a whole row, and in words of int32."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.backends import swept
from support.numerics import assert_close, assert_equal, assert_same_bits, sample, wide
from support.other_backends import OTHER_BACKENDS
from support.packed import check_product, codes_of, dequantized, quantized, sample_weights
from support.refusals import assert_refused, ones

import steelkit as sk

# The bits, the group size and a row's length.
FORMATS = [(1, 32, 1120), (1, 128, 2048), (4, 16, 1056), (4, 256, 1280), (8, 1056, 1056)]
FORMATS += [
    (4, 16, 48),
    (4, 200, 200),
    *map(swept, [(1, 16, 96), (3, 16, 96), (8, 16, 288), (5, 256, 512)]),
]
each_format = pytest.mark.parametrize("form", FORMATS, ids=str)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_one_bit_is_mlxs(backend, rng, dtype):
    mx, mlx, w = (
        pytest.importorskip("mlx.core"),
        OTHER_BACKENDS["mlx"],
        sample(rng, (9, 256), dtype),
    )
    w[0] = 3
    ours = backend.run(sk.quantize, w, bits=1)
    for got, want in zip(ours, mlx.run(lambda x: (*mx.quantize(x, bits=1),), w), strict=True):
        assert_same_bits(got, want)
    assert_equal(backend.run(sk.dequantize, *ours, bits=1), mlx.run(mx.dequantize, *ours, bits=1))


def test_one_bit_with_a_range_past_float16s(backend):
    w = np.resize(np.float16([40000, -40000]), (1, 64))
    got = backend.run(lambda x: sk.dequantize(*sk.quantize(x, bits=1), bits=1), w)
    assert_equal(got, np.sign(w) * 32752)


@pytest.mark.parametrize("form", [*FORMATS[2:7], (3, 16, 96)], ids=str)
def test_quantize_and_dequantize(backend, rng, form):
    (bits, group_size, length), options = (
        form,
        dict(zip(("bits", "group_size"), form, strict=False)),
    )
    w = sample(rng, (5, length))
    weights = backend.run(sk.quantize, w, **options)
    for got, want in zip(weights, quantized(w, group_size, bits), strict=True):
        assert_same_bits(got, want)
    assert_equal(backend.run(sk.dequantize, *weights, **options), dequantized(*weights, **options))


@each_format
@pytest.mark.parametrize("dtype", [np.float32, swept(bfloat16)])
@pytest.mark.parametrize(
    ("rows", "transpose"), [(1, True), (5, True), (70, True), (3, False), (70, False)]
)
def test_products(backend, rng, form, dtype, rows, transpose):
    bits, group_size, length = form
    weights = sample_weights(rng, (83, length), dtype, group_size, bits)
    x = sample(rng, (rows, length if transpose else 83), dtype)
    check_product(backend, x, weights, transpose=transpose, group_size=group_size, bits=bits)


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.large
def test_groups_of_256_in_splits_and_wide_tiles(backend, rng, transpose):
    weights = sample_weights(rng, (9, 256 * 131), group_size=256)
    for rows in (1, 7, 40):
        x = sample(rng, (rows, 256 * 131 if transpose else 9))
        check_product(backend, x, weights, transpose=transpose, group_size=256)


@pytest.mark.every_library
def test_words_may_be_int32(backend, rng):
    x, (words, *factors) = sample(rng, (2, 128)), sample_weights(rng, (40, 128))
    for function, leading in [(sk.dequantize, ()), (sk.quantized_matmul, (x,))]:
        got, want = (
            backend.run(function, *leading, y, *factors) for y in (words.view("i4"), words)
        )
        assert_same_bits(got, want)


@pytest.mark.gradients
@pytest.mark.parametrize("length", [96, 24])
def test_a_rows_one_scale_sums_its_gradient(backend, rng, length):
    x, (words, *factors) = (
        sample(rng, (7, length)),
        sample_weights(rng, (5, length), group_size=length),
    )
    packed, seed = backend.array(words), sample(rng, (7, 5))
    got = backend.gradients(
        lambda x, *y: sk.quantized_matmul(x, packed, *y, group_size=length), [x, *factors], seed
    )
    terms, sizes = wide(seed).T @ wide(x), abs(wide(seed)).T @ abs(wide(x))
    for gradient, codes in zip(got[1:], (codes_of(words, 4), 1), strict=True):
        want, size = ((y * codes).sum(1, keepdims=True) for y in (terms, sizes))
        assert_close(gradient, want, 2**-20 * size, np.float32)


def test_rows_must_fill_whole_words():
    assert_refused(ValueError, ["(5, 48)", "whole words"], sk.quantize, ones(5, 48), 16, 3)
