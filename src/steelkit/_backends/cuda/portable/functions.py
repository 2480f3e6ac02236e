"""Primitives for which libdevice's own function will not do."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def hypot(x, y):
    """libdevice's may round the largest float up to infinity, even if the other side is tiny."""
    longer = tl.maximum(tl.abs(x), tl.abs(y), tl.PropagateNan.ALL)
    ratio = tl.minimum(tl.abs(x), tl.abs(y)) / longer
    return tl.where(1 + ratio * ratio == 1, longer, libdevice.hypot(x, y))


@triton.jit
def narrow_quotient(x, y):
    """x // y for int64s, where x fits int32. A 64-bit division is a call, which spills a tile."""
    fits = y.to(tl.int32) == y
    quotient = x.to(tl.int32) // tl.where(fits, y, 1).to(tl.int32)
    return tl.where(fits, quotient.to(tl.int64), -(x == -y).to(tl.int64))


@triton.jit
def fused_multiply_add(x, y, z):
    """Of any shapes that broadcast: see "Broadcasts" in versions.py."""
    x, y = tl.broadcast(x, y)
    x, z = tl.broadcast(x, z)
    return tl.fma(x, tl.broadcast(y, z)[0], z)


@triton.jit
def rounded_to_bfloat16(x):
    """From and to float32. Converting one value is four times as slow as converting a pair."""
    CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return tl.inline_asm_elementwise(CODE, "=r,f", [x], tl.float32, True, 1)


@triton.jit
def together(x, y):
    """Two blocks of halves, of which the compiler can use neither before it has both."""
    CODE: tl.constexpr = "mov.b32 $0, $2; mov.b32 $1, $3;"
    return tl.inline_asm_elementwise(CODE, "=r,=r,r,r", (x, y), (x.dtype, y.dtype), False, 2)


@triton.jit
def fast_exp2(x):
    """In float32 this is one instruction, because it flushes subnormal results."""
    if x.dtype == tl.float32:
        CODE: tl.constexpr = "ex2.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(CODE, "=f,f", [x], x.dtype, True, 1)
    else:
        return tl.exp2(x)


@triton.jit
def fast_log2(x):
    """Of a float32. Near 1 it is within 2^-22, and a subnormal counts as 0."""
    return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)


@triton.jit
def fast_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)


@triton.jit
def fast_divide(x, y):
    """In float32, for y >= 1. The factors of 0.25 keep the reciprocal from being flushed."""
    RECIPROCAL: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    return x * 0.25 * tl.inline_asm_elementwise(RECIPROCAL, "=f,f", [y * 0.25], y.dtype, True, 1)
