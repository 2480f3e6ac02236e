"""Rounding of sizes. `ceil_div` and `round_up` also work on a kernel's run-time integers."""

from typing import Any, TypeVar

Size = TypeVar("Size", bound=Any)


def ceil_div(size: Size, step: Any) -> Size:
    return (size + (step - 1)) // step  # type: ignore[no-any-return]


def round_up(size: Size, step: Any) -> Size:
    return ceil_div(size, step) * step  # type: ignore[no-any-return]


def power_of_two_above(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def power_of_two_below(size: int) -> int:
    """The greatest that is at most `size`, or 1."""
    return 1 << max(size.bit_length() - 1, 0)


def clamp(value: int, least: int, greatest: int) -> int:
    """`least` wins if the two cross."""
    return max(least, min(value, greatest))
