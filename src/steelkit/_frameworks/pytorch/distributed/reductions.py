"""Reductions and softmax of DTensors.

Over a sharded axis, sums of floats are all-reduced. Any other operator is our own to run: the
ranks gather one another's carries, and each combines them in the same order.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from steelkit._frameworks.pytorch.distributed import local
from steelkit._frameworks.pytorch.distributed.arguments import common_shape
from steelkit._frameworks.pytorch.distributed.folds import (
    for_shards,
    from_parts,
    gather,
    in_parts,
    reduce_shard,
)
from steelkit._frameworks.pytorch.distributed.split import PIECE, Split
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.expr.expressions import Expression, constant, parameters, to_graph, where
from steelkit._ir.expr.expressions import call as call_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import Fold, ReduceProblem, RowProblem
from steelkit._ir.problems.rows import stages_of
from steelkit._ops.folds.gradients.operators import combines_by, is_extremum
from steelkit._ops.op import Call, Equation
from steelkit._ops.rows.gradients import softmax_gradient
from steelkit._runtime.builder import Builder


def reduce(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    (split, inputs), reduced = _divide(call, builder, equation), equation.across
    if split.divides(*reduced):
        [problem] = builder.problems
        assert isinstance(problem, ReduceProblem)
        fold, inputs = for_shards(call, problem).fold, in_parts(inputs)
        own = reduce_shard(call, fold, inputs, reduced)
        results = from_parts(_join_shards(split, fold, inputs, own, reduced), builder.results)
        if None not in equation.result:  # the reduced axes are not kept
            results = [result.squeeze([*reduced]) for result in results]
    else:
        results = [*local.run(call.with_inputs(inputs))]
    return [split.without(*reduced).whole(result, equation.result) for result in results]


def softmax(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    (split, inputs), reduced = _divide(call, builder, equation), equation.across
    if not split.divides(*reduced):
        [out] = local.run(call.with_inputs(inputs))
    elif inputs[0].is_complex():  # for which autograd goes through the passes
        [problem] = builder.problems
        assert isinstance(problem, RowProblem)
        parts = _normalise(split, reduced, problem.function, in_parts(inputs))
        [out] = from_parts(parts, builder.results)
    else:
        out = _Softmax.apply(*inputs, split, reduced, *builder.problems)  # type: ignore[no-untyped-call]
    return [split.whole(out, equation.result)]


def _divide(call: Call, builder: Builder, equation: Equation) -> tuple[Split, list[Any]]:
    """The Split, and this rank's inputs."""
    shape, reduced, labels = common_shape(call.inputs), equation.across, equation.inputs[0]
    is_ordered = any(isinstance(x, ReduceProblem) and not x.fold.commutes for x in builder.problems)
    # Only shards of the outermost reduced axis follow one another in order.
    gathered = reduced if 0 in shape else reduced[1:] if is_ordered else ()
    tolls = dict.fromkeys(gathered, math.inf)
    split = Split.choose(dict(enumerate(shape)), [(x, labels) for x in call.inputs], tolls)
    return split, [split.local(x, labels) for x in call.inputs]


def _kept(split: Split, reduced: Sequence[int]) -> list[Any]:
    return [None if axis in reduced else axis for axis in split.sizes]


def _join_shards(
    split: Split, fold: Fold, inputs: Sequence[Any], own: Sequence[Tensor], reduced: Sequence[int]
) -> Sequence[Tensor]:
    """The results, from each rank's `own` carry. All along the reduced axes get the same."""
    labels, rest, of_elements = _kept(split, reduced), split.without(*reduced), fold.to_carries()
    if combines_by(of_elements, operator.add):
        totals = [rest.local(split.whole(part, labels), labels) for part in own]
        return local.apply(fold.epilogue, totals)

    count = len(own)
    splits_ties = is_extremum(of_elements) and any(part.requires_grad for part in own)
    if splits_ties:
        with torch.no_grad():
            ties = local.reduce(_counting_ties(of_elements), inputs, reduced)
        own = [*own, *ties]
    pieces = split.in_pieces(*reduced)
    parts = gather(pieces, pieces.without(PIECE), own, labels, split.occupied_pieces(*reduced))
    with torch.set_grad_enabled(torch.is_grad_enabled() and not splits_ties):
        totals = [x[0] for x in local.reduce(of_elements.from_carries(), parts[:count], [0])]
    if splits_ties:
        totals = [*map(_Extremum.apply, parts[:count], parts[count:], totals)]
    return local.apply(fold.epilogue, totals)


@functools.lru_cache(maxsize=256)
def _counting_ties(fold: Fold) -> Fold:
    """For each part of an extremum, how many elements equal it: a float, to travel with it."""
    parts = len(fold.carry)
    carry = [*fold.carry, *[DType.int64] * parts]
    x, y = parameters(carry), parameters(carry, len(carry))
    winners = call_graph(fold.combine, [*x[:parts], *y[:parts]])

    def ties(side: Sequence[Expression], part: int) -> Expression:
        return where(side[part].equals(winners[part]), side[parts + part], 0)

    def with_counts(graph: Graph, count: int) -> Graph:
        nodes = (*graph.nodes, *to_graph([constant(count, DType.int64)]).nodes)
        return Graph(nodes, (*graph.outputs, *[len(graph.nodes)] * parts))

    return Fold(
        with_counts(fold.prologue, 1),
        to_graph([*winners, *(ties(x, part) + ties(y, part) for part in range(parts))]),
        with_counts(fold.identity, 0),
        to_graph([count.to(dtype) for count, dtype in zip(x[parts:], fold.carry, strict=True)]),
    )


class _Extremum(torch.autograd.Function):
    """Of the pieces' own. Each that equals it shares the gradient by its number of ties."""

    @staticmethod
    def forward(ctx: Any, pieces: Tensor, ties: Tensor, extremum: Tensor) -> Tensor:
        ctx.save_for_backward(ties * (pieces == extremum))
        return extremum.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        [ties] = ctx.saved_tensors
        return gradient * (ties / ties.sum(0)), None, None


def _normalise(
    split: Split, reduced: Sequence[int], function: Graph, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A row function, in passes with a collective after each reduction."""
    labels, rest, values = _kept(split, reduced), split.without(*reduced), [*inputs]
    folds, last = stages_of(function, len(inputs), is_online=True)
    for fold in folds:
        totals = _join_shards(split, fold, values, local.reduce(fold, values, reduced), reduced)
        values += [split.local(rest.whole(total, labels), labels) for total in totals]
    return local.apply(last, values)


class _Softmax(torch.autograd.Function):
    """As on one device, the backward pass normalises too, and reads only the result."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, split: Split, reduced: Sequence[int], problem: RowProblem
    ) -> Tensor:
        [out] = _normalise(split, reduced, problem.function, [x])
        ctx.axes = split, reduced
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        [out], (split, reduced) = ctx.saved_tensors, ctx.axes
        dtype = parse_dtype(out.dtype)
        function = softmax_gradient(dtype, dtype, dtype)
        return *_normalise(split, reduced, function, [out, gradient]), None, None, None
