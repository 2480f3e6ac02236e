"""A call's indices and segments, which are read and checked in NumPy before a kernel trusts them.

They are few beside the products that they steer, so time goes to NumPy's calls, not its loops.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from steelkit._arrays.library import Library
from steelkit._arrays.view import View
from steelkit._problems import GroupProblem

Step: TypeAlias = Callable[[list[Any]], None]

_MAX_RADIX_SORTED = 1 << 16  # NumPy sorts 16-bit keys in linear time


def finder(view: View, library: Library) -> Callable[[list[Any]], np.ndarray]:
    """What finds a View's memory among a call's slots, as a NumPy array."""
    span, dtype = view.span, view.dtype.numpy
    memory_at, skipped = (ctypes.c_char * len(span)).from_address, view.offset_bytes + span.start
    strides = [stride * dtype.itemsize for stride in view.strides]

    def find(slots: list[Any]) -> np.ndarray:
        memory: Any = memory_at(library.address(slots[view.slot]) + skipped)
        return np.ndarray(view.shape, dtype, memory, -span.start, strides)

    return find


def checked_indices(what: str, indices: np.ndarray, count: int) -> np.ndarray:
    """As int64, if all lie in `range(count)`."""
    wide = indices.astype(np.int64)
    unsigned = wide.view(np.uint64)  # a negative index is then too large
    if unsigned[unsigned.argmax()] >= count:
        at = int((unsigned >= count).argmax())
        raise ValueError(
            f"{what} has {indices[at]} at position {at}, "
            f"but with {count} matrices an index must be from 0 to {count - 1}"
        )
    return wide


def prepare_grouping(problem: GroupProblem, library: Library) -> Step:
    what, groups = problem.what, problem.bounds.shape[0]
    views = problem.indices, problem.bounds, problem.fault
    find_indices, find_bounds, find_fault = (finder(view, library) for view in views)
    find_order, find_places = (
        None if view is None else finder(view, library) for view in (problem.order, problem.places)
    )
    key_dtype = np.uint16 if groups <= _MAX_RADIX_SORTED else np.int64

    def group(slots: list[Any]) -> None:
        indices = checked_indices(what, find_indices(slots), groups)
        if find_order is None:
            _check_sorted(what, indices)
        else:
            find_order(slots)[:] = order = indices.astype(key_dtype).argsort(kind="stable")
            if find_places is not None:
                find_places(slots)[order] = np.arange(len(order))
        counts, bounds = np.bincount(indices, minlength=groups), find_bounds(slots)
        bounds[:, 1] = stops = counts.cumsum()
        bounds[:, 0] = stops - counts
        find_fault(slots)[0] = False

    return group


def _check_sorted(what: str, indices: np.ndarray) -> None:
    [falls] = (indices[1:] < indices[:-1]).nonzero()
    if len(falls):
        at = falls[0] + 1
        raise ValueError(
            f"{what} has {indices[at]} after {indices[at - 1]} at position {at}, so it is not "
            "sorted; sort it, or leave out sorted_indices=True"
        )
