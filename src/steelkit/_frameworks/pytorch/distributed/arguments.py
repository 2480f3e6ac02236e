"""Checking a call on DTensors. All is decided by what every rank knows, before any collective."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from steelkit._frameworks.arguments import describe_all
from steelkit._frameworks.plain import made_plain
from steelkit._frameworks.pytorch import autograd
from steelkit._frameworks.pytorch.arrays import TORCH
from steelkit._frameworks.pytorch.distributed.shards import from_local, shard_of
from steelkit._frameworks.pytorch.distributed.split import chunk
from steelkit._ir.view import Operand, Shape, View, only_views
from steelkit._ops import checks
from steelkit._ops.checks import errors_of
from steelkit._ops.op import Call
from steelkit._runtime.builder import Builder
from steelkit._runtime.cache import MAX_SIGNATURES


def common_shape(inputs: Sequence[Any]) -> Shape:
    shapes = [tuple(x.shape) for x in inputs if isinstance(x, Tensor)]
    return checks.broadcast_shape("the shapes", shapes)


def checked(call: Call) -> tuple[Call, Builder]:
    """The call with DTensors for all arrays, and no `out`; and its Builder for global shapes."""
    with errors_of(call.op.name):
        given = call.arguments
        mesh = _common_mesh([x for x in given if isinstance(x, DTensor)])
        _check_plain_tensors(call.inputs)
        if call.out is not None:
            _check_out(call)
        shards = [_checked_shard(x) if isinstance(x, DTensor) else x for x in given]
        count = len(call.arrays)
        plain = made_plain(Call(call.op, shards[:count], shards[count:])).inputs
        arguments = [
            x if isinstance(x, DTensor) else _replicated(converted, mesh)
            for x, converted in zip(given, plain, strict=True)
        ]
        described = [*map(_globally, describe_all(plain, TORCH), arguments)]
        out = None if call.out is None else described.pop()
        shapes = tuple(x.shape for x in only_views(described))
        builder = _lowered(call._replace(out=out).with_inputs(tuple(described)), shapes)
    return call._replace(out=None).with_inputs(arguments[: len(described)]), builder


def _globally(shard: Operand | None, x: Any) -> Operand | None:
    if not isinstance(shard, View):
        return shard
    return View.contiguous(shard.slot, shard.dtype, tuple(x.shape))


@functools.lru_cache(maxsize=MAX_SIGNATURES)
def _lowered(call: Call, shapes: tuple[Shape, ...]) -> Builder:
    """The shapes are only for the cache, as the hash of a View leaves them out."""
    return call.lower(TORCH)


def _common_mesh(arrays: Sequence[DTensor]) -> DeviceMesh:
    mesh, *others = (x.device_mesh for x in arrays)
    for other in others:
        if other != mesh:
            raise ValueError(f"got DTensors on {mesh} and on {other}; all must be on one mesh")
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in {mesh}; make the call only on the ranks that are")
    return mesh


def _check_plain_tensors(inputs: Sequence[Any]) -> None:
    """As in DTensor's own operators, since a plain tensor may differ from rank to rank."""
    if DTensor._op_dispatcher._allow_implicit_replication:
        return
    for x in inputs:
        if isinstance(x, Tensor) and not isinstance(x, DTensor) and x.numel() != 1:
            raise ValueError(
                f"got a plain tensor of shape {tuple(x.shape)} beside a DTensor; if it is the same "
                "on all ranks, pass DTensor.from_local(x, mesh), or make the call under "
                "torch.distributed.tensor.experimental.implicit_replication()"
            )


def _check_out(call: Call) -> None:
    if not isinstance(call.out, DTensor):
        raise ValueError(f"with DTensors, out must be one too, not {type(call.out).__name__}")
    if any(placement.is_partial() for placement in call.out.placements):
        raise ValueError(f"out has placements {call.out.placements}, but cannot be Partial")
    autograd.check_out(call)


def _checked_shard(x: DTensor) -> Tensor:
    """Only this rank can see that `from_local` was given a shard of the wrong shape."""
    shard, mesh = shard_of(x), x.device_mesh
    spans = [range(size) for size in x.shape]
    for dim, placement in enumerate(x.placements):
        if type(placement) is Shard:
            index = (mesh.get_coordinate() or ())[dim]
            spans[placement.dim] = chunk(spans[placement.dim], mesh.size(dim), index)
        elif not isinstance(placement, Partial | Replicate):
            return shard
    if shard.shape != (expected := torch.Size(map(len, spans))):
        raise ValueError(
            f"a DTensor of shape {tuple(x.shape)} with placements {x.placements} needs a shard of "
            f"shape {tuple(expected)} on this rank, but has {tuple(shard.shape)}; cut it as "
            "torch.chunk does, and give DTensor.from_local the global shape and stride"
        )
    return shard


def _replicated(x: Any, mesh: DeviceMesh) -> Any:
    if not isinstance(x, Tensor):
        return x
    placements = (Replicate(),) * mesh.ndim
    return from_local(x, mesh, x.shape, placements, placements)
