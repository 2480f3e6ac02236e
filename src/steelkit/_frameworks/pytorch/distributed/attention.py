"""Attention on DTensors.

Over sharded keys, each rank attends to its own. The ranks gather the row_max and log_sum of each
piece, and all-reduce their outputs, weighted by each piece's share of the softmax.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from steelkit._frameworks.pytorch.distributed import local, positions
from steelkit._frameworks.pytorch.distributed.folds import gather
from steelkit._frameworks.pytorch.distributed.split import PIECE, Split
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import constant, parameters, to_graph, where
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import Operand
from steelkit._ops.attention import dropout
from steelkit._ops.attention.attending import with_statistics
from steelkit._ops.attention.ops import QUERIES, ROWS, Attention
from steelkit._ops.attention.score_functions import Traces
from steelkit._ops.attention.varlen import VarlenAttention
from steelkit._ops.folds.reductions import LogSumExp
from steelkit._ops.op import OMITTED, Call, Equation, Labels, Op
from steelkit._ops.rows.built_ins import Softmax
from steelkit._runtime.builder import Builder

_ROWS, _QUERIES = ("b", *ROWS), ("b", *QUERIES)

_Op = TypeVar("_Op", Attention, VarlenAttention)


def attend(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    op, (q, k, _, _, _, *lengths), [out, *_] = call.op, call.arrays, builder.results
    assert isinstance(op, Attention)
    sizes: Any = {"b": out.shape[0], "h": q.shape[-3], "i": q.shape[-2], "j": k.shape[-2]}
    tolls: Any = {"j": out.size * out.dtype.widened.itemsize}
    has_lengths = any(x is not OMITTED for x in lengths)
    if has_lengths or out.rank != len(_QUERIES) or not sizes["j"]:
        tolls = {"i": math.inf if has_lengths else 0, "j": math.inf}
    split = Split.choose(sizes, [*zip(call.inputs, equation.inputs, strict=True)], tolls)

    op, arrays, operands = _on_shard(op, call, equation, split)
    if not has_lengths:
        offset = sizes["j"] - sizes["i"] if op.query_offset is None else op.query_offset
        # Like its keys, a rank's queries count from its first key. That leaves i - j as it was.
        op = replace(op, query_offset=offset + split.span("i").start - split.span("j").start)
    op = replace(op, lies_like_q=False)  # `Split.whole` gives row-major DTensors
    if split.divides("j"):
        piece = _Piece(replace(op, return_lse=False), is_first=split.piece("j") == 0)
        return _merge(split, q, local.run(Call(piece, arrays, operands)), out.dtype, op.return_lse)
    labels = equation.result, equation.result[:-1]
    return [*map(split.whole, local.run(Call(op, arrays, operands)), labels)]


def attend_ragged(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    """Only the heads can be sharded."""
    assert isinstance(call.op, VarlenAttention)
    arguments = [*zip(call.inputs, equation.inputs, strict=True)]
    split = Split.choose({"h": builder.results[0].shape[1]}, arguments)
    results = local.run(Call(*_on_shard(call.op, call, equation, split)))
    return [*map(split.whole, results, (equation.result, *equation.others))]


def _on_shard(
    op: _Op, call: Call, equation: Equation, split: Split
) -> tuple[_Op, list[Any], list[Any]]:
    """A rank's own Op, arrays and operands."""
    count, labels = len(call.arrays), equation.inputs
    parts = [
        _for_own_heads(split, x, its) if at in (1, 2) else split.local(x, its)
        for at, (x, its) in enumerate(zip(call.inputs, labels, strict=True))
    ]
    functions, moved = op.functions, tuple(filter(split.divides, "bhj"))
    if op.dropout_p:
        draw = dropout.traced(len(call.operands) - 1, getattr(parts[-1], "ndim", None))
        functions = (functions or Traces(None, None))._replace(draw=draw)
    operands = parts[count:]
    if functions and moved:
        functions = positions.made_global(functions, moved, tuple(labels[count:]))
        operands += [split.span(label).start for label in moved]
    return replace(op, functions=functions), parts[:count], operands


