"""The arguments that the quantized and gathered functions refuse."""

import numpy as np
import pytest
from support.refusals import assert_refused, ones

import steelkit as sk

WORDS, GROUPS = ones(5, 16, dtype=np.uint32), ones(5, 2)
WEIGHTS, BYTES = (WORDS, GROUPS, GROUPS), ones(5, 4, dtype=np.uint8)
CALLS = [
    (sk.quantize, [ones(5, 128)]),
    (sk.dequantize, WEIGHTS),
    (sk.quantized_matmul, [ones(3, 128), *WEIGHTS]),
]


@pytest.mark.parametrize(
    ("keywords", "phrases"),
    [
        ({"mode": "mxfp6"}, ["mxfp6", '"affine"', '"nvfp4"']),
        ({"mode": None}, ['"affine"']),
        ({"bits": 7}, ["2, 3, 4, 5, 6 or 8", "7"]),
        ({"bits": 0}, ["bits", "0"]),
        ({"bits": 4.0}, ["bits", "integer"]),
        ({"group_size": 8}, ["16, 32, 64, 128, 256", "length, 128", "got 8"]),
        ({"group_size": True}, ["group_size", "integer"]),
    ],
)
def test_formats(keywords, phrases):
    for function, arguments in CALLS:
        assert_refused(ValueError, phrases, function, *arguments, **keywords)


@pytest.mark.parametrize(
    ("w", "phrases"),
    [
        (ones(128), ["(128,)", "two axes"]),
        (ones(5, 96), ["(5, 96)", "group_size=64"]),
        (ones(5, 128, dtype=np.int32), ["int32", "float32"]),
        (ones(5, 128, dtype=np.complex64), ["complex64"]),
    ],
)
def test_what_cannot_be_quantized(w, phrases):
    assert_refused(ValueError, phrases, sk.quantize, w)


@pytest.mark.parametrize(
    ("weights", "keywords", "phrases"),
    [
        ((WORDS, GROUPS), {}, ["needs biases"]),
        ((WORDS.view(np.float32), GROUPS, GROUPS), {}, ["float32", "uint32"]),
        (WEIGHTS, {"mode": "mxfp4"}, ["mxfp4", "no biases"]),
        ((WORDS, GROUPS), {"mode": "mxfp4"}, ["scales is float32", "uint8"]),
        ((WORDS, BYTES), {"mode": "nvfp4"}, ["scales has shape (5, 4)", "(5, 8)"]),
        ((WORDS, BYTES), {"mode": "mxfp8"}, ["scales has shape (5, 4)", "(5, 2)"]),
        ((WORDS, BYTES), {"mode": "mxfp4", "bits": 8}, ["group_size=32 and bits=4"]),
        ((WORDS, BYTES), {"mode": "nvfp4", "group_size": 32}, ["group_size=16 and bits=4"]),
        ((WORDS[0], GROUPS[0], GROUPS[0]), {}, ["(16,)", "two axes"]),
        ((WORDS, GROUPS[:4], GROUPS), {}, ["scales", "(4, 2)", "(5, 2)"]),
        ((WORDS, GROUPS, GROUPS[:, :1]), {}, ["biases", "(5, 1)", "(5, 2)"]),
        ((WORDS[None], GROUPS, GROUPS), {}, ["scales", "(1, 5, 2)"]),
        ((WORDS, GROUPS.astype(np.uint8), GROUPS), {}, ["scales", "uint8"]),
        ((WORDS, GROUPS, GROUPS.astype(np.complex64)), {}, ["complex64"]),
        (WEIGHTS, {"bits": 8}, ["bits=8", "(5, 1)", "was quantized with"]),
        (WEIGHTS, {"bits": 3}, ["(5, 16)", "multiple of 6 words"]),
        (WEIGHTS, {"group_size": 32}, ["group_size=32", "(5, 4)"]),
    ],
)
def test_weights_that_do_not_fit_together(weights, keywords, phrases):
    assert_refused(ValueError, phrases, sk.dequantize, *weights, **keywords)
    assert_refused(ValueError, phrases, sk.quantized_matmul, ones(3, 128), *weights, **keywords)


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_weights_are_real_floats(dtype):
    assert_refused(ValueError, [dtype], sk.dequantize, *WEIGHTS, dtype=dtype)


@pytest.mark.parametrize(
    ("x", "keywords", "phrases"),
    [
        (ones(3, 64), {}, ["(3, 64)", "(5, 128)", "must be 128"]),
        (ones(3, 128), {"transpose": False}, ["transpose=False", "must be 5"]),
        (ones(), {}, ["()", "must be 128"]),
        (ones(3, 128, dtype=np.complex64), {}, ["complex64"]),
        (ones(3, 128), {"epilogue": np.add, "operands": (np.complex64(1j),)}, ["complex64"]),
        (ones(3, 128), {"precision": "tf32"}, ['"full" or "int8"', "tf32"]),
        (ones(3, 128), {"operands": (1,)}, ["no epilogue"]),
        (ones(3, 128), {"epilogue": np.add, "operands": (ones(3),)}, ["operands[0]", "(3, 5)"]),
    ],
)
def test_quantized_products(x, keywords, phrases):
    assert_refused(ValueError, phrases, sk.quantized_matmul, x, *WEIGHTS, **keywords)


def test_batches_of_quantized_weights():
    batched = (np.stack([x] * 3) for x in WEIGHTS)
    phrases = ["(2, 1, 128)", "(3, 5, 128)", "broadcast"]
    assert_refused(ValueError, phrases, sk.quantized_matmul, ones(2, 1, 128), *batched)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ((ones(2, 3, 4), ones(2, 5, 6)), ["(2, 3, 4)", "(2, 5, 6)", "4 rows"]),
        ((ones(), ones(2, 5, 6)), ["at least one axis"]),
        ((ones(2, 3, 4), ones(2, 4, 6), [0.0]), ["lhs_indices", "float64", "integers"]),
        ((ones(2, 3, 4), ones(2, 4, 6), None, [True]), ["rhs_indices", "bool", "integers"]),
        ((ones(2, 3, 4), ones(2, 4, 6), None, [0, 1, 1]), ["(2,)", "(3,)", "broadcast"]),
        ((ones(1, 3, 4), ones(0, 4, 6), None, [0]), ["rhs_indices", "(0, 4, 6)", "no matrix"]),
        ((ones(3, 4, dtype=int), ones(4, 6, dtype=int)), ["int64", "needs floats"]),
        ((ones(3, 4), ones(4, 6, dtype=np.complex64), [0]), ["complex64"]),
    ],
)
def test_gathers(arguments, phrases):
    assert_refused(ValueError, phrases, sk.gather_mm, *arguments)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ((ones(2, 3, 4), ones(4, 6), [0, 1]), ["(2, 3, 4)", "two axes"]),
        ((ones(3, 4), ones(5, 6), [0, 1]), ["(3, 4)", "(5, 6)", "4 rows"]),
        ((ones(3, 4), ones(4, 6), [0, 1, 4]), ["(3,)", "last axis must be 2"]),
        ((ones(3, 4), ones(4, 6), 2), ["()", "last axis must be 2"]),
        ((ones(3, 4), ones(4, 6), [0.0, 1.0]), ["segments", "float64", "integers"]),
        ((ones(3, 4, dtype=np.complex64), ones(4, 6), [0, 1]), ["complex64"]),
    ],
)
def test_segments(arguments, phrases):
    assert_refused(ValueError, phrases, sk.segmented_mm, *arguments)
