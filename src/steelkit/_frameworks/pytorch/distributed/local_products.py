"""Quantized and gathered products of DTensors, which need no collective of their own.

Batches, rows and columns stay sharded. What is summed over, packed or indexed is gathered first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from steelkit._frameworks.options import option
from steelkit._frameworks.pytorch.distributed.shards import shard_of
from steelkit._frameworks.pytorch.distributed.split import Labels, Split
from steelkit._ir.expr.trace import flatten
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import Call

_SIGNED = {torch.uint32: torch.int32, torch.uint64: torch.int64}


def convert(call: Call, builder: Builder) -> Sequence[DTensor]:
    """quantize and dequantize, row by row."""
    labels = [*range(builder.results[0].rank - 1), None]
    return _on_shards(call, builder, [labels] * len(call.arrays), labels)


def multiply_packed(call: Call, builder: Builder) -> Sequence[DTensor]:
    rows, is_transposed = _if_matrix(call.arrays[0], "m"), option(call, "transpose")
    batch, column = range(builder.results[0].rank - len(rows) - 1), "n" if is_transposed else None
    of_weights, result = [*batch, column, None], [*batch, *rows, column]
    labels = [[*batch, *rows, None], *[of_weights] * 3, *[result] * len(call.operands)]
    return _on_shards(call, builder, labels, result)


def multiply_gathered(call: Call, builder: Builder) -> Sequence[DTensor]:
    a, b, *indices = call.arrays
    rows, columns = _if_matrix(a, "m"), _if_matrix(b, "n")
    batch = [*range(builder.results[0].rank - len(rows) - len(columns))]
    of_a, of_b = ([] if isinstance(x, Tensor) else batch for x in indices)
    labels = [[*of_a, *rows, None], [*of_b, None, *columns], batch, batch]
    return _on_shards(call, builder, labels, [*batch, *rows, *columns])


def multiply_segmented(call: Call, builder: Builder) -> Sequence[DTensor]:
    batch = range(builder.results[0].rank - 2)
    return _on_shards(call, builder, [["m", None], [None, "n"], [*batch, None]], [*batch, "m", "n"])


def _if_matrix(x: Tensor, label: str) -> list[str]:
    return [label] if x.ndim > 1 else []


def _on_shards(
    call: Call, builder: Builder, labels: Sequence[Labels], result: Labels
) -> Sequence[DTensor]:
    """`labels` are those of each input. Every one of them is among the result's."""
    pairs = zip(result, builder.results[0].shape, strict=True)
    inputs = list(zip(call.inputs, labels, strict=True))
    split = Split.choose({label: size for label, size in pairs if label is not None}, inputs)
    parts = call.with_inputs([_local(split, *each) for each in inputs]).run()
    return [split.whole(part, result) for part in flatten([parts])]


def _local(split: Split, x: Any, labels: Labels) -> Any:
    """Collectives refuse the unsigned integers of words and indices, so those travel as signed."""
    if not isinstance(x, DTensor) or x.dtype not in _SIGNED:
        return split.local(x, labels)
    shard = shard_of(x).view(_SIGNED[x.dtype])
    signed = DTensor.from_local(
        shard, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
    )
    return split.local(signed, labels).view(x.dtype)
