"""Attention on DTensors.

Over sharded keys, each rank attends to its own. The ranks gather the row_max and log_sum of each
piece, and all-reduce their outputs, weighted by each piece's share of the softmax.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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
from steelkit._ops.attention.ops import KEYS, QUERIES, ROWS, SCORES, Attention, with_statistics
from steelkit._ops.folds.reductions import LogSumExp
from steelkit._ops.op import Call, Equation, Op
from steelkit._ops.rows.built_ins import Softmax
from steelkit._runtime.builder import Builder


def attend(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    op, (q, k, v, *_) = call.op, call.arrays
    assert isinstance(op, Attention)
    sizes: Any = dict(zip(SCORES, (*q.shape[:3], k.shape[2]), strict=True))
    offset = sizes["j"] - sizes["i"] if op.query_offset is None else op.query_offset
    functions, indexed = op.functions, equation.inputs[len(call.arrays) :]
    arguments = list(zip(call.inputs, equation.inputs, strict=True))
    out = builder.results[0]
    toll = out.size * out.dtype.widened.itemsize if sizes["j"] else math.inf
    split = Split.choose(sizes, arguments, {"j": toll})

    group = q.shape[1] // k.shape[1] if q.shape[1] else 0
    keys = [_for_own_heads(split, x, group) for x in (k, v)]
    parts = [split.local(*x) for x in (arguments[0], *arguments[3:])]
    arrays, operands = [parts[0], *keys, *parts[1:3]], parts[3:]
    if functions and (moved := tuple(filter(split.divides, "bhj"))):
        functions = positions.made_global(functions, moved, tuple(indexed))
        operands += [split.span(label).start for label in moved]
    # Like its keys, a rank's queries count from its first key. That leaves i - j as it was.
    offset += split.span("i").start - split.span("j").start
    op = replace(op, query_offset=offset, functions=functions)
    if split.divides("j"):
        piece = _Piece(replace(op, return_lse=False), is_first=split.piece("j") == 0)
        return _merge(split, q, local.run(Call(piece, arrays, operands)), out.dtype, op.return_lse)
    return [*map(split.whole, local.run(Call(op, arrays, operands)), (QUERIES, ROWS))]


def _for_own_heads(split: Split, x: DTensor, group: int) -> Tensor:
    """Keys or values. Where a rank has unequal shares of several groups, heads are repeated."""
    if not group:  # there are no query heads
        return split.local(x, ("b", None, "j", None))  # type: ignore[no-any-return]
    part: Tensor = split.local(x, KEYS, {"h": group})
    heads, unit = split.span("h"), math.gcd(group, split.span("h").start, split.span("h").stop)
    if part.shape[1] <= 1 or unit == group:
        return part
    repeated = part.unsqueeze(2).expand(-1, -1, group // unit, -1, -1).flatten(1, 2)
    return repeated.narrow(1, heads.start % group // unit, len(heads) // unit)


@dataclass(frozen=True)
class _Piece(Op):
    """Attention to one piece of the keys. Its results are the output and the three statistics.

    The first piece counts the sinks. The others still give them a gradient, of 0.
    """

    op: Attention
    is_first: bool

    name = Attention.name

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        self.op.lower(builder, arrays if self.is_first else [*arrays[:-1], None], operands)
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
    maxima, log_sums = gather(pieces, rest, statistics, ROWS, [*range(pieces.sizes[PIECE])])
    maxima = maxima.detach()  # a piece's log_sum has all the derivatives of its lse
    row_max = maxima.amax(0)
    # Each piece's lse, less row_max. Adding the two terms first would round a log_sum away.
    lses = torch.where(maxima == row_max, 0, maxima - row_max) + log_sums
    [log_sum] = local.run(Call(LogSumExp((0,), False, None), [lses]))
    # A row that sees no key is 0 in every piece, so any finite weights will do.
    [weights] = local.run(Call(Softmax((0,)), [torch.where(log_sum == -math.inf, 0, lses)]))
    [weight] = pieces.local(rest.whole(weights, (None, *ROWS)), (PIECE, *ROWS))
    weigh, finish = _merging(dtype)
    [term] = local.apply(weigh, [out, weight.unsqueeze(-1), weight.detach().unsqueeze(-1)])
    total = split.whole(term, QUERIES)

    # Queries that were sharded where the keys are get their own rows of the sum.
    last = Split.choose(split.sizes, [(total, QUERIES), (q, QUERIES)])
    [out] = local.apply(finish, [last.local(total, QUERIES)])
    results = [last.whole(out, QUERIES)]
    if return_lse:
        lse = rest.whole(row_max + log_sum, ROWS)
        results.append(last.whole(last.local(lse, ROWS), ROWS))
    return results


@functools.cache
def _merging(dtype: DType) -> tuple[Graph, Graph]:
    out, weight, detached = parameters([dtype, dtype.widened, dtype.widened])
    # A row with no key passes nothing to its weight, and so to its sink, whatever its gradient is.
    term = out.widened() * where(out.widened().equals(0), detached, weight)
    [total] = parameters([dtype.widened])
    return to_graph([term]), to_graph([total.to(dtype)])
