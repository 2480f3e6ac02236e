"""From pairs of codes to pairs of weights, in halves. Each half of a word has a code, amid junk.

A step's *factors* are 16 bits each: an affine scale and bias, or else two bytes that are scales.
Small floats are decoded only to bfloat16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_BOTH = gl.constexpr(0x10001)  # times a half's bits

# An e2m1 code's bits, put in a bfloat16, are its value times 2^-126. An e4m3 scale has room for all
# of that factor but 2^7, which is left for the sums.
_E2M1_EXPONENT, _LEFT_EXPONENT = gl.constexpr(126), gl.constexpr(7)


@gluon.jit
def factors_of(loader, factors, CODE: gl.constexpr):
    """Those of a thread's CODE-th code, each in both halves of a word."""
    if loader.scales == "float":
        return [_twice(factor) for factor in factors]
    else:
        BYTE: gl.constexpr = CODE // loader.group_size
        both = factors[BYTE // 2]
        if loader.scales == "e4m3":
            scale = _from_e4m3(both, BYTE % 2) * 2.0 ** (_E2M1_EXPONENT - _LEFT_EXPONENT)
            return (_upper_halves(scale, scale),)
        else:  # the mantissa's top bit makes 2^-127 of the lowest exponent, and NaN of the highest
            byte = both.to(gl.uint32) >> 8 * (BYTE % 2) & 0xFF
            return (gl.where(byte + 1 & 0xFE == 0, byte << 7 | 0x40, byte << 7) * _BOTH,)


@gluon.jit
def weights_of(loader, codes, SHIFT: gl.constexpr, factors, HALF: gl.constexpr):
    """The codes start at bit SHIFT of their halves. The sums must go through `rescaled`."""
    if loader.codes == "unsigned":
        CODE: gl.constexpr = _affine_assembly(loader.bits, HALF.is_bf16())
        arguments = [codes >> SHIFT, factors[0], factors[1]]
        return gl.inline_asm_elementwise(CODE, "=r,r,r,r", arguments, gl.uint32, False, 1)
    elif loader.codes == "e2m1":  # one product moves the sign to bit 15, and the rest to bit 6
        nibbles = codes >> SHIFT // 8 * 8 & (0xF << SHIFT % 8) * _BOTH
        tiny = nibbles * (0x1040 >> SHIFT % 8) & 0x81C0 * _BOTH
        if loader.scales == "e4m3":
            return _times(tiny, factors[0])
        else:
            return _times(_times(tiny, (127 + _E2M1_EXPONENT << 7) * _BOTH), factors[0])
    else:
        low = _from_e4m3(codes.to(gl.int16), SHIFT // 8)
        high = _from_e4m3((codes >> 16).to(gl.int16), SHIFT // 8)
        return _times(_upper_halves(low, high), factors[0])


@gluon.jit
def rescaled(loader, sums):
    return sums * 2.0**_LEFT_EXPONENT if loader.scales == "e4m3" else sums


@gluon.jit
def halves_of(pairs, HALF: gl.constexpr):
    """Along a new axis."""
    SPLIT: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = gl.inline_asm_elementwise(SPLIT, "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)
    return gl.join(low, high).to(HALF, bitcast=True)


@gluon.jit
def byte_of_each(low, high, number):
    """The same byte of two words, at the low end of each half."""
    return _permute(low, high, number * 0x101 + 0x400)


@gluon.jit
def _upper_halves(low, high):
    """Of two float32s that bfloat16 holds exactly."""
    return _permute(low.to(gl.uint32, bitcast=True), high.to(gl.uint32, bitcast=True), 0x7632)


@gluon.jit
def _permute(low, high, selector):
    arguments = [low, high, gl.cast(selector, gl.uint32)]
    CODE: gl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r,r", arguments, gl.uint32, True, 1)


@gluon.jit
def _from_e4m3(both, NUMBER: gl.constexpr):
    """One of two bytes, as a float32."""
    CODE: gl.constexpr = "{ .reg .b32 pair; cvt.rn.f16x2.e4m3x2 pair, $2; mov.b32 {$0, $1}, pair; }"
    halves = gl.inline_asm_elementwise(CODE, "=h,=h,h", [both], (gl.float16, gl.float16), True, 1)
    return halves[NUMBER].to(gl.float32)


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
