"""Which arrays can be `out`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from steelkit._frameworks.arguments import library_of
from steelkit._ir.view import View

_MAX_WORK = 10**5  # candidates, in a search that is exponential in the number of axes


def check_out(out: Any) -> None:
    library = library_of(type(out))
    if library is None:
        raise TypeError(f"out must be a NumPy, PyTorch or CuPy array, not {type(out).__name__}")
    if not library.is_mutable:
        raise ValueError(f"{library.name} arrays cannot be out; leave it out, and use the result")
    layout = tuple(out.shape), tuple(map(abs, library.byte_strides(out))), out.itemsize
    if axes_interleave(*layout):
        refuse_overlap(*layout)


def guard_out(out: View) -> None:
    """Only the first call of a class goes through `check_out`, so the others must pass it too."""
    layout = out.shape, tuple(map(abs, out.strides)), 1
    if axes_interleave(*layout):
        refuse_overlap([*map(int, layout[0])], [*map(int, layout[1])], 1)


def axes_interleave(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether a step along some axis is shorter than all that the finer axes span.

    Otherwise no elements share memory. torch.compile traces this, so it does not sort.
    """
    axes = [(size, step) for size, step in zip(shape, strides, strict=True) if size > 1]
    for size, step in axes:
        up_to_this = sum([(length - 1) * other for length, other in axes if other <= step])
        if step < up_to_this - (size - 1) * step + itemsize:
            return True
    return False


def refuse_overlap(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
    """NumPy solves for two indices with one address, and touches no memory."""
    unit = itemsize if not any(step % itemsize for step in strides) else 1
    element = np.empty((), f"V{itemsize // unit}")
    # Two elements differ first along some axis, and may be shifted until one is at its start.
    axes = sorted(zip((step // unit for step in strides), shape, strict=True), reverse=True)
    for first in reversed(range(len(axes) if 0 not in shape else 0)):  # the fewest axes first
        steps, sizes = zip(*axes[first:], strict=True)
        rest = as_strided(element, sizes, steps)
        try:
            overlaps = np.shares_memory(rest[:1], rest[1:], max_work=_MAX_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            raise ValueError(
                f"out, of shape {tuple(shape)}, has axes that interleave too intricately to rule "
                "out an overlap; pass a slice or transpose of a contiguous array"
            ) from None
        if overlaps:
            raise ValueError(
                f"out, of shape {tuple(shape)}, has elements that share memory, as a broadcast "
                "array has; pass an array in which each element has its own"
            )
