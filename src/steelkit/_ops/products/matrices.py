"""The factors of a product: their shapes, and layouts with as few batch axes as can be."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from steelkit._ir.problems import BlockMasks, ProductProblem
from steelkit._ir.view import View, merge_axes
from steelkit._ops.op import Labels, Shapes, Sizes


def check_factors(a: View, b: View) -> None:
    if a.rank == 0 or b.rank == 0:
        raise ValueError(f"got shapes {a.shape} and {b.shape}, but each needs at least one axis")
    columns, rows = a.shape[-1], b.shape[-2] if b.rank > 1 else b.shape[0]
    if rows != columns:
        raise ValueError(
            f"cannot multiply shapes {a.shape} and {b.shape}: a has {columns} columns, "
            f"so b needs {columns} rows, not {rows}"
        )


def rows_and_columns(a: Sizes, b: Sizes) -> Sizes:
    """The last axes of a product, to which a vector adds none."""
    return *a[-2:-1], *(b[-1:] if len(b) > 1 else ())


def product_labels(a: Sizes, b: Sizes, rank: int) -> tuple[Labels, Labels, Labels]:
    """Of the batch, the rows and the columns of a product that has this rank."""
    m, n = ["m"] if len(a) > 1 else [], ["n"] if len(b) > 1 else []
    return range(rank - len(m) - len(n)), m, n


def picked_batches(a: Sizes, b: Sizes, indices: Shapes) -> list[Sizes]:
    """The factors' batch shapes. `indices` is empty, or has for each factor a shape or None."""
    pairs = zip_longest((a, b), indices)
    return [matrices[:-2] if picks is None else picks for matrices, picks in pairs]


def batch_labels(batch: Labels, indices: Shapes) -> list[Labels]:
    """Of the factors, and then of those `indices`. Matrices that are picked cannot be split."""
    of_factors = [batch if picks is None else () for picks in indices or (None, None)]
    return of_factors + [batch] * len(indices)


def with_batches_merged(problem: ProductProblem) -> ProductProblem:
    """From any number of batch axes, even none."""
    masks, b_format = problem.masks, problem.b_format
    by_row: list[Any] = [problem.a, problem.out, *problem.operands]
    others: list[Any] = [problem.b, *(b_format.arrays if b_format else ())]
    if masks:
        others += masks.out, masks.lhs, masks.rhs

    by_row, others = _merged_together(by_row, others, len(problem.batch_shape))
    if masks:
        masks, others = BlockMasks(masks.block_size, *others[-3:]), others[:-3]
    else:
        by_row, others = _batch_folded_into_rows(by_row, others)

    (a, out, *operands), (b, *of_format) = by_row, others
    b_format = b_format and b_format.with_arrays(*of_format)
    return replace(
        problem, a=a, b=b, out=out, operands=tuple(operands), schedule=masks, b_format=b_format
    )


def _merged_together(first: list[Any], second: list[Any], rank: int) -> tuple[list[Any], list[Any]]:
    merged = merge_axes([*first, *second], 0, rank)
    return merged[: len(first)], merged[len(first) :]


def _batch_folded_into_rows(by_row: list[Any], weights: list[View]) -> tuple[list[Any], list[View]]:
    """Make one tall product of a batch that shares its `b`, where the strides allow."""
    inner = weights[0].rank - 3
    folded = merge_axes(by_row, inner, inner + 2)
    if any(view.strides[inner] for view in weights) or folded[0].rank == weights[0].rank:
        return by_row, weights
    weights = [view.with_axes([*view.axes()[:inner], *view.axes()[-2:]]) for view in weights]
    return _merged_together(folded, weights, inner)
