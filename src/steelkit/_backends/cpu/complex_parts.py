"""Moving the two parts of a complex number together.

A Problem has them as two real Views of stride 2, which would be read one lane at a time. A kernel
is given one complex View in their place, and separates the parts in registers.
"""

from collections.abc import Sequence
from dataclasses import replace

from steelkit._backends.simd.values import Value, from_lanes
from steelkit._ir.dtypes import DType
from steelkit._ir.view import AnyOperand, Operand, View

_COMPLEX = {dtype.parts: dtype for dtype in DType if dtype.is_complex}


def as_complex(operands: Sequence[AnyOperand]) -> tuple[AnyOperand, ...]:
    """The operands, with each adjacent real and imaginary part joined into a complex View."""
    found: list[AnyOperand] = []
    for operand in operands:
        if found and (whole := _whole(found[-1], operand)):
            found[-1] = whole  # type: ignore[assignment]
        else:
            found.append(operand)
    return tuple(found)


def _whole(real: Operand, imag: Operand) -> View | None:
    dtype = _COMPLEX.get((real.dtype, imag.dtype))
    if dtype is None or not isinstance(real, View) or real.slot != imag.slot:
        return None
    strides = tuple(stride // 2 for stride in real.strides)
    whole = replace(real, dtype=dtype, strides=strides, offset=real.offset // 2)
    return whole if whole.parts == (real, imag) else None


def split(value: Value) -> list[Value]:
    """The parts of a complex value, or a real one alone."""
    if not value.dtype.is_complex:
        return [value]
    floats = value.bits_as(value.dtype.parts[0])
    if value.width == 1:
        return [floats.lane(0), floats.lane(1)]
    return [floats.shuffle(range(first, floats.width, 2)) for first in range(2)]


def join(parts: Sequence[Value]) -> Value:
    """The inverse of `split`."""
    if len(parts) == 1:
        return parts[0]
    width = max(part.width for part in parts)
    real, imag = (part.spread(width) for part in parts)
    if width == 1:
        floats = from_lanes([real, imag], 2)
    else:
        floats = real.shuffle([lane // 2 + lane % 2 * width for lane in range(2 * width)], imag)
    return floats.bits_as(_COMPLEX[real.dtype, imag.dtype])
