"""Laying out batches of matrices so that a product has as few batch axes as it can."""

from dataclasses import replace
from typing import Any

from steelkit._arrays.view import View, merge_axes, only_views
from steelkit._dtypes import DType
from steelkit._expr.graph import Graph
from steelkit._expr.symbolic import parameters, to_graph
from steelkit._ops.draft import Draft
from steelkit._problems import ProductProblem


def conversion(source: DType, target: DType) -> Graph:
    return to_graph([parameters([source])[0].to(target)])


def copied(draft: Draft, view: View, dtype: DType) -> View:
    """As a new row-major array."""
    copy = draft.temporary(view.shape, dtype)
    draft.map(conversion(view.dtype, dtype), [view], [copy])
    return copy


def flattened(view: View, count: int) -> View | None:
    """With its first `count` axes as one; None if no stride can say that."""
    [merged] = merge_axes([view], 0, count)
    return merged if merged.rank == view.rank - count + 1 else None


def flattened_or_copied(draft: Draft, view: View, count: int) -> View:
    flat = flattened(view, count) or flattened(copied(draft, view, view.dtype), count)
    assert flat is not None
    return flat


def with_batches_merged(problem: ProductProblem) -> ProductProblem:
    """From any number of batch axes. A batch that shares its `b` becomes one tall product."""
    assert problem.masks is None
    packing, rank = problem.packing, len(problem.batch_shape)
    weights = [problem.b, packing.scales, packing.biases] if packing else [problem.b]
    count = len(weights)
    merged: list[Any] = merge_axes([*weights, problem.a, problem.out, *problem.operands], 0, rank)

    weights, inner = merged[:count], merged[0].rank - 3
    by_row = merge_axes(merged[count:], inner, inner + 2)
    is_shared = all(view.strides[inner] == 0 for view in weights)
    if is_shared and only_views(by_row)[0].rank < weights[0].rank:
        weights = [x.with_axes([*x.axes()[:inner], *x.axes()[-2:]]) for x in weights]
        merged = merge_axes([*weights, *by_row], 0, inner)

    if packing:
        packing = replace(packing, scales=merged[1], biases=merged[2])
    a, out, *operands = merged[count:]
    return replace(problem, a=a, b=merged[0], out=out, operands=tuple(operands), packing=packing)