def _for_own_heads(split: Split, x: DTensor, labels: Labels) -> Tensor:
    """Keys or values. Where a rank has unequal shares of several groups, heads are repeated."""
    axis = x.ndim + labels.index("h") - len(labels)
    if not split.sizes["h"]:  # there are no query heads
        return split.local(x, [None if label == "h" else label for label in labels])  # type: ignore[no-any-return]
    group = split.sizes["h"] // x.shape[axis]
    part: Tensor = split.local(x, labels, {"h": group})
    heads, unit = split.span("h"), math.gcd(group, split.span("h").start, split.span("h").stop)
    if part.shape[axis] <= 1 or unit == group:
        return part
    repeated = part.repeat_interleave(group // unit, axis)
    return repeated.narrow(axis, heads.start % group // unit, len(heads) // unit)


@dataclass(frozen=True)
class _Piece(Op):
    """Attention to one piece of the keys. Its results are the output and the three statistics.

    The first piece counts the sinks. The others still give them a gradient, of 0.
    """

    op: Attention
    is_first: bool

    name = Attention.name

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        self.op.lower(builder, arrays if self.is_first else [*arrays[:4], None], operands)
        [out] = builder.results
        if builder.problems and isinstance(problem := builder.problems[-1], AttentionProblem):
            builder.problems[-1] = problem = with_statistics(builder, problem)
            builder.results += problem.statistics
        else:  # it has no keys, or no queries
            rows = [builder.result(out.shape[:3], out.dtype.widened) for _ in range(3)]
            builder.map(to_graph([constant(-math.inf, x.dtype) for x in rows]), [], rows)
        builder.structure = len(builder.results)


def _merge(
    split: Split, q: DTensor, piece: Sequence[Tensor], dtype: DType, return_lse: bool
) -> Sequence[DTensor]:
    pieces, rest = split.in_pieces("j"), split.without("j")
    out, *statistics, _ = piece
    maxima, log_sums = gather(pieces, rest, statistics, _ROWS, [*range(pieces.sizes[PIECE])])
    maxima = maxima.detach()  # a piece's log_sum has all the derivatives of its lse
    row_max = maxima.amax(0)
    # Each piece's lse, less row_max. Adding the two terms first would round a log_sum away.
    lses = torch.where(maxima == row_max, 0, maxima - row_max) + log_sums
    [log_sum] = local.run(Call(LogSumExp((0,), False, None), [lses]))
    # A row that sees no key is 0 in every piece, so any finite weights will do.
    [weights] = local.run(Call(Softmax((0,)), [torch.where(log_sum == -math.inf, 0, lses)]))
    [weight] = pieces.local(rest.whole(weights, (None, *_ROWS)), (PIECE, *_ROWS))
    weigh, finish = _merging(dtype)
    [term] = local.apply(weigh, [out, weight.unsqueeze(-1), weight.detach().unsqueeze(-1)])
    total = split.whole(term, _QUERIES)

    # Queries that were sharded where the keys are get their own rows of the sum.
    last = Split.choose(split.sizes, [(total, _QUERIES), (q, _QUERIES)])
    [out] = local.apply(finish, [last.local(total, _QUERIES)])
    results = [last.whole(out, _QUERIES)]
    if return_lse:
        lse = rest.whole(row_max + log_sum, _ROWS)
        results.append(last.whole(last.local(lse, _ROWS), _ROWS))
    return results


@functools.cache
def _merging(dtype: DType) -> tuple[Graph, Graph]:
    out, weight, detached = parameters([dtype, dtype.widened, dtype.widened])
    # A row with no key passes nothing to its weight, and so to its sink, whatever its gradient is.
    term = out.widened() * where(out.widened().equals(0), detached, weight)
    [total] = parameters([dtype.widened])
    return to_graph([term]), to_graph([total.to(dtype)])
