"""Rounding of sizes. `ceil_div` and `round_up` also work on a kernel's run-time integers."""

from typing import Any, TypeVar

from steelkit._sizes import at_least, at_most

Integer = TypeVar("Integer", bound=Any)


def ceil_div(size: Integer, step: Any) -> Integer:
    return (size + (step - 1)) // step  # type: ignore[no-any-return]


def round_up(size: Integer, step: Any) -> Integer:
    return ceil_div(size, step) * step  # type: ignore[no-any-return]


def power_of_two_above(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def power_of_two_below(size: int) -> int:
    """The greatest that is at most `size`, or 1."""
    return 1 << max(size.bit_length() - 1, 0)


def clamp(value: int, least: int, greatest: int) -> int:
    """`least` wins if the two cross."""
    return at_least(least, at_most(value, greatest))


def tile_side(size: int, least: int, greatest: int) -> int:
    """A power of two that covers `size`, clamped. All sizes beyond a limit are in one class."""
    return int(clamp(power_of_two_above(clamp(size, least, greatest)), least, greatest))


def shared_factor(size: int, power_of_two: int) -> int:
    """Their greatest common divisor. Unlike `math.gcd`, it does not pin a Size."""
    while size % power_of_two:
        power_of_two //= 2
    return power_of_two


def bucket(size: int) -> int:
    """Rounded up to 4 significant bits, so that a search is run only for a few sizes."""
    dropped = size.bit_length() - 4
    return size if dropped <= 0 else -(-size >> dropped) << dropped
