"""Conversions between dtypes, with the meaning given in `_ir.expr.primitives`."""

import math

from steelkit._backends.simd.function import current
from steelkit._backends.simd.values import Number, Value, call, llvm_type, smaller, where
from steelkit._ir.dtypes import DType

_FLOAT16_BIAS_GAP = 127 - 15


def cast(value: Value, dtype: DType) -> Value:
    source = value.dtype
    if source is dtype:
        return value
    if source.is_float8:
        return cast(_from_float8(value), dtype)
    if source.is_half:
        widen = _from_bfloat16 if source is DType.bfloat16 else _from_float16
        return cast(widen(value), dtype)
    if dtype.is_storage_only:
        value = _round_to_odd(value) if source is DType.float64 else cast(value, DType.float32)
        if dtype.is_float8:
            return _to_float8(value, dtype)
        return _to_bfloat16(value) if dtype is DType.bfloat16 else _to_float16(value)
    if dtype is DType.bool:
        return value != 0
    if source.is_float and dtype.is_float:
        return value.convert("fpext" if dtype.bits > source.bits else "fptrunc", dtype)
    if source.is_float:
        result = Value(dtype, value.width, "")
        opcode = "fptosi" if dtype.is_signed else "fptoui"
        result.name = call(f"llvm.{opcode}.sat.{result.suffix}.{value.suffix}", result.type, value)
        return result
    if dtype.is_float:
        return value.convert("sitofp" if source.is_signed else "uitofp", dtype)
    if source is DType.bool or dtype.bits > source.bits:
        return value.convert("sext" if source.is_signed else "zext", dtype)
    return value.convert("trunc", dtype) if dtype.bits < source.bits else value.bits_as(dtype)


def _round_to_odd(value: Value) -> Value:
    """To float32, with a sticky last bit, so that rounding again is correct."""
    nearest = cast(value, DType.float32)
    back = cast(nearest, value.dtype)
    truncated = nearest.bits_as(DType.uint32) - cast(abs(back) > abs(value), DType.uint32)
    return (truncated | cast(back != value, DType.uint32)).bits_as(DType.float32)


def _from_bfloat16(value: Value) -> Value:
    return (value.convert("zext", DType.uint32) << 16).bits_as(DType.float32)


def _round_off(bits: Value, dropped: int) -> Value:
    """`bits >> dropped`, rounded to nearest even."""
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _to_bfloat16(value: Value) -> Value:
    rounded = _round_off(value.bits_as(DType.uint32), 16)
    return where(value != value, 0x7FC0, rounded).convert("trunc", DType.bfloat16)


def _half_type(value: Value) -> str:
    return value.type.replace(llvm_type(value.dtype), "half")


# Without conversion instructions LLVM would call its runtime library, which is not loaded.


def _from_float16(value: Value) -> Value:
    if current().target.converts_float16:
        half = current().instruction(f"bitcast {value} to {_half_type(value)}")
        wide_type = llvm_type(DType.float32, value.width)
        instruction = f"fpext {_half_type(value)} {half} to {wide_type}"
        return Value.emit(DType.float32, value.width, instruction)
    bits = value.convert("zext", DType.uint32)
    magnitude = bits & 0x7FFF
    finite = (magnitude << 13).bits_as(DType.float32) * 2.0**_FLOAT16_BIAS_GAP
    result = where(
        magnitude >= 0x7C00, (magnitude << 13) | 0x7F800000, finite.bits_as(DType.uint32)
    )
    return (result | ((bits & 0x8000) << 16)).bits_as(DType.float32)


def _to_float16(value: Value) -> Value:
    if current().target.converts_float16:
        half = current().instruction(f"fptrunc {value} to {_half_type(value)}")
        bits_type = llvm_type(DType.float16, value.width)
        instruction = f"bitcast {_half_type(value)} {half} to {bits_type}"
        return Value.emit(DType.float16, value.width, instruction)
    return _narrowed(value, DType.float16, 0x7C00)


def _from_float8(value: Value) -> Value:
    if value.dtype is DType.float8_e5m2:
        return _from_float16((value.convert("zext", DType.uint16) << 8).bits_as(DType.float16))
    half = (value.convert("sext", DType.uint16) << 7) & 0xBFFF
    half |= (half + 0x80) & 0x4000  # only a NaN carries into the exponent's top bit
    return _from_float16(half.bits_as(DType.float16)) * 256


def _to_float8(value: Value, dtype: DType) -> Value:
    """After the largest float comes e5m2's infinity, or e4m3's NaN."""
    largest = int(dtype.finfo.max.view("u1"))
    return _narrowed(value, dtype, largest + cast(abs(value) == math.inf, DType.uint32))


def _narrowed(value: Value, dtype: DType, most: Number) -> Value:
    """From float32, with at most these bits for the magnitude."""
    size, info, sign_bit = abs(value), dtype.finfo, 1 << dtype.bits - 1
    normal = _round_off(size.bits_as(DType.uint32) - (126 + info.minexp << 23), 23 - info.nmant)
    # The last bit of this sum is worth as much as that of a subnormal.
    subnormal = (size + 2.0 ** (23 + info.minexp - info.nmant)).bits_as(DType.uint32) & 0x7FF
    result = where(size < 2.0**info.minexp, subnormal, smaller(normal, most))
    sign = (value.bits_as(DType.uint32) >> 32 - dtype.bits) & sign_bit
    return where(value != value, sign_bit - 1, result | sign).convert("trunc", dtype)
