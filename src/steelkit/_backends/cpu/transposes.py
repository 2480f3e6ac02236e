"""Transposing a square of vectors in registers, in rounds that exchange ever larger groups."""

from collections.abc import Sequence

from steelkit._backends.simd.values import Value, intrinsic, powers_of_two_below
from steelkit._ir.dtypes import DType


def _exchange(x: Value, y: Value, size: int) -> tuple[Value, Value]:
    """Swap the odd groups of `size` lanes in x with the even groups in y."""
    width = x.width
    evens = [width + lane - size if lane & size else lane for lane in range(width)]
    return _fenced(x.shuffle(evens, y)), _fenced(x.shuffle([pick + size for pick in evens], y))


def _fenced(vector: Value) -> Value:
    """Hides a shuffle from LLVM, which would spend long on trying to merge it with the next."""
    can_fence = vector.dtype in (DType.float32, DType.float64)
    return intrinsic("arithmetic.fence", vector) if can_fence else vector


def transposed(square: Sequence[Value]) -> list[Value]:
    rows = list(square)
    for size in powers_of_two_below(len(rows)):
        for upper in (row for row in range(len(rows)) if not row & size):
            rows[upper], rows[upper + size] = _exchange(rows[upper], rows[upper + size], size)
    return rows


def sum_each(square: Sequence[Value]) -> Value:
    """The vector whose lane i is the sum of the lanes of square[i]: half a transpose's work."""
    rows = list(square)
    for size in powers_of_two_below(len(rows)):
        pairs = (_exchange(x, y, size) for x, y in zip(rows[::2], rows[1::2], strict=True))
        rows = [evens + odds for evens, odds in pairs]
    return rows[0]
