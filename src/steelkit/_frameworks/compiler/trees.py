"""Arguments and results, which may be nested in tuples, lists and dicts."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from steelkit._frameworks.arguments import as_array, library_name
from steelkit._frameworks.numpy import NUMPY
from steelkit._ir.library import CPU

_SIMPLE = frozenset([type(None), bool, int, str, bytes, type])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        found = {} if type(tree) is dict else copy.copy(tree)
        for name, item in tree.items():
            found[name] = map_leaves(function, item)
        return found
    if not isinstance(tree, (tuple, list)):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    if isinstance(tree, list):
        return items
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def are_same(first: Any, second: Any) -> bool:
    """Whether two trees have the very same leaves in the same places."""
    if isinstance(first, dict) and isinstance(second, dict):
        return [*first] == [*second] and are_same([*first.values()], [*second.values()])
    if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(are_same(x, y) for x, y in pairs)
    return first is second


def is_array(leaf: Any) -> bool:
    """Of any library, or a stand-in."""
    return _is_array_type(type(leaf))


def _as_numpy(array: Any) -> Any:
    """For a library with no adapter. It does not say whether its arrays may be written."""
    readable = as_array(array, NUMPY, CPU).view()
    readable.flags.writeable = False
    return readable


def flatten(items: Iterable[Any], arrays: list[Any], outline: list[Any]) -> None:
    """Append the arrays, in the order of `leaves_of`, and words that stand for all the rest."""
    for item in items:
        kind = type(item)
        if library_name(kind):
            arrays.append(item)
            outline.append(0)
        elif kind in _SIMPLE:
            outline += kind, item
        elif isinstance(item, tuple | list):
            outline += kind, len(item)
            flatten(item, arrays, outline)
        elif isinstance(item, dict):
            outline += kind, len(item)
            flatten(item, arrays, outline)
            flatten(item.values(), arrays, outline)
        elif _is_array_type(kind):
            arrays.append(_as_numpy(item))
            outline.append(0)
        else:
            outline += kind, _value_of(item)


def _is_array_type(kind: type) -> bool:
    is_readable = hasattr(kind, "__dlpack__") or hasattr(kind, "__array__")
    return is_readable and not issubclass(kind, np.generic)


def _value_of(item: Any) -> Hashable:
    if isinstance(item, np.generic):
        return item.tobytes()
    if isinstance(item, float | complex):
        return repr(item)  # which tells -0.0 from 0.0, and equates NaNs
    kind: Any = type(item)
    if kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
        return weakref.ref(item)  # so that a method's programs do not keep its object alive
    try:
        hash(item)
    except TypeError:
        raise TypeError(
            f"compile: an argument is a {type(item).__name__}, which cannot be hashed; pass "
            "arrays in tuples, lists and dicts, and anything else as a value that cannot change"
        ) from None
    # Fields of 1 and of 1.0 are equal, but give different dtypes.
    return (item, repr(item)) if dataclasses.is_dataclass(kind) else item
