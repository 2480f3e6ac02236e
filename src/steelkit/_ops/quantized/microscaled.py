"""The arithmetic of MLX's mxfp4, mxfp8 and nvfp4, bit for bit: codes that are small floats.

A group that is not finite gets a scale of NaN. A global scale is the tensor's greatest magnitude,
which it maps to the greatest product of a code and a scale.
"""

import functools
import math

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import Expression, apply, constant, parameters, to_graph, where
from steelkit._ir.formats import E2M1, Encoding
from steelkit._ir.problems import Fold

_E4M3 = DType.float8_e4m3fn
_LARGEST = {"e2m1": E2M1[-1], "e4m3": 448.0}
GLOBAL_RANGE = _LARGEST["e2m1"] * _LARGEST["e4m3"]


def gain(global_scale: Expression | None, dtype: DType) -> Expression:
    """What weights are multiplied by before they are rounded. A tensor of zeros stays zeros."""
    if global_scale is None:
        return constant(1, dtype)
    return where(global_scale.equals(0), 1, GLOBAL_RANGE / global_scale.to(dtype))


def greatest_size(dtype: DType) -> Fold:
    [value], (x, y) = parameters([dtype]), parameters([dtype.widened] * 2)
    return Fold(
        prologue=to_graph([abs(value.widened())]),
        combine=to_graph([apply("maximum", x, y)]),
        identity=to_graph([constant(0, dtype.widened)]),
        epilogue=to_graph([x]),
    )


def nearest_scale(
    size: Expression, dtype: DType, encoding: Encoding, gain: Expression
) -> Expression:
    """The byte for a group of weights of this dtype. An MX scale is rounded up."""
    exact = size / _LARGEST[encoding.codes]
    # MLX rounds to the weights' dtype. Among float16's subnormals, that must not lose much.
    scale = apply("maximum", _rounded(exact, dtype), exact * (31 / 32)) * gain
    if encoding.scales == "e4m3":
        byte = scale.to(_E4M3).bits_as(DType.uint8)
        return where(scale < math.inf, byte, 0x7F)
    narrow = scale.to(DType.float32)
    exponent = apply("shift_right", narrow.bits_as(DType.int32) + 0x7FFFFF, 23)
    exponent = where(narrow <= 2.0**-127, 0, where(narrow <= 2.0**127, exponent, 0xFF))
    return exponent.to(DType.uint8)


def nearest_code(
    weight: Expression, scale: Expression, encoding: Encoding, gain: Expression
) -> Expression:
    scale = scale_value(scale, encoding).to(weight.dtype.widened)
    ratio = _rounded(weight.widened() / scale, weight.dtype.as_result) * gain
    ratio = where(scale > 0, ratio, 0)
    if encoding.codes == "e4m3":
        return ratio.to(_E4M3).bits_as(DType.uint8)
    # The codes lie on three lines, each with half the slope of the one before.
    lines = (
        apply("rint", abs(ratio) * slope) + start for slope, start in [(2, 0), (1, 2), (0.5, 4)]
    )
    code = functools.reduce(functools.partial(apply, "minimum"), lines, constant(7, ratio.dtype))
    return where(ratio < 0, code + 8, code).to(DType.uint8)


def scale_value(byte: Expression, encoding: Encoding) -> Expression:
    if encoding.scales == "e4m3":
        return byte.bits_as(_E4M3).widened()
    # The mantissa's top bit makes 2^-127 of the lowest exponent, and NaN of the highest.
    bits = apply("shift_left", byte.to(DType.int32), 23)
    return where(byte.equals(0) | byte.equals(0xFF), bits | 1 << 22, bits).bits_as(DType.float32)


def code_value(code: Expression, encoding: Encoding) -> Expression:
    if encoding.codes == "e4m3":
        return code.bits_as(_E4M3).widened()
    low = (code & 7).to(DType.float32)
    size = apply("maximum", low * 0.5, apply("maximum", low - 2, low * 2 - 8))
    return where(code > 7, -size, size)


def _rounded(value: Expression, dtype: DType) -> Expression:
    """Past float16's range it stays as it is."""
    rounded = value.to(dtype).to(value.dtype)
    return where(abs(rounded) < math.inf, rounded, value) if dtype.is_half else value
