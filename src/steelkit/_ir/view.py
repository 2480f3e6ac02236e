"""How a kernel sees an argument: everything about it but its address or value.

Those arrive with each call, in a list of *slots*; a View or Scalar says which slot is its own.
A plan made for one call therefore serves every later call with the same layouts. While a class of
shapes is planned, the sizes and strides are Sizes, which act as the ints that the types say.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from steelkit._ir.dtypes import DType

Shape: TypeAlias = tuple[int, ...]


class Layout:
    """What Views and Iotas share: axes. Strides are 0 on those of size 1."""

    shape: Shape
    strides: Shape

    def __post_init__(self) -> None:
        strides = (0 if size == 1 else step for size, step in self.axes())
        object.__setattr__(self, "strides", tuple(strides))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def broadcast_axes(self) -> list[int]:
        return [axis for axis, (size, step) in enumerate(self.axes()) if size > 1 and step == 0]

    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each axis."""
        return list(zip(self.shape, self.strides, strict=True))

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> Self:
        strides = tuple([0 if size == 1 else step for size, step in axes])
        return self._with(shape=tuple([size for size, _ in axes]), strides=strides)

    def _with(self, **fields: Any) -> Self:
        """`dataclasses.replace` takes five times as long, and planners make many Views."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy

    def permute(self, order: Iterable[int]) -> Self:
        axes = self.axes()
        return self.with_axes([axes[axis] for axis in order])

    def transpose(self) -> Self:
        """The last two axes swapped."""
        return self.permute([*range(self.rank - 2), -1, -2])

    def insert_axis(self, position: int, size: int = 1) -> Self:
        """With a broadcast axis that becomes axis `position` of the result."""
        axes = self.axes()
        axes.insert(position % (self.rank + 1), (size, 0))
        return self.with_axes(axes)

    def broadcasts_to(self, shape: Shape) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return self.rank <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)

    def broadcast_to(self, shape: Shape) -> Self:
        assert self.broadcasts_to(shape)
        strides = (0,) * (len(shape) - self.rank) + self.strides
        return self.with_axes([*zip(shape, strides, strict=True)])


@dataclass(frozen=True)
class View(Layout):
    """A strided array. Strides count elements, and may be negative."""

    slot: int
    dtype: DType
    shape: Shape = field(hash=False)  # hashing a Size would pin it
    strides: Shape = field(hash=False)
    aligned: bool = False  # the first element is known to lie on a 16-byte boundary
    offset: int = field(default=0, hash=False)  # of the first element in the slot's array
    is_weak: bool = field(default=False, compare=False)  # it promotes as a Python number does

    @classmethod
    def contiguous(cls, slot: int, dtype: DType, shape: Shape) -> Self:
        """A fresh row-major allocation."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(slot, dtype, shape, strides, aligned=True)

    @property
    def offset_bytes(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def span(self) -> range:
        """The byte offsets from the first element between which all elements lie."""
        return range(*self.ends)

    @property
    def ends(self) -> tuple[int, int]:
        """Of the span. Unlike a range, they may be Sizes."""
        if self.size == 0:
            return 0, 0
        reaches = [(size - 1) * stride * self.dtype.itemsize for size, stride in self.axes()]
        below = sum(reach for reach in reaches if reach < 0)
        return below, sum(reaches) - below + self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        start, stop = self.ends
        return stop - start

    def narrow(self, axis: int, start: int, size: int) -> Self:
        """With `size` positions of an axis, from `start` on."""
        axes, skipped = self.axes(), start * self.strides[axis]
        axes[axis] = size, self.strides[axis]
        aligned = self.aligned and skipped * self.dtype.itemsize % 16 == 0
        return self.with_axes(axes)._with(aligned=aligned, offset=self.offset + skipped)

    def in_slot(self, slot: int, skipped: int = 0) -> Self:
        """The same layout in another array, some elements further on."""
        return self._with(slot=slot, offset=self.offset + skipped)

    def in_groups(self, size: int) -> Self:
        """With the last axis split in two, of which the inner has `size` elements."""
        *outer, (length, stride) = self.axes()
        return self.with_axes([*outer, (length // size, size * stride), (size, stride)])

    def flattened(self, count: int) -> Self | None:
        """With its first `count` axes as one; None if no stride can say that."""
        if count == 0:
            return self.insert_axis(0)
        [merged] = merge_axes([self], 0, count)
        return merged if merged.rank == self.rank - count + 1 else None

    def without_repeats(self) -> Self:
        """With size 1 on its broadcast axes."""
        return self.with_axes(
            [(size if step else min(size, 1), step) for size, step in self.axes()]
        )

    def as_real(self) -> Self:
        """If it is complex: the same memory as floats, with a last axis over the two parts."""
        if not self.dtype.is_complex:
            return self
        axes = [*((size, 2 * step) for size, step in self.axes()), (2, 1)]
        return replace(self.with_axes(axes), dtype=self.dtype.component, offset=2 * self.offset)

    @property
    def parts(self) -> tuple[Self, ...]:
        """The real and the imaginary parts, if it is complex; else itself alone."""
        if not self.dtype.is_complex:
            return (self,)
        floats = self.as_real()
        return tuple(floats.narrow(-1, at, 1).with_axes(floats.axes()[:-1]) for at in range(2))


@dataclass(frozen=True)
class Iota(Layout):
    """An array with no memory, whose elements are their own offsets. So it counts positions."""

    dtype: DType  # int32 or int64
    shape: Shape = field(hash=False)
    strides: Shape = field(hash=False)
    offset: int = field(default=0, hash=False)

    slot: ClassVar[None] = None

    @classmethod
    def along(cls, shape: Shape, axes: Sequence[int]) -> Self:
        """The row-major position within some axes."""
        strides = [0] * len(shape)
        for number, axis in enumerate(axes, 1):
            strides[axis] = math.prod(shape[later] for later in axes[number:])
        return cls(_holding(math.prod(shape[axis] for axis in axes)), shape, tuple(strides))

    @classmethod
    def constant(cls, size: int, shape: Shape) -> Self:
        """A size as an operand. Unlike a Graph's constant, it is not compiled in."""
        return cls(_holding(size), shape, (0,) * len(shape), size)

    @property
    def parts(self) -> tuple[Self, ...]:
        return (self,)

    def narrow(self, axis: int, start: int, size: int) -> Self:
        axes = self.axes()
        axes[axis] = size, self.strides[axis]
        return replace(self.with_axes(axes), offset=self.offset + start * self.strides[axis])


def _holding(size: int) -> DType:
    return DType.int32 if size < 1 << 31 else DType.int64


@dataclass(frozen=True)
class Scalar:
    """A Python number whose value arrives at run time. It takes any shape, like a constant View."""

    slot: int
    dtype: DType  # bool, int64 or float64

    @property
    def parts(self) -> tuple[Self, ...]:
        return (self,)

    def permute(self, order: Iterable[int]) -> Self:
        return self

    def transpose(self) -> Self:
        return self

    def insert_axis(self, position: int, size: int = 1) -> Self:
        return self

    def narrow(self, axis: int, start: int, size: int) -> Self:
        return self

    def broadcast_to(self, shape: Shape) -> Self:
        return self


Operand: TypeAlias = View | Scalar | Iota
AnyOperand = TypeVar("AnyOperand", bound=Operand)
_Item = TypeVar("_Item", bound=Operand | None)


def merge_axes(operands: Sequence[_Item], start: int, stop: int) -> list[_Item]:
    """Rewrite axes `start` to `stop`, which all the Views share, as the fewest that keep the order.

    At least one axis is left in their place. Scalars and None pass through.
    """
    views = [operand for operand in operands if isinstance(operand, Layout)]
    runs: list[tuple[int, int]] = []  # a merged size, and the axis whose stride it takes
    for axis in range(start, stop):
        size = views[0].shape[axis]
        if size == 1:
            continue
        if runs and all(view.strides[runs[-1][1]] == view.strides[axis] * size for view in views):
            size *= runs.pop()[0]
        runs.append((size, axis))

    def merged(operand: _Item) -> _Item:
        if not isinstance(operand, Layout):
            return operand
        axes = operand.axes()
        axes[start:stop] = [(size, operand.strides[axis]) for size, axis in runs] or [(1, 0)]
        return operand.with_axes(axes)  # type: ignore[return-value]

    return [merged(operand) for operand in operands]


def first_along(operand: AnyOperand, axes: Iterable[int]) -> AnyOperand:
    """With size 1 on these axes."""
    for axis in axes:
        operand = operand.narrow(axis, 0, 1)  # type: ignore[assignment]
    return operand


def only_views(operands: Sequence[Operand | None]) -> tuple[View, ...]:
    return tuple(operand for operand in operands if isinstance(operand, View))


def in_parts(operands: Iterable[AnyOperand]) -> tuple[AnyOperand, ...]:
    """As a Problem takes them: with two real Views for each complex one."""
    return tuple(part for operand in operands for part in operand.parts)  # type: ignore[misc]


def by_falling_stride(axes: Sequence[int], operands: Sequence[Operand]) -> list[int]:
    """`axes` from outermost to innermost in memory, going by the first operand that spans each."""
    views = sorted(only_views(operands), key=lambda view: view.strides.count(0))

    def stride(axis: int) -> float:
        return next((abs(view.strides[axis]) for view in views if view.strides[axis]), float("inf"))

    return sorted(axes, key=stride, reverse=True)
