"""A call's indices and segments, which are read and checked in NumPy before a kernel trusts them.

They are few beside the products that they steer, so time goes to NumPy's calls, not its loops.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from steelkit._ir.library import Library
from steelkit._ir.problems import GroupProblem
from steelkit._ir.view import View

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
    """A bad index raises, so the groups' faults are never read, or written."""
    what, groups = problem.what, problem.groups
    views = problem.indices, groups.keys, groups.bounds
    find_indices, find_keys, find_bounds = (finder(view, library) for view in views)
    find_order, find_places = (
        None if view is None else finder(view, library) for view in (problem.order, problem.places)
    )
    key_dtype = np.uint16 if groups.count <= _MAX_RADIX_SORTED else np.int64
    write_bounds = _write_sparse_bounds if groups.is_sparse else _write_dense_bounds

    def group(slots: list[Any]) -> None:
        keys = checked_indices(what, find_indices(slots), groups.count)
        if find_order is None:
            _check_sorted(what, keys)
        else:
            find_order(slots)[:] = order = keys.astype(key_dtype).argsort(kind="stable")
            find_keys(slots)[:] = keys = keys[order]
            if find_places is not None:
                find_places(slots)[order] = np.arange(len(order))
        write_bounds(find_bounds(slots), keys)

    return group


def _write_dense_bounds(bounds: np.ndarray, keys: np.ndarray) -> None:
    edges = keys.searchsorted(np.arange(len(bounds) + 1))
    bounds[:, 0], bounds[:, 1] = edges[:-1], edges[1:]


def _write_sparse_bounds(bounds: np.ndarray, keys: np.ndarray) -> None:
    """The first position of each index gets its range, and the others an empty one."""
    bounds[:, 0] = starts = np.arange(len(keys))
    bounds[:, 1] = np.where(
        keys.searchsorted(keys) == starts, keys.searchsorted(keys, "right"), starts
    )


def _check_sorted(what: str, indices: np.ndarray) -> None:
    [falls] = (indices[1:] < indices[:-1]).nonzero()
    if len(falls):
        at = falls[0] + 1
        raise ValueError(
            f"{what} has {indices[at]} after {indices[at - 1]} at position {at}, so it is not "
            "sorted; sort it, or leave out sorted_indices=True"
        )
