"""Finding the elements of a View in another array, such as the gradient of its own."""

from dataclasses import replace
from typing import Any, TypeVar

from steelkit._ir.view import Iota, Shape, View, by_falling_stride, merge_axes

_Other = TypeVar("_Other", View, Iota)


def is_one_to_one(view: View) -> bool:
    """Whether each axis steps forward over all the inner ones, so an offset tells the indices."""
    reach = 1
    for stride, size in sorted((stride, size) for size, stride in view.axes() if size > 1):
        if stride < reach:
            return False
        reach += (size - 1) * stride
    return True


def are_apart(first: View, second: View) -> bool:
    """Whether one is the other shifted, so that they surely share no element."""
    both = first.with_axes([*first.axes(), (2, abs(first.offset - second.offset))])
    return first.axes() == second.axes() and is_one_to_one(both)


def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in row-major order, with another shape; None if no strides can say it."""
    if view.size == 0:
        return view.with_axes([(size, 0) for size in shape])
    runs, axes = merge_axes([view], 0, view.rank)[0].axes(), list[tuple[int, int]]()
    left, stride = 1, 0  # of the run that is being split
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        axes.insert(0, (size, stride))
        left, stride = left // size, stride * size
    return view.with_axes(axes)


def relocate(view: View, whole: View, other: _Other) -> _Other | None:
    """The part of `other` that `view` is of `whole`; None if no strides can say it.

    `whole` is one-to-one, and has the shape of `other`. Offsets are then numbers whose digits are
    the indices. They map linearly as long as no digit overflows anywhere in the view.
    """
    order = by_falling_stride(range(whole.rank), [whole])
    pair: list[Any] = [whole.permute(order), other.permute(order)]
    whole, other = merge_axes(pair, 0, whole.rank)

    def digits(offset: int) -> list[int]:
        """They overflow if the offset is that of no element."""
        indices = []
        for stride in whole.strides:
            index, offset = divmod(offset, stride or 1)
            indices.append(index)
        return indices if offset == 0 and indices[0] >= 0 else [*whole.shape]

    def in_other(indices: list[int]) -> int:
        return sum(index * stride for index, stride in zip(indices, other.strides, strict=True))

    first, steps = digits(view.offset - whole.offset), [*map(digits, view.strides)]
    for place, limit in enumerate(whole.shape):
        moves = ((size - 1) * step[place] for size, step in zip(view.shape, steps, strict=True))
        if first[place] + sum(moves) >= limit:
            return None
    start = replace(other, shape=(2,), strides=(in_other(first),)).narrow(0, 1, 1)
    return replace(start, shape=view.shape, strides=tuple(map(in_other, steps)))  # type: ignore[no-any-return]
