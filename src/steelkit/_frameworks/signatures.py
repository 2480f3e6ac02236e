"""A call's signature: all that its Program may assume, as one flat tuple.

That has the Op's class, its options, and a *purpose*, which tells apart what is kept for one call.
Then each argument has three items: its kind, its shape and its strides.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from numpy import ndarray

from steelkit._frameworks.arguments import INT64, library_name, library_of
from steelkit._ir.library import UNCACHED, ArraySignature, Library
from steelkit._ir.view import Shape, View
from steelkit._ops.op import Call
from steelkit._runtime.cache import Cache
from steelkit._sizes import generalise

T = TypeVar("T")
Signature: TypeAlias = tuple[Any, ...]


class _Signers(dict[type, Callable[[Any], ArraySignature]]):
    """By an argument's type, the function that gives its three items."""

    def __missing__(self, kind: type) -> Callable[[Any], ArraySignature]:
        if library_name(kind) is None:
            return self.setdefault(kind, lambda value: (kind, (), ()))
        library = library_of(kind)
        return self.setdefault(kind, library.signature) if library else lambda array: UNCACHED


signers = _Signers({int: lambda number: (int if number in INT64 else None, (), ())})


def signature_of(call: Call, arguments: Sequence[Any], purpose: Hashable = None) -> Signature:
    """By default it is for the Program that `dispatch` runs."""
    op = call.op
    key = type(op), (*op.__dict__.values(),), call.out is None if purpose is None else purpose
    for x in arguments:  # for an ndarray, calling its signer would be a tenth of a small call
        key += (x.dtype, x.shape, x.strides) if type(x) is ndarray else signers[type(x)](x)  # type: ignore[assignment]
    return key


def is_cacheable(key: Signature) -> bool:
    return not any(kind is UNCACHED[0] for kind in key[3::3])


def _family_and_sizes(key: Signature) -> tuple[Hashable, Any]:
    op, options, numbers, shapes = key[0], key[1], (), key[4::3]
    if op.dynamic_options:
        options, numbers = op.split_options(options)
    return (op, options, key[2], key[3::3], *map(len, shapes)), (numbers, shapes, key[5::3])


def of_known_class(cache: Cache, key: Signature) -> Any:
    """What is kept for a new signature, or None if its class is new too."""
    family, sizes = _family_and_sizes(key)
    return cache.instance(key, family, sizes)


def of_new_class(
    cache: Cache, key: Signature, call: Call, library: Library, make: Callable[[Call], T]
) -> T:
    """What `make` gives for a Call on Views. It is run on Sizes, so it serves the whole class."""
    assert is_cacheable(key)

    def make_on(sizes: Any) -> T:
        numbers, *layouts = sizes
        arguments = [
            _resized(x, shape, strides, library) if isinstance(x, View) else x
            for x, shape, strides in zip(call.arguments, *layouts, strict=True)
        ]
        out = None if call.out is None else arguments.pop()
        return make(call.with_inputs(arguments)._replace(op=call.op.with_sizes(numbers), out=out))

    family, sizes = _family_and_sizes(key)
    shape_class = generalise(make_on, sizes)
    cache.add_class(family, shape_class)
    return cache.remember(key, shape_class(sizes))  # type: ignore[return-value]


def _resized(view: View, shape: Shape, strides: Shape, library: Library) -> View:
    """Planners treat 0 and 1 specially, so the class is first told those from all other sizes."""
    shape = tuple(size if size > 1 else int(size) for size in shape)
    if shape and not strides:
        return View.contiguous(view.slot, view.dtype, shape)
    unit = view.dtype.itemsize if library.counts_strides_in_bytes else 1

    def in_elements(size: int, stride: int) -> int:
        if size == 1:
            return 0
        # An array whose elements straddle one another is not plain, so it is in no class.
        return stride // unit if abs(stride) > unit and stride % unit == 0 else int(stride) // unit

    return replace(view, shape=shape, strides=tuple(map(in_elements, shape, strides)))
