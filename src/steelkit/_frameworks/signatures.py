"""A call's signature: all that its Program may assume, as a *family* and the sizes.

The family has the Op's class, its options, a *purpose* that tells apart what is kept for one call,
and two items for each argument. The sizes are int64 words: any from the options, and then each
array's shape and strides.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from steelkit._frameworks.arguments import library_name, library_of
from steelkit._ir.library import UNCACHED, Library
from steelkit._ir.view import Scalar, View
from steelkit._ops.op import Call
from steelkit._runtime.cache import Cache
from steelkit._sizes import INT64, generalise

T = TypeVar("T")
Signature: TypeAlias = tuple[tuple[Any, ...], bytes]


class _Readers(dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        if library_name(kind) is None:
            return self.setdefault(kind, None)
        library = library_of(kind)
        if library is None:  # until its adapter is loaded
            return _uncached
        return self.setdefault(kind, library.exchange(kind) or library.signature)


def _uncached(array: Any) -> Any:
    return UNCACHED


_readers = _Readers(
    {
        int: lambda number: (int if number in INT64 else None, (), ()),
        View: lambda view: (view.dtype, view.shape, view.strides),
        Scalar: lambda scalar: (scalar, (), ()),
    }
)


@functools.cache
def signer() -> Callable[..., Signature]:
    from steelkit._frameworks.signer import function_for  # which loads LLVM

    return function_for(_readers)


def signature_of(call: Call, arguments: list[Any], purpose: Hashable = None) -> Signature:
    """By default it is for the Program that `dispatch` runs."""
    op = call.op
    options, numbers = op.split_options((*op.__dict__.values(),))
    purpose = call.out is None if purpose is None else purpose
    return signer()(type(op), options, purpose, numbers, arguments)


def is_cacheable(signature: Signature) -> bool:
    return not any(kind is UNCACHED[0] for kind in signature[0][3::2])


def of_known_class(cache: Cache, signature: Signature) -> Any:
    """What is kept for a signature, or None if its class is new."""
    family, sizes = signature
    instance = cache.get(family)
    return instance and instance(sizes)


def of_new_class(
    cache: Cache, signature: Signature, call: Call, library: Library, make: Callable[[Call], T]
) -> T:
    """What `make` gives for a Call on Views. It is run on Sizes, so it serves the whole class."""
    family, words = signature
    assert is_cacheable(signature)
    sizes, counts = memoryview(words).cast("q").tolist(), [x & 0xFF for x in family[4::2]]

    def make_on(sizes: Sequence[int]) -> T:
        remaining = iter(sizes)
        op = call.op.with_sizes(_take(remaining, len(sizes) - sum(counts)))
        arguments = [
            _resized(x, _take(remaining, count), library) if isinstance(x, View) else x
            for x, count in zip(call.arguments, counts, strict=True)
        ]
        out = None if call.out is None else arguments.pop()
        return make(call.with_inputs(arguments)._replace(op=op, out=out))

    instance = cache.add_class(family, generalise(make_on, sizes))
    return instance(words) or make_on(sizes)  # if a product of the sizes is beyond int64


def _take(sizes: Iterator[int], count: int) -> tuple[int, ...]:
    return tuple(itertools.islice(sizes, count))


def _resized(view: View, layout: Sequence[int], library: Library) -> View:
    """Planners treat 0 and 1 specially, so the class is first told those from all other sizes."""
    shape = tuple(size if size > 1 else int(size) for size in layout[: view.rank])
    strides = layout[view.rank :]
    if shape and not strides:
        return View.contiguous(view.slot, view.dtype, shape)
    unit = view.dtype.itemsize if library.counts_strides_in_bytes else 1

    def in_elements(size: int, stride: int) -> int:
        if size == 1:
            return 0
        # An array whose elements straddle one another is not plain, so it is in no class.
        return stride // unit if abs(stride) > unit and stride % unit == 0 else int(stride) // unit

    return replace(view, shape=shape, strides=tuple(map(in_elements, shape, strides)))
