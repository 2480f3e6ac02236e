"""A stand-in's indexing in PyTorch's own operations, for autograd and torch.compile to follow."""

from typing import Any

import torch
from torch import Tensor

from steelkit._ir.view import Shape


def subscript(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    """A slice with a negative step becomes one that goes forward, and a flip."""
    covered = tensor.ndim - sum([part is not None and part is not Ellipsis for part in key])
    parts, flipped, axis, new_axis = [], [], 0, 0
    for part in key:
        if isinstance(part, slice) and (part.step or 1) < 0:
            positions = range(tensor.shape[axis])[part]
            part = slice(positions[-1], positions[0] + 1, -part.step) if positions else slice(0)
            flipped.append(new_axis)
        parts.append(part)
        axis += covered if part is Ellipsis else part is not None
        new_axis += covered if part is Ellipsis else part is None or isinstance(part, slice)
    return tensor[tuple(parts)].flip(flipped) if flipped else tensor[tuple(parts)]


def can_view(tensor: Tensor, shape: Shape) -> bool:
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


def put(target: Tensor, rows: Tensor, source: Tensor) -> None:
    """Leaving out the rows of -1 would wait for the GPU. They repeat another write instead.

    If there is no other, that puts row 0 back. The repeats pass no gradient.
    """
    if rows.numel() == 0:
        return
    row_shape = target.shape[1:]
    values = source.expand(*rows.shape, *row_shape).reshape(rows.numel(), *row_shape)
    rows, along_rows = rows.reshape(-1), (-1, *[1] * len(row_shape))
    chosen = rows.argmax(0, keepdim=True)
    row = rows[chosen].clamp(min=0)
    value = torch.where((rows[chosen] < 0).reshape(along_rows), target[row], values[chosen])
    values = torch.where((rows < 0).reshape(along_rows), value.detach(), values)
    target.index_put_((torch.where(rows < 0, row, rows),), values.index_put((chosen,), value))
