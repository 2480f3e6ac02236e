"""From a DTensor to this rank's shard, and back. Each step is the other's backward pass.

All communication happens here, and a rank records the same steps whatever its shard holds, so
that the ranks' backward passes meet in the same collectives.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

Placements: TypeAlias = tuple[Placement, ...]


class _Form(NamedTuple):
    """What all ranks know of a DTensor, but for its placements."""

    mesh: DeviceMesh
    shape: Sequence[int]
    order: tuple[int, ...]  # of the axes in memory, from the outermost


def to_local(x: DTensor, placements: Placements, of_gradient: Placements) -> Tensor:
    """The shard of `x` under `placements`. The gradient that it gets is read as `of_gradient`."""
    return _ToLocal.apply(x, placements, of_gradient)  # type: ignore[no-any-return, no-untyped-call]


def from_local(
    local: Tensor,
    mesh: DeviceMesh,
    shape: Sequence[int],
    placements: Placements,
    of_gradient: Placements,
) -> DTensor:
    """The row-major DTensor with this shard, whose gradient is redistributed to `of_gradient`."""
    form = _Form(mesh, shape, tuple(range(len(shape))))
    return _FromLocal.apply(local, form, placements, of_gradient, None)[0]  # type: ignore[no-any-return, no-untyped-call]


def forward_versions(arguments: Sequence[Any], results: Sequence[DTensor]) -> None:
    """Have autograd notice an in-place change to a DTensor whose shard it has saved.

    Such a change counts in the DTensor's version only, so it is passed on before the backward pass.
    """
    nodes = [result.grad_fn for result in results if result.grad_fn]
    watched = [x for x in (*arguments, *results) if isinstance(x, DTensor)] if nodes else []
    versions = [(weakref.ref(x), x._version) for x in watched if not x.is_inference()]

    def pass_on(_: Any) -> None:
        for reference, version in versions:
            if (x := reference()) is not None and x._version != version:
                torch.autograd.graph.increment_version(shard_of(x))

    for node in nodes:
        node.register_prehook(pass_on)


def shard_of(x: DTensor) -> Tensor:
    """What this rank holds, outside autograd, once any collective that fills it is done."""
    with torch.no_grad():
        local = x.to_local()
    return (local.wait() if hasattr(local, "wait") else local).detach()


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, placements: Placements, of_gradient: Placements) -> Tensor:
        order = tuple(sorted(range(x.ndim), key=x.stride, reverse=True))
        # The gradient of what had to be sent goes back the same way.
        pairs = zip(x.placements, placements, strict=True)
        is_sent = any(old != new and not old.is_replicate() for old, new in pairs)
        home = tuple(Replicate() if old.is_partial() else old for old in x.placements)
        form = _Form(x.device_mesh, x.shape, order)
        ctx.way_back = form, of_gradient, placements, home if is_sent else None
        ctx.set_materialize_grads(False)
        return shard_of(x if x.placements == placements else x.redistribute(placements=placements))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        return _FromLocal.apply(gradient, *ctx.way_back)[0], None, None  # type: ignore[no-untyped-call]


class _FromLocal(torch.autograd.Function):
    """Also gives an empty *anchor*, on which the gradient of `local` is made to depend.

    What a gradient really depends on differs by rank: on an empty shard, nothing. Through the
    anchor, a second derivative on every rank goes back through all the collectives before this.
    """

    @staticmethod
    def forward(
        ctx: Any,
        local: Tensor,
        form: _Form,
        placements: Placements,
        of_gradient: Placements,
        destination: Placements | None,
    ) -> tuple[DTensor, Tensor]:
        ctx.way_back, ctx.shape, anchor = (of_gradient, placements), local.shape, local.new_empty(0)
        ctx.save_for_backward(anchor)
        ctx.set_materialize_grads(False)
        x = _assemble(local, form, placements)
        if destination is not None:
            x = _assemble(shard_of(x.redistribute(placements=destination)), form, destination)
        return x, anchor

    @staticmethod
    def backward(ctx: Any, gradient: DTensor | None, of_anchor: Tensor | None) -> Any:
        if gradient is not None:
            found = to_local(gradient, *ctx.way_back)
        elif of_anchor is not None:
            found = of_anchor.new_zeros(ctx.shape)
        else:
            return (None,) * 5
        if torch.is_grad_enabled():
            found = found + ctx.saved_tensors[0].sum()
        return found, None, None, None, None


def _assemble(local: Tensor, form: _Form, placements: Placements) -> DTensor:
    """DTensor's views trust its strides, so the shard is laid out as they say."""
    mesh, shape, order = form
    dense = local.detach().permute(order).contiguous()
    local = dense.movedim(tuple(range(len(order))), order)
    like = torch.empty_permuted(shape, order, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())
