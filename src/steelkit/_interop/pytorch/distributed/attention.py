"""Attention on DTensors.

Over sharded keys, each rank attends to its own. The ranks gather the lse of each piece, and
all-reduce their outputs, weighted by the softmax of those.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from steelkit._arrays.view import Operand
from steelkit._dtypes import DType
from steelkit._expr.expressions import parameters, to_graph
from steelkit._expr.graph import Graph
from steelkit._expr.trace import flatten
from steelkit._interop.pytorch.distributed import local, positions
from steelkit._interop.pytorch.distributed.folds import gather
from steelkit._interop.pytorch.distributed.split import PIECE, Labels, Split
from steelkit._ops import monoids, reductions
from steelkit._ops.attention import state_attention
from steelkit._ops.draft import Draft
from steelkit._ops.program import Call

_ROWS = ("b", "h", "i")
_QUERIES, _KEYS, _SCORES = (*_ROWS, None), ("b", "h", "j", None), (*_ROWS, "j")
_ARRAYS: Sequence[Labels] = (_QUERIES, _KEYS, _KEYS, _SCORES, ("h",))  # q, k, v, mask and sinks


def attend(call: Call, draft: Draft) -> Sequence[DTensor]:
    q, k, v, *_ = call.arrays
    options: Any = call.options
    scale, causal, window_size, offset, return_lse, functions = options
    sizes: Any = dict(zip(_SCORES, (*q.shape[:3], k.shape[2]), strict=True))
    offset = sizes["j"] - sizes["i"] if offset is None else offset
    indexed = positions.labels_of_operands(functions, call.operands, sizes)
    arguments = list(zip(call.inputs, [*_ARRAYS, *indexed], strict=True))
    out = draft.results[0]
    split = Split.choose(sizes, arguments, {"j": out.size * out.dtype.widened.itemsize})

    group = q.shape[1] // k.shape[1] if q.shape[1] else 0
    keys = [_for_own_heads(split, x, group) for x in (k, v)]
    parts = [split.local(*x) for x in (arguments[0], *arguments[3:])]
    arrays, operands = [parts[0], *keys, *parts[1:3]], parts[3:]
    if functions and (moved := tuple(filter(split.divides, "bhj"))):
        functions = positions.made_global(functions, moved, tuple(indexed))
        operands += [split.span(label).start for label in moved]
    # Like its keys, a rank's queries count from its first key. That leaves i - j as it was.
    offset += split.span("i").start - split.span("j").start
    merges = split.divides("j")
    options = (scale, causal, window_size, offset, return_lse or merges, functions)
    state = state_attention if split.piece("j") == 0 else _state_without_sinks
    results = flatten([Call(call.name, state, arrays, operands, options).run()])
    if merges:
        return _merge(split, q, results[0], results[1], out.dtype, return_lse)
    return [*map(split.whole, results, (_QUERIES, _ROWS))]


def _for_own_heads(split: Split, x: DTensor, group: int) -> Tensor:
    """Keys or values. Where a rank has unequal shares of several groups, heads are repeated."""
    if not group:  # there are no query heads
        return split.local(x, ("b", None, "j", None))  # type: ignore[no-any-return]
    part: Tensor = split.local(x, _KEYS, {"h": group})
    heads, unit = split.span("h"), math.gcd(group, split.span("h").start, split.span("h").stop)
    if part.shape[1] <= 1 or unit == group:
        return part
    repeated = part.unsqueeze(2).expand(-1, -1, group // unit, -1, -1).flatten(1, 2)
    return repeated.narrow(1, heads.start % group // unit, len(heads) // unit)


def _state_without_sinks(
    draft: Draft, arrays: Sequence[Any], operands: Sequence[Operand], *options: Any
) -> None:
    """The first piece of the keys counts them. The others still give them a gradient, of 0."""
    state_attention(draft, [*arrays[:-1], None], operands, *options)


def _merge(
    split: Split, q: DTensor, out: Tensor, lse: Tensor, dtype: DType, return_lse: bool
) -> Sequence[DTensor]:
    pieces, rest = split.in_pieces("j"), split.without("j")
    [lses] = gather(pieces, rest, [lse], _ROWS, [*range(pieces.sizes[PIECE])])
    lse = reductions.built_in("logsumexp", monoids.log_add_exp, lses, 0, False, None, None)
    # A row that sees no key is 0 in every piece, so any finite weights will do.
    weights = reductions.softmax(torch.where(lse == -math.inf, 0, lses), 0, None)
    [weight] = pieces.local(rest.whole(weights, (None, *_ROWS)), (PIECE, *_ROWS))
    weigh, finish = _merging(dtype)
    [term] = local.apply(weigh, [out, weight.unsqueeze(-1)])
    total = split.whole(term, _QUERIES)

    # Queries that were sharded where the keys are get their own rows of the sum.
    last = Split.choose(split.sizes, [(total, _QUERIES), (q, _QUERIES)])
    [out] = local.apply(finish, [last.local(total, _QUERIES)])
    results = [last.whole(out, _QUERIES)]
    if return_lse:
        results.append(last.whole(last.local(rest.whole(lse, _ROWS), _ROWS), _ROWS))
    return results


@functools.cache
def _merging(dtype: DType) -> tuple[Graph, Graph]:
    [out, weight], [total] = parameters([dtype, dtype.widened]), parameters([dtype.widened])
    return to_graph([out.widened() * weight]), to_graph([total.to(dtype)])
