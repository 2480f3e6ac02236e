"""Which arrays can be `out`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from steelkit._arrays.arguments import library_of


def check_out(out: Any) -> None:
    library = library_of(type(out))
    if library is None:
        raise TypeError(f"out must be a NumPy, PyTorch or CuPy array, not {type(out).__name__}")
    if not library.is_mutable:
        raise ValueError(f"{library.name} arrays cannot be out; leave it out, and use the result")
    if _overlaps_itself(out.shape, library.byte_strides(out), out.itemsize):
        raise ValueError(
            f"out, of shape {tuple(out.shape)}, has elements that share memory, as a broadcast "
            "array has; pass an array in which each element has its own"
        )


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    if 0 in shape:
        return False
    axes = sorted((abs(step), size) for step, size in zip(strides, shape, strict=True) if size > 1)
    reaches = list(
        itertools.accumulate(((size - 1) * step for step, size in axes), initial=itemsize)
    )
    tangled = [axis for axis, (step, _) in enumerate(axes) if step < reaches[axis]]
    if not tangled:
        return False
    if axes[0][0] < itemsize:
        return True
    # Axes interleave, which only as_strided can arrange: list their offsets.
    grids = np.ix_(*(np.arange(size) * step for step, size in axes[: tangled[-1] + 1]))
    return bool((np.diff(np.sort(sum(grids), axis=None)) < itemsize).any())
