"""What sharded reductions and scans share: ranks sum up their shards, and gather the sums."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelkit._frameworks.pytorch.arrays import TORCH
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._frameworks.pytorch.distributed import local
from steelkit._frameworks.pytorch.distributed.split import PIECE, Split
from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.problems import Fold
from steelkit._ir.view import View
from steelkit._ops.folds import monoids
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.recoding import Folding
from steelkit._ops.folds.reductions import LogSumExp
from steelkit._ops.folds.running_products import for_gradients, with_exponents
from steelkit._ops.folds.scans import LogCumSumExp
from steelkit._ops.op import Call, Labels

_UNSENDABLE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)  # by gloo or NCCL


def for_shards(call: Call, problem: Folding) -> Folding:
    """With a carry in which the product of a shard can travel without overflowing."""
    is_trained = any(map(needs_gradient, call.inputs))
    return for_gradients(problem) if is_trained else with_exponents(problem)


def reduce_shard(
    call: Call, fold: Fold, inputs: Sequence[Any], axes: Sequence[int]
) -> Sequence[Tensor]:
    """The carry of this rank's elements, with the reduced axes kept."""
    x, of_elements = inputs[0], fold.to_carries()
    is_logsumexp = isinstance(call.op, LogSumExp | LogCumSumExp) and len(inputs) == 1
    if not (is_logsumexp and needs_gradient(x)):
        return local.reduce(of_elements, inputs, axes)
    # A (peak, total) pair is differentiated as a scan, but its logarithm has a quick rule. So that
    # is the peak, and the total is only what it has lost to rounding.
    [logarithm] = local.reduce(_logsumexp(x.dtype), inputs, axes)
    with torch.no_grad():
        peak, total = local.reduce(of_elements, inputs, axes)
        return logarithm, torch.where(peak == logarithm, total, total * (peak - logarithm).exp())


@functools.cache
def _logsumexp(given: torch.dtype) -> Fold:
    dtype = parse_dtype(given)
    monoid = monoids.log_add_exp(TORCH, dtype, dtype.widened)
    return type_monoid(monoid, [View.contiguous(0, dtype, ())], TORCH).fold


def in_parts(values: Sequence[Any]) -> list[Any]:
    """As a Problem's Graphs take them: with two real tensors for each complex one."""
    parts: list[Any] = []
    for value in values:
        is_complex = isinstance(value, Tensor) and value.is_complex()
        parts += torch.view_as_real(value.resolve_conj()).unbind(-1) if is_complex else [value]
    return parts


def from_parts(parts: Sequence[Tensor], results: Sequence[View]) -> list[Tensor]:
    """The inverse, for tensors with the dtypes of these results."""
    rest = iter(parts)
    return [
        torch.complex(next(rest), next(rest)) if result.dtype.is_complex else next(rest)
        for result in results
    ]


def gather(
    pieces: Split, reader: Split, parts: Sequence[Tensor], labels: Labels, wanted: list[int]
) -> list[Tensor]:
    """The `wanted` pieces of each part, along a new first axis. Parts of a dtype travel together.

    `reader` is `pieces` if each rank does work of its own with them, and lacks PIECE if not.
    """
    found: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(part.dtype for part in parts):
        alike = {number: part for number, part in enumerate(parts) if part.dtype == dtype}
        sent = torch.stack([*alike.values()]).to(torch.int64 if dtype in _UNSENDABLE else dtype)
        whole = pieces.whole(sent.unsqueeze(0), (PIECE, None, *labels))
        received = reader.local(whole, labels)
        if len(wanted) < len(received):
            received = torch.cat([received[:0], *(received[piece, None] for piece in wanted)])
        found.update(zip(alike, received.to(dtype).unbind(1), strict=True))
    return [found[number] for number in range(len(parts))]
