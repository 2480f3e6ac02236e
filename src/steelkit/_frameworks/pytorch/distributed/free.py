"""Any Op on DTensors. Its free axes stay sharded, and all others are gathered first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from steelkit._frameworks.pytorch.distributed import local
from steelkit._frameworks.pytorch.distributed.shards import shard_of
from steelkit._frameworks.pytorch.distributed.split import Split
from steelkit._ops.op import Call, Equation, Labels
from steelkit._runtime.builder import Builder

_SIGNED = {torch.uint32: torch.int32, torch.uint64: torch.int64}


def run(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    inputs = list(zip(call.inputs, equation.inputs, strict=True))
    labels = [equation.result, *(equation.others or [equation.result] * len(builder.results[1:]))]
    pairs = zip(labels, builder.results, strict=True)
    sizes = {x: size for each, view in pairs for x, size in zip(each, view.shape, strict=True)}
    sizes.pop(None, None)
    split = Split.choose(sizes, inputs, dict.fromkeys(equation.across, math.inf))
    parts = local.run(call.with_inputs([_local(split, *each) for each in inputs]))
    return [split.whole(*pair) for pair in zip(parts, labels, strict=True)]


def _local(split: Split, x: Any, labels: Labels) -> Any:
    """Collectives refuse the unsigned integers of words and indices, so those travel as signed."""
    if not isinstance(x, DTensor) or x.dtype not in _SIGNED:
        return split.local(x, labels)
    shard = shard_of(x).view(_SIGNED[x.dtype])
    signed = DTensor.from_local(
        shard, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
    )
    return split.local(signed, labels).view(x.dtype)
