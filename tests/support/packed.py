"""MLX's affine format in plain NumPy, and the check of a product with such weights."""

import numpy as np
from ml_dtypes import finfo

import steelkit as sk
from support.numerics import HALVES, assert_close, dot_error, sample, wide, widened

BITS = [2, 3, 4, 5, 6, 8]
GROUP_SIZES = [32, 64, 128]


def words_of(codes, bits):
    *rows, length = codes.shape
    stream = (codes.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    octets = np.packbits(stream.reshape(*rows, length * bits), axis=-1, bitorder="little")
    return np.frombuffer(octets.tobytes(), "<u4").reshape(*rows, length * bits // 32).copy()


def codes_of(words, bits):
    *rows, length = words.shape
    octets = np.frombuffer(words.astype("<u4").tobytes(), np.uint8).reshape(*rows, 4 * length)
    stream = np.unpackbits(octets, axis=-1, bitorder="little")
    by_code = stream.reshape(*rows, length * 32 // bits, bits)
    return np.packbits(by_code, axis=-1, bitorder="little")[..., 0]


def quantized(w, group_size=64, bits=4):
    *rows, length = w.shape
    groups = w.astype(widened(w.dtype)).reshape(*rows, length // group_size, group_size)
    low, high, top = groups.min(-1), groups.max(-1), 2**bits - 1
    starts_low = abs(low) > abs(high)
    edge = np.where(starts_low, low, high)
    step = np.maximum((high - low) / top, 1e-7)
    scale = np.where(starts_low, step, -step)
    steps = np.rint(edge / scale)
    with np.errstate(all="ignore"):
        scale, bias = np.where(steps == 0, scale, edge / steps), np.where(steps == 0, 0, edge)
    codes = np.rint((groups - bias[..., None]) / scale[..., None]).clip(0, top)
    return words_of(codes.reshape(w.shape), bits), scale.astype(w.dtype), bias.astype(w.dtype)


def dequantized(words, scales, biases, group_size=64, bits=4):
    """Rounded twice, in the dtype of the scales."""
    codes = codes_of(words, bits).astype(scales.dtype)
    return codes * scales.repeat(group_size, -1) + biases.repeat(group_size, -1)


def sample_weights(rng, shape, dtype=np.float32, group_size=64, bits=4):
    """Any words, scales and biases at all, and not only those that quantize gives."""
    *rows, length = shape
    scales, biases = sample(rng, (2, *rows, length // group_size), np.float64)
    words = sample(rng, (*rows, length * bits // 32), np.uint32)
    return words, (scales / 2**bits).astype(dtype), biases.astype(dtype)


def product(x, weights, transpose=True, group_size=64, bits=4, rounds_to_half=False):
    """In float64, and a bound on a kernel's error.

    A kernel may add the terms `scale * code` and `bias` apart, so they do not cancel in the bound.
    With `rounds_to_half`, it may also round each weight once to the dtype of `x`.
    """
    words, scales, biases = weights
    exact = dequantized(words, wide(scales), wide(biases), group_size, bits)
    sizes = dequantized(words, abs(wide(scales)), abs(wide(biases)), group_size, bits)
    if transpose:
        exact, sizes = exact.mT, sizes.mT
    error = dot_error(x, sizes, np.float64 if np.float64 in (x.dtype, scales.dtype) else np.float32)
    if rounds_to_half:
        info = finfo(x.dtype)
        spacing = np.maximum(abs(exact) * float(info.eps), float(info.smallest_subnormal))
        error += abs(wide(x)) @ spacing / 2
    return wide(x) @ exact, error


def rounds_weights(backend, x, weights):
    """A GPU does, so that its tensor cores can multiply halves."""
    return backend.uses_triton and x.dtype in HALVES and weights[1].dtype == x.dtype


def check_product(backend, x, weights, **options):
    got = backend.run(sk.quantized_matmul, x, *weights, **options)
    want, error = product(x, weights, rounds_to_half=rounds_weights(backend, x, weights), **options)
    dtype = backend.promote(backend.promote(x.dtype, weights[1].dtype), weights[2].dtype)
    assert_close(got, want, error, dtype)
