"""MLX's formats in plain NumPy, and the check of a product with such weights."""

import functools

import numpy as np
from ml_dtypes import finfo, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

import steelkit as sk
from support.numerics import HALVES, assert_close, dot_error, sample, wide, widened

BITS = [2, 3, 4, 5, 6, 8]
GROUP_SIZES = [32, 64, 128]
FLOAT_MODES = {  # the bits, the group size, and the dtypes of codes and of scales
    "mxfp4": (4, 32, float4_e2m1fn, float8_e8m0fnu),
    "mxfp8": (8, 32, float8_e4m3fn, float8_e8m0fnu),
    "nvfp4": (4, 16, float4_e2m1fn, float8_e4m3fn),
}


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


def sample_weights(rng, shape, dtype=np.float32, group_size=64, bits=4, mode="affine"):
    """Any finite words, scales and biases at all, and not only those that quantize gives."""
    *rows, length = shape
    if mode != "affine":
        bits, group_size, _, of_scales = FLOAT_MODES[mode]
        codes = rng.integers(1 << bits, size=shape)
        sizes = np.exp2(rng.uniform(-3, 1, (*rows, length // group_size)) - 6 * (bits == 8))
        words = words_of(np.where(codes & 0x7F == 0x7F, 0, codes), bits)
        return words, sizes.astype(of_scales).view(np.uint8)
    scales, biases = sample(rng, (2, *rows, length // group_size), np.float64)
    words = sample(rng, (*rows, length * bits // 32), np.uint32)
    return words, (scales / 2**bits).astype(dtype), biases.astype(dtype)


def exact_weights(weights, group_size=64, bits=4, mode="affine"):
    """In float64, and the sizes of their terms."""
    words, *factors = weights
    if mode == "affine":
        exact = dequantized(words, *map(wide, factors), group_size, bits)
        return exact, dequantized(words, *(abs(wide(x)) for x in factors), group_size, bits)
    bits, group_size, of_codes, of_scales = FLOAT_MODES[mode]
    scales = wide(factors[0].view(of_scales)).repeat(group_size, -1)
    exact = wide(codes_of(words, bits).view(of_codes)) * scales
    return exact, abs(exact)


def product(x, weights, transpose=True, group_size=64, bits=4, rounds_to_half=False, mode="affine"):
    """In float64, and a bound on a kernel's error.

    A kernel may add the terms `scale * code` and `bias` apart, so they do not cancel in the bound.
    With `rounds_to_half`, it may also round each weight once to the dtype of `x`.
    """
    scales, (exact, sizes) = weights[1], exact_weights(weights, group_size, bits, mode)
    if transpose:
        exact, sizes = exact.mT, sizes.mT
    error = dot_error(x, sizes, np.float64 if np.float64 in (x.dtype, scales.dtype) else np.float32)
    if rounds_to_half:
        info = finfo(x.dtype)
        spacing = np.maximum(abs(exact) * float(info.eps), float(info.smallest_subnormal))
        error += abs(wide(x)) @ spacing / 2
    return wide(x) @ exact, error


def rounding_error(x, weights, transpose=True, group_size=64, bits=4, mode="affine"):
    """What `precision="int8"` may add: half a step for each element, of 127 in its group."""
    size = group_size if mode == "affine" else FLOAT_MODES[mode][1]
    exact, _ = exact_weights(weights, group_size, bits, mode)
    if not transpose:  # no group lies along x, so it is not rounded
        return 0
    peaks = abs(wide(x)).reshape(*x.shape[:-1], -1, size).max(-1).repeat(size, -1)
    return peaks / 254 @ abs(exact).mT


def rounds_weights(backend, x, weights):
    """A GPU does, so that its tensor cores can multiply halves."""
    return backend.uses_triton and x.dtype in HALVES and weights[1].dtype == x.dtype


def check_product(backend, x, weights, precision="full", **options):
    got = backend.run(sk.quantized_matmul, x, *weights, precision=precision, **options)
    want, error = product(x, weights, rounds_to_half=rounds_weights(backend, x, weights), **options)
    if precision == "int8":
        error += rounding_error(x, weights, **options)
    floats = (each.dtype for each in weights[1:] if each.dtype != np.uint8)
    dtype = functools.reduce(backend.promote, floats, x.dtype)
    assert_close(got, want, error, dtype)
