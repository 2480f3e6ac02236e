"""Conversions from and to float8, which kernels carry as bytes.

Triton's own types need sm_89.
"""

import triton
import triton.language as tl

from steelkit._backends.cuda import hardware
from steelkit._backends.cuda.portable import architecture

_HAS_FLOAT8 = tl.constexpr(hardware.FLOAT8_CAPABILITY)


@triton.jit
def from_float8(bits, DTYPE: tl.constexpr):
    """To float16, which holds them all."""
    if DTYPE.is_fp8e5():
        return (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif architecture.has_capability(_HAS_FLOAT8):
        return bits.to(DTYPE, bitcast=True).to(tl.float16)
    else:
        half = (bits.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        half |= (half + 0x80) & 0x4000  # only a NaN carries into the exponent's top bit
        return half.to(tl.float16, bitcast=True) * 256


@triton.jit
def as_numbers(loaded, FLOAT8: tl.constexpr):
    """FLOAT8 is None for what was not loaded as bytes."""
    return loaded if FLOAT8 is None else from_float8(loaded, FLOAT8)


@triton.jit
def to_float8(x, DTYPE: tl.constexpr):
    """Without the instruction: see "Merged bytes" in versions.py."""
    KEPT: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS: tl.constexpr = DTYPE.exponent_bias
    if x.dtype == tl.float64:
        x = _round_to_odd(x)
    size = tl.minimum(tl.abs(x), 57344.0 if DTYPE.is_fp8e5() else 448.0)
    wide = size.to(tl.int32, bitcast=True) - (127 - BIAS << 23)
    normal = wide + (1 << 22 - KEPT) - 1 + (wide >> 23 - KEPT & 1) >> 23 - KEPT
    # The last bit of this sum is worth as much as that of a subnormal.
    subnormal = (size + 2.0 ** (24 - BIAS - KEPT)).to(tl.int32, bitcast=True) & 0x7F
    bits = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    bits += (tl.abs(x) == float("inf")).to(tl.int32)  # e5m2's infinity, or e4m3's NaN
    return tl.where(x != x, 0x7F, bits | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def _round_to_odd(x):
    """To float32, with a sticky last bit, so that rounding again is correct."""
    nearest = x.to(tl.float32)
    back = nearest.to(tl.float64)
    truncated = nearest.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
    return (truncated | (back != x).to(tl.int32)).to(tl.float32, bitcast=True)
