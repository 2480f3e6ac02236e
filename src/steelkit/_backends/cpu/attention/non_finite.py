"""Keeps the NaNs and infinities of masked keys out of the results.

A masked key has the weight 0, but 0 times NaN is NaN. So a matrix that the weights multiply is
split in two. Its finite part goes through the usual product. Its non-finite part, which is nearly
always empty, is added only to the rows that see it.
"""

import math

from steelkit._backends.simd.values import Value, Variable, constant, where
from steelkit._ir.dtypes import DType


def finite_part(x: Value) -> Value:
    return where(abs(x) < math.inf, x, 0)


def non_finite_part(x: Value) -> Value:
    return where(abs(x) < math.inf, 0, x)


class Detector:
    """Tells whether any of the values that pass through it is a NaN or an infinity."""

    def __init__(self, dtype: DType, width: int) -> None:
        self._integer = DType.int64 if dtype is DType.float64 else DType.int32
        self._bits = Variable(constant(0, self._integer, width))

    def __call__(self, x: Value) -> Value:
        self._bits.value |= (x - x).bits_as(self._integer)  # +0 if x is finite, and NaN if not
        return x

    def found_any(self) -> Value:
        return (self._bits.value != 0).any()
