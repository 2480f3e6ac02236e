"""From pairs of codes to pairs of weights, in halves. A code is at the low end of each, below junk.

A step's *factors* are 16 bits each: an affine scale and bias, or else two bytes that are scales.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_BOTH = gl.constexpr(0x10001)  # times a half's bits


@gluon.jit
def factors_of_slice(loader, factors, FIRST: gl.constexpr):
    """Those of a thread's codes from FIRST on, each in both halves of a word."""
    if loader.scales == "float":
        return [_twice(factor) for factor in factors]
    else:
        BYTE: gl.constexpr = FIRST // loader.group_size
        byte = factors[BYTE // 2].to(gl.uint32) >> 8 * (BYTE % 2) & 0xFF
        if loader.scales == "e4m3":
            return (_times(_from_e4m3(byte * _BOTH), _power(120)),)
        else:  # the mantissa's top bit makes 2^-127 of the lowest exponent, and NaN of the highest
            return (gl.where(byte + 1 & 0xFE == 0, byte << 7 | 0x40, byte << 7) * _BOTH,)


@gluon.jit
def weights_of(loader, codes, factors, HALF: gl.constexpr):
    """Each pair's two halves. Small floats are decoded only to bfloat16."""
    if loader.codes == "unsigned":
        CODE: gl.constexpr = _affine_assembly(loader.bits, HALF.is_bf16())
        pairs = gl.inline_asm_elementwise(
            CODE, "=r,r,r,r", [codes, factors[0], factors[1]], gl.uint32, False, 1
        )
    elif loader.codes == "e2m1":  # one product shifts the sign by 12, and the rest by 6
        pairs = _times(
            _times((codes & 0xF * _BOTH) * 0x1040 & 0x81C0 * _BOTH, _power(126)), factors[0]
        )
    else:
        pairs = _times(_times(_from_e4m3(codes), _power(120)), factors[0])
    SPLIT: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    return gl.inline_asm_elementwise(SPLIT, "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)


@gluon.jit
def _from_e4m3(codes):
    """Times 2^-120. Only a NaN carries into the next bit, which then fills the exponent."""
    sizes = codes << 4 & 0x07F0 * _BOTH
    return (sizes + 0x10 * _BOTH & 0x0800 * _BOTH) * 15 + sizes | codes << 8 & 0x8000 * _BOTH


@gluon.jit
def _times(x, y):
    y = gl.cast(y, gl.uint32)
    return gl.inline_asm_elementwise(
        "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [x, y], x.dtype, False, 1
    )


@gluon.jit
def _twice(half):
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [half], gl.int32, True, 1)


@gluon.constexpr_function
def _power(exponent):
    return (127 + exponent << 7) * _BOTH.value


@gluon.constexpr_function
def _affine_assembly(bits, is_bfloat16):
    """A code is put in the mantissa of a power of two whose last bit is worth 1: 128 or 1024."""
    pair, power = ("bf16x2", 0x43004300) if is_bfloat16 else ("f16x2", 0x64006400)
    and_or = 0xEA
    if is_bfloat16 and bits == 8:  # the top bit does not fit, so it turns a second 128 into 256
        exact = f"""
            lop3.b32 top, $1, 0x00800080, power, {and_or};
            lop3.b32 codes, $1, 0x007F007F, power, {and_or};
            mov.b32 power, 0x43804380;
            sub.{pair} codes, codes, power;
            add.{pair} codes, codes, top;"""
    else:
        exact = f"""
            lop3.b32 codes, $1, {((1 << bits) - 1) * 0x10001}, power, {and_or};
            sub.{pair} codes, codes, power;"""
    return f"""{{
        .reg .b32 codes, top, power;
        mov.b32 power, {power};{exact}
        fma.rn.{pair} $0, codes, $2, $3;
    }}"""
