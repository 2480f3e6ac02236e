"""What sharded reductions and scans share: ranks sum up their shards, and gather the sums."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelkit._arrays.torch_arrays import TORCH
from steelkit._arrays.view import View
from steelkit._dtypes import DType, parse_dtype
from steelkit._expr.expressions import parameters, to_graph
from steelkit._expr.graph import Graph
from steelkit._interop.options import option
from steelkit._interop.pytorch.distributed.split import PIECE, Labels, Split
from steelkit._ops import monoids
from steelkit._ops.folds import specialise_monoid
from steelkit._ops.program import Call
from steelkit._problems import Fold

_UNSENDABLE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)  # by gloo or NCCL


class Stages(NamedTuple):
    """A Fold in three steps. A *summary* is a carry, unless the operator has a better one."""

    of_elements: Fold  # gives a summary
    of_summaries: Fold  # gives another; its prologue turns one into a carry
    finish: Graph  # summary -> results


def stages_of(call: Call, fold: Fold) -> Stages:
    if option(call, "monoid") is monoids.log_add_exp and not call.arrays[0].is_complex():
        return _in_log_space(call.arrays[0].dtype, fold)
    return of_carries(fold)


@functools.lru_cache(maxsize=256)
def of_carries(fold: Fold) -> Stages:
    return Stages(fold.to_carries(), fold.from_carries().to_carries(), fold.epilogue)


@functools.cache
def _in_log_space(given: torch.dtype, fold: Fold) -> Stages:
    """The logarithm is half the size of a (peak, total) pair, and has a rule for its gradient."""
    [wide, _], [stored] = fold.carry, fold.epilogue.output_dtypes

    def over(dtype: DType) -> Fold:
        monoid = monoids.log_add_exp(TORCH, dtype, wide)
        return specialise_monoid(monoid, [View.contiguous(0, dtype, ())])

    [summary] = parameters([wide])
    return Stages(over(parse_dtype(given)), over(wide), to_graph([summary.to(stored)]))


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
