"""The functions of docs/checkpoints.md, held to each format's own reader or formula."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from support.numerics import assert_close, assert_equal, dot_error, sample, wide
from support.packed import words_of
from support.pages import ROOT, names_defined_in

import steelkit as sk

PAGE = names_defined_in(ROOT / "docs/checkpoints.md")
K, N, GROUP_SIZE = 384, 40, 128


@pytest.fixture
def layer(rng):
    """Codes, zeros and scales, each with a column for each output."""
    groups = K // GROUP_SIZE
    scales = sample(rng, (groups, N), np.float16)
    return rng.integers(16, size=(K, N)), rng.integers(16, size=(groups, N)), scales


def int32_words(codes):
    return words_of(codes, 4).view(np.int32)


@pytest.mark.parametrize("is_v2", [False, True])
def test_gptq(rng, layer, is_v2):
    (codes, zeros, scales), g_idx = layer, rng.permutation(K) // GROUP_SIZE
    qweight, qzeros = int32_words(codes.T).T.copy(), int32_words((zeros - (not is_v2)) % 16)
    order, weights = PAGE["from_gptq"](qweight, qzeros, scales, g_idx, is_v2)
    got = sk.quantized_matmul(np.eye(K)[..., order], *weights, group_size=GROUP_SIZE)
    assert_equal(got, wide(scales)[g_idx] * (codes - zeros[g_idx]))


def test_awq(layer):
    (codes, zeros, scales), groups = layer, np.arange(K) // GROUP_SIZE
    columns = np.arange(N).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    weights = PAGE["from_awq"](*(int32_words(x[:, columns]) for x in (codes, zeros)), scales)
    got = sk.dequantize(*weights, group_size=GROUP_SIZE)
    assert_equal(got.T, wide(scales)[groups] * (codes - zeros[groups]), np.float32)


@pytest.mark.parametrize("bits", [4, 8])
def test_gguf(rng, bits):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
    data = gguf.quantize(sample(rng, (N, K)), kind)
    got = sk.dequantize(*PAGE[f"from_q{bits}_0"](data), group_size=32, bits=bits)
    assert_equal(got, gguf.dequantize(data, kind), np.float32)


def test_gpt_oss(rng):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = sample(rng, (3, N, K // 32, 16), np.uint8)
    scales = rng.integers(110, 140, blocks.shape[:-1], np.uint8)
    want = mxfp4.convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales)))
    got = sk.dequantize(*PAGE["from_gpt_oss"](blocks, scales), mode="mxfp4")
    assert_equal(got, want.mT.float().numpy(), bfloat16)


def test_deepseek(rng):
    """These activations are small integers times a scale, so rounding them loses nothing."""
    x = rng.integers(-8, 9, (5, 3, 128)).astype(np.float32)
    x[..., 0] = 448
    x = (x * np.exp2(rng.integers(-9, 0, (5, 3, 1)), dtype=np.float32)).reshape(5, K)
    weight, scales = sample(rng, (200, K), float8_e4m3fn), sample(rng, (2, 3))
    exact = (wide(weight) * scales.repeat(128, 0).repeat(128, 1)[:200]).T
    got = PAGE["deepseek_linear"](x, weight, scales)
    assert_close(got, x @ exact, dot_error(x, exact, np.float32), bfloat16)
