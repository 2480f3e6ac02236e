"""Rotary embeddings, from the cosines and sines that a model has made for all its layers."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import steelkit as sk
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._models import observers, speed
from steelkit._models.replacement import Formula, fixed

_turned = sk.op(lambda x, y, cos, sin, is_first: _turn(sk.math.where, x, y, cos, sin, is_first))


def _turn(where: Any, x: Any, y: Any, cos: Any, sin: Any, is_first: Any) -> Any:
    return where(is_first, x * cos - y * sin, y * cos + x * sin)


@dataclass(frozen=True)
class Rotation(Formula):
    """Each of the first features turns with one of as many after them. Any others stay."""

    copies: int  # of each angle, in the tables

    axes = fixed(q="BHTd", k="BKTd", cos="ATr", sin="ATr")
    long = fixed(A=2, B=2, H=3, K=3, T=5)
    needs_fallback = False  # which would keep q and k

    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        q, k, *tables = tensors
        batch, length, width = tables[0].shape
        if width % self.copies or 2 * width // self.copies > q.shape[3] or batch not in (1, len(q)):
            return None
        cos, sin = (x.reshape(batch, length, 1, self.copies, -1) for x in tables)
        rotate = _Rotated.apply if needs_gradient(q) or needs_gradient(k) else _rotated
        pairs = zip((q, k), dtypes, strict=True)
        return tuple([rotate(x.swapaxes(1, 2), cos, sin, y).swapaxes(1, 2) for x, y in pairs])

    def wins(self, *tensors: Any) -> bool:
        return speed.wins_rotation(*tensors)


def formulas(unsqueeze_dim: int = 1, position_ids: None = None) -> list[Formula]:
    return [Rotation(2), Rotation(1)] if unsqueeze_dim == 1 else []


def _rotated(x: Any, cos: Any, sin: Any, dtype: Any, is_plain: bool = True) -> Any:
    """x is (B, T, H, D), as projections lie in memory. Each half is broadcast over both."""
    half = cos.shape[-1]
    is_first = _is_first(x.device) if isinstance(x, Tensor) else [[True], [False]]
    given = x[..., None, :half], x[..., None, half : 2 * half], cos, sin, is_first
    pairs = sk.map(_turned, *given, dtype=dtype) if is_plain else _turn(torch.where, *given)
    turned = pairs.reshape(*x.shape[:3], 2 * half)
    if 2 * half == x.shape[3]:
        return turned
    if isinstance(x, Tensor):
        return torch.cat([turned, x[..., 2 * half :].to(turned.dtype)], -1)
    whole = x.astype(dtype)
    whole[..., : 2 * half] = turned
    return whole


@functools.cache
@torch.inference_mode(False)
def _is_first(device: torch.device) -> Tensor:
    return torch.tensor([[True], [False]], device=device)


class _Rotated(torch.autograd.Function):
    """Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = x.dtype
        return _rotated(x, cos, sin, dtype).detach()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        is_plain = observers.is_plain_backward(dout)
        return _rotated(dout, cos, -sin.flip(-2), ctx.dtype, is_plain), None, None, None
