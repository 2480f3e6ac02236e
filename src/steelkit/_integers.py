"""Rounding of sizes. These also work on a kernel's run-time integers."""

from typing import Any, TypeVar

Size = TypeVar("Size", bound=Any)


def ceil_div(size: Size, step: Any) -> Size:
    return (size + (step - 1)) // step  # type: ignore[no-any-return]


def round_up(size: Size, step: Any) -> Size:
    return ceil_div(size, step) * step  # type: ignore[no-any-return]
